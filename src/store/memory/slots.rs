//! The memory store's counterparts of `take_slots.lua`, `free_slot.lua` and `limit.lua`.

use std::time::Duration;

use tokio::time::Instant;

use crate::store::{
    Adaptive, FleetState, FreeSlot, LimitRecord, MAX_REPORTS, Occupancy, PROCESS_TTL, Rank, Review,
    SlotsReply, TakeSlots, TimedReport, Token,
};

/// One namespace's slots and limit.
#[derive(Clone)]
pub(super) struct Slots {
    /// In the order of their turns.
    places: Vec<Place>,
    record: Option<LimitRecord>,
    reports: Vec<TimedReport>,
    processes: Vec<Process>,
    next_review: Instant,
    created: Instant,
    /// The last reading of the clock.
    last_time: Duration,
}

/// A slot, or a place in the queue for one.
#[derive(Clone)]
struct Place {
    token: Token,
    rank: Rank,
    arrival: Instant,
    deadline: Instant,
}

#[derive(Clone)]
struct Process {
    id: Token,
    deadline: Instant,
}

impl Default for Slots {
    fn default() -> Self {
        Self {
            places: Vec::new(),
            record: None,
            reports: Vec::new(),
            processes: Vec::new(),
            next_review: Instant::now(),
            created: Instant::now(),
            last_time: Duration::ZERO,
        }
    }
}

impl Slots {
    pub(super) fn record(&self) -> Option<&LimitRecord> {
        self.record.as_ref()
    }

    pub(super) fn take(&mut self, call: &TakeSlots) -> SlotsReply {
        let now = Instant::now();
        self.places.retain(|place| place.deadline > now);
        let Some(adaptive) = &call.adaptive else {
            return SlotsReply { granted: self.grant(call, call.cap), fleet: None };
        };
        self.processes.retain(|process| process.deadline > now && process.id != adaptive.process);
        self.processes.push(Process { id: adaptive.process, deadline: now + PROCESS_TTL });
        let limit = self.decide(adaptive);
        let granted = self.grant(call, call.cap.min(limit));
        let review = if granted == 0 { self.review(adaptive) } else { None };
        SlotsReply {
            granted,
            fleet: Some(FleetState { limit, processes: self.processes.len(), review }),
        }
    }

    pub(super) fn free(&mut self, call: &FreeSlot) -> SlotsReply {
        let slots = self.occupancy();
        let was_held = self.places.iter().any(|place| place.token == call.token);
        self.places.retain(|place| place.token != call.token);
        let Some(adaptive) = &call.adaptive else {
            return SlotsReply { granted: 0, fleet: None };
        };
        let limit = self.decide(adaptive);
        if let Some(report) = call.report.clone()
            && was_held
            && self.reports.len() < MAX_REPORTS
        {
            let ended = self.time();
            self.reports.push(TimedReport { report, ended, slots });
        }
        let review = self.review(adaptive);
        SlotsReply {
            granted: 0,
            fleet: Some(FleetState { limit, processes: self.processes.len(), review }),
        }
    }

    #[cfg(test)]
    pub(super) fn live_places(&self) -> usize {
        self.places.iter().filter(|place| place.deadline > Instant::now()).count()
    }

    fn grant(&mut self, call: &TakeSlots, cap: usize) -> usize {
        call.tokens.iter().take_while(|token| self.grant_one(**token, call, cap)).count()
    }

    fn grant_one(&mut self, token: Token, call: &TakeSlots, cap: usize) -> bool {
        let now = Instant::now();
        let new = Place {
            token,
            rank: call.rank,
            arrival: now + call.delay,
            deadline: now + call.length,
        };
        match self.places.iter_mut().find(|place| place.token == token) {
            Some(place) if new.turn() < place.turn() => *place = new,
            Some(place) => place.deadline = new.deadline,
            None => self.places.push(new),
        }
        self.places.sort_by_key(Place::turn);
        if let Some(place) = self.places.iter_mut().take(cap).find(|place| place.token == token) {
            place.rank = Rank::Running;
        }
        self.places.iter().any(|place| place.token == token && place.rank == Rank::Running)
    }

    fn occupancy(&self) -> Occupancy {
        let running = self.places.iter().filter(|place| place.rank == Rank::Running).count();
        Occupancy { running, has_queue: self.places.len() > running }
    }

    /// No two readings are equal, even on a paused clock, so a decision uses up only the reports
    /// that its review had.
    fn time(&mut self) -> Duration {
        self.last_time = self.created.elapsed().max(self.last_time + Duration::from_micros(1));
        self.last_time
    }

    /// Stores the caller's decision if it is still due, and returns the limit.
    fn decide(&mut self, adaptive: &Adaptive) -> usize {
        if let Some(decision) = &adaptive.decision
            && self.record.as_ref().is_none_or(|record| record.version == decision.replaces)
        {
            self.reports.retain(|report| report.ended > decision.reviewed_at);
            self.record = Some(decision.record.clone());
        }
        self.record.as_ref().map_or(adaptive.last_limit, |record| record.limit)
    }

    fn review(&mut self, adaptive: &Adaptive) -> Option<Box<Review>> {
        if !adaptive.review_pause.is_zero() {
            if Instant::now() < self.next_review {
                return None;
            }
            self.next_review = Instant::now() + adaptive.review_pause;
        }
        Some(Box::new(Review {
            now: self.time(),
            slots: self.occupancy(),
            record: self.record.clone(),
            reports: self.reports.clone(),
        }))
    }
}

impl Place {
    fn turn(&self) -> (Rank, Instant) {
        (self.rank, self.arrival)
    }
}
