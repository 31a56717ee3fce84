//! The state machine's transitions. No test here needs a runtime.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::event::{Action, Demand, Event, Finding, Reply};
use super::machine::{Flight, STORE_ALLOWANCE};
use super::phase::{Phase, ReadCause};
use crate::config::Config;
use crate::engine::markers::Marker;
use crate::engine::outcome::Outcome;
use crate::engine::permit::{NoLease, Permit};
use crate::limit::Priority;
use crate::stats::FailureKind;
use crate::store::{Digest, Failure, Handover, OutcomeRecord, Token};

type TestEvent = Event<()>;

const LEASE: Duration = Duration::from_secs(3);
const HOLD: Duration = Duration::from_secs(36);
const STARTED: TestEvent = Event::Started { longest_hold: HOLD };
const WON: TestEvent = Event::Replied(Reply::Won);
const CHANGED: TestEvent = Event::Replied(Reply::Changed);
const HANDED_OVER: OutcomeRecord =
    OutcomeRecord::HandedOver(Handover { variant: Digest([7; Digest::LEN]), stored_after: LEASE });
const VALUE: Action<()> = Action::Answer(Some(Outcome::Value(())));
const START_AGAIN: Action<()> = Action::Answer(None);

fn demand(priority: Priority) -> Demand {
    Demand { priority, timeouts: Config::default().timeouts() }
}

fn busy(epoch: u8) -> TestEvent {
    Event::Replied(Reply::Busy { epoch: format!("a-{epoch}:0").into(), left: LEASE })
}

fn ended(outcome: OutcomeRecord, applies_for: Duration) -> TestEvent {
    let record = outcome.encode(&Token::new(), Duration::ZERO);
    Event::Replied(Reply::Ended { record, left: applies_for, has_fallback: false })
}

/// Returns the flight after those events, all at the time `now`, and the actions of the last.
fn after(priority: Priority, events: &[TestEvent], now: Instant) -> (Flight, Vec<Action<()>>) {
    let mut flight = Flight::new(&Config::default(), demand(priority), now);
    let mut actions = Vec::new();
    for event in events {
        actions = flight.handle(event.clone(), now);
    }
    (flight, actions)
}

#[track_caller]
fn check(events: &[TestEvent], now: Instant, phase: Phase, actions: &[Action<()>]) {
    let (flight, taken) = after(Priority::Read, events, now);
    assert_eq!(flight.phase(), phase, "after {events:?}");
    assert_eq!(taken, actions, "after {events:?}");
}

fn without_lease(reason: NoLease) -> Phase {
    Phase::Starting(Permit::NoLease(reason))
}

#[test]
fn a_holder_goes_from_the_queue_to_the_fill() {
    use Event::*;
    let now = Instant::now();
    let permit = Permit::Lease;
    let deadline = now + HOLD;
    let steps = [
        (SlotGranted, Phase::Acquiring, vec![]),
        (WON, Phase::Starting(permit), vec![]),
        (STARTED, Phase::Computing { permit, deadline }, vec![]),
        (HeadArrived, Phase::Streaming { permit, deadline }, vec![]),
        (Computed, Phase::Filling, vec![Action::Fill]),
        (Filled(Outcome::Value(())), Phase::Ended, vec![VALUE]),
    ];
    let mut events = Vec::new();
    for (event, phase, actions) in steps {
        events.push(event);
        check(&events, now, phase, &actions);
    }
}

#[test]
fn a_flight_that_waits_for_another_process_holds_no_slot() {
    use Action::*;
    use Event::*;
    let now = Instant::now();
    let waiting = [SlotGranted, busy(1)];
    check(&waiting, now, Phase::Waiting { next_poll: now + LEASE / 2 }, &[FreeSlot]);
    for (events, phase, actions) in [
        (vec![LeaseReleased], Phase::Reading(ReadCause::Released), vec![]),
        (vec![LeaseReleased, Found(())], Phase::Ended, vec![VALUE]),
        (vec![LeaseReleased, Read(Finding::Unchanged)], Phase::Acquiring, vec![]),
        (vec![LeaseInDoubt], Phase::Acquiring, vec![]),
        (vec![Deadline, Replied(Reply::Free)], Phase::Queued, vec![]),
        (vec![Deadline, SlotGranted, WON], Phase::Starting(Permit::Lease), vec![CountTakeover]),
        (vec![Demand(None)], Phase::Ended, vec![START_AGAIN]),
    ] {
        check(&[&waiting[..], &events].concat(), now, phase, &actions);
    }
}

