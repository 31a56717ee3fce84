//! The command-line tool: looks into a cache, purges it, and checks its Redis.

use std::error::Error;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{Args, Parser, Subcommand};
use humantime_serde::re::humantime::parse_duration;
use tower_stampede::{Cache, Diagnosis, EntryState, Inspection, Invalidations, StoreBuilder};

/// Looks into a tower-stampede cache, purges it, and checks its Redis.
///
/// Exits with 1 if `inspect` finds nothing stored, and with 2 after an error.
#[derive(Parser)]
#[command(name = "stampede", version)]
struct Flags {
    /// The URL that the service uses, such as redis://127.0.0.1
    #[arg(long, value_name = "URL", env = "STAMPEDE_REDIS", hide_env_values = true)]
    redis: String,
    #[arg(long, value_name = "NS", env = "STAMPEDE_NAMESPACE")]
    namespace: String,
    #[arg(long, value_name = "TIME", global = true, hide = true, value_parser = parse_duration)]
    replica_lag: Option<Duration>,
    #[command(flatten)]
    connection: Connection,
    #[command(subcommand)]
    command: Command,
}

/// These have the names of the store's fields in a configuration.
#[derive(Args, serde::Serialize)]
struct Connection {
    /// How long Redis may be silent
    #[arg(long, value_name = "TIME", default_value = "2s")]
    redis_timeout: String,
    /// Holds the password, in place of the URL
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// The authorities to trust, in place of the system's
    #[arg(long, value_name = "PEM")]
    root_certificates_file: Option<PathBuf>,
    #[arg(long, value_name = "PEM")]
    client_certificate_file: Option<PathBuf>,
    #[arg(long, value_name = "PEM")]
    client_key_file: Option<PathBuf>,
    /// The name to expect in the servers' certificates
    #[arg(long, value_name = "NAME")]
    tls_server_name: Option<String>,
    #[arg(long)]
    danger_accept_invalid_hostnames: bool,
    #[arg(long)]
    danger_accept_invalid_certificates: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Shows each variant of a URL or key, and why a request for it may be a miss
    #[command(group = clap::ArgGroup::new("what").required(true))]
    Inspect {
        /// With the host that the service sees
        #[arg(long, group = "what")]
        url: Option<String>,
        #[arg(long, group = "what")]
        key: Option<String>,
        /// The service's `version`; an entry of any other is listed, but does not count as stored
        #[arg(long, value_name = "TEXT")]
        app_version: Option<String>,
        /// Prints the variants as a JSON list, and the reasons for a miss to stderr
        #[arg(long)]
        json: bool,
    },
    /// Invalidates URLs, keys and tags
    Invalidate {
        /// Only marks them stale, so that they are served while one refresh runs
        #[arg(long)]
        soft: bool,
        #[command(flatten)]
        targets: Targets,
    },
    /// Invalidates the whole namespace
    Clear,
    /// Tries every command and channel that the crate needs
    Check,
    /// Shows the limit that adaptive_recomputes has found, and each route's usual duration
    Limit,
}

#[derive(Args)]
#[group(required = true)]
struct Targets {
    /// With the host that the service sees
    #[arg(long)]
    url: Vec<String>,
    #[arg(long)]
    key: Vec<String>,
    #[arg(long)]
    tag: Vec<String>,
}

/// The lines to print, and the exit code.
type Report = Result<(Vec<String>, u8), Box<dyn Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let flags = Flags::try_parse().unwrap_or_else(|error| match error.kind() {
        // clap would quote the argument, which may be a URL with its password.
        ErrorKind::UnknownArgument | ErrorKind::InvalidSubcommand
            if error.to_string().contains("://") =>
        {
            clap::Error::raw(error.kind(), "a URL needs --redis or --url in front of it\n").exit()
        }
        _ => error.exit(),
    });
    match run(flags).await {
        Ok((lines, code)) => {
            // The reader of a pipe may have left, which is no error.
            let _ = writeln!(std::io::stdout(), "{}", lines.join("\n"));
            code.into()
        }
        Err(error) => {
            eprintln!("error: {error}");
            2.into()
        }
    }
}

