//! Lifetimes, as pure functions of time.

use std::time::Duration;

use serde::{Deserialize, Deserializer};

use crate::error::{Error, field_readers};

const DEFAULT_JITTER: f64 = 0.1;

/// `max_lifetime` is divided by this to give the most that stale windows may take from a lifetime.
const WINDOW_DIVISOR: u32 = 10;

/// The longest lifetime after which a stale window can still be counted.
const ENDLESS: Duration = Duration::from_secs(u64::MAX / 4);

/// How long a value is fresh, and how long it may be served stale after that.
///
/// A response's own `Cache-Control` or `Expires` wins over the policy. As a response extension,
/// a `Policy` replaces the layer's for that one response.
///
/// ```
/// use std::time::Duration;
/// use tower_stampede::Policy;
///
/// let policy = Policy::fresh_for(Duration::from_secs(30))
///     .stale_while_revalidate(Duration::from_secs(60));
///
/// let configured = r#"{ "fresh_for": "30s", "stale_while_revalidate": "1m" }"#;
/// assert_eq!(policy, serde_json::from_str(configured)?);
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    #[serde(deserialize_with = "fresh_for")]
    pub(crate) fresh_for: Duration,
    #[serde(default, deserialize_with = "stale_while_revalidate")]
    pub(crate) stale_while_revalidate: Duration,
    #[serde(default, deserialize_with = "stale_if_error")]
    pub(crate) stale_if_error: Duration,
    #[serde(default, deserialize_with = "not_found_for")]
    pub(crate) not_found_for: Option<Duration>,
    #[serde(default = "default_jitter", deserialize_with = "jitter")]
    jitter: f64,
    #[serde(default, deserialize_with = "early_refresh")]
    pub(crate) early_refresh: bool,
}

impl Policy {
    /// A value is fresh for this long after its compute ends.
    ///
    /// With zero, only responses that state their own lifetime are stored.
    pub const fn fresh_for(lifetime: Duration) -> Self {
        Self {
            fresh_for: lifetime,
            stale_while_revalidate: Duration::ZERO,
            stale_if_error: Duration::ZERO,
            not_found_for: None,
            jitter: DEFAULT_JITTER,
            early_refresh: false,
        }
    }

    /// For this long past its lifetime, a value is served at once while one refresh runs.
    #[must_use]
    pub const fn stale_while_revalidate(mut self, window: Duration) -> Self {
        self.stale_while_revalidate = window;
        self
    }

    /// For this long past its lifetime, a value is served when its compute fails or `wait` runs out.
    #[must_use]
    pub const fn stale_if_error(mut self, window: Duration) -> Self {
        self.stale_if_error = window;
        self
    }

    /// The lifetime of a 404 or 410. By default it is that of any other response.
    #[must_use]
    pub const fn not_found_for(mut self, lifetime: Duration) -> Self {
        self.not_found_for = Some(lifetime);
        self
    }

    /// Shortens each lifetime by a random part of it, up to this one (0.1 by default), so that
    /// entries filled together do not expire together.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless the fraction is at least 0 and below 1.
    pub fn jitter(mut self, fraction: f64) -> Result<Self, Error> {
        self.jitter = check_jitter(fraction)?;
        Ok(self)
    }

    /// Lets a hit in the last quarter of a lifetime start the refresh, the more likely the nearer
    /// the end and the slower the compute. Off by default.
    #[must_use]
    pub const fn early_refresh(mut self, on: bool) -> Self {
        self.early_refresh = on;
        self
    }

    /// The form in which an entry holds it.
    pub(crate) fn to_words(self) -> [u64; 6] {
        let not_found_for = self.not_found_for.unwrap_or(self.fresh_for);
        let [a, b, c, d] =
            [self.fresh_for, self.stale_while_revalidate, self.stale_if_error, not_found_for]
                .map(millis);
        [a, b, c, d, self.jitter.to_bits(), self.early_refresh.into()]
    }

