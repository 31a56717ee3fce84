//! Makes rustls's configuration of a store's TLS options.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use super::tls::TlsOptions;
use crate::Error;

pub(super) fn new(options: TlsOptions) -> Result<ClientConfig, Error> {
    let provider = match CryptoProvider::get_default() {
        Some(programs_own) => programs_own.clone(),
        None => Arc::new(own_provider()?),
    };
    let roots = options.roots.map(|pem| certificates("root_certificates", &pem)).transpose()?;
    let chain = (!options.any_certificate).then(|| {
        let mut trusted = RootCertStore::empty();
        trusted.add_parsable_certificates(
            roots.unwrap_or_else(|| rustls_native_certs::load_native_certs().certs),
        );
        WebPkiServerVerifier::builder_with_provider(trusted.into(), provider.clone()).build().ok()
    });
    let verifier = Verifier { chain, any_name: options.any_name, provider: provider.clone() };
    let config =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.map_err(|error| Error::invalid("url", error))?;
    let config = config.dangerous().with_custom_certificate_verifier(Arc::new(verifier));

    let Some((pem, key)) = options.client else { return Ok(config.with_no_client_auth()) };
    let invalid = |error: &dyn std::fmt::Display| Error::invalid("client_certificate", error);
    let chain = certificates("client_certificate", &pem)?;
    let key = PrivateKeyDer::from_pem_slice(&key).map_err(|error| invalid(&error))?;
    config.with_client_auth_cert(chain, key).map_err(|error| invalid(&error))
}

/// rustls picks a provider from its features, and panics if both `ring` and `aws_lc_rs` are on. So
/// turning either on could break the program's own use of rustls. Graviola needs neither.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn own_provider() -> Result<CryptoProvider, Error> {
    #[cfg(target_arch = "x86_64")]
    let is_supported = {
        use std::arch::is_x86_feature_detected as has;
        has!("aes")
            && has!("pclmulqdq")
            && has!("avx2")
            && has!("adx")
            && has!("bmi1")
            && has!("bmi2")
    };
    #[cfg(target_arch = "aarch64")]
    let is_supported = {
        use std::arch::is_aarch64_feature_detected as has;
        has!("aes") && has!("pmull") && has!("sha2")
    };
    is_supported.then(rustls_graviola::default_provider).ok_or_else(|| {
        Error::invalid("url", "on this CPU, install a rustls `CryptoProvider` as the default before you open the store")
    })
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
#[allow(deprecated, reason = "ring builds on the other architectures")]
fn own_provider() -> Result<CryptoProvider, Error> {
    Ok(rustls::crypto::ring::default_provider())
}

fn certificates(name: &'static str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(all) if all.is_empty() => Err(Error::invalid(name, "holds no PEM certificate")),
        all => all.map_err(|error| Error::invalid(name, error)),
    }
}

/// rustls's own checks, less those that the user has switched off.
#[derive(Debug)]
struct Verifier {
    /// `None` to accept any certificate. The inner `None` means that no authority is trusted.
    chain: Option<Option<Arc<WebPkiServerVerifier>>>,
    any_name: bool,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(chain) = &self.chain else { return Ok(ServerCertVerified::assertion()) };
        let chain = chain.as_ref().ok_or(CertificateError::UnknownIssuer)?;
        // The name is checked last, so this error means that the chain is good.
        match chain.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) if self.any_name => Ok(ServerCertVerified::assertion()),
            verified => verified,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(
            message,
            certificate,
            signed,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(
            message,
            certificate,
            signed,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
