//! What a seed puts the engine through, and the settings that all seeds share.

use std::time::Duration;

use super::item::Item;
use super::shards::Topology;
use crate::cache::CacheBuilder;

pub(super) const PROCESSES: usize = 3;

pub(super) const LEASE: Duration = ms(300);
pub(super) const NEAR_TTL: Duration = ms(100);
pub(super) const WAIT: Duration = ms(2000);
pub(super) const COMPUTE_TIMEOUT: Duration = ms(1500);
pub(super) const MAX_BODY_TIME: Duration = ms(400);
pub(super) const RETRY_AFTER: Duration = ms(100);
pub(super) const PASS_FOR: Duration = ms(300);
pub(super) const REPLICA_LAG: Duration = ms(400);
pub(super) const MAX_BODY: usize = 32 << 10;

/// How long the store keeps a compute's result at least, for those who waited for it.
pub(super) const LINGER: Duration = ms(600);

/// The longest that a sound origin takes.
pub(super) const QUICK_COMPUTE: Duration = ms(150);

/// The longest that a call or a reply takes when all is well.
pub(super) const LATENCY: Duration = ms(10);
pub(super) const MESSAGE_DELAY: Duration = ms(40);
pub(super) const CALL_TIMEOUT: Duration = ms(50);

pub(super) const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(super) fn chance(percent: u8) -> bool {
    fastrand::u8(..100) < percent
}

pub(super) fn up_to(longest: Duration) -> Duration {
    ms(fastrand::u64(..=longest.as_millis() as u64))
}

pub(super) fn one_of<T: Copy>(all: &[T]) -> T {
    all[fastrand::usize(..all.len())]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Theme {
    /// Only messages and the origin fail.
    SoundStore,
    /// Calls are lost, late and repeated, and processes pause or are cut off.
    RoughNetwork,
    /// Nothing is invalidated.
    NoWrites,
    /// The origin is sound, and one key is invalidated more often than a compute takes.
    BusyKey,
    /// One shard goes back to an older state.
    Failover,
    /// The store evicts entries and epochs.
    Evictions,
}

/// Whether a process compares its hits with the origin.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mode {
    Plain,
    VerifyHits(f64),
    Shadow,
}

impl Mode {
    pub(super) fn draw() -> Self {
        one_of(&[Self::Plain, Self::VerifyHits(one_of(&[0.2, 1.0])), Self::Shadow])
    }
}

