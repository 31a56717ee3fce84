use super::lane::FREE_TURNS;
use super::*;

const NOW: Duration = Duration::from_secs(100);
const BRIEF: Duration = Duration::from_millis(10);

type Names = Order<&'static str>;

fn push(order: &mut Names, route: &str, waiters: usize, name: &'static str) -> Place {
    order.push(&Route::declared(route), Priority::Miss, waiters, name, NOW)
}

/// Runs the next item to its end.
fn serve(order: &mut Names, time: Duration) -> &'static str {
    let (name, mut turn) = order.pop(NOW).unwrap();
    order.note_answer(&mut turn, Answer::Value, time, NOW);
    order.end(turn, time);
    name
}

fn drain(order: &mut Names) -> Vec<&'static str> {
    (0..order.len()).map(|_| serve(order, BRIEF)).collect()
}

#[test]
fn the_most_waiters_go_first_and_then_the_newest() {
    let mut order = Names::default();
    push(&mut order, "a", 1, "old");
    push(&mut order, "b", 3, "wanted");
    let mut joined = push(&mut order, "a", 1, "joined");
    push(&mut order, "a", 1, "new");
    order.update(&mut joined, 2);
    assert_eq!(drain(&mut order), ["wanted", "joined", "new", "old"]);
}

#[test]
fn the_route_with_the_fewest_running_goes_first_within_each_priority() {
    let mut order = Names::default();
    let _running = order.begin(&Route::declared("busy"), NOW);
    order.push(&Route::declared("idle"), Priority::Refresh, 9, "refresh", NOW);
    push(&mut order, "idle", 1, "idle");
    push(&mut order, "busy", 9, "busy");
    order.push(&Route::declared("busy"), Priority::Nested, 1, "nested", NOW);
    assert_eq!(drain(&mut order), ["nested", "idle", "busy", "refresh"]);
}

#[test]
fn a_flood_on_one_route_does_not_starve_another_of_a_single_slot() {
    let mut order = Names::default();
    push(&mut order, "quiet", 1, "quiet");
    let turns = (0..100).position(|_| {
        push(&mut order, "flood", 5, "flood");
        serve(&mut order, BRIEF) == "quiet"
    });
    assert_eq!(turns, Some(FREE_TURNS as usize + 1));
}

#[test]
fn routes_share_one_slot_by_time_and_the_slow_one_still_gets_turns() {
    let mut order = Names::default();
    let mut slow_turns = 0;
    for _ in 0..1000 {
        push(&mut order, "quick", 1, "quick");
        push(&mut order, "slow", 1, "slow");
        let (name, turn) = order.pop(NOW).unwrap();
        order.end(turn, if name == "slow" { 10 * BRIEF } else { BRIEF });
        slow_turns += usize::from(name == "slow");
    }
    assert!((70..130).contains(&slow_turns), "{slow_turns}");
}

#[test]
fn invented_routes_share_one_part_and_leave_the_table_bounded() {
    for names in [40, 1000, usize::MAX] {
        let mut order = Names::default();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut real_turns = 0;
        for _ in 0..2000 {
            order.push(&Route::of_path("/real/1"), Priority::Miss, 1, "real", NOW);
            for _ in 0..4 {
                let route = Route::of_path(&format!("/{}/1", rng.usize(..names)));
                order.push(&route, Priority::Miss, 1, "invented", NOW);
            }
            real_turns += usize::from(serve(&mut order, BRIEF) == "real");
        }
        assert!(real_turns > 900, "{real_turns} among {names}");
        assert!(order.lanes.len() <= MAX_RARE_LANES + 2);
    }
}

#[test]
fn invented_routes_that_give_values_leave_room_for_declared_ones() {
    let mut order = Names::default();
    for name in 0..2 * MAX_LANES {
        for _ in 0..2 * FREQUENT {
            order.push(&Route::of_path(&format!("/{name}")), Priority::Miss, 1, "invented", NOW);
            serve(&mut order, BRIEF);
        }
    }
    let place = order.push(&Route::declared("late"), Priority::Miss, 1, "late", NOW);
    assert_eq!(place.lane.as_deref(), Some("late"));
}

#[test]
fn a_route_that_hangs_gets_only_trials_while_another_is_in_use() {
    let mut order = Names::holding_back_hanging_routes();
    let mut turns = [(); 3].map(|()| order.begin(&Route::declared("hangs"), NOW));
    for _ in 0..10 {
        push(&mut order, "hangs", 1, "waits");
    }
    let later = NOW + 2 * HANGS_AFTER;
    assert_eq!(order.ready(later), 10, "no other route is in use");

    let mut trials = Vec::new();
    let mut now = later;
    for second in 0..30 {
        now = later + Duration::from_secs(second);
        let other = order.begin(&Route::declared("other"), now);
        order.end(other, BRIEF);
        assert!(order.ready(now) <= 1);
        while order.pop(now).is_some() {
            trials.push(second);
        }
    }
    assert_eq!(trials, [0, 1, 3, 7, 15, 23]);

    order.note_answer(&mut turns[0], Answer::Failure, now - NOW, now);
    assert_eq!(order.ready(now), 0, "a timeout is no progress");
    order.note_answer(&mut turns[1], Answer::Declined, now - NOW, now);
    assert_eq!(order.ready(now), 4);
}

#[test]
fn a_route_that_hangs_gets_a_rare_trial_even_while_another_always_queues() {
    let mut order = Names::holding_back_hanging_routes();
    let _hanging = [(); 2].map(|()| order.begin(&Route::declared("hangs"), NOW));
    push(&mut order, "hangs", 1, "trial");
    let ready_after = |seconds| {
        let now = NOW + Duration::from_secs(seconds);
        order.push(&Route::declared("other"), Priority::Miss, 1, "other", now);
        order.ready(now)
    };
    assert_eq!([7, 8].map(ready_after), [1, 3]);
}

#[test]
fn a_route_is_never_a_whole_key_and_is_short_and_printable() {
    assert_eq!(&**Route::of_key("user:7:name").name(), "user");
    assert_eq!(Route::of_key("secret"), Route::of_key("another"));
    assert_eq!(&**Route::of_path("//search/q").name(), "/search");
    assert_eq!(&**Route::of_key("a\nb:1").name(), "a?b");
    assert!(Route::of_path(&"é".repeat(500)).name().len() <= 80);
}