#[test]
fn each_compute_without_the_lease_names_its_reason() {
    use Event::*;
    let now = Instant::now();
    let contradiction = [CHANGED, Read(Finding::Unchanged), Deadline];
    let not_storable = ended(OutcomeRecord::NotStorable, LEASE);
    for (events, reason) in [
        (vec![Replied(Reply::Down)], NoLease::StoreDown),
        (vec![Replied(Reply::Silent)], NoLease::StoreDown),
        (vec![Replied(Reply::ShutDown)], NoLease::ShutDown),
        (vec![not_storable, busy(1)], NoLease::NotStorable),
        ([&contradiction[..], &contradiction, &contradiction].concat(), NoLease::Contradiction),
    ] {
        check(&[&[SlotGranted], &events[..]].concat(), now, without_lease(reason), &[]);
    }
    check(&[QueueIsLong, Replied(Reply::Down)], now, Phase::Queued, &[]);
}

#[test]
fn only_a_long_run_of_voided_computes_that_leave_no_value_ends_the_wait_for_others() {
    use Event::*;
    let now = Instant::now();
    let half_of_wait = Config::default().wait / 2;
    let fill = [LeaseReleased, Read(Finding::NewValue)];
    let handover = [LeaseInDoubt, ended(HANDED_OVER, Duration::ZERO), Read(Finding::Unchanged)];
    for (between, waited, goes_alone) in [
        (&[LeaseInDoubt][..], half_of_wait, true),
        (&[LeaseInDoubt], half_of_wait / 2, false),
        (&fill, half_of_wait, false),
        (&handover, half_of_wait, false),
    ] {
        let events = [&[SlotGranted, busy(1), LeaseInDoubt, busy(2)], between, &[SlotGranted]];
        let (mut flight, _) = after(Priority::Read, &events.concat(), now);
        flight.handle(busy(3), now + waited);
        assert_eq!(flight.phase() == without_lease(NoLease::Voided), goes_alone, "{between:?}");
    }
}

#[test]
fn a_silent_store_is_waited_for_while_the_holders_lease_lasts() {
    let now = Instant::now();
    let events = [Event::SlotGranted, busy(1), Event::Deadline, Event::SlotGranted];
    for (later, is_waited_for) in [(LEASE / 2, true), (LEASE, false)] {
        let (mut flight, _) = after(Priority::Read, &events, now);
        flight.handle::<()>(Event::Replied(Reply::Silent), now + later);
        assert_eq!(matches!(flight.phase(), Phase::Pausing { .. }), is_waited_for);
        assert_eq!(flight.has_slot(), !is_waited_for);
    }
}

#[test]
fn an_outcome_applies_if_it_is_from_during_the_flight_or_still_in_force() {
    use Action::*;
    use Event::*;
    let now = Instant::now();
    let failed = OutcomeRecord::Failed(Failure::ERROR);
    let second = Duration::from_secs(1);
    check(&[SlotGranted, ended(failed, second)], now, Phase::Acquiring, &[]);
    check(
        &[SlotGranted, ended(OutcomeRecord::Unshareable, Duration::ZERO)],
        now,
        Phase::Acquiring,
        &[],
    );
    check(
        &[SlotGranted, ended(OutcomeRecord::Unshareable, LEASE)],
        now,
        Phase::Ended,
        &[Mark(Marker::HitForPass, second), FreeSlot, Answer(Some(Outcome::Unshareable))],
    );
    let failure = Outcome::Failed(FailureKind::Status, Failure::ERROR);
    check(
        &[SlotGranted, busy(1), Deadline, ended(failed, second)],
        now,
        Phase::Ended,
        &[Mark(Marker::BackOff, second), Answer(Some(failure))],
    );
}

