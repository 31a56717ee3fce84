//! Builds with different versions, which share a namespace.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::extract::Request;
use axum::response::IntoResponse;
use futures_util::future::{join, join_all};
use tower_stampede::{Cache, CacheBuilder, Computed, Invalidations, Lock, Store};

use crate::cli::stampede;
use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Page,
    Value,
    Batch,
}

const KINDS: [Kind; 3] = [Kind::Page, Kind::Value, Kind::Batch];

/// What all builds share.
struct Service {
    /// `None` for the memory store.
    url: Option<String>,
    memory: Store,
    namespace: &'static str,
    /// The database's one row.
    row: Arc<AtomicUsize>,
    /// All computes pass it.
    origin: Gate,
}

/// One process. Each answer is its version and the row, and has the tag `row`.
struct Build {
    cache: Cache,
    client: Client,
    template: Template,
    _server: Server,
}

#[derive(Clone)]
struct Template {
    version: String,
    row: Arc<AtomicUsize>,
    origin: Gate,
}

impl Template {
    async fn render(&self) -> String {
        let text = format!("{} {}", self.version, self.row.load(SeqCst));
        self.origin.pass().await;
        text
    }

    async fn page(self, request: Request) -> axum::response::Response {
        let text = self.render().await;
        let head = request.into_parts().0;
        match head.uri.path() {
            "/unchanged" => "the same in every build".into_response(),
            "/varied" => {
                let text = format!("{text} {}", header_of(&head, "user-agent"));
                ([("vary", "user-agent")], text).into_response()
            }
            _ => ([("cache-groups", "\"row\"")], text).into_response(),
        }
    }
}

impl Service {
    fn new(url: Option<String>, namespace: &'static str) -> Self {
        Self {
            url,
            memory: Store::memory(),
            namespace,
            row: Arc::default(),
            origin: Gate::default(),
        }
    }

    fn deploy(&self, version: &str) -> Build {
        self.deploy_with(version, defaults)
    }

    /// The version `none` is a build without the setting.
    fn deploy_with(&self, version: &str, settings: fn(CacheBuilder) -> CacheBuilder) -> Build {
        let store = self.url.as_deref().map_or(self.memory.clone(), Redis::patient_store);
        let mut builder = settings(Cache::builder(&store, self.namespace));
        if version != "none" {
            builder = builder.version(version);
        }
        let cache = builder.build().unwrap();
        let template = Template {
            version: version.into(),
            row: self.row.clone(),
            origin: self.origin.clone(),
        };
        let page = template.clone();
        let pages = Router::new().fallback(move |request: Request| page.clone().page(request));
        let server = Server::start(pages.layer(Site::layer(&cache).generate_etags(true)));
        Build { cache, client: server.client(Default::default()), template, _server: server }
    }

    fn write(&self) -> usize {
        self.row.fetch_add(1, SeqCst) + 1
    }
}

impl Build {
    async fn read(&self, kind: Kind, name: &str) -> String {
        let template = self.template.clone();
        let key = format!("{kind:?}:{name}");
        match kind {
            Kind::Page => self.client.get(&format!("/{name}")).await.text().to_owned(),
            Kind::Value => {
                let compute = async move || {
                    Ok::<_, ()>(Computed::new(LASTING, template.render().await).tag("row"))
                };
                self.cache.get_or_compute_with(&key, compute).await.unwrap()
            }
            Kind::Batch => {
                let load = move |keys: Vec<String>| {
                    let template = template.clone();
                    async move {
                        let text = template.render().await;
                        let value = |key| (key, Computed::new(LASTING, text.clone()).tag("row"));
                        Ok::<Vec<_>, ()>(keys.into_iter().map(value).collect())
                    }
                };
                let mut values = self.cache.get_or_compute_many_with([&key], load).await.unwrap();
                values.remove(&key).unwrap()
            }
        }
    }

    /// Asserts that the page, the value and the batch are this build's own, and show this row.
    async fn assert_shows(&self, name: &str, row: usize) {
        self.cache.catch_up().await.unwrap();
        for kind in KINDS {
            let expected = format!("{} {row}", self.template.version);
            assert_eq!(self.read(kind, name).await, expected, "{kind:?} {name}");
        }
    }
}

