//! A pod's resolv.conf, and the names that its resolver tries.

use std::net::IpAddr;
use std::path::Path;

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::pods::Pod;
use crate::cluster::cluster_domain;
use crate::files;
use crate::node::cni::Dns;
use crate::upstream::{DEFAULT_NDOTS, search_order};
use crate::wire::Name;

/// What the kubelet gives to a pod that asks the cluster's DNS.
const CLUSTER_NDOTS: u8 = 5;
/// The cap of `ndots` in glibc and musl.
const MAX_NDOTS: u8 = 15;
/// The sidecar-dns pod has `dnsPolicy: Default`, so this file is the node's as the kubelet reads it.
const NODE_RESOLV_CONF: &str = "/etc/resolv.conf";
const MAX_FILE_SIZE: usize = 1 << 16;

/// For a container runtime that does not note a pod's resolv.conf.
#[derive(Args)]
pub(super) struct DnsSpec {
    /// The pod's `spec.dnsPolicy` [default: ClusterFirst]
    #[arg(long, value_name = "POLICY", requires = "pod")]
    dns_policy: Option<DnsPolicy>,
    /// The pod's `spec.dnsConfig`
    #[arg(long, value_name = "JSON", requires = "pod", value_parser = parse_config)]
    dns_config: Option<DnsConfig>,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "PascalCase")]
enum DnsPolicy {
    ClusterFirst,
    ClusterFirstWithHostNet,
    Default,
    None,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct DnsConfig {
    nameservers: Vec<String>,
    searches: Vec<String>,
    options: Vec<DnsOption>,
}

#[derive(Clone, Deserialize)]
struct DnsOption {
    name: String,
    value: Option<String>,
}

fn parse_config(text: &str) -> serde_json::Result<DnsConfig> {
    serde_json::from_str(text)
}

#[derive(Debug, PartialEq, Serialize)]
pub(super) struct PodResolver {
    /// The first name server. It is absent if only the kubelet knows it.
    pub nameserver: Option<IpAddr>,
    pub search: Vec<Name>,
    pub ndots: u8,
    pub origin: KnownFrom,
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum KnownFrom {
    /// The container runtime has noted what it gave the pod.
    Runtime,
    /// It is worked out from the pod's spec, as the kubelet would.
    Spec,
    /// The same, for a spec that sets nothing.
    Assumed,
}

impl DnsSpec {
    pub fn resolver_of(&self, pod: &Pod) -> PodResolver {
        pod.dns.as_ref().map(PodResolver::noted).unwrap_or_else(|| {
            let text = files::read_regular(Path::new(NODE_RESOLV_CONF), MAX_FILE_SIZE);
            let (node, _) = resolv_conf::Config::parse_with_errors(&text.unwrap_or_default());
            self.work_out(pod.namespace(), &node)
        })
    }

