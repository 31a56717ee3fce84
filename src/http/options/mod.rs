//! What a layer's builder methods set.

pub(super) mod cookies;
pub(super) mod credentials;
pub(super) mod query;

use std::sync::Arc;

use http::request::Parts;
use http::{HeaderMap, HeaderName, Uri, response};

use self::credentials::CredentialRules;
use self::query::QueryRules;
use super::memory::Memory;
use super::rules::fields::Names;
use crate::cache::Cache;
use crate::config::Timeouts;
use crate::engine::Engine;
use crate::policy::Policy;
use crate::store::Tag;

type FindUri = dyn Fn(&Parts) -> Option<&Uri> + Send + Sync;
type Tagger = dyn Fn(&Parts) -> Vec<Tag> + Send + Sync;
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

/// The value of each of a layer's key parts.
pub(crate) type PartValues = Vec<Option<Vec<u8>>>;

#[derive(Clone)]
pub(crate) struct Options {
    pub engine: Arc<Engine>,
    pub memory: Arc<Memory>,
    pub timeouts: Timeouts,
    pub policy: Policy,
    pub credentials: CredentialRules,
    pub share_anonymous: bool,
    pub query: QueryRules,
    /// The query rules of an outer layer of the same cache, which say what an invalidation covers.
    outer_query: Option<QueryRules>,
    pub key_parts: Vec<KeyPart>,
    /// The headers that are among the key parts.
    pub key_headers: Vec<HeaderName>,
    pub ignored_headers: Names,
    pub trust_vary: bool,
    /// The types of the extensions that are ignored, or among the key parts.
    pub known_types: Vec<&'static str>,
    pub original_uri: Option<Arc<FindUri>>,
    pub omitted: Vec<HeaderName>,
    pub taggers: Vec<Arc<Tagger>>,
    /// The layer's own, and those of the layers around it.
    pub store_if: Vec<Arc<StoreIf>>,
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
            memory: Arc::default(),
            timeouts: cache.timeouts,
            policy,
            credentials: CredentialRules::default(),
            share_anonymous: false,
            query: QueryRules::default(),
            outer_query: None,
            key_parts: Vec::new(),
            key_headers: Vec::new(),
            ignored_headers: Names::default(),
            trust_vary: false,
            known_types: Vec::new(),
            original_uri: None,
            omitted: Vec::new(),
            taggers: Vec::new(),
            store_if: Vec::new(),
            control_header: None,
            generate_etags: false,
            status_extension: false,
            status_ttl: false,
            invalidate_on_write: true,
            invalidate_locations: true,
            finish_writes: false,
        }
    }

    /// These options, with what the nearest outer layer says about sharing and storing. That layer has
    /// already done the same. Key parts, tags and the treatment of credentials are not merged, since
    /// they hold for the request as each layer saw it.
    pub(super) fn inside(&self, nearest: &Self, of_same_cache: Option<&Self>) -> Self {
        let mut merged = self.clone();
        merged.credentials.declared.extend_from_slice(&nearest.credentials.declared);
        merged.credentials.cookies.add(&nearest.credentials.cookies);
        merged.ignored_headers.add(&nearest.ignored_headers);
        merged.known_types.extend_from_slice(&nearest.known_types);
        merged.omitted.extend_from_slice(&nearest.omitted);
        merged.store_if.extend_from_slice(&nearest.store_if);
        merged.control_header = merged.control_header.or_else(|| nearest.control_header.clone());
        merged.original_uri = merged.original_uri.or_else(|| nearest.original_uri.clone());
        merged.generate_etags |= nearest.generate_etags;
        merged.status_ttl |= nearest.status_ttl;
        if merged.query == QueryRules::default() {
            merged.query = nearest.query.clone();
        }
        merged.outer_query = of_same_cache.map(|outer| outer.resource_query().clone());
        merged
    }

    /// The rules that make a resource of a URL. Those of the cache's outermost layer apply, so that a
    /// write which passes only that layer still reaches the entry.
    pub(super) fn resource_query(&self) -> &QueryRules {
        self.outer_query.as_ref().unwrap_or(&self.query)
    }

    #[inline]
    pub(super) fn part_values(&self, request: &Parts) -> PartValues {
        if self.key_parts.is_empty() {
            return Vec::new();
        }
        self.key_parts.iter().map(|part| (part.read)(request)).collect()
    }

    /// Whether one of the key's parts says which user asks.
    pub(super) fn per_user(&self) -> bool {
        self.key_parts.iter().any(|part| part.kind == PartKind::User)
    }

    /// Whether one of the key's parts says which user or tenant asks.
    pub(super) fn names_caller(&self) -> bool {
        self.key_parts.iter().any(|part| matches!(part.kind, PartKind::User | PartKind::Tenant))
    }

    pub(super) fn tags_of(&self, request: &Parts) -> Vec<Tag> {
        self.taggers.iter().flat_map(|tagger| tagger(request)).collect()
    }
}