fn by_name(name: &str) -> Invalidations {
    let keys = Invalidations::new().key(format!("Value:{name}")).key(format!("Batch:{name}"));
    keys.url(format!("http://shop.example/{name}"))
}

async fn each_version_computes_once_in_its_fleet_and_serves_only_its_own(service: Service) {
    let builds =
        ["old", "old", "new", "new", "none", "none"].map(|version| service.deploy(version));
    let caches = builds.each_ref().map(|build| build.cache.clone());
    for kind in KINDS {
        let before = service.origin.calls();
        service.origin.close();
        let herd = join_all(builds.iter().chain(&builds).map(async |build| {
            assert_eq!(build.read(kind, "a").await, format!("{} 0", build.template.version));
        }));
        let release = async {
            // No version waits for the lease of another.
            service.origin.reached(before + 3).await;
            until_waiting(&caches, 9).await;
            service.origin.open();
        };
        join(herd, release).await;
        assert_eq!(service.origin.calls(), before + 3, "{kind:?}");
    }
    for build in &builds {
        build.assert_shows("a", 0).await;
    }
    assert_eq!(service.origin.calls(), 9);
}

async fn a_write_of_any_version_reaches_all(service: Service) {
    let builds = ["old", "new", "none"].map(|version| service.deploy(version));
    let assert_all_show = async |row| {
        for build in &builds {
            build.assert_shows("a", row).await;
        }
    };
    assert_all_show(0).await;
    for Build { cache, client, .. } in &builds {
        let row = service.write();
        cache.invalidate_all(by_name("a")).await.unwrap();
        assert_all_show(row).await;

        let row = service.write();
        cache.invalidate_tag("row").await.unwrap();
        assert_all_show(row).await;

        let row = service.write();
        cache.clear().await.unwrap();
        assert_all_show(row).await;

        let row = service.write();
        client.get("/a").method("PUT").await;
        cache.invalidate_all(Invalidations::new().key("Value:a").key("Batch:a")).await.unwrap();
        assert_all_show(row).await;
    }
}

async fn a_soft_invalidation_refreshes_all_versions(service: Service) {
    let [old, new] = ["old", "new"].map(|version| service.deploy(version));
    old.assert_shows("a", 0).await;
    service.write();
    new.cache.mark_tag_stale("row").await.unwrap();
    old.cache.catch_up().await.unwrap();
    for kind in KINDS {
        assert_eq!(old.read(kind, "a").await, "old 0");
        until("it is refreshed", async || old.read(kind, "a").await == "old 1").await;
    }
}

async fn a_write_voids_the_running_compute_of_another_version(service: Service) {
    let [old, new] = ["old", "new"].map(|version| service.deploy(version));
    service.origin.close();
    let write = async {
        service.origin.reached(3).await;
        service.write();
        new.cache.invalidate_all(by_name("a")).await.unwrap();
        service.origin.open();
    };
    join(join_all(KINDS.map(|kind| old.read(kind, "a"))), write).await;
    service.deploy("old").assert_shows("a", 1).await;
}

async fn a_set_invalidates_the_value_of_the_others(service: Service) {
    let builds = ["old", "new", "none"].map(|version| service.deploy(version));
    for (setter, other) in [(0, 1), (1, 2), (2, 0)] {
        let [setter, other] = [&builds[setter], &builds[other]];
        for kind in [Kind::Value, Kind::Batch] {
            let key = format!("{kind:?}:a");
            other.read(kind, "a").await;
            let row = service.write();
            setter.cache.set(&key, LASTING, "set".to_owned()).await.unwrap();
            other.cache.catch_up().await.unwrap();
            assert_eq!(other.cache.get::<String>(&key).await, None);
            assert_eq!(other.read(kind, "a").await, format!("{} {row}", other.template.version));
            let restarted = service.deploy(&setter.template.version);
            // On a cluster the `set`'s message could otherwise arrive during the read, and void it.
            restarted.cache.catch_up().await.unwrap();
            assert_eq!(restarted.read(kind, "a").await, "set");
        }
    }
}

async fn a_rollback_hits_the_entries_that_no_write_has_ended(service: Service) {
    let old = service.deploy("old");
    old.assert_shows("kept", 0).await;
    old.assert_shows("written", 0).await;
    old.cache.shutdown(PATIENCE).await;

    let new = service.deploy("new");
    service.write();
    new.cache.invalidate_all(by_name("written")).await.unwrap();
    new.assert_shows("kept", 1).await;
    new.assert_shows("written", 1).await;
    new.cache.shutdown(PATIENCE).await;

    let old = service.deploy("old");
    old.assert_shows("kept", 0).await;
    old.assert_shows("written", 1).await;
}

