//! The record that a compute leaves when it ends without a value to share.

use std::time::Duration;

use bytes::Bytes;

use super::keys::Digest;
use super::token::Token;
use crate::policy::millis;

/// How a compute failed, as far as those who waited for it may know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Failure {
    pub status: u16,
    /// The seconds that the origin asked clients to wait, or zero.
    pub retry_after: u32,
    /// The status of a failed gRPC call. `status` is then its equivalent in HTTP.
    pub grpc_status: Option<u8>,
    /// The milliseconds that a gRPC server asked clients to wait, or -1 for not to retry.
    pub grpc_pushback: Option<i32>,
}

impl Failure {
    pub(crate) const ERROR: Self = Self::of_status(500);
    pub(crate) const TIMEOUT: Self = Self::of_status(504);

    pub(crate) const fn of_status(status: u16) -> Self {
        Self { status, retry_after: 0, grpc_status: None, grpc_pushback: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OutcomeRecord {
    Failed(Failure),
    /// Every caller has to run its own.
    Unshareable,
    /// The value may be shared, but is too large or too slow to store, or a shard that it needs is down.
    NotStorable,
    /// The value was not stored, because one of its tags was invalidated during the compute.
    Voided,
    /// The value was voided, and is kept for a moment for those who arrived before its compute.
    HandedOver(Handover),
    /// The origin turned down that one request, which says little about the next.
    /// `gone` says that the old copy must not be served any more.
    Declined {
        gone: bool,
    },
}

/// Where a voided value is, and when its compute began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handover {
    pub variant: Digest,
    /// The value was stored at most this long after its compute began.
    pub stored_after: Duration,
}

impl OutcomeRecord {
    /// The token makes each record differ from the last. For its final `linger`, a record speaks
    /// only to those who waited for that compute.
    pub(crate) fn encode(self, token: &Token, linger: Duration) -> Bytes {
        let linger = millis(linger);
        Bytes::from(match self {
            Self::Failed(Failure { status, retry_after, grpc_status, grpc_pushback }) => {
                let mut record = format!("{token} {linger} failed {status} {retry_after}");
                for number in grpc_status.map(i32::from).into_iter().chain(grpc_pushback) {
                    record += &format!(" {number}");
                }
                record
            }
            Self::Unshareable => format!("{token} {linger} unshareable"),
            Self::NotStorable => format!("{token} {linger} oversize"),
            Self::Voided => format!("{token} {linger} voided"),
            Self::HandedOver(Handover { variant, stored_after }) => {
                format!("{token} {linger} voided {variant} {}", millis(stored_after))
            }
            Self::Declined { .. } => format!("{token} {linger} declined"),
        })
    }

    /// Returns the outcome and its `linger`.
    pub(crate) fn decode(record: &[u8]) -> Option<(Self, Duration)> {
        let mut words = str::from_utf8(record).ok()?.split(' ').skip(1);
        let linger = Duration::from_millis(words.next()?.parse().ok()?);
        let outcome = match words.next()? {
            "failed" => Self::Failed(Failure {
                status: words.next()?.parse().ok().filter(|status| (400..1000).contains(status))?,
                retry_after: words.next()?.parse().ok()?,
                grpc_status: words
                    .next()
                    .and_then(|word| word.parse().ok())
                    .filter(|code| *code > 0),
                grpc_pushback: words.next().and_then(|word| word.parse().ok()),
            }),
            "unshareable" => Self::Unshareable,
            "oversize" => Self::NotStorable,
            "voided" => match words.next() {
                None => Self::Voided,
                Some(variant) => Self::HandedOver(Handover {
                    variant: Digest::from_hex(variant)?,
                    stored_after: Duration::from_millis(words.next()?.parse().ok()?),
                }),
            },
            "declined" => Self::Declined { gone: false },
            _ => return None,
        };
        Some((outcome, linger))
    }
}
