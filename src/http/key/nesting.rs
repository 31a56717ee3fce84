//! What a layer takes over from the layers around it, and when those may store its answer.

use std::sync::Arc;

use http::request::Parts;
use http::{Extensions, HeaderName, Method};
use smallvec::SmallVec;
use tokio_util::sync::CancellationToken;

use super::{HeaderLine, Identity, lacks_user, suspect_lines};
use crate::http::options::credentials::{CredentialRules, Credentials};
use crate::http::options::query::QueryRules;
use crate::http::options::{Options, PartKind};
use crate::store::Digest;

/// A request extension: the layers that the request has passed, the outermost first.
#[derive(Clone, Default)]
struct OuterLayers(SmallVec<[OuterLayer; 1]>);

#[derive(Clone)]
pub(crate) struct OuterLayer {
    pub options: Arc<Options>,
    pub identity: Identity,
    /// The header lines that may hold credentials, beside those that the layer acted on.
    other_suspect_lines: Vec<HeaderLine>,
    role: Role,
    /// A layer forwards a HEAD as a GET, but a router may already have chosen the handler for HEAD.
    pub is_head: bool,
    /// The tags that the layer gives the answer.
    pub tags: Vec<Digest>,
}

/// What a layer will do with the answer to a request that it forwards. A layer further in cancels
/// the token to [`take_over`].
#[derive(Clone)]
pub(crate) enum Role {
    /// The layer only hands the answer on.
    Passing,
    /// The layer stores the answer, if the answer allows it.
    Storing(CancellationToken),
    /// The layer computes for one caller and stores nothing, as under hit-for-pass. It judges the
    /// answer only to see whether it can go back to storing.
    Judging(CancellationToken),
}

/// A response extension: the headers that inner layers would have left out of their entry.
#[derive(Clone, Default)]
pub(crate) struct Omitted(pub Vec<HeaderName>);

/// How a layer stands to the outer layers that may store its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Nesting {
    Independent,
    /// An outer layer of the same cache stores the answer, so this layer only adds its policy.
    Covered,
    /// The `outer` layer would cover this one, but does not store this answer. So this layer stores
    /// it, with the options that [`stand_in`] returns and under the resource that `outer` names.
    StandingIn {
        outer: usize,
    },
    /// This layer keeps more callers apart, or has other time-outs or rules, so it has to [`take_over`].
    Finer,
    /// Like the last, but only by its query rules. Its entries belong to the resource that the
    /// `outer` layer's rules name, so that a write which passes only that layer still reaches them.
    FinerQuery {
        outer: usize,
    },
}

impl Nesting {
    pub(crate) fn is_finer(self) -> bool {
        matches!(self, Self::Finer | Self::FinerQuery { .. })
    }
}

pub(crate) fn outer_layers(request: &Extensions) -> &[OuterLayer] {
    request.get().map_or(&[], |OuterLayers(layers)| layers)
}

/// Tells the layers further in about this one.
pub(crate) fn enter(request: &mut Parts, options: &Arc<Options>, identity: Identity, role: Role) {
    let outer = outer_layers(&request.extensions);
    let other_suspect_lines = suspect_lines(request, options, outer, &identity.credentials);
    let layer = OuterLayer {
        options: options.clone(),
        identity,
        other_suspect_lines,
        role,
        is_head: request.method == Method::HEAD,
        tags: options.tags_of(request),
    };
    request.extensions.get_or_insert_default::<OuterLayers>().0.push(layer);
}

/// Tells the outer layers that the answer is not theirs to store or share. They then release their
/// waiters, leases and slots, and their time-outs no longer apply.
///
/// Await the result before computing. It lets the request leave the outer compute, from which it
/// would otherwise borrow a slot that is about to be freed.
pub(crate) fn take_over(outer: &[OuterLayer]) -> impl Future<Output = ()> + use<> {
    for handover in outer.iter().filter_map(OuterLayer::handover) {
        handover.cancel();
    }
    tokio::task::yield_now()
}

/// The credentials that outer layers acted on. A middleware may have removed them since, and the
/// answer can still depend on what that middleware made of them.
pub(crate) fn outer_credentials(outer: &[OuterLayer]) -> impl Iterator<Item = &HeaderLine> {
    outer.iter().flat_map(|layer| &layer.identity.credentials)
}

/// A layer's options, with the outer layers' limits on what may be stored.
pub(crate) fn stand_in(options: &Options, outer: &[OuterLayer]) -> Arc<Options> {
    let mut options = options.clone();
    for layer in outer.iter().rev().filter(|layer| layer.is_computing()) {
        options.omitted.extend_from_slice(&layer.options.omitted);
        options.control_header =
            options.control_header.or_else(|| layer.options.control_header.clone());
        options.store_if = options.store_if.or_else(|| layer.options.store_if.clone());
    }
    Arc::new(options)
}

