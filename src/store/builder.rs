//! Opens a store, with its settings.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};
use serde::Deserialize;

use super::handle::Store;
use super::memory::Memory;
use super::redis::Redis;
use crate::error::{Error, SHORTEST, check_duration, field_readers};
use crate::redis::{ClientCertificate, Login, LoginSource, Options, Pem, TlsOptions, read_file};

const DEFAULT_MEMORY_BYTES: usize = 256 << 20;

impl Store {
    /// Checks the URL now and connects in the background, so a service starts without Redis.
    ///
    /// | Topology | URL |
    /// |---|---|
    /// | One server | `redis://[user:password@]host[:port][/db]` |
    /// | Memory | `memory://[?limit=BYTES]` |
    /// | Unix socket | `redis+unix://[user:password@]/path[?db=N]` |
    /// | Cluster | `redis+cluster://[user:password@]host:port,host:port` |
    /// | Sentinel | `redis+sentinel://[user:password@]host:port,host:port/name[/db]` |
    ///
    /// With the `tls` feature, `rediss` takes the place of `redis` for TLS. `valkey` and `valkeys`
    /// mean the same as those two.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] names what is wrong with the URL.
    pub fn open(url: &str) -> Result<Self, Error> {
        Self::builder(url).build()
    }

    /// Like [`Store::open`], with settings.
    pub fn builder(url: &str) -> StoreBuilder {
        StoreBuilder::new(url)
    }

    /// A store for one process, of up to 256 MiB.
    pub fn memory() -> Self {
        Self::memory_with_limit(DEFAULT_MEMORY_BYTES)
    }

    /// A store for one process. Beyond this many bytes, the least recently used entries go.
    pub fn memory_with_limit(bytes: usize) -> Self {
        Self::with_backend(Memory::new(bytes))
    }
}

/// The settings of a [`Store`].
///
/// It deserializes from `url` and these optional fields: `redis_timeout`, `password`,
/// `password_file`, `root_certificates_file`, `client_certificate_file`, `client_key_file`,
/// `tls_server_name`, `danger_accept_invalid_hostnames` and `danger_accept_invalid_certificates`.
///
/// ```
/// # use tower_stampede::StoreBuilder;
/// let text = r#"{ "url": "redis://127.0.0.1", "redis_timeout": "100ms" }"#;
/// let store = serde_json::from_str::<StoreBuilder>(text)?.build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Passwords
///
/// In a URL, percent-encode a password's `/`, `?` and `#`. The URL's options `user` and `pass` work
/// too. Sentinels get the options `sentinel_user` and `sentinel_pass`. Without those, a sentinel that
/// demands a password gets the primary's.
///
/// `password_file` holds one line of UTF-8, and spaces around it are ignored. It is an error beside
/// `password`. The file is read only once, so for a password that changes use
/// [`login_with`](Self::login_with).
///
/// # TLS
///
/// `rediss` URLs need the `tls` feature. Certificates and keys are PEM. Each new connection reads their
/// files again, so a rotation needs no restart, but a pipe is read only once. A server's certificate
/// of X.509 version 1 cannot be checked, so issue one of version 3 with a `subjectAltName`.
///
/// The store uses your program's default rustls provider if one is installed, and never installs one.
/// Otherwise it uses graviola on x86-64 and AArch64, and `ring` elsewhere. On a CPU that graviola does
/// not support, opening the store fails until you install a provider.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct StoreBuilder {
    #[serde(deserialize_with = "url")]
    url: String,
    #[serde(default, deserialize_with = "redis_timeout")]
    redis_timeout: Option<Duration>,
    #[serde(default, deserialize_with = "password")]
    password: Option<String>,
    password_file: Option<PathBuf>,
    root_certificates_file: Option<PathBuf>,
    client_certificate_file: Option<PathBuf>,
    client_key_file: Option<PathBuf>,
    tls_server_name: Option<String>,
    #[serde(default)]
    danger_accept_invalid_hostnames: bool,
    #[serde(default)]
    danger_accept_invalid_certificates: bool,
    #[serde(skip)]
    roots: Option<Pem>,
    #[serde(skip)]
    client: Option<ClientCertificate>,
    #[serde(skip)]
    login_source: Option<LoginSource>,
}

