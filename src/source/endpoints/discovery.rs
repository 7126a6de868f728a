//! Learning the cluster's name from its OIDC issuer, which kOps sets to `https://api.internal.<cluster>`.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use hyper::Uri;
use serde::Deserialize;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::publisher::{Publisher, Update};
use crate::cluster::{ApiServer, Backoff, Caller, cluster_in};
use crate::wire::Name;

const PATH: &str = "/.well-known/openid-configuration";
/// How often the name is checked again, since the kubeconfig may come to point at another cluster.
const RECHECK_SECONDS: RangeInclusive<u64> = 480..=720;
/// An API server that is starting forbids everything until it has read its roles. So a refusal is believed only once it
/// has lasted this long while a watch is working.
const REFUSAL_GRACE: Duration = Duration::from_secs(3);

/// For this long after a refusal, somebody may be about to grant the permission.
const QUICK_RETRY_PERIOD: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct Document {
    issuer: String,
}

pub async fn follow(server: Arc<ApiServer>, publisher: Arc<Publisher>) {
    let mut backoff = Backoff::default();
    let mut refused_since: Option<Instant> = None;
    let mut last_cause = String::new();
    let mut warn_once = |cause: String| {
        if last_cause != cause {
            warn!(
                "cannot learn the cluster's name: {cause}. Set `cluster NAME` in `endpoints`, or \
                 --cluster; names that need no cluster name are served meanwhile"
            );
            last_cause = cause;
        }
    };
    loop {
        let document = Caller::new(server.clone()).get(PATH).await;
        match document {
            Ok(Document { issuer }) => {
                let cluster = cluster_of(&issuer);
                match &cluster {
                    None => warn_once(format!("the issuer {issuer:?} is not api.internal.NAME")),
                    Some(name) if cluster != publisher.cluster() => info!("the cluster is {name}"),
                    Some(_) => {}
                }
                // When a cluster moves its issuer elsewhere, old tokens still carry the old name.
                publisher.send(Update::Cluster(cluster.or(publisher.cluster()))).await;
                (backoff, refused_since) = (Backoff::default(), None);
                sleep(Duration::from_secs(rand::random_range(RECHECK_SECONDS))).await;
            }
            Err(error) => {
                // An unreachable API server or a failed login is not reported here, since the watches report it.
                refused_since = (error.is_final() && publisher.is_watching())
                    .then(|| refused_since.unwrap_or_else(Instant::now));
                let has_lasted =
                    refused_since.is_some_and(|since| since.elapsed() >= REFUSAL_GRACE);
                if has_lasted && publisher.cluster().is_none() {
                    warn_once(error.to_string());
                    publisher.send(Update::Cluster(None)).await;
                }
                // Each refusal costs a new connection, so retry less often the longer it has lasted.
                let age = refused_since.map_or(Duration::ZERO, |since| since.elapsed());
                let rest = age
                    .min(Duration::from_secs(*RECHECK_SECONDS.start()))
                    .saturating_sub(QUICK_RETRY_PERIOD);
                sleep(error.retry_after() + backoff.next_pause() + rest).await;
            }
        }
    }
}

fn cluster_of(issuer: &str) -> Option<Name> {
    let host: Name = issuer.parse::<Uri>().ok()?.host()?.parse().ok()?;
    Some(cluster_in(host.view())?.to_name())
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
