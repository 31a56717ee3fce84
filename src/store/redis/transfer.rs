//! Reads and writes entries. A large one is a single Redis string like any other, but moves in
//! pieces on a connection of its own.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use redis::Value;

use super::downloads::{Download, Downloads};
use super::script::{Eval, script};
use crate::redis::{Link, StoreError, StoreErrorKind, Traffic};
use crate::store::call::Extent;
use crate::store::entry::{Entry, ID_LEN, id_of};
use crate::store::keys::Key;
use crate::store::reply::Found;

/// An entry up to this size is read with one command.
pub(super) const SMALL: usize = 64 << 10;

pub(super) const PIECE: usize = 256 << 10;

/// How many pieces of one entry are on their way at once.
const PIPELINED: usize = 4;

/// Redis takes no longer string, so an entry that claims more is junk.
const LARGEST: usize = 512 << 20;

/// An upload that is not finished is deleted this long after its last piece.
const UPLOAD_TTL: Duration = Duration::from_secs(30);

pub(super) async fn read(
    link: &Link,
    downloads: &Downloads,
    key: &Key,
    extent: Extent,
) -> Result<Found, StoreError> {
    let entry = key.entry();
    let last = match extent {
        Extent::Id => ID_LEN - 1,
        Extent::Whole => SMALL - 1,
    };
    let mut commands = redis::Pipeline::with_capacity(3);
    // The expiry is asked first, so a fill in between can misdate only an entry that is brand new.
    commands.cmd("PTTL").arg(&entry);
    commands.cmd("GETRANGE").arg(&entry).arg(0).arg(last);
    commands.cmd("MGET").arg(key.epoch());
    if link.is_known_one_server() {
        commands.arg(key.namespace.generation());
    }
    let mut values = link.send(&entry, Traffic::Values, &commands).await?.values.into_iter();
    let Value::Int(left) = link.value(values.next())? else { return Err(StoreError::odd_reply()) };
    let mut stored = bytes(link, values.next())?;
    let Value::Array(records) = link.value(values.next())? else {
        return Err(StoreError::odd_reply());
    };
    let mut records =
        records.into_iter().map(|record| bytes(link, Some(record)).unwrap_or_default());
    let epoch = records.next().unwrap_or_default();
    let generation = records.next();
    if stored.len() == SMALL && Entry::may_be_longer(&stored) {
        stored = Box::pin(read_large(link, downloads, &entry, stored)).await?;
    }
    Ok(Found { epoch, stored, generation, left: time_left(left) })
}

/// Converts a PTTL. A record without an expiry is not ours, and counts as run out.
fn time_left(millis: i64) -> Option<Duration> {
    match millis {
        -2 => None,
        millis => Some(Duration::from_millis(millis.try_into().unwrap_or(0))),
    }
}

pub(super) async fn get(link: &Link, key: &str) -> Result<Bytes, StoreError> {
    let mut replies = link.send(key, Traffic::Values, redis::pipe().cmd("GET").arg(key)).await?;
    bytes(link, replies.values.pop())
}

/// Returns the entry that begins with `start`. If the entry is replaced meanwhile, returns only its
/// id, which is then a miss.
async fn read_large(
    link: &Link,
    downloads: &Downloads,
    entry: &str,
    start: Bytes,
) -> Result<Bytes, StoreError> {
    let download = downloads.join(id_of(&start));
    let whole = download.entry.get_or_try_init(|| read_in_turn(link, &download, entry, start));
    whole.await.cloned()
}

async fn read_in_turn(
    link: &Link,
    download: &Download,
    entry: &str,
    mut start: Bytes,
) -> Result<Bytes, StoreError> {
    // The head of an entry with thousands of tags goes on beyond the start, and its length with it.
    let len = Entry::encoded_len(&start).filter(|len| *len <= LARGEST);
    let most = len.unwrap_or(LARGEST);
    let mut reserved = download.try_reserve(most);
    if reserved.is_none() {
        // Thousands of downloads may be waiting, so none of them keeps its start.
        start = id_of(&start);
        reserved = download.reserve(most).await;
    }
    let whole = read_rest(link, entry, start, len).await;
    drop(reserved);
    whole
}

