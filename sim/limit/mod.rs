//! A fleet before a model of a database, in virtual time. It runs the real admission, rule and shares,
//! with a delay on the way to the store.
//!
//! Up to `cores` queries run at full speed. More share the cores, and the total rate falls by a factor
//! of 1 + 0.05 × (running − cores) / cores. A query runs to its end even if its client has gone.

mod scenario;
mod tests;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use self::scenario::{Cost, Route, Scenario};
use super::admission::{Admission, Bounds, OriginOutcome, Pool, Sent};
use super::exchange::TURN;
use super::order::{Kind, Place, Priority};
use super::share::Standing;
use crate::engine::WRITE_WAIT;
use crate::store::memory::Shares;
use crate::store::{Exchange, Namespace, Share, Token};

const STEP: Duration = Duration::from_millis(1);
const TICK: Duration = Duration::from_millis(20);
const LEASE: Duration = Duration::from_secs(3);
const COMPUTE_TIMEOUT: Duration = Duration::from_secs(30);
const STORE_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    route: usize,
    number: usize,
}

pub(crate) struct Caller {
    pub route: usize,
    pub arrived: Duration,
    pub served: Option<Duration>,
    process: usize,
}

struct Process {
    token: Token,
    admission: Admission<Key>,
    places: HashMap<Key, (Place, usize)>,
    call: Option<Call>,
}

enum Call {
    Sent(Sent, Duration),
    Answered(Sent, Option<Share>, Duration),
}

struct Query {
    key: Key,
    process: usize,
    id: u64,
    began: Duration,
    cost: Cost,
}

pub(crate) struct Run<'a> {
    scenario: &'a Scenario,
    is_ideal: bool,
    rng: fastrand::Rng,
    processes: Vec<Process>,
    shares: Shares,
    queries: Vec<Query>,
    stored: HashSet<Key>,
    /// The callers of each key that is queued or computed.
    waiting: HashMap<Key, Vec<usize>>,
    computing: HashSet<Key>,
    pub callers: Vec<Caller>,
    next_to_leave: usize,
    keys: Vec<Key>,
}

impl<'a> Run<'a> {
    /// The ideal cache is one process that knows the database's cores.
    pub(crate) fn of(scenario: &'a Scenario, seed: u64, is_ideal: bool) -> Self {
        let bounds = Bounds {
            max_local_computes: 1024,
            max_recomputes: None,
            is_adaptive: true,
            lease: LEASE,
        };
        let process = |_| Process {
            token: Token::new(),
            admission: Admission::new(&bounds),
            places: HashMap::new(),
            call: None,
        };
        let mut run = Self {
            scenario,
            is_ideal,
            rng: fastrand::Rng::with_seed(seed),
            processes: (0..if is_ideal { 1 } else { scenario.processes }).map(process).collect(),
            shares: Shares::default(),
            queries: Vec::new(),
            stored: HashSet::new(),
            waiting: HashMap::new(),
            computing: HashSet::new(),
            callers: Vec::new(),
            next_to_leave: 0,
            keys: Vec::new(),
        };
        let mut arrivals = scenario.arrivals(seed).into_iter().peekable();
        let mut now = Duration::ZERO;
        while now < scenario.length + scenario.patience {
            while let Some((_, route, number)) = arrivals.next_if(|(at, ..)| *at <= now) {
                run.arrive(Key { route, number }, now);
            }
            run.work(now);
            run.leave(now);
            for process in 0..run.processes.len() {
                run.exchange(process, now);
                run.admit(process, now);
            }
            now += STEP;
        }
        run
    }

    fn arrive(&mut self, key: Key, now: Duration) {
        let process = self.rng.usize(..self.processes.len());
        let served = self.stored.contains(&key).then_some(now);
        self.callers.push(Caller { route: key.route, arrived: now, served, process });
        self.keys.push(key);
        if served.is_some() {
            return;
        }
        self.waiting.entry(key).or_default().push(self.callers.len() - 1);
        if !self.computing.contains(&key) {
            self.queue(process, key, now);
        }
    }

    fn queue(&mut self, process: usize, key: Key, now: Duration) {
        let Route { name, kind, .. } = self.scenario.routes[key.route];
        let Process { admission, places, .. } = &mut self.processes[process];
        let priority = if kind == Kind::Write { Priority::First } else { Priority::Read };
        let (place, waiters) = places.entry(key).or_insert_with(|| {
            (admission.order.push(&Arc::from(name), kind, priority, key, now), 0)
        });
        *waiters += 1;
        admission.order.update(place, *waiters);
    }

    /// Clients give up, and writes stop waiting.
    fn leave(&mut self, now: Duration) {
        while let Some(caller) = self.callers.get(self.next_to_leave)
            && now >= caller.arrived + self.scenario.patience
        {
            let key = self.keys[self.next_to_leave];
            let Process { admission, places, .. } = &mut self.processes[caller.process];
            if let Some((place, waiters)) = places.get_mut(&key) {
                *waiters -= 1;
                admission.order.update(place, *waiters);
                if *waiters == 0 {
                    admission.order.remove(place);
                    places.remove(&key);
                }
            }
            self.next_to_leave += 1;
        }
        let Some(due) = now.checked_sub(WRITE_WAIT) else { return };
        let first = self.callers.partition_point(|caller| caller.arrived < due);
        for index in first..self.callers.partition_point(|caller| caller.arrived <= due) {
            let key = self.keys[index];
            let process = self.callers[index].process;
            let Process { admission, places, .. } = &mut self.processes[process];
            if self.scenario.routes[key.route].kind == Kind::Write
                && let Some((place, _)) = places.get(&key)
                && let Some((_, id)) = admission.start_queued(place, now)
            {
                self.start(process, key, id, now);
            }
        }
    }

