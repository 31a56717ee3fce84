//! Gathers the calls for the keys of one batch, so that the back end can merge them.
//!
//! Each key has tasks of its own, on any thread, so no turn of the scheduler says when all have made
//! their calls. The group is therefore told which keys are about to make one, and holds the calls
//! back until none is left. A call outside a group is never held back.

use std::collections::{HashMap, HashSet};
use std::mem::discriminant;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use super::{AcquireReply, Call, MergedReply, Reply, Store, StoreError, StoreErrorKind};

/// Redis runs nothing else during a merged call, so these two bound the delay of other calls.
const MAX_CALLS: usize = 128;
const MAX_BYTES: usize = 512 << 10;

/// The group stops waiting for its keys after this many pauses in a row in which none of them did
/// anything. One would not do, since a thread that was descheduled sees its timer before its tasks.
const QUIET_PAUSES: u32 = 2;
const PAUSE: Duration = Duration::from_millis(5);

tokio::task_local! {
    static CURRENT: Option<Member>;
}

#[derive(Default)]
pub(crate) struct CallGroup {
    state: Mutex<State>,
    /// Notified when the last expected call has come.
    complete: Notify,
}

#[derive(Default)]
struct State {
    members: usize,
    /// The members that are about to make a call.
    expected: HashSet<usize>,
    /// While there are any, one task waits to send them.
    held: Vec<Held>,
    /// Grows whenever a member makes a call or stops being expected.
    progress: u64,
}

struct Held {
    call: Call,
    member: Member,
    reply: oneshot::Sender<MergedReply>,
}

/// One key of a group. It is no longer expected once its last handle is dropped.
#[derive(Clone)]
pub(crate) struct Member(Arc<Membership>);

struct Membership {
    group: Arc<CallGroup>,
    id: usize,
}

/// A member's next call, for the task that will make it. If no task takes it, the group stops waiting.
pub(crate) struct NextCall(Mutex<Option<Member>>);

impl CallGroup {
    /// The new member is expected to make a call.
    pub(crate) fn add(self: &Arc<Self>) -> Member {
        let mut state = self.state.lock();
        let id = state.members;
        state.members += 1;
        state.expected.insert(id);
        Member(Arc::new(Membership { group: self.clone(), id }))
    }

    fn stop_expecting(&self, state: &mut State, id: usize) {
        state.progress += 1;
        if state.expected.remove(&id) && state.expected.is_empty() {
            self.complete.notify_waiters();
        }
    }

    async fn until_complete(&self) {
        let mut quiet_pauses = 0;
        let mut progress = self.state.lock().progress;
        while quiet_pauses < QUIET_PAUSES {
            let complete = self.complete.notified();
            if self.state.lock().expected.is_empty() || timeout(PAUSE, complete).await.is_ok() {
                return;
            }
            let latest = self.state.lock().progress;
            quiet_pauses = if latest == progress { quiet_pauses + 1 } else { 0 };
            progress = latest;
        }
        // A key that is slow delays the others only once.
        self.state.lock().expected.clear();
    }
}

impl Member {
    /// Runs `work` with its calls to the store in the member's group. `work` must not run the user's
    /// code, which may call another store.
    pub(crate) fn scope<F: Future>(
        member: Option<Self>,
        work: F,
    ) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(member, work)
    }

    pub(super) fn current() -> Option<Self> {
        CURRENT.try_with(Clone::clone).ok().flatten()
    }

    /// Has the other members' calls wait for this member's next.
    pub(crate) fn expect_call(&self) {
        self.0.group.state.lock().expected.insert(self.0.id);
    }

    pub(crate) fn expect_no_call(&self) {
        self.0.expect_no_call();
    }

    pub(super) async fn call(self, store: &Store, call: Call) -> Result<Reply, StoreError> {
        let backend = &store.0.backend;
        if !backend.can_merge(&call) {
            // A large fill takes long, and is the key's last call.
            if matches!(call, Call::Finish(_)) {
                self.expect_no_call();
            }
            return backend.call(call).await;
        }
        if let Some(reply) = self.hold(store, &call) {
            let dropped = |_| StoreError::new(StoreErrorKind::Unanswered, "the runtime has ended");
            if let Some(result) = reply.await.map_err(dropped)? {
                return result;
            }
        }
        backend.call(call).await
    }

    /// Returns `None` if there is no other call to wait for.
    fn hold(&self, store: &Store, call: &Call) -> Option<oneshot::Receiver<MergedReply>> {
        let group = &self.0.group;
        let mut state = group.state.lock();
        group.stop_expecting(&mut state, self.0.id);
        let is_first = state.held.is_empty();
        if is_first && state.expected.is_empty() {
            return None;
        }
        let (reply, receiver) = oneshot::channel();
        state.held.push(Held { call: call.clone(), member: self.clone(), reply });
        drop(state);
        if is_first {
            tokio::spawn(Sender { group: Some(group.clone()), store: store.clone() }.run());
        }
        Some(receiver)
    }
}

