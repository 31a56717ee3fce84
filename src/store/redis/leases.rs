//! The keys and arguments of `acquire.lua` and `finish.lua`, for one or more calls of one namespace.

use bytes::Bytes;

use super::client::{Lane, Link};
use super::commands::new_record_id;
use super::script::{Eval, script};
use super::transfer::{self, PIECE, SMALL};
use crate::store::{
    Acquire, AcquireMode, Finish, Generation, Invalidation, MAX_TAG_STAMPS, StoreError,
    WRITE_MEMORY, id_of,
};

pub(super) async fn acquire(link: &Link, calls: &[&Acquire]) -> Result<Eval, StoreError> {
    let namespace = &calls[0].key.namespace;
    let keep_generation = calls.iter().map(|call| call.keep_generation).max();
    let horizon = calls.iter().map(|call| call.horizon).max();
    let mut eval = Eval::without_keys(script!("calls", "writes", "acquire"))
        .bytes(namespace.channel())
        .bytes(namespace.announcements())
        .text(new_record_id())
        .bytes(Generation::first().0)
        .time(keep_generation.unwrap_or_default())
        .time(horizon.unwrap_or_default())
        .time(WRITE_MEMORY)
        .text(MAX_TAG_STAMPS);
    for call in calls {
        let key = &call.key;
        let mode = match call.mode {
            AcquireMode::Check => "check",
            AcquireMode::Take => "take",
            AcquireMode::Force => "force",
        };
        eval = eval
            .keys([key.epoch(), key.entry(), key.lease(), key.outcome()])
            .text(call.token)
            .bytes(mode)
            .bytes(call.seen_entry.clone())
            .bytes(call.seen_outcome.clone())
            .time(call.lease)
            .bytes(Invalidation::Resource(key.resource).message())
            .bytes(call.generation.0.clone())
            .text(u8::from(call.is_generation_confirmed));
    }
    if link.is_one_server().await? {
        eval = eval.keys([
            namespace.generation(),
            namespace.counter(),
            namespace.tags(),
            namespace.writes(),
        ]);
    }
    Ok(eval)
}

pub(super) struct Fill<'a> {
    pub call: &'a Finish,
    /// Whether the value is in the upload key already.
    pub is_uploaded: bool,
}

impl<'a> Fill<'a> {
    /// Sends a large value ahead of its fill.
    pub(super) async fn prepare(link: &Link, call: &'a Finish) -> Result<Self, StoreError> {
        let is_uploaded = match call.writes.first() {
            Some(value) if value.encoded.len() > PIECE => {
                transfer::upload(link, &call.key.upload(call.token), &value.encoded).await?
            }
            _ => false,
        };
        Ok(Self { call, is_uploaded })
    }

    pub(super) fn lane(&self) -> Lane {
        match self.call.writes.first() {
            Some(value) if value.encoded.len() > SMALL && !self.is_uploaded => Lane::Bulk,
            Some(_) => Lane::Values,
            None => Lane::Control,
        }
    }

    fn add_to(&self, eval: Eval) -> Eval {
        let call = self.call;
        let key = &call.key;
        let (outcome, outcome_keep) = call.outcome.clone().unwrap_or_default();
        let generation = call.generation.as_ref().map(|check| check.expected.0.clone());
        let mut eval = eval
            .keys([key.epoch(), key.entry(), key.lease(), key.outcome()])
            .keys([key.variants(), key.upload(call.token)])
            .text(call.token)
            .bytes(call.epoch.clone())
            .bytes(generation.unwrap_or_default())
            .text(u8::from(call.remove_entry))
            .bytes(outcome)
            .time(outcome_keep)
            .text(call.max_variants)
            .bytes(key.variant.0.to_vec())
            .time(call.epoch_margin)
            .text(call.writes.len());
        for (index, write) in call.writes.iter().enumerate() {
            let bytes: Bytes = if index == 0 && self.is_uploaded {
                [id_of(&write.encoded), write.encoded.len().to_string().into()].concat().into()
            } else {
                write.encoded.clone()
            };
            eval = eval.keys([key.sibling(write.variant).entry()]).bytes(bytes).time(write.keep);
            // The family's own entry does not count as a variant.
            eval =
                if write.variant == key.family { eval.text("") } else { eval.text(write.variant) };
        }
        eval
    }
}

pub(super) fn finish(link: &Link, fills: &[Fill<'_>]) -> Eval {
    let namespace = &fills[0].call.key.namespace;
    let checks = fills.iter().filter_map(|fill| fill.call.generation.as_ref());
    let keep_generation = checks.map(|check| check.keep).max();
    let mut eval = Eval::without_keys(script!("calls", "finish"))
        .bytes(namespace.releases())
        .text(u8::from(link.is_known_one_server()))
        .time(keep_generation.unwrap_or_default());
    for fill in fills {
        eval = fill.add_to(eval);
    }
    if keep_generation.is_some() {
        eval = eval.keys([namespace.generation()]);
    }
    eval
}