async fn read_rest(
    link: &Link,
    entry: &str,
    start: Bytes,
    len: Option<usize>,
) -> Result<Bytes, StoreError> {
    let offsets = (start.len()..len.unwrap_or(LARGEST)).step_by(PIECE);
    // The pieces may be asked for in any order. `buffered` only hands them over in theirs.
    let mut pieces =
        stream::iter(offsets).map(|offset| read_piece(link, entry, offset)).buffered(PIPELINED);
    let mut whole = Vec::with_capacity(len.unwrap_or(SMALL));
    whole.extend_from_slice(&start);
    while let Some(piece) = pieces.try_next().await? {
        if piece.entry_id != start[..ID_LEN] {
            return Ok(id_of(&start));
        }
        whole.extend_from_slice(&piece.bytes);
        if piece.bytes.len() < PIECE {
            break;
        }
    }
    // The near cache keeps this buffer, and counts only its length.
    whole.shrink_to_fit();
    Ok(whole.into())
}

struct Piece {
    bytes: Bytes,
    /// The id of the entry that was there just after the bytes were read.
    entry_id: Bytes,
}

async fn read_piece(link: &Link, entry: &str, offset: usize) -> Result<Piece, StoreError> {
    let mut commands = redis::pipe();
    commands.cmd("GETRANGE").arg(entry).arg(offset).arg(offset + PIECE - 1);
    commands.cmd("GETRANGE").arg(entry).arg(0).arg(ID_LEN - 1);
    let mut values = link.send(entry, Traffic::Bulk, &commands).await?.values.into_iter();
    Ok(Piece { bytes: bytes(link, values.next())?, entry_id: bytes(link, values.next())? })
}

/// Writes an entry of more than one piece to the key `upload`, which exists only once the entry is
/// whole. Returns `false` if the Redis user lacks the rights for that.
pub(super) async fn upload(link: &Link, upload: &str, encoded: &Bytes) -> Result<bool, StoreError> {
    let parts = format!("{upload}:parts");
    let uploaded = upload_parts(link, &parts, upload, encoded).await;
    if uploaded.as_ref().is_err_and(|error| error.kind == StoreErrorKind::Refused) {
        // The parts would expire, but until then they might keep a full Redis from taking small values.
        let _ = link.send(&parts, Traffic::Control, redis::pipe().cmd("UNLINK").arg(&parts)).await;
    }
    uploaded
}

/// `upload.lua` explains the steps.
async fn upload_parts(
    link: &Link,
    parts: &str,
    upload: &str,
    encoded: &Bytes,
) -> Result<bool, StoreError> {
    let step = |name| Eval::new(script!("upload"), parts.to_owned()).text(name).time(UPLOAD_TTL);
    let piece =
        |number: usize| encoded.slice(number * PIECE..encoded.len().min((number + 1) * PIECE));
    let count = encoded.len().div_ceil(PIECE);

    let begun = step("begin").text(encoded.len()).run(link, Traffic::Bulk).await?;
    if begun.value != Value::Int(1) {
        return Ok(false);
    }
    let send = async |number: usize| {
        let eval = step("piece").text(number).text(number * PIECE).bytes(piece(number));
        eval.run(link, Traffic::Bulk).await
    };
    let mut sent = stream::iter(1..count).map(send).buffer_unordered(PIPELINED);
    while sent.try_next().await?.is_some() {}
    let end = step("end").keys([upload.to_owned()]).text(count).bytes(piece(0));
    end.run(link, Traffic::Bulk).await?;
    Ok(true)
}

/// A key of the wrong type is junk, and counts as absent.
pub(super) fn bytes(link: &Link, value: Option<Value>) -> Result<Bytes, StoreError> {
    match value {
        Some(Value::BulkString(bytes)) => Ok(bytes.into()),
        Some(Value::ServerError(error)) if error.code() == "WRONGTYPE" => Ok(Bytes::new()),
        other => link.value(other).map(|_| Bytes::new()),
    }
}