#[test]
fn a_handed_over_value_is_read_only_if_its_record_is_from_during_the_flight() {
    use Event::*;
    let now = Instant::now();
    let record = || ended(HANDED_OVER, Duration::ZERO);
    check(&[SlotGranted, record()], now, Phase::Acquiring, &[]);
    let (flight, _) = after(Priority::Read, &[SlotGranted, busy(1), Deadline, record()], now);
    assert!(matches!(flight.phase(), Phase::Reading(ReadCause::HandedOver(_))));
}

#[test]
fn a_flight_waits_for_the_holder_again_once_a_not_storable_record_has_run_out() {
    let now = Instant::now();
    let events = [Event::SlotGranted, ended(OutcomeRecord::NotStorable, Duration::ZERO), busy(1)];
    check(&events, now, Phase::Waiting { next_poll: now + LEASE / 2 }, &[Action::FreeSlot]);
}

#[test]
fn the_lease_and_the_slot_go_back_when_nothing_needs_them() {
    use Action::*;
    use Event::*;
    let now = Instant::now();
    check(&[SlotGranted, WON, NoJob], now, Phase::Ended, &[ReleaseLease, FreeSlot, START_AGAIN]);
    check(&[Demand(None)], now, Phase::Ended, &[FreeSlot, START_AGAIN]);
    check(&[SlotGranted, WON, STARTED, Deadline], now, Phase::Filling, &[Fill]);
    let shut_down =
        Phase::Computing { permit: Permit::NoLease(NoLease::ShutDown), deadline: now + HOLD };
    check(&[SlotGranted, WON, STARTED, GraceOver], now, shut_down, &[ReleaseLease, FreeSlot]);
}

#[test]
fn a_flight_is_a_refresh_again_when_its_last_waiter_has_left() {
    let now = Instant::now();
    let give_up = now + Config::default().wait;
    let joined = Event::Demand(Some(demand(Priority::Read)));
    let (mut flight, _) = after(Priority::Refresh, &[joined], now);
    assert_eq!(flight.deadline(), None);
    flight.handle::<()>(Event::Demand(Some(demand(Priority::Refresh))), now);
    assert_eq!(flight.deadline(), Some(give_up));
    assert_eq!(flight.handle(Event::Deadline, give_up), [Action::FreeSlot, START_AGAIN]);
}

#[test]
fn wait_runs_out_for_computes_and_slots_but_not_for_a_slow_store() {
    use Event::*;
    let now = Instant::now();
    for (events, is_blocked) in [
        (vec![], false),
        (vec![SlotGranted, CHANGED], false),
        (vec![QueueIsLong], true),
        (vec![SlotGranted, busy(1), Deadline], true),
        (vec![SlotGranted, WON, STARTED], true),
    ] {
        assert_eq!(after(Priority::Read, &events, now).0.is_blocked(), is_blocked, "{events:?}");
    }
    let (mut flight, _) = after(Priority::Read, &[SlotGranted, CHANGED], now);
    flight.handle::<()>(Read(Finding::NoValue), now + 2 * STORE_ALLOWANCE);
    assert!(flight.is_blocked());
}

/// What a task would hold, going by the events that the flight took and its actions.
#[derive(Debug, Default, PartialEq)]
struct Holdings {
    has_slot: bool,
    has_lease: bool,
    answers: usize,
}

