//! What the processes report of a round: the first requests of each route that *began* under one limit.
//! So it does not matter that quick requests end first.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// While requests queue, a route is judged once this share of its requests has ended. Otherwise
/// there is time to wait for nearly all.
const ENDED_IN_A_HURRY: f64 = 0.6;
const ENDED_AT_LEISURE: f64 = 0.95;

/// The longest that a round waits for one route while it could go by others.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// A request that is quicker than this has hardly touched the origin. The runtime's own delays are
/// about as long, so differences of this size mean nothing.
pub(crate) const TRIVIAL: Duration = Duration::from_millis(2);

/// One process's part of a round.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub round: u64,
    pub has_queued: bool,
    /// How many requests ran or queued in the process when these began, on average.
    pub demand: f64,
    pub running: f64,
    pub routes: BTreeMap<Arc<str>, RouteReport>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RouteReport {
    /// After this long a request of the route is overdue. `None` if the route has never answered.
    pub patience: Option<Duration>,
    /// Whether any of its requests has been answered during the round.
    pub is_answering: bool,
    pub requests: Vec<Request>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Request {
    /// How long ago it began.
    pub age: Duration,
    pub took: Option<Duration>,
    pub has_failed: bool,
    /// It began beyond its process's share, so perhaps under more load than the limit.
    pub is_extra: bool,
}

/// The fleet's reports, added up.
#[derive(Clone, Debug, Default)]
pub(super) struct Round {
    pub has_queued: bool,
    pub demand: f64,
    pub running: f64,
    pub routes: BTreeMap<Arc<str>, RouteReport>,
}

impl Round {
    /// The round ends with the start of its `size`th request that is not trivial.
    pub(super) fn of(reports: &[Report], number: u64, size: usize, takes_extras: bool) -> Self {
        let mut round = Self::default();
        for report in reports.iter().filter(|report| report.round == number) {
            round.has_queued |= report.has_queued;
            round.demand += report.demand;
            round.running += report.running;
            for (name, part) in &report.routes {
                let route = round.routes.entry(name.clone()).or_default();
                route.patience = route.patience.max(part.patience);
                route.is_answering |= part.is_answering;
                route
                    .requests
                    .extend(part.requests.iter().filter(|it| takes_extras || !it.is_extra));
            }
        }
        let known = round.routes.values().filter(|route| route.patience.is_some());
        let all = known.flat_map(|route| &route.requests);
        let mut ages: Vec<_> =
            all.filter(|it| !it.is_trivial() && !it.has_failed).map(|it| Reverse(it.age)).collect();
        ages.sort_unstable();
        let Reverse(least_age) = ages.get(size - 1).copied().unwrap_or_default();
        for route in round.routes.values_mut() {
            // A request that has only just begun would pass for a quick one.
            let least_age = least_age.max(route.median_duration());
            route.requests.retain(|request| request.age >= least_age);
            route.requests.sort_by_key(|request| Reverse(request.age));
            route.requests.truncate(size);
        }
        let has_others = round.routes.values().any(|route| !route.is_trivial());
        round
            .routes
            .retain(|_, route| !(route.requests.is_empty() || (has_others && route.is_trivial())));
        round
    }

    /// Whether so many requests can be judged, and no route is worth waiting for.
    pub(super) fn is_over(&self, size: usize) -> bool {
        let share = if self.has_queued { ENDED_IN_A_HURRY } else { ENDED_AT_LEISURE };
        let (ended, running): (Vec<_>, Vec<_>) =
            self.routes.values().partition(|it| it.ended() >= share);
        ended.iter().map(|route| route.requests.len()).sum::<usize>() >= size
            && !running.iter().any(|route| route.is_expected())
    }

    /// A route that is silent while others answer hangs, and says nothing about the origin.
    pub(super) fn telling_routes(&self) -> impl Iterator<Item = (&Arc<str>, &RouteReport)> {
        let others_answer = self.routes.values().any(|it| it.is_answering);
        self.routes.iter().filter(move |(_, route)| route.is_answering || !others_answer)
    }

    pub(super) fn len(&self) -> usize {
        self.routes.values().map(|route| route.requests.len()).sum()
    }

    /// How many of the requests have been answered.
    pub(super) fn values(&self) -> usize {
        let requests = self.routes.values().flat_map(|route| &route.requests);
        requests.filter(|request| request.took.is_some() && !request.has_failed).count()
    }
}

impl RouteReport {
    pub(super) fn has_ended(&self) -> bool {
        self.ended() >= ENDED_IN_A_HURRY
    }

    fn median_duration(&self) -> Duration {
        let mut durations: Vec<_> =
            self.requests.iter().filter_map(|request| request.took).collect();
        durations.sort_unstable();
        durations.get(durations.len() / 2).copied().unwrap_or_default()
    }

    fn ended(&self) -> f64 {
        let ended = self.requests.iter().filter(|request| request.took.is_some()).count();
        ended as f64 / self.requests.len() as f64
    }

    fn is_trivial(&self) -> bool {
        let trivial = self.requests.iter().filter(|request| request.is_trivial()).count();
        trivial as f64 >= ENDED_AT_LEISURE * self.requests.len() as f64
    }

    fn is_expected(&self) -> bool {
        let oldest = self.requests.first().map(|request| request.age).unwrap_or_default();
        self.patience.is_some_and(|patience| oldest < patience.min(LONGEST_WAIT))
    }
}

impl Request {
    fn is_trivial(&self) -> bool {
        self.took.unwrap_or(self.age) < TRIVIAL
    }
}
