//! Counts how often each check was made, and how often an exception spared it.

use std::fmt;

macro_rules! checks {
    ($($name:ident $title:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(in crate::simulation) enum Check {
            $($name,)+
        }

        const CHECKS: &[(Check, &str)] = &[$((Check::$name, $title),)+];
    };
}

checks! {
    HasLease "promise 1: a compute has a lease of its own",
    KeepsLease "promise 1: the lease lasts through the compute",
    TrueReason "promise 1: the reason to go without a lease is true",
    NoNeedlessCompute "promise 1: a fresh value is not computed again",
    OnlyTheOwner "promise 2: only the owner fills, renews or releases",
    WriteWins "promise 3: no answer from before an invalidation",
    CaughtUp "promise 3: nor just after catch_up",
    DependencyWins "promise 3: nor from before that of a dependency",
    ReplayWins "promise 3: nor from before one that a failover lost",
    MarkHolds "promise 3: a marked value is served only as allowed",
    RefreshIsNew "promise 3: refresh returns a new value",
    OutdatedInput "promise 3: nothing from outdated inputs is stored fresh",
    ReplicaLag "promise 3: nothing from a lagging replica stays fresh",
    Age "policy: no answer is older than allowed",
    RightAnswer "promise 4: an answer is whole, and for its request",
    Private "promise 4: a private answer is not shared",
    ErrorHasCause "promise 5: every error is the origin's",
    InTime "promise 6: a request ends in time",
    GivenBack "promise 6: leases and slots are given back",
    Shares "promise 8: the shares add up to no more than the limit",
    NothingLeft "promise 6: no task, record or copy is left",
    Cap "promise 7: the caps on computes hold",
    TwoPerKey "promise 7: at most two computes and one check of a key in a process",
    BusyKey "promise 7: a busy key is answered",
    OwnVersion "version: no answer is from another version",
    OwnAnswer "shadow: a caller gets its own compute's answer",
    NoWait "shadow: a caller waits for nothing but the store",
    NoFalseAlarm "checks: an origin that invalidates in time is not reported",
    Reported "checks: a forgotten invalidation is reported",
    Healed "checks: a forgotten invalidation is healed",
}

#[derive(Clone, Copy, Default)]
struct Counts {
    checked: u64,
    excused: u64,
}

#[derive(Default)]
pub(in crate::simulation) struct Tally {
    counts: [Counts; CHECKS.len()],
    /// The first check that failed.
    pub breach: Option<String>,
}

impl Tally {
    pub(in crate::simulation) fn expect(
        &mut self,
        check: Check,
        holds: bool,
        details: impl FnOnce() -> String,
    ) {
        self.count(check, 1);
        if !holds && self.breach.is_none() {
            self.breach = Some(format!("{}: {}", CHECKS[check as usize].1, details()));
        }
    }

    pub(super) fn count(&mut self, check: Check, times: u64) {
        self.counts[check as usize].checked += times;
    }

    /// An exception applies, so the check is not made, whether or not it would have failed.
    pub(in crate::simulation) fn excuse(&mut self, check: Check) {
        self.counts[check as usize].excused += 1;
    }

    pub(in crate::simulation) fn add(&mut self, other: &Self) {
        for (own, other) in self.counts.iter_mut().zip(other.counts) {
            own.checked += other.checked;
            own.excused += other.excused;
        }
    }

    pub(in crate::simulation) fn unused(&self) -> Vec<Check> {
        let all = CHECKS.iter().map(|(check, _)| *check);
        all.filter(|check| self.counts[*check as usize].checked == 0).collect()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:>10} {:>9}", "checked", "excused")?;
        for (counts, (_, title)) in self.counts.iter().zip(CHECKS) {
            writeln!(f, "{:>10} {:>9}  {title}", counts.checked, counts.excused)?;
        }
        Ok(())
    }
}
