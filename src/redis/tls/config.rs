//! Makes rustls's configuration of a store's TLS options.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, InconsistentKeys, RootCertStore,
    SignatureScheme,
};

use super::options::{ClientCertificate, Pem, TlsOptions};
use crate::error::Error;

pub(super) fn new(options: &TlsOptions) -> Result<ClientConfig, Error> {
    let provider = match CryptoProvider::get_default() {
        Some(programs_own) => programs_own.clone(),
        None => Arc::new(own_provider()?),
    };
    let verifier = Verifier {
        trust: trust(options, &provider)?,
        any_name: options.any_name,
        provider: provider.clone(),
    };
    let config = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::invalid("url", error))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    Ok(match &options.client {
        Some(client) => config.with_client_cert_resolver(Arc::new(identity(client, &provider)?)),
        None => config.with_no_client_auth(),
    })
}

fn trust(options: &TlsOptions, provider: &Arc<CryptoProvider>) -> Result<Trust, Error> {
    let roots =
        options.roots.as_ref().map(|pem| certificates("root_certificates", pem)).transpose()?;
    if options.any_certificate {
        return Ok(Trust::Anyone);
    }
    let roots = roots.unwrap_or_else(|| rustls_native_certs::load_native_certs().certs);
    let mut trusted = RootCertStore::empty();
    trusted.add_parsable_certificates(roots);
    let built =
        WebPkiServerVerifier::builder_with_provider(trusted.into(), provider.clone()).build();
    Ok(built.map_or(Trust::Nobody, Trust::Authorities))
}

fn identity(
    client: &ClientCertificate,
    provider: &CryptoProvider,
) -> Result<SingleCertAndKey, Error> {
    let invalid = |error: &dyn std::fmt::Display| Error::invalid("client_certificate", error);
    let chain = certificates("client_certificate", &client.chain)?;
    let key = PrivateKeyDer::from_pem_slice(&client.key.text).map_err(|error| invalid(&error))?;
    let key = provider.key_provider.load_private_key(key).map_err(|error| invalid(&error))?;
    let certified = CertifiedKey::new(chain, key);
    match certified.keys_match() {
        Ok(()) | Err(rustls::Error::InconsistentKeys(InconsistentKeys::Unknown)) => {}
        // rustls cannot read such a certificate, but it is for Redis to judge.
        Err(error) if is_version_1(&error) => {}
        Err(error) => return Err(invalid(&error)),
    }
    Ok(certified.into())
}

/// rustls has no variant for this error, and passes on that of the crate which parses certificates.
fn is_version_1(error: &rustls::Error) -> bool {
    format!("{error:?}").contains("UnsupportedCertVersion")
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
    if !is_supported {
        let cure = "on this CPU, install a rustls `CryptoProvider` as the default before you open the store";
        return Err(Error::invalid("url", cure));
    }
    Ok(rustls_graviola::default_provider())
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
#[allow(deprecated, reason = "ring builds on the other architectures")]
fn own_provider() -> Result<CryptoProvider, Error> {
    Ok(rustls::crypto::ring::default_provider())
}

fn certificates(name: &'static str, pem: &Pem) -> Result<Vec<CertificateDer<'static>>, Error> {
    let pem = pem.text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem.text);
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(all) if all.is_empty() => Err(Error::invalid(name, "holds no PEM certificate")),
        all => all.map_err(|error| Error::invalid(name, error)),
    }
}

/// rustls's own checks, less those that the user has switched off.
#[derive(Debug)]
struct Verifier {
    trust: Trust,
    any_name: bool,
    provider: Arc<CryptoProvider>,
}

/// Whose certificates are accepted.
#[derive(Debug)]
enum Trust {
    /// Whoever answers may show a certificate of their own making. So their signature proves nothing
    /// either, and is not checked: rustls could not do that for a version 1 certificate.
    Anyone,
    Authorities(Arc<WebPkiServerVerifier>),
    /// No usable authority was found.
    Nobody,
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
        let authorities = match &self.trust {
            Trust::Anyone => return Ok(ServerCertVerified::assertion()),
            Trust::Nobody => return Err(CertificateError::UnknownIssuer.into()),
            Trust::Authorities(authorities) => authorities,
        };
        // The name is checked last, so this error means that the chain is good.
        match authorities.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) if self.any_name => Ok(ServerCertVerified::assertion()),
            Err(error) if is_version_1(&error) => Err(rustls::Error::General(
                "the server's certificate is X.509 version 1, which cannot be checked; issue one of \
                 version 3 with a subjectAltName, or end the URL in `#insecure`"
                    .to_owned(),
            )),
            verified => verified,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if matches!(self.trust, Trust::Anyone) {
            return Ok(HandshakeSignatureValid::assertion());
        }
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
        if matches!(self.trust, Trust::Anyone) {
            return Ok(HandshakeSignatureValid::assertion());
        }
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
