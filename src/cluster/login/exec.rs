//! Exec plugins, as GKE, EKS and AKS use them (`client.authentication.k8s.io`).

use kube::config::{ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;
use tokio::process::Command;

use super::LoginError;
use super::credential::{ClientCertificate, Credential};
use super::program::{ProgramError, json_output};

#[derive(Deserialize)]
struct Output {
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<String>,
}

pub async fn credential(plugin: &ExecConfig) -> Result<Credential, LoginError> {
    let program = plugin
        .command
        .as_ref()
        .ok_or_else(|| LoginError::Settings("the kubeconfig's `exec` has no `command`".into()))?;
    let failure =
        |cause: &str| LoginError::Plugin { program: program.clone(), cause: cause.into() };
    if plugin.interactive_mode == Some(ExecInteractiveMode::Always) {
        return Err(failure("needs a terminal (`interactiveMode: Always`), and a server has none"));
    }

    let mut input = json!({
        "apiVersion": plugin.api_version,
        "kind": "ExecCredential",
        "spec": { "interactive": false },
    });
    if let Some(cluster) = &plugin.cluster {
        input["spec"]["cluster"] = json!(cluster);
    }
    let variables = plugin.env.iter().flatten();
    let mut command = Command::new(program);
    command
        .args(plugin.args.iter().flatten())
        .envs(variables.filter_map(|entry| entry.get("name").zip(entry.get("value"))))
        .env("KUBERNETES_EXEC_INFO", input.to_string());

    let Output { status } =
        json_output(&mut command).await.map_err(|error| match (&error, &plugin.install_hint) {
            (ProgramError::Missing, Some(hint)) => failure(&format!("{error}: {}", hint.trim())),
            _ => failure(&error.to_string()),
        })?;
    let given = |field: Option<String>| field.filter(|text| !text.is_empty());
    let token = given(status.token);
    let certificate = given(status.client_certificate_data).zip(given(status.client_key_data));
    if token.is_none() && certificate.is_none() {
        return Err(failure("gave neither a token nor a certificate with its key"));
    }
    let expires = given(status.expiration_timestamp).map(|text| text.parse()).transpose();
    Ok(Credential {
        token,
        certificate: certificate
            .map(|(chain, key)| ClientCertificate { chain: chain.into(), key: key.into() }),
        expires: expires
            .map_err(|_| failure("gave an expirationTimestamp that is not RFC 3339"))?,
        ..Credential::default()
    })
}