    fn admit(&mut self, process: usize, now: Duration) {
        if now.as_millis().is_multiple_of(TICK.as_millis()) {
            self.processes[process].admission.tick(now);
        }
        while let Some((key, id)) = self.processes[process].admission.pop(now) {
            self.start(process, key, id, now);
        }
    }

    fn start(&mut self, process: usize, key: Key, id: u64, now: Duration) {
        self.processes[process].admission.begin(id, 1, now);
        self.computing.insert(key);
        for Process { admission, places, .. } in &mut self.processes {
            if let Some((place, _)) = places.remove(&key) {
                admission.order.remove(&place);
            }
        }
        let mut cost = self.scenario.cost(key.route, now, &mut self.rng);
        if matches!(cost, Cost::Work(_)) && self.working() >= self.scenario.pool {
            cost = Cost::Fail(STEP);
        }
        self.queries.push(Query { key, process, id, began: now, cost });
    }

    fn working(&self) -> usize {
        self.queries.iter().filter(|query| matches!(query.cost, Cost::Work(_))).count()
    }

    fn work(&mut self, now: Duration) {
        let load = (self.working() as f64 / (self.scenario.cores)(now) as f64).max(1.0);
        let progress = STEP.div_f64(load * (1.0 + 0.05 * (load - 1.0)));
        let has_ended = |query: &mut Query| {
            let (Cost::Work(left) | Cost::Wait(left) | Cost::Fail(left)) = query.cost;
            query.cost = match query.cost {
                Cost::Work(_) => Cost::Work(left.saturating_sub(progress)),
                Cost::Wait(_) if now >= query.began + COMPUTE_TIMEOUT => Cost::Fail(Duration::ZERO),
                Cost::Wait(_) => Cost::Wait(left.saturating_sub(STEP)),
                Cost::Fail(_) => Cost::Fail(left.saturating_sub(STEP)),
            };
            matches!(query.cost, Cost::Work(left) | Cost::Wait(left) | Cost::Fail(left) if left.is_zero())
        };
        for query in self.queries.extract_if(.., has_ended) {
            let outcome = if let Cost::Fail(_) = query.cost {
                OriginOutcome::Failure
            } else {
                OriginOutcome::Value
            };
            let admission = &mut self.processes[query.process].admission;
            admission.note_outcome(query.id, outcome, now);
            admission.end(query.id, now);
            self.computing.remove(&query.key);
            let callers = self.waiting.remove(&query.key).unwrap_or_default();
            if outcome == OriginOutcome::Value {
                self.stored.insert(query.key);
                for caller in callers {
                    self.callers[caller].served = Some(now);
                }
            }
        }
    }

    fn exchange(&mut self, index: usize, now: Duration) {
        let scenario = self.scenario;
        let idle = self.queries.len() - self.working();
        let process = &mut self.processes[index];
        let admission = &mut process.admission;
        if self.is_ideal {
            let share = admission.share_mut(Pool::Adaptive).unwrap();
            share.slots = (scenario.cores)(now).min(scenario.pool) + idle;
            share.standing = Standing::Member { since: now };
            return;
        }
        let mut is_news = false;
        process.call = match process.call.take() {
            Some(Call::Sent(sent, at)) if now >= at && scenario.store_is_down.contains(&now) => {
                Some(Call::Answered(sent, None, now + STORE_TIMEOUT))
            }
            Some(Call::Sent(mut sent, at)) if now >= at => {
                let exchange = Exchange {
                    namespace: Namespace::new("model").unwrap(),
                    process: process.token,
                    claim: sent.claim,
                    limit: sent.limit,
                    length: LEASE,
                    turn: TURN,
                    adaptive: sent.adaptive.take(),
                };
                let share;
                (share, is_news) = self.shares.exchange(&exchange, now);
                Some(Call::Answered(sent, Some(share), now + scenario.distance / 2))
            }
            Some(Call::Answered(sent, share, at)) if now >= at => {
                admission.exchanged(&sent, share.as_ref(), now);
                None
            }
            Some(call) => Some(call),
            None => {
                let sent = admission.claim_due(now).pop();
                sent.map(|sent| Call::Sent(sent, now + scenario.distance / 2))
            }
        };
        for process in self.processes.iter_mut().filter(|_| is_news) {
            process.admission.note_news();
        }
    }

    /// The share of the scored callers for whom `is_counted` holds that were served within `time`.
    pub(crate) fn served(&self, time: Duration, is_counted: impl Fn(&Caller) -> bool) -> f64 {
        let scored = self.callers.iter().filter(|it| self.scenario.scored.contains(&it.arrived));
        let counted: Vec<_> = scored.filter(|caller| is_counted(caller)).collect();
        let in_time =
            counted.iter().filter(|it| it.served.is_some_and(|at| at <= it.arrived + time));
        in_time.count() as f64 / counted.len() as f64
    }
}
