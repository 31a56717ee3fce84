//! One process's share of a limit, and when it has to ask the store again. It does no I/O and reads
//! no clock.

use std::time::Duration;

use crate::store::{Claim, Share};

/// The pause between two exchanges: when the process has news, while any process is short of slots,
/// while the store fails, and otherwise.
const AFTER_NEWS: Duration = Duration::from_millis(10);
const WHILE_TIGHT: Duration = Duration::from_millis(50);
const WHILE_OFFLINE: Duration = Duration::from_millis(250);
const WHILE_QUIET: Duration = Duration::from_secs(1);

/// An exchange may be stuck on a runtime that has gone idle. After this long another takes its place.
const UNANSWERED: Duration = Duration::from_millis(500);

/// The store may only be pausing, so a process keeps to its share for this long after an answer.
const GRACE: Duration = Duration::from_secs(1);

/// In a larger fleet than this the first two pauses grow, so that the store's load stays the same.
const SMALL_FLEET: usize = 16;

/// What a process needs of a limit now.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Use {
    pub running: usize,
    pub queued: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// The store has no share for this process.
    Absent,
    /// The share lasts for a lease from then.
    Member {
        since: Duration,
    },
    Offline,
}

pub(super) struct OwnShare {
    pub standing: Standing,
    pub slots: usize,
    pub limit: usize,
    pub processes: usize,
    /// The store has answered a claim with fewer slots than it needed, or cannot answer.
    pub is_short: bool,
    /// Some process of the fleet is short of slots.
    pub is_tight: bool,
    lease: Duration,
    has_news: bool,
    /// The highest demand since the last exchange.
    peak: usize,
    last_claim: Claim,
    last_sent: Duration,
    /// The number of the last exchange that has begun, and of the last that has ended.
    sent: u64,
    ended: u64,
}

impl OwnShare {
    pub(super) fn new(limit: usize, lease: Duration) -> Self {
        Self {
            standing: Standing::Absent,
            slots: 0,
            limit,
            processes: 1,
            is_short: false,
            lease,
            is_tight: false,
            has_news: false,
            peak: 0,
            last_claim: Claim::default(),
            last_sent: Duration::ZERO,
            sent: 0,
            ended: 0,
        }
    }

    pub(super) fn note_use(&mut self, in_use: Use) {
        self.peak = self.peak.max(in_use.running + in_use.queued);
    }

    /// Another process is short of slots, or this one has a decision to send.
    pub(super) fn note_news(&mut self) {
        self.has_news = true;
    }

    /// A process that was paused must not go on with a share that others have by now.
    pub(super) fn expire(&mut self, now: Duration) {
        if matches!(self.standing, Standing::Member { since } if now.saturating_sub(since) >= self.lease)
        {
            self.go_absent();
        }
    }

    fn go_absent(&mut self) {
        self.standing = Standing::Absent;
        self.slots = 0;
        self.is_short = false;
    }

    /// When the next exchange is due, or `None` if the process has nothing to say.
    pub(super) fn due(&self, in_use: Use) -> Option<Duration> {
        if self.ended < self.sent {
            return Some(self.last_sent + UNANSWERED);
        }
        let fleet = self.processes.div_ceil(SMALL_FLEET) as u32;
        let can_give_back = self.is_tight && self.holding(in_use) < self.last_claim.holding;
        let needs_more = in_use.queued > 0 && !self.is_short;
        let pause = match self.standing {
            Standing::Absent if self.peak == 0 => return None,
            Standing::Absent => Duration::ZERO,
            Standing::Offline => WHILE_OFFLINE,
            Standing::Member { .. } if self.has_news || can_give_back || needs_more => {
                AFTER_NEWS * fleet
            }
            Standing::Member { .. } if self.is_tight || in_use.queued > 0 => WHILE_TIGHT * fleet,
            Standing::Member { .. } => WHILE_QUIET,
        };
        Some(self.last_sent + pause.min(self.lease / 3))
    }

    /// Begins an exchange, and returns its number too.
    pub(super) fn claim(&mut self, in_use: Use, now: Duration) -> (Claim, u64) {
        let demand = in_use.running + in_use.queued;
        let peak = std::mem::replace(&mut self.peak, demand).max(demand);
        // A part of the limit is left for a process that has yet to ask.
        let wanted = if peak == 0 { 0 } else { (2 * peak).max(self.limit / (self.processes + 1)) };
        if self.standing != Standing::Offline {
            self.slots = self.slots.min(wanted);
        }
        if wanted == 0 {
            self.go_absent();
        }
        self.sent += 1;
        self.has_news = false;
        self.last_sent = now;
        let holding = if wanted == 0 { 0 } else { self.holding(in_use) };
        self.last_claim = Claim { holding, demand, wanted };
        (self.last_claim, self.sent)
    }

    /// Ends an exchange. Returns `false` if a later one has ended already.
    pub(super) fn end_exchange(&mut self, number: u64) -> bool {
        let is_latest = number > self.ended;
        self.ended = self.ended.max(number);
        is_latest
    }

    pub(super) fn answered(&mut self, share: &Share, number: u64) {
        // The store goes by a later claim, if there is one.
        let most = if number < self.sent { self.last_claim.holding } else { usize::MAX };
        self.slots = share.slots.min(most);
        self.limit = share.limit;
        self.processes = share.processes.max(1);
        self.is_tight = share.is_tight;
        self.is_short = share.slots < self.last_claim.demand;
        self.last_claim.holding = self.last_claim.holding.max(self.slots);
        self.standing = if self.last_claim == Claim::default() {
            Standing::Absent
        } else {
            Standing::Member { since: self.last_sent }
        };
    }

    /// Returns whether the process has just lost the store. It goes on with an equal part of the limit.
    pub(super) fn failed(&mut self, now: Duration) -> bool {
        if self.last_claim == Claim::default() {
            return false;
        }
        self.is_short = true;
        if matches!(self.standing, Standing::Member { since } if now < since + GRACE) {
            return false;
        }
        let was_online = self.standing != Standing::Offline;
        if was_online {
            self.slots = self.limit.div_ceil(self.processes);
        }
        self.standing = Standing::Offline;
        was_online
    }

    fn holding(&self, in_use: Use) -> usize {
        self.slots.max(in_use.running)
    }
}
