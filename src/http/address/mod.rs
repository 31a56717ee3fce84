//! Keeps a response that shows its caller's address from being shared.
//!
//! A client can claim any address, such as one that the page shows to everyone. So one sighting proves
//! little: that response is not shared, and the next waiter takes its turn. The page depends on the
//! address only if the next response shows its own caller's, and no longer the first.

mod caller;
mod scan;

pub(super) use self::caller::{rules_out_sharing, watch};
pub(super) use self::scan::Watch;
