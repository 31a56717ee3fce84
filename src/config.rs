//! A cache's settings, and their checks.

use std::time::Duration;

use humantime_serde::deserialize as time;
use serde::Deserialize;

use crate::error::{Error, SHORTEST, check_duration, field_readers};

/// Redis takes no string beyond 512 MiB, and an entry holds more than its body.
const LARGEST_BODY: usize = 256 << 20;

const LONGEST_VERSION: usize = 128;

/// A cache's settings as read from your configuration, for [`CacheBuilder::settings`](crate::CacheBuilder::settings).
///
/// The fields are named after the builder's methods, and all are optional. Durations are
/// written like `500ms` or `30s`, sizes in bytes.
///
/// ```
/// use tower_stampede::{Cache, Settings, Store};
///
/// let settings: Settings = serde_json::from_str(r#"{ "lease": "5s", "max_recomputes": 8 }"#)?;
/// let cache = Cache::builder(&Store::memory(), "shop").settings(settings).build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Config")]
pub struct Settings(pub(crate) Config);

impl TryFrom<Config> for Settings {
    type Error = Error;

    fn try_from(config: Config) -> Result<Self, Error> {
        config.check().map(|()| Self(config))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub(crate) struct Version(Option<String>);

impl<T: Into<String>> From<T> for Version {
    fn from(text: T) -> Self {
        Self(Some(text.into()))
    }
}

impl Version {
    /// A version that was read from a file or a command ends in a line break.
    pub(crate) fn text(&self) -> Option<&str> {
        self.0.as_deref().map(str::trim)
    }
}

/// A number from 0 to 1, once it has been checked.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(transparent)]
pub(crate) struct Fraction(pub f64);

impl Eq for Fraction {}

impl From<f64> for Fraction {
    fn from(share: f64) -> Self {
        Self(share)
    }
}

/// The settings that each handle of a cache can have for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Timeouts {
    pub wait: Duration,
    pub compute: Duration,
    pub soft: Option<Duration>,
}

/// Defines each setting's field, default and serde reader.
macro_rules! fields {
    ($($(#[$doc:meta])+ $name:ident($argument:ty) $reader:literal by $read:path => $type:ty = $default:expr;)+) => {
        #[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub(crate) struct Config {
            $(#[serde(deserialize_with = $reader)] pub $name: $type,)+
        }

        field_readers! { $($read => $type: $name;)+ }

        impl Default for Config {
            fn default() -> Self {
                Self { $($name: $default,)+ }
            }
        }
    };
}

/// Gives the list of settings to a macro, so that one line defines a field here and a method of the builder.
macro_rules! for_all_settings {
    ($define:ident) => {
        $define! {
            /// With `false`, every request and call goes to the origin and nothing is stored. Invalidations
            /// still go out, for the processes that do cache. On by default.
            ///
            /// Processes can thus be switched one at a time. Nothing protects the origin meanwhile. To do without
            /// Redis alone, use the store URL `memory://`.
            enabled(bool) "enabled" by Deserialize::deserialize => bool = true;
            /// The build of your service, such as its git commit. Each version has its own entries, so a deploy
            /// that changes a template serves none of the old pages. None by default.
            ///
            /// All versions of a namespace share its invalidations, tags, `clear`, limit and locks. A new
            /// version starts cold, and after a rollback the old entries that no write has ended are hits again.
            /// The text is 1 to 128 bytes without control characters, and spaces around it do not count. In a
            /// configuration it must be a string, since `1.10` and `1.1` are the same number.
            version(impl Into<String>) "version" by Deserialize::deserialize => Version = Version(None);
            /// The share of fresh hits, from 0 to 1, whose request or closure runs in the background, to be
            /// compared with the entry. 0 by default.
            ///
            /// If they differ, a caller at least 1 s later gives a second run. An entry that both runs contradict
            /// alike, and that no invalidation has ended, is `outdated`: it is logged and invalidated. If the runs
            /// differ from each other, the route is logged as `unstable`. See
            /// [`Stats::verified_hits`](crate::Stats::verified_hits).
            ///
            /// The origin gets at most twice this share of the hits. A run never queues. It takes a slot of the limit only while
            /// no process is short of one, and not a process's last free slot unless that is its only one. A batch is drawn as a whole, and takes one run.
            verify_hits(f64) "verify_hits" by Deserialize::deserialize => Fraction = Fraction(0.0);
            /// With `true`, every caller gets the origin's own answer, and none waits for another, queues or is
            /// refused. Off by default.
            ///
            /// The cache still fills and invalidates, and its statistics count what it would have done. Each hit
            /// that it would have had is compared with the origin's answer, as by [`verify_hits`](Self::verify_hits).
            /// It makes no call to the origin of its own, and [`get`](crate::Cache::get) returns `None`.
            ///
            /// A miss still takes its round trips to Redis. A request that may fill an entry loses its analytics
            /// cookies. Processes can be switched one at a time.
            shadow(bool) "shadow" by Deserialize::deserialize => bool = false;
            /// The lease's TTL: 3 s by default. After a holder crashes, its waiters are delayed by this
            /// long at most. A live holder renews its lease every third of it.
            ///
            /// A lease outlives a silent connection if it lasts at least six times
            /// [`redis_timeout`](crate::StoreBuilder::redis_timeout).
            lease(Duration) "lease" by time => Duration = Duration::from_secs(3);
            /// How long a compute may run, up to a response's head: 30 s by default.
            ///
            /// Its callers then get the stale copy, or else a 504 or [`Error::ComputeTimeout`]. This also bounds a
            /// write whose client has hung up, and a pause in a body that has a `Content-Length`.
            compute_timeout(Duration) "compute_timeout" by time => Duration = Duration::from_secs(30);
            /// How long a caller waits for another caller's compute or for a slot: 30 s by default.
            ///
            /// The caller then gets the stale copy, or else a 503 with `Retry-After` or [`Error::Refused`].
            wait(Duration) "wait" by time => Duration = Duration::from_secs(30);
            /// After a recompute has taken this long, its callers get the stale copy if `stale_if_error`
            /// allows. The compute goes on and fills. Off by default.
            ///
            /// The holder's own caller gets the copy too. A cold key has no copy, so its callers wait as usual.
            soft_timeout(Duration) "soft_timeout" by time => Option<Duration> = None;
            /// Whether a caller that would be refused runs its own compute. Off by default, since that is
            /// the stampede.
            pass_after_wait(bool) "pass_after_wait" by Deserialize::deserialize => bool = false;
            /// How often a waiting process asks the store, if messages do not work: 50 ms by default.
            poll(Duration) "poll" by time => Duration = Duration::from_millis(50);
            /// After a failure, how long a stale copy is served with no new attempt: 1 s by default.
            retry_after(Duration) "retry_after" by time => Duration = Duration::from_secs(1);
            /// Hit-for-pass: after an unshareable answer, how long callers do not wait for each other.
            /// 10 s by default.
            pass_for(Duration) "pass_for" by time => Duration = Duration::from_secs(10);
            /// How many callers may wait in this process: 50,000 by default.
            ///
            /// Further callers are treated as if [`wait`](Self::wait) had run out. A batch counts once for each
            /// key that it waits for.
            max_waiters(usize) "max_waiters" by Deserialize::deserialize => usize = 50_000;
            /// How many computes may run at once, across keys and processes. No limit by default.
            ///
            /// Each process keeps to its share of this number, and without Redis to an equal part of it. Requests
            /// that bypass the cache do not count. One run of a batch counts once.
            max_recomputes(usize) "max_recomputes" by Deserialize::deserialize => Option<usize> = None;
            /// Whether the processes together find out how many computes the origin can run without slowing
            /// down, and queue the rest. `max_recomputes`, if set, is the ceiling. Off by default.
            ///
            /// Requests that bypass the cache count too. Such a read queues for up to [`wait`](Self::wait), and then
            /// gets a 503. A write waits for 200 ms at most, and is never refused.
            adaptive_recomputes(bool) "adaptive_recomputes" by Deserialize::deserialize => bool = false;
            /// How many computes may run at once in this process, and how many refreshes may queue: 1,024 by
            /// default.
            max_local_computes(usize) "max_local_computes" by Deserialize::deserialize => usize = 1024;
            /// How many variants of a URL are stored, for each user: 64 by default.
            ///
            /// Beyond that, a new variant replaces the never-hit one that expires first. While all others are in
            /// use it gets an extra place, so a URL can have a few entries more. If `Vary` names a header that is
            /// not in the key, each combination of the keyed headers takes one more place.
            max_variants(usize) "max_variants" by Deserialize::deserialize => usize = 64;
            /// The longest that an entry is kept, stale windows included: 24 h by default. A longer lifetime
            /// is cut, and keeps its jitter and up to a tenth of this time for its stale windows.
            max_lifetime(Duration) "max_lifetime" by time => Duration = Duration::from_secs(24 * 3600);
            /// The largest body or value that is stored, in bytes: 8 MiB by default.
            ///
            /// It can be at most 256 MiB. A computed value needs 28 bytes more for its shape. Redis pauses to
            /// allocate a large entry, so with tens of MiB, raise
            /// [`redis_timeout`](crate::StoreBuilder::redis_timeout) too.
            ///
            /// A larger body is still shared by the callers in one process. Bodies have these further limits:
            ///
            /// | Limit | Value | Beyond it |
            /// |---|---|---|
            /// | Memory for bodies that are being collected, where each counts twice | 256 MiB for a process, or 3 × `max_body` if that is more | Bodies over 64 KiB are shared but not stored. |
            /// | Memory for a body that cannot be stored | 256 KiB | What slow clients have yet to read goes to files in `TMPDIR`. |
            /// | Memory for bodies over 256 KiB that clients still read, and that the near cache lacks | 128 MiB for a process | Further such bodies go to files. |
            /// | Files | 1 GiB for a response, 4 GiB for a process | The origin waits for the slowest client, which is cut off if it keeps others waiting for `max_body_time`. The same holds if a file cannot be written. |
            /// | Time for which a client that reads nothing keeps files | One to two minutes, or `max_body_time` if that is longer | The client is cut off. |
            /// | Downloads from Redis | 64 MiB at once for each tokio runtime | Further reads wait their turn. |
            max_body(usize) "max_body" by Deserialize::deserialize => usize = 8 << 20;
            /// How long a body may take and still be stored: 5 s by default.
            max_body_time(Duration) "max_body_time" by time => Duration = Duration::from_secs(5);
            /// The size of the near cache, in bytes: 64 MiB by default. Zero switches it off.
            ///
            /// Keep it above twice [`max_body`](Self::max_body).
            near_size(usize) "near_size" by Deserialize::deserialize => usize = 64 << 20;
            /// How long an invalidation whose message was lost may go unnoticed: 1 s by default.
            ///
            /// Within each such time, a process asks Redis whether it has heard every invalidation. If it has, its
            /// near copies are served for as long as they are fresh. Otherwise, and always with less than 50 ms,
            /// each copy is trusted for this long and then checked in Redis.
            near_ttl(Duration) "near_ttl" by time => Duration = Duration::from_secs(1);
            /// Whether all that a compute reads from this cache becomes a dependency of its result, through any
            /// number of levels. Invalidating, marking stale or setting a dependency, by its key, URL or tag,
            /// then does the same to what was built from it. On by default.
            ///
            /// This follows the reads in the compute's own task. A result of more than 4,096 keys and URLs
            /// follows none of them, and is fresh for 30 s at most.
            ///
            /// A key that `get` did not find, or whose compute failed, is a dependency too. The keys of one run of a
            /// batch all depend on everything that the run has read. An entry with dependencies takes one more
            /// round trip to fill and to read from Redis. An entry that was stored without this setting follows
            /// nothing until it is computed again.
            track_dependencies(bool) "track_dependencies" by Deserialize::deserialize => bool = true;
            /// With `false`, a copy that was marked stale is only a fallback. Callers wait for the new value,
            /// also during a [`refresh`](crate::Cache::refresh), and get the old one only where
            /// `stale_if_error` allows. On by default.
            ///
            /// [`get`](crate::Cache::get) then returns `None` for such a copy. To replace a value with no wait,
            /// compute it yourself and [`set`](crate::Cache::set) it.
            serve_marked_stale(bool) "serve_marked_stale" by Deserialize::deserialize => bool = true;
            /// How far your database's read replicas may lag. A value whose compute began within this time
            /// after an invalidation is fresh only until that time is over, and is then computed again. Only
            /// the processes that compute need this setting. Off by default.
            ///
            /// It costs one more round trip for each fill. Soft invalidations and `set` count as writes. Redis keeps
            /// the times of the latest 100,000 writes for an hour. A write beyond that number, or one that Redis may
            /// have missed in a failover, counts as a write of everything.
            replica_lag(Duration) "replica_lag" by time => Option<Duration> = None;
        }
    };
}

pub(crate) use for_all_settings;

for_all_settings!(fields);

impl Config {
    pub(crate) fn check(&self) -> Result<(), Error> {
        for (name, value, least) in [
            ("lease", self.lease, 3 * SHORTEST),
            ("compute_timeout", self.compute_timeout, SHORTEST),
            ("wait", self.wait, Duration::ZERO),
            ("soft_timeout", self.soft_timeout.unwrap_or_default(), Duration::ZERO),
            ("poll", self.poll, SHORTEST),
            ("retry_after", self.retry_after, Duration::ZERO),
            ("pass_for", self.pass_for, Duration::ZERO),
            ("max_lifetime", self.max_lifetime, SHORTEST),
            ("max_body_time", self.max_body_time, SHORTEST),
            ("near_ttl", self.near_ttl, Duration::ZERO),
            ("replica_lag", self.replica_lag.unwrap_or_default(), Duration::ZERO),
        ] {
            check_duration(name, value, least)?;
        }
        for (name, value) in [
            ("max_waiters", self.max_waiters),
            ("max_recomputes", self.max_recomputes.unwrap_or(1)),
            ("max_local_computes", self.max_local_computes),
            ("max_variants", self.max_variants),
            ("max_body", self.max_body),
        ] {
            if value == 0 {
                return Err(Error::invalid(name, "must be at least 1"));
            }
        }
        if self.max_body > LARGEST_BODY {
            return Err(Error::invalid("max_body", "must be at most 256 MiB"));
        }
        if !(0.0..=1.0).contains(&self.verify_hits.0) {
            return Err(Error::invalid(
                "verify_hits",
                "must be a share from 0 to 1, such as 0.001",
            ));
        }
        if let Some(text) = self.version.text() {
            if text.is_empty() {
                return Err(Error::invalid("version", "is empty; leave it out for no version"));
            }
            if text.len() > LONGEST_VERSION || text.contains(char::is_control) {
                return Err(Error::invalid(
                    "version",
                    "must be at most 128 bytes, without control characters",
                ));
            }
        }
        Ok(())
    }

    /// In the shadow no caller is held back, so the limits do not apply.
    pub(crate) fn in_effect(mut self) -> Self {
        if self.shadow {
            self.max_recomputes = None;
            self.adaptive_recomputes = false;
            self.max_local_computes = usize::MAX;
        }
        self
    }

    pub(crate) fn timeouts(&self) -> Timeouts {
        Timeouts { wait: self.wait, compute: self.compute_timeout, soft: self.soft_timeout }
    }

    /// The longest that a holder keeps its lease, even if its compute blocks a thread.
    pub(crate) fn longest_hold(&self, compute_timeout: Duration) -> Duration {
        compute_timeout + self.max_body_time + Duration::from_secs(1)
    }

    /// How long the records must last that a compute's fill will check.
    pub(crate) fn horizon(&self, compute_timeout: Duration) -> Duration {
        self.longest_hold(compute_timeout) + self.lease
    }

    /// How long the result of a compute must stay for every waiter to poll it.
    pub(crate) fn linger(&self) -> Duration {
        2 * self.poll + Duration::from_millis(500)
    }

    /// How long one confirmation of a near copy lasts.
    pub(crate) fn effective_near_ttl(&self) -> Duration {
        if self.near_size == 0 { Duration::ZERO } else { self.near_ttl }
    }
}
