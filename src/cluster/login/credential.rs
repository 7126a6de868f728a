//! A credential that expires.

use std::sync::atomic::{AtomicBool, Ordering};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::{SignedDuration, Timestamp};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::Deserialize;

use crate::crypto::ClientIdentity;

/// A credential is renewed this long before it expires.
const MARGIN: SignedDuration = SignedDuration::from_secs(10);

/// What a plugin or a provider issued.
#[derive(Default)]
pub struct Credential {
    pub token: Option<String>,
    pub certificate: Option<ClientCertificate>,
    pub expires: Option<Timestamp>,
    /// Replaces the kubeconfig's refresh token, in case it could not be saved there.
    pub refresh_token: Option<String>,
    pub rejected: AtomicBool,
}

/// A client certificate chain and its key, both as PEM.
#[derive(Clone, PartialEq, Eq)]
pub struct ClientCertificate {
    pub chain: Vec<u8>,
    pub key: Vec<u8>,
}

impl ClientCertificate {
    /// Parses the PEM. The parser's own error is dropped, since it would quote the key.
    pub fn parse(&self) -> Result<ClientIdentity, &'static str> {
        let chain = CertificateDer::pem_slice_iter(&self.chain).collect::<Result<Vec<_>, _>>();
        match (chain, PrivateKeyDer::from_pem_slice(&self.key)) {
            (Ok(chain), Ok(key)) if !chain.is_empty() => Ok(ClientIdentity { chain, key }),
            _ => Err("the client certificate or its key is not valid PEM"),
        }
    }
}

impl Credential {
    pub fn bearer(token: String, expires: Option<Timestamp>) -> Self {
        Self { token: Some(token), expires, ..Self::default() }
    }

    pub fn is_usable(&self) -> bool {
        !self.rejected.load(Ordering::Relaxed)
            && self.expires.is_none_or(|expires| Timestamp::now() + MARGIN < expires)
    }
}

/// The unverified claims of a JSON Web Token. Verifying them is the API server's job.
#[derive(Deserialize)]
pub struct Claims {
    pub sub: Option<String>,
    pub exp: Option<f64>,
}

impl Claims {
    pub fn of(token: &str) -> Option<Self> {
        let payload = token.split('.').nth(1)?.trim_end_matches('=');
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(payload).ok()?).ok()
    }
}
