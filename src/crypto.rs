//! The cryptography behind all TLS.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

/// Also makes it the process's default.
pub fn provider() -> &'static Arc<CryptoProvider> {
    // This fails only if a provider is installed already.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is small")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    CryptoProvider::get_default().expect("installed above")
}
