//! The computes: closures for values and batches, and the service behind the layer.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::{CACHE_CONTROL, VARY};
use http::{HeaderValue, Response, StatusCode};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use tokio::time::sleep;

use super::history::{Compute, Lifetime, Method, Outcome, RequestId, Version, VersionId, When};
use super::item::Item;
use super::process::{Caller, Process};
use super::run::write_between;
use super::scenario::{
    COMPUTE_TIMEOUT, MAX_BODY, MAX_BODY_TIME, QUICK_COMPUTE, Scenario, Theme, chance, ms, one_of,
    up_to,
};
use crate::engine::{Permit, RunningCompute};
use crate::values::Computed;
use crate::{Policy, Tags};

pub(super) type PageBody = UnsyncBoxBody<Bytes, io::Error>;

const LAST_BYTE: u8 = b'$';

/// A body is the version's id, a space, any padding, and [`LAST_BYTE`].
pub(super) fn body_of(version: VersionId, padding: usize) -> Bytes {
    [format!("{version} ").as_bytes(), &vec![0; padding], &[LAST_BYTE]].concat().into()
}

/// Returns `None` unless the body is whole.
pub(super) fn id_of_body(body: &[u8]) -> Option<VersionId> {
    let id = body.split(|byte| *byte == b' ').next()?;
    if body.last() != Some(&LAST_BYTE) {
        return None;
    }
    str::from_utf8(id).ok()?.parse().ok()
}

impl Lifetime {
    pub(super) fn draw(scenario: &Scenario) -> Self {
        let window = || if chance(60) { up_to(scenario.longest_lifetime) } else { Duration::ZERO };
        Self {
            fresh: ms(2) + up_to(scenario.longest_lifetime),
            while_revalidating: window(),
            if_error: window(),
        }
    }

    pub(super) fn policy(self) -> Policy {
        Policy::fresh_for(self.fresh)
            .stale_while_revalidate(self.while_revalidating)
            .stale_if_error(self.if_error)
            .early_refresh(chance(20))
    }

    pub(super) fn computed(self, item: Item, body: Bytes) -> Computed<Bytes> {
        let computed = Computed::new(self.policy(), body);
        match item.tag() {
            Some(tag) => computed.tag(tag),
            None => computed,
        }
    }
}

/// A compute under way. It counts as failed unless it is finished.
struct Running {
    process: Process,
    id: VersionId,
    item: Item,
    lifetime: Lifetime,
    may_be_compared: bool,
}

impl Running {
    fn begin(process: &Process, item: Item, request: RequestId) -> Self {
        let running = RunningCompute::current().expect("a compute knows that it runs");
        let namespace = &process.cache.engine.namespace;
        let variant = if item.is_page() { running.variant } else { item.variant(namespace) };
        let is_check = running.permit == Permit::Check;
        let permit = (variant == running.variant).then_some(running.permit);
        let lifetime = Lifetime::draw(process.scenario());
        let id = process.world().record(|history, began| {
            let id = history.versions.len();
            history.versions.push(Version {
                id,
                process: process.id(),
                item,
                compute: Some(Compute {
                    request,
                    variant,
                    permit,
                    is_check,
                    held_until: When::NEVER,
                }),
                began,
                ended: When::NEVER,
                result: Outcome::Failed,
                lifetime,
                inputs: Vec::new(),
            });
            id
        });
        let is_shadow = process.scenario().is_shadow(process.id());
        let may_be_compared =
            is_check || (is_shadow && permit.is_none_or(Permit::is_only_compared));
        Self { process: process.clone(), id, item, lifetime, may_be_compared }
    }

    /// Reads the item's inputs, and goes on without those that it does not get.
    async fn work(&self) {
        let process = &self.process;
        let caller = Caller::Compute(self.id);
        let inputs = self.item.inputs();
        if inputs.len() > 1 && inputs.iter().all(|input| input.inputs().is_empty()) && chance(30) {
            process.read_batch(inputs, caller).await;
        } else {
            for (index, input) in inputs.iter().enumerate() {
                let method = if chance(15) { Method::Get } else { Method::GetOrCompute };
                process.read(*input, method, caller).await;
                if let Some(next) = inputs.get(index + 1)
                    && next.inputs().contains(input)
                    && process.scenario().theme != Theme::NoWrites
                    && chance(50)
                {
                    write_between(process, *input, *next).await;
                }
            }
        }
        let is_slow = chance(process.scenario().mishaps / 2);
        sleep(up_to(if is_slow { COMPUTE_TIMEOUT * 6 / 5 } else { QUICK_COMPUTE })).await;
        process.node.awake().await;
    }

