//! Why a read was a miss, in the debug log and in the tool.
//!
//! Every key, URL, header value and body here holds the word `secret`, which no log line may.

use axum::extract::Request;
use axum::response::IntoResponse;
use axum::{Extension, Router};
use tower_stampede::{Cache, CacheBuilder, Computed, Policy};

use crate::cli::stampede;
use crate::support::*;

const KEY: &str = "secret:item";
const INPUT: &str = "secret:input";
/// How log lines name the input.
const INPUT_DIGEST: &str = "66501b28e56783e95661d453ee8329bece00d66e";
const URL: &str = "http://shop.example/secret/item";
const TAGS: [&str; 5] = ["a", "b", "product:7", "c", "d"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Page,
    Value,
    Batch,
}

const INVALIDATED_ONCE: &str = "no entry; it has been invalidated by key or URL";

const KINDS: [Kind; 3] = [Kind::Page, Kind::Value, Kind::Batch];

struct Case {
    world: World,
    kind: Kind,
    log: Log,
}

/// One process.
struct Reader {
    cache: Cache,
    client: Client,
    _server: Server,
}

/// How the next compute makes its answer.
#[derive(Clone, Copy)]
struct Recipe {
    policy: Policy,
    reads_input: bool,
}

const PLAIN: Recipe = Recipe { policy: LASTING, reads_input: false };
const NESTED: Recipe = Recipe { reads_input: true, ..PLAIN };

impl Recipe {
    async fn compute(self, cache: &Cache) -> Computed<String> {
        if self.reads_input {
            let input = async || Ok::<_, ()>(Computed::new(LASTING, 1).tag("stock:7"));
            cache.get_or_compute_with(INPUT, input).await.unwrap();
        }
        TAGS.iter().fold(Computed::new(self.policy, "secret".to_owned()), Computed::tag)
    }
}

impl Case {
    async fn new(kind: Kind) -> Self {
        Self { world: World::new(true, Default::default()).await, kind, log: Log::capture() }
    }

    fn redis(&self) -> &Redis {
        self.world.redis.as_ref().unwrap()
    }

    fn reader(&self, recipe: Recipe, settings: impl Fn(CacheBuilder) -> CacheBuilder) -> Reader {
        let cache = self.world.cache_with(settings);
        let inner = cache.clone();
        let page = async move |request: Request| {
            let varies = request.uri().query() == Some("varied");
            drop(recipe.compute(&inner).await);
            let tags = Extension(tower_stampede::Tags::new(TAGS));
            let vary = varies.then_some([("vary", "user-agent")]);
            (Extension(recipe.policy), tags, vary, "secret").into_response()
        };
        let server = Server::start(Router::new().fallback(page).layer(Site::layer(&cache)));
        Reader { cache, client: server.client(Default::default()), _server: server }
    }

    /// Has a miss, and returns the reason that is logged for it.
    async fn miss(&self, reader: &Reader, recipe: Recipe) -> String {
        reader.cache.catch_up().await.unwrap();
        let cache = reader.cache.clone();
        let read = async {
            match self.kind {
                Kind::Page => drop(reader.client.get(URL).await),
                Kind::Value => {
                    let compute = async move || Ok::<_, ()>(recipe.compute(&cache).await);
                    reader.cache.get_or_compute_with(KEY, compute).await.unwrap();
                }
                Kind::Batch => {
                    let load = move |_| {
                        let cache = cache.clone();
                        async move { Ok::<_, ()>([(KEY.to_owned(), recipe.compute(&cache).await)]) }
                    };
                    reader.cache.get_or_compute_many_with([KEY], load).await.unwrap();
                }
            }
        };
        self.logged(read).await
    }

    async fn logged(&self, read: impl IntoFuture) -> String {
        let misses = || {
            let mut lines = self.log.lines_with("DEBUG message=a miss ");
            lines.retain(|line| !line.contains(INPUT_DIGEST));
            lines
        };
        let before = misses().len();
        read.await;
        until("the miss is logged", async || misses().len() > before).await;
        assert_eq!(self.log.lines_with("secret"), [""; 0]);
        let lines = misses();
        assert_eq!(lines.len(), before + 1, "{lines:#?}");
        without_time(lines[before].split_once(" reason=").unwrap().1)
    }

