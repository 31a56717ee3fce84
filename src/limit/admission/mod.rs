//! Which of one process's requests may run now. It does no I/O and reads no clock.

mod exchanges;
mod running;
mod spare;
mod state;

pub(super) use self::exchanges::Sent;
pub(super) use self::spare::Spare;
pub(crate) use self::state::OriginOutcome;
#[cfg(test)]
pub(super) use self::state::Pool;
pub(super) use self::state::{Admission, Bounds};
