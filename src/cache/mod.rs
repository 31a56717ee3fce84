//! The public handle of the engine: its builder, its reports and its invalidation calls.

mod builder;
mod explain;
mod handle;
mod inspect;
mod invalidate;

pub use self::builder::CacheBuilder;
pub use self::handle::Cache;
pub use self::inspect::{EntryState, Inspection};