    pub(crate) fn from_words(mut next: impl FnMut() -> Option<u64>) -> Option<Self> {
        let mut time = || next().map(Duration::from_millis);
        let policy = Self::fresh_for(time()?).stale_while_revalidate(time()?);
        let policy = policy.stale_if_error(time()?).not_found_for(time()?);
        Some(policy.jitter(f64::from_bits(next()?)).ok()?.early_refresh(next()? != 0))
    }

    /// Shortens `lifetime` by the jitter; `random` is uniform in [0, 1).
    pub(crate) fn jittered(&self, lifetime: Duration, random: f64) -> Duration {
        let cut = lifetime.as_secs_f64() * self.jitter * random;
        lifetime.saturating_sub(Duration::try_from_secs_f64(cut).unwrap_or_default())
    }

    /// The lifetime of a value that states none of its own; `random` is uniform in [0, 1).
    pub(crate) fn lifetime(&self, random: f64) -> Lifetime {
        if self.fresh_for.is_zero() {
            return Lifetime::default();
        }
        let fresh = self.jittered(self.fresh_for, random);
        Lifetime::new(fresh, self.stale_while_revalidate, self.stale_if_error)
            .with_jitter_of(self, random)
    }
}

pub(crate) fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}

fn check_jitter(fraction: f64) -> Result<f64, Error> {
    if (0.0..1.0).contains(&fraction) {
        return Ok(fraction);
    }
    let reason = format!("must be at least 0 and below 1, not {fraction}");
    Err(Error::invalid("jitter", reason))
}

fn default_jitter() -> f64 {
    DEFAULT_JITTER
}

fn jitter<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    let fraction = f64::deserialize(input).map_err(|error| Error::invalid("jitter", error));
    fraction.and_then(check_jitter).map_err(serde::de::Error::custom)
}

field_readers! {
    humantime_serde::deserialize => Duration: fresh_for, stale_while_revalidate, stale_if_error;
    humantime_serde::deserialize => Option<Duration>: not_found_for;
    Deserialize::deserialize => bool: early_refresh;
}

/// The ages at which an entry's uses end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Lifetime {
    pub fresh: Duration,
    /// Served without waiting, while a refresh runs.
    pub servable: Duration,
    /// Served in place of a failure.
    pub on_error: Duration,
    /// Held by the store, if only for its validators.
    pub kept: Duration,
    /// Whether `stale-if-error` is set, even if its window ends no later than the other.
    pub has_error_window: bool,
    /// Whether the origin forbids serving the entry once it is no longer fresh.
    pub must_revalidate: bool,
    /// The part that [`capped`](Self::capped) takes off a lifetime that it cuts, in units of 2⁻³².
    pub jitter: u32,
}

impl Lifetime {
    pub(crate) fn new(fresh: Duration, while_revalidating: Duration, if_error: Duration) -> Self {
        let fresh = fresh.min(ENDLESS);
        let servable = fresh.saturating_add(while_revalidating);
        let on_error = fresh.saturating_add(if_error).max(servable);
        let has_error_window = !if_error.is_zero();
        Self { fresh, servable, on_error, kept: on_error, has_error_window, ..Self::default() }
    }

    /// Has the policy's jitter apply if the lifetime is cut; `random` is uniform in [0, 1).
    pub(crate) fn with_jitter_of(self, policy: &Policy, random: f64) -> Self {
        Self { jitter: (policy.jitter * random * f64::from(u32::MAX)) as u32, ..self }
    }

    /// What is left for a value that was already this old when it arrived.
    pub(crate) fn aged(self, age: Duration) -> Self {
        self.map(|end| end.saturating_sub(age))
    }

    /// Fits all uses into `longest`. A lifetime that would leave no room for its stale windows is cut
    /// and jittered anew. Any other stays as it is, and only its windows are cut.
    pub(crate) fn capped(self, longest: Duration) -> Self {
        let window = self.on_error.saturating_sub(self.fresh);
        let room = longest - window.min(longest / WINDOW_DIVISOR);
        let mut surplus = Duration::ZERO;
        if self.fresh > room {
            let jitter = room.mul_f64(f64::from(self.jitter) / f64::from(u32::MAX));
            surplus = self.fresh - room.saturating_sub(jitter);
        }
        Self { jitter: 0, ..self.aged(surplus).map(|end| end.min(longest)) }
    }

