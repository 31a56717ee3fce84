//! TLS: its options, and with the `tls` feature the handshake, on rustls.

#[cfg(feature = "tls")]
mod config;
#[cfg(feature = "tls")]
mod connector;
mod options;

#[cfg(feature = "tls")]
pub(super) use self::connector::Tls;
pub(crate) use self::options::{ClientCertificate, Pem, TlsOptions, read_file};
use super::address::Address;
use crate::error::Error;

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