// The login's source is only ever called, so a panic cannot leave the builder half changed.
impl std::panic::UnwindSafe for StoreBuilder {}
impl std::panic::RefUnwindSafe for StoreBuilder {}

field_readers! {
    Deserialize::deserialize => String: url;
    humantime_serde::deserialize => Option<Duration>: redis_timeout;
}

/// serde's own error would quote a password that was written as a number.
fn password<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    Option::deserialize(input)
        .map_err(|_| serde::de::Error::custom(Error::invalid("password", "must be text")))
}

impl StoreBuilder {
    fn new(url: &str) -> Self {
        Self {
            url: url.to_owned(),
            redis_timeout: None,
            password: None,
            password_file: None,
            root_certificates_file: None,
            client_certificate_file: None,
            client_key_file: None,
            tls_server_name: None,
            danger_accept_invalid_hostnames: false,
            danger_accept_invalid_certificates: false,
            roots: None,
            client: None,
            login_source: None,
        }
    }

    /// How long a server may be silent before it counts as down: 250 ms by default. A call that is
    /// late while the server still answers is waited for, up to 40 times this.
    ///
    /// A server is judged by the bytes that it sends on any connection for commands. A connection that is
    /// silent for three times this long while the others answer is replaced, and its calls are sent again.
    /// A server that is down is tried again after pauses that grow from 50 ms to 1 s.
    ///
    /// A Redis that has only paused still holds its leases. So a waiter that has seen a live lease waits
    /// through the silence, until that lease would end or for half of [`wait`](crate::CacheBuilder::wait).
    pub fn redis_timeout(self, timeout: Duration) -> Self {
        Self { redis_timeout: Some(timeout), ..self }
    }

