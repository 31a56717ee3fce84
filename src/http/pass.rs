//! A request that the layer only hands on.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::Response;

use super::key::nesting::OuterLayer;
use super::{named, status};
use crate::stats::Event;

/// Counts the request when it ends, unless a layer further in has taken it over by then.
pub(super) struct Pass {
    pub layer: Arc<OuterLayer>,
    pub reason: Event,
    /// Other protocols than HTTP get no `Cache-Status`.
    pub has_status: bool,
    /// Under `shadow`, the request has been counted as the hit that it would have been.
    pub is_counted: bool,
}

impl Pass {
    /// Marks the response to a read. Returns the invalidations that have to be made before it leaves.
    pub(super) fn finish_read<B>(
        self,
        response: &mut Response<B>,
    ) -> Option<BoxFuture<'static, ()>> {
        let invalidating = named::invalidate_for_read(&self.layer, response);
        self.finish(response);
        invalidating
    }

    pub(super) fn finish<B>(self, response: &mut Response<B>) {
        if self.layer.is_taken_over() {
            return;
        }
        if self.layer.route.is_nested {
            self.layer.forget_route();
        }
        if self.has_status {
            status::append(response.headers_mut(), status::bypassed(self.reason));
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let counters = &self.layer.options.engine.counters;
        match self.reason {
            _ if self.is_counted || self.layer.is_taken_over() => {}
            Event::Refused => counters.count_refusal(),
            reason => counters.count(reason),
        }
    }
}
