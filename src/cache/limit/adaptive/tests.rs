use super::*;
use crate::store::{Call, Namespace, Rank, SlotsReply, Store, TakeSlots};

const MINUTE: Duration = Duration::from_secs(60);

/// A process of a fleet whose limit is 100.
fn process() -> AdaptiveLimit {
    let process = AdaptiveLimit::new(usize::MAX);
    process.hear(FleetState { limit: 100, processes: 1, review: None });
    process
}

async fn miss(process: &AdaptiveLimit, store: &Store) {
    let call = TakeSlots {
        namespace: Namespace::new("test").unwrap(),
        tokens: vec![Token::new()],
        rank: Rank::Miss,
        delay: Duration::ZERO,
        cap: usize::MAX,
        length: MINUTE,
        adaptive: Some(process.for_call()),
    };
    let reply: SlotsReply = store.send(Call::TakeSlots(call)).await.unwrap();
    process.hear(reply.fleet.unwrap());
}

/// Twenty processes have a miss, and after a quiet time the last of them has another.
async fn share_after(quiet: Duration, choose: fn(AdaptiveLimit) -> AdaptiveLimit) -> usize {
    let store = Store::memory();
    let mut fleet: Vec<_> = (0..20).map(|_| process()).collect();
    for process in &fleet {
        miss(process, &store).await;
    }
    tokio::time::advance(quiet).await;
    let process = choose(fleet.pop().unwrap());
    miss(&process, &store).await;
    process.update_share(None, Occupancy { running: 0, has_queue: false })
}

#[tokio::test(start_paused = true)]
async fn a_new_process_hears_of_those_that_have_had_no_miss_for_a_while() {
    assert_eq!(share_after(30 * MINUTE, |_| process()).await, 5);
}

#[tokio::test(start_paused = true)]
async fn a_process_forgets_the_size_of_its_fleet_only_over_days() {
    assert_eq!(share_after(180 * MINUTE, |last| last).await, 6);
    assert_eq!(share_after(7 * 24 * 60 * MINUTE, |last| last).await, 100);
}
