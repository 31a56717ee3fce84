//! Reads and writes entries. A large one is a single Redis string like any other, but moves in
//! pieces on a connection of its own.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use redis::Value;
use tokio::runtime::{self, Handle};
use tokio::sync::OnceCell;

use super::client::{Lane, Link};
use super::script::{Eval, script};
use crate::store::{Entry, Found, ID_LEN, Key, StoreError, id_of};

/// An entry up to this size is read with one command.
pub(super) const SMALL: usize = 64 << 10;

pub(super) const PIECE: usize = 256 << 10;

/// How many pieces of one entry are asked for at once.
const PIPELINED: usize = 4;

/// Redis takes no longer string, so an entry that claims more is junk.
const LARGEST: usize = 512 << 20;

/// An upload that is not finished is deleted this long after its last piece.
const UPLOAD_TTL: Duration = Duration::from_secs(30);

/// The downloads under way, by their runtime and the id of their entry. An idle runtime's
/// download makes no progress, so another runtime must not wait for it.
#[derive(Default)]
pub(super) struct Downloads(Mutex<HashMap<(runtime::Id, Bytes), Weak<OnceCell<Bytes>>>>);

impl Downloads {
    fn join(&self, id: Bytes) -> Arc<OnceCell<Bytes>> {
        let id = (Handle::current().id(), id);
        let mut all = self.0.lock();
        all.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let download = Arc::default();
            all.retain(|_, other| other.strong_count() > 0);
            all.insert(id, Arc::downgrade(&download));
            download
        })
    }
}

pub(super) async fn read(
    link: &Link,
    downloads: &Downloads,
    key: &Key,
    id_only: bool,
) -> Result<Found, StoreError> {
    let (entry, mut commands) = (key.entry(), redis::Pipeline::with_capacity(3));
    // The expiry is asked first, so a fill in between can misdate only an entry that is brand new.
    commands.cmd("PTTL").arg(&entry);
    commands.cmd("GETRANGE").arg(&entry).arg(0).arg(if id_only { ID_LEN } else { SMALL } - 1);
    commands.cmd("MGET").arg(key.epoch());
    if link.is_known_one_server() {
        commands.arg(key.namespace.generation());
    }
    let mut values = link.send(&entry, Lane::Values, &commands).await?.values.into_iter();
    let Value::Int(left) = link.value(values.next())? else { return Err(StoreError::odd_reply()) };
    let mut stored = bytes(link, values.next())?;
    let Value::Array(records) = link.value(values.next())? else {
        return Err(StoreError::odd_reply());
    };
    let mut records =
        records.into_iter().map(|record| bytes(link, Some(record)).unwrap_or_default());
    let (epoch, generation) = (records.next().unwrap_or_default(), records.next());
    if stored.len() == SMALL && Entry::may_be_longer(&stored) {
        let download = downloads.join(id_of(&stored));
        stored =
            download.get_or_try_init(|| Box::pin(read_rest(link, &entry, stored))).await?.clone();
    }
    // A record without an expiry is not ours, and counts as run out.
    let left = (left != -2).then(|| Duration::from_millis(left.try_into().unwrap_or(0)));
    Ok(Found { epoch, stored, generation, left })
}

pub(super) async fn get(link: &Link, key: &str) -> Result<Bytes, StoreError> {
    bytes(link, link.send(key, Lane::Values, redis::pipe().cmd("GET").arg(key)).await?.values.pop())
}

/// If the entry is replaced meanwhile, returns only its start, which is then a miss.
async fn read_rest(link: &Link, entry: &str, start: Bytes) -> Result<Bytes, StoreError> {
    // The head of an entry with thousands of tags goes on beyond the start, and its length with it.
    let len = Entry::encoded_len(&start).filter(|len| *len <= LARGEST);
    let piece = async |offset: usize| {
        let mut commands = redis::pipe();
        commands.cmd("GETRANGE").arg(entry).arg(offset).arg(offset + PIECE - 1);
        commands.cmd("GETRANGE").arg(entry).arg(0).arg(ID_LEN - 1);
        let mut values = link.send(entry, Lane::Bulk, &commands).await?.values.into_iter();
        Ok::<_, StoreError>((bytes(link, values.next())?, bytes(link, values.next())?))
    };
    let mut pieces =
        stream::iter((SMALL..len.unwrap_or(LARGEST)).step_by(PIECE)).map(piece).buffered(PIPELINED);
    let mut whole = Vec::with_capacity(len.unwrap_or(SMALL));
    whole.extend_from_slice(&start);
    while let Some((piece, id)) = pieces.try_next().await? {
        if id != start[..ID_LEN] {
            return Ok(start);
        }
        whole.extend_from_slice(&piece);
        if piece.len() < PIECE {
            break;
        }
    }
    Ok(whole.into())
}

/// Writes an entry to the key `upload`. Returns `false` if the Redis user lacks the rights for that.
pub(super) async fn upload(link: &Link, upload: &str, encoded: &Bytes) -> Result<bool, StoreError> {
    let piece = async |offset: usize| {
        let data = encoded.slice(offset..encoded.len().min(offset + PIECE));
        let eval = Eval::new(script!("upload"), upload.to_owned()).text(offset).bytes(data);
        Ok::<_, StoreError>(
            eval.time(UPLOAD_TTL).run(link, Lane::Bulk).await?.value == Value::Int(1),
        )
    };
    if !piece(0).await? {
        return Ok(false);
    }
    let mut pieces =
        stream::iter((PIECE..encoded.len()).step_by(PIECE)).map(piece).buffered(PIPELINED);
    while pieces.try_next().await?.is_some() {}
    Ok(true)
}

/// A key of the wrong type is junk, and counts as absent.
fn bytes(link: &Link, value: Option<Value>) -> Result<Bytes, StoreError> {
    match value {
        Some(Value::BulkString(bytes)) => Ok(bytes.into()),
        Some(Value::ServerError(error)) if error.code() == "WRONGTYPE" => Ok(Bytes::new()),
        other => link.value(other).map(|_| Bytes::new()),
    }
}
