//! The API server's address, and the credentials for it.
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
mod save;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{AUTHORIZATION, HeaderValue};
use kube::Config;
use kube::config::AuthInfo;
use secrecy::ExposeSecret;
use tokio::sync::Mutex;
use tokio::time::timeout;

use self::credential::{Claims, ClientCertificate, Credential};
use self::kubeconfig::{LoadedKubeconfig, UserEntry};
use super::dial::{Dialer, Hints};
use crate::tasks::unblock;

const FILE_DEADLINE: Duration = Duration::from_secs(10);

/// Held from reading an OIDC refresh token to saving the next, so that no two logins spend the same one.
static OIDC_TURN: Mutex<()> = Mutex::const_new(());

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Kubeconfig {
    pub path: PathBuf,
    pub context: Option<String>,
}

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

/// The settings and credentials for one API call.
#[derive(Clone)]
pub struct ApiAccess {
    /// Its `headers` hold the token.
    pub config: Config,
    certificate: Option<ClientCertificate>,
    /// The user that the credentials claim to be, for messages.
    pub identity: String,
    issued: Option<Arc<Credential>>,
}

impl ApiAccess {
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
            && self.certificate == other.certificate
    }

    /// Makes a dialer on the blocking pool, so `hints` may block.
    pub async fn dialer(
        &self,
        hints: impl FnOnce() -> Hints + Send + 'static,
    ) -> Result<Dialer, LoginError> {
        let identity = self.certificate.as_ref().map(ClientCertificate::parse).transpose();
        let identity = identity.map_err(|cause| LoginError::Settings(cause.into()))?;
        let config = self.config.clone();
        read_files(move || Dialer::new(&config, identity, hints()).map_err(LoginError::Settings))
            .await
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

    async fn load(&self) -> Result<LoadedKubeconfig, LoginError> {
        let choice = self.kubeconfig.clone();
        read_files(move || kubeconfig::load(choice.as_ref())).await
    }

    pub async fn access(&self) -> Result<ApiAccess, LoginError> {
        let loaded = self.load().await?;
        let provider = loaded.config.auth_info.auth_provider.as_ref();
        let (_turn, loaded) = match provider.is_some_and(|it| it.name == "oidc") {
            true => (Some(OIDC_TURN.lock().await), self.load().await?),
            false => (None, loaded),
        };
        let LoadedKubeconfig { mut config, certificate, origin, user_entry } = loaded;
        let (user, headers) = (&config.auth_info, &mut config.headers);
        let has_own = user.token.is_some() || certificate.is_some();
        let issued = self.issue(&config.cluster_url, user, user_entry, has_own).await?;
        let certificate = issued.as_ref().and_then(|it| it.certificate.clone()).or(certificate);

        let token = issued.as_ref().and_then(|issued| issued.token.as_deref());
        let token = token.or(user.token.as_ref().map(ExposeSecret::expose_secret)).map(str::trim);
        if let Some(token) = token {
            headers.push((AUTHORIZATION, secret_header(&format!("Bearer {token}"), &origin)?));
        } else if let (Some(name), Some(password)) = (&user.username, &user.password) {
            let pair = BASE64_STANDARD.encode(format!("{name}:{}", password.expose_secret()));
            headers.push((AUTHORIZATION, secret_header(&format!("Basic {pair}"), &origin)?));
        }
        let identity = match token.and_then(Claims::of).and_then(|claims| claims.sub) {
            Some(subject) => format!("{subject} ({origin})"),
            None => origin,
        };
        Ok(ApiAccess { config, certificate, identity, issued })
    }

    /// Asks the user's plugin or provider, unless its last credential is still good. As with
    /// kubectl, a plugin is not run for a user who `has_own` token or certificate.
    async fn issue(
        &self,
        server: &hyper::Uri,
        user: &AuthInfo,
        user_entry: Option<UserEntry>,
        has_own: bool,
    ) -> Result<Option<Arc<Credential>>, LoginError> {
        let purpose = (server.clone(), serde_json::to_value(user).ok());
        let mut issued = self.issued.lock().await;
        let last = issued.as_ref().filter(|last| last.purpose == purpose);
        let last = last.map(|last| &last.credential);
        if let Some(credential) = last.filter(|last| last.is_usable()) {
            return Ok(Some(credential.clone()));
        }
        let last = last.map(Arc::as_ref);
        let credential = Arc::new(match (&user.auth_provider, &user.exec) {
            (Some(provider), _) => match provider.name.as_str() {
                "oidc" => oidc::credential(&provider.config, last, user_entry).await,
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
