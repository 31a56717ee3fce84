use std::time::Duration;

use http::response::Parts;

use super::*;
use crate::policy::{Lifetime, Policy};
use crate::stats::Event;

const NOW: &str = "Sun, 06 Nov 1994 08:49:37 GMT";

const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Fresh for 100 s, with 10 s of stale-while-revalidate and 20 s of stale-if-error.
fn context() -> Context {
    let now = httpdate::parse_http_date(NOW).unwrap();
    let policy = Policy::fresh_for(secs(100)).stale_while_revalidate(secs(10));
    let policy = policy.stale_if_error(secs(20)).not_found_for(secs(5)).jitter(0.0).unwrap();
    Context {
        policy,
        control_header: None,
        private: false,
        has_fallback: false,
        has_body: false,
        has_invalidated: false,
        asked_at: now,
        answered_at: now,
    }
}

fn response(status: u16, headers: &str) -> Parts {
    let fields = headers.lines().map(|line| line.split_once(':').unwrap());
    let head = http::Response::builder().status(status);
    let head = fields.fold(head, |head, (name, value)| head.header(name, value.trim().as_bytes()));
    head.body(()).unwrap().into_parts().0
}

/// The seconds for which it is fresh, servable, and good in place of an error.
fn ends(status: u16, headers: &str, context: &Context) -> Result<[u64; 3], &'static str> {
    let Lifetime { fresh, servable, on_error, .. } =
        judge(&response(status, headers), context).map_err(Event::label)?.lifetime;
    Ok([fresh, servable, on_error].map(|end| end.as_secs()))
}

#[track_caller]
fn check(cases: &[(&str, Result<[u64; 3], &str>)]) {
    for (headers, expected) in cases {
        assert_eq!(ends(200, headers, &context()), *expected, "{headers}");
    }
}

#[test]
fn s_maxage_beats_max_age_beats_expires_beats_the_policy() {
    check(&[
        ("", Ok([100, 110, 120])),
        ("expires: Sun, 06 Nov 1994 08:50:07 GMT", Ok([30, 40, 50])),
        ("expires: sunday, 06-nov-94 08:50:07 gmt", Ok([30, 40, 50])),
        ("expires: Sun Nov  6 08:50:07 1994", Ok([30, 40, 50])),
        ("expires: 0\ncache-control: max-age=7", Ok([7, 17, 27])),
        ("cache-control: max-age=7\ncache-control: S-MaxAge=\"9\"", Ok([9, 9, 9])),
        ("cache-control: max-age=7, max-age=9, unknown=1", Ok([7, 17, 27])),
    ]);
}

#[test]
fn a_malformed_or_spent_lifetime_means_stale() {
    let directives = ["max-age", "max-age=", "max-age=-1", "max-age=1.5", "max-age=0", "no-cache"];
    for directive in directives.into_iter().chain(["s-maxage=x, max-age=60"]) {
        check(&[(&format!("cache-control: {directive}"), Err("stale"))]);
    }
    check(&[
        ("expires: 0", Err("stale")),
        ("expires: Sun, 06 Nov 1994 08:50:07 CET", Err("stale")),
        ("expires: Sat, 05 Nov 1994 08:49:37 GMT", Err("stale")),
        ("cache-control: max-age=60\nage: 99999999999999999999999", Err("stale")),
    ]);
}

#[test]
fn age_and_date_use_up_a_stated_lifetime_but_date_never_the_policys() {
    let minute_ago = "date: Sun, 06 Nov 1994 08:48:37 GMT";
    check(&[
        ("cache-control: max-age=90\nage: 30, 80\nage: 85", Ok([60, 70, 80])),
        ("cache-control: max-age=90\nage: -5\ndate: today", Ok([90, 100, 110])),
        (&format!("cache-control: max-age=90\nage: 30\n{minute_ago}"), Ok([30, 40, 50])),
        (&format!("expires: Sun, 06 Nov 1994 08:50:07 GMT\n{minute_ago}"), Ok([30, 40, 50])),
        ("cache-control: max-age=90\ndate: Mon, 07 Nov 1994 08:49:37 GMT", Ok([90, 100, 110])),
        (minute_ago, Ok([100, 110, 120])),
        ("age: 30", Ok([70, 80, 90])),
    ]);
}

