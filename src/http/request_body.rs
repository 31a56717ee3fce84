//! Buffers the body of a read, within a limit for the whole process.

use std::collections::BTreeMap;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};
use tower::BoxError;

use super::body::{BoxBody, ResponseBody};
use super::write::{Effect, SharedEffect};
use crate::store::Digest;

/// The most memory that this process uses for buffered request bodies.
const MAX_BUFFERED: usize = 64 << 20;

/// A body of this size needs no room, so that large bodies cannot keep small ones out of the cache.
const ALWAYS_BUFFERED: usize = 16 << 10;

/// One permit for each byte of [`MAX_BUFFERED`].
static ROOM: Semaphore = Semaphore::const_new(MAX_BUFFERED);

/// The large bodies in memory by their key, so that a herd of equal requests holds one copy.
static BY_KEY: Mutex<BTreeMap<Digest, Weak<Buffer>>> = Mutex::new(BTreeMap::new());

/// A request's body as the client sent it, of which a [`BodyRead`](super::BodyRead) may have
/// buffered a part.
#[derive(Default)]
pub struct RequestBody {
    buffered: Bytes,
    /// The trailers or the error that ended the buffering.
    last_frame: Option<Result<Frame<Bytes>, BoxError>>,
    rest: Option<BoxBody>,
    /// Is told whether the rest arrives.
    effect: Option<SharedEffect>,
}

/// How much of one body is buffered, and for how long.
#[derive(Clone, Copy)]
pub(super) struct BodyLimits {
    pub size: usize,
    pub time: Duration,
}

/// Whether a body counts against [`MAX_BUFFERED`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Room {
    Needed,
    /// An outer layer has found room for the body. If this layer waited for more, the outer
    /// layer's bodies could hold it all.
    FoundOutside,
}

/// Why a body was not buffered to its end.
pub(super) enum Unbuffered {
    /// It is too large or too slow, or has trailers.
    BeyondLimits,
    NoRoom,
    Broken,
}

#[derive(Default)]
struct Buffer {
    /// A copy of the frames, since a small frame can keep a whole read buffer alive.
    data: Vec<u8>,
    room: Option<SemaphorePermit<'static>>,
    /// Set if the buffer is in [`BY_KEY`].
    key: OnceLock<Digest>,
}

/// A body that was buffered to its end.
#[derive(Clone)]
pub(super) struct BufferedBody(Arc<Buffer>);

impl RequestBody {
    pub(super) fn new(body: impl Body<Error: Into<BoxError>> + Send + 'static) -> Self {
        if body.is_end_stream() {
            return Self::default();
        }
        Self { rest: Some(Box::pin(ResponseBody::passed(body))), ..Self::default() }
    }

    /// Takes the whole body out. If that fails, `self` still has all of it.
    pub(super) async fn buffer(
        &mut self,
        config: BodyLimits,
        room: Room,
    ) -> Result<BufferedBody, Unbuffered> {
        let mut buffer = Buffer::default();
        let result = self.read_into(&mut buffer, config, room).await;
        buffer.shrink();
        let read = BufferedBody(Arc::new(buffer));
        if let Err(why) = result {
            self.buffered = read.to_bytes();
            return Err(why);
        }
        Ok(read)
    }

    /// Has the request count as a write once its body has arrived whole.
    pub(super) fn report_arrival_to(&mut self, effect: SharedEffect) {
        self.effect = Some(effect);
    }

    async fn read_into(
        &mut self,
        buffer: &mut Buffer,
        config: BodyLimits,
        room: Room,
    ) -> Result<(), Unbuffered> {
        let mut time_left = config.time;
        while let Some(rest) = &mut self.rest {
            let hint = rest.size_hint();
            let total = |more: u64| {
                usize::try_from(more).unwrap_or(usize::MAX).saturating_add(buffer.data.len())
            };
            let least = total(hint.lower());
            let most = total(hint.upper().unwrap_or(u64::MAX)).min(config.size);
            if least > config.size {
                return Err(Unbuffered::BeyondLimits);
            }
            // All the room is taken at once. Bodies that each had a part could block each other.
            if least > ALWAYS_BUFFERED && room == Room::Needed && buffer.room.is_none() {
                let permits = ROOM.acquire_many(most.min(MAX_BUFFERED) as u32);
                let Ok(Ok(permits)) = timeout(config.time, permits).await else {
                    return Err(Unbuffered::NoRoom);
                };
                buffer.room = Some(permits);
                buffer
                    .data
                    .reserve_exact(least.min(MAX_BUFFERED).saturating_sub(buffer.data.len()));
            }

            let began = Instant::now();
            let next = timeout(time_left, poll_fn(|cx| rest.as_mut().poll_frame(cx))).await;
            time_left = time_left.saturating_sub(began.elapsed());
            match next.map_err(|_| Unbuffered::BeyondLimits)? {
                None => self.rest = None,
                Some(Ok(frame)) => match frame.into_data() {
                    Ok(data) => buffer.data.extend_from_slice(&data),
                    Err(trailers) => {
                        self.last_frame = Some(Ok(trailers));
                        return Err(Unbuffered::BeyondLimits);
                    }
                },
                Some(Err(error)) => {
                    self.last_frame = Some(Err(error));
                    return Err(Unbuffered::Broken);
                }
            }
        }
        Ok(())
    }

    fn report(&mut self, effect: Effect) {
        if let Some(shared) = self.effect.take() {
            shared.set(effect);
        }
    }
}

