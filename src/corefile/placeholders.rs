//! The words that NodeLocal DNSCache leaves in its ConfigMap, and fills in when it runs.

use super::{Location, Problems};

/// Gives the value of an environment variable.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The placeholder for the cluster's DNS. It stays in the Corefile if the environment has no address for it.
pub const CLUSTER_DNS_PLACEHOLDER: &str = "__PILLAR__CLUSTER__DNS__";

/// What `word` stands for. An empty result is no word at all.
pub(super) fn fill(
    word: String,
    environment: Variables<'_>,
    at: &Location,
    problems: &mut Problems,
) -> String {
    match word.as_str() {
        "__PILLAR__UPSTREAM__SERVERS__" => "/etc/resolv.conf".into(),
        // The kube-dns address, which is not bound where kube-proxy uses IPVS.
        "__PILLAR__DNS__SERVER__" => String::new(),
        CLUSTER_DNS_PLACEHOLDER => ["KUBE_DNS_UPSTREAM_SERVICE_HOST", "CLUSTER_DNS"]
            .into_iter()
            .find_map(|name| environment(name).filter(|value| !value.is_empty()))
            .unwrap_or(word),
        // Left in place, it would parse as a zone that no query is ever for.
        _ if word.starts_with("__PILLAR__DNS__DOMAIN__") => {
            problems.add(at.error("replace `__PILLAR__DNS__DOMAIN__` with the cluster's domain"));
            word
        }
        _ => word,
    }
}