#[test]
fn stated_stale_windows_win_and_revalidate_directives_close_them() {
    check(&[
        ("cache-control: stale-while-revalidate=1, Stale-If-Error=2", Ok([100, 101, 102])),
        ("cache-control: stale-while-revalidate=0, stale-if-error=0", Ok([100, 100, 100])),
        ("cache-control: s-maxage=5, stale-while-revalidate=3", Ok([5, 8, 8])),
        ("cache-control: max-age=0, stale-while-revalidate=3", Ok([0, 3, 3])),
        ("cache-control: must-revalidate, stale-if-error=9", Ok([100, 100, 100])),
        ("cache-control: max-age=5, Proxy-Revalidate", Ok([5, 5, 5])),
    ]);
}

#[test]
fn the_policy_covers_some_statuses_and_a_stated_lifetime_nearly_all() {
    for status in 100..600 {
        let by_policy = match status {
            200 | 203 | 204 | 300 | 301 | 308 => Some(100),
            404 | 410 => Some(5),
            _ => None,
        };
        let fresh = |headers| ends(status, headers, &context()).ok().map(|ends| ends[0]);
        assert_eq!(fresh(""), by_policy, "{status}");
        let is_storable = !matches!(status, 100..200 | 206 | 304);
        assert_eq!(fresh("cache-control: max-age=7"), is_storable.then_some(7), "{status}");
    }
    assert_eq!(ends(299, "cache-control: max-age=7, must-understand", &context()), Err("status"));
}

#[test]
fn an_error_never_replaces_a_copy_that_may_stand_in_for_it() {
    let context = Context { has_fallback: true, ..context() };
    assert_eq!(ends(503, "cache-control: max-age=7", &context), Err("status"));
}

#[test]
fn a_users_own_entry_may_be_private_but_nothing_else() {
    let context = Context { private: true, ..context() };
    assert!(ends(200, "cache-control: private", &context).is_ok());
    assert_eq!(ends(200, "cache-control: no-store", &context), Err("no-store"));
    assert_eq!(ends(200, "set-cookie: a=b", &context), Err("set-cookie"));
}

#[test]
fn a_validator_keeps_an_entry_a_bounded_while() {
    let kept = |headers: &str| judge(&response(200, headers), &context()).unwrap().lifetime.kept;
    assert_eq!(kept(""), secs(120));
    assert_eq!(kept("etag: \"1\""), secs(400));
    assert_eq!(kept(&format!("cache-control: no-cache\nlast-modified: {NOW}")), secs(300));
}

#[test]
fn jitter_leaves_a_stated_lifetime_alone() {
    let context = Context { policy: Policy::fresh_for(secs(9)).jitter(0.9).unwrap(), ..context() };
    assert_eq!(ends(200, "cache-control: max-age=1000", &context), Ok([1000; 3]));
}

#[test]
fn no_header_bytes_cause_a_panic() {
    let names = "cache-control age date expires vary cache-groups retry-after etag last-modified \
                 range if-range if-none-match if-modified-since";
    let pieces = ["max-age", "bytes=", "=", "-", ",", "\"", "\\", " ", "W/", "*", "9", "é", NOW];
    for seed in 0..5000 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut lines = String::new();
        for name in names.split_whitespace() {
            let piece = |rng: &mut fastrand::Rng| {
                pieces[rng.usize(..pieces.len())].repeat(rng.choice([1, 1, 25]).unwrap())
            };
            let value: String = (0..rng.u8(..5)).map(|_| piece(rng)).collect();
            lines.extend(rng.bool().then(|| format!("{name}: {value}\n")));
        }
        let head = response(200, &lines);
        if let Ok(Storable { lifetime: it, .. }) = judge(&head, &context()) {
            assert!([it.fresh, it.servable, it.on_error, it.kept].is_sorted(), "seed {seed}");
        }
        let range = conditional::range(&head.headers, &head.headers, 10);
        assert!(
            range.is_none_or(|range| range.start <= range.end && range.end <= 10),
            "seed {seed}"
        );
    }
}
