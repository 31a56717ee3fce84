//! The keys and arguments of `acquire.lua`, `finish.lua` and `release.lua`.

use bytes::Bytes;
use redis::Value;

use super::script::{Eval, new_record_id, script};
use super::transfer::{self, PIECE, SMALL};
use crate::redis::{Link, StoreError, Traffic};
use crate::store::backend::{MAX_TAG_STAMPS, WRITE_MEMORY};
use crate::store::call::{Acquire, AcquireMode, Finish};
use crate::store::entry::id_of;
use crate::store::generation::Generation;
use crate::store::invalidation::Invalidation;
use crate::store::keys::Key;
use crate::store::token::Token;

pub(super) async fn acquire(link: &Link, call: &Acquire) -> Result<Value, StoreError> {
    let key = &call.key;
    let namespace = &key.namespace;
    let mode = match call.mode {
        AcquireMode::Check => "check",
        AcquireMode::Take => "take",
        AcquireMode::Force => "force",
    };
    let mut eval = Eval::new(script!("writes", "acquire"), key.epoch())
        .keys([key.entry(), key.lease(), key.outcome()])
        .text(call.token)
        .bytes(mode)
        .bytes(call.seen_entry.clone())
        .bytes(call.seen_outcome.clone())
        .time(call.lease)
        .time(call.horizon)
        .bytes(call.generation.0.clone())
        .text(u8::from(call.is_generation_confirmed))
        .bytes(Generation::first().0)
        .time(call.keep_generation)
        .text(new_record_id());
    if call.mode == AcquireMode::Force {
        eval = eval
            .bytes(Invalidation::Resource(key.resource).message())
            .bytes(namespace.channel())
            .bytes(namespace.announcements())
            .time(WRITE_MEMORY)
            .text(MAX_TAG_STAMPS);
    }
    if link.is_one_server().await? {
        eval = eval.keys([
            namespace.generation(),
            namespace.counter(),
            namespace.tags(),
            namespace.writes(),
        ]);
    }
    Ok(eval.run(link, Traffic::Control).await?.value)
}

pub(super) async fn finish(link: &Link, call: &Finish) -> Result<Value, StoreError> {
    let key = &call.key;
    let upload = key.upload(call.token);
    let value = call.value.as_ref();
    // A large value is sent ahead of its fill.
    let is_uploaded = match value {
        Some(value) if value.encoded.len() > PIECE => {
            transfer::upload(link, &upload, &value.encoded).await?
        }
        _ => false,
    };
    let traffic = match value {
        Some(value) if value.encoded.len() > SMALL && !is_uploaded => Traffic::Bulk,
        Some(_) => Traffic::Values,
        None => Traffic::Control,
    };

    let (outcome, outcome_keep) = call.outcome.clone().unwrap_or_default();
    let check = call.generation.as_ref();
    let mut eval = Eval::new(script!("releases", "finish"), key.epoch())
        .keys([key.entry(), key.lease(), key.outcome(), key.variants(), upload])
        .text(call.token)
        .bytes(call.epoch.clone())
        .bytes(check.map(|check| check.expected.0.clone()).unwrap_or_default())
        .time(check.map(|check| check.keep).unwrap_or_default())
        .text(u8::from(call.remove_entry))
        .bytes(outcome)
        .time(outcome_keep)
        .text(call.max_variants)
        .time(call.epoch_margin)
        .bytes(key.namespace.releases())
        .bytes(key.variant.0.to_vec())
        .text(u8::from(link.is_known_one_server()));
    for (index, write) in call.writes().enumerate() {
        let bytes: Bytes = if index == 0 && is_uploaded {
            [id_of(&write.encoded), write.encoded.len().to_string().into()].concat().into()
        } else {
            write.encoded.clone()
        };
        eval = eval.keys([key.sibling(write.variant).entry()]).bytes(bytes).time(write.keep);
        // The family's own entry does not count as a variant.
        eval = if write.variant == key.family { eval.text("") } else { eval.text(write.variant) };
    }
    if check.is_some() {
        eval = eval.keys([key.namespace.generation()]);
    }
    Ok(eval.run(link, traffic).await?.value)
}

pub(super) fn release(link: &Link, key: &Key, token: Token) -> Eval {
    Eval::new(script!("releases", "release"), key.lease())
        .keys([key.upload(token)])
        .text(token)
        .bytes(key.namespace.releases())
        .bytes(key.variant.0.to_vec())
        .text(u8::from(link.is_known_one_server()))
}
