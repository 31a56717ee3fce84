//! Reads a Redis URL. No error quotes it, since any part of a mistyped one may be the password.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use url::Url;

use super::login::Login;
use crate::error::Error;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Endpoint {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Topology {
    Single,
    Cluster,
    Sentinel { name: String },
}

#[derive(Clone, PartialEq, Eq)]
#[cfg_attr(test, derive(Debug))]
pub(super) struct Address {
    pub topology: Topology,
    /// The server, the cluster's seeds, or the sentinels. Never empty.
    pub nodes: Vec<Endpoint>,
    pub tls: bool,
    /// The URL ends in `#insecure`.
    pub insecure: bool,
    pub database: u32,
    pub login: Login,
    pub sentinel_login: Login,
}

fn invalid(reason: impl std::fmt::Display) -> Error {
    Error::invalid("url", reason)
}

impl Address {
    pub(super) fn parse(text: &str) -> Result<Self, Error> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let (scheme, rest) =
            text.split_once("://").ok_or_else(|| invalid("must start like `redis://`"))?;
        let scheme = scheme.to_ascii_lowercase();
        let (protocol, kind) = match scheme.split_once('+') {
            Some(parts) => parts,
            None if scheme == "unix" => ("redis", "unix"),
            None => (&*scheme, ""),
        };
        let tls = match (protocol, kind) {
            ("redis" | "valkey", "" | "unix" | "cluster" | "sentinel") => false,
            ("rediss" | "valkeys", "" | "cluster" | "sentinel") => true,
            _ => {
                return Err(invalid(
                    "the scheme must be `redis`, `rediss`, `valkey` or `valkeys`, alone or with \
                     `+cluster` or `+sentinel`; or `unix`, `redis+unix` or `memory`",
                ));
            }
        };

        // A list of hosts is no URL, so it is taken out, and the library reads the rest.
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        if kind != "unix" || !hosts.is_empty() {
            check_end_of_hosts(hosts, tail)?;
        }
        let url = Url::parse(&format!("redis://{login}@host{tail}")).map_err(invalid)?;
        let insecure = url.fragment().is_some_and(|word| word.eq_ignore_ascii_case("insecure"));
        if url.fragment().is_some() && !insecure {
            return Err(invalid(if kind == "sentinel" && url.query().is_none() {
                "the primary's name goes in the path, and not after a `#`: write \
                 `redis+sentinel://host:port/name/database`"
            } else {
                "only `insecure` may follow a `#`, and a `#` in a password must be percent-encoded"
            }));
        }

        let mut address = Self {
            topology: Topology::Single,
            nodes: Vec::new(),
            tls,
            insecure,
            database: 0,
            login: Login {
                user: decode(url.username())?,
                password: decode(url.password().unwrap_or(""))?,
                valid_for: None,
            },
            sentinel_login: Login::default(),
        };
        if kind == "unix" {
            let path = decode(url.path())?.filter(|_| hosts.is_empty());
            let path = path.ok_or_else(|| invalid("write `redis+unix:///absolute/path`"))?;
            address.nodes.push(Endpoint::Unix(path.into()));
        } else {
            address.read_hosts_and_path(kind, hosts, url.path())?;
        }
        address.read_options(&url)?;
        if address.topology == Topology::Cluster && address.database != 0 {
            return Err(invalid("a cluster has only database 0"));
        }
        Ok(address)
    }

    fn read_hosts_and_path(&mut self, kind: &str, hosts: &str, path: &str) -> Result<(), Error> {
        let default_port = if kind == "sentinel" { 26379 } else { 6379 };
        for host in hosts.split(',') {
            self.nodes.push(node(host.trim(), default_port)?);
        }
        if path.contains(',') && kind != "sentinel" {
            return Err(invalid("all hosts must come before the first `/`"));
        }
        let mut segments = path.split('/').filter(|segment| !segment.is_empty());
        self.topology = match kind {
            "cluster" => Topology::Cluster,
            "sentinel" => Topology::Sentinel {
                name: decode(segments.next().unwrap_or(""))?
                    .ok_or_else(|| invalid("the primary's name must follow the sentinels"))?,
            },
            _ if self.nodes.len() == 1 => Topology::Single,
            _ => return Err(invalid("several hosts need `redis+cluster` or `redis+sentinel`")),
        };
        if let Some(number) = segments.next() {
            self.database = database(number)?;
        }
        match segments.next() {
            Some(_) => Err(invalid("the path goes on after the database number")),
            None => Ok(()),
        }
    }

    fn read_options(&mut self, url: &Url) -> Result<(), Error> {
        // A form's decoding would make a space of each `+`, which base64 passwords have.
        for option in url.query().unwrap_or_default().split('&').filter(|option| !option.is_empty())
        {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            let value = decode(value)?.unwrap_or_default();
            match &*name.to_ascii_lowercase() {
                "db" => self.database = database(&value)?,
                // Every server speaks RESP2, and the crate needs nothing of RESP3.
                "protocol"
                    if ["2", "3", "resp2", "resp3"].contains(&&*value.to_ascii_lowercase()) => {}
                "protocol" => return Err(invalid("the protocol must be `resp2` or `resp3`")),
                "user" => self.login.user = Some(value),
                "pass" => self.login.password = Some(value),
                "sentinel_user" => self.sentinel_login.user = Some(value),
                "sentinel_pass" => self.sentinel_login.password = Some(value),
                _ => {
                    return Err(invalid(
                        "the only options are `db`, `protocol`, `user`, `pass`, `sentinel_user` and \
                         `sentinel_pass`",
                    ));
                }
            }
        }
        Ok(())
    }

    /// Makes a server's error fit to show. Some servers repeat a command that they do not know, AUTH
    /// and its password included, and may cut it short.
    pub(super) fn scrub(&self, text: &str) -> String {
        let mut text = text.split(", with args beginning with").next().unwrap_or(text).to_owned();
        for password in [&self.login.password, &self.sentinel_login.password].into_iter().flatten()
        {
            if !password.is_empty() {
                text = text.replace(password, "***");
            }
        }
        if let Some(cure) = self.cure_for_unknown_command(&text) {
            return format!("{text}; {cure}");
        }
        text
    }

    /// A sentinel and a server for data each lack the other's commands.
    fn cure_for_unknown_command(&self, error: &str) -> Option<&'static str> {
        let error = error.to_ascii_lowercase();
        let (_, quoted) = error.split_once("unknown command ")?;
        match (quoted.trim_matches(['\'', '`']), &self.topology) {
            ("sentinel", _) => {
                Some("a `redis+sentinel://` URL lists the sentinels, not the servers")
            }
            (_, Topology::Sentinel { .. }) => None,
            ("evalsha" | "select" | "cluster", _) => Some(
                "this is how a sentinel answers, whose URL is `redis+sentinel://host:port/name`",
            ),
            _ => None,
        }
    }
}

