//! Nested layers have one rule: the innermost layer decides.
//!
//! A layer that forwards a request leaves an [`OuterLayer`] in its extensions. A layer further in
//! finds that, and takes the request over. The outer layer then only hands the response on, and
//! remembers to pass the route's next requests straight through.

use std::hash::BuildHasher;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use http::header::HOST;
use http::request::Parts;
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method};
use smallvec::SmallVec;
use tokio::sync::Notify;

use super::extensions::{UNREADABLE, unknown_types};
use super::url::{OwnedUrl, original_uri, route_pattern};
use super::view::View;
use crate::http::lists::{HeaderKind, header_kind};
use crate::http::options::credentials::Credential;
use crate::http::options::{Options, PartValues};
use crate::store::Tag;

/// A request extension: the layers that the request has passed, the outermost first.
#[derive(Clone)]
pub(crate) struct OuterLayers(SmallVec<[Arc<OuterLayer>; 1]>);

/// What a layer saw of a request that it has forwarded. A middleware may change the request
/// afterwards, and the answer can still depend on what that middleware made of it.
pub(crate) struct OuterLayer {
    pub options: Arc<Options>,
    pub parts: PartValues,
    /// The header lines that are not known to be harmless.
    pub lines: Vec<HeaderLine>,
    pub unknown_types: Vec<String>,
    /// The URL whose invalidation covers the answer. `None` if the request names two hosts.
    pub url: Option<OwnedUrl>,
    /// The tags that the layer gives the answer.
    pub tags: Vec<Tag>,
    pub route: RouteMemory,
    edits: OnceLock<Edits>,
    is_taken_over: AtomicBool,
    taken_over: Notify,
}

pub(crate) struct HeaderLine {
    pub name: HeaderName,
    pub value: HeaderValue,
}

/// What a layer has changed in a request, to make its answer fit for all waiters.
struct Edits {
    method: Method,
    before: HeaderMap,
    after: HeaderMap,
}

/// What a layer knows of a request's route.
#[derive(Clone, Copy)]
pub(crate) struct RouteMemory {
    hash: u64,
    /// Whether an inner layer took the route's last request over. A wrong guess costs only time.
    pub is_nested: bool,
}

impl RouteMemory {
    pub(crate) fn of(request: &Parts, options: &Options) -> Self {
        // The paths of a wildcard may lead to different services.
        let pattern = route_pattern(request).filter(|pattern| !pattern.contains('*'));
        let path = pattern.unwrap_or_else(|| original_uri(request, options).path());
        // Clones of one layer share their memory, and may stand inside each other.
        let depth = outer_layers(&request.extensions).len();
        let route = (depth, request.method == Method::GET, request.headers.get(HOST), path);
        let hash = options.memory.route_hasher.hash_one(route);
        Self { hash, is_nested: options.memory.nested_routes.get(&hash).is_some() }
    }
}

pub(crate) fn outer_layers(request: &Extensions) -> &OuterLayers {
    static NONE: OuterLayers = OuterLayers(SmallVec::new_const());
    request.get().unwrap_or(&NONE)
}

impl Deref for OuterLayers {
    type Target = [Arc<OuterLayer>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl OuterLayers {
    /// The nearest layer that has the same cache.
    pub(crate) fn of_same_cache(&self, options: &Options) -> Option<&OuterLayer> {
        let mut layers = self.iter().map(|layer| &**layer);
        layers.rfind(|layer| layer.options.engine.shares_entries_with(&options.engine))
    }
}

/// Tells the layers further in about this one.
pub(crate) fn enter(
    request: &mut Parts,
    options: &Arc<Options>,
    parts: PartValues,
    route: RouteMemory,
) -> Arc<OuterLayer> {
    let outer = outer_layers(&request.extensions);
    let url = match outer.of_same_cache(options) {
        Some(layer) => layer.url.clone(),
        None => OwnedUrl::of(original_uri(request, options), request),
    };
    let mut lines = Vec::new();
    for (name, value) in &request.headers {
        let kind = header_kind(name.as_str());
        if kind == HeaderKind::Unknown || options.credentials.covers_kind(kind, name, value) {
            lines.push(HeaderLine { name: name.clone(), value: value.clone() });
        }
    }
    let layer = Arc::new(OuterLayer {
        options: options.clone(),
        parts,
        lines,
        unknown_types: unknown_types(&request.extensions, options),
        url,
        tags: options.tags_of(request),
        route,
        edits: OnceLock::new(),
        is_taken_over: AtomicBool::new(false),
        taken_over: Notify::new(),
    });
    let layers = request.extensions.get_or_insert_with(|| OuterLayers(SmallVec::new()));
    layers.0.push(layer.clone());
    layer
}

/// What a layer gets from the layers around it.
pub(crate) struct TakenOver {
    pub options: Arc<Options>,
    /// The nearest layer had begun a compute. The request has to leave that before it goes on, or it
    /// would borrow a slot that is about to be freed.
    pub is_in_compute: bool,
}

/// Tells the nearest outer layer that the answer is not its to store, share or count. That layer then
/// releases its waiters, lease and slot, and its time-outs no longer apply. Returns `None` if there is
/// no such layer.
pub(crate) fn take_over(request: &mut Parts, options: &Options) -> Option<TakenOver> {
    let outer = outer_layers(&request.extensions);
    let nearest = outer.last()?.clone();
    let of_same_cache = outer.of_same_cache(options).map(|layer| &*layer.options);
    let options = Arc::new(options.inside(&nearest.options, of_same_cache));

    nearest.is_taken_over.store(true, SeqCst);
    nearest.taken_over.notify_one();
    if !nearest.route.is_nested {
        nearest.options.memory.nested_routes.insert(nearest.route.hash, ());
    }
    if let Some(edits) = nearest.edits.get() {
        edits.undo(request);
    }
    Some(TakenOver { options, is_in_compute: nearest.edits.get().is_some() })
}

impl Edits {
    /// A header that a middleware has changed since stays as it is.
    fn undo(&self, request: &mut Parts) {
        if self.method == Method::HEAD && request.method == Method::GET {
            request.method = Method::HEAD;
        }
        for name in self.before.keys().chain(self.after.keys()) {
            let edited = self.after.get_all(name);
            let original = self.before.get_all(name);
            if edited != original && edited == request.headers.get_all(name) {
                request.headers.remove(name);
                for line in original {
                    let _ = request.headers.try_append(name, line.clone());
                }
            }
        }
    }
}

impl OuterLayer {
    /// Lets an inner layer see the request as the client sent it, with this method and these headers.
    pub(crate) fn note_edits(&self, method: Method, before: &HeaderMap, after: &HeaderMap) {
        self.edits.get_or_init(|| Edits { method, before: before.clone(), after: after.clone() });
    }

    pub(crate) fn is_taken_over(&self) -> bool {
        self.is_taken_over.load(SeqCst)
    }

    pub(crate) async fn taken_over(&self) {
        self.taken_over.notified().await;
    }

    /// For a route that was passed straight through, and turned out to have no inner layer.
    pub(crate) fn forget_route(&self) {
        self.options.memory.nested_routes.remove(&self.route.hash);
    }

    pub(super) fn view(&self) -> View<'_> {
        View { options: &self.options, parts: &self.parts }
    }

    pub(super) fn saw(&self, credential: Credential<'_>) -> bool {
        let mut seen = self.lines.iter().flat_map(|it| Credential::all_in(&it.name, &it.value));
        seen.any(|seen| seen == credential)
    }

    pub(super) fn saw_type(&self, name: &str) -> bool {
        name != UNREADABLE && self.unknown_types.iter().any(|seen| seen == name)
    }
}
