//! Turns the back end's calls into Redis commands, and their replies back.

use std::time::Duration;

use redis::Value::{self, Array, BulkString as Text, Int};

use super::client::{Lane, Link};
use super::downloads::Downloads;
use super::script::{Eval, Script, script};
use super::transfer::{self, PIECE, SMALL};
use super::{dependencies, handover, inspect, invalidations, slots};
use crate::store::{
    Acquire, AcquireMode, AcquireReply, Call, Finish, Generation, Invalidation, Key, Reply,
    StoreError, StoreErrorKind, TagPosition, Token, Validity, id_of, lock_channel,
};

pub(super) async fn run(
    link: &Link,
    downloads: &Downloads,
    call: &Call,
) -> Result<Reply, StoreError> {
    match call {
        Call::Read { key, id_only } => {
            transfer::read(link, downloads, key, *id_only).await.map(Reply::Found)
        }
        // Boxed, so that the future of a read stays small.
        _ => Box::pin(run_other(link, call)).await,
    }
}

async fn run_other(link: &Link, call: &Call) -> Result<Reply, StoreError> {
    let mut lane = Lane::Control;
    let eval = match call {
        Call::Read { .. } => return Err(StoreError::odd_reply()),
        Call::Probe => return link.probe().await.map(|()| Reply::Flag(true)),
        Call::ClearOutcome(key) => {
            link.send(&key.outcome(), lane, redis::pipe().cmd("DEL").arg(key.outcome())).await?;
            return Ok(Reply::Flag(true));
        }
        Call::Generation { namespace, keep } if keep.is_zero() => {
            return transfer::get(link, &namespace.generation()).await.map(Reply::Epoch);
        }
        Call::Generation { namespace, keep } => {
            Eval::new(script!("generation"), namespace.generation())
                .bytes(Generation::first().0)
                .time(*keep)
        }
        Call::Epochs { namespace, resources, keep } => {
            return dependencies::epochs(link, namespace, resources, *keep)
                .await
                .map(Reply::Epochs);
        }
        Call::Touch(all) => return dependencies::touch(link, all).await.map(Reply::Flag),
        Call::Variants(key) => return inspect::variants(link, key).await.map(Reply::Variants),
        Call::Holder(key) => return inspect::holder(link, key).await.map(Reply::Holder),
        Call::Diagnose(namespace) => {
            return inspect::diagnose(link, namespace).await.map(Reply::Diagnosis);
        }
        Call::Epoch { key, keep, generation } => Eval::new(script!("epoch"), key.epoch())
            .text(Token::new())
            .time(*keep)
            .bytes(generation.clone()),
        Call::Acquire(call) if link.is_one_server().await? => {
            let namespace = &call.key.namespace;
            acquire(call).keys([namespace.generation(), namespace.counter(), namespace.tags()])
        }
        Call::Acquire(call) => acquire(call),
        Call::Finish(call) => {
            let is_uploaded = upload_if_large(link, call).await?;
            lane = finish_lane(call, is_uploaded);
            finish(call, is_uploaded)
        }
        Call::KeepVoided { key, token, write } => {
            handover::keep_voided(link, key, *token, write).await?;
            return Ok(Reply::Flag(true));
        }
        Call::SetOutcome { key, record, keep } => handover::set_outcome(key, record.clone(), *keep),
        Call::Renew { key, owner, length } => {
            Eval::new(script!("renew"), key.clone()).bytes(owner.clone()).time(*length)
        }
        Call::Invalidate(namespace, all) => {
            return invalidations::invalidate(link, namespace, all).await.map(Reply::Count);
        }
        Call::Heartbeat(call) => {
            return invalidations::heartbeat(link, call).await.map(Reply::Counts);
        }
        Call::NoteWrites { namespace, written, keep } => {
            Eval::new(script!("note_writes"), namespace.writes()).time(*keep).texts(written)
        }
        Call::LastWrite { namespace, among } => {
            Eval::new(script!("last_write"), namespace.writes()).texts(among)
        }
        Call::TagPosition { namespace, keep } => {
            Eval::new(script!("tag_position"), namespace.tags()).text(new_record_id()).time(*keep)
        }
        Call::CheckTags { namespace, position, tags, keep } => {
            Eval::new(script!("check_tags"), namespace.tags())
                .text(position.record)
                .text(position.sequence)
                .time(*keep)
                .texts(tags)
        }
        Call::TakeSlots(call) => slots::take(call),
        Call::FreeSlot(call) => slots::free(call),
        Call::Limit(namespace) => {
            return transfer::get(link, &namespace.limit()).await.map(Reply::Epoch);
        }
        Call::Lock { key, token, length } => {
            Eval::new(script!("lock"), key.clone()).text(token).time(*length)
        }
        Call::Unlock { key, token } => {
            Eval::new(script!("unlock"), key.clone()).text(token).bytes(lock_channel(key))
        }
    };
    let returned = eval.run(link, lane).await?;
    let reply = reply(call, returned.value).ok_or_else(StoreError::odd_reply)?;
    if let Call::Acquire(Acquire { key, mode: AcquireMode::Force, .. }) = call
        && link.is_cluster()
    {
        let what = Invalidation::Resource(key.resource);
        // The lease is held by now, so a failure must make the caller release it.
        let in_doubt = |error| StoreError { kind: StoreErrorKind::Unanswered, ..error };
        invalidations::count_on_cluster(link, &key.namespace, vec![what])
            .await
            .map_err(in_doubt)?;
    }
    let is_failed_unlock = matches!(call, Call::Unlock { .. }) && reply == Reply::Flag(false);
    if is_failed_unlock && returned.was_resent {
        return Ok(Reply::Unsure);
    }
    Ok(reply)
}

