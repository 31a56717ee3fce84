//! The name under which a request's answer is kept.

mod destination;
pub(super) mod extensions;
pub(super) mod nesting;
mod request;
mod selecting;
mod sharing;
pub(super) mod url;
mod view;

pub(super) use self::request::{BodyDigest, RequestKey, resource_url};
pub(super) use self::selecting::selecting_value;