async fn run(flags: Flags) -> Report {
    let mut settings = serde_json::to_value(&flags.connection)?;
    settings["url"] = flags.redis.into();
    let store = serde_json::from_value::<StoreBuilder>(settings)?.build()?;
    let mut cache = Cache::builder(&store, &flags.namespace).near_size(0);
    if let Some(lag) = flags.replica_lag {
        cache = cache.replica_lag(lag);
    }
    if let Command::Inspect { app_version: Some(version), .. } = &flags.command {
        cache = cache.version(version);
    }
    let cache = cache.build()?;
    // A purge is urgent, and this warning may scan all of Redis.
    if !matches!(flags.command, Command::Invalidate { .. } | Command::Clear) {
        warn_if_empty(&cache, &flags.namespace).await;
    }
    match flags.command {
        Command::Inspect { url, key, app_version, json } => {
            let version = app_version.as_deref().map(str::trim);
            inspect(&cache, url, &key.unwrap_or_default(), version, json).await
        }
        Command::Invalidate { soft, targets } => {
            invalidate(&cache, &flags.namespace, soft, targets).await
        }
        Command::Clear => {
            cache.clear().await?;
            warn_if_empty(&cache, &flags.namespace).await;
            Ok((vec![format!("cleared the namespace {}", flags.namespace)], 0))
        }
        Command::Check => check(&cache).await,
        Command::Limit => {
            let lines = describe_limit(&cache.diagnose().await?);
            let none = || vec!["the namespace has no adaptive limit".to_owned()];
            Ok((lines.unwrap_or_else(none), 0))
        }
    }
}

async fn inspect(
    cache: &Cache,
    url: Option<String>,
    key: &str,
    version: Option<&str>,
    json: bool,
) -> Report {
    let found = match &url {
        Some(url) => cache.inspect_url(url).await?,
        None => cache.inspect(key).await?,
    };
    let reasons = match &url {
        Some(url) => cache.explain_miss_of_url(url).await?,
        None => cache.explain_miss(key).await?,
    };
    let mut reasons: Vec<_> =
        reasons.iter().map(|reason| format!("a reason for a miss: {reason}")).collect();
    if version.is_none() && found.iter().any(|variant| variant.version.is_some()) {
        reasons.push("note: give --app-version for the reasons of one version".to_owned());
    }
    let code = u8::from(!found.iter().any(|variant| is_stored(variant, version)));
    if json {
        for reason in reasons {
            eprintln!("{reason}");
        }
        return Ok((vec![serde_json::to_string_pretty(&found)?], code));
    }
    let mut lines = describe(&found);
    lines.extend(reasons);
    Ok((lines, code))
}

/// Every command succeeds on a misspelt namespace. If Redis fails, the command itself will say so.
async fn warn_if_empty(cache: &Cache, namespace: &str) {
    let Ok(Diagnosis { other_namespaces: Some(others), .. }) = cache.diagnose().await else {
        return;
    };
    let others = if others.is_empty() {
        "nor has any other".to_owned()
    } else {
        format!("these have: {}", others.join(", "))
    };
    eprintln!("warning: the namespace {namespace} has no keys; {others}");
}

/// Without a `version`, the entry of any version counts.
fn is_stored(variant: &Inspection, version: Option<&str>) -> bool {
    variant.state != EntryState::Missing
        && (version.is_none() || variant.version.as_deref() == version)
}

fn describe(all: &[Inspection]) -> Vec<String> {
    let seconds = |time: Duration| format!("{:.1}s", time.as_secs_f64());
    let line = |found: &Inspection| {
        let entry = match found.state {
            EntryState::Missing => "not stored".to_owned(),
            state => {
                let [age, fresh_for, kept_for] =
                    [found.age, found.fresh_for, found.kept_for].map(seconds);
                let state = format!("{state:?}").to_lowercase();
                format!(
                    "{state}, age {age}, fresh for {fresh_for}, kept for {kept_for}, {} bytes",
                    found.size
                )
            }
        };
        let lease = found
            .lease_holder
            .as_ref()
            .map_or("no lease".to_owned(), |holder| format!("lease held by {holder}"));
        let mut line = format!("{}  {entry}, {lease}", found.variant);
        if let Some(version) = &found.version {
            line += &format!(", version {version:?}");
        }
        if !found.tags.is_empty() {
            line += &format!(", tags {}", found.tags.join(" "));
        }
        line
    };
    if all.is_empty() {
        vec!["nothing is stored".to_owned()]
    } else {
        all.iter().map(line).collect()
    }
}

