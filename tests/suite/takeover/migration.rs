//! From NodeLocal DNSCache, with its Corefile. CoreDNS stands in for it, with its interface and rules.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use testbed::http;
use testbed::namespace::isolated;
use testbed::node::network::{ProxyMode, SERVICE_NAME, UPSTREAM_SERVICE, ip};
use testbed::node::{CLUSTER_DNS, UPSTREAM};
use testbed::process::{Process, command, find_program, run};
use testbed::scratch::Scratch;
use testbed::wait::wait_until;

use super::fixture::{Takeover, assert_no_failure, stop};

const NODELOCAL_IP: &str = "169.254.20.10";
const NOBODY: u32 = 65_534;

#[test]
#[ignore = "needs root namespaces iptables nsenter etcd kube-apiserver kube-proxy coredns"]
fn no_lookup_fails_in_either_layout() {
    isolated(|| {
        let node = Takeover::start(ProxyMode::Iptables);
        // kOps points the kubelet at the link-local address, and leaves kube-dns's alone.
        for exit in [Exit::Clean, Exit::Killed] {
            migrate(&node, &[NODELOCAL_IP], CLUSTER_DNS, exit);
        }
        // The upstream manifest takes both, and reaches CoreDNS through a second Service.
        for exit in [Exit::Clean, Exit::Killed] {
            migrate(&node, &[NODELOCAL_IP, CLUSTER_DNS], "__PILLAR__CLUSTER__DNS__", exit);
        }
    });
}

enum Exit {
    Clean,
    /// It leaves its interface and its rules.
    Killed,
}

fn migrate(node: &Takeover, addresses: &[&str], cluster_upstream: &str, exit: Exit) {
    let corefile = corefile(addresses, cluster_upstream);
    let mut nodelocal = NodeLocal::start(addresses, &corefile);
    let clients = node.ask_steadily(addresses, SERVICE_NAME);

    let setup_node = |cluster_dns| {
        let mut setup = node.site.command();
        setup.args(["setup-node", NODELOCAL_IP, "--intercept", cluster_dns]);
        setup
    };
    for (wrong, fault) in [("198.51.100.99", "does not answer"), (UPSTREAM, "does not know")] {
        let output = setup_node(wrong).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(fault), "{output:?}");
        assert!(!output.status.success());
    }
    run(&mut setup_node(CLUSTER_DNS));

    node.site.files.write("nodelocal.conf", &corefile);
    let mut serve = node.site.command();
    serve.args([
        "-conf",
        "nodelocal.conf",
        "--control",
        "control.sock",
        "--intercept",
        CLUSTER_DNS,
    ]);
    let server = Process::spawn(serve.env("CLUSTER_DNS", CLUSTER_DNS));
    server.wait_for_log("is held by another program");
    clients[0].wait_for_answers(300);

    match exit {
        Exit::Clean => {
            stop(nodelocal.process);
            ip("link delete nodelocaldns");
            change_rules("--delete", addresses);
        }
        Exit::Killed => {
            nodelocal.process.kill();
            if addresses.contains(&CLUSTER_DNS) {
                server.wait_for_log("is on the interface nodelocaldns");
            } else {
                server.wait_for_log(" serves ");
            }
            ip("link delete nodelocaldns");
        }
    }
    server.wait_for_log(" serves ");
    wait_for_responses(addresses);
    assert_no_failure(clients, "the migration");

    // The way back. Our rules pass NodeLocal DNSCache by until they are removed.
    let clients = node.ask_steadily(addresses, SERVICE_NAME);
    stop(server);
    let _nodelocal = NodeLocal::start(addresses, &corefile);
    run(setup_node(CLUSTER_DNS).arg("--undo"));
    wait_for_responses(addresses);
    assert_no_failure(clients, "the way back");
    ip("link delete nodelocaldns");
    change_rules("--delete", addresses);
}

/// From whichever server has the metrics port of NodeLocal DNSCache's Corefile.
fn wait_for_responses(addresses: &[&str]) {
    let metrics = ([127, 0, 0, 1], 9253).into();
    for address in addresses {
        let label = format!("dns://{address}:53");
        wait_until("the node's cache to answer", || {
            http::metric(metrics, "coredns_dns_responses_total", &[&label]) > 100.0
        });
    }
}

/// A block for each of NodeLocal DNSCache's zones.
fn corefile(addresses: &[&str], cluster_upstream: &str) -> String {
    let addresses = addresses.join(" ");
    let block = |zone: &str, directives: &str| {
        format!(
            "{zone}:53 {{\nerrors\ncache 30\nreload\nloop\nbind {addresses}\n\
             prometheus :9253\n{directives}\n}}\n"
        )
    };
    let to_cluster = format!("forward . {cluster_upstream} {{\nforce_tcp\n}}");
    block("cluster.local", &format!("{to_cluster}\nhealth {NODELOCAL_IP}:8080"))
        + &block("in-addr.arpa", &to_cluster)
        + &block("ip6.arpa", &to_cluster)
        + &block(".", "forward . __PILLAR__UPSTREAM__SERVERS__")
}

struct NodeLocal {
    process: Process,
    _files: Scratch,
}

impl NodeLocal {
    fn start(addresses: &[&str], corefile: &str) -> Self {
        // A bridge stands in for a dummy, which some kernels lack.
        ip("link add nodelocaldns type bridge");
        for address in addresses {
            ip(&format!("address add {address} dev nodelocaldns"));
        }
        let files = Scratch::default();
        let corefile = corefile
            .replace("__PILLAR__CLUSTER__DNS__", UPSTREAM_SERVICE)
            .replace("__PILLAR__UPSTREAM__SERVERS__", UPSTREAM);
        files.write("Corefile", corefile);

        // It is another user than we are, as on a node, so the kernel will not share its ports.
        fs::set_permissions(files.root(), Permissions::from_mode(0o755)).unwrap();
        fs::copy(find_program("coredns").unwrap(), files.path("coredns")).unwrap();
        fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "53").unwrap();
        let mut coredns = Command::new(files.path("coredns"));
        let process = Process::spawn(coredns.current_dir(files.root()).uid(NOBODY).gid(NOBODY));
        process.wait_for_log("CoreDNS-");
        change_rules("--insert", addresses);
        Self { process, _files: files }
    }
}

fn change_rules(change: &str, addresses: &[&str]) {
    for address in addresses {
        for protocol in ["udp", "tcp"] {
            for (chain, address_flag, port_flag) in [
                ("PREROUTING", "-d", "--dport"),
                ("OUTPUT", "-d", "--dport"),
                ("OUTPUT", "-s", "--sport"),
            ] {
                let rule =
                    ["-p", protocol, address_flag, address, port_flag, "53", "-j", "NOTRACK"];
                run(command("iptables").args(["-t", "raw", change, chain]).args(rule));
            }
        }
    }
}