    pub(crate) fn kept_at_least(self, time: Duration) -> Self {
        Self { kept: self.kept.max(time), ..self }
    }

    /// Whether anyone but the holder's own caller may be given the value.
    pub(crate) fn is_shareable(&self) -> bool {
        self.servable.as_millis() > 0
    }

    /// The rule of "Optimal Probabilistic Cache Stampede Prevention"; `random` is in (0, 1].
    pub(crate) fn is_due_early(&self, age: Duration, compute_time: Duration, random: f64) -> bool {
        let left = self.fresh.saturating_sub(age);
        left <= self.fresh / 4 && -compute_time.as_secs_f64() * random.ln() >= left.as_secs_f64()
    }

    fn map(self, change: impl Fn(Duration) -> Duration) -> Self {
        Self {
            fresh: change(self.fresh),
            servable: change(self.servable),
            on_error: change(self.on_error),
            kept: change(self.kept),
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn secs(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn jitter_only_shortens_and_by_a_tenth_at_most() {
        let policy = Policy::fresh_for(secs(100));
        assert_eq!(policy.jittered(secs(100), 0.0), secs(100));
        assert_eq!(policy.jittered(secs(100), 0.5), secs(95));
        let drawn: Vec<_> = (0..100).map(|_| policy.lifetime(fastrand::f64()).fresh).collect();
        assert!(drawn.iter().all(|fresh| (secs(90)..=secs(100)).contains(fresh)));
        assert!(drawn.iter().any(|fresh| *fresh != drawn[0]));
    }

    #[test]
    fn the_two_stale_windows_both_start_at_expiry() {
        let lifetime = Lifetime::new(secs(10), secs(5), secs(60));
        assert_eq!((lifetime.servable, lifetime.on_error), (secs(15), secs(70)));
    }

    #[test]
    fn the_longest_durations_are_capped_without_overflow() {
        let policy = Policy::fresh_for(Duration::MAX).stale_if_error(Duration::MAX);
        assert_eq!(policy.lifetime(fastrand::f64()).capped(secs(9)).kept, secs(9));
    }

    #[test]
    fn a_capped_lifetime_keeps_its_jitter_and_a_stale_window() {
        let capped = |policy: Policy, random| {
            let Lifetime { fresh, servable, on_error, .. } =
                policy.lifetime(random).capped(secs(1000));
            [fresh, servable, on_error].map(|end| end.as_secs_f64().round() as u64)
        };
        for lifetime in [secs(2000), Duration::MAX] {
            let long = Policy::fresh_for(lifetime);
            assert_eq!(capped(long, 0.5), [950; 3]);
            assert_eq!(capped(long.jitter(0.4).unwrap(), 0.5), [800; 3]);
            assert_eq!(capped(long.stale_while_revalidate(secs(20)), 0.0), [980, 1000, 1000]);
            let windows = long.stale_while_revalidate(secs(5)).stale_if_error(lifetime);
            assert_eq!(capped(windows, 0.5), [855, 860, 1000]);
            assert_eq!(capped(windows.jitter(0.0).unwrap(), 0.5), [900, 905, 1000]);
        }
        let short = Policy::fresh_for(secs(800)).stale_if_error(secs(9000));
        assert_eq!(capped(short, 0.0), [800, 800, 1000]);
    }

    #[test]
    fn early_refresh_needs_the_last_quarter_and_a_long_enough_draw() {
        let lifetime = Lifetime::new(secs(100), secs(0), secs(0));
        let one_compute = (-1.0_f64).exp();
        assert!(!lifetime.is_due_early(secs(74), secs(1000), one_compute));
        assert!(lifetime.is_due_early(secs(91), secs(10), one_compute));
        assert!(!lifetime.is_due_early(secs(89), secs(10), one_compute));
    }
}
