//! The TLS client for `tls://` upstreams (RFC 7858).

use std::sync::Arc;

use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;

use super::Settings;

/// `None` if no upstream uses TLS.
pub fn connector(settings: &Settings) -> Result<Option<TlsConnector>, String> {
    if !settings.uses_tls() {
        return Ok(None);
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(
        settings
            .tls
            .roots
            .clone()
            .unwrap_or_else(|| rustls_native_certs::load_native_certs().certs),
    );
    if roots.is_empty() {
        return Err(
            "no usable CA certificate to verify upstreams with; name a bundle with `tls CA_FILE`"
                .into(),
        );
    }
    let builder = ClientConfig::builder_with_provider(crate::crypto::provider().clone())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_root_certificates(roots);
    let config = match settings.tls.identity.clone() {
        Some(identity) => {
            builder.with_client_auth_cert(identity.chain, identity.key).map_err(|error| {
                format!("cannot use the client certificate and key of `tls`: {error}")
            })?
        }
        None => builder.with_no_client_auth(),
    };
    Ok(Some(Arc::new(config).into()))
}
