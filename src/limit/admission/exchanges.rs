//! What the admission tells the store about its two shares, and when.

use std::time::Duration;

use super::state::{Admission, POOLS, Pool, pace};
use crate::limit::order::Kind;
use crate::limit::share::{OwnShare, Standing, Use};
use crate::store::{self, Claim, Share};

/// How often a process with a queue looks for starved lanes and for requests that hang.
const TICK: Duration = Duration::from_millis(20);

/// An exchange that has begun.
#[derive(Clone)]
pub(crate) struct Sent {
    pool: Pool,
    number: u64,
    pub claim: Claim,
    pub limit: usize,
    pub adaptive: Option<store::Adaptive>,
}

impl<T> Admission<T> {
    fn shares_mut(&mut self) -> impl Iterator<Item = &mut OwnShare> {
        self.cap.iter_mut().chain(self.adaptive.iter_mut().map(|(share, _)| share))
    }

    /// Whether requests wait for others to end, and not just for the store's answer.
    pub(crate) fn is_holding_back(&self) -> bool {
        let is_full = self.computes.slots() >= self.max_local_computes;
        (is_full && self.order.queued(Kind::is_compute) > 0)
            || POOLS.into_iter().any(|pool| self.is_short_of(pool))
    }

    /// The lower of the fleet's limits. Without the store, the adaptive one is this process's own.
    pub(crate) fn limit(&self) -> Option<usize> {
        let adaptive = self.share(Pool::Adaptive).map(|share| match share.standing {
            Standing::Offline => share.slots,
            _ => share.limit,
        });
        adaptive.into_iter().chain(self.cap.as_ref().map(|cap| cap.limit)).min()
    }

    pub(crate) fn expire_shares(&mut self, now: Duration) {
        self.shares_mut().for_each(|share| share.expire(now));
    }

    /// Another process is short of slots.
    pub(crate) fn note_news(&mut self) {
        self.shares_mut().for_each(OwnShare::note_news);
    }

    /// When the next exchange or [`tick`](Self::tick) is due. `None` if the process is idle.
    pub(crate) fn next_due(&self) -> Option<Duration> {
        let needs_tick = self.adaptive.is_some() && self.order.queued(|_| true) > 0;
        let tick = needs_tick.then_some(self.last_tick + TICK);
        POOLS.into_iter().filter_map(|pool| self.exchange_due(pool)).chain(tick).min()
    }

    fn exchange_due(&self, pool: Pool) -> Option<Duration> {
        self.share(pool)?.due(self.use_of(pool))
    }

    /// Begins the exchanges that are due.
    pub(crate) fn claim_due(&mut self, now: Duration) -> Vec<Sent> {
        let claim_if_due = |pool| {
            self.exchange_due(pool).filter(|due| *due <= now)?;
            self.claim(pool, self.use_of(pool), now)
        };
        POOLS.into_iter().filter_map(claim_if_due).collect()
    }

    /// Begins the exchanges that give the shares back.
    pub(crate) fn leave(&mut self, now: Duration) -> Vec<Sent> {
        let claim_nothing = |pool| {
            let sent = self.claim(pool, Use::default(), now)?;
            Some(Sent { claim: Claim::default(), ..sent })
        };
        POOLS.into_iter().filter_map(claim_nothing).collect()
    }

    fn claim(&mut self, pool: Pool, in_use: Use, now: Duration) -> Option<Sent> {
        let share = self.share_mut(pool)?;
        let (claim, number) = share.claim(in_use, now);
        let mut sent = Sent { pool, number, claim, limit: share.limit, adaptive: None };
        if let (Pool::Adaptive, Some((_, adaptive))) = (pool, &mut self.adaptive) {
            let pace = |route: &str| pace(&self.order, route);
            sent.adaptive = Some(adaptive.message(in_use.running, pace, now));
        }
        Some(sent)
    }

    /// Ends an exchange. `None` means that the store has failed.
    pub(crate) fn exchanged(&mut self, sent: &Sent, answer: Option<&Share>, now: Duration) {
        let (share, adaptive) = match (sent.pool, &mut self.cap, &mut self.adaptive) {
            (Pool::Cap, Some(share), _) => (share, None),
            (Pool::Adaptive, _, Some((share, adaptive))) => (share, Some(adaptive)),
            _ => return,
        };
        if !share.end_exchange(sent.number) {
            return;
        }
        if let Some(answer) = answer {
            share.answered(answer, sent.number);
            if adaptive.is_some_and(|adaptive| adaptive.answered(answer, now)) {
                share.note_news();
            }
        } else if share.failed(now)
            && let Some(adaptive) = adaptive
        {
            adaptive.go_alone(share.slots, now);
        }
    }
}
