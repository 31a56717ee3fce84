//! Gives each request a lane. Clients can invent routes, so those get lanes of their own only while
//! there are few, or once they are asked for often. The rest share one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::order::{Kind, Order};
use crate::route::Route;
use crate::store::Digest;

/// While there are fewer lanes than this, any route gets one. Beyond the second, only declared ones do.
const FEW_LANES: usize = 8;
const MANY_LANES: usize = 64;

/// A route is frequent once it has had this many of the last [`RECENT`] requests without a lane.
const FREQUENT: usize = 16;
const RECENT: usize = 128;

const FORGET_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Lanes {
    recent: VecDeque<Arc<str>>,
    last_sweep: Duration,
}

impl Lanes {
    /// The lane's name, which also goes to the store.
    pub(super) fn name<T>(
        &mut self,
        route: &Route,
        kind: Kind,
        order: &mut Order<T>,
        now: Duration,
    ) -> Arc<str> {
        if now >= self.last_sweep + FORGET_AFTER {
            self.last_sweep = now;
            order.lanes.retain(|_, lane| !lane.is_idle() || now < lane.last_turn + FORGET_AFTER);
        }
        let own = with_kind(&public_name(route), kind);
        let has_own = route.is_declared()
            || order.lanes.len() < FEW_LANES
            || order.lanes.contains_key(&own)
            || (self.is_frequent(&own) && order.lanes.len() < MANY_LANES);
        let others = if kind.is_value() { "(other values)" } else { "(other pages)" };
        if has_own { own } else { with_kind(others, kind) }
    }

    fn is_frequent(&mut self, name: &Arc<str>) -> bool {
        self.recent.push_front(name.clone());
        self.recent.truncate(RECENT);
        self.recent.iter().filter(|recent| *recent == name).count() >= FREQUENT
    }
}

/// The name that goes to the store. A path or a key may start with a secret.
fn public_name(route: &Route) -> Arc<str> {
    let name = route.name();
    if route.is_declared() { name.clone() } else { Digest::of(&**name).to_string().into() }
}

fn with_kind(route: &str, kind: Kind) -> Arc<str> {
    match kind {
        Kind::Page | Kind::Value => route.into(),
        Kind::Uncached | Kind::UncachedValue => format!("{route} (not cached)").into(),
        Kind::Write => format!("{route} (writes)").into(),
    }
}
