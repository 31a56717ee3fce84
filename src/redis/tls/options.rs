//! The TLS options, and the certificates and keys in them.

use std::path::{Path, PathBuf};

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
    pub(super) text: Vec<u8>,
    /// Where to read the text again, so that a rotation needs no restart.
    pub(super) file: Option<PemFile>,
}

#[derive(Clone, PartialEq)]
pub(super) struct PemFile {
    pub setting: &'static str,
    pub path: PathBuf,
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
