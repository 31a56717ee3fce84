//! The order of one process's queue for slots. It does no I/O and reads no clock.
//!
//! Nested calls go first and refreshes last. Within each of those, the next slot goes to the route
//! with the fewest computes running, then to the key with the most waiters, and then to the newest,
//! since the oldest caller of a long queue is the likeliest to have gone.
//!
//! A process often has no compute of any route running, as when a large fleet shares a small limit.
//! So among routes with equally many, the one that has lately had the least time goes first.
//!
//! A route that hangs would in time hold every slot. So under the adaptive limit, a route whose
//! computes give no answers is held back while other routes are in use. Perhaps only a few of its
//! keys hang, so it still gets a slot now and then, as a *trial*.
//!
//! Clients can invent routes. So a route has a share of its own only once it is *proven*: the
//! program has declared it, or it is asked for often and has given a value. All other routes compete
//! as one, and divide what they get by the same order.

mod lane;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use self::lane::{HANGS_AFTER, Lane, Load, Rank, Usage};
use super::{Priority, Route};
use crate::store::Answer;

/// The most routes that are told apart. The rest share one lane.
const MAX_LANES: usize = 128;
/// Only declared routes get a lane beyond this many, so that invented ones cannot take them all.
const MAX_OPEN_LANES: usize = 64;
/// How many lanes may be of routes that are neither declared nor frequent.
const MAX_RARE_LANES: usize = 16;

/// A route is frequent once it has had this many of the last [`RECENT`] arrivals of rare routes.
const FREQUENT: usize = 16;
const RECENT: usize = 128;

/// All times are halved after this many turns.
const HALF_LIFE: u64 = 64;
/// A proven route's lane can be replaced after this long without an arrival.
const FORGET_AFTER: Duration = Duration::from_secs(600);

/// The longest that a process lets others go ahead of a slow route.
const MAX_DELAY: Duration = Duration::from_secs(1);

/// Names a lane. `None` is the lane of the routes that have none of their own.
type LaneName = Option<Arc<str>>;

pub(super) struct Order<T> {
    lanes: HashMap<LaneName, Lane<T>>,
    /// The use of all lanes that are not proven.
    unproven: Usage,
    recent_rare: VecDeque<Arc<str>>,
    arrivals: u64,
    turns: u64,
    len: usize,
    holds_back_hanging_routes: bool,
}

/// A process's claim in the fleet's queue. Lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Urgency {
    pub priority: Priority,
    /// A process whose next compute is of a slow route queues as if it had come this much later.
    /// Otherwise each slot that a quick compute frees would soon pass to a slow one elsewhere.
    pub delay: Duration,
}

/// Where an item waits.
#[derive(Clone, Debug)]
pub(super) struct Place {
    lane: LaneName,
    rank: Rank,
}

/// A running compute, which has to be given back to [`Order::end`].
#[derive(Debug)]
pub(super) struct Turn {
    lane: LaneName,
    /// Whether another route was waiting when it began.
    was_contested: bool,
    is_answered: bool,
}

impl Place {
    pub(super) fn priority(&self) -> Priority {
        self.rank.priority
    }
}

impl Urgency {
    pub(super) fn is_well_ahead_of(self, other: Self) -> bool {
        self.priority < other.priority || self.delay < other.delay / 2
    }
}

impl<T> Default for Order<T> {
    fn default() -> Self {
        Self {
            lanes: HashMap::new(),
            unproven: Usage::default(),
            recent_rare: VecDeque::new(),
            arrivals: 0,
            turns: 0,
            len: 0,
            holds_back_hanging_routes: false,
        }
    }
}

impl<T> Order<T> {
    pub(super) fn holding_back_hanging_routes() -> Self {
        Self { holds_back_hanging_routes: true, ..Self::default() }
    }

    /// How many items could have a slot now.
    pub(super) fn ready(&self, now: Duration) -> usize {
        if self.holds_back(now) {
            self.lanes.values().map(|lane| self.ready_unless_hanging(lane, now)).sum()
        } else {
            self.len
        }
    }