    async fn told(&self, flags: &str) -> Vec<String> {
        match self.kind {
            Kind::Page => self.told_of(&format!("--url {URL} {flags}")).await,
            _ => self.told_of(&format!("--key {KEY} {flags}")).await,
        }
    }

    async fn told_of(&self, flags: &str) -> Vec<String> {
        let (code, text) = stampede(&self.redis().url(), &format!("inspect {flags}")).await;
        assert!(code < 2, "{text}");
        let reasons = text.lines().filter_map(|line| line.strip_prefix("a reason for a miss: "));
        reasons.map(without_time).collect()
    }

    async fn invalidate(&self, cache: &Cache) {
        match self.kind {
            Kind::Page => cache.invalidate_url(URL).await.unwrap(),
            _ => cache.invalidate(KEY).await.unwrap(),
        }
    }

    fn evict(&self, pattern: &str) {
        for key in self.redis().keys(pattern) {
            self.redis().run(&format!("DEL {key}"));
        }
    }
}

fn without_time(reason: &str) -> String {
    let Some((start, end)) = reason.split_once(" ago") else { return reason.to_owned() };
    format!("{} TIME ago{end}", start.rsplit_once(' ').unwrap().0)
}

/// Asserts the reason after `event`: in the tool, and in the log with and without a near copy.
async fn assert_reason(recipe: Recipe, event: impl AsyncFn(&Case, &Cache), reason: &str) {
    for kind in KINDS {
        for has_near_copy in [true, false] {
            let case = Case::new(kind).await;
            let first = case.reader(recipe, defaults);
            let second = case.reader(recipe, defaults);
            assert_eq!(case.miss(&first, recipe).await, "no entry");
            event(&case, &second.cache).await;
            assert_eq!(case.told("").await, [reason], "{kind:?}");
            let reader = if has_near_copy { &first } else { &second };
            assert_eq!(case.miss(reader, recipe).await, reason, "{kind:?} {has_near_copy}");
        }
    }
}

#[tokio::test]
async fn a_cold_key_has_no_entry_and_a_fresh_one_has_no_reason() {
    for kind in KINDS {
        let case = Case::new(kind).await;
        assert_eq!(case.told("").await, ["no entry"]);
        assert_eq!(case.miss(&case.reader(PLAIN, defaults), PLAIN).await, "no entry");
        assert_eq!(case.told("").await, [""; 0]);
    }
}

#[tokio::test]
async fn an_entry_that_is_kept_beyond_its_lifetime_has_expired() {
    let recipe = Recipe { policy: Policy::fresh_for(BRIEF).stale_if_error(HOUR), ..PLAIN };
    assert_reason(recipe, async |_, _| outlast(BRIEF).await, "expired").await;
}

#[tokio::test]
async fn only_a_near_copy_shows_that_a_dropped_entry_has_expired() {
    let recipe = Recipe { policy: Policy::fresh_for(BRIEF).stale_if_error(HOUR), ..PLAIN };
    for kind in KINDS {
        let case = Case::new(kind).await;
        let first = case.reader(recipe, defaults);
        // Redis would drop the entry at the end of its stale window, and keep the epoch for a while.
        let expire = async || {
            outlast(BRIEF).await;
            case.evict("*:entry:*");
        };
        case.miss(&first, recipe).await;
        expire().await;
        assert_eq!(case.miss(&first, recipe).await, "expired");
        expire().await;
        assert_eq!(case.told("").await, ["no entry; perhaps expired"]);
        let second = case.reader(PLAIN, defaults);
        assert_eq!(case.miss(&second, PLAIN).await, "no entry; perhaps expired");

        // The first reader's copy has expired, but the entry that it now misses has not.
        case.invalidate(&second.cache).await;
        first.cache.catch_up().await.unwrap();
        assert_eq!(case.miss(&first, recipe).await, INVALIDATED_ONCE);
    }
}

#[tokio::test]
async fn an_invalidation_by_key_or_url_is_named() {
    for kind in KINDS {
        let case = Case::new(kind).await;
        let [first, second] = [(); 2].map(|()| case.reader(PLAIN, defaults));
        case.miss(&first, PLAIN).await;
        case.invalidate(&second.cache).await;
        assert_eq!(case.miss(&first, PLAIN).await, "invalidated by key or URL");
        case.invalidate(&first.cache).await;
        assert_eq!(case.told("").await, [format!("{INVALIDATED_ONCE}, last TIME ago")]);
        assert_eq!(case.miss(&second, PLAIN).await, INVALIDATED_ONCE);
    }
}

