//! Finding and reading the kubeconfig or the pod's ServiceAccount. All of this blocks.

use std::path::{Path, PathBuf};
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::Config;
use kube::config::{AuthInfo, Kubeconfig as Document, KubeconfigError};

use super::LoginError;
use crate::source::Kubeconfig;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// The settings with every file inline, and words for whose they are.
pub fn load(choice: Option<&Kubeconfig>) -> Result<(Config, String), LoginError> {
    let (mut config, origin) = match choice {
        Some(Kubeconfig { path, context }) => {
            from_files(std::slice::from_ref(path), context.as_ref())?
        }
        None => from_environment()?,
    };
    inline_files(&mut config.auth_info)?;
    Ok((config, origin))
}

fn from_environment() -> Result<(Config, String), LoginError> {
    let in_cluster = match env::var_os("KUBERNETES_SERVICE_HOST").map(|_| Config::incluster()) {
        Some(Ok(config)) => return Ok((config, "the pod's ServiceAccount".into())),
        Some(Err(error)) => format!("no ServiceAccount is mounted at {SERVICE_ACCOUNT} ({error})"),
        None => "this is not a pod".into(),
    };
    let candidates: Vec<PathBuf> = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => vec![env::home_dir().unwrap_or_default().join(".kube/config")],
    };
    // kubectl passes over the files of $KUBECONFIG that do not exist.
    let is_there = |path: &&PathBuf| path.try_exists().unwrap_or(true);
    let paths: Vec<_> = candidates.iter().filter(is_there).cloned().collect();
    if paths.is_empty() {
        return Err(LoginError::Settings(format!(
            "{in_cluster}, and there is no kubeconfig at {}. Name one with `kubeconfig FILE` in \
             `endpoints`, or --kubeconfig",
            joined(&candidates)
        )));
    }
    from_files(&paths, None)
}

fn from_files(paths: &[PathBuf], context: Option<&String>) -> Result<(Config, String), LoginError> {
    let mut document = Document::default();
    for path in paths {
        let merged = Document::read_from(path).and_then(|next| document.merge(next));
        document = merged.map_err(|error| file_error(path, explain(error)))?;
    }
    let files = joined(paths);
    document.current_context = context.cloned().or(document.current_context);
    let user = (document.contexts.iter())
        .find(|named| Some(&named.name) == document.current_context.as_ref())
        .and_then(|named| named.context.as_ref()?.user.clone());
    let mut config =
        Config::try_from(document).map_err(|error| file_error(&files, explain(error)))?;
    // kubectl takes a bare host and port to mean HTTPS.
    if let (None, Some(authority)) = (config.cluster_url.scheme(), config.cluster_url.authority()) {
        config.cluster_url = format!("https://{authority}").parse().unwrap_or_default();
    }
    if !matches!(config.cluster_url.scheme_str(), Some("https" | "http")) {
        return Err(file_error(&files, "the cluster's `server` is not an https:// URL"));
    }
    Ok((config, format!("user {:?} of {files}", user.unwrap_or_default())))
}

fn explain(error: KubeconfigError) -> String {
    match error {
        // The parser's own message shows the lines around the fault, tokens included.
        KubeconfigError::Parse(error) => match error.location() {
            Some(at) => {
                format!("line {}, column {}: not a valid kubeconfig", at.line(), at.column())
            }
            None => "not a valid kubeconfig".into(),
        },
        KubeconfigError::ReadConfig(error, _) => error.to_string(),
        KubeconfigError::LoadContext(name) => format!("it has no context {name:?}"),
        KubeconfigError::CurrentContextNotSet => {
            "it has no current-context. Name one with `kubeconfig FILE CONTEXT`".into()
        }
        other => other.to_string(),
    }
}

fn inline_files(user: &mut AuthInfo) -> Result<(), LoginError> {
    user.token =
        user.token.take().filter(|token| !secrecy::ExposeSecret::expose_secret(token).is_empty());
    if let Some(path) = user.token_file.take() {
        let token = read(&path)?;
        if token.trim().is_empty() {
            return Err(file_error(path, "the token file is empty"));
        }
        user.token = Some(token.into());
    }
    if let (None, Some(path)) = (&user.client_certificate_data, user.client_certificate.take()) {
        user.client_certificate_data = Some(BASE64_STANDARD.encode(read(path)?));
    }
    if let (None, Some(path)) = (&user.client_key_data, user.client_key.take()) {
        user.client_key_data = Some(BASE64_STANDARD.encode(read(path)?).into());
    }
    Ok(())
}

pub fn read(path: impl AsRef<Path>) -> Result<String, LoginError> {
    fs::read_to_string(&path).map_err(|error| file_error(path, error))
}

pub fn file_error(path: impl AsRef<Path>, cause: impl ToString) -> LoginError {
    LoginError::File { path: path.as_ref().into(), cause: cause.to_string() }
}

fn joined(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(":")
}
