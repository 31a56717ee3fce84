//! The names that the layer knows: of headers, cookies and the types of request extensions.
//!
//! On the request's side these say what is harmless, so a name that is missing costs hits and leaks
//! nothing. Add a name only if no service picks its answer by it without sending `Vary`.

/// What a request header means for sharing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HeaderKind {
    /// The request bypasses, unless the layer has been told who its users are.
    Credential,
    /// Not in the key.
    Harmless,
    /// Harmless, and holds the caller's address. A response that shows the address is not shared.
    Address,
    /// Harmless, and holds one caller's deadline, which a shared compute does not get.
    Deadline,
    /// A proxy says what the client asked for. The number is the header's place in the key.
    Forwarding(u8),
    /// `Forwarded`, which does that and also holds the caller's address.
    Forwarded,
    /// In the key together with the body, if the read has one.
    DescribesBody,
    /// In the key.
    Unknown,
}

#[inline]
#[rustfmt::skip]
pub(crate) fn header_kind(name: &str) -> HeaderKind {
    use HeaderKind::*;
    match name {
        "authorization" | "proxy-authorization" | "cookie" | "x-api-key" | "x-auth-token"
        | "x-forwarded-user" => Credential,

        // Browsers. Other client hints are sent only to a site that has asked for them, and some
        // gateways name their user in `Sec-Username`. So `Sec-*` is not harmless as a whole.
        "user-agent" | "referer" | "accept-encoding" | "priority" | "dnt" | "alt-used" | "purpose"
        | "x-purpose" | "x-moz" | "upgrade-insecure-requests" | "sec-gpc" | "sec-purpose"
        | "sec-speculation-tags" | "sec-browsing-topics" | "sec-ch-ua" | "sec-ch-ua-mobile"
        | "sec-ch-ua-platform" | "sec-fetch-dest" | "sec-fetch-mode" | "sec-fetch-site"
        | "sec-fetch-user" | "x-playback-session-id" => Harmless,

        // HTTP and gRPC themselves.
        "host" | "connection" | "keep-alive" | "proxy-connection" | "te" | "trailer" | "upgrade"
        | "http2-settings" | "transfer-encoding" | "content-length" | "expect" | "date"
        | "early-data" | "max-forwards" | "cache-control" | "pragma" | "range" | "if-range"
        | "if-match" | "if-none-match" | "if-modified-since" | "if-unmodified-since"
        | "grpc-previous-rpc-attempts" | "x-user-agent" => Harmless,
        "content-type" | "content-encoding" | "grpc-encoding" | "grpc-accept-encoding" => DescribesBody,
        "grpc-timeout" | "connect-timeout-ms" | "x-envoy-expected-rq-timeout-ms" => Deadline,

        // Proxies. The country or city that a CDN adds is not here, since pages depend on those.
        "via" | "cdn-loop" | "x-forwarded-server" | "x-varnish" | "x-timer" | "fastly-ff"
        | "cf-ew-via" | "akamai-origin-hop" | "x-azure-requestchain" | "x-azure-requestchainv2"
        | "x-envoy-attempt-count" | "x-request-start" | "x-queue-start" | "connect-time"
        | "total-route-time" | "x-client-port" | "x-real-port" => Harmless,
        "x-forwarded-for" | "x-original-forwarded-for" | "x-real-ip" | "x-client-ip" | "client-ip"
        | "x-cluster-client-ip" | "true-client-ip" | "cf-connecting-ip" | "cf-connecting-ipv6"
        | "fastly-client-ip" | "fly-client-ip" | "do-connecting-ip" | "x-azure-clientip"
        | "x-azure-socketip" | "cloudfront-viewer-address" | "x-envoy-external-address"
        | "x-appengine-user-ip" | "x-vercel-forwarded-for" | "x-nf-client-connection-ip" => Address,
        "forwarded" => Forwarded,
        "x-forwarded-host" => Forwarding(b'0'),
        "x-forwarded-proto" => Forwarding(b'1'),
        "x-forwarded-port" => Forwarding(b'2'),
        "x-forwarded-scheme" => Forwarding(b'3'),
        "x-forwarded-ssl" => Forwarding(b'4'),
        "x-forwarded-prefix" => Forwarding(FORWARDED_PREFIX),

        _ if is_tracing_header(name) => Harmless,
        _ if starts_with_any(name, &["sec-ch-ua-", "sec-fetch-"]) => Harmless,
        _ => Unknown,
    }
}

