//! CoreDNS as the cluster DNS, with fixed zones.

use std::net::SocketAddr;

use super::network::COREDNS;
use crate::node::pod::Pod;
use crate::process::Process;
use crate::scratch::Scratch;

/// Its TTL is zero, so each query for it passes.
pub const UNCACHED: &str = "zero.cluster.local";
pub const WEB: &str = "web.cluster.local";
/// Its TTL is 3.
pub const SHORT: &str = "short.cluster.local";
/// An alias with 8 addresses. CoreDNS does not compress a reply that fits, so with EDNS it is over 512 bytes.
pub const ALIAS: &str = "alias.cluster.local";
/// Has 70 addresses, which fit in one packet, but not in 512 bytes.
pub const SEVENTY: &str = "seventy.cluster.local";

const CLUSTER_LOCAL: &str = "
@      30 SOA   ns admin 1 60 60 60 30
@      600 NS   ns
ns     30 A     192.0.2.100
web    30 A     192.0.2.80
web    30 AAAA  2001:db8::80
zero   0  A     192.0.2.81
short  3  A     192.0.2.82
pool   30 A     192.0.2.1
pool   30 A     192.0.2.2
pool   30 A     192.0.2.3
*.wild 600 A    192.0.2.83
alias  30 CNAME a-load-balancer-with-a-name-as-long-as-a-cloud-would-give-it
";

const EXAMPLE_ORG: &str = "
@       2   SOA   ns admin 1 60 60 60 2
@       300 NS    ns
ns      300 A     192.0.2.100
long    300 A     192.0.2.101
long    300 AAAA  2001:db8::101
short   2   A     192.0.2.102
short   2   A     192.0.2.103
four    4   A     192.0.2.104
alias   300 CNAME short
mail    300 MX    10 long
text    3   TXT   odd
*.wild  300 A     192.0.2.105
";

const COREFILE: &str = r#". {
    log . "asked {name} {remote} {proto}"
    template IN A fail.test {
        rcode SERVFAIL
    }
    template IN A refuse.test {
        rcode REFUSED
    }
    template IN A me.test {
        answer "{{ .Name }} 30 IN A {{ .Remote }}"
    }
    template IN A other.internal.demo.k8s.local {
        answer "{{ .Name }} 30 IN A 192.0.2.84"
    }
    template IN A example.com {
        answer "{{ .Name }} 30 IN A 192.0.2.85"
    }
    template IN AAAA example.com {
        authority "example.com. 30 IN SOA ns.example.com. admin.example.com. 1 60 60 60 30"
    }
    file cluster.local cluster.local
}
example.org {
    prometheus :9153
    file example.org
}"#;

fn cluster_zone() -> String {
    let balancer = CLUSTER_LOCAL.split_whitespace().last().unwrap();
    let records =
        |name, count| (1..=count).map(move |host| format!("{name} 30 A 192.0.2.{host}\n"));
    let others = String::from_iter(records(balancer, 8).chain(records("seventy", 70)));
    format!("{CLUSTER_LOCAL}{balancer} 30 AAAA 2001:db8::8\n{others}")
}

pub struct ClusterDns {
    pub process: Process,
    _files: Scratch,
}

impl ClusterDns {
    pub(super) fn start(pod: &Pod) -> Self {
        let files = Scratch::default();
        files.write("cluster.local", cluster_zone());
        files.write("example.org", EXAMPLE_ORG);
        files.write("Corefile", COREFILE);
        let process = Process::spawn(pod.command("coredns").current_dir(files.root()));
        // Polling with queries would use up the kernel's budget of ICMP errors, and then wait for a timeout.
        process.wait_for_log("CoreDNS-");
        Self { process, _files: files }
    }

    /// Its metrics cover only `example.org`, and its log covers all other names.
    pub fn metrics_address(&self) -> SocketAddr {
        SocketAddr::new(COREDNS.parse().unwrap(), 9153)
    }

    /// The clients of CoreDNS's queries for `name` so far.
    pub fn askers(&self, name: &str) -> Vec<String> {
        // CoreDNS logs after it replies, and not always in the order of its replies.
        self.process.wait_until_idle();
        let (log, prefix) = (self.process.log(), format!("asked {name}. "));
        let lines = log.lines().filter_map(|line| line.split_once(&prefix));
        lines
            .map(|(_, rest)| rest.split(' ').next().unwrap().trim_matches(['[', ']']).into())
            .collect()
    }

    /// How many queries CoreDNS has had from `client` so far, over `udp` or `tcp`.
    pub fn queries_from(&self, client: &str, protocol: &str) -> usize {
        self.process.wait_until_idle();
        self.process.log().matches(&format!(" {client} {protocol}")).count()
    }
}
