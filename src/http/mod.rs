//! The layer for HTTP.
//!
//! The [`service`] gives a request its [`key`] and answers near hits. Any other GET becomes a
//! [`job`] for the engine, which ends in an [`answer`] from a copy or in a [`compute`]. The
//! [`rules`] say what may be stored, and the [`lists`] what is known to be harmless.

mod address;
mod admit;
mod advice;
mod answer;
mod body;
mod body_reads;
mod codings;
mod compare;
mod compute;
mod entry;
mod forwarded;
mod future;
mod inner;
mod inspect;
mod invalidations;
mod job;
mod key;
mod layer;
mod lists;
mod losses;
mod memory;
mod named;
mod options;
mod pass;
mod purge;
mod request_body;
mod rules;
mod service;
mod shared_request;
mod status;
mod stored;
mod stream;
mod tags;
mod write;

pub use self::body::ResponseBody;
pub use self::body_reads::{BodyRead, BodyReadLayer};
pub use self::future::ResponseFuture;
pub use self::invalidations::Invalidations;
pub use self::layer::StampedeLayer;
pub use self::options::credentials::Credentials;
pub use self::request_body::RequestBody;
pub use self::service::Stampede;
pub use self::status::CacheStatus;
pub use self::tags::Tags;
