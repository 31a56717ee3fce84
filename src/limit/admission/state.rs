//! The requests that wait and run, and the rules by which they start and end.

use std::collections::BTreeMap;
use std::time::Duration;

use super::running::{Count, Running};
use crate::limit::adaptive::{Adaptive, Pace};
use crate::limit::order::{Kind, Lane, Order, Place, Priority};
use crate::limit::rule::START;
use crate::limit::share::{OwnShare, Standing, Use};
use crate::store::MAX_LIMIT;

/// No request is written off sooner. It also stands for the duration of a lane that has never answered.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);

/// What starved lanes may add to the limit in the whole fleet, as a share of it. One gets half at most.
const EXTRA_SLOTS: f64 = 0.25;

/// Stands between a lane's name and a batch's size.
const BATCH_MARK: &str = " (up to ";

/// For each lane that waits.
const LONGEST_BACK_OFF: Duration = Duration::from_secs(1);

/// How a request has ended at the origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OriginOutcome {
    Value,
    Failure,
}

/// The limits whose shares come from the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pool {
    /// `max_recomputes`, which bounds only computes.
    Cap,
    /// The adaptive limit, which bounds all requests.
    Adaptive,
}

pub(super) const POOLS: [Pool; 2] = [Pool::Cap, Pool::Adaptive];

pub(crate) struct Bounds {
    pub max_local_computes: usize,
    pub max_recomputes: Option<usize>,
    pub is_adaptive: bool,
    pub lease: Duration,
}

pub(crate) struct Admission<T> {
    pub order: Order<T>,
    pub(super) max_local_computes: usize,
    pub(super) cap: Option<OwnShare>,
    pub(super) adaptive: Option<(OwnShare, Adaptive)>,
    running: BTreeMap<u64, Running>,
    last_id: u64,
    pub(super) computes: Count,
    pub(super) requests: Count,
    /// When the latest request began that the origin has answered in its usual time.
    last_prompt_start: Duration,
    pub(super) last_tick: Duration,
}

impl<T> Admission<T> {
    pub(crate) fn new(bounds: &Bounds) -> Self {
        let adaptive = || (OwnShare::new(START, bounds.lease), Adaptive::default());
        let cap = bounds.max_recomputes.map(|cap| cap.min(MAX_LIMIT));
        Self {
            order: Order::default(),
            max_local_computes: bounds.max_local_computes,
            cap: cap.map(|cap| OwnShare::new(cap, bounds.lease)),
            adaptive: bounds.is_adaptive.then(adaptive),
            running: BTreeMap::new(),
            last_id: 0,
            computes: Count::default(),
            requests: Count::default(),
            last_prompt_start: Duration::ZERO,
            last_tick: Duration::ZERO,
        }
    }

    /// Takes the next request out of the queue, if it may run. Returns it with its id.
    pub(crate) fn pop(&mut self, now: Duration) -> Option<(T, u64)> {
        let waiting_lanes = self.order.lanes.values().filter(|it| !it.waiting.is_empty()).count();
        let may_start = |lane: &Lane<T>, priority| {
            let may_borrow = lane.kind.is_value() && priority == Priority::Read;
            (!lane.kind.is_compute() || self.computes.has_room(self.compute_slots(), may_borrow))
                && (self.requests.has_room(self.request_slots(lane.kind), may_borrow)
                    || (priority < Priority::Refresh && self.is_starved(lane, waiting_lanes, now)))
        };
        let next = self.order.next(may_start);
        let started = next.and_then(|place| self.start_queued(&place, now));
        if started.is_none() {
            self.note_use(now);
        }
        started
    }

    /// Lets a request run that still waits, whatever the limits say.
    pub(crate) fn start_queued(&mut self, place: &Place, now: Duration) -> Option<(T, u64)> {
        let item = self.order.remove(place)?;
        let kind = self.order.lanes.get(&place.lane)?.kind;
        let has_own_slot = (!kind.is_compute()
            || self.computes.has_room(self.compute_slots(), false))
            && self.requests.has_room(self.request_slots(kind), false);
        let request = Running {
            lane: place.lane.clone(),
            kind,
            has_own_slot,
            granted: now,
            began: None,
            is_written_off: false,
        };
        self.order.note_start(&place.lane, kind, now);
        self.requests.add(&request);
        if kind.is_compute() {
            self.computes.add(&request);
        }
        self.last_id += 1;
        self.running.insert(self.last_id, request);
        Some((item, self.last_id))
    }

