//! The `gcp` auth provider: a stored token, a command such as gcloud, or a credentials file.
//!
//! Google's libraries fall back to the metadata server. This provider does not, since that would log in as the node.

use std::collections::HashMap;
use std::env;
use std::path::PathBuf;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::{SignedDuration, Timestamp};
use rustls::SignatureScheme;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::process::Command;
use tower::BoxError;

use super::credential::Credential;
use super::kubeconfig::{file_error, read};
use super::oauth::OauthClient;
use super::program::json_output;
use super::{LoginError, read_files};
use crate::crypto;

const SCOPES: &str =
    "https://www.googleapis.com/auth/cloud-platform,https://www.googleapis.com/auth/userinfo.email";
const TOKEN_URL: &str = "https://oauth2.googleapis.com/token";

#[derive(Deserialize)]
struct CredentialsFile {
    token_uri: Option<String>,
    #[serde(flatten)]
    account: Account,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Account {
    AuthorizedUser { client_id: String, client_secret: String, refresh_token: String },
    ServiceAccount { client_email: String, private_key: String },
}

/// `last` is the credential that has just expired or been refused.
pub async fn credential(
    settings: &HashMap<String, String>,
    last: Option<&Credential>,
) -> Result<Credential, BoxError> {
    let setting = |key: &str| settings.get(key).map(String::as_str).filter(|text| !text.is_empty());
    if let (None, Some(token)) = (last, setting("access-token")) {
        let expires = setting("expiry").and_then(|text| text.parse().ok());
        let stored = Credential::bearer(token.into(), expires);
        if stored.is_usable() {
            return Ok(stored);
        }
    }
    let Some(path) = setting("cmd-path") else {
        return from_file(setting("scopes").unwrap_or(SCOPES)).await;
    };

    // Without `cmd-args`, the arguments may stand in `cmd-path`.
    let (program, arguments) = match setting("cmd-args") {
        Some(arguments) => (path, arguments),
        None => path.split_once(' ').unwrap_or((path, "")),
    };
    let output: Value = json_output(Command::new(program).args(arguments.split_whitespace()))
        .await
        .map_err(|error| format!("the command {program:?} {error}"))?;
    let token_key = setting("token-key").unwrap_or("{.access_token}");
    let token = field(&output, token_key)
        .ok_or_else(|| format!("the command {program:?} printed no {token_key}"))?;
    let expiry = field(&output, setting("expiry-key").unwrap_or("{.token_expiry}"));
    Ok(Credential::bearer(token.into(), expiry.and_then(|text| text.parse().ok())))
}

/// Follows a path such as `{.credential.access_token}`.
fn field<'a>(document: &'a Value, path: &str) -> Option<&'a str> {
    let mut keys = path.trim_matches(['{', '}', '$', '.']).split('.');
    keys.try_fold(document, |value, key| value.get(key))?.as_str()
}

async fn from_file(scopes: &str) -> Result<Credential, BoxError> {
    let CredentialsFile { token_uri, account } = read_files(read_credentials).await?;
    let (client, url) = (OauthClient::default(), token_uri.as_deref().unwrap_or(TOKEN_URL));
    let tokens = match account {
        Account::AuthorizedUser { client_id, client_secret, refresh_token } => {
            client.refresh(url, &client_id, Some(&client_secret), &refresh_token).await?
        }
        // RFC 7523 section 2.1.
        Account::ServiceAccount { client_email, private_key } => {
            let (now, scope) = (Timestamp::now().as_second(), scopes.replace(',', " "));
            let claims = json!({
                "iss": client_email, "aud": url, "scope": scope, "iat": now, "exp": now + 3000,
            });
            let assertion = sign(&claims, &private_key)
                .ok_or("the service account's private_key is not an RSA key in PEM")?;
            let grant_type = "urn:ietf:params:oauth:grant-type:jwt-bearer";
            client.grant(url, &[("grant_type", grant_type), ("assertion", &assertion)]).await?
        }
    };
    let lifetime = tokens.expires_in.and_then(|seconds| seconds.as_i64());
    let expires = lifetime
        .and_then(|seconds| Timestamp::now().checked_add(SignedDuration::from_secs(seconds)).ok());
    Ok(Credential::bearer(tokens.access_token.ok_or("the reply has no access_token")?, expires))
}

fn read_credentials() -> Result<CredentialsFile, LoginError> {
    let variable = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let path = variable("GOOGLE_APPLICATION_CREDENTIALS").unwrap_or_else(|| {
        variable("CLOUDSDK_CONFIG")
            .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".config/gcloud"))
            .join("application_default_credentials.json")
    });
    if !path.exists() {
        let advice = "there is no such file, and the metadata server is never asked. Set \
            $GOOGLE_APPLICATION_CREDENTIALS, or use gke-gcloud-auth-plugin";
        return Err(file_error(path, advice));
    }
    serde_json::from_str(&read(&path)?)
        .map_err(|_| file_error(path, "it is not a service_account or authorized_user file"))
}

/// A JSON Web Token signed with RS256.
fn sign(claims: &Value, key: &str) -> Option<String> {
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).ok()?;
    let key = crypto::provider().key_provider.load_private_key(key).ok()?;
    let signer = key.choose_scheme(&[SignatureScheme::RSA_PKCS1_SHA256])?;
    let encode = |bytes: &[u8]| BASE64_URL_SAFE_NO_PAD.encode(bytes);
    let header = encode(br#"{"alg":"RS256","typ":"JWT"}"#);
    let message = format!("{header}.{}", encode(claims.to_string().as_bytes()));
    let signature = encode(&signer.sign(message.as_bytes()).ok()?);
    Some(format!("{message}.{signature}"))
}