async fn all_versions_keep_to_one_limit(service: Service) {
    let builds = ["old", "new"].map(|it| service.deploy_with(it, |cache| cache.max_recomputes(2)));
    let caches = builds.each_ref().map(|build| build.cache.clone());
    service.origin.close();
    let each_kind = |build| KINDS.map(|kind| Build::read(build, kind, "a"));
    let release = async {
        service.origin.reached(2).await;
        until_waiting(&caches, 4).await;
        service.origin.open();
    };
    join(join_all(builds.iter().flat_map(each_kind)), release).await;
    assert_eq!((service.origin.calls(), service.origin.peak()), (6, 2));
}

async fn dead_versions_push_out_no_variant(service: Service) {
    let deploy = |version: &str| service.deploy_with(version, |it| it.max_variants(2).near_size(0));
    let assert_outcome = async |version: &str, outcome| {
        let build = deploy(version);
        for agent in ["a", "b"] {
            let reply = build.client.get("/varied").header("user-agent", agent).await;
            assert_eq!(reply.text(), format!("{version} 0 {agent}"));
            assert_eq!(reply.outcome(), outcome, "{version} {agent}");
        }
    };
    for version in 0..20 {
        assert_outcome(&version.to_string(), "fwd=miss; stored").await;
    }
    assert_outcome("19", "hit").await;
    assert_outcome("0", "hit").await;
}

async fn a_generated_etag_survives_a_deploy_that_leaves_the_page_alone(service: Service) {
    let [old, new] = ["old", "new"].map(|version| service.deploy(version));
    for (path, status) in [("/unchanged", 304), ("/changed", 200)] {
        old.client.get(path).await;
        let hit = old.client.get(path).await;
        assert_ne!(hit.header("etag"), "");
        for turn in ["the miss", "a hit"] {
            let reply = new.client.get(path).header("if-none-match", hit.header("etag")).await;
            assert_eq!(reply.status, status, "{path}, {turn}");
        }
    }
}

async fn a_write_of_an_input_reaches_what_another_version_built_from_it(service: Service) {
    let [old, new] = ["old", "new"].map(|version| Arc::new(service.deploy(version)));
    let outer = async |build: &Arc<Build>| {
        build.cache.catch_up().await.unwrap();
        let inner = build.clone();
        let compute = async move || Ok::<_, ()>(inner.read(Kind::Value, "a").await);
        build.cache.get_or_compute("outer", LASTING, compute).await.unwrap()
    };
    assert_eq!([outer(&old).await, outer(&new).await], ["old 0", "new 0"]);
    service.write();
    new.cache.invalidate("Value:a").await.unwrap();
    assert_eq!([outer(&old).await, outer(&new).await], ["old 1", "new 1"]);
    service.write();
    new.cache.invalidate_tag("row").await.unwrap();
    assert_eq!([outer(&old).await, outer(&new).await], ["old 2", "new 2"]);
    service.write();
    new.cache.set("Value:a", LASTING, "set".to_owned()).await.unwrap();
    assert_eq!([outer(&old).await, outer(&new).await], ["old 3", "set"]);
}

async fn a_purge_covers_each_spelling_and_variant_of_each_version(service: Service) {
    let builds = ["old", "new"].map(|version| service.deploy(version));
    let assert_all_show = async |row| {
        for Build { cache, client, template, .. } in &builds {
            cache.catch_up().await.unwrap();
            let version = &template.version;
            for path in ["/a~b", "/a%7Eb", "/%61~b"] {
                assert_eq!(client.get(path).await.text(), format!("{version} {row}"), "{path}");
            }
            for (agent, language) in [("a", "de"), ("b", "de"), ("a", "fr")] {
                let ask = client.get("/varied").header("user-agent", agent);
                let reply = ask.header("accept-language", language).await;
                assert_eq!(reply.text(), format!("{version} {row} {agent}"));
            }
        }
    };
    assert_all_show(0).await;
    service.write();
    assert_all_show(0).await;
    for url in ["http://shop.example/a%7eb", "http://shop.example/varied"] {
        builds[1].cache.invalidate_url(url).await.unwrap();
    }
    assert_all_show(1).await;
}

