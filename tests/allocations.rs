//! What a near hit and a waiter cost in memory. The counts are exact, so they are tests.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty, Full};
use tower::{Layer, Service, service_fn};
use tower_stampede::{Cache, Policy, StampedeLayer, Store};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static HELD: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it hands every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HELD.set(HELD.get().wrapping_add(layout.size()));
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.set(HELD.get().wrapping_sub(layout.size()));
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const HOUR: Duration = Duration::from_secs(3600);

fn layer() -> (Cache, StampedeLayer) {
    let cache = Cache::builder(&Store::memory(), "test").near_ttl(HOUR).build().unwrap();
    (cache.clone(), StampedeLayer::new(&cache, Policy::fresh_for(HOUR)))
}

fn tasks() -> usize {
    tokio::runtime::Handle::current().metrics().num_alive_tasks()
}

fn request() -> Request<Empty<Bytes>> {
    let request = Request::get("/products/7?currency=eur").header("host", "shop.example");
    request.header("accept-encoding", "gzip, br").body(Empty::new()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_near_hit_allocates_four_times_at_most_and_copies_no_body() {
    for (size, header) in [(1 << 10, "x-plain"), (1 << 20, "x-plain"), (1 << 10, "vary")] {
        let answer = move |_| async move {
            let head = Response::builder().header("content-type", "application/json");
            head.header(header, "accept-encoding").body(Full::new(Bytes::from(vec![7; size])))
        };
        let mut service = layer().1.layer(service_fn(answer));
        let mut places = Vec::new();
        for round in 0..4 {
            let request = request();
            let tasks_before = tasks();
            let before = ALLOCATIONS.get();
            let mut call = std::pin::pin!(service.call(request));
            let Some(response) = (&mut call).now_or_never() else {
                assert_eq!(round, 0, "a hit is ready at once");
                call.await.unwrap();
                continue;
            };
            let data = response.unwrap().frame().await.unwrap().unwrap().into_data().unwrap();
            // The first hit parses the stored head, and tells the store that its variant is in use.
            let allocations = ALLOCATIONS.get() - before;
            assert!(round == 1 || allocations <= 4, "{allocations} with {header}");
            assert!(round == 1 || tasks() == tasks_before);
            places.push(data.as_ptr());
            tokio::time::advance(Duration::from_secs(10)).await;
        }
        assert_eq!(places, [places[0]; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_holds_under_two_kibibytes() {
    let (cache, layer) = layer();
    let never = |_| std::future::pending::<Result<Response<Empty<Bytes>>, Infallible>>();
    let mut service = layer.layer(service_fn(never));
    tokio::spawn(service.call(request()));
    tokio::time::sleep(Duration::from_millis(1)).await;

    let mut requests: Vec<_> = (0..10_000).map(|_| request()).collect();
    let before = HELD.get();
    let mut waiters: Vec<_> = requests.drain(..).map(|request| service.call(request)).collect();
    for waiter in &mut waiters {
        assert!(tokio::task::unconstrained(waiter).now_or_never().is_none());
    }
    assert_eq!(cache.stats().waiters_now, 10_000);
    let each = HELD.get().wrapping_sub(before) / 10_000;
    println!("{each} bytes for each waiter");
    assert!(each < 2048, "{each} bytes");
}

#[tokio::test(start_paused = true)]
async fn hot_keys_stay_within_their_share_of_near_size() {
    const NEAR_SIZE: usize = 1 << 19;
    let cache = Cache::builder(&Store::memory(), "test").near_size(NEAR_SIZE).near_ttl(HOUR);
    let layer = StampedeLayer::new(&cache.build().unwrap(), Policy::fresh_for(HOUR));
    let answer = |_| async {
        Response::builder().header("link", "x".repeat(2000)).body(Full::new(Bytes::from("page")))
    };
    let mut service = layer.layer(service_fn(answer));
    let mut hit_all = async |hits: usize| {
        for page in 0..30 {
            for _ in 0..hits {
                let request = Request::get(format!("/{page}")).body(Empty::<Bytes>::new());
                service.call(request.unwrap()).await.unwrap();
            }
        }
        // Whatever the computes have left behind ends here.
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    hit_all(3).await;
    let before = HELD.get();
    hit_all(100).await;
    let growth = HELD.get().wrapping_sub(before);
    assert!((2000..=NEAR_SIZE / 32).contains(&growth), "{growth} bytes");
}
