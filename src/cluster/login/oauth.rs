//! Talking to an OAuth 2.0 server (RFC 6749), for the `oidc` and `gcp` providers.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE};
use hyper::http::request::Builder;
use hyper::{Request, StatusCode, Uri};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::kubeconfig::read;
use super::{LoginError, read_files};
use crate::cluster::dial::{Dialer, Hints};
use crate::cluster::http::{self, HttpClient, HttpError};
use crate::cluster::{proxy, url};

/// The error codes of RFC 6749 section 5.2. Any other text from the server might echo a secret.
const KNOWN_ERRORS: [&str; 6] = [
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
];

#[derive(Debug, thiserror::Error)]
pub enum OAuthError {
    #[error("the token server's URL must begin with https://")]
    NotHttps,
    #[error(transparent)]
    Settings(#[from] LoginError),
    #[error("no answer from {server}: {cause}")]
    Broken { server: String, cause: HttpError },
    #[error("{server} answered {status} ({reason})")]
    Refused { server: String, status: StatusCode, reason: &'static str },
}

#[derive(Deserialize)]
pub struct Tokens {
    pub access_token: Option<String>,
    pub id_token: Option<String>,
    pub refresh_token: Option<String>,
    /// Seconds: a number, or from some servers a string.
    pub expires_in: Option<serde_json::Value>,
}

#[derive(Deserialize)]
struct Refusal {
    error: String,
}

/// An OAuth client, which trusts the system's CAs unless one is given.
#[derive(Default, Clone)]
pub struct OauthClient {
    pub authority_file: Option<String>,
    pub authority_data: Option<String>,
}

impl OauthClient {
    pub async fn get<T: DeserializeOwned>(&self, url: &str) -> Result<T, OAuthError> {
        self.send(url, Request::builder(), String::new()).await
    }

    pub async fn grant(&self, url: &str, form: &[(&str, &str)]) -> Result<Tokens, OAuthError> {
        self.post(url, Request::builder(), form).await
    }

    /// Servers differ in where they want the client's secret (RFC 6749 section 2.3.1), so try both.
    pub async fn refresh(
        &self,
        url: &str,
        id: &str,
        secret: Option<&str>,
        refresh_token: &str,
    ) -> Result<Tokens, OAuthError> {
        let mut form = vec![("grant_type", "refresh_token"), ("refresh_token", refresh_token)];
        if let Some(secret) = secret {
            let escape =
                |text: &str| String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()));
            let pair = BASE64_STANDARD.encode(format!("{}:{}", escape(id), escape(secret)));
            let request = Request::builder().header(AUTHORIZATION, format!("Basic {pair}"));
            match self.post(url, request, &form).await {
                Err(OAuthError::Refused { status, reason, .. })
                    if status.is_client_error() && reason != "invalid_grant" => {}
                outcome => return outcome,
            }
            form.push(("client_secret", secret));
        }
        form.push(("client_id", id));
        self.grant(url, &form).await
    }

    async fn post(
        &self,
        url: &str,
        request: Builder,
        form: &[(&str, &str)],
    ) -> Result<Tokens, OAuthError> {
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        let request = request.header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        self.send(url, request.method("POST"), body).await
    }

    async fn send<T: DeserializeOwned>(
        &self,
        url: &str,
        request: Builder,
        body: String,
    ) -> Result<T, OAuthError> {
        let request = request.uri(url).body(body.into_bytes().into()).ok();
        let request = request.filter(|request| request.uri().scheme_str() == Some("https"));
        let request = request.ok_or(OAuthError::NotHttps)?;
        let (client, url) = (self.clone(), request.uri().clone());
        let server = url::origin(&url);
        let http = HttpClient::new(read_files(move || client.dialer(url)).await?.into());
        let exchange = async {
            let (head, body) = http.send(request).await?.into_parts();
            if head.status.is_success() {
                return Ok(Ok(http::read_json(body).await?));
            }
            let code = http::read_json(body).await.ok().map(|refusal: Refusal| refusal.error);
            let reason = KNOWN_ERRORS.into_iter().find(|&known| code.as_deref() == Some(known));
            let reason = reason.unwrap_or("no known reason");
            Ok(Err(OAuthError::Refused { server: server.clone(), status: head.status, reason }))
        };
        exchange.await.map_err(|cause| OAuthError::Broken { server, cause })?
    }

    /// Makes a dialer. It reads files, so it blocks.
    fn dialer(self, url: Uri) -> Result<Dialer, LoginError> {
        let bundle = match (self.authority_data, self.authority_file) {
            (Some(data), _) => Some(BASE64_STANDARD.decode(data).unwrap_or_default()),
            (None, path) => path.map(read).transpose()?.map(String::into_bytes),
        };
        let mut config = kube::Config::new(url);
        config.proxy_url = proxy::from_environment(&config.cluster_url);
        config.root_cert = bundle.map(|pem| {
            CertificateDer::pem_slice_iter(&pem).flatten().map(|it| it.to_vec()).collect()
        });
        Dialer::new(&config, None, Hints::default()).map_err(LoginError::Settings)
    }
}