/// The one forwarding header in which letter case counts.
pub(crate) const FORWARDED_PREFIX: u8 = b'5';

/// Names one request or its trace. Such a header is harmless in a request, and is never stored from a
/// response. The names are in lower case, as in all these lists.
#[inline]
#[rustfmt::skip]
fn is_tracing_header(name: &str) -> bool {
    matches!(
        name,
        "x-request-id" | "request-id" | "x-correlation-id" | "correlation-id" | "x-trace-id"
        | "traceparent" | "tracestate" | "traceresponse" | "baggage" | "b3" | "uber-trace-id"
        | "sentry-trace" | "newrelic" | "x-newrelic-id" | "x-newrelic-transaction"
        | "elastic-apm-traceparent" | "x-dynatrace" | "sw8" | "x-ot-span-context" | "grpc-trace-bin"
        | "grpc-tags-bin" | "x-cloud-trace-context" | "x-amzn-trace-id" | "x-amzn-requestid"
        | "x-amz-request-id" | "x-amz-id-2" | "x-amz-cf-id" | "cf-ray" | "cf-request-id"
        | "x-azure-ref" | "x-arr-log-id" | "x-appgw-trace-id" | "x-ms-request-id"
        | "x-ms-client-request-id" | "request-context" | "fly-request-id" | "rndr-id" | "x-vercel-id"
        | "x-nf-request-id" | "x-kong-request-id"
    ) || starts_with_any(name, &["x-b3-", "x-datadog-", "x-instana-", "ot-tracer-"])
}

/// A response header that speaks of one request or one caller's quota. No entry holds it.
#[rustfmt::skip]
pub(crate) fn is_about_one_request(name: &str) -> bool {
    matches!(
        name,
        "ratelimit" | "server-timing" | "x-runtime" | "x-response-time" | "x-process-time"
        | "x-envoy-upstream-service-time"
    ) || starts_with_any(name, &["ratelimit-", "x-ratelimit-", "rate-limit-", "x-rate-limit-"])
        || name.ends_with("-request-id")
        || is_tracing_header(name)
}

/// A response header that hands its caller a secret.
#[rustfmt::skip]
pub(crate) fn is_token_header(name: &str) -> bool {
    let is_secret_word = |word| matches!(
        word,
        "authorization" | "authentication" | "csrf" | "csrftoken" | "xsrf" | "jwt" | "nonce"
        | "session" | "sessionid" | "apikey" | "secret"
    );
    // A token that leads to the next page of a list is the same for everyone.
    let is_paging_word = |word| matches!(word, "page" | "next" | "continuation" | "sync");
    let words = || name.split(['-', '_']);
    words().any(is_secret_word)
        || (words().any(|word| word == "token") && !words().any(is_paging_word))
        || name.ends_with("api-key")
        || name == "set-cookie2"
}

/// A cookie that only analytics scripts or load balancers read. Consent cookies are not among these,
/// since servers read those.
#[rustfmt::skip]
pub(crate) fn is_analytics_cookie(name: &str) -> bool {
    matches!(
        name,
        // Google
        "_ga" | "_gid" | "_gat" | "__utma" | "__utmb" | "__utmc" | "__utmt" | "__utmv" | "__utmz"
        | "__gads" | "__gpi" | "__eoi" | "FPID" | "FPLC" | "FPAU"
        // Advertising
        | "_fbp" | "_fbc" | "_uetsid" | "_uetvid" | "_uetmsclkid" | "_ttp" | "_tt_enable_cookie"
        | "ttcsid" | "_pin_unauth" | "_rdt_uuid" | "_scid" | "_scid_r" | "_sctr" | "_twclid"
        | "li_fat_id" | "cto_bundle" | "__qca"
        // Other analytics
        | "_clck" | "_clsk" | "ajs_anonymous_id" | "__hstc" | "__hssc" | "__hssrc" | "hubspotutk"
        | "_mkto_trk" | "_dd_s" | "ai_user" | "ai_session" | "s_cc" | "s_sq" | "s_fid"
        // Load balancers and CDNs
        | "AWSALB" | "AWSALBCORS" | "AWSALBTG" | "AWSALBTGCORS" | "AWSELB" | "AWSELBCORS" | "GCLB"
        | "GCILB" | "ARRAffinity" | "ARRAffinitySameSite" | "ApplicationGatewayAffinity"
        | "ApplicationGatewayAffinityCORS" | "ASLBSA" | "ASLBSACORS" | "INGRESSCOOKIE" | "SERVERID"
        | "ROUTEID" | "DO-LB" | "heroku-session-affinity" | "__cf_bm" | "__cflb" | "__cfruid"
        | "_cfuvid" | "cf_clearance" | "ak_bmsc" | "bm_sv" | "bm_sz" | "_abck"
    ) || starts_with_any(name, &[
        "_ga_", "_gat_", "_gac_", "_gcl_", "_dc_gtm_", "ttcsid_", "_hjSession", "_hjid", "_hjFirst",
        "_hjAbsolute", "_hjIncluded", "_pk_id", "_pk_ses", "_pk_ref", "_ym_", "_hp2_", "_sp_id.",
        "_sp_ses.", "AMCV_", "AMCVS_", "amplitude_id", "AWSALBAPP-", "BIGipServer",
    ])
        || (name.starts_with("mp_") && name.ends_with("_mixpanel"))
        || (name.starts_with("ph_") && name.ends_with("_posthog"))
}

