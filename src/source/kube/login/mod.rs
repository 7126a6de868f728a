//! Where the API server is and who we are to it.
//!
//! Files are read again for every call, so a new token, certificate or CA needs no signal. kube
//! reads the kubeconfig, but plugins and providers are run here: kube would run them with no
//! deadline, quote their output in errors, and keep a refused token until it expires.
//!
//! No type that holds a secret is `Debug`, and no error quotes a file's or a program's content.

mod credential;
mod exec;
mod gcp;
mod kubeconfig;
mod oauth;
mod oidc;
mod program;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use kube::Config;
use kube::client::ConfigExt;
use kube::config::AuthInfo;
use secrecy::ExposeSecret;
use tokio::sync::Mutex;
use tokio::time::timeout;
use tower::{Layer, ServiceExt};

use self::credential::{Claims, Credential};
use super::unblock;
use crate::source::Kubeconfig;

const FILE_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum LoginError {
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("{0}")]
    Settings(String),
    #[error("the credential plugin {program:?} {cause}")]
    Plugin { program: String, cause: String },
    #[error("the {name} auth provider: {cause}")]
    Provider { name: String, cause: String },
}

/// All that one call needs.
#[derive(Clone)]
pub struct Access {
    /// With the client certificate inline, and no other way to log in.
    pub config: Config,
    pub headers: HeaderMap,
    /// Who we claim to be, for messages.
    pub identity: String,
    issued: Option<Arc<Credential>>,
}

impl Access {
    /// The server said 401, so the next call needs a new credential.
    pub fn reject(&self) {
        if let Some(credential) = &self.issued {
            credential.rejected.store(true, Ordering::Relaxed);
        }
    }

    pub fn can_share_connection(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.config, &other.config);
        ours.cluster_url == theirs.cluster_url
            && ours.proxy_url == theirs.proxy_url
            && ours.root_cert == theirs.root_cert
            && ours.tls_server_name == theirs.tls_server_name
            && ours.accept_invalid_certs == theirs.accept_invalid_certs
            && ours.auth_info.client_certificate_data == theirs.auth_info.client_certificate_data
    }
}

pub struct Login {
    kubeconfig: Option<Kubeconfig>,
    /// Held while a plugin runs, so that several watches cause one run.
    issued: Mutex<Option<Issued>>,
}

struct Issued {
    /// The server and the kubeconfig's user that the credential is for.
    purpose: (hyper::Uri, Option<serde_json::Value>),
    credential: Arc<Credential>,
}

impl Login {
    pub fn new(kubeconfig: Option<Kubeconfig>) -> Self {
        Self { kubeconfig, issued: Mutex::default() }
    }

    pub async fn access(&self) -> Result<Access, LoginError> {
        let choice = self.kubeconfig.clone();
        let (mut config, origin) = read_files(move || kubeconfig::load(choice.as_ref())).await?;
        // As with kubectl, credentials never travel in the clear. `kubectl proxy` needs none.
        if config.cluster_url.scheme_str() == Some("http") {
            config.auth_info = AuthInfo::default();
        }
        let mut headers = impersonation(&config).await?;
        let user = std::mem::take(&mut config.auth_info);
        let issued = self.issue(&config.cluster_url, &user).await?;

        let tls = &mut config.auth_info;
        if let Some(certificate) = issued.as_ref().and_then(|issued| issued.certificate.as_ref()) {
            tls.client_certificate_data = Some(BASE64_STANDARD.encode(&certificate.chain));
            tls.client_key_data = Some(BASE64_STANDARD.encode(&certificate.key).into());
        } else {
            tls.client_certificate_data = user.client_certificate_data.clone();
            tls.client_key_data = user.client_key_data.clone();
        }

        let token = issued.as_ref().and_then(|issued| issued.token.as_deref());
        let token = token.or(user.token.as_ref().map(ExposeSecret::expose_secret)).map(str::trim);
        if let Some(token) = token {
            headers.insert(AUTHORIZATION, secret_header(&format!("Bearer {token}"), &origin)?);
        } else if let (Some(name), Some(password)) = (&user.username, &user.password) {
            let pair = BASE64_STANDARD.encode(format!("{name}:{}", password.expose_secret()));
            headers.insert(AUTHORIZATION, secret_header(&format!("Basic {pair}"), &origin)?);
        }
        let identity = match token.and_then(Claims::of).and_then(|claims| claims.sub) {
            Some(subject) => format!("{subject} ({origin})"),
            None => origin,
        };
        Ok(Access { config, headers, identity, issued })
    }

    /// Asks the user's plugin or provider, unless its last credential is still good.
    async fn issue(
        &self,
        server: &hyper::Uri,
        user: &AuthInfo,
    ) -> Result<Option<Arc<Credential>>, LoginError> {
        let purpose = (server.clone(), serde_json::to_value(user).ok());
        let mut issued = self.issued.lock().await;
        let last = issued.as_ref().filter(|last| last.purpose == purpose);
        let last = last.map(|last| &last.credential);
        if let Some(credential) = last.filter(|last| last.is_usable()) {
            return Ok(Some(credential.clone()));
        }
        let last = last.map(Arc::as_ref);
        let has_own = user.token.is_some() || user.client_certificate_data.is_some();
        let credential = Arc::new(match (&user.auth_provider, &user.exec) {
            (Some(provider), _) => match provider.name.as_str() {
                "oidc" => oidc::credential(&provider.config, last).await,
                "gcp" => gcp::credential(&provider.config, last).await,
                "azure" => Err("Kubernetes has removed it. Install kubelogin \
                    (https://azure.github.io/kubelogin) and run `kubelogin convert-kubeconfig`"
                    .into()),
                _ => Err("it is unknown. Use oidc, gcp or an exec plugin".into()),
            }
            .map_err(|cause| LoginError::Provider {
                name: provider.name.clone(),
                cause: cause.to_string(),
            })?,
            (None, Some(plugin)) if !has_own => exec::credential(plugin).await?,
            _ => return Ok(None),
        });
        *issued = Some(Issued { purpose, credential: credential.clone() });
        Ok(Some(credential))
    }
}

async fn read_files<T: Send + 'static>(
    read: impl FnOnce() -> Result<T, LoginError> + Send + 'static,
) -> Result<T, LoginError> {
    let hangs = |_| LoginError::Settings("reading the credential files hangs".into());
    timeout(FILE_DEADLINE, unblock(read)).await.map_err(hangs)?
}

fn secret_header(value: &str, origin: &str) -> Result<HeaderValue, LoginError> {
    let mut value = HeaderValue::from_str(value).map_err(|_| {
        LoginError::Settings(format!("the token of {origin} has a control character in it"))
    })?;
    value.set_sensitive(true);
    Ok(value)
}

/// The headers for a kubeconfig's `as` and its kin, which kube offers only as middleware.
async fn impersonation(config: &Config) -> Result<HeaderMap, LoginError> {
    let invalid = |error| LoginError::Settings(format!("cannot impersonate: {error}"));
    let headers_of = |request: hyper::Request<()>| async { Ok(request.into_parts().0.headers) };
    let service =
        config.extra_headers_layer().map_err(invalid)?.layer(tower::service_fn(headers_of));
    service.oneshot(hyper::Request::new(())).await
}
