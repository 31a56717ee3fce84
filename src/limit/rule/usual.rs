//! What is usual for each route while the origin has room, and how a round compares with that.
//!
//! Durations are compared by rank. Means and medians take a chance run of slow calls for an overload,
//! if a route has both quick and slow ones.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::round::{Round, RouteReport, TRIVIAL};

const MAX_ROUTES: usize = 64;
const MAX_SAMPLES: usize = 48;

/// Lowers the rank that is read by about 2 standard errors.
const DOUBT: f64 = 1.15;

/// Two shares of failures differ if they are this many standard errors apart.
const FAILURE_MARGIN: f64 = 3.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Usual {
    /// The one that was learnt last comes last.
    routes: Vec<Route>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Route {
    name: Arc<str>,
    samples: Vec<Sample>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Sample {
    Took(f32),
    /// The request had not ended after so many seconds.
    AtLeast(f32),
    Failure,
}

/// By what factor a round is slower.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slowdown {
    pub likely: f64,
    /// Chance cannot well explain this much.
    pub sure: f64,
}

impl Usual {
    pub(super) fn of(round: &Round) -> Self {
        let mut usual = Self::default();
        usual.learn(round);
        usual
    }

    pub(super) fn is_empty(&self) -> bool {
        self.routes.is_empty()
    }

    pub(super) fn learn(&mut self, round: &Round) {
        for (name, report) in round.routes.iter().filter(|(_, route)| route.has_ended()) {
            let known = self.routes.extract_if(.., |route| route.name == *name).next();
            let mut samples = known.map(|route| route.samples).unwrap_or_default();
            samples.extend(report.requests.iter().map(|request| match request.took {
                _ if request.has_failed => Sample::Failure,
                Some(took) => Sample::Took(took.as_secs_f32()),
                None => Sample::AtLeast(request.age.as_secs_f32()),
            }));
            samples.drain(..samples.len().saturating_sub(MAX_SAMPLES));
            self.routes.push(Route { name: name.clone(), samples });
        }
        self.routes.drain(..self.routes.len().saturating_sub(MAX_ROUTES));
    }

    /// Puts the round in the place of all that was known of its routes.
    pub(super) fn replace(&mut self, round: &Round) {
        self.routes.retain(|route| !round.routes.get(&route.name).is_some_and(|it| it.has_ended()));
        self.learn(round);
    }

    /// Learns the routes that are new, so that later rounds have something to be compared with.
    pub(super) fn learn_new(&mut self, round: &Round) {
        let mut new = round.clone();
        new.routes.retain(|name, _| self.durations(name).next().is_none());
        self.learn(&new);
    }

    /// The slowdown of all routes together. One route that is surely slower counts too, since the
    /// others may not use the database.
    pub(super) fn slowdown(&self, round: &Round) -> Slowdown {
        let mut slowdown = self.compare(round.telling_routes());
        for route in round.telling_routes() {
            slowdown.sure = slowdown.sure.max(self.compare([route].into_iter()).sure);
        }
        slowdown.likely = slowdown.likely.max(slowdown.sure);
        slowdown
    }

    /// Sets each request against each usual one of its route, and finds the factor at which as many
    /// pairs are surely slower as are surely quicker. A request that has failed or still runs can only
    /// be slower.
    /// This is Gehan's form of the rank-sum test.
    fn compare<'a>(
        &self,
        routes: impl Iterator<Item = (&'a Arc<str>, &'a RouteReport)>,
    ) -> Slowdown {
        let padded = |seconds: f64| seconds + TRIVIAL.as_secs_f64();
        let mut bounds = Vec::new();
        let mut lower_bounds = 0.0;
        let mut pairs = 0.0;
        let mut requests = 0.0_f64;
        let mut usual_ones = 0.0;
        for (name, route) in routes.filter(|(name, _)| self.durations(name).next().is_some()) {
            usual_ones += self.durations(name).count() as f64;
            for request in &route.requests {
                let took = padded(request.took.unwrap_or(request.age).as_secs_f64());
                for sample in self.samples(name) {
                    let (Sample::Took(usual) | Sample::AtLeast(usual)) = *sample else { continue };
                    let ratio = took / padded(usual.into());
                    if matches!(sample, Sample::Took(_)) {
                        bounds.push(ratio);
                        lower_bounds += 1.0;
                    }
                    if request.took.is_some() && !request.has_failed {
                        bounds.push(ratio);
                    }
                    pairs += 1.0;
                }
                requests += 1.0;
            }
        }
        let doubt = DOUBT * pairs * (1.0 / requests + 1.0 / usual_ones).sqrt();
        Slowdown {
            likely: nth(&mut bounds, lower_bounds),
            sure: nth(&mut bounds, lower_bounds - doubt),
        }
    }

    /// Whether surely more of the round's requests have failed than is usual for their routes.
    pub(super) fn fails_less_than(&self, round: &Round) -> bool {
        let mut ended = 0.0;
        let mut failed = 0.0;
        let mut expected = 0.0;
        for (name, route) in &round.routes {
            let samples = self.samples(name);
            let failures = samples.iter().filter(|sample| **sample == Sample::Failure).count();
            for request in route.requests.iter().filter(|request| request.took.is_some()) {
                ended += 1.0;
                failed += f64::from(u8::from(request.has_failed));
                expected += failures as f64 / samples.len().max(1) as f64;
            }
        }
        let share = (failed + expected) / (2.0 * ended);
        failed - expected > FAILURE_MARGIN * (2.0 * ended * share * (1.0 - share)).sqrt()
    }

    pub(super) fn means(&self) -> impl Iterator<Item = (&str, Duration)> {
        self.routes.iter().filter_map(|Route { name, .. }| {
            let mean = self.durations(name).sum::<f64>() / self.durations(name).count() as f64;
            Some((&**name, Duration::try_from_secs_f64(mean).ok()?))
        })
    }

    fn samples(&self, name: &str) -> &[Sample] {
        let route = self.routes.iter().find(|route| *route.name == *name);
        route.map_or(&[], |route| &route.samples)
    }

    fn durations(&self, name: &str) -> impl Iterator<Item = f64> {
        self.samples(name).iter().filter_map(|sample| match sample {
            Sample::Took(seconds) | Sample::AtLeast(seconds) => Some(f64::from(*seconds)),
            Sample::Failure => None,
        })
    }
}

/// Counts from 1. Returns zero if there is no such rank.
fn nth(values: &mut [f64], rank: f64) -> f64 {
    match (rank as usize).checked_sub(1) {
        Some(index) if index < values.len() => {
            *values.select_nth_unstable_by(index, f64::total_cmp).1
        }
        _ => 0.0,
    }
}