/// The first `/`, `?` or `#` ends the hosts and starts `tail`. Finds the mistakes that put one too early.
fn check_end_of_hosts(hosts: &str, tail: &str) -> Result<(), Error> {
    let is_login_option = |part: &str| {
        let name = part.split_once('=').map(|(name, _)| name.to_ascii_lowercase());
        name.is_some_and(|name| name.ends_with("user") || name.ends_with("pass"))
    };
    let (path, query) = tail.split_once('?').unwrap_or((tail, ""));
    if (hosts.ends_with(':') && tail.starts_with("//")) || path.contains("://") {
        return Err(invalid(
            "the scheme and the login come only once, as in \
             `redis+cluster://user:password@host:port,host:port`",
        ));
    }
    let mut other_options = query.split('&').filter(|option| !is_login_option(option));
    if path.contains('@') || other_options.any(|option| option.contains('@')) {
        return Err(invalid("a `/`, `?` or `#` in the password must be percent-encoded"));
    }
    Ok(())
}

fn node(host: &str, default_port: u16) -> Result<Endpoint, Error> {
    if host.contains([' ', ';']) {
        return Err(invalid("hosts must be separated by commas"));
    }
    let url = Url::parse(&format!("redis://{host}")).map_err(invalid)?;
    let name = url.host_str().ok_or_else(|| invalid("a host is missing"))?;
    match url.port().unwrap_or(default_port) {
        0 => Err(invalid("invalid port number")),
        port => Ok(Endpoint::Tcp(name.trim_matches(['[', ']']).to_owned(), port)),
    }
}

fn database(text: &str) -> Result<u32, Error> {
    text.parse().map_err(|_| invalid("the database must be a number"))
}

