//! The traffic and the database for one run of the [`model`](super::model).

/// One kind of request.
#[derive(Clone, Copy)]
pub(super) struct Kind {
    pub route: &'static str,
    pub per_second: f64,
    /// Zero if each request is for a new key.
    pub keys: usize,
    pub zipf: f64,
    pub seconds: f64,
    pub behaviour: Behaviour,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Behaviour {
    Query,
    /// Takes its time without the database.
    Sleep,
    Fail,
    Hang,
    NotFound,
    /// A query whose route is one of so many invented names.
    Invented(u64),
    /// A query that goes around the cache.
    Bypass,
}

/// The origin from some moment on.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub cores: f64,
    /// Multiplies the cost of every query.
    pub cost: f64,
    /// Queries beyond this many fail, after `seconds_to_refuse`.
    pub pool: usize,
    pub seconds_to_refuse: f64,
    /// The share of queries that fail in the same way, whatever the load.
    pub broken: f64,
    /// Queries of other programs that are always running.
    pub others: f64,
}

#[derive(Clone)]
pub(super) struct Scenario {
    pub kinds: Vec<Kind>,
    /// Each with the second from which it applies.
    pub origins: Vec<(f64, Origin)>,
    pub processes: usize,
    /// The standard deviation of the logarithm of a query's cost.
    pub noise: f64,
    pub seconds: f64,
    pub store_lost_at: f64,
}

pub(super) fn origin(cores: usize) -> Origin {
    Origin {
        cores: cores as f64,
        cost: 1.0,
        pool: usize::MAX,
        seconds_to_refuse: 0.0,
        broken: 0.0,
        others: 0.0,
    }
}

pub(super) fn kind(
    route: &'static str,
    per_second: f64,
    keys: usize,
    zipf: f64,
    seconds: f64,
) -> Kind {
    Kind { route, per_second, keys, zipf, seconds, behaviour: Behaviour::Query }
}

pub(super) fn scenario(cores: usize, kinds: &[Kind]) -> Scenario {
    Scenario {
        kinds: kinds.to_vec(),
        origins: vec![(0.0, origin(cores))],
        processes: 4,
        noise: 0.0,
        seconds: 20.0,
        store_lost_at: f64::MAX,
    }
}
