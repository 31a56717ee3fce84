//! Warns once when caution costs a route many of its hits, and says which line would win them back.
//!
//! A *loss* is a request that went to the service because of a cookie, a header or an extension that
//! no option mentions. Clients choose most of those names, so all that is kept or logged is bounded.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use http::header::COOKIE;
use http::{HeaderMap, HeaderName};
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::store::Digest;

/// A route is judged after so many losses.
const LOSSES: u32 = 50;

/// The route gets no warning if it had more hits than this for each loss.
const HITS_PER_LOSS: u32 = 2;

/// A thread counts one in so many hits and bypasses, which keeps them quick.
const HIT_SAMPLE: u32 = 13;
pub(crate) const BYPASS_SAMPLE: u32 = 5;

const MAX_ROUTES: usize = 1000;
const MAX_FAMILIES: usize = 1000;
const MAX_NAMES_COUNTED: usize = 64;
const MAX_NAMES_LOGGED: usize = 5;

/// The longest name of a route, cookie or header that is kept.
const MAX_NAME: usize = 64;

/// Routes that a client may have invented have a bound of their own, so that they cannot silence
/// the routes that the program has declared.
const MAX_WARNINGS: usize = 200;
const MAX_UNDECLARED_WARNINGS: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cause {
    Cookie,
    Credential,
    Header,
    Extension,
    /// The extension of a router that the layer cannot read.
    Router,
    /// A response header.
    Token,
}

/// The route that a request counts under.
#[derive(Clone, Copy)]
pub(crate) struct RouteName<'a> {
    pub text: &'a str,
    pub is_declared: bool,
}

pub(crate) struct Advice {
    tallies: Cache<String, Arc<Mutex<Tally>>>,
    /// The last compute of each family, which tells what set the next one apart.
    last_misses: Cache<Digest, Arc<Miss>>,
    /// The misses keep no value of a header, only its hash.
    hasher: RandomState,
    warnings: AtomicUsize,
    undeclared_warnings: AtomicUsize,
}

#[derive(Default)]
struct Tally {
    losses: u32,
    hits: u32,
    names: BTreeMap<Cause, BTreeMap<String, u32>>,
    warned: Vec<Cause>,
}

struct Miss {
    fresh_until: Instant,
    headers: Vec<(HeaderName, u64)>,
}

impl Default for Advice {
    fn default() -> Self {
        Self {
            tallies: Cache::new(MAX_ROUTES),
            last_misses: Cache::new(MAX_FAMILIES),
            hasher: RandomState::new(),
            warnings: AtomicUsize::new(0),
            undeclared_warnings: AtomicUsize::new(0),
        }
    }
}

impl Advice {
    #[inline]
    pub(crate) fn note_hit<'a>(&self, route: impl FnOnce() -> RouteName<'a>) {
        thread_local!(static HITS: Cell<u32> = const { Cell::new(0) });
        let hits = (HITS.get() + 1) % HIT_SAMPLE;
        HITS.set(hits);
        if hits == 0
            && let Some(tally) = self.tallies.get(cut(route().text))
            && let Some(mut tally) = tally.try_lock()
        {
            tally.hits = tally.hits.saturating_add(HIT_SAMPLE);
        }
    }

    /// Returns the keyed headers in which a compute differs from the last one of its family, if that
    /// one's entry would otherwise have answered it.
    pub(crate) fn differing_headers(
        &self,
        family: Digest,
        keyed: &[HeaderName],
        request: &HeaderMap,
        fresh_until: Instant,
    ) -> Vec<HeaderName> {
        let hash_of = |name| self.hasher.hash_one(Vec::from_iter(request.get_all(name)));
        let keyed = keyed.iter().filter(|name| name.as_str().len() <= MAX_NAME);
        let headers = keyed.take(MAX_NAMES_COUNTED).map(|name| (name.clone(), hash_of(name)));
        let this = Arc::new(Miss { fresh_until, headers: headers.collect() });
        let last = self.last_misses.get(&family).filter(|last| Instant::now() < last.fresh_until);
        self.last_misses.insert(family, this.clone());
        let Some(last) = last else { return Vec::new() };

        let mut differing = Vec::new();
        for header in this.headers.iter().chain(&last.headers) {
            let is_in_both = this.headers.contains(header) && last.headers.contains(header);
            if !is_in_both && !differing.contains(&header.0) {
                differing.push(header.0.clone());
            }
        }
        differing
    }

    /// Whether this bypass is one of those that are counted.
    pub(crate) fn samples_bypass(&self) -> bool {
        thread_local!(static BYPASSES: Cell<u32> = const { Cell::new(0) });
        BYPASSES.set((BYPASSES.get() + 1) % BYPASS_SAMPLE);
        BYPASSES.get() == 0
    }

    /// Counts so many losses, which these names have caused.
    pub(crate) fn note_loss<'a>(
        &self,
        namespace: &str,
        route: RouteName<'_>,
        losses: u32,
        names: impl Iterator<Item = (Cause, &'a str)>,
    ) {
        let route = RouteName { text: cut(route.text), ..route };
        let Ok(tally) = self.tallies.get_or_insert_with(route.text, || Ok::<_, ()>(Arc::default()))
        else {
            return;
        };
        let Some(mut tally) = tally.try_lock() else { return };
        let findings = tally.add_losses(losses, names);
        drop(tally);
        for (cause, names) in findings {
            let (logged, most) = if route.is_declared {
                (&self.warnings, MAX_WARNINGS)
            } else {
                (&self.undeclared_warnings, MAX_UNDECLARED_WARNINGS)
            };
            if logged.fetch_add(1, Relaxed) < most {
                tracing::warn!(namespace, route = route.text, "{}", warning(cause, &names));
            }
        }
    }
}