/// What the type of a request extension means for sharing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TypeKind {
    Harmless,
    /// Harmless if the layer can read the URI from before a router took its prefix off.
    Nested,
    /// Another version of axum has routed the request, so only `original_uri` can read that URI.
    OtherAxum,
    Unknown,
}

/// Names count whole, so that `ConnectInfo<Certificate>` is unknown.
#[inline]
#[rustfmt::skip]
pub(crate) fn type_kind(name: &str) -> TypeKind {
    match name {
        "axum::extract::original_uri::OriginalUri"
        | "axum::extract::matched_path::MatchedPath"
        | "axum::extract::matched_path::MatchedNestedPath"
        | "axum::routing::url_params::UrlParams"
        | "axum::extract::connect_info::ConnectInfo<core::net::socket_addr::SocketAddr>"
        | "axum::extract::connect_info::MockConnectInfo<core::net::socket_addr::SocketAddr>"
        | "axum_core::extract::default_body_limit::DefaultBodyLimitKind"
        | "core::net::socket_addr::SocketAddr"
        | "hyper::upgrade::OnUpgrade"
        | "hyper::ext::HeaderCaseMap"
        | "hyper::ext::OriginalHeaderOrder"
        | "hyper::ext::Protocol"
        | "tonic::transport::server::conn::TcpConnectInfo"
        | "tonic::extensions::GrpcMethod"
        | "tonic::extensions::GrpcMethod<'_>"
        | "tower_http::request_id::RequestId"
        | "tracing::span::Span"
        | "opentelemetry::context::Context"
        | "alloc::sync::Arc<sentry_core::hub::Hub>"
        // These only wrap the cookies, which the layer sees for itself.
        | "tower_cookies::Cookies"
        | "tower_sessions_core::session::Session" => TypeKind::Harmless,
        "axum::extract::nested_path::NestedPath" => TypeKind::Nested,
        "axum::extract::request_parts::OriginalUri" => TypeKind::OtherAxum,
        _ if name.starts_with("tower_stampede::") || is_pool(name) => TypeKind::Harmless,
        _ => TypeKind::Unknown,
    }
}

/// A pool's parameters only say which kind of connection it holds.
#[rustfmt::skip]
fn is_pool(name: &str) -> bool {
    let name = name.strip_prefix("alloc::sync::Arc<").unwrap_or(name);
    matches!(
        name.split(['<', '>']).next().unwrap_or_default(),
        "sqlx_core::pool::Pool" | "deadpool::managed::Pool" | "deadpool::managed::pool::Pool"
        | "bb8::api::Pool" | "r2d2::Pool" | "mysql_async::conn::pool::Pool"
        | "sea_orm::database::db_connection::DatabaseConnection" | "mongodb::client::Client"
        | "redis::client::Client" | "redis::aio::connection_manager::ConnectionManager"
        | "redis::aio::multiplexed_connection::MultiplexedConnection" | "fred::clients::pool::Pool"
        | "reqwest::async_impl::client::Client"
    )
}

#[inline]
fn starts_with_any(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}