/// Sends a large value ahead of its fill. Returns whether the value is now in the upload key.
async fn upload_if_large(link: &Link, call: &Finish) -> Result<bool, StoreError> {
    match call.writes.first() {
        Some(value) if value.encoded.len() > PIECE => {
            transfer::upload(link, &call.key.upload(call.token), &value.encoded).await
        }
        _ => Ok(false),
    }
}

fn finish_lane(call: &Finish, is_uploaded: bool) -> Lane {
    match call.writes.first() {
        Some(value) if value.encoded.len() > SMALL && !is_uploaded => Lane::Bulk,
        Some(_) => Lane::Values,
        None => Lane::Control,
    }
}

/// Lua's numbers are exact up to 53 bits.
fn new_record_id() -> u64 {
    (uuid::Uuid::new_v4().as_u64_pair().1 & ((1 << 52) - 1)) + 1
}

fn on_records(script: &'static Script, key: &Key) -> Eval {
    Eval::new(script, key.epoch()).keys([key.entry(), key.lease(), key.outcome()])
}

fn acquire(call: &Acquire) -> Eval {
    let mode = match call.mode {
        AcquireMode::Check => "check",
        AcquireMode::Take => "take",
        AcquireMode::Force => "force",
    };
    on_records(script!("acquire"), &call.key)
        .text(call.token)
        .bytes(mode)
        .bytes(call.seen_entry.clone())
        .bytes(call.seen_outcome.clone())
        .time(call.lease)
        .time(call.horizon)
        .bytes(call.key.namespace.channel())
        .bytes(Invalidation::Resource(call.key.resource).message())
        .bytes(call.generation.0.clone())
        .text(new_record_id())
        .bytes(call.key.namespace.announcements())
        .text(u8::from(call.is_generation_confirmed))
        .bytes(Generation::first().0)
        .time(call.keep_generation)
}

