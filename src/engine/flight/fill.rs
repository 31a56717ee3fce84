//! Writes the end of a compute to the store and the near cache, and releases the lease.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join;

use super::Flights;
use super::lease::{Attempt, Baseline, Lease, Seen};
use super::phase::Permit;
use super::plan::{Plan, PlannedEntry};
use crate::coherence::{Age, CopyStatus, EntryCopy, Moment, Named, doubt};
use crate::engine::ending::{Ending, SharedEnding};
use crate::engine::job::Draft;
use crate::engine::nesting::RunningCompute;
use crate::near::Marker;
use crate::stats::Event;
use crate::store::{
    AcquireMode, Call, Epoch, Finish, Head, Health, Invalidation, Outcome, Scope, StoreError,
    StoreErrorKind, Target, Token, Validity, Write,
};

pub(super) struct Fill {
    pub flights: Arc<Flights>,
    pub target: Arc<Target>,
    /// `None` if the store was unavailable when the compute began.
    pub baseline: Option<Baseline>,
    pub began: Moment,
    /// `None` for a value that is set.
    pub compute: Option<Arc<RunningCompute>>,
}

pub(super) struct Filled {
    /// What to tell the waiters.
    pub ending: SharedEnding,
    pub verdict: Verdict,
    pub has_removed_entry: bool,
}

/// What the store says of a compute's value.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Verdict {
    Known(Validity),
    /// The store cannot tell, because a part of the baseline is missing.
    NoBaseline,
    Failed(StoreError),
}

impl Flights {
    /// Stores a value in place of any compute under way.
    pub(crate) async fn overwrite(self: &Arc<Self>, draft: Box<Draft>) -> Result<(), StoreError> {
        let target = draft.target.clone();
        let what = Invalidation::Resource(target.key.resource);
        let unconfirmed = self.invalidator.guard(vec![Named::key(what, target.value_key())]);
        self.invalidator.write_notes.note(&[what]).await;
        let forced = self.try_lease(&target, AcquireMode::Force, Seen::default(), Duration::ZERO);
        let Attempt::Won(lease, baseline) = forced.await? else {
            return Err(StoreError::odd_reply());
        };
        self.invalidator.apply_locally(what);
        unconfirmed.confirm();
        let began = self.near.log.now();
        let fill =
            Fill { flights: self.clone(), target, baseline: Some(baseline), began, compute: None };
        match fill.finish(Some(lease), Ending::Value(draft)).await.verdict {
            Verdict::Known(_) => Ok(()),
            Verdict::NoBaseline => {
                let cause = "the tags or the generation cannot be read";
                Err(StoreError::new(StoreErrorKind::NotSent, cause))
            }
            Verdict::Failed(error) => Err(error),
        }
    }
}

impl Fill {
    pub(super) async fn finish(self, lease: Option<Lease>, ending: Ending) -> Filled {
        let Flights { near, counters, .. } = &*self.flights;
        let plan = self.plan(ending, lease.is_some()).await;
        if let Some(value) = plan.stored().first() {
            near.watch_for_failover(value.content.entry.head.lifetime.kept);
        }
        let sent = near.log.now();
        let token = lease.as_ref().map(|lease| lease.token);
        let verdict = self.write(lease, &plan).await;
        let copies: Vec<_> =
            plan.entries.iter().map(|entry| self.copy(entry, &verdict, sent)).collect();

        if verdict == Verdict::Known(Validity::Invalidated) && !plan.stored().is_empty() {
            counters.count(Event::RefusedFill);
            if let Some(token) = token.filter(|_| self.compute.is_some()) {
                self.hand_over(&plan, token);
            }
        }
        if plan.removes_entry() {
            near.remove_older(&self.target.name, near.log.now().sequence);
        }
        for copy in &copies[..plan.stored().len()] {
            if !near.is_invalidated(copy) {
                near.insert(copy);
            }
        }
        if let Some(compute) = &self.compute
            && matches!(plan.no_fill, None | Some(Ending::NotStorable))
        {
            for copy in &copies {
                compute.remember(copy, self.valid_as_of());
            }
        }
        let is_recorded = token.is_some() && matches!(verdict, Verdict::Known(_));
        let has_removed_entry = is_recorded && plan.removes_entry();
        let ending = match (plan.no_fill, copies.into_iter().next()) {
            (None | Some(Ending::NotStorable), Some(value)) => Ending::Value(value),
            (no_fill, _) => no_fill.unwrap_or(Ending::Voided),
        };
        self.mark(&ending, is_recorded);
        Filled { ending, verdict, has_removed_entry }
    }