    pub(super) fn compute_slots(&self) -> usize {
        self.cap.as_ref().map_or(usize::MAX, |cap| cap.slots).min(self.max_local_computes)
    }

    pub(super) fn request_slots(&self, kind: Kind) -> usize {
        match &self.adaptive {
            None => usize::MAX,
            // A compute needs the store anyway, but no other request should wait for it.
            Some((share, _)) if share.standing == Standing::Absent && !kind.is_compute() => {
                share.limit
            }
            Some((share, _)) => share.slots,
        }
    }

    /// Slow requests, or those that hang, may hold all of a share. So a lane that gets no slot starts
    /// a request now and then anyway.
    fn is_starved(&self, lane: &Lane<T>, waiting_lanes: usize, now: Duration) -> bool {
        let Some((share, _)) = &self.adaptive else { return false };
        let lanes = waiting_lanes.max(2) as u32;
        let extra_slots = share.limit as f64 * EXTRA_SLOTS / f64::from(lanes);
        let mean = lane.mean.unwrap_or(LEAST_PATIENCE);
        let pause = mean.mul_f64(share.processes as f64 / extra_slots);
        // Its requests may be stuck in an overload, so it backs off while they are silent.
        let silence = lane.last_turn.saturating_sub(lane.silent_since);
        let back_off =
            if lane.running > 0 { silence.min(LONGEST_BACK_OFF * lanes) } else { Duration::ZERO };
        share.is_short && now >= lane.last_turn + pause.max(back_off)
    }

    /// The request goes to the origin, for so many keys. A batch does so once for each run. It takes
    /// longer the larger it is, so batches of about one size have a usual duration of their own.
    pub(crate) fn begin(&mut self, id: u64, keys: usize, now: Duration) {
        let Use { running, queued } = self.use_of(Pool::Adaptive);
        let Some(request) = self.running.get_mut(&id) else { return };
        request.began = Some(now);
        let Some((share, adaptive)) = &mut self.adaptive else { return };
        let route = match keys {
            0 | 1 => request.lane.clone(),
            _ => format!("{}{BATCH_MARK}{} keys)", request.lane, keys.next_power_of_two()).into(),
        };
        let is_extra = !request.has_own_slot;
        adaptive.began(id, &route, running + queued, share.processes, is_extra, now);
    }

    pub(crate) fn note_outcome(&mut self, id: u64, outcome: OriginOutcome, now: Duration) {
        let Some(request) = self.running.get_mut(&id) else { return };
        let Some(began) = request.began.take() else { return };
        let Some(lane) = self.order.lanes.get_mut(&request.lane) else { return };
        if let Some((_, adaptive)) = &mut self.adaptive {
            adaptive.ended(id, outcome == OriginOutcome::Failure, now);
        }
        if outcome == OriginOutcome::Value {
            let took = now.saturating_sub(began);
            let mean = lane.mean.unwrap_or(took);
            if self.adaptive.as_ref().is_some_and(|(_, it)| it.is_prompt(&request.lane, took, mean))
            {
                self.last_prompt_start = self.last_prompt_start.max(began);
            }
            lane.mean = Some((mean * 7 + took) / 8);
            lane.last_end = Some(now);
            lane.silent_since = now;
        }
    }

    /// Ends a request whose caller has left. If that was after a long wait, the request has failed.
    pub(crate) fn abandon(&mut self, id: u64, now: Duration) {
        let began = self.running.get(&id).and_then(|request| request.began);
        if began.is_some_and(|began| now >= began + LEAST_PATIENCE) {
            self.note_outcome(id, OriginOutcome::Failure, now);
        }
        self.end(id, now);
    }

