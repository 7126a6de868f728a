//! Finding and reading the kubeconfig or the pod's ServiceAccount. All of this blocks.

use std::path::{Path, PathBuf};
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Uri;
use kube::Config;
use kube::config::{AuthInfo, Kubeconfig as Document, KubeconfigError};
use secrecy::ExposeSecret;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use super::credential::ClientCertificate;
use super::{Kubeconfig, LoginError};
use crate::cluster::{proxy, url};
use crate::files;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub struct LoadedKubeconfig {
    /// The settings, with any token file already read into them.
    pub config: Config,
    pub certificate: Option<ClientCertificate>,
    /// Whose settings these are, for messages.
    pub origin: String,
    /// Absent for a ServiceAccount.
    pub user_entry: Option<UserEntry>,
}

/// Where a user is defined.
#[derive(Clone)]
pub struct UserEntry {
    pub path: PathBuf,
    pub name: String,
}

/// A configuration, with [`LoadedKubeconfig::origin`] and [`LoadedKubeconfig::user_entry`].
type Found = (Config, String, Option<UserEntry>);

pub fn load(choice: Option<&Kubeconfig>) -> Result<LoadedKubeconfig, LoginError> {
    let (mut config, origin, user_entry) = match choice {
        Some(Kubeconfig { path, context }) => {
            from_files(std::slice::from_ref(path), context.as_ref())?
        }
        None => from_environment()?,
    };
    // As with kubectl, credentials never travel in the clear. `kubectl proxy` needs none.
    if config.cluster_url.scheme_str() == Some("http") {
        config.auth_info = AuthInfo::default();
    }
    read_token(&mut config.auth_info)?;
    Ok(LoadedKubeconfig {
        certificate: read_certificate(&config.auth_info)?,
        config,
        origin,
        user_entry,
    })
}

fn from_environment() -> Result<Found, LoginError> {
    let in_cluster = match env::var_os("KUBERNETES_SERVICE_HOST").map(|_| Config::incluster()) {
        Some(Ok(config)) => return Ok((config, "the pod's ServiceAccount".into(), None)),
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
            "{in_cluster}, and there is no kubeconfig at {}. Name one in $KUBECONFIG, or for \
             `endpoints` with `kubeconfig FILE` or --kubeconfig",
            joined(&candidates)
        )));
    }
    from_files(&paths, None)
}

fn from_files(paths: &[PathBuf], context: Option<&String>) -> Result<Found, LoginError> {
    let mut document = Document::default();
    let mut users = Vec::new();
    for path in paths {
        let text = files::decode(&fs::read(path).map_err(|it| file_error(path, it))?).into_owned();
        for next in parse(&text, path).ok_or_else(|| file_error(path, syntax_error(&text)))? {
            let entry = |name: &String| UserEntry { path: path.clone(), name: name.clone() };
            users.extend(next.auth_infos.iter().map(|named| entry(&named.name)));
            document = document.merge(next).map_err(|error| file_error(path, error))?;
        }
    }
    let files = joined(paths);
    document.current_context = context.cloned().or(document.current_context);
    let context = (document.contexts.iter())
        .find(|named| Some(&named.name) == document.current_context.as_ref())
        .and_then(|named| named.context.clone())
        .unwrap_or_default();
    let cluster = document.clusters.iter_mut().find(|named| named.name == context.cluster);
    // Without a `proxy-url` kube reads $HTTPS_PROXY, and fails on a bad one even if it is not to be used.
    let cluster = cluster.and_then(|it| it.cluster.as_mut()).filter(|it| it.proxy_url.is_none());
    let lacks_proxy = cluster.map(|it| it.proxy_url = Some("unset".into())).is_some();
    let mut config =
        Config::try_from(document).map_err(|error| file_error(&files, explain(error)))?;
    config.cluster_url = server_url(&config.cluster_url)
        .ok_or_else(|| file_error(&files, "the cluster's `server` is not an https:// URL"))?;
    if lacks_proxy {
        config.proxy_url = proxy::from_environment(&config.cluster_url);
        let plugin = config.auth_info.exec.iter_mut();
        plugin.flat_map(|it| &mut it.cluster).for_each(|cluster| cluster.proxy_url = None);
    }
    let user = context.user.unwrap_or_default();
    Ok((config, format!("user {user:?} of {files}"), users.into_iter().find(|it| it.name == user)))
}

/// A bare host and port mean HTTPS.
fn server_url(url: &Uri) -> Option<Uri> {
    url.host().filter(|_| matches!(url.scheme_str(), None | Some("https" | "http")))?;
    format!("{}{}", url::origin(url), url.path()).parse().ok()
}

