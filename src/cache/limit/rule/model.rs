//! A fleet in front of a database, in virtual time. It runs the real rule and the real order.
//!
//! Up to `cores` queries run at full speed. More share the cores, and the total rate falls by a
//! factor of 1 + 0.05 × (running − cores) / cores. A query runs to its end even if its client has gone.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::Duration;

use super::Rule;
use super::scenario::{Behaviour, Kind, Origin, Scenario};
use crate::cache::limit::order::{Order, Place, Turn};
use crate::cache::limit::{Priority, Route};
use crate::store::{Answer, Occupancy, Report, TimedReport};

/// How long a client waits, in seconds.
const PATIENCE: f64 = 2.0;
const TICK: f64 = 0.001;
/// How often the rule is updated, in ticks.
const UPDATE_EVERY: u64 = 20;
const COMPUTE_TIMEOUT: f64 = 30.0;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cap {
    Adaptive,
    /// One process that knows the cores, and has no network.
    Ideal,
}

pub(super) struct Score {
    /// The shares of requests that got a value in time: of all, and of the first kind.
    pub all: f64,
    pub first: f64,
    /// The fleet's limit at the end of each second.
    pub limits: Vec<usize>,
    pub rule: Rule,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Key {
    kind: usize,
    number: u64,
}

struct Flight {
    route: Route,
    /// When each waiter arrived.
    waiters: VecDeque<f64>,
    place: Option<Place>,
}

#[derive(Default)]
struct Process {
    order: Order<Key>,
    flights: BTreeMap<Key, Flight>,
    running: usize,
    /// Its place in the fleet's queue.
    queued_at: Option<Duration>,
    /// Its rule once the store is lost.
    own: Option<Rule>,
    reports: Vec<TimedReport>,
}

struct Compute {
    key: Key,
    route: Route,
    /// The process and its turn, unless the request went around the cache.
    holder: Option<(usize, Turn)>,
    began: f64,
    work_left: f64,
    uses_database: bool,
    answer: Answer,
}

struct World<'a> {
    scenario: &'a Scenario,
    cap: Cap,
    rng: fastrand::Rng,
    now: f64,
    processes: Vec<Process>,
    computes: Vec<Compute>,
    stored: HashSet<Key>,
    leased: HashSet<Key>,
    /// When each request's client gives up.
    deadlines: VecDeque<(f64, usize, Key)>,
    rule: Rule,
    reports: Vec<TimedReport>,
    asked: HashMap<usize, f64>,
    served: HashMap<usize, f64>,
}

impl Scenario {
    pub(super) fn run(&self, cap: Cap, seed: u64) -> Score {
        let processes = if cap == Cap::Ideal { 1 } else { self.processes };
        let mut world = World {
            scenario: self,
            cap,
            rng: fastrand::Rng::with_seed(seed),
            now: 0.0,
            processes: (0..processes)
                .map(|_| Process {
                    order: Order::holding_back_hanging_routes(),
                    ..Process::default()
                })
                .collect(),
            computes: Vec::new(),
            stored: HashSet::new(),
            leased: HashSet::new(),
            deadlines: VecDeque::new(),
            rule: Rule::default(),
            reports: Vec::new(),
            asked: HashMap::new(),
            served: HashMap::new(),
        };
        let popularity: Vec<_> = self.kinds.iter().map(cumulative_popularity).collect();
        let mut traffic = fastrand::Rng::with_seed(seed + 1000);
        let mut limits = Vec::new();
        for tick in 1..=((self.seconds + PATIENCE) / TICK) as u64 {
            world.now = tick as f64 * TICK;
            if world.now <= self.seconds {
                world.send_requests(&popularity, &mut traffic);
            }
            world.drop_late_waiters();
            // Slots that are freed now are taken in the next tick, which stands for the network.
            world.grant_slots();
            world.work();
            if cap == Cap::Ideal {
                world.grant_slots();
            } else if tick % UPDATE_EVERY == 0 {
                world.update_rules();
            }
            if tick % 1000 == 0 {
                let shares = world.processes.iter().filter_map(|process| process.own.as_ref());
                let shares: usize = shares.map(Rule::limit).sum();
                limits.push(if shares > 0 { shares } else { world.rule.limit() });
            }
        }
        Score {
            all: world.served.values().sum::<f64>() / world.asked.values().sum::<f64>(),
            first: world.served.get(&0).unwrap_or(&0.0) / world.asked[&0],
            limits,
            rule: world.rule,
        }
    }
}