    /// Gives the request's slot back. If it has no outcome, its duration is no evidence.
    pub(crate) fn end(&mut self, id: u64, now: Duration) {
        self.write_off(id, now);
        if let Some(request) = self.running.remove(&id).filter(|it| it.kind.is_compute()) {
            self.computes.remove(&request);
        }
    }

    fn write_off(&mut self, id: u64, now: Duration) {
        let Some(request) = self.running.get_mut(&id).filter(|it| !it.is_written_off) else {
            return;
        };
        request.is_written_off = true;
        self.requests.remove(request);
        let lane = self.order.lane(&request.lane, request.kind);
        lane.running -= 1;
        // On a paused or coarse clock, a turn must still cost something.
        lane.time_used += now.saturating_sub(request.granted).max(Duration::from_micros(100));
        if let Some((_, adaptive)) = &mut self.adaptive {
            adaptive.forget(id);
        }
    }

    /// Does what depends on the time alone.
    pub(crate) fn tick(&mut self, now: Duration) {
        self.last_tick = now;
        // The origin has promptly answered a request since this one was due, so it hangs or is a long poll.
        let is_idle = |request: &Running| {
            let patience = self.order.lanes.get(&request.lane).and_then(Lane::patience);
            let overdue_at = request.granted + patience.unwrap_or_default().max(LEAST_PATIENCE);
            !request.is_written_off && overdue_at <= self.last_prompt_start
        };
        if self.adaptive.is_some() {
            let idle = self.running.iter().filter(|(_, request)| is_idle(request));
            for id in idle.map(|(id, _)| *id).collect::<Vec<_>>() {
                self.write_off(id, now);
            }
        }
        if let Some((share, adaptive)) = &mut self.adaptive
            && share.standing == Standing::Offline
            && let Some(limit) =
                adaptive.review_alone(self.requests.slots(), |route| pace(&self.order, route), now)
        {
            share.slots = limit;
        }
    }

    pub(super) fn share(&self, pool: Pool) -> Option<&OwnShare> {
        match pool {
            Pool::Cap => self.cap.as_ref(),
            Pool::Adaptive => Some(&self.adaptive.as_ref()?.0),
        }
    }

    pub(crate) fn share_mut(&mut self, pool: Pool) -> Option<&mut OwnShare> {
        match pool {
            Pool::Cap => self.cap.as_mut(),
            Pool::Adaptive => Some(&mut self.adaptive.as_mut()?.0),
        }
    }

    pub(super) fn use_of(&self, pool: Pool) -> Use {
        let computes = self.order.queued(Kind::is_compute);
        let startable = |slots: usize| computes.min(slots.saturating_sub(self.computes.slots()));
        match pool {
            Pool::Cap => {
                Use { running: self.computes.slots(), queued: startable(self.max_local_computes) }
            }
            Pool::Adaptive => {
                let others = self.order.queued(|kind| !kind.is_compute());
                let queued = others + startable(self.compute_slots());
                Use { running: self.requests.slots(), queued }
            }
        }
    }

    fn note_use(&mut self, now: Duration) {
        for pool in POOLS {
            let in_use = self.use_of(pool);
            if let Some(share) = self.share_mut(pool) {
                share.note_use(in_use);
            }
        }
        if self.is_short_of(Pool::Adaptive)
            && let Some((_, adaptive)) = &mut self.adaptive
        {
            adaptive.note_queue(now);
        }
    }

    pub(super) fn is_short_of(&self, pool: Pool) -> bool {
        self.share(pool).is_some_and(|share| share.is_short) && self.use_of(pool).queued > 0
    }

    /// How many requests run or wait.
    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.running.len() + self.order.queued(|_| true)
    }
}

pub(super) fn pace<T>(order: &Order<T>, route: &str) -> Pace {
    let lane = route.rsplit_once(BATCH_MARK).map_or(route, |(lane, _)| lane);
    let lane = order.lanes.get(lane);
    lane.map(|lane| Pace { patience: lane.patience(), last_end: lane.last_end }).unwrap_or_default()
}
