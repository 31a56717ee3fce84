//! A lock for critical sections.

mod acquire;
mod guard;
mod lease;

pub use self::acquire::Lock;
pub use self::guard::LockGuard;
pub(crate) use self::lease::LeaseExpiry;