    /// No invalidation from before this moment covers the value. This is when the compute began, unless
    /// it has taken an older input from the memo.
    pub(super) fn valid_as_of(&self) -> Moment {
        let of_inputs = self.compute.as_ref().and_then(|compute| compute.valid_as_of());
        of_inputs.filter(|moment| moment.sequence < self.began.sequence).unwrap_or(self.began)
    }

    pub(super) fn has_older_input(&self) -> bool {
        self.valid_as_of().sequence < self.began.sequence
    }

    /// Remembers what the ending means for the key's next callers in this process.
    fn mark(&self, ending: &SharedEnding, is_recorded: bool) {
        let Flights { near, config, .. } = &*self.flights;
        let variant = self.target.key.variant;
        match ending {
            // The compute has waited for newer inputs and got none, so another would get none either.
            Ending::Value(copy)
                if copy.head().lifetime.fresh.is_zero()
                    && copy.head().is_provisional
                    && self.has_waited_for_inputs() =>
            {
                near.set_marker(variant, Marker::BackOff, config.retry_after);
            }
            Ending::Value(_) => near.remove_marker(variant),
            // Another process can clear the store's record, so the store is soon asked again.
            Ending::Unshareable if is_recorded => {
                near.set_marker(
                    variant,
                    Marker::HitForPass,
                    config.pass_for.min(config.effective_near_ttl()),
                );
            }
            Ending::Unshareable => near.set_marker(variant, Marker::HitForPass, config.pass_for),
            Ending::Failed(..) | Ending::NotStorable => {
                near.set_marker(variant, Marker::BackOff, config.retry_after);
            }
            Ending::Declined { .. } | Ending::Voided => {}
        }
    }

    fn has_waited_for_inputs(&self) -> bool {
        !self.flights.config.serve_marked_stale
            || self.compute.as_ref().is_some_and(|compute| compute.is_refresh)
    }

    /// The copy of a value whose body is still streaming. It is valid only for the callers who
    /// arrived before the compute began, until it is [confirmed](Self::confirm).
    pub(super) fn streaming_copy(&self, head: Draft) -> Arc<EntryCopy> {
        let entry = &self.entries(self.head(&head, self.inputs()), head)[0];
        let began = self.valid_as_of();
        let copy = self.copy(entry, &Verdict::Known(Validity::Current), self.began);
        Arc::new(EntryCopy {
            validated_at: began.sequence,
            trusted_until: began.at,
            ..(*copy).clone()
        })
    }

    /// Makes a streaming copy valid for every caller who has arrived so far, or else refuses it to all
    /// who are not yet covered. Without the store, what this process has heard decides.
    pub(super) async fn confirm(&self, copy: &EntryCopy) -> Arc<EntryCopy> {
        let near = &self.flights.near;
        let sent = near.log.now();
        // Some callers wait for a new value rather than take one that is marked stale. So after a soft
        // invalidation too, newcomers wait for the fill, and can then decide.
        let heard = near.log.since(copy.validated_at, &copy.target, Some(copy.head()));
        let is_outdated = copy.status == CopyStatus::Refused
            || heard != Validity::Current
            || self.is_outdated_in_store(copy.head()).await;
        if is_outdated {
            return Arc::new(EntryCopy { status: CopyStatus::Refused, ..copy.clone() });
        }
        Arc::new(EntryCopy { validated_at: sent.sequence, ..copy.clone() })
    }

    async fn is_outdated_in_store(&self, head: &Head) -> bool {
        let Flights { near, config, .. } = &*self.flights;
        match self.check_without_lease(head).await {
            Verdict::Known(validity) => validity != Validity::Current,
            // The store works but cannot tell, so the value is trusted only as long as a near copy.
            Verdict::NoBaseline => {
                near.is_store_healthy(&self.target, &head.tags)
                    && self.valid_as_of().at.elapsed() >= config.effective_near_ttl()
            }
            Verdict::Failed(_) => false,
        }
    }

