//! Turns the back end's calls into Redis commands, and their replies back.

use std::time::Duration;

use redis::Value::{self, Array, BulkString as Text, Int};

use super::downloads::Downloads;
use super::script::{Eval, new_record_id, script};
use super::{dependencies, handover, inspect, invalidations, leases, runs, shares, transfer};
use crate::redis::{Link, StoreError, StoreErrorKind, Traffic};
use crate::store::backend::{MAX_TAG_STAMPS, WRITE_MEMORY};
use crate::store::call::{Acquire, AcquireMode, Call};
use crate::store::entry::{TagPosition, Validity};
use crate::store::generation::Generation;
use crate::store::invalidation::Invalidation;
use crate::store::keys::lock_channel;
use crate::store::reply::{AcquireReply, Epoch, Reply};
use crate::store::token::Token;

pub(super) async fn run(
    link: &Link,
    downloads: &Downloads,
    call: &Call,
) -> Result<Reply, StoreError> {
    match call {
        Call::Read { key, extent } => {
            transfer::read(link, downloads, key, *extent).await.map(Reply::Found)
        }
        // Boxed, so that the future of a read stays small.
        _ => Box::pin(run_other(link, call)).await,
    }
}

async fn run_other(link: &Link, call: &Call) -> Result<Reply, StoreError> {
    let eval = match call {
        Call::Read { .. } => return Err(StoreError::odd_reply()),
        Call::Probe => return link.probe().await.map(|()| Reply::Flag(true)),
        Call::ClearOutcome(key) => {
            link.send(
                &key.outcome(),
                Traffic::Control,
                redis::pipe().cmd("DEL").arg(key.outcome()),
            )
            .await?;
            return Ok(Reply::Flag(true));
        }
        Call::ReadGeneration(namespace) => {
            let value = transfer::get(link, &namespace.generation()).await?;
            return Ok(Reply::Generation(Generation(value)));
        }
        Call::KeepGeneration { namespace, keep } => {
            Eval::new(script!("keep_generation"), namespace.generation())
                .bytes(Generation::first().0)
                .time(*keep)
        }
        Call::Epochs { namespace, resources, keep } => {
            return dependencies::epochs(link, namespace, resources, *keep)
                .await
                .map(Reply::Epochs);
        }
        Call::Touch(all) => return dependencies::touch(link, all).await.map(Reply::Flag),
        Call::ScanVariants(key) => return inspect::variants(link, key).await.map(Reply::Variants),
        Call::Holder(key) => return inspect::holder(link, key).await.map(Reply::Holder),
        Call::Diagnose(namespace) => {
            return inspect::diagnose(link, namespace).await.map(Reply::Diagnosis);
        }
        Call::ReadEpoch(key) => {
            let value = transfer::get(link, &key.epoch()).await?;
            return Ok(Reply::Epoch(Epoch(value)));
        }
        Call::KeepEpoch { key, keep, generation } => Eval::new(script!("keep_epoch"), key.epoch())
            .text(Token::new())
            .time(*keep)
            .bytes(generation.clone()),
        Call::Acquire(acquire) => {
            let returned = leases::acquire(link, acquire).await?;
            let reply = reply(call, returned).ok_or_else(StoreError::odd_reply)?;
            count_if_forced(link, acquire).await?;
            return Ok(reply);
        }
        Call::Finish(finish) => {
            let returned = leases::finish(link, finish).await?;
            return reply(call, returned).ok_or_else(StoreError::odd_reply);
        }
        Call::Release { key, token } => leases::release(link, key, *token),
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
        Call::NoteWrites { namespace, written } => {
            Eval::new(script!("writes", "note_writes"), namespace.writes())
                .time(WRITE_MEMORY)
                .text(MAX_TAG_STAMPS)
                .texts(written)
        }
        Call::Runs { namespace, known, keep } => {
            return runs::runs(link, namespace, known, *keep).await.map(Reply::Runs);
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
        Call::Exchange(call) => shares::exchange(call),
        Call::Rule(namespace) => {
            return transfer::get(link, &namespace.rule()).await.map(Reply::Rule);
        }
        Call::Lock { key, token, length } => {
            Eval::new(script!("lock"), key.clone()).text(token).time(*length)
        }
        Call::Unlock { key, token } => {
            Eval::new(script!("unlock"), key.clone()).text(token).bytes(lock_channel(key))
        }
    };
    let returned = eval.run(link, Traffic::Control).await?;
    let reply = reply(call, returned.value).ok_or_else(StoreError::odd_reply)?;
    let is_failed_unlock = matches!(call, Call::Unlock { .. }) && reply == Reply::Flag(false);
    if is_failed_unlock && returned.was_resent {
        return Ok(Reply::Unsure);
    }
    Ok(reply)
}

/// On a cluster, the script that forces a lease cannot count its invalidation.
async fn count_if_forced(link: &Link, call: &Acquire) -> Result<(), StoreError> {
    if call.mode == AcquireMode::Force && link.is_cluster() {
        let what = Invalidation::Resource(call.key.resource);
        // The lease is held by now, so a failure must make the caller release it.
        let in_doubt = |error| StoreError { kind: StoreErrorKind::Unanswered, ..error };
        invalidations::count_on_cluster(link, &call.key.namespace, vec![what])
            .await
            .map_err(in_doubt)?;
    }
    Ok(())
}

/// Returns `None` for a reply of a form that the call never has.
fn reply(call: &Call, value: Value) -> Option<Reply> {
    match (call, value) {
        (Call::Finish(_) | Call::CheckTags { .. }, Int(code)) => {
            validity(code).map(Reply::Validity)
        }
        (_, Int(flag)) => Some(Reply::Flag(flag == 1)),
        (Call::KeepEpoch { .. }, Text(epoch)) => Some(Reply::Epoch(Epoch(epoch.into()))),
        (Call::KeepGeneration { .. }, Text(value)) => {
            Some(Reply::Generation(Generation(value.into())))
        }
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
        (Call::Exchange(_), values) => shares::reply(values).map(Reply::Share),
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
