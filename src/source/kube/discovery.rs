//! Learning the cluster's name from its OIDC issuer, which kOps sets to `https://api.internal.<cluster>`.

use std::sync::Arc;
use std::time::Duration;

use hyper::{StatusCode, Uri};
use serde::Deserialize;
use tokio::time::Instant;
use tracing::{info, warn};

use super::api::{Api, ApiError, Call};
use super::backoff::Backoff;
use super::publisher::Publisher;
use crate::wire::Name;

const PATH: &str = "/.well-known/openid-configuration";
/// The kubeconfig may come to mean another cluster.
const RECHECK: Duration = Duration::from_secs(600);
/// An API server that is starting forbids everything until it has read its roles. A refusal is
/// believed only when it lasts this long while a watch is let in.
const LASTING: Duration = Duration::from_secs(3);

#[derive(Deserialize)]
struct Document {
    issuer: String,
}

pub async fn follow(mut api: Api, publisher: Arc<Publisher>) {
    let call = Call { path: PATH.into(), action: format!("get {PATH}") };
    let mut backoff = Backoff::default();
    let mut refused_since: Option<Instant> = None;
    let mut complaint = String::new();
    let mut complain = |cause: String| {
        if complaint != cause {
            warn!(
                "cannot learn the cluster's name: {cause}. Set `cluster NAME` in `endpoints`, or \
                 --cluster; names that need no cluster name are served meanwhile"
            );
            complaint = cause;
        }
    };
    loop {
        match api.get::<Document>(&call).await {
            Ok(Document { issuer }) => {
                let cluster = cluster_of(&issuer);
                match &cluster {
                    None => complain(format!("the issuer {issuer:?} is not api.internal.NAME")),
                    Some(name) if cluster != publisher.cluster() => info!("the cluster is {name}"),
                    Some(_) => {}
                }
                // When a cluster moves its issuer elsewhere, old tokens still carry the old name.
                publisher.set_cluster(cluster.or(publisher.cluster()));
                api.close();
                (backoff, refused_since) = (Backoff::default(), None);
                tokio::time::sleep(RECHECK).await;
            }
            Err(error) => {
                api.hang_up(&error);
                // The watches report a server that cannot be reached or does not know us.
                refused_since = (is_an_answer(&error) && publisher.is_watching())
                    .then(|| refused_since.unwrap_or_else(Instant::now));
                let has_lasted = refused_since.is_some_and(|since| since.elapsed() >= LASTING);
                if has_lasted && publisher.cluster().is_none() {
                    complain(error.to_string());
                    publisher.set_cluster(None);
                }
                backoff.pause().await;
            }
        }
    }
}

fn is_an_answer(error: &ApiError) -> bool {
    error.is_malformed()
        || error.status().is_some_and(|status| {
            ![StatusCode::UNAUTHORIZED, StatusCode::TOO_MANY_REQUESTS].contains(&status)
                && !status.is_server_error()
        })
}

fn cluster_of(issuer: &str) -> Option<Name> {
    let host: Name = issuer.parse::<Uri>().ok()?.host()?.parse().ok()?;
    let prefix: Name = "api.internal".parse().ok()?;
    Some(host.view().strip_prefix(prefix.view())?.to_name())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kops_issuer_names_the_cluster() {
        for (issuer, cluster) in [
            ("https://api.internal.demo.k8s.local", Some("demo.k8s.local")),
            ("https://API.internal.prod.example:8443/", Some("prod.example")),
            ("https://kubernetes.default.svc.cluster.local", None),
            ("https://bucket.example/api.internal.demo.k8s.local", None),
            ("https://api.internal", None),
            ("", None),
        ] {
            assert_eq!(cluster_of(issuer), cluster.map(|name| name.parse().unwrap()), "{issuer}");
        }
    }
}
