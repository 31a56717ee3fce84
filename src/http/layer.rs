//! The layer and its options.

use std::any::type_name;
use std::fmt;
use std::sync::Arc;

use http::request::Parts;
use http::{HeaderMap, HeaderName, Uri, response};
use tower::Layer;

use super::options::credentials::Credentials;
use super::options::{KeyPart, Options, PartKind};
use super::service::Stampede;
use crate::cache::Cache;
use crate::policy::Policy;
use crate::store::Tag;

/// Caches a service's answers to GET, and lets one request in the whole fleet compute each.
///
/// A hit skips everything inside the layer, so authentication goes outside it. Requests with
/// credentials bypass the cache, and so do those with an extension of a type that the layer does not
/// know. To cache them, say who asks with [`per_user`](Self::per_user).
///
/// The key is the host, the path and the query, with every request header that is not known to be
/// harmless and whatever the response names in `Vary`. When that caution costs a route many hits, the
/// layer logs a warning with the option to add. Calls of an option that takes names add up.
///
/// Of nested layers the innermost decides, and takes over what the others say about sharing and storing.
#[derive(Clone)]
#[must_use]
pub struct StampedeLayer {
    options: Arc<Options>,
}

impl StampedeLayer {
    /// A layer whose `policy` applies to responses that state no lifetime of their own.
    pub fn new(cache: &Cache, policy: Policy) -> Self {
        Self { options: Arc::new(Options::new(cache, policy)) }
    }

    /// Replaces the policy. A clone with another policy is the way to give one route its own.
    pub fn policy(self, policy: Policy) -> Self {
        self.with(|options| options.policy = policy)
    }

    /// Gives this layer's metrics and log lines a `layer` label, so that routes can be told apart.
    pub fn name(self, name: impl Into<String>) -> Self {
        self.with(|options| options.engine = Arc::new(options.engine.named(name.into())))
    }