    fn copy(&self, entry: &PlannedEntry, verdict: &Verdict, sent: Moment) -> Arc<EntryCopy> {
        let Flights { near, config, .. } = &*self.flights;
        let PlannedEntry { target, content } = entry;
        let head = &content.entry.head;
        let began = self.valid_as_of();
        let mut copy = EntryCopy {
            target: target.clone(),
            content: content.clone(),
            status: CopyStatus::Local,
            validated_at: began.sequence,
            generation_read_at: near.generation_read_at(head),
            had_no_lease: self
                .compute
                .as_ref()
                .is_some_and(|compute| compute.permit != Permit::Lease),
            trusted_until: near.offline_trust(),
            age: Age::new(sent.at, Duration::ZERO, head),
            checked_through: Default::default(),
            marked_stale: *verdict == Verdict::Known(Validity::MarkedStale),
        };
        match verdict {
            Verdict::Known(Validity::Invalidated) => {
                copy.status = CopyStatus::Refused;
                copy.trusted_until = began.at;
            }
            Verdict::Known(_) => {
                copy.status = CopyStatus::Confirmed;
                copy.validated_at = sent.sequence;
                copy.trusted_until = sent.at + config.effective_near_ttl();
            }
            // The store came back during the compute, and may have taken an invalidation that
            // this process did not hear.
            Verdict::NoBaseline if near.is_store_healthy(target, &head.tags) => {
                copy.trusted_until = began.at + config.effective_near_ttl();
            }
            Verdict::NoBaseline | Verdict::Failed(_) => {}
        }
        if copy.status == CopyStatus::Local {
            copy.age.lapse_by(doubt::end_for_new_value());
        }
        Arc::new(copy)
    }

    async fn write(&self, lease: Option<Lease>, plan: &Plan) -> Verdict {
        let head = plan.entries.first().map(|value| &value.content.entry.head);
        let (Some(mut lease), Some(baseline)) = (lease, &self.baseline) else {
            return match head {
                Some(head) => self.check_without_lease(head).await,
                None => Verdict::NoBaseline,
            };
        };
        let finish = self.finish_call(lease.token, baseline, plan);
        let checked = match head {
            Some(head) => self.check(head).await,
            None => Verdict::Known(Validity::Current),
        };
        let verdict = match checked {
            Verdict::Known(Validity::Invalidated) | Verdict::NoBaseline => {
                self.release_without_fill(lease, baseline, &checked).await;
                return checked;
            }
            Verdict::Known(checked) => match self.send(finish.clone(), head).await {
                Ok(written) => Verdict::Known(written.max(checked)),
                Err(error) => Verdict::Failed(error),
            },
            Verdict::Failed(_) => checked,
        };
        match &verdict {
            // If Redis has only paused, other processes still wait for this fill. It is safe to send
            // late, since it needs the lease, and readers check the tags.
            Verdict::Failed(error) if error.is_silence => {
                lease.release.replace(Call::Finish(finish));
            }
            Verdict::Failed(_) => {}
            Verdict::Known(_) | Verdict::NoBaseline => lease.release.disarm(),
        }
        verdict
    }

    /// Sends the fill, and finds out whether the namespace was cleared during the compute.
    async fn send(&self, mut finish: Finish, head: Option<&Head>) -> Result<Validity, StoreError> {
        let Flights { store, near, .. } = &*self.flights;
        let check = head.and_then(|head| near.generation_check(head));
        finish.generation = check.clone();
        let sent = near.log.now();
        let written = store.finish(finish);
        let Some(check) = check else {
            let (written, cleared) = join(written, self.check_cleared(head)).await;
            return Ok(written?.max(cleared));
        };
        let written = written.await?;
        if written != Validity::Invalidated {
            near.note_generation(check.expected, sent, check.keep);
        }
        Ok(written)
    }

    fn finish_call(&self, token: Token, baseline: &Baseline, plan: &Plan) -> Finish {
        let write = |PlannedEntry { target, content }: &PlannedEntry| Write {
            variant: target.key.variant,
            encoded: content.entry.encoded.clone(),
            keep: content.entry.head.lifetime.kept,
        };
        let outcome = plan.no_fill.as_ref().and_then(Ending::outcome);
        let config = &self.flights.config;
        let epoch_margin = if config.track_dependencies {
            let longest = self.compute.as_ref().map(|compute| compute.longest_timeout);
            config.horizon(config.compute_timeout.max(longest.unwrap_or_default()))
        } else {
            Duration::ZERO
        };
        let mut writes = plan.stored().iter().map(write);
        let value = writes.next();
        Finish {
            key: self.target.key.clone(),
            token,
            epoch: baseline.epoch.clone(),
            value,
            indexes: writes.collect(),
            epoch_margin,
            max_variants: config.max_variants,
            remove_entry: plan.removes_entry(),
            outcome: outcome.map(|outcome| self.record(outcome, token)),
            generation: None,
        }
    }

