//! A replica of CoreDNS, set up as kubeadm does it.

use std::fmt;
use std::net::Ipv4Addr;

use testbed::http;
use testbed::process::{Process, command, run};
use testbed::scratch::Scratch;
use testbed::wait::{PATIENCE, wait_for};

use super::network::Namespace;
use super::{Cache, Cluster};

const METRICS_PORT: u16 = 9153;
const READY_PORT: u16 = 8181;

#[derive(PartialEq, PartialOrd)]
pub struct Version(Vec<u32>);

impl Version {
    pub fn on_path() -> Self {
        let output = run(command("coredns").arg("-version"));
        let text = output.lines().find_map(|line| line.strip_prefix("CoreDNS-"));
        Self(text.expect("CoreDNS's version").split('.').flat_map(str::parse).collect())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&Vec::from_iter(self.0.iter().map(u32::to_string)).join("."))
    }
}

pub fn address(replica: u8) -> Ipv4Addr {
    Ipv4Addr::new(198, 19, 0, 1 + replica)
}

/// The one in kube-system that holds the Corefile for a node with this cache.
pub fn config_map(cache: Cache) -> &'static str {
    if cache == Cache::OursWithoutShortcut { "coredns-with-rewrite" } else { "coredns" }
}

pub fn corefile(cluster: &Cluster, cache: Cache) -> String {
    let cache_options = match cluster.coredns >= Version(vec![1, 10]) {
        true => "{\ndisable success cluster.local\ndisable denial cluster.local\n}",
        false => "",
    };
    // It adds a name below `org.cluster.local`, which CoreDNS goes on denying.
    let rewrite = match cache {
        Cache::OursWithoutShortcut => {
            "rewrite name old.org.cluster.local kubernetes.default.svc.cluster.local"
        }
        _ => "",
    };
    format!(
        ".:53 {{
            errors
            health {{
                lameduck 5s
            }}
            ready
            {rewrite}
            kubernetes cluster.local in-addr.arpa ip6.arpa {{
                pods insecure
                fallthrough in-addr.arpa ip6.arpa
                ttl 30
            }}
            prometheus :{METRICS_PORT}
            forward . /etc/resolv.conf {{
                max_concurrent 1000
            }}
            cache 30 {cache_options}
            loop
            reload
            loadbalance
        }}\n"
    )
}

pub struct Replica {
    pub process: Process,
    pub namespace: Namespace,
    _files: Scratch,
}

impl Replica {
    pub fn start(cluster: &Cluster, cache: Cache, namespace: Namespace) -> Self {
        let (files, mut corefile) = (Scratch::default(), corefile(cluster, cache));
        if cluster.logs_queries {
            corefile = corefile.replacen("errors", "errors\nlog", 1);
        }
        files.write("Corefile", corefile);
        let mut serve = namespace.inside.command("coredns");
        let process = Process::spawn(serve.current_dir(files.root()).envs(cluster.environment()));
        wait_for("CoreDNS to be ready", 3 * PATIENCE, || {
            let ask = || http::try_get((Ipv4Addr::LOCALHOST, READY_PORT).into(), "/ready");
            namespace.inside.run(ask).ok().filter(|reply| reply.status == 200)
        });
        Self { process, namespace, _files: files }
    }

    /// All that it has had, from any client and over either protocol.
    pub fn queries(&self) -> f64 {
        let metrics = (Ipv4Addr::LOCALHOST, METRICS_PORT).into();
        self.namespace.inside.run(|| http::metric(metrics, "coredns_dns_requests_total", &[]))
    }
}