fn random_event(rng: &mut fastrand::Rng, flight: &Flight) -> TestEvent {
    let outcomes = [
        OutcomeRecord::Failed(Failure::ERROR),
        OutcomeRecord::Unshareable,
        OutcomeRecord::NotStorable,
        OutcomeRecord::Voided,
        HANDED_OVER,
        OutcomeRecord::Declined { gone: false },
    ];
    let findings = [Finding::NewValue, Finding::NoValue, Finding::Unchanged, Finding::Unanswered];
    match rng.u8(..26) {
        0 => Event::Demand(rng.choice([Priority::Read, Priority::Refresh]).map(demand)),
        1 if rng.u8(..4) == 0 => Event::Demand(None),
        1 | 2 => Event::Deadline,
        3 | 4 => Event::SlotGranted,
        5 => Event::QueueIsLong,
        // The task asks the store for the lease only while it has a slot.
        6 if flight.has_slot() => WON,
        6 | 7 => Event::Replied(if flight.has_slot() { Reply::ShutDown } else { Reply::Free }),
        8 | 9 => busy(rng.u8(..3)),
        10 => CHANGED,
        11 => ended(rng.choice(outcomes).unwrap(), LEASE * rng.u32(..2)),
        12 => {
            Event::Replied(Reply::Ended { record: Bytes::new(), left: LEASE, has_fallback: true })
        }
        13 => Event::Replied(Reply::Silent),
        14 => Event::Replied(Reply::Down),
        15 => Event::LeaseReleased,
        16 => Event::LeaseInDoubt,
        17 => Event::Found(()),
        18 | 19 => Event::Read(rng.choice(findings).unwrap()),
        20 => STARTED,
        21 => Event::NoJob,
        22 => Event::HeadArrived,
        23 => Event::Computed,
        24 => Event::GraceOver,
        _ => Event::Filled(Outcome::Value(())),
    }
}

/// Once its waiters have left, a flight gets only the events that its phase is sure to bring.
fn certain_event(flight: &Flight) -> TestEvent {
    match flight.phase() {
        _ if flight.demand().is_some() => Event::Demand(None),
        Phase::Acquiring => Event::Replied(Reply::Silent),
        Phase::Reading(_) => Event::Read(Finding::Unanswered),
        Phase::Starting(_) => Event::NoJob,
        Phase::Filling => Event::Filled(Outcome::TIMED_OUT),
        phase => {
            assert!(flight.deadline().is_some(), "nothing ends {phase:?}");
            Event::Deadline
        }
    }
}

fn step(flight: &mut Flight, held: &mut Holdings, event: TestEvent, now: Instant) {
    match (&event, flight.phase()) {
        (Event::SlotGranted, Phase::Queued | Phase::Acquiring) => held.has_slot = true,
        (Event::Replied(Reply::Won), Phase::Acquiring) => held.has_lease = true,
        _ => {}
    }
    for action in flight.handle(event, now) {
        match action {
            Action::FreeSlot => held.has_slot = false,
            Action::ReleaseLease => assert!(std::mem::take(&mut held.has_lease), "released twice"),
            Action::Fill => *held = Holdings { answers: held.answers, ..Holdings::default() },
            Action::Answer(_) => held.answers += 1,
            Action::Mark(..) | Action::CountTakeover | Action::WarnOfContradiction => {}
        }
    }
    assert_eq!(flight.has_slot(), held.has_slot);
    match flight.phase() {
        Phase::Starting(permit) => {
            assert!(held.has_slot, "a compute starts without a slot");
            assert_eq!(held.has_lease, permit == Permit::Lease);
        }
        Phase::Computing { permit, .. } | Phase::Streaming { permit, .. } => {
            assert_eq!(held.has_lease, permit == Permit::Lease);
        }
        Phase::Queued | Phase::Waiting { .. } => assert!(!held.has_slot && !held.has_lease),
        _ => assert!(!held.has_lease),
    }
}

#[test]
fn from_any_events_a_flight_ends_answers_once_and_gives_everything_back() {
    for seed in 0..20_000 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut now = Instant::now();
        let mut flight = Flight::new(&Config::default(), demand(Priority::Read), now);
        let mut held = Holdings::default();
        for _ in 0..rng.usize(..120) {
            now += Duration::from_millis(rng.u64(..500));
            let event = random_event(rng, &flight);
            step(&mut flight, &mut held, event, now);
        }
        for _ in 0..5 {
            if flight.phase() != Phase::Ended {
                let event = certain_event(&flight);
                step(&mut flight, &mut held, event, now);
            }
        }
        assert_eq!(flight.phase(), Phase::Ended, "seed {seed}");
        assert_eq!(held, Holdings { answers: 1, ..Holdings::default() }, "seed {seed}");
    }
}
