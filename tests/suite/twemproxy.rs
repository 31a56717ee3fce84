//! Three servers behind twemproxy, which has no messages and sends a script to its first key's shard.

use std::process::Command;

use futures_util::future::join_all;
use tower_stampede::{Cache, Store};

use crate::cli::stampede;
use crate::support::*;

#[tokio::test]
#[ignore = "needs nutcracker"]
async fn a_fleet_is_protected_and_invalidated_through_twemproxy() {
    let shards = join_all([(); 3].map(|()| Redis::start())).await;
    let port = free_port();
    let folder = tempfile::tempdir().unwrap();
    let servers = shards.iter().map(|shard| format!("127.0.0.1:{}:1", shard.port));
    let servers: String = servers.map(|server| format!("   - {server}\n")).collect();
    let pool = format!("listen: 127.0.0.1:{port}\n  redis: true\n  hash_tag: \"{{}}\"");
    let file = folder.path().join("pool.yml");
    std::fs::write(&file, format!("pool:\n  {pool}\n  servers:\n{servers}")).unwrap();
    let mut command = Command::new("nutcracker");
    command.args(["-a", "127.0.0.1", "-s", &free_port().to_string(), "-c"]).arg(file);
    let _twemproxy = Process::spawn(&mut command);
    let url = format!("redis://127.0.0.1:{port}");
    let caches = [(); 2].map(|()| {
        Cache::builder(&Redis::patient_store(&url), "test").near_size(0).build().unwrap()
    });
    for store in caches.iter().map(Cache::store) {
        until("it is up", async || Store::check(store).await.is_ok()).await;
    }

    let gate = Gate::default();
    let herd = async || {
        let ask = |index: usize| {
            count_tagged(&caches[index % 2], &(index / 4).to_string(), &["row"], &gate)
        };
        join_all((0..80).map(ask)).await;
        gate.calls()
    };
    assert_eq!((herd().await, herd().await), (20, 20));
    caches[0].invalidate_tag("row").await.unwrap();
    assert_eq!((herd().await, herd().await), (40, 40));
    caches[0].clear().await.unwrap();
    assert_eq!((herd().await, herd().await), (60, 60));

    assert!(caches[0].diagnose().await.unwrap().missing.contains(&"SCAN".to_owned()));
    assert!(!caches[0].stats().degraded);
    let (code, text) = stampede(&url, "invalidate --key 7").await;
    assert!(code == 0 && text.contains("SCAN failed"), "{text}");
    assert_eq!(herd().await, 61);
}
