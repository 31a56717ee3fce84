//! What an HTTP status means for those who wait.

use std::time::SystemTime;

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, StatusCode};

use super::fields::{date, members, number};
use crate::store::{Failure, OutcomeRecord};

pub(crate) fn is_failure(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500..)
}

pub(super) fn outcome_of_status(status: StatusCode, headers: &HeaderMap) -> OutcomeRecord {
    if is_failure(status) {
        let retry_after = retry_after(headers).unwrap_or(0).try_into().unwrap_or(u32::MAX);
        OutcomeRecord::Failed(Failure { retry_after, ..Failure::of_status(status.as_u16()) })
    } else if status.is_client_error() {
        OutcomeRecord::Declined { gone: matches!(status.as_u16(), 401 | 403 | 404 | 410) }
    } else {
        OutcomeRecord::Unshareable
    }
}

/// In seconds. A date counts from the origin's own `Date`, since its clock may differ from ours.
fn retry_after(headers: &HeaderMap) -> Option<u64> {
    let Some(at) = date(headers, RETRY_AFTER) else {
        return number(members(headers, RETRY_AFTER).next()?);
    };
    let left = at.duration_since(date(headers, DATE).unwrap_or_else(SystemTime::now)).ok()?;
    Some(left.as_secs() + u64::from(left.subsec_nanos() > 0))
}
