//! Turns a compute's ending into the entries and the record that it leaves behind.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::fill::Fill;
use crate::cache::ending::{Ending, SharedEnding};
use crate::cache::job::Draft;
use crate::cache::name::Target;
use crate::cache::near::Content;
use crate::policy::Lifetime;
use crate::store::{Entry, Head, epoch_tag, is_epoch_tag};

pub(super) struct Plan {
    /// The value, and then the Vary indexes that lead to it.
    pub entries: Vec<PlannedEntry>,
    /// Why the waiters in other processes get no value, if they get none.
    pub no_fill: Option<SharedEnding>,
}

pub(super) struct PlannedEntry {
    pub target: Arc<Target>,
    pub content: Arc<Content>,
}

impl Plan {
    /// The entries that go to the store and the near cache.
    pub(super) fn stored(&self) -> &[PlannedEntry] {
        if matches!(self.no_fill, Some(Ending::Oversize)) { &[] } else { &self.entries }
    }

    /// Whether the old entry must not be served any more, although nothing replaces it.
    pub(super) fn removes_entry(&self) -> bool {
        self.entries.is_empty()
            && matches!(self.no_fill, Some(Ending::Unshareable | Ending::Declined { gone: true }))
    }
}

impl Fill {
    pub(super) fn plan(&self, ending: Ending) -> Plan {
        let draft = match ending.into_value() {
            Ok(draft) => draft,
            Err(ending) => return Plan { entries: Vec::new(), no_fill: Some(ending) },
        };
        let len: usize = draft.body.iter().map(Bytes::len).sum();
        let is_oversize = draft.live_body.is_some() || len > self.flights.limits.max_body;
        let no_fill = match (draft.lifetime.is_shareable(), is_oversize) {
            (true, false) => None,
            (true, true) => Some(Ending::Oversize),
            // A value that is stale on arrival is stored for the sake of its validators.
            (false, false) => Some(Ending::Unshareable),
            (false, true) => return self.plan(Ending::Unshareable),
        };
        Plan { entries: self.entries(*draft), no_fill }
    }

    pub(super) fn entries(&self, draft: Draft) -> Vec<PlannedEntry> {
        let limits = &self.flights.limits;
        let baseline = self.baseline.clone().unwrap_or_default();
        let lifetime = draft.lifetime.kept_at_least(limits.linger()).capped(limits.max_lifetime);
        let compute_time = self.began.at.elapsed().max(Duration::from_millis(1));
        let index = Head {
            epoch: baseline.epoch.clone(),
            lifetime: Lifetime::new(lifetime.kept, Duration::ZERO, Duration::ZERO),
            meta: draft.index_meta,
            ..Head::default()
        };
        // A revalidated response brings the tags of its old entry, the old epoch among them.
        let tags = draft.tags.into_iter().filter(|tag| !is_epoch_tag(tag));
        let head = Head {
            epoch: baseline.epoch,
            lifetime,
            compute_time: if draft.early_refresh { compute_time } else { Duration::ZERO },
            tag_position: baseline.tags.unwrap_or_default(),
            tags: tags.chain(baseline.canonical_epoch.as_deref().map(epoch_tag)).collect(),
            meta: draft.meta,
        };
        let content = Content::new(Entry::new(head, &draft.body), draft.live_body);
        let mut entries = vec![PlannedEntry { target: draft.target, content }];
        for target in [self.target.clone(), self.target.family()] {
            if entries.iter().all(|entry| entry.target.key.variant != target.key.variant) {
                let content = Content::new(Entry::new(index.clone(), &[]), None);
                entries.push(PlannedEntry { target, content });
            }
        }
        entries
    }
}