/// kube's own reader refuses some files that kubectl writes, such as one with `config: null`.
pub fn parse(text: &str, path: &Path) -> Option<Vec<Document>> {
    let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
    // Only typed reading knows that `token: 123` or `name: no` is text.
    let typed =
        Document::from_yaml(text).ok().and_then(|document| serde_json::to_value(document).ok());
    let untyped = || serde_saphyr::from_multiple_with_options(text, options).ok();
    let mut documents = Value::Array(typed.map(|document| vec![document]).or_else(untyped)?);
    normalize(&mut documents, path.parent()?);
    serde_json::from_value(documents).ok()
}

/// To kubectl an empty value is unset, paths start at the file's folder, and base64 may span lines.
fn normalize(value: &mut Value, folder: &Path) {
    const PATHS: [&str; 4] =
        ["certificate-authority", "client-certificate", "client-key", "tokenFile"];
    value.as_array_mut().into_iter().flatten().for_each(|item| normalize(item, folder));
    let Some(fields) = value.as_object_mut() else { return };
    fields.retain(|_, value| !(value.is_null() || value == ""));
    for (key, value) in fields {
        // These two fields are opaque, since their content is for a plugin.
        if key != "env" && key != "extensions" {
            normalize(value, folder);
        }
        match (key.as_str(), value) {
            (key, Value::String(path))
                if PATHS.contains(&key) || key == "command" && path.contains('/') =>
            {
                *path = folder.join(&path).display().to_string();
            }
            (key, Value::String(data)) if key.ends_with("-data") => data.retain(|c| c > ' '),
            ("context", context) => require(context, "cluster"),
            ("clusters" | "contexts" | "users", Value::Array(list)) => {
                list.iter_mut().for_each(|entry| require(entry, "name"));
            }
            ("env", Value::Array(list)) => {
                let values = list.iter_mut().filter_map(|variable| variable.get_mut("value"));
                values.filter(|value| value.is_null()).for_each(|value| *value = "".into());
            }
            ("extensions", Value::Array(list)) => list.retain(|it| it.get("extension").is_some()),
            _ => {}
        }
    }
}

/// Adds an empty field if it is missing. kube's types require it, and kubectl's do not.
fn require(object: &mut Value, key: &str) {
    if let Some(fields) = object.as_object_mut() {
        fields.entry(key).or_insert("".into());
    }
}

/// Reports only the position. The parser's own message shows the lines around the fault, tokens included.
fn syntax_error(text: &str) -> String {
    let place = match Document::from_yaml(text) {
        Err(KubeconfigError::Parse(error)) => error.location(),
        _ => None,
    };
    let place = place.map(|at| format!("line {}, column {}: ", at.line(), at.column()));
    place.unwrap_or_default() + "not a valid kubeconfig"
}

fn explain(error: KubeconfigError) -> String {
    match error {
        KubeconfigError::LoadContext(name) => format!("it has no context {name:?}"),
        KubeconfigError::CurrentContextNotSet => {
            "it has no current-context. Name one with `kubeconfig FILE CONTEXT`".into()
        }
        other => other.to_string(),
    }
}

/// The file wins over an inline token, unless it cannot be read.
fn read_token(user: &mut AuthInfo) -> Result<(), LoginError> {
    let Some(path) = user.token_file.take() else { return Ok(()) };
    match read(&path) {
        Ok(token) if !token.trim().is_empty() => user.token = Some(token.into()),
        _ if user.token.is_some() => {}
        Ok(_) => return Err(file_error(path, "the token file is empty")),
        Err(error) => return Err(error),
    }
    Ok(())
}

fn read_certificate(user: &AuthInfo) -> Result<Option<ClientCertificate>, LoginError> {
    let invalid = |cause: &str| LoginError::Settings(cause.into());
    let load = |data: Option<&str>, path: &Option<String>| match (data, path) {
        (Some(data), _) => BASE64_STANDARD
            .decode(data)
            .map_err(|_| invalid("the client certificate or its key is not valid base64")),
        (None, Some(path)) => fs::read(path).map_err(|error| file_error(path, error)),
        (None, None) => Err(invalid("a client certificate and its key must be given together")),
    };
    if user.client_certificate_data.is_none() && user.client_certificate.is_none() {
        return Ok(None);
    }
    let key = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
    Ok(Some(ClientCertificate {
        chain: load(user.client_certificate_data.as_deref(), &user.client_certificate)?,
        key: load(key, &user.client_key)?,
    }))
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
