//! What a layer's builder methods set.

pub(super) mod credentials;
pub(super) mod query;

use std::sync::Arc;

use http::request::Parts;
use http::{HeaderMap, HeaderName, Uri, response};

use self::credentials::CredentialRules;
use self::query::QueryRules;
use crate::cache::{Engine, Timeouts};
use crate::store::Digest;
use crate::{Cache, Policy};

type FindUri = dyn Fn(&Parts) -> Option<&Uri> + Send + Sync;
type Tagger = dyn Fn(&Parts) -> Vec<Digest> + Send + Sync;
type ReadPart = dyn Fn(&Parts) -> Option<Vec<u8>> + Send + Sync;
pub(super) type StoreIf = dyn Fn(&response::Parts, &[u8], Option<&HeaderMap>) -> bool + Send + Sync;

/// Something that the user adds to the key. Without a value, the request bypasses the layer.
#[derive(Clone)]
pub(crate) struct KeyPart {
    pub kind: PartKind,
    pub read: Arc<ReadPart>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PartKind {
    /// A missing value makes the request bypass inner layers too.
    Function,
    /// Inner layers keep requests that lack the extension apart from those that have it.
    Extension,
    /// An extension that says which user asks.
    User,
    /// An extension that says which tenant asks.
    Tenant,
}

#[derive(Clone)]
pub(crate) struct Options {
    pub engine: Arc<Engine>,
    pub timeouts: Timeouts,
    pub policy: Policy,
    pub credentials: CredentialRules,
    pub share_anonymous: bool,
    pub query: QueryRules,
    pub key_parts: Vec<KeyPart>,
    pub original_uri: Option<Arc<FindUri>>,
    pub omitted: Vec<HeaderName>,
    pub taggers: Vec<Arc<Tagger>>,
    pub store_if: Option<Arc<StoreIf>>,
    pub control_header: Option<HeaderName>,
    pub generate_etags: bool,
    pub status_extension: bool,
    pub status_ttl: bool,
    pub invalidate_on_write: bool,
    pub invalidate_locations: bool,
    pub finish_writes: bool,
}

impl Options {
    pub(super) fn new(cache: &Cache, policy: Policy) -> Self {
        Self {
            engine: cache.engine.clone(),
            timeouts: cache.timeouts,
            policy,
            credentials: CredentialRules::default(),
            share_anonymous: false,
            query: QueryRules::default(),
            key_parts: Vec::new(),
            original_uri: None,
            omitted: Vec::new(),
            taggers: Vec::new(),
            store_if: None,
            control_header: None,
            generate_etags: false,
            status_extension: false,
            status_ttl: false,
            invalidate_on_write: true,
            invalidate_locations: true,
            finish_writes: false,
        }
    }

    /// Whether one of the key's parts says which user asks.
    pub(super) fn per_user(&self) -> bool {
        self.key_parts.iter().any(|part| part.kind == PartKind::User)
    }

    /// Whether one of the key's parts says who asks, so that credentials cause no bypass.
    pub(super) fn waives_credentials(&self) -> bool {
        self.key_parts.iter().any(|part| matches!(part.kind, PartKind::User | PartKind::Tenant))
    }

    pub(super) fn tags_of(&self, request: &Parts) -> Vec<Digest> {
        self.taggers.iter().flat_map(|tagger| tagger(request)).collect()
    }
}
