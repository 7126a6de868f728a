//! A node whose `kube-dns` address leads to CoreDNS in a pod, by a NAT rule as kube-proxy would write it.

use std::net::UdpSocket;
use std::process::Command;
use std::time::Duration;

use testbed::dns::Message;
use testbed::node::network::{dns_address, ip, lookup};
use testbed::node::pod::Pod;
pub use testbed::pods::*;
use testbed::process::Process;
use testbed::sidecar::{Sidecar, Site};
use testbed::steady::SteadyClient;
use testbed::wait::wait_until;

pub const V4: &str = "198.51.100.10";
pub const V6: &str = "2001:db8:5::a";
/// The addresses of the pod that asks, and of CoreDNS's.
pub const POD: &str = "203.0.113.2";
pub const COREDNS: &str = "203.0.113.53";
/// Its TTL is zero, so each query for it passes.
pub const UNCACHED: &str = "zero.cluster.local";
pub const WEB: &str = "web.cluster.local";
/// Its TTL is 3.
pub const SHORT: &str = "short.cluster.local";
/// Longer than it takes the server to declare an outage, which is 3.5 s at most.
pub const OUTAGE_DELAY: Duration = Duration::from_secs(4);

/// As the manifests have it: our own names in a block of their own, and the rest to the cluster's DNS.
pub const DEFAULT: &str = "internal.demo.k8s.local {
    import common
    hosts hosts {
        fallthrough
    }
    forward . 198.51.100.10
}
. {
    import common
    forward . 198.51.100.10
}";

const ZONE: &str = "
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
/// An alias with 8 addresses. CoreDNS does not compress a reply that fits, so with EDNS it is over 512 bytes.
pub const ALIAS: &str = "alias.cluster.local";
/// Has 70 addresses, which fit in one packet, but not in 512 bytes.
pub const SEVENTY: &str = "seventy.cluster.local";

fn zone() -> String {
    let balancer = ZONE.split_whitespace().last().unwrap();
    let records =
        |name, count| (1..=count).map(move |host| format!("{name} 30 A 192.0.2.{host}\n"));
    let others = String::from_iter(records(balancer, 8).chain(records("seventy", 70)));
    format!("{ZONE}{balancer} 30 AAAA 2001:db8::8\n{others}")
}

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
    file zone cluster.local
}"#;

/// Gives the pod that asks, and the one that the `kube-dns` address leads to.
pub fn connect_pods() -> (Pod, Pod) {
    let (pod, dns_pod) = (Pod::behind_veth("veth0", 2), Pod::behind_veth("vethdns", 53));
    for setting in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
        std::fs::write(format!("/proc/sys/net/{setting}"), "1").unwrap();
    }
    ip("address add 2001:db8:1::1 dev vethdns nodad");
    // Or Go would take the pod to have no IPv6.
    ip("-netns vethdns link set lo up");
    ip("route add default dev vethdns");
    ip("-6 route add default dev vethdns");
    let rules =
        format!("ip daddr {V4} dnat ip to {COREDNS}; ip6 daddr {V6} dnat ip6 to 2001:db8:1::53;");
    nft(&format!(
        "table inet proxy {{
            chain prerouting {{ type nat hook prerouting priority -100; {rules} }}
            chain output {{ type nat hook output priority -100; {rules} }}
        }}
        table inet policies {{
            chain pods {{ type filter hook forward priority 0; }}
            chain node {{ type filter hook postrouting priority 0; }}
        }}"
    ));
    (pod, dns_pod)
}

/// All but our server.
pub struct Cluster {
    pub pod: Pod,
    pub coredns: Process,
    files: testbed::scratch::Scratch,
}

impl Cluster {
    pub fn start() -> Self {
        let (pod, dns_pod) = connect_pods();
        let files = testbed::scratch::Scratch::default();
        files.write("zone", zone());
        files.write("Corefile", COREFILE);
        let coredns = Process::spawn(dns_pod.command("coredns").current_dir(files.root()));
        for server in [V4, V6] {
            wait_until("CoreDNS", || lookup(&pod, server, UNCACHED).is_some());
        }
        Self { pod, coredns, files }
    }

