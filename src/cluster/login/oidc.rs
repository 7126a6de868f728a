//! The `oidc` auth provider: an ID token, renewed with a refresh token.

use std::collections::HashMap;

use jiff::Timestamp;
use serde::Deserialize;
use tower::BoxError;
use tracing::warn;

use super::credential::{Claims, Credential};
use super::kubeconfig::UserEntry;
use super::oauth::OauthClient;
use super::read_files;
use super::save::save;

#[derive(Deserialize)]
struct Discovery {
    token_endpoint: String,
}

/// `last` is the credential that has just expired or been refused.
pub async fn credential(
    settings: &HashMap<String, String>,
    last: Option<&Credential>,
    user_entry: Option<UserEntry>,
) -> Result<Credential, BoxError> {
    let setting = |key: &str| settings.get(key).filter(|value| !value.is_empty());
    let stored = setting("id-token").cloned().map(from_id_token);
    let refresh_token = last.and_then(|last| last.refresh_token.as_ref());
    let Some(refresh_token) = refresh_token.or(setting("refresh-token")) else {
        let stored = stored.filter(Credential::is_usable);
        return Ok(stored.ok_or("there is no unexpired `id-token`, and no `refresh-token`")?);
    };
    if let Some(stored) = stored.filter(|stored| last.is_none() && stored.is_usable()) {
        return Ok(stored);
    }

    let required = |key| setting(key).ok_or_else(|| format!("renewing the token needs `{key}`"));
    let (issuer, id) = (required("idp-issuer-url")?.trim_end_matches('/'), required("client-id")?);
    let client = OauthClient {
        authority_file: setting("idp-certificate-authority").cloned(),
        authority_data: setting("idp-certificate-authority-data").cloned(),
    };
    let Discovery { token_endpoint } =
        client.get(&format!("{issuer}/.well-known/openid-configuration")).await?;
    let secret = setting("client-secret").map(String::as_str);
    let tokens = client.refresh(&token_endpoint, id, secret, refresh_token).await?;
    let id_token = tokens.id_token.ok_or("the issuer's reply has no id_token")?;
    let next = tokens.refresh_token.filter(|it| !it.is_empty());
    let next = next.unwrap_or_else(|| refresh_token.clone());
    if let Some(user) = user_entry {
        let (id_token, to_save) = (id_token.clone(), next.clone());
        let saved = read_files(move || save(&user, &id_token, &to_save)).await;
        if let Err(error) = saved
            && next != *refresh_token
        {
            warn!(
                "cannot save the new OIDC refresh token, so a restart or kubectl may need a new login: {error}"
            );
        }
    }
    Ok(Credential { refresh_token: Some(next), ..from_id_token(id_token) })
}

fn from_id_token(token: String) -> Credential {
    let expires = Claims::of(&token).and_then(|claims| claims.exp);
    Credential::bearer(token, expires.and_then(|second| Timestamp::from_second(second as i64).ok()))
}