#[tokio::test]
async fn the_tool_shows_an_entrys_tags_and_asks_for_the_version() {
    let case = Case::new(Kind::Value).await;
    case.miss(&case.reader(PLAIN, |settings| settings.version("old")), PLAIN).await;
    let (_, text) = stampede(&case.redis().url(), &format!("inspect --key {KEY}")).await;
    for expected in ["version \"old\", tags ", "\"product:7\"", "note: give --app-version"] {
        assert!(text.contains(expected), "{expected} in {text}");
    }
}

#[tokio::test]
async fn the_tag_that_was_invalidated_is_named() {
    let event = async |_: &Case, cache: &Cache| cache.invalidate_tag("product:7").await.unwrap();
    assert_reason(PLAIN, event, "invalidated by the tag \"product:7\"").await;
}

#[tokio::test]
async fn an_input_that_was_invalidated_is_a_reason() {
    let event = async |_: &Case, cache: &Cache| cache.invalidate(INPUT).await.unwrap();
    assert_reason(NESTED, event, "invalidated by an input that it was built from").await;
}

#[tokio::test]
async fn a_route_that_the_program_has_named_is_logged() {
    let case = Case::new(Kind::Value).await;
    let cache = case.world.cache().with_name("items");
    case.logged(count(&cache, KEY, &Gate::default())).await;
    assert!(case.log.lines_with("message=a miss ")[0].contains(" route=\"items\" "));
}

#[tokio::test]
async fn a_clear_is_a_reason() {
    let event = async |_: &Case, cache: &Cache| cache.clear().await.unwrap();
    assert_reason(PLAIN, event, "invalidated by a clear of the namespace").await;
}

#[tokio::test]
async fn an_eviction_is_not_blamed_on_a_write() {
    let lost = "invalidated, since redis has lost a record that it relies on";
    let unsure = "invalidated; perhaps by key or URL, or redis has lost a record";
    for (record, reason) in [("*:epoch", unsure), ("*:generation", lost), ("*:tags", lost)] {
        let case = Case::new(Kind::Value).await;
        let reader = case.reader(PLAIN, |cache| cache.near_size(0));
        case.miss(&reader, PLAIN).await;
        case.evict(record);
        assert_eq!(case.told("").await, [reason], "{record}");
        assert_eq!(case.miss(&reader, PLAIN).await, reason, "{record}");
    }
}

#[tokio::test]
async fn a_copy_that_is_marked_stale_is_a_reason() {
    let case = Case::new(Kind::Value).await;
    let reader = case.reader(PLAIN, |cache| cache.serve_marked_stale(false));
    case.miss(&reader, PLAIN).await;
    reader.cache.mark_stale(KEY).await.unwrap();
    assert_eq!(case.told("").await, ["marked stale"]);
    assert_eq!(case.miss(&reader, PLAIN).await, "marked stale");
}

#[tokio::test]
async fn the_header_that_selects_a_variant_is_named_without_its_value() {
    let case = Case::new(Kind::Page).await;
    let varied = format!("{URL}?varied");
    for (url, header) in [(&*varied, "user-agent"), (URL, "accept-language")] {
        let ask = async |value| {
            let reader = case.reader(PLAIN, defaults);
            case.logged(reader.client.get(url).header(header, value)).await
        };
        assert_eq!(ask("secret-1").await, "no entry");
        // Without a scan, a variant that has expired looks like one that never was.
        let reason = format!("no entry; perhaps another variant, selected by {header}, or expired");
        assert_eq!(ask("secret-2").await, reason);
    }
    let told = case.told_of(&format!("--url {varied}")).await;
    assert_eq!(told, ["another variant, selected by user-agent"]);
    assert_eq!(case.told("").await, ["another variant, selected by accept-language"]);
}

#[tokio::test]
async fn a_vary_index_is_no_variant() {
    let case = Case::new(Kind::Page).await;
    let reader = case.reader(PLAIN, defaults);
    reader.client.get(&format!("{URL}?varied")).header("user-agent", "secret").await;
    reader.cache.invalidate_tag("a").await.unwrap();
    let told = case.told_of(&format!("--url {URL}?varied")).await;
    assert_eq!(told, ["invalidated by the tag \"a\""]);
}

