//! The two calls with which a voided value reaches other processes.

use std::time::Duration;

use bytes::Bytes;

use super::script::{Eval, script};
use super::transfer::{self, PIECE, SMALL};
use crate::redis::{Link, StoreError, Traffic};
use crate::store::call::Write;
use crate::store::keys::Key;
use crate::store::token::Token;

pub(super) async fn keep_voided(
    link: &Link,
    key: &Key,
    token: Token,
    write: &Write,
) -> Result<(), StoreError> {
    let upload = key.upload(token);
    let is_uploaded =
        write.encoded.len() > PIECE && transfer::upload(link, &upload, &write.encoded).await?;
    let bytes = if is_uploaded { Bytes::new() } else { write.encoded.clone() };
    let traffic = if bytes.len() > SMALL { Traffic::Bulk } else { Traffic::Values };
    let eval = Eval::new(script!("keep_voided"), key.voided(write.variant).entry());
    eval.keys([upload]).bytes(bytes).time(write.keep).run(link, traffic).await?;
    Ok(())
}

pub(super) fn set_outcome(key: &Key, record: Bytes, keep: Duration) -> Eval {
    Eval::new(script!("set_outcome"), key.outcome())
        .bytes(record)
        .time(keep)
        .bytes(key.lease())
        .bytes(key.namespace.releases())
        .bytes(key.variant.0.to_vec())
}