impl From<BufferedBody> for RequestBody {
    fn from(whole: BufferedBody) -> Self {
        Self { buffered: whole.to_bytes(), ..Self::default() }
    }
}

impl BufferedBody {
    pub(super) fn to_bytes(&self) -> Bytes {
        Bytes::from_owner(self.clone())
    }

    /// Returns an equal body that is already in memory, or else this one.
    pub(super) fn deduplicated(self, key: Digest) -> Self {
        if self.0.room.is_none() {
            return self;
        }
        let mut by_key = BY_KEY.lock();
        let Some(other) = by_key.get(&key).and_then(Weak::upgrade) else {
            self.0.key.get_or_init(|| key);
            by_key.insert(key, Arc::downgrade(&self.0));
            return self;
        };
        // Dropping a buffer takes the lock.
        drop(by_key);
        // With `body_key`, different bodies can have one key.
        if other.data == self.0.data { Self(other) } else { self }
    }
}

impl AsRef<[u8]> for BufferedBody {
    fn as_ref(&self) -> &[u8] {
        &self.0.data
    }
}

impl Buffer {
    /// Gives back the memory and the room that the body turned out not to need.
    fn shrink(&mut self) {
        self.data.shrink_to_fit();
        if let Some(room) = &mut self.room {
            let spare = room.num_permits().saturating_sub(self.data.len());
            drop(room.split(spare));
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Some(key) = self.key.get() else { return };
        let mut by_key = BY_KEY.lock();
        // A newer buffer may have taken this one's place.
        if by_key.get(key).is_some_and(|listed| listed.strong_count() == 0) {
            by_key.remove(key);
        }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let next = if !self.buffered.is_empty() {
            Some(Ok(Frame::data(std::mem::take(&mut self.buffered))))
        } else if let Some(frame) = self.last_frame.take() {
            Some(frame)
        } else if let Some(rest) = &mut self.rest {
            ready!(rest.as_mut().poll_frame(cx))
        } else {
            None
        };
        match &next {
            Some(Err(_)) => self.report(Effect::OnlyNamed),
            Some(Ok(frame)) if frame.is_data() && !self.is_end_stream() => {}
            _ => self.report(Effect::Write),
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.buffered.is_empty()
            && self.last_frame.is_none()
            && self.rest.as_ref().is_none_or(|rest| rest.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let buffered = self.buffered.len() as u64;
        let rest = self.rest.as_ref().map_or(SizeHint::with_exact(0), |rest| rest.size_hint());
        let mut hint = SizeHint::new();
        hint.set_lower(buffered.saturating_add(rest.lower()));
        if let Some(upper) = rest.upper() {
            hint.set_upper(buffered.saturating_add(upper));
        }
        hint
    }
}

impl fmt::Debug for RequestBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestBody").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use axum::Router;
    use futures_util::future::join_all;
    use http_body_util::BodyExt;
    use tower::ServiceExt;

    use super::*;
    use crate::{Cache, Policy, StampedeLayer, Store};

    const LARGE: usize = 250_000;

    async fn post(app: &Router, body: Vec<u8>) -> Bytes {
        let request = http::Request::post("/").body(axum::body::Body::from(body)).unwrap();
        app.clone().oneshot(request).await.unwrap().collect().await.unwrap().to_bytes()
    }

    /// One test, because the room is global.
    #[tokio::test(start_paused = true)]
    async fn equal_bodies_share_their_room_and_without_room_searches_pass() {
        let calls = Arc::new(AtomicUsize::new(0));
        let search = async move |body: Bytes| {
            let call = calls.fetch_add(1, Relaxed) + 1;
            tokio::time::sleep(Duration::from_secs(20)).await;
            format!("{call} {}", body.len())
        };
        let cache = Cache::new(&Store::memory(), "test").unwrap();
        let layer = StampedeLayer::new(&cache, Policy::fresh_for(Duration::from_secs(3600)));
        let layer = layer.body_reads(|_| true);
        let routes = Router::new().fallback(search);
        let app = routes.clone().layer(layer.clone());

        let others = ROOM.acquire_many((MAX_BUFFERED - 2 * LARGE) as u32).await.unwrap();
        let answers = join_all((0..20).map(|_| post(&app, vec![1; LARGE]))).await;
        assert_eq!(answers, ["1 250000"; 20]);

        let rest = ROOM.try_acquire_many(2 * LARGE as u32).unwrap();
        assert_eq!(post(&app, vec![2; ALWAYS_BUFFERED]).await, "2 16384");
        assert_eq!(post(&app, vec![2; ALWAYS_BUFFERED + 1]).await, "3 16385");
        assert_eq!(post(&app, vec![2; ALWAYS_BUFFERED + 1]).await, "4 16385");
        assert_eq!(post(&app, vec![2; ALWAYS_BUFFERED]).await, "2 16384");

        // A body that `body_key` has not seen may be a mutation.
        let keyed = routes.layer(layer.body_key(|_, body| Some(body.clone())));
        assert_eq!(post(&keyed, vec![3; LARGE]).await, "5 250000");
        assert_eq!(post(&app, vec![2; ALWAYS_BUFFERED]).await, "6 16384");

        drop((others, rest));
        assert_eq!(ROOM.available_permits(), MAX_BUFFERED);
        assert!(BY_KEY.lock().is_empty());
    }
}