    fn work_out(&self, namespace: &str, node: &resolv_conf::Config) -> PodResolver {
        let mut search: Vec<_> = node.get_last_search_or_domain().cloned().collect();
        let config = self.dns_config.clone().unwrap_or_default();
        let own_server = config.nameservers.first().and_then(|it| it.parse().ok());
        let (nameserver, ndots) = match self.dns_policy.unwrap_or(DnsPolicy::ClusterFirst) {
            DnsPolicy::ClusterFirst | DnsPolicy::ClusterFirstWithHostNet => {
                let domain = cluster_domain();
                let services = [format!("{namespace}.svc.{domain}"), format!("svc.{domain}")];
                search.splice(..0, services.into_iter().chain([domain.to_string()]));
                (None, CLUSTER_NDOTS)
            }
            DnsPolicy::Default => {
                let ndots = node.ndots.min(MAX_NDOTS.into()) as u8;
                (node.nameservers.first().map(IpAddr::from).or(own_server), ndots)
            }
            DnsPolicy::None => {
                search.clear();
                (own_server, DEFAULT_NDOTS)
            }
        };
        search.extend(config.searches);
        let options = config.options.iter().filter(|it| it.name == "ndots");
        let own_ndots = options.filter_map(|it| parse_ndots(it.value.as_ref()?)).next_back();
        let origin = if self.dns_policy.is_some() { KnownFrom::Spec } else { KnownFrom::Assumed };
        PodResolver {
            nameserver,
            search: domains(&search),
            ndots: own_ndots.unwrap_or(ndots),
            origin,
        }
    }
}

fn parse_ndots(text: &str) -> Option<u8> {
    Some(text.parse::<u32>().ok()?.min(MAX_NDOTS.into()) as u8)
}

/// Parses a search list, and drops repeats as the kubelet does.
fn domains(texts: &[String]) -> Vec<Name> {
    distinct(texts.iter().filter_map(|it| it.parse().ok()))
}

fn distinct(names: impl Iterator<Item = Name>) -> Vec<Name> {
    indexmap::IndexSet::<_>::from_iter(names).into_iter().collect()
}

impl PodResolver {
    fn noted(Dns { servers, searches, options }: &Dns) -> Self {
        let options = options.iter().flatten();
        let ndots = options.filter_map(|it| parse_ndots(it.strip_prefix("ndots:")?)).next_back();
        Self {
            nameserver: servers.iter().flatten().find_map(|it| it.parse().ok()),
            search: domains(searches.as_deref().unwrap_or_default()),
            ndots: ndots.unwrap_or(DEFAULT_NDOTS),
            origin: KnownFrom::Runtime,
        }
    }

    /// The names to try, in order.
    pub fn candidates(&self, name: &Name, is_absolute: bool) -> Vec<Name> {
        let search = if is_absolute { &[] } else { &self.search[..] };
        distinct(search_order(name, search, self.ndots).into_iter())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::name;

    fn work_out(policy: DnsPolicy, config: &str) -> PodResolver {
        let node = "nameserver 192.0.2.1\nsearch corp.test\noptions ndots:2";
        let spec = DnsSpec { dns_policy: Some(policy), dns_config: parse_config(config).ok() };
        spec.work_out("shop", &resolv_conf::Config::parse(node).unwrap())
    }

    fn tried(resolver: &PodResolver, text: &str) -> String {
        let names = resolver.candidates(&name(text), text.ends_with('.'));
        Vec::from_iter(names.iter().map(Name::to_string)).join(" ")
    }

    #[test]
    fn each_policy_gives_the_kubelet_s_search_list() {
        let own = r#"{"nameservers": ["192.0.2.9"], "searches": ["a.test", "corp.test."]}"#;
        let cluster = "db.shop.svc.cluster.local db.svc.cluster.local db.cluster.local";
        for (policy, nameserver, names) in [
            (DnsPolicy::ClusterFirst, None, format!("{cluster} db.corp.test db.a.test db")),
            (DnsPolicy::Default, Some("192.0.2.1"), "db.corp.test db.a.test db".into()),
            (DnsPolicy::None, Some("192.0.2.9"), "db.a.test db.corp.test db".into()),
        ] {
            let resolver = work_out(policy, own);
            assert_eq!(resolver.nameserver, nameserver.map(|it| it.parse().unwrap()));
            assert_eq!(tried(&resolver, "db"), names);
        }
    }

    #[test]
    fn a_name_with_enough_dots_is_tried_first_and_an_absolute_one_alone() {
        let config = r#"{"options": [{"name": "edns0"}, {"name": "ndots", "value": "1"}]}"#;
        let (one, two) = (work_out(DnsPolicy::Default, config), work_out(DnsPolicy::Default, "{}"));
        assert_eq!(tried(&one, "a.b"), "a.b a.b.corp.test");
        assert_eq!(tried(&two, "a.b"), "a.b.corp.test a.b");
        assert_eq!(tried(&two, "a.b."), "a.b");
    }
}
