//! Every way in which a compute comes to run.

/// What allows a compute to run. All but the lease are exceptions to "one recompute".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Permit {
    /// The flight has won the key's lease. No other process computes until that is voided or expires.
    Lease,
    /// The flight computes once for its own process, and has a slot.
    NoLease(NoLease),
    /// One caller computes for itself, in no flight. It counts as a request that is not cached.
    Alone(Alone),
    /// The compute verifies a hit in the background, and has a slot. Nothing is stored.
    Check,
}

/// Why a flight computes without the lease. Nothing is stored in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NoLease {
    /// The store did not answer the request for the lease or refused it, or left reads unanswered.
    StoreDown,
    /// Another process holds the lease, but the key's last value could not be stored. So waiting
    /// for that process would bring no value.
    NotStorable,
    /// Another process holds the lease, but half of `wait` has passed, and invalidations have voided
    /// two computes in a row without a value being handed over.
    Voided,
    /// Three times in a row, the acquire script saw a new entry that a read did not find.
    Contradiction,
    /// The cache has shut down. A compute that outlasts the grace gives its lease up too.
    ShutDown,
}

/// Why a caller computes for itself. A request that bypasses the layer is not among these, since it
/// never reaches the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Alone {
    /// The setting `enabled` is false.
    Disabled,
    /// The key's last answer could not be shared, or its last answer to such a caller.
    HitForPass,
    /// The caller has had two setbacks, such as a compute that was declined or an entry that it cannot
    /// read. Or `Vary` has sent it to too many keys.
    NoProgress,
    /// The caller would have been refused, and `pass_after_wait` is set.
    PassAfterWait,
    /// Under `shadow`, the caller would have had a hit or waited.
    Shadow,
}

impl Permit {
    /// Whether the compute runs as it would for a fill, though its result is at most compared.
    pub(crate) fn is_only_compared(self) -> bool {
        matches!(self, Self::Check | Self::Alone(Alone::Shadow))
    }

    /// Otherwise the compute is for its own caller alone, and its result is of no use to the cache.
    pub(crate) fn is_shared(self) -> bool {
        !matches!(self, Self::Alone(_)) || self.is_only_compared()
    }
}

impl NoLease {
    /// Whether the store works, so that it can tell afterwards if the value was invalidated.
    pub(super) fn has_working_store(self) -> bool {
        matches!(self, Self::NotStorable | Self::Voided)
    }
}