impl Membership {
    fn expect_no_call(&self) {
        self.group.stop_expecting(&mut self.group.state.lock(), self.id);
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.expect_no_call();
    }
}

impl NextCall {
    pub(crate) fn of_this_task() -> Self {
        Self(Mutex::new(Member::current()))
    }

    pub(crate) fn take(&self) -> Option<Member> {
        self.0.lock().take()
    }
}

impl Drop for NextCall {
    fn drop(&mut self) {
        if let Some(member) = self.0.get_mut() {
            member.expect_no_call();
        }
    }
}

/// The task that sends the held calls. If it is dropped with its runtime, they fail and do not hang.
struct Sender {
    /// `None` once the calls have been taken.
    group: Option<Arc<CallGroup>>,
    store: Store,
}

impl Sender {
    async fn run(mut self) {
        if let Some(group) = &self.group {
            group.until_complete().await;
        }
        let mut held = self.take_calls();
        // A cancelled Acquire has sent its release already, and nothing would free its lease.
        held.retain(|held| !held.reply.is_closed());
        join_all(split(held).into_iter().map(|part| self.send(part))).await;
    }

    fn take_calls(&mut self) -> Vec<Held> {
        let Some(group) = self.group.take() else { return Vec::new() };
        std::mem::take(&mut group.state.lock().held)
    }

    async fn send(&self, part: Vec<Held>) {
        let calls = part.iter().map(|held| &held.call).collect();
        let results = self.store.0.backend.call_merged(calls).await;
        // This comes before any reply, or the quickest key would send its next call alone.
        for (held, result) in part.iter().zip(&results) {
            if matches!(result, Some(Ok(reply)) if leads_to_another_call(&held.call, reply)) {
                held.member.expect_call();
            }
        }
        for (held, result) in part.into_iter().zip(results) {
            let _ = held.reply.send(result);
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.take_calls();
    }
}

/// After such a reply, a key soon either makes its next call or has its answer.
fn leads_to_another_call(call: &Call, reply: &Reply) -> bool {
    matches!(call, Call::Read { .. } | Call::CheckTags { .. })
        || matches!(reply, Reply::Acquire(AcquireReply::Free | AcquireReply::Changed))
}

#[derive(Default)]
struct Part {
    calls: Vec<Held>,
    bytes: usize,
}

/// Splits the calls into parts that each are of one kind, and within the bounds.
fn split(all: Vec<Held>) -> Vec<Vec<Held>> {
    let mut parts = Vec::new();
    let mut open = HashMap::new();
    for held in all {
        let bytes = payload(&held.call);
        let part: &mut Part = open.entry(discriminant(&held.call)).or_default();
        if part.calls.len() == MAX_CALLS || (part.bytes > 0 && part.bytes + bytes > MAX_BYTES) {
            parts.push(std::mem::take(part).calls);
        }
        part.bytes += bytes;
        part.calls.push(held);
    }
    parts.extend(open.into_values().map(|part| part.calls));
    parts
}

/// About how many bytes the call sends, beyond what every call of its kind does.
fn payload(call: &Call) -> usize {
    match call {
        Call::Finish(call) => call.writes.iter().map(|write| write.encoded.len()).sum(),
        Call::CheckTags { tags, .. } => 2 * size_of_val(tags.as_slice()),
        _ => 0,
    }
}