    fn draw_result(&self, mishaps: &[Outcome]) -> Outcome {
        if !chance(self.process.scenario().mishaps) {
            return Outcome::Storable;
        }
        match one_of(mishaps) {
            // Two such runs would agree, and invalidate the entry without a write in the history.
            Outcome::Declined if self.may_be_compared => Outcome::Storable,
            mishap => mishap,
        }
    }

    fn finish(&self, result: Outcome) {
        self.process.world().record(|history, _| history.versions[self.id].result = result);
    }

    /// The result can no longer be stored, though its body may go on.
    fn stop_holding(&self) {
        self.process.world().record(|history, now| {
            if let Some(compute) = &mut history.versions[self.id].compute {
                compute.held_until = compute.held_until.min(now);
            }
        });
    }

    fn value(&self, result: Outcome) -> Option<Computed<Bytes>> {
        self.finish(result);
        match result {
            Outcome::Storable => Some(self.lifetime.computed(self.item, body_of(self.id, 0))),
            Outcome::Oversize => {
                Some(self.lifetime.computed(self.item, body_of(self.id, MAX_BODY)))
            }
            Outcome::Private => {
                let unshared = Computed::unshared(body_of(self.id, 0));
                Some(self.item.tag().into_iter().fold(unshared, Computed::tag))
            }
            Outcome::Declined | Outcome::Failed => None,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop_holding();
        self.process.world().record(|history, now| history.versions[self.id].ended = now);
    }
}

pub(super) async fn value(
    process: Process,
    item: Item,
    request: RequestId,
) -> Result<Computed<Bytes>, ()> {
    use Outcome::{Failed, Oversize, Private};
    let running = Running::begin(&process, item, request);
    running.work().await;
    running.value(running.draw_result(&[Failed, Failed, Oversize, Private])).ok_or(())
}

/// `wanted` has each item with the request that asks for it.
pub(super) async fn batch(
    process: Process,
    wanted: Vec<(Item, RequestId)>,
) -> Result<Vec<(String, Computed<Bytes>)>, ()> {
    use Outcome::{Declined, Failed, Oversize, Private};
    let begin = |(item, request)| Running::begin(&process, item, request);
    let all: Vec<_> = wanted.into_iter().map(begin).collect();
    all[0].work().await;
    if all[0].draw_result(&[Failed, Declined]) == Failed {
        return Err(());
    }
    let named_value = |running: &Running| {
        let value = running.value(running.draw_result(&[Declined, Oversize, Private]))?;
        Some((running.item.name(), value))
    };
    Ok(all.iter().filter_map(named_value).collect())
}

pub(super) async fn page(
    process: Process,
    item: Item,
    request: RequestId,
) -> Result<Response<PageBody>, io::Error> {
    use Outcome::{Declined, Failed, Oversize, Private, Storable};
    let running = Running::begin(&process, item, request);
    running.work().await;
    let result = running.draw_result(&[Failed, Failed, Oversize, Private, Declined]);

    let mut response = Response::new(());
    response.headers_mut().insert(VARY, HeaderValue::from_static("accept-language"));
    response.extensions_mut().insert(running.lifetime.policy());
    response.extensions_mut().insert(Tags::new(item.tag()));
    if result == Private {
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("private"));
    }
    if matches!(result, Storable | Failed | Oversize) && chance(50) {
        return Ok(response.map(|()| streamed(running, result)));
    }
    match result {
        Failed if chance(50) => return Err(io::Error::other("the handler fails")),
        Failed => *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR,
        Declined => *response.status_mut() = StatusCode::FORBIDDEN,
        _ => {}
    }
    running.finish(result);
    let body = body_of(running.id, if result == Oversize { MAX_BODY } else { 0 });
    Ok(response.map(|()| Full::new(body).map_err(io::Error::other).boxed_unsync()))
}

/// A body in two frames with a pause between them. A failure takes the place of the second.
fn streamed(running: Running, result: Outcome) -> PageBody {
    let is_slow = result == Outcome::Oversize && chance(50);
    let is_large = result == Outcome::Oversize && !is_slow;
    let mut first = body_of(running.id, if is_large { MAX_BODY } else { 0 });
    let last = first.split_off(first.len() - 1);
    let pause = if is_slow { MAX_BODY_TIME + ms(1) } else { Duration::ZERO };
    running.finish(result);
    if result == Outcome::Oversize {
        running.stop_holding();
    }
    let rest = async move {
        sleep(pause + up_to(QUICK_COMPUTE)).await;
        drop(running);
        if result == Outcome::Failed {
            return Err(io::Error::other("the body breaks"));
        }
        Ok(Frame::data(last))
    };
    let frames = stream::iter([Ok(Frame::data(first))]).chain(stream::once(rest));
    StreamBody::new(frames).boxed_unsync()
}