    /// Tells the other processes why there is no fill.
    async fn release_without_fill(&self, mut lease: Lease, baseline: &Baseline, why: &Verdict) {
        let store = &self.flights.store;
        // While the shard with the tags or the generation is down, no holder can fill. So each
        // process computes for itself, as for a value that is too large. One failed call does not
        // show that the shard is down.
        let is_other_shard_down = store.health(Scope::Key(&self.target.key)) == Health::Healthy
            && store.health(Scope::All) != Health::Healthy;
        let outcome = match why {
            Verdict::Known(_) => Some(Outcome::Voided),
            _ if is_other_shard_down => Some(Outcome::NotStorable),
            _ => None,
        };
        lease.release.replace(Call::Finish(Finish {
            outcome: outcome.map(|outcome| self.record(outcome, lease.token)),
            ..Finish::without_value(self.target.key.clone(), lease.token, baseline.epoch.clone())
        }));
        lease.release().await;
    }

    /// Returns the outcome's record, and how long the store keeps it.
    fn record(&self, outcome: Outcome, token: Token) -> (Bytes, Duration) {
        let config = &self.flights.config;
        let applies_for = match outcome {
            Outcome::Failed(_) => config.retry_after,
            Outcome::Unshareable | Outcome::NotStorable => config.pass_for,
            Outcome::Declined { .. } | Outcome::Voided | Outcome::HandedOver(_) => Duration::ZERO,
        };
        (outcome.encode(&token, config.linger()), applies_for + config.linger())
    }

    /// Checks for the invalidations that do not void a lease: those of tags, of dependencies and of
    /// the canonical URL, and those that the store has yet to take.
    async fn check(&self, head: &Head) -> Verdict {
        let Flights { near, config, .. } = &*self.flights;
        let target = &self.target;
        if !self.baseline.as_ref().is_some_and(|baseline| baseline.covers(target, head)) {
            return Verdict::NoBaseline;
        }
        let heard = near.log.since(self.valid_as_of().sequence, target, Some(head));
        let unsent = near.backlog.validity(target, head).min(heard);
        if unsent == Validity::Invalidated {
            return Verdict::Known(unsent);
        }
        match near.check_dependencies(target, head, head.lifetime.kept + config.lease).await {
            Ok(Validity::Invalidated) if heard != Validity::Invalidated => {
                near.forget_ended_dependencies(head).await;
                Verdict::Known(Validity::Invalidated)
            }
            // Callers take a marked value for no older than its compute, which this one is.
            Ok(checked)
                if unsent.max(checked) == Validity::MarkedStale && self.has_older_input() =>
            {
                Verdict::Known(Validity::Invalidated)
            }
            Ok(checked) => Verdict::Known(unsent.max(checked)),
            Err(error) => Verdict::Failed(error),
        }
    }

    async fn check_without_lease(&self, head: &Head) -> Verdict {
        let checked = self.check(head).await;
        let Verdict::Known(checked) = checked else { return checked };
        let epoch = self.flights.store.read_epoch(self.target.key.clone());
        match join(epoch, self.check_cleared(Some(head))).await {
            (Ok(Epoch(epoch)), cleared) => {
                Verdict::Known(checked.max(head.validity(&epoch)).max(cleared))
            }
            (Err(error), _) => Verdict::Failed(error),
        }
    }

    /// Checks whether the namespace was cleared during the compute, and makes the generation last as
    /// long as the entry. Readers of the store check for themselves, so this can share the fill's
    /// round trip.
    async fn check_cleared(&self, head: Option<&Head>) -> Validity {
        let Some(head) = head else { return Validity::Current };
        match self.flights.near.generation(Duration::ZERO, head.lifetime.kept).await {
            Some(known) if known.generation.admits(head) => Validity::Current,
            _ => Validity::Invalidated,
        }
    }
}