async fn invalidate(cache: &Cache, namespace: &str, soft: bool, targets: Targets) -> Report {
    let mut all = Invalidations::new();
    let mut names = Vec::new();
    for (index, url) in targets.url.into_iter().enumerate() {
        // A URL may hold a login, which is not printed.
        let shown = if url.contains('@') { format!("number {}", index + 1) } else { url.clone() };
        names.push(format!("url {shown}"));
        all = if soft { all.stale_url(url) } else { all.url(url) };
    }
    for key in targets.key {
        names.push(format!("key {key}"));
        all = if soft { all.stale_key(key) } else { all.key(key) };
    }
    for tag in &targets.tag {
        all = if soft { all.stale_tag(tag) } else { all.tag(tag) };
    }
    let counts = cache.invalidate_and_count(all).await?;
    // The purge may have removed the namespace's last keys.
    if !counts.iter().any(|count| matches!(count, Ok(1..))) {
        warn_if_empty(cache, namespace).await;
    }

    let done = if soft { "marked stale" } else { "invalidated" };
    let mut lines = Vec::new();
    for (name, count) in names.iter().zip(counts) {
        let held = match count {
            Ok(0) => "nothing was stored".to_owned(),
            Ok(1) => "1 variant was stored".to_owned(),
            Ok(variants) => format!("{variants} variants were stored"),
            Err(error) => format!("cannot tell what was stored ({error})"),
        };
        lines.push(format!("{done} {name}: {held}"));
    }
    lines.extend(targets.tag.iter().map(|tag| format!("{done} tag {tag}")));
    Ok((lines, 0))
}

/// What an eviction policy does to the cache, unless it is safe.
fn harm_of(policy: &str) -> Option<&'static str> {
    match policy.rsplit('-').next()? {
        "ttl" | "random" | "lfu" => Some("evicts leases, so herds get through"),
        "lrm" => Some("evicts records that are only read, so the whole namespace goes cold"),
        _ => None,
    }
}

fn describe_limit(found: &Diagnosis) -> Option<Vec<String>> {
    let mut lines = vec![format!("limit: {} computes at once", found.recompute_limit?)];
    for (route, usual) in &found.usual_durations {
        let millis = usual.as_secs_f64() * 1000.0;
        lines.push(format!("usual duration of {}: {millis:.1} ms", route.escape_debug()));
    }
    Some(lines)
}

async fn check(cache: &Cache) -> Report {
    let found = cache.diagnose().await?;
    let known =
        |text: &Option<String>| text.clone().unwrap_or("unknown, since INFO is refused".to_owned());
    let mut lines = vec![
        format!("version: {}", known(&found.version)),
        format!("round trip: {:.2} ms", found.round_trip.as_secs_f64() * 1000.0),
        format!("eviction policy: {}", known(&found.eviction_policy)),
    ];
    for policy in found.eviction_policy.iter().flat_map(|all| all.split(", ")) {
        if let Some(harm) = harm_of(policy) {
            lines.push(format!("warning: {policy} {harm}; use allkeys-lru or noeviction"));
        }
    }
    if !found.missing.is_empty() {
        return Err(
            format!("redis refuses {}\n{}", found.missing.join(", "), lines.join("\n")).into()
        );
    }
    lines.extend(describe_limit(&found).unwrap_or_default());
    let verdict = match found.version {
        Some(_) => "every command and channel works",
        None => "warning: redis refuses INFO, which shows a failover; all else works",
    };
    lines.push(verdict.to_owned());
    Ok((lines, 0))
}

#[cfg(test)]
mod tests {
    /// Only Redis 8.6 and later can be given this policy.
    #[test]
    fn an_lrm_policy_is_harmful() {
        assert!(super::harm_of("allkeys-lrm").is_some());
        assert!(super::harm_of("volatile-lrm").is_some());
    }
}
