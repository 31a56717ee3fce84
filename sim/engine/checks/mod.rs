//! Holds what happened in a run against the promises.

mod answers;
mod computes;
mod limits;
mod shadow;
mod tally;
mod writes;

pub(super) use self::tally::{Check, Tally};
use super::history::{History, Version};
use super::ledger::Ledger;
use super::scenario::Scenario;

/// All that is known about a run that has ended.
struct Facts<'a> {
    scenario: &'a Scenario,
    history: &'a History,
    ledger: &'a Ledger,
}

impl Facts<'_> {
    /// Whether the result may change what the process does. That of a check or another build may not.
    fn may_affect(&self, version: &Version, process: usize) -> bool {
        self.scenario.is_same_build(version.process, process) && !version.is_check()
    }
}

pub(super) fn check_all(
    scenario: &Scenario,
    history: &History,
    ledger: &Ledger,
    tally: &mut Tally,
) {
    tally.count(Check::OnlyTheOwner, ledger.owner_checks);
    if let Some(trespass) = &ledger.trespass {
        tally.expect(Check::OnlyTheOwner, false, || trespass.clone());
    }
    let facts = Facts { scenario, history, ledger };
    facts.check_answers(tally);
    facts.check_writes(tally);
    facts.check_computes(tally);
    facts.check_limits(tally);
    facts.check_shadow(tally);
}