fn decode(text: &str) -> Result<Option<String>, Error> {
    let text = percent_decode_str(text).decode_utf8().map_err(|_| invalid("is not UTF-8"))?;
    if text.is_empty() { Ok(None) } else { Ok(Some(text.into_owned())) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_of_a_sentinel_url_is_read() {
        let url = " REDISS+Sentinel://app:p%40ss@a, [::1]:7/main/3?sentinel_pass=other\n";
        let expected = Address {
            topology: Topology::Sentinel { name: "main".into() },
            nodes: vec![Endpoint::Tcp("a".into(), 26379), Endpoint::Tcp("::1".into(), 7)],
            tls: true,
            insecure: false,
            database: 3,
            login: Login::new("app", "p@ss"),
            sentinel_login: Login { user: None, password: Some("other".into()), valid_for: None },
        };
        assert_eq!(Address::parse(url), Ok(expected));
    }

    #[test]
    fn a_unix_url_takes_a_login_and_a_database() {
        let address = Address::parse("redis+unix://:secret@/run/my%20redis.sock?db=2").unwrap();
        assert_eq!(address.nodes, [Endpoint::Unix("/run/my redis.sock".into())]);
        assert_eq!((address.database, address.login.password), (2, Some("secret".into())));
    }

    #[test]
    fn the_urls_of_the_redis_crate_are_read() {
        for (theirs, ours) in [
            ("valkey://host/2", "redis://host/2"),
            ("redis://host?user=a@b&pass=c@d://", "redis://a%40b:c%40d%3A%2F%2F@host"),
            ("VALKEYS://host?protocol=RESP3", "rediss://host"),
            ("unix:///run/redis.sock?db=2&protocol=2", "redis+unix:///run/redis.sock?db=2"),
            (
                "valkey+unix:///run/redis.sock?user=a&pass=b+c/d==",
                "redis+unix://a:b+c%2Fd==@/run/redis.sock",
            ),
            (
                "redis+sentinel://a/main?sentinel_pass=b+c",
                "redis+sentinel://a/main?sentinel_pass=b%2Bc",
            ),
        ] {
            assert_eq!(Address::parse(theirs).unwrap(), Address::parse(ours).unwrap(), "{theirs}");
        }
        assert!(Address::parse("rediss://host/#insecure").unwrap().insecure);
    }

    #[test]
    fn a_bad_url_names_the_fault_and_hides_the_password() {
        for (url, fault) in [
            ("hunter2", "must start like"),
            ("http://:hunter2@host", "scheme"),
            ("redis://:hunter2@host:port", "port"),
            ("redis://:hunter2@host:0", "port"),
            ("redis://:hunter2@", "host"),
            ("redis://:hunter2@a,b", "several hosts"),
            ("redis://:hunter2@host/x", "database"),
            ("redis://:hunter2@host/1/2", "goes on"),
            ("redis://:hunter2/x@host", "percent-encoded"),
            ("redis://:x#hunter2@host", "percent-encoded"),
            ("redis://user:ab?hunter2@host", "percent-encoded"),
            ("redis://user:12?hunter2@host", "percent-encoded"),
            ("redis+sentinel://user:ab#hunter2@host/main", "percent-encoded"),
            ("redis+unix://user:ab?hunter2@/path", "percent-encoded"),
            ("redis://host?pass=a#hunter2", "percent-encoded"),
            ("redis+cluster://a:1,redis://b:2", "only once"),
            ("redis+cluster://:hunter2@a:1, redis://:hunter2@b:2", "only once"),
            ("redis://:hunter2@a:1/0,redis://b:2/0", "only once"),
            ("redis+cluster://:hunter2@a:1/0,b:2/0", "before the first"),
            ("redis+cluster://:hunter2@a:1;b:2", "commas"),
            ("redis+sentinel://:hunter2@a/0#main", "name goes in the path"),
            ("redis://host?hunter2", "options"),
            ("redis+cluster://:hunter2@host/1", "only database 0"),
            ("redis+sentinel://:hunter2@host", "name"),
            ("redis+unix://:hunter2@relative/path", "absolute"),
        ] {
            let error = Address::parse(url).unwrap_err().to_string();
            assert!(error.contains(fault) && !error.contains("hunter2"), "{url}: {error}");
        }
    }
}
