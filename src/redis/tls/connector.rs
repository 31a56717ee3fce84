//! The handshake, with the certificates that the files hold at that time.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;

use super::config;
use super::options::{Pem, TlsOptions, read_file};
use crate::error::Error;
use crate::redis::activity::Socket;

pub(crate) struct Tls {
    server_name: Option<ServerName<'static>>,
    has_files: bool,
    current: Arc<Mutex<Configured>>,
}

/// A connector, and the options that it was made of.
struct Configured {
    options: Arc<TlsOptions>,
    connector: TlsConnector,
}

impl Configured {
    fn new(options: TlsOptions) -> Result<Self, Error> {
        let connector = Arc::new(config::new(&options)?).into();
        Ok(Self { options: Arc::new(options), connector })
    }
}

impl Tls {
    pub(super) fn new(mut options: TlsOptions) -> Result<Self, Error> {
        let name = options.server_name.clone().map(ServerName::try_from).transpose();
        let server_name = name.map_err(|error| Error::invalid("tls_server_name", error))?;
        let has_files = pems(&mut options).iter().any(|pem| pem.file.is_some());
        let current = Arc::new(Mutex::new(Configured::new(options)?));
        Ok(Self { server_name, has_files, current })
    }

    pub(in crate::redis) async fn handshake(
        &self,
        host: &str,
        socket: impl Socket + 'static,
    ) -> io::Result<Box<dyn Socket>> {
        let name = match &self.server_name {
            Some(name) => name.clone(),
            None => host.to_owned().try_into().map_err(io::Error::other)?,
        };
        if self.has_files {
            let current = self.current.clone();
            let reloaded = tokio::task::spawn_blocking(move || reload(&current)).await?;
            reloaded.map_err(io::Error::other)?;
        }
        let connector = self.current.lock().connector.clone();
        Ok(Box::new(connector.connect(name, socket).await?))
    }
}

/// Reads the files, and makes a new connector if they have changed.
fn reload(current: &Mutex<Configured>) -> Result<(), Error> {
    let before = current.lock().options.clone();
    let mut options = TlsOptions::clone(&before);
    for pem in pems(&mut options) {
        if let Some(file) = &pem.file {
            pem.text = read_file(file.setting, &file.path)?;
        }
    }
    if options != *before {
        let configured = Configured::new(options)?;
        *current.lock() = configured;
    }
    Ok(())
}

fn pems(options: &mut TlsOptions) -> Vec<&mut Pem> {
    let mut all = Vec::from_iter(&mut options.roots);
    if let Some(client) = &mut options.client {
        all.push(&mut client.chain);
        all.push(&mut client.key);
    }
    all
}