#[derive(Debug)]
pub(super) struct Scenario {
    pub theme: Theme,
    pub topology: Topology,
    /// What the clients ask for.
    pub items: &'static [Item],
    /// The share of messages that are lost, in percent.
    pub message_loss: u8,
    /// The share of computes that fail, hang, or give what cannot be stored, in percent.
    pub mishaps: u8,
    /// The share of writes that only mark stale, in percent.
    pub soft_writes: u8,
    pub longest_lifetime: Duration,
    pub has_clears: bool,
    pub has_shutdown: bool,
    pub has_near_cache: [bool; PROCESSES],
    /// Each process's `version`. Elsewhere in the simulation, a version is one result for an item.
    pub builds: [Option<&'static str>; PROCESSES],
    pub modes: [Mode; PROCESSES],
    pub max_recomputes: Option<usize>,
    pub max_local_computes: Option<usize>,
    pub adaptive_recomputes: bool,
    /// Otherwise the language is in the key, and `Vary` selects nothing.
    pub trust_vary: bool,
    pub soft_timeout: Option<Duration>,
    pub pass_after_wait: bool,
    pub track_dependencies: bool,
    pub serve_marked_stale: bool,
    pub has_replica_lag: bool,
}

impl Scenario {
    pub(super) fn draw() -> Self {
        use Theme::{BusyKey, Evictions, Failover, NoWrites, RoughNetwork, SoundStore};
        use Topology::{Cluster, OneServer, Proxy};

        let theme = match fastrand::u8(..100) {
            0..40 => SoundStore,
            40..65 => RoughNetwork,
            65..72 => NoWrites,
            72..80 => BusyKey,
            80..93 => Failover,
            _ => Evictions,
        };
        let workloads =
            [Item::ROWS, Item::ROWS, Item::NESTED, Item::NESTED, Item::PAGES, Item::ALL];
        let mut scenario = Self {
            theme,
            topology: one_of(&[OneServer, OneServer, OneServer, Cluster, Cluster, Proxy]),
            items: one_of(&workloads),
            message_loss: one_of(&[0, 5, 40]),
            mishaps: one_of(&[0, 10, 30]),
            soft_writes: one_of(&[10, 40, 80]),
            longest_lifetime: one_of(&[ms(10), ms(60), ms(300), ms(1000), ms(4000)]),
            has_clears: chance(25),
            has_shutdown: chance(20),
            has_near_cache: std::array::from_fn(|_| chance(70)),
            builds: [None; PROCESSES],
            modes: [Mode::Plain; PROCESSES],
            max_recomputes: chance(25).then(|| fastrand::usize(1..3)),
            max_local_computes: chance(10).then(|| fastrand::usize(1..3)),
            adaptive_recomputes: chance(25),
            trust_vary: chance(50),
            soft_timeout: chance(15).then(|| up_to(QUICK_COMPUTE)),
            pass_after_wait: chance(10),
            track_dependencies: chance(70),
            serve_marked_stale: chance(60),
            has_replica_lag: chance(30),
        };
        if chance(20) {
            scenario.builds = std::array::from_fn(|_| one_of(&[None, Some("old"), Some("new")]));
        }
        if chance(25) {
            scenario.modes = std::array::from_fn(|_| Mode::draw());
        }
        // The memo needs dependencies, and each kind of write reaches a recalled value in its own way.
        if chance(10) {
            scenario.items = Item::DIAMOND;
            scenario.track_dependencies = true;
            scenario.has_clears = true;
        }
        if theme == BusyKey {
            scenario.items = Item::ROWS;
            scenario.mishaps = 0;
            scenario.max_recomputes = None;
            scenario.max_local_computes = None;
            scenario.adaptive_recomputes = false;
        }
        // These are the conditions under which lost invalidations have to be sent again.
        if theme == Failover {
            scenario.topology = one_of(&[OneServer, Cluster]);
            scenario.message_loss = 0;
            scenario.longest_lifetime = ms(4000);
            scenario.has_shutdown = false;
            scenario.has_near_cache = [true; PROCESSES];
        }
        scenario
    }

    pub(super) fn configure(&self, builder: CacheBuilder, process: usize) -> CacheBuilder {
        let mut builder = builder
            .lease(LEASE)
            .wait(WAIT)
            .compute_timeout(COMPUTE_TIMEOUT)
            .retry_after(RETRY_AFTER)
            .pass_for(PASS_FOR)
            .max_body(MAX_BODY)
            .max_body_time(MAX_BODY_TIME)
            .near_ttl(NEAR_TTL)
            .near_size(if self.has_near_cache[process] { 3 * MAX_BODY } else { 0 })
            .adaptive_recomputes(self.adaptive_recomputes)
            .pass_after_wait(self.pass_after_wait)
            .track_dependencies(self.track_dependencies)
            .serve_marked_stale(self.serve_marked_stale);
        if let Some(build) = self.builds[process] {
            builder = builder.version(build);
        }
        builder = match self.modes[process] {
            Mode::Plain => builder,
            Mode::VerifyHits(share) => builder.verify_hits(share),
            Mode::Shadow => builder.shadow(true),
        };
        if let Some(cap) = self.max_recomputes {
            builder = builder.max_recomputes(cap);
        }
        if let Some(cap) = self.max_local_computes {
            builder = builder.max_local_computes(cap);
        }
        if let Some(soft_timeout) = self.soft_timeout {
            builder = builder.soft_timeout(soft_timeout);
        }
        if self.has_replica_lag {
            builder = builder.replica_lag(REPLICA_LAG);
        }
        builder
    }

    /// How long the process may go on serving a copy whose invalidation it has not heard.
    pub(super) fn trust(&self, process: usize) -> Duration {
        if self.has_near_cache[process] { NEAR_TTL } else { Duration::ZERO }
    }

    pub(super) fn is_shadow(&self, process: usize) -> bool {
        self.modes[process] == Mode::Shadow
    }

    pub(super) fn is_same_build(&self, process: usize, other: usize) -> bool {
        self.builds[process] == self.builds[other]
    }

    pub(super) fn has_cap(&self) -> bool {
        self.max_recomputes.is_some() || self.max_local_computes.is_some()
    }
}