    fn ready_lanes(&self, now: Duration) -> impl Iterator<Item = (&LaneName, &Lane<T>)> {
        let holds_back = self.holds_back(now);
        self.lanes
            .iter()
            .filter(move |(_, lane)| !holds_back || self.ready_unless_hanging(lane, now) > 0)
    }

    /// How many of the lane's items could have a slot now, while routes that hang are held back. A trial
    /// may hang too, so while other routes queue, it always waits for the longest pause.
    fn ready_unless_hanging(&self, lane: &Lane<T>, now: Duration) -> usize {
        if !lane.hangs(now) {
            return lane.waiting.len();
        }
        let queues = |other: &Lane<T>| !other.waiting.is_empty() && !other.hangs(now);
        let doublings = if self.lanes.values().any(queues) { u32::MAX } else { lane.trials };
        if lane.has_paused(doublings, now) { lane.waiting.len().min(1) } else { 0 }
    }

    /// Whether routes that hang have to leave the slots to others.
    fn holds_back(&self, now: Duration) -> bool {
        let is_in_use = |lane: &Lane<T>| {
            let is_recent = now.saturating_sub(lane.last_arrival) < 10 * HANGS_AFTER;
            lane.has_given_value && is_recent && !lane.hangs(now)
        };
        self.holds_back_hanging_routes && self.lanes.values().any(is_in_use)
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// How the item that is next competes with those of other processes.
    pub(super) fn urgency(&self, now: Duration) -> Option<Urgency> {
        let next = self.next(u64::MAX, now)?;
        let lane = self.lanes.get(&next.lane)?;
        let priority = next.priority();
        let proven = self.lanes.values().filter(|lane| lane.is_proven());
        let quickest = proven.filter_map(|lane| lane.mean_time).min().unwrap_or(Duration::MAX);
        let delay = lane.mean_time.unwrap_or_default().saturating_sub(quickest.saturating_mul(2));
        Some(Urgency { priority, delay: delay.min(MAX_DELAY) })
    }

    pub(super) fn push(
        &mut self,
        route: &Route,
        priority: Priority,
        waiters: usize,
        item: T,
        now: Duration,
    ) -> Place {
        let lane = self.arrive(route, now);
        let rank = Rank {
            priority,
            waiters: Reverse(waiters),
            arrival: Reverse(self.arrivals),
            first_arrival: self.arrivals,
        };
        self.lanes.entry(lane.clone()).or_default().waiting.insert(rank, item);
        self.len += 1;
        Place { lane, rank }
    }

    /// Moves an item that still waits. It counts as new if it has gained a waiter.
    pub(super) fn update(&mut self, place: &mut Place, waiters: usize) {
        let Some(lane) = self.lanes.get_mut(&place.lane) else { return };
        let Some(item) = lane.waiting.remove(&place.rank) else { return };
        if waiters > place.rank.waiters.0 {
            self.arrivals += 1;
            place.rank.arrival = Reverse(self.arrivals);
        }
        place.rank.waiters = Reverse(waiters);
        lane.waiting.insert(place.rank, item);
    }

    pub(super) fn remove(&mut self, place: &Place) -> Option<T> {
        let item = self.lanes.get_mut(&place.lane)?.waiting.remove(&place.rank)?;
        self.len -= 1;
        Some(item)
    }

    fn next(&self, arrived_by: u64, now: Duration) -> Option<Place> {
        let unproven_lanes = self.lanes.values().filter(|lane| !lane.is_proven());
        let running = unproven_lanes.map(|lane| lane.running).sum();
        let unproven = Load { running, time: self.unproven.counted() };
        let claims = self.ready_lanes(now).filter_map(|(name, lane)| {
            let rank = lane.best(arrived_by)?;
            let share = if lane.is_proven() { lane.load() } else { unproven };
            Some(((rank.priority, share, lane.load(), rank), name))
        });
        let ((.., rank), name) = claims.min_by_key(|(claim, _)| *claim)?;
        Some(Place { lane: name.clone(), rank })
    }

    #[cfg(test)]
    pub(super) fn pop(&mut self, now: Duration) -> Option<(T, Turn)> {
        self.pop_among(u64::MAX, now)
    }

    /// Counts up with each item that comes.
    pub(super) fn arrivals(&self) -> u64 {
        self.arrivals
    }

    /// Takes out the item that is next, and counts it as running. Items that came after so many
    /// [`arrivals`](Self::arrivals) go last.
    pub(super) fn pop_among(&mut self, arrived_by: u64, now: Duration) -> Option<(T, Turn)> {
        let next = self.next(arrived_by, now).or_else(|| self.next(u64::MAX, now))?;
        let Place { lane: name, rank } = next;
        let lane = self.lanes.get_mut(&name)?;
        let item = lane.waiting.remove(&rank)?;
        lane.begin(now);
        self.len -= 1;
        let was_contested = self.len > lane.waiting.len();
        Some((item, Turn { lane: name, was_contested, is_answered: false }))
    }

    /// Counts a compute as running that did not have to wait.
    pub(super) fn begin(&mut self, route: &Route, now: Duration) -> Turn {
        let lane = self.arrive(route, now);
        self.lanes.entry(lane.clone()).or_default().begin(now);
        Turn { lane, was_contested: false, is_answered: false }
    }

    /// Notes how the turn's compute went. A batch can answer several times in one turn.
    pub(super) fn note_answer(
        &mut self,
        turn: &mut Turn,
        answer: Answer,
        duration: Duration,
        now: Duration,
    ) {
        let Some(lane) = self.lanes.get_mut(&turn.lane) else { return };
        if !turn.is_answered {
            turn.is_answered = true;
            lane.unanswered -= 1;
        }
        // A late failure is how a compute that hangs ends.
        if answer != Answer::Failure || duration < lane.patience() {
            lane.last_progress = now;
            lane.trials = 0;
        }
        if answer == Answer::Value {
            lane.has_given_value = true;
            lane.mean_time = Some((lane.mean_time.unwrap_or(duration) * 7 + duration) / 8);
        }
    }

    pub(super) fn end(&mut self, turn: Turn, held: Duration) {
        let Some(lane) = self.lanes.get_mut(&turn.lane) else { return };
        lane.running -= 1;
        if !turn.is_answered {
            lane.unanswered -= 1;
        }
        if !turn.was_contested {
            return;
        }
        // On a paused or coarse clock, a turn must still cost something.
        let held = held.max(Duration::from_micros(100));
        lane.usage.add(held);
        if !lane.is_proven() {
            self.unproven.add(held);
        }
        self.turns += 1;
        if self.turns.is_multiple_of(HALF_LIFE) {
            self.unproven.time /= 2;
            for lane in self.lanes.values_mut() {
                lane.usage.time /= 2;
            }
        }
    }

    /// Returns the lane for a new compute of the route.
    fn arrive(&mut self, route: &Route, now: Duration) -> LaneName {
        self.arrivals += 1;
        let name = Some(route.name().clone());
        let known = self.lanes.get(&name).map(|lane| lane.is_frequent);
        let is_frequent =
            known == Some(true) || route.is_declared() || self.note_rare(route.name());
        if known.is_none() && !self.make_room(route, is_frequent, now) {
            return None;
        }
        let lane = self.lanes.entry(name.clone()).or_default();
        lane.is_frequent = is_frequent;
        lane.has_given_value |= route.is_declared();
        lane.last_arrival = now;
        name
    }

    /// Returns whether the route has become frequent.
    fn note_rare(&mut self, name: &Arc<str>) -> bool {
        self.recent_rare.push_front(name.clone());
        self.recent_rare.truncate(RECENT);
        self.recent_rare.iter().filter(|recent| *recent == name).count() >= FREQUENT
    }

    fn make_room(&mut self, route: &Route, is_frequent: bool, now: Duration) -> bool {
        let most = if route.is_declared() { MAX_LANES } else { MAX_OPEN_LANES };
        let has_room = |lanes: &HashMap<LaneName, Lane<T>>| {
            let rare = lanes.values().filter(|lane| !lane.is_frequent).count();
            lanes.len() < most && (is_frequent || rare < MAX_RARE_LANES)
        };
        if !has_room(&self.lanes) {
            let oldest = now.saturating_sub(FORGET_AFTER);
            self.lanes.retain(|_, lane| {
                !lane.is_idle() || lane.is_proven() && lane.last_arrival >= oldest
            });
        }
        has_room(&self.lanes)
    }
}
