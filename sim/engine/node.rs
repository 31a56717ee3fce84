//! One process's end of the network.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{sleep, timeout};

use super::history::{Notice, NoticeKind, TroubleKind};
use super::scenario::{CALL_TIMEOUT, LATENCY, LEASE, Theme, chance, up_to};
use super::shards::Topology;
use super::world::World;
use crate::redis::Hub;
use crate::store::{
    AcquireReply, Backend, Call, Health, Invalidation, Reply, Scope, StoreError, StoreErrorKind,
};

/// The longest that the network holds a call back.
const LATE: Duration = LEASE.saturating_mul(2);

#[derive(Clone)]
pub(super) struct Node {
    pub process: usize,
    pub world: Arc<World>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Sound,
    Lost,
    Late,
    /// The call runs, but its reply is lost. A copy of the call arrives much later.
    Unanswered,
}

impl Node {
    /// A paused process sends nothing, hears no reply and ends no compute.
    pub(super) async fn awake(&self) {
        let left = {
            let state = self.world.lock();
            state.machines[self.process].paused_until.saturating_sub(state.clock.elapsed())
        };
        if !left.is_zero() {
            sleep(left).await;
        }
    }

    fn draw_fate(&self) -> Fate {
        if self.world.scenario.theme != Theme::RoughNetwork {
            return Fate::Sound;
        }
        let fate = match fastrand::u8(..100) {
            0 => Fate::Lost,
            1 => Fate::Late,
            2 => Fate::Unanswered,
            _ => return Fate::Sound,
        };
        self.world.lock().note_trouble(self.process, TroubleKind::Disturbed, LATE + LATENCY);
        fate
    }

    /// Runs in a task of its own, since a call runs whether or not its caller still waits.
    async fn travel(self, call: Arc<Call>) -> Option<Result<Reply, StoreError>> {
        let fate = self.draw_fate();
        sleep(up_to(if fate == Fate::Late { LATE } else { LATENCY })).await;
        let shard = self.world.scenario.topology.shard_of_call(&call);
        if fate == Fate::Lost || self.world.lock().is_cut(self.process, shard) {
            return None;
        }
        if chance(3) {
            let _ = self.world.apply(self.process, &call);
        }
        let reply = self.world.apply(self.process, &call);
        if fate == Fate::Unanswered {
            tokio::spawn(async move {
                sleep(up_to(LATE)).await;
                self.world.apply(self.process, &call)
            });
            return None;
        }
        sleep(up_to(LATENCY)).await;
        Some(reply)
    }

    fn note(&self, call: &Call, kind: NoticeKind) {
        let variant = match call {
            Call::Acquire(call) => call.key.variant,
            Call::Read { key, .. } => key.variant,
            _ => return,
        };
        let process = self.process;
        self.world.record(|history, when| {
            history.notices.push(Notice { process, variant, kind, when });
        });
    }

    fn fail(&self, call: &Call) -> StoreError {
        self.note(call, NoticeKind::NoReply);
        let kind = match call {
            Call::Read { .. }
            | Call::ReadEpoch(_)
            | Call::KeepEpoch { .. }
            | Call::Epochs { .. }
            | Call::ReadGeneration(_)
            | Call::KeepGeneration { .. }
            | Call::TagPosition { .. }
            | Call::CheckTags { .. }
            | Call::Acquire(_)
            | Call::Release { .. }
            | Call::Finish(_) => TroubleKind::Blind,
            _ => TroubleKind::Disturbed,
        };
        self.world.lock().note_trouble(self.process, kind, Duration::ZERO);
        StoreError::silence(StoreErrorKind::Unanswered, "simulated")
    }
}

impl Backend for Node {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Reply, StoreError>> {
        Box::pin(async move {
            let call = Arc::new(call);
            self.awake().await;
            let travel = tokio::spawn(self.clone().travel(call.clone()));
            let reply = timeout(CALL_TIMEOUT, travel).await;
            self.awake().await;
            let reply = reply.ok().and_then(|joined| joined.expect("the store does not panic"));
            if let Some(Ok(Reply::Acquire(AcquireReply::Busy { .. }))) = reply {
                self.note(&call, NoticeKind::LeaseIsHeld);
            }
            reply.unwrap_or_else(|| Err(self.fail(&call)))
        })
    }

    fn hub(&self) -> &Arc<Hub> {
        &self.world.hubs[self.process]
    }

    fn connects(&self) -> u64 {
        self.world.lock().restarts
    }

    fn is_one_server(&self) -> bool {
        self.world.scenario.topology == Topology::OneServer
    }

    fn health(&self, scope: Scope<'_>) -> Health {
        let topology = self.world.scenario.topology;
        let shard = match scope {
            Scope::All => None,
            Scope::Key(key) => Some(topology.shard_of(key.resource)),
            Scope::Tags(_) => Some(topology.shard_of_invalidation(Invalidation::Clear)),
            Scope::Invalidation(_, what) => Some(topology.shard_of_invalidation(what)),
        };
        if self.world.lock().is_cut(self.process, shard) {
            return Health::Unreachable;
        }
        Health::Healthy
    }
}
