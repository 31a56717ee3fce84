//! Turns a compute's outcome into the entries and the record that it leaves behind.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::basis::Fill;
use crate::coherence::{Content, doubt};
use crate::config::Config;
use crate::engine::draft::Draft;
use crate::engine::inputs::{Inputs, MAX_DEPENDENCIES};
use crate::engine::outcome::{Outcome, SharedOutcome};
use crate::engine::parts::Parts;
use crate::engine::replicas::Sharing;
use crate::error::SHORTEST;
use crate::policy::Lifetime;
use crate::store::{Entry, Head, Notes, Target, epoch_tag};

pub(super) struct Plan {
    /// The value, and then the Vary indexes that lead to it.
    pub entries: Vec<PlannedEntry>,
    /// Why the waiters in other processes get no value, if they get none.
    pub no_fill: Option<SharedOutcome>,
}

pub(super) struct PlannedEntry {
    pub target: Arc<Target>,
    pub content: Arc<Content>,
}

impl Plan {
    /// The entries that go to the store and the near cache.
    pub(super) fn stored(&self) -> &[PlannedEntry] {
        if matches!(self.no_fill, Some(Outcome::NotStorable)) { &[] } else { &self.entries }
    }

    /// Whether the old entry must not be served any more, although nothing replaces it.
    pub(super) fn removes_entry(&self) -> bool {
        self.entries.is_empty()
            && matches!(self.no_fill, Some(Outcome::Unshareable | Outcome::Declined { gone: true }))
    }
}

impl Fill {
    pub(super) async fn plan(&self, outcome: Outcome, has_lease: bool) -> Plan {
        let Parts { config, counters, coherence, .. } = &*self.parts;
        let draft = match outcome.into_value() {
            Ok(draft) => draft,
            Err(outcome) => return Plan { entries: Vec::new(), no_fill: Some(outcome) },
        };
        let mut inputs = self.inputs();
        let len: usize = draft.body.iter().map(Bytes::len).sum();
        let is_not_storable =
            !draft.may_be_stored || draft.live_body.is_some() || len > config.max_body;
        if inputs.has_too_many() {
            counters.count_too_many_dependencies(self.target.key.variant, MAX_DEPENDENCIES);
        }
        let no_fill = match (draft.lifetime.is_shareable(), is_not_storable) {
            (true, false) => None,
            (true, true) => Some(Outcome::NotStorable),
            // A value that is stale on arrival is stored for the sake of its validators.
            (false, false) => Some(Outcome::Unshareable),
            (false, true) => {
                return Plan { entries: Vec::new(), no_fill: Some(Outcome::Unshareable) };
            }
        };
        // While the store is down nothing is confirmed, and the result stays in this process anyway.
        inputs.doubts.is_outdated |= inputs.doubts.is_unconfirmed && has_lease;
        let mut head = self.head(&draft, inputs);
        if self.baseline.is_some() {
            coherence.failovers.check().await;
        }
        if coherence.failovers.first_after(Some(self.began.at)).is_some() {
            doubt::write_into(&mut head, doubt::end_for_new_value());
        }
        let sharing = if self.baseline.is_some() { Sharing::Fleet } else { Sharing::Process };
        if self.compute.is_some()
            && let Some(caught_up) =
                self.parts.replicas_caught_up(&self.target, &head, self.began.at, sharing).await
        {
            limit_freshness(&mut head, caught_up, config);
        }
        Plan { entries: self.entries(head, *draft), no_fill }
    }

    pub(super) fn inputs(&self) -> Inputs {
        self.compute.as_ref().map(|compute| compute.inputs_of_entry()).unwrap_or_default()
    }

    pub(super) fn head(&self, draft: &Draft, mut inputs: Inputs) -> Head {
        let config = &self.parts.config;
        let baseline = self.baseline.clone().unwrap_or_default();
        let compute_time = self.began.at.elapsed().max(Duration::from_millis(1));
        let lifetime = draft.lifetime.capped(config.max_lifetime);
        let age =
            draft.ended.map_or(Duration::ZERO, |ended| ended.elapsed().min(lifetime.fresh / 2));
        if inputs.has_too_many() {
            inputs.stop_following();
            inputs.doubts.is_outdated |= self.has_older_input();
            let end = doubt::end_for_new_value();
            inputs.doubts.lapses_at =
                Some(inputs.doubts.lapses_at.map_or(end, |first| first.min(end)));
        }
        // If the notes have no room for all names, the entry's own tags come first.
        let own: BTreeSet<_> = draft.tags.iter().collect();
        let inherited = inputs.tags.iter().filter(|tag| !own.contains(tag));
        let notes = Notes::new(self.parts.namespace.version())
            .with_headers(&draft.keyed_headers)
            .with_tags(draft.tags.iter().chain(inherited));
        let mut tags: BTreeSet<_> =
            inputs.tags.iter().chain(&draft.tags).map(|tag| tag.digest).collect();
        tags.extend(baseline.canonical_epoch.as_deref().map(epoch_tag));
        let mut tag_position = baseline.tags.unwrap_or_default();
        if let Some(of_inputs) = inputs.recalled.and_then(|recalled| recalled.tag_position) {
            tag_position = tag_position.earlier(of_inputs);
        }
        let mut head = Head {
            epoch: baseline.epoch,
            lifetime: lifetime.aged(age).kept_at_least(config.linger().min(config.max_lifetime)),
            compute_time: if draft.early_refresh { compute_time } else { Duration::ZERO },
            tag_position,
            tags: tags.into_iter().collect(),
            notes,
            dependencies: inputs.dependencies().collect(),
            generation: baseline.generation,
            is_provisional: false,
            is_in_doubt: false,
            tracks_dependencies: config.track_dependencies,
            meta: draft.meta.clone(),
        };
        if inputs.doubts.is_outdated {
            // Like its input, the result is served as stale while a refresh runs.
            head.lifetime.fresh = Duration::ZERO;
            head.is_provisional = true;
        } else if let Some(until) = inputs.doubts.fresh_until {
            limit_freshness(&mut head, until, config);
        }
        if let Some(end) = inputs.doubts.lapses_at {
            doubt::write_into(&mut head, end);
        }
        head
    }

    pub(super) fn entries(&self, head: Head, draft: Draft) -> Vec<PlannedEntry> {
        let index = Head {
            epoch: head.epoch.clone(),
            generation: head.generation,
            lifetime: Lifetime::new(head.lifetime.kept, Duration::ZERO, Duration::ZERO),
            notes: Notes::new(self.parts.namespace.version()),
            meta: draft.index_meta,
            ..Head::default()
        };
        let content = Content::new(Entry::new(head, &draft.body), draft.live_body);
        let mut entries = vec![PlannedEntry { target: draft.target, content }];
        for target in [self.target.clone(), self.target.base()] {
            if entries.iter().all(|entry| entry.target.key.variant != target.key.variant) {
                let content = Content::new(Entry::new(index.clone(), &[]), None);
                entries.push(PlannedEntry { target, content });
            }
        }
        entries
    }
}

/// Ends the entry's freshness by `until`. Its stale windows then follow as usual.
fn limit_freshness(head: &mut Head, until: Instant, config: &Config) {
    // With no time at all, the value could not be shared with its waiters.
    let left = until.saturating_duration_since(Instant::now()).max(SHORTEST);
    let surplus = head.lifetime.fresh.saturating_sub(left);
    head.lifetime = head.lifetime.aged(surplus).kept_at_least(config.linger());
    head.is_provisional = true;
}
