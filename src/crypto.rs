//! The TLS client set-up for the API server, token servers and `tls://` upstreams.
//!
//! It accepts what Go's TLS accepts in two cases that rustls refuses: a client certificate of
//! X.509 version 1, and a server whose certificate is itself one of the trusted ones.

use std::fmt;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

/// Which servers a client believes.
pub enum Trust {
    System,
    Certificates(Vec<CertificateDer<'static>>),
    Anyone,
}

#[derive(PartialEq, Eq)]
pub struct ClientIdentity {
    pub chain: Vec<CertificateDer<'static>>,
    pub key: PrivateKeyDer<'static>,
}

impl Clone for ClientIdentity {
    fn clone(&self) -> Self {
        Self { chain: self.chain.clone(), key: self.key.clone_key() }
    }
}

impl fmt::Debug for ClientIdentity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("ClientIdentity").finish_non_exhaustive()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("there is no usable CA certificate")]
    NoAuthority,
    #[error("the client key is not RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519")]
    UnsupportedKey,
    #[error("the client certificate is damaged")]
    DamagedCertificate,
    #[error("the client certificate is not for the client key")]
    KeyMismatch,
}

/// Returns the crypto provider, and installs it as the process's default.
pub fn provider() -> &'static Arc<CryptoProvider> {
    // This fails only if a provider is installed already.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is small")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    CryptoProvider::get_default().expect("installed above")
}

/// Blocks if it has to read the system's CA bundle.
pub fn client_config(
    trust: Trust,
    identity: Option<ClientIdentity>,
) -> Result<ClientConfig, TlsError> {
    let verifier = match trust {
        Trust::System => Verifier::trusting(rustls_native_certs::load_native_certs().certs)?,
        Trust::Certificates(trusted) => Verifier::trusting(trusted)?,
        Trust::Anyone => Verifier::Off,
    };
    let builder = ClientConfig::builder_with_provider(provider().clone())
        .with_safe_default_protocol_versions()
        .expect("ring has cipher suites for the default versions")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    Ok(match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(identity.resolver()?)),
        None => builder.with_no_client_auth(),
    })
}

impl ClientIdentity {
    fn resolver(self) -> Result<SingleCertAndKey, TlsError> {
        let key = provider().key_provider.load_private_key(self.key);
        let certified = CertifiedKey::new(self.chain, key.map_err(|_| TlsError::UnsupportedKey)?);
        match certified.keys_match() {
            Err(Error::InconsistentKeys(_)) => Err(TlsError::KeyMismatch),
            Err(Error::InvalidCertificate(CertificateError::BadEncoding)) => {
                Err(TlsError::DamagedCertificate)
            }
            // Whatever else webpki dislikes, such as version 1, is for the server to judge.
            _ => Ok(certified.into()),
        }
    }
}

#[derive(Debug)]
enum Verifier {
    On { webpki: Arc<WebPkiServerVerifier>, trusted: Vec<CertificateDer<'static>> },
    Off,
}

impl Verifier {
    fn trusting(trusted: Vec<CertificateDer<'static>>) -> Result<Self, TlsError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let webpki = WebPkiServerVerifier::builder_with_provider(roots.into(), provider().clone());
        Ok(Self::On { webpki: webpki.build().map_err(|_| TlsError::NoAuthority)?, trusted })
    }
}

/// Whether the error is only about the chain of trust. webpki gives these only after it has checked the dates.
fn is_about_the_chain(error: &CertificateError) -> bool {
    match error {
        CertificateError::UnknownIssuer => true,
        CertificateError::Other(other) => {
            matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
        }
        _ => false,
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Self::On { webpki, trusted } = self else { return Ok(ServerCertVerified::assertion()) };
        match webpki.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            Err(Error::InvalidCertificate(error))
                if is_about_the_chain(&error) && trusted.contains(certificate) =>
            {
                verify_server_name(&certificate.try_into()?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self {
            Self::On { webpki, .. } => webpki.verify_tls12_signature(message, certificate, signed),
            Self::Off => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self {
            Self::On { webpki, .. } => webpki.verify_tls13_signature(message, certificate, signed),
            Self::Off => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rustls::pki_types::pem::PemObject;
    use testbed::pki::{self, Authority, Identity};

    use super::*;

    fn certificate(identity: &Identity) -> CertificateDer<'static> {
        CertificateDer::from_pem_slice(identity.certificate.as_bytes()).unwrap()
    }

    #[test]
    fn a_trusted_certificate_needs_no_chain_but_its_name_and_dates() {
        let kinds: [fn() -> Identity; 2] =
            [|| pki::self_signed(&["a.example"]), || Authority::default().server(&["a.example"])];
        for make in kinds {
            let (trusted, lookalike) = (certificate(&make()), certificate(&make()));
            let verifier = Verifier::trusting(vec![trusted.clone()]).unwrap();
            let refusal = |certificate, name: &str, year: u64| {
                let now = UnixTime::since_unix_epoch(Duration::from_hours((year - 1970) * 8766));
                let name = ServerName::try_from(name).unwrap();
                let verdict = verifier.verify_server_cert(certificate, &[], &name, &[], now);
                verdict.err().map(|error| error.to_string())
            };
            assert_eq!(refusal(&trusted, "a.example", 2030), None);
            assert!(refusal(&lookalike, "a.example", 2030).is_some());
            assert!(refusal(&trusted, "b.example", 2030).unwrap().contains("not valid for name"));
            assert!(refusal(&trusted, "a.example", 1971).unwrap().contains("not valid yet"));
            assert!(refusal(&trusted, "a.example", 5000).unwrap().contains("expired"));
        }
    }

    #[test]
    fn a_client_certificate_must_be_whole_and_fit_its_key() {
        let [ours, other] = ["ours", "other"].map(|name| Authority::default().client(name));
        let refusal = |certificate| {
            let key = PrivateKeyDer::from_pem_slice(ours.key.as_bytes()).unwrap();
            ClientIdentity { chain: vec![certificate], key }.resolver().err()
        };
        assert!(refusal(certificate(&ours)).is_none());
        assert!(matches!(refusal(certificate(&other)), Some(TlsError::KeyMismatch)));
        let cut = certificate(&ours)[..40].to_vec().into();
        assert!(matches!(refusal(cut), Some(TlsError::DamagedCertificate)));
    }
}