#[tokio::test]
async fn another_version_is_a_reason_until_this_one_has_an_entry() {
    for kind in KINDS {
        let case = Case::new(kind).await;
        let [old, new] = ["old", "new"].map(|name| case.reader(PLAIN, |cache| cache.version(name)));
        assert_eq!(case.miss(&old, PLAIN).await, "no entry");
        assert_eq!(
            case.told("--app-version new").await,
            ["another version; stored only by \"old\""]
        );
        assert_eq!(case.miss(&new, PLAIN).await, "no entry; perhaps another version, or expired");
        assert_eq!(case.told("--app-version new").await, [""; 0]);
        assert_eq!(case.told("").await, ["another version; stored only by \"new\", \"old\""]);

        // What has ended the entry of one version is no reason for another.
        case.invalidate(&old.cache).await;
        assert_eq!(case.miss(&new, PLAIN).await, "invalidated by key or URL");
        assert_eq!(case.told("--app-version new").await, [""; 0]);
        assert_eq!(case.told("--app-version old").await, ["invalidated by key or URL"]);
        assert_eq!(case.told("").await[1], "invalidated by key or URL (version \"old\")");
    }
}

#[tokio::test]
async fn another_shape_of_value_is_a_reason() {
    for kind in [Kind::Value, Kind::Batch] {
        let case = Case::new(kind).await;
        let older_build = case.world.cache();
        case.logged(count(&older_build, KEY, &Gate::default())).await;
        assert_eq!(case.miss(&case.reader(PLAIN, defaults), PLAIN).await, "another shape of value");
        assert_eq!(case.told("").await, ["another shape of value"]);
    }
}

#[tokio::test]
async fn junk_and_a_dead_redis_are_not_taken_for_an_absent_entry() {
    let mut case = Case::new(Kind::Value).await;
    let reader = case.reader(PLAIN, |cache| cache.near_size(0));
    case.miss(&reader, PLAIN).await;
    case.redis().run(&format!("SET {} junk", case.redis().keys("*:entry:*")[0]));
    assert_eq!(case.miss(&reader, PLAIN).await, "the entry could not be read or confirmed");
    case.world.redis.as_mut().unwrap().process.kill();
    let gate = Gate::default();
    assert_eq!(case.logged(count(&reader.cache, KEY, &gate)).await, "redis did not answer");
}

#[tokio::test]
async fn a_cluster_and_the_memory_store_give_the_same_reasons() {
    let cluster = Cluster::start().await;
    for store in [Redis::patient_store(&cluster.url()), tower_stampede::Store::memory()] {
        let cache = Cache::new(&store, "test").unwrap();
        let reasons = async || -> Vec<_> {
            cache.explain_miss(KEY).await.unwrap().iter().map(|it| without_time(it)).collect()
        };
        let gate = Gate::default();
        assert_eq!(reasons().await, ["no entry"]);
        count_tagged(&cache, KEY, &TAGS, &gate).await;
        cache.invalidate_tag("d").await.unwrap();
        assert_eq!(reasons().await, ["invalidated by the tag \"d\""]);
        cache.clear().await.unwrap();
        assert_eq!(reasons().await, ["invalidated by a clear of the namespace"]);
        cache.invalidate(KEY).await.unwrap();
        assert_eq!(reasons().await, [format!("{INVALIDATED_ONCE}, last TIME ago")]);
    }
}

#[tokio::test]
async fn a_tag_that_was_inherited_from_an_input_is_named() {
    let event = async |_: &Case, cache: &Cache| cache.invalidate_tag("stock:7").await.unwrap();
    assert_reason(NESTED, event, "invalidated by the tag \"stock:7\"").await;
}

#[tokio::test]
async fn a_miss_of_get_has_a_reason() {
    let case = Case::new(Kind::Value).await;
    let cache = case.world.cache();
    assert_eq!(case.logged(cache.get::<usize>(KEY)).await, "no entry");
    case.logged(count_tagged(&cache, KEY, &TAGS, &Gate::default())).await;
    assert_eq!(case.logged(cache.get::<String>(KEY)).await, "another shape of value");
    cache.invalidate_tag("b").await.unwrap();
    assert_eq!(case.logged(cache.get::<usize>(KEY)).await, "invalidated by the tag \"b\"");
}