fn cumulative_popularity(kind: &Kind) -> Vec<f64> {
    let mut sum = 0.0;
    let add = |rank: usize| {
        sum += (rank as f64).powf(-kind.zipf);
        sum
    };
    (1..=kind.keys).map(add).collect()
}

impl World<'_> {
    fn origin(&self) -> Origin {
        self.scenario.origins.iter().rfind(|(from, _)| *from <= self.now).unwrap().1
    }

    fn clock(&self) -> Duration {
        Duration::from_secs_f64(1000.0 + self.now)
    }

    fn send_requests(&mut self, popularity: &[Vec<f64>], traffic: &mut fastrand::Rng) {
        for (index, kind) in self.scenario.kinds.iter().enumerate() {
            for _ in 0..(kind.per_second * TICK + traffic.f64()) as usize {
                let number = match popularity[index].last() {
                    Some(total) => {
                        let point = traffic.f64() * total;
                        popularity[index].partition_point(|sum| *sum < point) as u64
                    }
                    None => traffic.u64(..),
                };
                self.request(Key { kind: index, number });
            }
        }
    }

    fn request(&mut self, key: Key) {
        let kind = self.scenario.kinds[key.kind];
        let route = match kind.behaviour {
            Behaviour::Invented(names) => Route::of_path(&format!("/x{}", key.number % names)),
            _ => Route::of_path(kind.route),
        };
        if kind.behaviour == Behaviour::Bypass {
            return self.start(key, route, None);
        }
        *self.asked.entry(key.kind).or_default() += 1.0;
        if self.stored.contains(&key) {
            return self.serve(key, 1);
        }
        let index = self.rng.usize(..self.processes.len());
        self.deadlines.push_back((self.now + PATIENCE, index, key));
        let now = self.clock();
        let Process { order, flights, .. } = &mut self.processes[index];
        let flight =
            flights.entry(key).or_insert(Flight { route, waiters: VecDeque::new(), place: None });
        flight.waiters.push_back(self.now);
        if let Some(place) = &mut flight.place {
            order.update(place, flight.waiters.len());
        } else if !self.leased.contains(&key) {
            flight.place = Some(order.push(&flight.route, Priority::Miss, 1, key, now));
            self.queue_process(index);
        }
    }

    fn serve(&mut self, key: Key, requests: usize) {
        *self.served.entry(key.kind).or_default() += requests as f64;
    }

    fn drop_late_waiters(&mut self) {
        while let Some((deadline, index, key)) =
            self.deadlines.pop_front_if(|late| late.0 <= self.now)
        {
            let Process { order, flights, .. } = &mut self.processes[index];
            let Some(flight) = flights.get_mut(&key) else { continue };
            flight.waiters.pop_front_if(|arrived| *arrived + PATIENCE <= deadline);
            let Some(place) = &mut flight.place else { continue };
            order.update(place, flight.waiters.len());
            if flight.waiters.is_empty() {
                order.remove(place);
                flights.remove(&key);
            }
        }
    }

    fn occupancy(&self) -> Occupancy {
        let running = self.processes.iter().map(|process| process.running).sum();
        Occupancy {
            running,
            has_queue: self.processes.iter().any(|process| process.queued_at.is_some()),
        }
    }

    fn grant_slots(&mut self) {
        for index in 0..self.processes.len() {
            while let Process { own: Some(rule), running, .. } = &self.processes[index]
                && *running < rule.limit()
                && self.grant_slot(index)
            {}
        }
        let origin = self.origin();
        let limit = match self.cap {
            Cap::Ideal => (origin.cores as usize).min(origin.pool.max(1)),
            Cap::Adaptive if self.processes[0].own.is_some() => 0,
            Cap::Adaptive => self.rule.limit(),
        };
        while self.occupancy().running < limit
            && let Some(index) = self.next_in_turn()
        {
            self.grant_slot(index);
            self.processes[index].queued_at = None;
            self.queue_process(index);
        }
    }

    /// Takes, improves or gives up the process's place in the fleet's queue.
    fn queue_process(&mut self, index: usize) {
        let now = self.clock();
        let process = &mut self.processes[index];
        let earlier = process.queued_at.unwrap_or(Duration::MAX);
        let urgency = if process.order.len() > 0 { process.order.urgency(now) } else { None };
        process.queued_at = urgency.map(|urgency| earlier.min(now + urgency.delay));
    }

    fn next_in_turn(&mut self) -> Option<usize> {
        for index in 0..self.processes.len() {
            self.queue_process(index);
        }
        let places = self.processes.iter().zip(0..);
        let places = places.filter_map(|(process, index)| Some((process.queued_at?, index)));
        places.min().map(|(_, index)| index)
    }

    /// Returns whether the process had a flight in its queue.
    fn grant_slot(&mut self, index: usize) -> bool {
        let now = self.clock();
        let process = &mut self.processes[index];
        let Some((key, turn)) = process.order.pop(now) else { return false };
        let flight = process.flights.get_mut(&key).unwrap();
        flight.place = None;
        if self.leased.insert(key) {
            process.running += 1;
            let route = flight.route.clone();
            self.start(key, route, Some((index, turn)));
        } else {
            process.order.end(turn, Duration::ZERO);
        }
        true
    }

    fn start(&mut self, key: Key, route: Route, holder: Option<(usize, Turn)>) {
        let kind = self.scenario.kinds[key.kind];
        let origin = self.origin();
        let noise = self.scenario.noise;
        let normal = (0..12).map(|_| self.rng.f64()).sum::<f64>() - 6.0;
        let mut compute = Compute {
            key,
            route,
            holder,
            began: self.now,
            work_left: kind.seconds * origin.cost * (noise * normal - noise * noise / 2.0).exp(),
            uses_database: false,
            answer: Answer::Value,
        };
        let is_broken = origin.broken > 0.0 && self.rng.f64() < origin.broken;
        match kind.behaviour {
            Behaviour::Sleep => {}
            Behaviour::NotFound => compute.answer = Answer::Declined,
            Behaviour::Fail => compute.answer = Answer::Failure,
            Behaviour::Hang => {
                compute.answer = Answer::Failure;
                compute.work_left = COMPUTE_TIMEOUT;
            }
            _ if self.queries() >= origin.pool || is_broken => {
                compute.answer = Answer::Failure;
                compute.work_left = origin.seconds_to_refuse.max(2.0 * TICK);
            }
            _ => compute.uses_database = true,
        }
        self.computes.push(compute);
    }

    fn queries(&self) -> usize {
        self.computes.iter().filter(|compute| compute.uses_database).count()
    }

    fn work(&mut self) {
        let Origin { cores, others, .. } = self.origin();
        let load = ((self.queries() as f64 + others) / cores).max(1.0);
        let speed = 1.0 / load / (1.0 + 0.05 * (load - 1.0));
        for compute in &mut self.computes {
            compute.work_left -= if compute.uses_database { TICK * speed } else { TICK };
        }
        let ended: Vec<_> =
            self.computes.extract_if(.., |compute| compute.work_left <= 1e-9).collect();
        for compute in ended {
            self.finish(compute);
        }
    }

    fn finish(&mut self, compute: Compute) {
        let Compute { key, answer, .. } = compute;
        let Some((index, mut turn)) = compute.holder else { return };
        let duration = Duration::from_secs_f64(self.now - compute.began);
        let report =
            Report { route: compute.route.name().clone(), answer, duration, held: duration };
        let now = self.clock();
        let mut timed = TimedReport { report, ended: now, slots: self.occupancy() };
        let process = &mut self.processes[index];
        if process.own.is_some() {
            timed.slots = process.occupancy();
            process.reports.push(timed);
        } else {
            self.reports.push(timed);
        }
        process.order.note_answer(&mut turn, answer, duration, now);
        if answer == Answer::Value {
            self.stored.insert(key);
        }
        process.order.end(turn, duration);
        process.running -= 1;
        self.leased.remove(&key);
        for index in 0..self.processes.len() {
            let Some(flight) = self.processes[index].flights.remove(&key) else { continue };
            if let Some(place) = &flight.place {
                self.processes[index].order.remove(place);
            }
            if answer == Answer::Value {
                self.serve(key, flight.waiters.len());
            }
        }
    }

    fn update_rules(&mut self) {
        let now = self.clock();
        if self.now < self.scenario.store_lost_at {
            let reports = std::mem::take(&mut self.reports);
            return self.rule.update(&reports, self.occupancy(), usize::MAX, now);
        }
        for process in &mut self.processes {
            let slots = process.occupancy();
            let rule =
                process.own.get_or_insert_with(|| self.rule.share(self.scenario.processes, now));
            rule.update(&std::mem::take(&mut process.reports), slots, usize::MAX, now);
        }
    }
}

impl Process {
    fn occupancy(&self) -> Occupancy {
        Occupancy { running: self.running, has_queue: self.order.len() > 0 }
    }
}
