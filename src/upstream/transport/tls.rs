//! The TLS client for `tls://` upstreams (RFC 7858).

use std::sync::Arc;

use tokio_rustls::TlsConnector;

use crate::crypto::{self, TlsError, Trust};
use crate::upstream::Settings;

/// `None` if no upstream uses TLS.
pub fn connector(settings: &Settings) -> Result<Option<TlsConnector>, String> {
    if !settings.uses_tls() {
        return Ok(None);
    }
    let trust = settings.tls.roots.clone().map_or(Trust::System, Trust::Certificates);
    match crypto::client_config(trust, settings.tls.identity.clone()) {
        Ok(config) => Ok(Some(Arc::new(config).into())),
        Err(TlsError::NoAuthority) => Err(
            "no usable CA certificate to verify upstreams with; name a bundle with `tls CA_FILE`"
                .into(),
        ),
        Err(error) => Err(format!("cannot use the client certificate and key of `tls`: {error}")),
    }
}