pub(crate) fn classify(outer: &[OuterLayer], options: &Options, identity: &Identity) -> Nesting {
    // The nearest computing layer has already compared itself with those beyond it.
    let Some(nearest) = outer.iter().rposition(OuterLayer::is_computing) else {
        return Nesting::Independent;
    };
    let outer = &outer[..=nearest];
    let nearest_options = &outer[nearest].options;
    let computes_in_same_cache = |layer: &OuterLayer| {
        layer.is_computing() && layer.options.engine.shares_entries_with(&options.engine)
    };
    let has_same_cache = outer.iter().any(computes_in_same_cache);

    // A layer with time-outs of its own has to run its own flights for them to apply.
    let has_own_timeouts = options.timeouts != nearest_options.timeouts;
    let has_own_control = options.control_header.is_some()
        && options.control_header != nearest_options.control_header;
    // Authentication may run between the layers, so that every request looks anonymous outside.
    if identity.is_anonymous
        || adds_store_if(nearest_options, options)
        || adds_key_part(outer, options, identity)
        || adds_credentials(outer, options, identity)
        || (has_same_cache && (has_own_timeouts || has_own_control))
    {
        return Nesting::Finer;
    }
    if may_count_more_of_query(&nearest_options.query, &options.query) {
        return if has_same_cache {
            Nesting::FinerQuery { outer: nearest }
        } else {
            Nesting::Finer
        };
    }

    let stores_in_same_cache = |layer: &OuterLayer| {
        computes_in_same_cache(layer) && matches!(layer.role, Role::Storing(_))
    };
    if outer.iter().any(stores_in_same_cache) {
        Nesting::Covered
    } else if has_same_cache {
        Nesting::StandingIn { outer: nearest }
    } else {
        Nesting::Independent
    }
}

fn adds_store_if(outer: &Options, own: &Options) -> bool {
    let Some(own) = &own.store_if else { return false };
    outer.store_if.as_ref().is_none_or(|outer| !Arc::ptr_eq(outer, own))
}

fn may_count_more_of_query(outer: &QueryRules, own: &QueryRules) -> bool {
    let default = &QueryRules::default();
    own != outer && own != default && outer != default
}

/// Equal values from two functions say nothing about the next request, so a part is known only if
/// an outer layer ran the same function and got the same value.
fn adds_key_part(outer: &[OuterLayer], options: &Options, identity: &Identity) -> bool {
    options.key_parts.iter().zip(&identity.parts).any(|(part, value)| {
        let mut known = outer
            .iter()
            .flat_map(|layer| layer.options.key_parts.iter().zip(&layer.identity.parts));
        !known.any(|(other, seen)| Arc::ptr_eq(&other.read, &part.read) && seen == value)
    })
}

/// The settings count as well as this request. Otherwise an anonymous request would fill the outer
/// entry, and a later request with a credential that only the inner layer knows would hit it.
fn adds_credentials(outer: &[OuterLayer], options: &Options, identity: &Identity) -> bool {
    let Some(storing) = outer.last() else { return false };
    let CredentialRules { mode, declared, cookies } = &options.credentials;
    let is_declared_outside =
        |name| outer.iter().any(|layer| layer.options.credentials.declared.contains(name));
    // The default rules are not the user's choice, so they do not overrule an outer layer's.
    let is_chosen = *mode == Credentials::Separate || !cookies.is_default();
    let checks_more = if storing.identity.checks_credentials {
        !declared.iter().all(is_declared_outside)
            || (is_chosen && cookies.may_count_more_than(&storing.options.credentials.cookies))
    } else {
        is_chosen || !declared.is_empty()
    };
    let is_unkeyed =
        |line| *mode == Credentials::Bypass || !storing.identity.credentials.contains(line);
    identity.checks_credentials && (checks_more || identity.credentials.iter().any(is_unkeyed))
}

impl OuterLayer {
    /// The header lines that may hold credentials, whether or not this layer acted on them.
    pub(crate) fn suspect_lines(&self) -> impl Iterator<Item = &HeaderLine> {
        self.identity.credentials.iter().chain(&self.other_suspect_lines)
    }

    fn handover(&self) -> Option<&CancellationToken> {
        match &self.role {
            Role::Passing => None,
            Role::Storing(handover) | Role::Judging(handover) => Some(handover),
        }
    }

    /// Whether this layer will judge the answer. One that bypasses or was taken over does not.
    pub(crate) fn is_computing(&self) -> bool {
        self.handover().is_some_and(|handover| !handover.is_cancelled())
    }

    /// Whether this layer's key says which user asks.
    pub(crate) fn knows_user(&self) -> bool {
        self.options.per_user() && self.identity.parts.iter().all(Option::is_some)
    }

    /// Whether this layer shares anonymous requests' entry, and has seen credentials but no user.
    pub(crate) fn has_seen_stranger(&self) -> bool {
        self.options.share_anonymous
            && !self.identity.is_anonymous
            && lacks_user(&self.options, &self.identity.parts)
    }

    /// Whether the key says who asks so well that credentials do not matter.
    pub(crate) fn waives_credentials(&self) -> bool {
        self.options.waives_credentials()
            && self.options.credentials.mode != Credentials::Separate
            && self.identity.parts.iter().all(Option::is_some)
    }

    /// Whether a `key_with` function of this layer returned `None`.
    pub(crate) fn refused(&self) -> bool {
        let mut parts = self.options.key_parts.iter().zip(&self.identity.parts);
        parts.any(|(part, value)| part.kind == PartKind::Function && value.is_none())
    }
}
