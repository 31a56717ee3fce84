//! Many cold keys at once, through the proxy example.

use crate::contender::{Contender, Four, Kind::Proxy};
use crate::support::{Redis, Relay, Upstream, ms, secs};
use crate::traffic::{Answer, at_once, count_commands, outcome, paced};
use crate::{heading, row};

pub async fn run() {
    heading(&["Load", "Origin calls", "Most at once", "Answers", "Redis"]);
    avalanche("32").await;
    avalanche("auto").await;
    long_waits().await;
    distant_cap().await;
}

async fn avalanche(cap: &str) {
    let (_redis, four) = Four::with_redis(Proxy, &format!("--max-recomputes {cap}")).await;
    four.origin.set_delay(ms(10));
    let answers = at_once(10_000, |key| four.client(key).get(&format!("/{key}"))).await;
    let label = format!("10,000 keys of 10 ms on 4 processes, cap {cap}");
    report(&label, &four.origin, &answers, warnings(&four.members));
}

async fn long_waits() {
    let (redis, four) = Four::with_redis(Proxy, "").await;
    four.origin.set_delay(secs(5));
    let commands = count_commands(&redis);
    let answers = at_once(4000, |index| four.client(index).get(&format!("/{}", index / 4))).await;
    let [sent, all] = commands();
    let note = format!("{sent} commands, {all} with those in scripts, {}", warnings(&four.members));
    report("1,000 keys of 5 s, each wanted by 4 processes", &four.origin, &answers, note);
}

async fn distant_cap() {
    let (redis, origin) = (Redis::start().await, Upstream::start());
    let relay = Relay::to(redis.port, ms(30), 1000);
    let (upstream, flags) = (Some(origin.server.address), "--max-recomputes 500 --wait 5s");
    let proxy = Contender::start(Proxy, &relay.url(), upstream, "0,1", flags).await;
    proxy.client.get("/warm-up").await;
    origin.set_delay(ms(20));
    let answers = paced(1000, secs(5), |key| proxy.client.get(&format!("/{key}"))).await;
    let label = "200 keys of 20 ms a second on 1 process, cap 500, Redis 30 ms away";
    report(label, &origin, &answers, warnings(&[proxy]));
}

fn warnings(members: &[Contender]) -> String {
    let logs: String = members.iter().map(|member| member.process.output()).collect();
    let warnings: Vec<_> = logs.lines().filter(|line| line.contains(" WARN ")).collect();
    warnings.iter().take(5).for_each(|line| eprintln!("  {line}"));
    format!("{} warnings", warnings.len())
}

fn report(label: &str, origin: &Upstream, answers: &[Option<Answer>], note: String) {
    // The first call was the warm-up.
    let (calls, peak) = (origin.gate.calls() - 1, origin.gate.peak());
    row(label, [calls.to_string(), peak.to_string(), outcome(answers), note]);
}