    /// The clients of CoreDNS's queries for `name` so far.
    pub fn askers(&self, name: &str) -> Vec<String> {
        // CoreDNS logs after it replies, and not always in the order of its replies.
        self.coredns.wait_until_idle();
        let (log, prefix) = (self.coredns.log(), format!("asked {name}. "));
        let lines = log.lines().filter_map(|line| line.split_once(&prefix));
        lines
            .map(|(_, rest)| rest.split(' ').next().unwrap().trim_matches(['[', ']']).into())
            .collect()
    }

    /// How many queries CoreDNS has had from `client` so far, over `udp` or `tcp`.
    pub fn queries_from(&self, client: &str, protocol: &str) -> usize {
        self.coredns.wait_until_idle();
        self.coredns.log().matches(&format!(" {client} {protocol}")).count()
    }

    pub fn file(&self, name: &str, content: &str) -> std::path::PathBuf {
        self.files.write(name, content)
    }

    pub fn ask_steadily(&self, name: &str) -> SteadyClient {
        SteadyClient::start(&self.pod, &[V4, V6].map(dns_address), name)
    }
}

pub struct Node {
    pub server: Sidecar,
    pub cluster: Cluster,
}

impl Node {
    pub fn start(blocks: &str) -> Self {
        let cluster = Cluster::start();
        Self { server: start_server(blocks, Process::spawn), cluster }
    }

    pub fn client(&self) -> UdpSocket {
        client(&self.cluster.pod, V4)
    }

    #[track_caller]
    pub fn ask_kernel(&self, socket: &UdpSocket, query: &Message) -> Message {
        ask_kernel(&self.server, socket, query)
    }

    pub fn kernel_replies(&self) -> u64 {
        status(&self.server)["replies"].as_u64().unwrap()
    }

    #[track_caller]
    pub fn add_pod(&self, interface: &str, host: u8) -> Pod {
        let pod = Pod::behind_veth(interface, host);
        wait_for_interface(&self.server, interface);
        pod
    }
}

pub fn site_with(blocks: &str) -> Site {
    let site = crate::site();
    site.files.write(
        "hosts",
        testbed::pods::hosts("192.0.2.5").replace(" large.k8s", " large.internal.demo.k8s"),
    );
    write_corefile(&site, blocks);
    site
}

pub fn write_corefile(site: &Site, blocks: &str) {
    let common = format!("(common) {{\nbind {V4} {V6}\nprometheus {}\ncache 30\n}}", site.http);
    let probes = format!("probes.test {{\nbind {V4}\nhealth {0}\nready {0}\n}}", site.http);
    site.files.replace("Corefile", format!("{common}\n{blocks}\n{probes}\n"));
}

pub fn serve(site: &Site) -> Command {
    let mut serve = site.serve_command();
    serve.args(["--intercept", V4, "--intercept", V6]);
    serve
}

/// Returns once it is ready.
pub fn start_server(blocks: &str, spawn: impl FnOnce(&mut Command) -> Process) -> Sidecar {
    let site = site_with(blocks);
    let server = Sidecar { process: spawn(&mut serve(&site)), site };
    wait_until("the server", || server.control(&["status"]).status.success());
    server
}

/// Stands in for a NetworkPolicy that allows the pod behind `interface` nothing.
pub fn deny(interface: &str) {
    nft(&format!("add rule inet policies pods iifname {interface} drop"));
}

/// Stands in for one that lets only pods reach CoreDNS.
pub fn deny_the_node() {
    nft(
        "add rule inet policies node iif 0 oifname vethdns meta l4proto { tcp, udp } th dport 53 drop",
    );
}

/// A socket whose queries are lost, as when its port leads to a dead replica.
pub fn unlucky_client(pod: &Pod, server: &str) -> UdpSocket {
    let socket = client(pod, server);
    let port = socket.local_addr().unwrap().port();
    nft(&format!("add rule inet policies pods udp sport {port} drop"));
    socket
}

/// The pod that is judged beside ours. It has no program.
pub fn add_twin() -> Pod {
    Pod::behind_veth("vethtwin", 9).unlisted()
}