    /// Asks `source` for the login of each new connection, in place of the URL's. This is for tokens
    /// that expire, such as those of ElastiCache's IAM or Azure's Entra.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_stampede::{Login, Store};
    /// # async fn fetch_token() -> std::io::Result<String> { todo!() }
    /// let store = Store::builder("redis://127.0.0.1").login_with(async || {
    ///     let login = Login::new("app", fetch_token().await?);
    ///     std::io::Result::Ok(login.valid_for(Duration::from_secs(900)))
    /// });
    /// ```
    ///
    /// If `source` fails or takes more than 5 s, that attempt to connect fails and is repeated. A store has
    /// several connections, so keep a token that is slow to get between calls, and give
    /// [`valid_for`](Login::valid_for) the time that it has left.
    pub fn login_with<F, E>(self, source: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Login, E>> + Send + 'static,
        E: fmt::Display + 'static,
    {
        let source: LoginSource =
            Arc::new(move || source().map_err(|error| error.to_string()).boxed());
        Self { login_source: Some(source), ..self }
    }

    /// Trusts the authorities in this PEM text in place of the system's.
    #[cfg(feature = "tls")]
    pub fn root_certificates(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { roots: Some(Pem::from_text(pem.into())), ..self }
    }

    /// Shows this certificate to Redis. It and its private key are PEM text.
    #[cfg(feature = "tls")]
    pub fn client_certificate(self, pem: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        let chain = Pem::from_text(pem.into());
        let key = Pem::from_text(key.into());
        Self { client: Some(ClientCertificate { chain, key }), ..self }
    }

    /// Expects this name in every server's certificate, in place of the address that is dialled.
    #[cfg(feature = "tls")]
    pub fn tls_server_name(self, name: impl Into<String>) -> Self {
        Self { tls_server_name: Some(name.into()), ..self }
    }

    /// Accepts a trusted certificate whatever server it names. Anyone with such a certificate can
    /// then pose as Redis, so prefer [`tls_server_name`](Self::tls_server_name).
    #[cfg(feature = "tls")]
    pub fn danger_accept_invalid_hostnames(self, on: bool) -> Self {
        Self { danger_accept_invalid_hostnames: on, ..self }
    }

    /// Accepts any certificate, so anyone on the network can pose as Redis. `#insecure` at the end of
    /// the URL does the same.
    #[cfg(feature = "tls")]
    pub fn danger_accept_invalid_certificates(self, on: bool) -> Self {
        Self { danger_accept_invalid_certificates: on, ..self }
    }

    /// Checks the settings now and connects in the background.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] names the setting that cannot work.
    pub fn build(self) -> Result<Store, Error> {
        let timeout = self.redis_timeout.unwrap_or(Duration::from_millis(250));
        check_duration("redis_timeout", timeout, SHORTEST)?;
        if let Some(options) = self.url.trim().to_ascii_lowercase().strip_prefix("memory://") {
            return memory_limit(options).map(Store::memory_with_limit);
        }
        let tls = self.tls_options()?;
        if self.password.is_some() && self.password_file.is_some() {
            return Err(Error::invalid("password_file", "give it or `password`, not both"));
        }
        let password_in_file = self.password_file.as_deref().map(read_password).transpose()?;
        let password = self.password.or(password_in_file);
        let options = Options { password, login_source: self.login_source, tls, timeout };
        Ok(Store::with_timeout(Redis::open(&self.url, options)?, Some(timeout)))
    }

    fn tls_options(&self) -> Result<TlsOptions, Error> {
        let chain = read_pem("client_certificate_file", self.client_certificate_file.as_deref())?;
        let key = read_pem("client_key_file", self.client_key_file.as_deref())?;
        let client_in_files = match (chain, key) {
            (Some(chain), Some(key)) => Some(ClientCertificate { chain, key }),
            (None, None) => None,
            _ => {
                let reason = "goes together with `client_certificate_file`";
                return Err(Error::invalid("client_key_file", reason));
            }
        };
        let roots_in_file =
            read_pem("root_certificates_file", self.root_certificates_file.as_deref())?;
        Ok(TlsOptions {
            roots: self.roots.clone().or(roots_in_file),
            client: self.client.clone().or(client_in_files),
            server_name: self.tls_server_name.clone(),
            any_name: self.danger_accept_invalid_hostnames,
            any_certificate: self.danger_accept_invalid_certificates,
        })
    }
}

fn memory_limit(options: &str) -> Result<usize, Error> {
    let options = options.trim_start_matches('/');
    if options.is_empty() {
        return Ok(DEFAULT_MEMORY_BYTES);
    }
    let limit = options.strip_prefix("?limit=").and_then(|bytes| bytes.parse().ok());
    limit.ok_or_else(|| Error::invalid("url", "write `memory://` or `memory://?limit=BYTES`"))
}

fn read_pem(setting: &'static str, path: Option<&Path>) -> Result<Option<Pem>, Error> {
    path.map(|path| Pem::from_file(setting, path)).transpose()
}

fn read_password(path: &Path) -> Result<String, Error> {
    let bytes = read_file("password_file", path)?;
    let invalid = |reason| Error::invalid("password_file", format!("{} {reason}", path.display()));
    // UTF-16 starts with a byte-order mark, or else has a zero byte in each ASCII letter.
    if matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) || bytes.contains(&0) {
        return Err(invalid("looks like UTF-16; save it as UTF-8"));
    }
    let text = str::from_utf8(&bytes).map_err(|_| invalid("is not UTF-8"))?;
    // Editors and shells add line endings and spaces, and some a byte-order mark.
    let password = text.trim_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}');
    if password.is_empty() {
        return Err(invalid("is empty"));
    }
    if password.contains(['\r', '\n']) {
        return Err(invalid("has several lines, and must hold only the password"));
    }
    Ok(password.to_owned())
}

impl fmt::Debug for StoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The URL may hold a password.
        f.debug_struct("StoreBuilder")
            .field("redis_timeout", &self.redis_timeout)
            .finish_non_exhaustive()
    }
}
