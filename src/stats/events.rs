//! The things that a cache counts, and their names as metrics.

/// The metric that counts an event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Metric {
    /// `stampede_requests_total`, with this `outcome`.
    Outcome(&'static str),
    /// `stampede_requests_total`, bypassed for this `reason`.
    Bypass(&'static str),
    /// `stampede_failed_computes_total`, with this `kind`.
    Failure(&'static str),
    /// `stampede_unstored_computes_total`, with this `reason`, which is the word in `Cache-Status`.
    Unstored(&'static str),
    /// `stampede_verified_hits_total`, with this `result`.
    Verified(&'static str),
    /// A counter of its own, for the whole namespace.
    Own { name: &'static str, help: &'static str },
}

impl Metric {
    /// What tells the event from the others of its variant.
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Outcome(label)
            | Self::Bypass(label)
            | Self::Failure(label)
            | Self::Unstored(label)
            | Self::Verified(label) => label,
            Self::Own { name, .. } => name,
        }
    }
}

/// Defines [`Event`] beside each one's metric.
macro_rules! events {
    ($($event:ident: $metric:expr,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Event { $($event,)+ }

        /// In the order of [`Event`].
        pub(super) const METRICS: &[Metric] = {
            use Metric::*;
            &[$($metric,)+]
        };
    };
}

events! {
    NearHit: Outcome("near_hit"),
    Hit: Outcome("hit"),
    Stale: Outcome("stale"),
    Collapsed: Outcome("collapsed"),
    Computed: Outcome("computed"),
    Refused: Outcome("refused"),
    BypassMethod: Bypass("method"),
    BypassCredentials: Bypass("credentials"),
    BypassExtension: Bypass("extension"),
    BypassDeclined: Bypass("declined"),
    BypassRequest: Bypass("request"),
    BypassUnshareable: Bypass("unshareable"),
    BypassDisabled: Bypass("disabled"),
    FailedError: Failure("error"),
    FailedPanic: Failure("panic"),
    FailedTimeout: Failure("timeout"),
    FailedStatus: Failure("status"),
    FailedBody: Failure("body"),
    UnstoredNoStore: Unstored("no-store"),
    UnstoredPrivate: Unstored("private"),
    UnstoredSetCookie: Unstored("set-cookie"),
    UnstoredToken: Unstored("token"),
    UnstoredAddress: Unstored("address"),
    UnstoredInvalidations: Unstored("invalidations"),
    UnstoredVary: Unstored("vary"),
    UnstoredStatus: Unstored("status"),
    UnstoredNoLifetime: Unstored("no-lifetime"),
    UnstoredStale: Unstored("stale"),
    UnstoredStream: Unstored("stream"),
    UnstoredBroken: Unstored("broken"),
    UnstoredRejected: Unstored("rejected"),
    UnstoredCacheGroups: Unstored("cache-groups"),
    UnstoredValidator: Unstored("validator"),
    UnstoredVoided: Unstored("voided"),
    UnstoredTimeout: Unstored("timeout"),
    VerifiedSame: Verified("same"),
    VerifiedOutdated: Verified("outdated"),
    VerifiedUnstable: Verified("unstable"),
    Takeover: Own {
        name: "stampede_takeovers_total",
        help: "Leases taken after waiting for a holder that left no value.",
    },
    RefusedFill: Own {
        name: "stampede_refused_fills_total",
        help: "Values not stored because of an invalidation or a lost lease.",
    },
    FailedInvalidation: Own {
        name: "stampede_failed_invalidations_total",
        help: "Invalidations that Redis did not take at the first try.",
    },
    TooManyDependencies: Own {
        name: "stampede_too_many_dependencies_total",
        help: "Values and responses that were built from too many keys and URLs to follow.",
    },
    UnreadableValue: Own {
        name: "stampede_unreadable_values_total",
        help: "Values that did not decode as their type.",
    },
}

impl Event {
    pub(super) const COUNT: usize = METRICS.len();

    pub(crate) fn label(self) -> &'static str {
        METRICS[self as usize].label()
    }
}

/// How a compute failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureKind {
    Error,
    Panic,
    Timeout,
    /// A response with a failing status.
    Status,
    /// A response whose body broke or stalled, or that `store_if` took for an error.
    Body,
}

impl FailureKind {
    pub(super) const COUNT: usize = 5;

    pub(super) fn event(self) -> Event {
        match self {
            Self::Error => Event::FailedError,
            Self::Panic => Event::FailedPanic,
            Self::Timeout => Event::FailedTimeout,
            Self::Status => Event::FailedStatus,
            Self::Body => Event::FailedBody,
        }
    }
}

/// A duration that is added up.
#[derive(Clone, Copy)]
pub(crate) enum Timer {
    Compute,
    Wait,
}

/// A number that goes up and down.
#[derive(Clone, Copy)]
pub(crate) enum Level {
    Computes,
    Waiters,
}
