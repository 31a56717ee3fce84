//! TLS, on rustls.

use std::io;

#[cfg(feature = "tls")]
use rustls::pki_types::ServerName;

use super::activity::Socket;
use super::address::Address;
use crate::Error;

/// The certificates are PEM text.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct TlsOptions {
    pub roots: Option<Vec<u8>>,
    pub client: Option<(Vec<u8>, Vec<u8>)>,
    pub server_name: Option<String>,
    pub any_name: bool,
    pub any_certificate: bool,
}

#[cfg(not(feature = "tls"))]
pub(super) enum Tls {}

#[cfg(feature = "tls")]
pub(super) struct Tls {
    connector: tokio_rustls::TlsConnector,
    server_name: Option<ServerName<'static>>,
}

impl Tls {
    /// Returns `None` for an address without TLS.
    pub(super) fn new(address: &Address, mut options: TlsOptions) -> Result<Option<Self>, Error> {
        options.any_certificate |= address.insecure;
        match address.tls {
            true => Self::configure(options).map(Some),
            false if options == TlsOptions::default() => Ok(None),
            false => {
                Err(Error::invalid("url", "certificates and other TLS options need a `rediss` URL"))
            }
        }
    }
}

#[cfg(not(feature = "tls"))]
impl Tls {
    fn configure(_: TlsOptions) -> Result<Self, Error> {
        Err(Error::invalid("url", "`rediss` needs the crate's `tls` feature"))
    }

    pub(super) async fn handshake(&self, _: &str, _: impl Socket) -> io::Result<Box<dyn Socket>> {
        match *self {}
    }
}

#[cfg(feature = "tls")]
impl Tls {
    fn configure(options: TlsOptions) -> Result<Self, Error> {
        let name = options.server_name.clone().map(ServerName::try_from).transpose();
        let server_name = name.map_err(|error| Error::invalid("tls_server_name", error))?;
        Ok(Self {
            connector: std::sync::Arc::new(super::tls_config::new(options)?).into(),
            server_name,
        })
    }

    pub(super) async fn handshake(
        &self,
        host: &str,
        socket: impl Socket + 'static,
    ) -> io::Result<Box<dyn Socket>> {
        let name = match &self.server_name {
            Some(name) => name.clone(),
            None => host.to_owned().try_into().map_err(io::Error::other)?,
        };
        Ok(Box::new(self.connector.connect(name, socket).await?))
    }
}
