//! The TLS client for a kubeconfig's cluster and user. kube's own would link in its plugin runner,
//! and with it a JSONPath and a regex engine.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::Config;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use secrecy::ExposeSecret;
use tokio_rustls::TlsConnector;

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("there is no usable CA certificate; name one with `certificate-authority`")]
    NoAuthority,
    /// The parser's own message would quote the key.
    #[error("the client certificate or its key is not valid PEM")]
    NotPem,
    #[error("a client certificate and its key must be given together")]
    HalfAnIdentity,
    #[error("cannot set up TLS: {0}")]
    Refused(#[from] rustls::Error),
}

/// Blocks if it has to read the system's CA bundle.
pub fn connector(config: &Config) -> Result<TlsConnector, TlsError> {
    let provider = crate::crypto::provider();
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let builder = if config.accept_invalid_certs {
        let verifier = AnyCertificate(provider.signature_verification_algorithms);
        builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
    } else {
        builder.with_root_certificates(roots(config)?)
    };
    let user = &config.auth_info;
    let tls = match (&user.client_certificate_data, &user.client_key_data) {
        (None, None) => builder.with_no_client_auth(),
        (Some(chain), Some(key)) => {
            builder.with_client_auth_cert(decode(chain)?, decode(key.expose_secret())?.remove(0))?
        }
        _ => return Err(TlsError::HalfAnIdentity),
    };
    Ok(Arc::new(tls).into())
}

fn roots(config: &Config) -> Result<RootCertStore, TlsError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &config.root_cert {
        Some(bundle) => bundle.iter().cloned().map(CertificateDer::from).collect(),
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() { Err(TlsError::NoAuthority) } else { Ok(roots) }
}

/// PEM inside base64, as a kubeconfig has it. Never empty.
fn decode<T: PemObject>(data: &str) -> Result<Vec<T>, TlsError> {
    let data: String = data.split_whitespace().collect();
    let pem = BASE64_STANDARD.decode(data).map_err(|_| TlsError::NotPem)?;
    let items = T::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>().ok();
    items.filter(|items| !items.is_empty()).ok_or(TlsError::NotPem)
}

/// For `insecure-skip-tls-verify`.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
