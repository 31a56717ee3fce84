//! TLS: its options, and with the `tls` feature the handshake, on rustls.

#[cfg(feature = "tls")]
mod config;
#[cfg(feature = "tls")]
mod connector;

use std::path::{Path, PathBuf};

#[cfg(feature = "tls")]
pub(super) use self::connector::Tls;
use super::address::Address;
use crate::error::Error;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct TlsOptions {
    pub roots: Option<Pem>,
    pub client: Option<ClientCertificate>,
    pub server_name: Option<String>,
    pub any_name: bool,
    pub any_certificate: bool,
}

#[derive(Clone, PartialEq)]
pub(crate) struct ClientCertificate {
    pub chain: Pem,
    pub key: Pem,
}

/// Certificates or a key.
#[derive(Clone, PartialEq)]
pub(crate) struct Pem {
    text: Vec<u8>,
    /// Where to read the text again, so that a rotation needs no restart.
    file: Option<PemFile>,
}

#[derive(Clone, PartialEq)]
struct PemFile {
    setting: &'static str,
    path: PathBuf,
}

impl Pem {
    #[cfg(feature = "tls")]
    pub(crate) fn from_text(text: Vec<u8>) -> Self {
        Self { text, file: None }
    }

    pub(crate) fn from_file(setting: &'static str, path: &Path) -> Result<Self, Error> {
        let text = read_file(setting, path)?;
        // A pipe, such as a shell's `<(...)`, can be read only once.
        if !path.is_file() {
            return Ok(Self { text, file: None });
        }
        // The program may change its working directory later.
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        Ok(Self { text, file: Some(PemFile { setting, path }) })
    }
}

/// Reads the file that a setting names.
pub(crate) fn read_file(setting: &'static str, path: &Path) -> Result<Vec<u8>, Error> {
    std::fs::read(path)
        .map_err(|error| Error::invalid(setting, format!("{}: {error}", path.display())))
}

impl Tls {
    /// Returns `None` for an address without TLS.
    pub(super) fn of(address: &Address, mut options: TlsOptions) -> Result<Option<Self>, Error> {
        options.any_certificate |= address.insecure;
        if address.tls {
            return Self::new(options).map(Some);
        }
        if options != TlsOptions::default() {
            return Err(Error::invalid(
                "url",
                "certificates and other TLS options need a `rediss` URL",
            ));
        }
        Ok(None)
    }
}

#[cfg(not(feature = "tls"))]
pub(super) enum Tls {}

#[cfg(not(feature = "tls"))]
impl Tls {
    fn new(_: TlsOptions) -> Result<Self, Error> {
        Err(Error::invalid("url", "`rediss` needs the crate's `tls` feature"))
    }

    pub(super) async fn handshake(
        &self,
        _: &str,
        _: impl super::activity::Socket,
    ) -> std::io::Result<Box<dyn super::activity::Socket>> {
        match *self {}
    }
}
