//! What real browsers send.

/// The 25 headers of Chrome behind a CDN and a load balancer. Each visitor has its own agent,
/// referrer, address, request id and trace.
pub fn chrome_headers(visitor: usize) -> Vec<(&'static str, String)> {
    let address = format!("198.51.{}.{}", 100 + visitor / 250, 1 + visitor % 250);
    let agent = format!(
        "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) \
         Chrome/131.0.{visitor}.0 Safari/537.36"
    );
    let accept = "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,\
                  image/apng,*/*;q=0.8,application/signed-exchange;v=b3;q=0.7";
    vec![
        ("host", "shop.example".into()),
        (
            "sec-ch-ua",
            r#""Google Chrome";v="131", "Chromium";v="131", "Not_A Brand";v="24""#.into(),
        ),
        ("sec-ch-ua-mobile", "?0".into()),
        ("sec-ch-ua-platform", r#""Windows""#.into()),
        ("upgrade-insecure-requests", "1".into()),
        ("user-agent", agent),
        ("accept", accept.into()),
        ("sec-fetch-site", "cross-site".into()),
        ("sec-fetch-mode", "navigate".into()),
        ("sec-fetch-user", "?1".into()),
        ("sec-fetch-dest", "document".into()),
        ("referer", format!("https://search.example/?q={visitor}")),
        ("accept-encoding", "gzip, deflate, br, zstd".into()),
        ("accept-language", "en-US,en;q=0.9".into()),
        ("priority", "u=0, i".into()),
        ("cf-ray", format!("{visitor:016x}-FRA")),
        ("cf-connecting-ip", address.clone()),
        ("cf-visitor", r#"{"scheme":"https"}"#.into()),
        ("cdn-loop", "cloudflare; loops=1".into()),
        ("x-forwarded-for", format!("{address}, 10.0.0.7")),
        ("x-forwarded-proto", "https".into()),
        ("x-forwarded-port", "443".into()),
        ("x-amzn-trace-id", format!("Root=1-67891233-{visitor:024x}")),
        ("x-request-id", format!("{visitor:032x}")),
        ("traceparent", format!("00-{visitor:032x}-00f067aa0ba902b7-01")),
    ]
}

pub fn analytics_cookies(visitor: usize) -> String {
    format!("_ga=GA1.2.{visitor}.1700000000; _gid=GA1.2.{visitor}; _fbp=fb.1.1700000000.{visitor}")
}
