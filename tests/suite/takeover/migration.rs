//! From NodeLocal DNSCache, with its Corefile, and back. Where the real program is not to be had, CoreDNS
//! stands in for it, with its interface and rules.

use testbed::http;
use testbed::namespace::isolated;
use testbed::node::network::{ProxyMode, SERVICE_NAME, UPSTREAM_SERVICE, dns_address, ip, lookup};
use testbed::node::pod::Pod;
use testbed::node::{CLUSTER_DNS, UPSTREAM};
use testbed::pods::{as_nobody, through_setpriv};
use testbed::process::{Process, Signal, command, run};
use testbed::scratch::Scratch;
use testbed::sidecar::CONTROL;
use testbed::steady::{SteadyClient, assert_no_failure};
use testbed::wait::wait_until;

use super::deployment::Takeover;

const NODELOCAL_IP: &str = "169.254.20.10";

#[test]
#[ignore = "needs root namespaces clang iptables nsenter setpriv etcd kube-apiserver kube-proxy coredns"]
fn no_lookup_fails_in_either_layout() {
    isolated(|| each_layout(NodeLocal::stand_in));
}

#[test]
#[ignore = "needs root namespaces clang iptables nsenter setpriv etcd kube-apiserver kube-proxy coredns node-cache"]
fn no_lookup_fails_with_the_real_program() {
    isolated(|| each_layout(NodeLocal::real));
}

type Start = fn(&[&str], &str) -> NodeLocal;

fn each_layout(start: Start) {
    let node = Takeover::start(ProxyMode::Iptables);
    // kOps points the kubelet at the link-local address, and leaves kube-dns's alone.
    for exit in [Exit::Clean, Exit::Killed] {
        migrate(&node, start, &[NODELOCAL_IP], CLUSTER_DNS, exit);
    }
    // The upstream manifest takes both, and reaches CoreDNS through a second Service.
    for exit in [Exit::Clean, Exit::Killed] {
        migrate(&node, start, &[NODELOCAL_IP, CLUSTER_DNS], "__PILLAR__CLUSTER__DNS__", exit);
    }
}

enum Exit {
    Clean,
    /// It leaves its interface and its rules.
    Killed,
}

fn migrate(node: &Takeover, start: Start, addresses: &[&str], cluster_upstream: &str, exit: Exit) {
    let corefile = corefile(addresses, cluster_upstream);
    let mut nodelocal = start(addresses, &corefile);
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
    serve.args(["-conf", "nodelocal.conf", "--control", CONTROL, "--intercept", CLUSTER_DNS]);
    // It is another user than NodeLocal DNSCache, as on a node, so the kernel will not share their ports.
    let mut serve = through_setpriv(&serve, &as_nobody(&[]));
    let mut server = Process::spawn(serve.env("CLUSTER_DNS", CLUSTER_DNS));
    server.wait_for_log("is held by another program");
    clients[0].wait_for_answers(300);

    match exit {
        Exit::Clean => {
            nodelocal.process.signal(Signal::TERM);
            nodelocal.process.wait_for_exit();
            clean_up();
        }
        Exit::Killed => nodelocal.process.kill(),
    }
    server.wait_for_log(" serves ");
    wait_for_responses(addresses);
    assert_no_failure(clients, "the migration");
    // The server forwards from there. What a kill leaves may still claim the address.
    let host_network = Pod::of_process(std::process::id());
    assert_eq!(lookup(&host_network, CLUSTER_DNS, SERVICE_NAME).unwrap(), [CLUSTER_DNS]);

    // The way back. Our rules pass NodeLocal DNSCache by until they are removed.
    let clients = node.ask_steadily(addresses, SERVICE_NAME);
    let on_the_node =
        SteadyClient::start(&host_network, &[dns_address(NODELOCAL_IP)], SERVICE_NAME);
    server.terminate();
    on_the_node.wait_for_answers(300);
    clean_up();
    let _nodelocal = start(addresses, &corefile);
    run(setup_node(CLUSTER_DNS).arg("--undo"));
    wait_for_responses(addresses);
    assert_no_failure(clients, "the way back");
    on_the_node.assert_no_failure("the way back");
    clean_up();
}

/// Removes what is left of its interface and its rules.
fn clean_up() {
    if ip("link").contains("nodelocaldns") {
        ip("link delete nodelocaldns");
    }
    run(command("iptables").args(["-t", "raw", "--flush"]));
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
    fn stand_in(addresses: &[&str], corefile: &str) -> Self {
        let files = prepare(addresses, corefile);
        let process = Process::spawn(command("coredns").current_dir(files.root()));
        process.wait_for_log("CoreDNS-");
        add_rules(addresses);
        Self { process, _files: files }
    }

    fn real(addresses: &[&str], corefile: &str) -> Self {
        let (files, rules) = (prepare(addresses, corefile), 6 * addresses.len());
        let addresses = addresses.join(",");
        let mut node_cache = command("node-cache");
        node_cache
            .current_dir(files.root())
            .env("KUBE_DNS_UPSTREAM_SERVICE_HOST", UPSTREAM_SERVICE);
        node_cache.args([
            "-localip",
            &addresses,
            "-setupinterface=false",
            "-upstreamsvc",
            "kube-dns-upstream",
        ]);
        node_cache.args([
            "-basecorefile",
            "Corefile",
            "-corefile",
            "served",
            "-conf",
            "served",
            "-pidfile",
            "pid",
        ]);
        let process = Process::spawn(&mut node_cache);
        process.wait_for_log("CoreDNS-");
        wait_until("all its rules", || {
            run(command("iptables").args(["-t", "raw", "-S"])).matches("port 53 ").count() >= rules
        });
        Self { process, _files: files }
    }
}

fn prepare(addresses: &[&str], corefile: &str) -> Scratch {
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
    files
}

fn add_rules(addresses: &[&str]) {
    for address in addresses {
        for protocol in ["udp", "tcp"] {
            for (chain, address_flag, port_flag) in [
                ("PREROUTING", "-d", "--dport"),
                ("OUTPUT", "-d", "--dport"),
                ("OUTPUT", "-s", "--sport"),
            ] {
                let rule =
                    ["-p", protocol, address_flag, address, port_flag, "53", "-j", "NOTRACK"];
                run(command("iptables").args(["-t", "raw", "--insert", chain]).args(rule));
            }
        }
    }
}