async fn versions_share_their_locks(service: Service) {
    let [old, new] = ["old", "new"].map(|version| service.deploy(version));
    let _guard = Lock::new(old.cache.store(), "room").lease(HOUR).acquire().await.unwrap();
    assert!(Lock::new(new.cache.store(), "room").try_acquire().await.unwrap().is_none());
}

async fn the_tool_purges_all_versions(url: String) {
    let service = Service::new(Some(url.clone()), "test");
    let builds = ["old", "new", "none"].map(|version| service.deploy(version));
    let assert_all_show = async |row| {
        for build in &builds {
            build.assert_shows("a", row).await;
        }
    };
    assert_all_show(0).await;
    let by_name = "invalidate --url http://shop.example/a --key Value:a --key Batch:a";
    for (words, counts) in [(by_name, 3), ("invalidate --tag row", 0), ("clear", 0)] {
        let row = service.write();
        let (code, text) = stampede(&url, words).await;
        assert_eq!((code, text.matches("3 variants were stored").count()), (0, counts), "{text}");
        assert_all_show(row).await;
    }
    // The entries of a version stay in Redis after a purge, and must not count again.
    stampede(&url, by_name).await;
    let (_, text) = stampede(&url, by_name).await;
    assert_eq!(text.matches("nothing was stored").count(), 3, "{text}");
}

/// A cluster is slow to start, so one runs all cases, each in a namespace of its own.
macro_rules! on_each_store {
    ($($case:ident),+ $(,)?) => {
        $(mod $case {
            use super::*;

            #[tokio::test]
            async fn memory() {
                Box::pin(super::$case(Service::new(None, "test"))).await;
            }

            #[tokio::test]
            async fn redis() {
                let redis = Redis::start().await;
                Box::pin(super::$case(Service::new(Some(redis.url()), "test"))).await;
            }
        })+

        #[tokio::test]
        async fn each_case_holds_in_a_cluster() {
            let cluster = Cluster::start().await;
            $(Box::pin($case(Service::new(Some(cluster.url()), stringify!($case)))).await;)+
            Box::pin(the_tool_purges_all_versions(cluster.url())).await;
        }
    };
}

on_each_store!(
    each_version_computes_once_in_its_fleet_and_serves_only_its_own,
    a_write_of_any_version_reaches_all,
    a_soft_invalidation_refreshes_all_versions,
    a_write_voids_the_running_compute_of_another_version,
    a_set_invalidates_the_value_of_the_others,
    a_rollback_hits_the_entries_that_no_write_has_ended,
    all_versions_keep_to_one_limit,
    dead_versions_push_out_no_variant,
    a_generated_etag_survives_a_deploy_that_leaves_the_page_alone,
    a_write_of_an_input_reaches_what_another_version_built_from_it,
    a_purge_covers_each_spelling_and_variant_of_each_version,
    versions_share_their_locks,
);

#[tokio::test]
async fn the_tool_purges_all_versions_on_one_server() {
    let redis = Redis::start().await;
    the_tool_purges_all_versions(redis.url()).await;
}

#[tokio::test]
async fn an_invalidation_costs_no_more_after_twenty_deploys() {
    let redis = Redis::start().await;
    let service = Service::new(Some(redis.url()), "test");
    let writer = service.deploy("writer");
    let mut costs = Vec::new();
    for deploys in [1, 20] {
        for version in 0..deploys {
            let build = service.deploy(&version.to_string());
            build.assert_shows("a", 0).await;
            build.cache.shutdown(PATIENCE).await;
        }
        let commands = redis.monitor();
        writer.cache.invalidate_all(by_name("a").tag("row")).await.unwrap();
        let commands = commands();
        let is_of_resource = |line: &&String| line.contains(" lua]") && line.contains(":epoch");
        let unlinks = commands.iter().filter(is_of_resource).filter(|it| it.contains("UNLINK"));
        costs.push(unlinks.map(|line| line.matches("stampede:1:").count()).sum::<usize>());
        assert!(!commands.iter().any(|line| line.contains("\"SCAN\"")));
    }
    assert_eq!(costs, [6, 6], "an epoch and a plain entry for each of three resources");
}
