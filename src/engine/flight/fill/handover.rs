//! Gets a voided value to the waiters in other processes.
//!
//! A key that is written more often than it can be computed is never filled. But each voided value is
//! still good for the callers who arrived before its compute began. So the holder leaves it in the
//! store for a moment, under a name that no request has, and an outcome record points there.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::basis::Fill;
use super::plan::Plan;
use crate::coherence::{Age, Content, CopyStatus, EntryCopy, Trusted};
use crate::engine::parts::Parts;
use crate::store::{Digest, Entry, Extent, Handover, OutcomeRecord, Target, Token, Write};

/// How long the store keeps the value. Readers work out its age from this, so it is part of the format.
const KEPT: Duration = Duration::from_secs(2);

/// The store and the record round times to this.
const ROUNDING: Duration = Duration::from_millis(1);

impl Fill {
    /// Works in the background, so that the waiters in this process need not wait for it.
    pub(super) fn hand_over(&self, plan: &Plan, token: Token) {
        let key = self.target.key.clone();
        // If the response turned out to vary, this is the index that leads the waiters to their variants.
        let own = plan.entries.iter().find(|entry| entry.target.key.variant == key.variant);
        let Some(own) = own.filter(|_| plan.no_fill.is_none()) else { return };
        let variant = Digest::of(token.to_string());
        let write = Write { variant, encoded: own.content.entry.encoded.clone(), keep: KEPT };
        let store = self.parts.store.clone();
        let linger = self.parts.config.linger();
        let began = self.valid_as_of().at;
        tokio::spawn(async move {
            store.keep_voided(key.clone(), token, write).await?;
            // Only now is it sure that the value was stored no later than this.
            let handover = Handover { variant, stored_after: began.elapsed() + ROUNDING };
            let record = OutcomeRecord::HandedOver(handover).encode(&token, linger);
            store.set_outcome(key, record, linger).await
        });
    }
}

impl Parts {
    /// Returns the value, unless its compute began before the flight's first caller arrived. The copy
    /// is valid only for those who arrived before that compute.
    pub(crate) async fn read_handed_over(
        &self,
        target: &Arc<Target>,
        handover: Handover,
        first_arrival: Instant,
    ) -> Option<Arc<EntryCopy>> {
        let sent = Instant::now();
        let began_at_latest = sent.checked_sub(handover.stored_after)?;
        if began_at_latest <= first_arrival {
            return None;
        }
        let found =
            self.store.read(target.key.voided(handover.variant), Extent::Whole).await.ok()?;
        let age = KEPT.checked_sub(found.left?)?;
        let began = began_at_latest.checked_sub(age + ROUNDING)?;
        if began <= first_arrival {
            return None;
        }
        let entry = Entry::decode(found.stored)?;
        Some(Arc::new(EntryCopy {
            target: target.clone(),
            age: Age::new(sent, age, &entry.head),
            content: Content::new(entry, None),
            status: CopyStatus::Refused,
            validated_at: 0,
            generation_read_at: 0,
            had_no_lease: false,
            trusted: Trusted::BeforeCompute(began),
            marked_stale: false,
            checked_through: Default::default(),
        }))
    }
}