    /// Keeps one entry for each user, as told by the extension that your authentication adds.
    ///
    /// A request without that extension bypasses, unless you [`share_anonymous`](Self::share_anonymous)
    /// ones. Credentials no longer cause a bypass, and `private` responses are stored.
    ///
    /// ```
    /// # use tower_stampede::StampedeLayer;
    /// #[derive(Clone)]
    /// struct User { id: u64 }
    ///
    /// # fn with(layer: StampedeLayer) -> StampedeLayer {
    /// layer.per_user(|user: &User| user.id)
    /// # }
    /// ```
    pub fn per_user<T, K>(self, id: impl Fn(&T) -> K + Send + Sync + 'static) -> Self
    where
        T: Send + Sync + 'static,
        K: fmt::Display,
    {
        self.ignore_extension::<T>()
            .key_part(PartKind::User, move |request| request.extensions.get().map(&id))
    }

    /// Whether requests that have neither credentials nor the extension of
    /// [`per_user`](Self::per_user) share one entry. Off by default, so that they bypass.
    ///
    /// That entry follows the rules of a shared cache, and never holds a `private` response. A
    /// request with no user still bypasses if it has credentials or an extension of an unknown type.
    /// Without `per_user` this has no effect.
    pub fn share_anonymous(self, on: bool) -> Self {
        self.with(|options| options.share_anonymous = on)
    }

    /// Keeps one entry for each tenant, as told by the extension that your authentication adds.
    ///
    /// A request without that extension bypasses. Credentials no longer cause a bypass, so all
    /// callers of a tenant share its entries. Each entry has the tag `tenant:` and the id.
    pub fn per_tenant<T, K>(self, id: impl Fn(&T) -> K + Send + Sync + 'static) -> Self
    where
        T: Send + Sync + 'static,
        K: fmt::Display,
    {
        let id = Arc::new(move |request: &Parts| Some(id(request.extensions.get()?).to_string()));
        let tag = id.clone();
        self.ignore_extension::<T>()
            .key_part(PartKind::Tenant, move |request| id(request))
            .tag_with(move |request| tag(request).map(|id| format!("tenant:{id}")))
    }

    /// What to do with requests that carry credentials. By default they bypass.
    ///
    /// With the other two modes, extensions of unknown types no longer cause a bypass either.
    pub fn credentials(self, mode: Credentials) -> Self {
        self.with(|options| options.credentials.mode = Some(mode))
    }

    /// Counts this header as a credential too.
    pub fn credential_header(self, name: HeaderName) -> Self {
        self.with(|options| options.credentials.declared.push(name))
    }

    /// Counts these cookies as credentials, and no others. A final `*` matches any ending.
    ///
    /// They count even if they are analytics cookies, or [`ignore_cookies`](Self::ignore_cookies)
    /// names them too.
    pub fn only_cookies(self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.with(|options| options.credentials.cookies.only.get_or_insert_default().extend(names))
    }

    /// Says that these cookies are no credentials. A final `*` matches any ending, as in `consent_*`.
    ///
    /// The service still sees them, and its answer must not depend on them. The cookies of common
    /// analytics scripts and load balancers are ignored anyway.
    pub fn ignore_cookies(self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.with(|options| options.credentials.cookies.ignored.extend(names))
    }

    /// Leaves these request headers out of the key, in any letter case. A final `*` matches any ending.
    ///
    /// The service still sees them, and its answer must not depend on them unless it names them in
    /// `Vary`. Credentials stay credentials, and the forwarded host and protocol stay in the key.
    pub fn ignore_headers(self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.with(|options| options.ignored_headers.extend(names))
    }

    /// Says that a request extension of this type does not change the answer, so that it causes no
    /// bypass. `T` is the type inside axum's `Extension`.
    pub fn ignore_extension<T: Send + Sync + 'static>(self) -> Self {
        self.with(|options| options.known_types.push(type_name::<T>()))
    }

    /// Whether the service names in `Vary` every request header that its answer depends on, as RFC 9111
    /// assumes. No other header then goes into the key. Off by default.
    ///
    /// This is for a proxy before an origin that knows HTTP. All other rules for sharing stay, and a
    /// layer further in does not take this over.
    pub fn trust_vary(self, on: bool) -> Self {
        self.with(|options| options.trust_vary = on)
    }

    /// Leaves these query parameters out of the key. A final `*` matches any ending, as in `utm_*`.
    ///
    /// The service still sees them, and its answer must not depend on them.
    pub fn ignore_query(self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.with(|options| options.query.ignored.extend(names))
    }

    /// Leaves all query parameters but these out of the key. A final `*` matches any ending.
    ///
    /// The service still sees the others, and its answer must not depend on them.
    pub fn only_query(self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.with(|options| options.query.only.get_or_insert_default().extend(names))
    }

    /// Whether the key has the query parameters sorted by name, so that their order makes no
    /// difference. Off by default.
    pub fn sort_query(self, on: bool) -> Self {
        self.with(|options| options.query.sorted = on)
    }

    /// Adds a request header's value to the key, also if the header is known to be harmless. Its values
    /// do not count against [`max_variants`](crate::CacheBuilder::max_variants).
    pub fn key_header(self, name: HeaderName) -> Self {
        self.with(|options| {
            options.key_headers.push(name.clone());
            let read = Arc::new(move |request: &Parts| {
                Some(super::key::selecting_value(&request.headers, &name).to_vec())
            });
            options.key_parts.push(KeyPart { kind: PartKind::Function, read });
        })
    }

    /// Adds a request extension's value, such as a tenant, to the key. A request without the
    /// extension bypasses.
    pub fn key_extension<T, K>(self, part: impl Fn(&T) -> K + Send + Sync + 'static) -> Self
    where
        T: Send + Sync + 'static,
        K: fmt::Display,
    {
        self.ignore_extension::<T>()
            .key_part(PartKind::Extension, move |request| request.extensions.get().map(&part))
    }

    /// Adds anything about the request to the key. With `None` the request bypasses this layer
    /// and every layer inside it.
    pub fn key_with<K: fmt::Display>(
        self,
        part: impl Fn(&Parts) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        self.key_part(PartKind::Function, part)
    }

    /// Tells the layer where to find the URI as the client sent it, if a router takes a prefix off
    /// before the request gets here. The `axum` feature does this for axum 0.8 only.
    ///
    /// ```
    /// # use tower_stampede::StampedeLayer;
    /// # use axum::extract::OriginalUri;
    /// # fn with(layer: StampedeLayer) -> StampedeLayer {
    /// // With the `OriginalUri` of your own version of axum.
    /// layer.original_uri(|request| Some(&request.extensions.get::<OriginalUri>()?.0))
    /// # }
    /// ```
    pub fn original_uri(
        self,
        find: impl Fn(&Parts) -> Option<&Uri> + Send + Sync + 'static,
    ) -> Self {
        self.with(|options| options.original_uri = Some(Arc::new(find)))
    }

    /// Gives each response tags that are made from its request, beside those that it names itself.
    pub fn tag_with<I>(self, tags: impl Fn(&Parts) -> I + Send + Sync + 'static) -> Self
    where
        I: IntoIterator<Item: AsRef<str>>,
    {
        let digests = move |request: &Parts| {
            tags(request).into_iter().map(|tag| Tag::new(tag.as_ref())).collect()
        };
        self.with(|options| options.taggers.push(Arc::new(digests)))
    }

    /// Stores a response only if `accept` says so, given its head, body and trailers. This is for
    /// protocols that report errors with status 200, such as GraphQL.
    ///
    /// A response that is turned down goes to its own caller alone, unless a stale copy may stand in.
    /// Nobody gets a response before its body is whole, or has turned out too large to store.
    pub fn store_if(
        self,
        accept: impl Fn(&response::Parts, &[u8], Option<&HeaderMap>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.with(|options| options.store_if = vec![Arc::new(accept)])
    }

    /// Obeys this targeted field (RFC 9213), such as `CDN-Cache-Control`, in place of
    /// `Cache-Control` and `Expires`. All three reach the client unchanged.
    ///
    /// A response whose field is absent, empty or malformed is judged by the other two. `private` and
    /// `no-store` in `Cache-Control` hold unless the field states a lifetime.
    pub fn cache_control_header(self, name: HeaderName) -> Self {
        self.with(|options| options.control_header = Some(name))
    }

    /// Whether a stored 200 without an `ETag` gets one, from a digest of its body, variant and
    /// `Content-Encoding`. Off by default.
    ///
    /// The layer never revalidates with such an `ETag`. A response that is still streaming goes
    /// without.
    pub fn generate_etags(self, on: bool) -> Self {
        self.with(|options| options.generate_etags = on)
    }

    /// Whether each response has a [`CacheStatus`](super::CacheStatus) extension. Off by default,
    /// because an extension makes a hit allocate more.
    pub fn status_extension(self, on: bool) -> Self {
        self.with(|options| options.status_extension = on)
    }

    /// Whether the `Cache-Status` of an answer from the cache ends in `ttl`, the seconds for which
    /// the entry is still fresh. Off by default.
    pub fn status_ttl(self, on: bool) -> Self {
        self.with(|options| options.status_ttl = on)
    }

    /// Leaves a response header that belongs to one request out of what is stored. A token in that
    /// header then no longer keeps the response from being shared.
    pub fn omit_header(self, name: HeaderName) -> Self {
        self.with(|options| options.omitted.push(name))
    }

    /// Whether a successful POST, PUT, PATCH or DELETE invalidates its URL, and the `Location` and
    /// `Content-Location` of its response. On by default. So does a write that may have committed,
    /// because it timed out or ended in an error or in 408, 502 or 504.
    pub fn invalidate_on_write(self, on: bool) -> Self {
        self.with(|options| options.invalidate_on_write = on)
    }

    /// Whether a write also invalidates the `Location` and `Content-Location` of its response. On by
    /// default, so a login that redirects to `/` invalidates the home page for everyone.
    pub fn invalidate_locations(self, on: bool) -> Self {
        self.with(|options| options.invalidate_locations = on)
    }

    /// Whether a write whose client has hung up may take any time to end. Off by default, so that it
    /// has [`compute_timeout`](crate::CacheBuilder::compute_timeout) from the hang-up.
    pub fn finish_writes(self, on: bool) -> Self {
        self.with(|options| options.finish_writes = on)
    }

    fn key_part<K: fmt::Display>(
        self,
        kind: PartKind,
        part: impl Fn(&Parts) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        let read = Arc::new(move |request: &Parts| Some(part(request)?.to_string().into_bytes()));
        self.with(|options| options.key_parts.push(KeyPart { kind, read }))
    }

    fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(Arc::make_mut(&mut self.options));
        self
    }
}

impl<S> Layer<S> for StampedeLayer {
    type Service = Stampede<S>;

    fn layer(&self, inner: S) -> Stampede<S> {
        Stampede::new(inner, self.options.clone())
    }
}

impl fmt::Debug for StampedeLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StampedeLayer")
            .field("namespace", &self.options.engine.namespace.as_str())
            .field("policy", &self.options.policy)
            .field("credentials", &self.options.credentials.mode.unwrap_or_default())
            .finish_non_exhaustive()
    }
}