impl Tally {
    /// Returns the warnings that are due.
    fn add_losses<'a>(
        &mut self,
        losses: u32,
        names: impl Iterator<Item = (Cause, &'a str)>,
    ) -> Vec<(Cause, Vec<String>)> {
        let mut is_loss = false;
        for (cause, name) in names.take(MAX_NAMES_COUNTED) {
            if self.warned.contains(&cause) {
                continue;
            }
            is_loss = true;
            // A type's name is the program's, and is of no use if it is cut.
            let name = if cause == Cause::Extension { name } else { cut(name) };
            let counts = self.names.entry(cause).or_default();
            if let Some(count) = counts.get_mut(name) {
                *count += losses;
            } else if counts.len() < MAX_NAMES_COUNTED {
                counts.insert(name.to_owned(), losses);
            }
        }
        if is_loss {
            self.losses += losses;
        }
        if self.losses < LOSSES {
            return Vec::new();
        }

        let warned = std::mem::take(&mut self.warned);
        let judged = std::mem::replace(self, Self { warned, ..Self::default() });
        if judged.hits > LOSSES * HITS_PER_LOSS {
            return Vec::new();
        }
        let mut findings = Vec::new();
        for (cause, counts) in judged.names {
            // A rare name costs little, and may be one visitor's secret.
            let mut common: Vec<_> = counts.into_iter().filter(|(_, n)| *n >= LOSSES / 5).collect();
            common.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
            common.truncate(MAX_NAMES_LOGGED);
            if !common.is_empty() {
                self.warned.push(cause);
                findings.push((cause, common.into_iter().map(|(name, _)| name).collect()));
            }
        }
        findings
    }
}

fn cut(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME)]
}

fn warning(cause: Cause, names: &[String]) -> String {
    const PER_USER: &str =
        "authenticate outside the layer and add `.per_user(|user: &User| user.id)`";
    let first = names.first().map_or("", String::as_str);
    match cause {
        Cause::Cookie => format!(
            "many requests bypass the cache because of the cookies {names:?}; for a session \
             {PER_USER}, and only for those that never change the answer add \
             `.ignore_cookies({names:?})`"
        ),
        Cause::Credential => format!(
            "many requests bypass the cache because of the headers {names:?}; {PER_USER}, or add \
             `.credentials(Credentials::Shared)` if the answer is the same for everyone"
        ),
        Cause::Header => format!(
            "many requests miss the cache because the headers {names:?} differ between them; for \
             those that never change the answer add `.ignore_headers({names:?})`"
        ),
        Cause::Extension => format!(
            "many requests bypass the cache because of extensions of the types {names:?}; for a \
             user add `.per_user(|user: &{first}| user.id)`, for a tenant `per_tenant`, and only for \
             a type that never changes the answer `.ignore_extension::<{first}>()` or its like"
        ),
        Cause::Router => format!(
            "many requests bypass the cache because the layer cannot read their whole URL beside \
             {first}; add `.original_uri(|request| Some(&request.extensions.get::<OriginalUri>()?.0))`"
        ),
        Cause::Token => format!(
            "many responses are not shared because of a token in the headers {names:?}; if later \
             callers can do without, add `.omit_header(HeaderName::from_static({first:?}))`"
        ),
    }
}

/// What to call a credential in a warning. A cookie without `=` has only a value.
pub(crate) fn name_of_credential<'a>(header: &'a HeaderName, value: &'a [u8]) -> (Cause, &'a str) {
    if header != COOKIE {
        return (Cause::Credential, header.as_str());
    }
    let name = value.iter().position(|byte| *byte == b'=').map(|end| value[..end].trim_ascii());
    (Cause::Cookie, name.and_then(|name| str::from_utf8(name).ok()).unwrap_or("(no name)"))
}