fn finish(call: &Finish, is_uploaded: bool) -> Eval {
    let key = &call.key;
    let (outcome, outcome_keep) = call.outcome.clone().unwrap_or_default();
    // The family's own entry does not count as a variant.
    let counted_variant = match call.writes.first() {
        Some(value) if value.variant != key.family => value.variant.to_string(),
        _ => String::new(),
    };
    let mut eval = on_records(script!("finish"), key)
        .keys([key.variants(), key.upload(call.token)])
        .text(call.token)
        .bytes(call.epoch.clone())
        .text(u8::from(call.remove_entry))
        .bytes(outcome)
        .time(outcome_keep)
        .bytes(counted_variant)
        .text(call.max_variants)
        .bytes(key.namespace.releases())
        .bytes(key.variant.0.to_vec())
        .time(call.epoch_margin);
    for (index, write) in call.writes.iter().enumerate() {
        let bytes = if index == 0 && is_uploaded {
            [id_of(&write.encoded), write.encoded.len().to_string().into()].concat().into()
        } else {
            write.encoded.clone()
        };
        eval = eval.keys([key.sibling(write.variant).entry()]).bytes(bytes).time(write.keep);
    }
    eval
}

/// Returns `None` for a reply of a form that the call never has.
fn reply(call: &Call, value: Value) -> Option<Reply> {
    match (call, value) {
        (Call::Finish(_) | Call::CheckTags { .. }, Int(code)) => {
            validity(code).map(Reply::Validity)
        }
        (_, Int(flag)) => Some(Reply::Flag(flag == 1)),
        (_, Text(epoch)) => Some(Reply::Epoch(epoch.into())),
        (_, Array(values)) => array_reply(call, &values),
        _ => None,
    }
}

fn array_reply(call: &Call, values: &[Value]) -> Option<Reply> {
    match (call, values) {
        (Call::TagPosition { .. }, position) => tag_position(position).map(Reply::TagPosition),
        (Call::LastWrite { .. }, []) => Some(Reply::Age(None)),
        (Call::LastWrite { .. }, [Int(micros)]) => {
            Some(Reply::Age(Some(Duration::from_micros(micros.unsigned_abs()))))
        }
        (Call::TakeSlots(_) | Call::FreeSlot(_), values) => slots::reply(values).map(Reply::Slots),
        (Call::Lock { .. }, [Text(word), Int(number)]) => Some(lock_reply(word, *number)),
        (Call::Acquire(_), [Text(word), rest @ ..]) => {
            acquire_reply(word, rest).map(Reply::Acquire)
        }
        _ => None,
    }
}

fn validity(code: i64) -> Option<Validity> {
    match code {
        0 => Some(Validity::Invalidated),
        1 => Some(Validity::Current),
        2 => Some(Validity::MarkedStale),
        _ => None,
    }
}

fn lock_reply(word: &[u8], number: i64) -> Reply {
    Reply::Locked(match word {
        b"won" => Ok(number.unsigned_abs()),
        _ if number < 0 => Err(Duration::MAX),
        _ => Err(time_left(number)),
    })
}

fn acquire_reply(word: &[u8], rest: &[Value]) -> Option<AcquireReply> {
    Some(match (word, rest) {
        (b"won", [Text(epoch)]) => {
            AcquireReply::Won { epoch: epoch.clone().into(), tags: None, generation: None }
        }
        (b"won", [Text(epoch), Text(generation), Array(position)]) => AcquireReply::Won {
            epoch: epoch.clone().into(),
            tags: tag_position(position),
            generation: Some(Generation(generation.clone().into())),
        },
        (b"generation", []) => AcquireReply::OtherGeneration,
        (b"changed", []) => AcquireReply::Changed,
        (b"ended", [Text(record), Int(left)]) => {
            AcquireReply::Ended { record: record.clone().into(), left: time_left(*left) }
        }
        (b"busy", [Text(epoch), Int(left)]) => {
            AcquireReply::Busy { epoch: epoch.clone().into(), left: time_left(*left) }
        }
        (b"free", []) => AcquireReply::Free,
        _ => return None,
    })
}

/// Converts a PTTL. A record without an expiry is not ours, and counts as run out.
fn time_left(millis: i64) -> Duration {
    Duration::from_millis(millis.try_into().unwrap_or(0))
}

fn tag_position(reply: &[Value]) -> Option<TagPosition> {
    let [Int(record), Int(sequence)] = reply else { return None };
    Some(TagPosition {
        record: record.unsigned_abs(),
        sequence: u64::try_from(*sequence).unwrap_or(0),
    })
}
