//! `setup-node`, in a network namespace.

use std::net::UdpSocket;

use testbed::namespace::isolated;
use testbed::node::CLUSTER_DNS;
use testbed::node::network::CLUSTER_DNS_V6;
use testbed::process::{Process, command, run};
use testbed::wait::wait_until;

use crate::log_text::PUT_BACK;
use crate::site;
use testbed::pods::node_state;

const V4: &str = "169.254.20.11";
const V6: &str = "fd00:90de:d95::2";
const INTERCEPTING: [&str; 6] = [V4, V6, "--intercept", CLUSTER_DNS, "--intercept", CLUSTER_DNS_V6];

fn setup_node(arguments: &[&str]) -> String {
    run(site().command().arg("setup-node").args(arguments))
}

#[track_caller]
fn refusal(arguments: &[&str]) -> String {
    let output = site().command().arg("setup-node").args(arguments).output().unwrap();
    assert!(!output.status.success(), "{arguments:?}");
    String::from_utf8(output.stderr).unwrap()
}

fn watch(arguments: &[&str]) -> Process {
    let watcher = Process::spawn(site().command().args(["setup-node", "--watch"]).args(arguments));
    watcher.wait_for_log("watching");
    watcher
}

fn nft(arguments: &str) -> String {
    run(command("nft").arg(arguments))
}

fn ip(arguments: &str) -> String {
    run(command("ip").arg("-oneline").args(arguments.split(' ')))
}

#[test]
#[ignore = "needs namespaces"]
fn adds_addresses_that_can_be_bound_at_once_and_undoes_it() {
    isolated(|| {
        let has_dummies = command("ip").args(["link", "add", "probe", "type", "dummy"]).output();
        let interface = if has_dummies.unwrap().status.success() { "sidecar-dns" } else { "lo" };
        let before = [ip("link"), ip("address")];

        assert!(setup_node(&[V4, V6]).contains(&format!("added {V4} to {interface}\n")));
        for address in [V4, V6] {
            UdpSocket::bind((address, 53)).unwrap();
        }
        let added = ip(&format!("address show dev {interface}"));
        assert!(added.contains(&format!("{V4}/32 scope global")), "{added}");
        assert!(added.contains(&format!("{V6}/128")), "{added}");

        assert!(setup_node(&[V4, V6]).contains("already"));
        assert_eq!(ip(&format!("address show dev {interface}")), added);
        ip(&format!("address delete {V4}/32 dev {interface}"));
        ip(&format!("address add {V4}/32 dev {interface} scope link"));
        setup_node(&[V4, V6]);
        assert_eq!(ip(&format!("address show dev {interface}")), added);

        for expected in ["removed", "neither"] {
            assert!(setup_node(&["--undo", V4, V6]).contains(expected));
            assert_eq!([ip("link"), ip("address")], before);
        }
    });
}

#[test]
#[ignore = "needs namespaces"]
fn deletes_its_interface_with_the_last_address_and_touches_no_other() {
    isolated(|| {
        // Bridges stand in for dummies, which some kernels lack.
        ip("link add sidecar-dns type bridge");
        ip("link add nodelocaldns type bridge");
        ip(&format!("address add {V4} dev nodelocaldns"));

        setup_node(&[V4, V6]);
        assert!(ip("address show up dev sidecar-dns").contains(V4));
        setup_node(&["--undo", V6]);
        assert!(ip("address show dev sidecar-dns").contains(V4));
        setup_node(&["--undo", V4]);
        assert!(!ip("link").contains("sidecar-dns"));
        assert!(ip("address show dev nodelocaldns").contains(V4));
    });
}

#[test]
#[ignore = "needs namespaces setpriv"]
fn names_the_capability_that_it_lacks() {
    isolated(|| {
        let mut setpriv = command("setpriv");
        setpriv.args(["--bounding-set=-net_admin", "--inh-caps=-net_admin"]).arg(site().binary);
        let output = setpriv.args(["setup-node", V4]).output().unwrap();
        assert!(!output.status.success());
        assert!(String::from_utf8_lossy(&output.stderr).contains("NET_ADMIN"), "{output:?}");
    });
}

#[test]
#[ignore = "needs namespaces"]
fn refuses_a_bad_address_before_it_adds_any() {
    isolated(|| {
        let before = ip("address");
        for bad in ["169.254.20.11/32", "dns", "0.0.0.0", "127.0.0.1", "224.0.0.1", "fe80::1"] {
            let output = site().command().args(["setup-node", V4, bad]).output().unwrap();
            assert!(!output.status.success(), "{bad}");
            assert!(String::from_utf8_lossy(&output.stderr).contains(bad), "{output:?}");
        }
        assert_eq!(ip("address"), before);
    });
}

#[test]
#[ignore = "needs namespaces nft"]
fn intercepting_may_be_repeated_and_undoing_leaves_no_trace() {
    isolated(|| {
        let before = node_state();
        setup_node(&INTERCEPTING);
        let installed = (node_state(), nft("list ruleset"));
        for family in ["ip", "ip6"] {
            assert!(installed.1.contains(&format!("table {family} sidecar-dns")), "{installed:?}");
        }
        setup_node(&INTERCEPTING);
        assert_eq!((node_state(), nft("list ruleset")), installed);

        // What an earlier setting left goes too.
        setup_node(&["--intercept", "198.51.100.99"]);
        for _ in 0..2 {
            setup_node(&[&INTERCEPTING[..], &["--undo"]].concat());
            assert_eq!(node_state(), before);
        }
    });
}

#[test]
#[ignore = "needs namespaces nft"]
fn the_watcher_puts_back_each_part_and_leaves_them_when_it_stops() {
    isolated(|| {
        let mut watcher = watch(&INTERCEPTING);
        let state = || {
            let mut lines: Vec<_> = ip("address").lines().map(str::to_owned).collect();
            lines.sort();
            let tables =
                ["ip", "ip6"].map(|family| nft(&format!("list table {family} sidecar-dns")));
            (lines, tables)
        };
        let whole = state();
        let holder = ip(&format!("-brief address show to {V4}"));
        let interface = holder.split_whitespace().next().unwrap();
        let check = |parts: &[&str], logged_before: usize| {
            for part in parts {
                let line = format!("[WARNING] {PUT_BACK} {part}");
                wait_until(&line, || watcher.log()[logged_before..].contains(&line));
            }
            assert_eq!(state(), whole);
        };

        let logged = watcher.log().len();
        ip(&format!("address delete {V4}/32 dev {interface}"));
        ip(&format!("address delete {V6}/128 dev {interface}"));
        nft("flush chain ip sidecar-dns take");
        let parts = [V4, V6, "the packet rules for 198.51.100.10"];
        check(&parts, logged);

        let logged = watcher.log().len();
        nft("flush ruleset");
        check(
            &["the packet rules for 198.51.100.10", "the packet rules for 2001:db8:5::a"],
            logged,
        );

        watcher.terminate();
        assert_eq!(state(), whole);
    });
}

#[test]
#[ignore = "needs namespaces nft"]
fn a_watcher_accepts_the_rules_of_a_newer_pod() {
    isolated(|| {
        let old = watch(&[V4, "--intercept", CLUSTER_DNS]);
        setup_node(&["169.254.20.12", "--intercept", CLUSTER_DNS]);
        let newer = nft("list ruleset");
        // Two repairs show that a whole round has passed.
        for round in 1..=2 {
            let holder = ip(&format!("-brief address show to {V4}"));
            ip(&format!("address delete {V4}/32 dev {}", holder.split(' ').next().unwrap()));
            wait_until("a repair", || {
                old.log().matches(&format!("put back {V4}")).count() == round
            });
        }
        assert_eq!(nft("list ruleset"), newer);
    });
}

#[test]
#[ignore = "needs namespaces nft"]
fn an_earlier_address_falls_back_for_as_long_as_the_node_has_it() {
    isolated(|| {
        let falls_back = |address| nft("list ruleset").contains(&format!("saddr set {address}"));
        let other = ["169.254.20.12", "--intercept", CLUSTER_DNS, "--intercept", CLUSTER_DNS_V6];
        setup_node(&INTERCEPTING);
        setup_node(&other);
        assert_eq!([V4, V6, other[0]].map(falls_back), [true; 3]);
        setup_node(&["--undo", V4, V6]);
        setup_node(&other);
        assert_eq!([V4, V6, other[0]].map(falls_back), [false, false, true]);

        // One from before `--intercept` is known by its interface. A bridge stands in for the dummy.
        setup_node(&[&other[..], &["--undo"]].concat());
        ip("link add sidecar-dns type bridge");
        setup_node(&[V4]);
        setup_node(&other);
        assert!(falls_back(V4));
    });
}

#[test]
#[ignore = "needs namespaces nft"]
fn goes_on_under_another_service_proxy_and_warns_where_the_fallback_may_not_work() {
    isolated(|| {
        for (interface, warning) in
            [("kube-ipvs0", None), ("cilium_host", Some("Cilium")), ("bpfin.cali", Some("Calico"))]
        {
            ip(&format!("link add {interface} type bridge"));
            let output = site().command().arg("setup-node").args(INTERCEPTING).output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(
                output.status.success() && warning.map_or(said.is_empty(), |it| said.contains(it)),
                "{said}"
            );
            ip(&format!("link delete {interface}"));
        }
    });
}

#[test]
#[ignore = "needs namespaces nft"]
fn refuses_addresses_that_do_not_fit_together() {
    isolated(|| {
        let before = node_state();
        for (arguments, cause) in [
            (&["--intercept", CLUSTER_DNS, "--intercept", "198.51.100.11"][..], "of each family"),
            (&[V6, "--intercept", CLUSTER_DNS], "nothing to fall back to"),
            (&[CLUSTER_DNS, "--intercept", CLUSTER_DNS], "on no interface"),
            (&[V4, "--intercept", "kube-dns"], "not an IP address"),
            (&[V4, "--watch", "--undo"], "cannot be used with"),
        ] {
            let error = refusal(arguments);
            assert!(error.contains(cause), "{error}");
        }
        assert_eq!(node_state(), before);
    });
}

#[test]
#[ignore = "needs namespaces nft"]
fn warns_of_a_firewall_and_of_rules_that_would_pass_the_server_by() {
    isolated(|| {
        let warnings = |arguments: &[&str]| {
            let output = site().command().arg("setup-node").args(arguments).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            String::from_utf8(output.stderr).unwrap()
        };
        assert_eq!(warnings(&[V4]) + &warnings(&INTERCEPTING), "");
        assert!(warnings(&[V4]).contains("setup-node --undo --intercept 198.51.100.10"));
        nft("add table inet firewall");
        nft("add chain inet firewall in { type filter hook input priority 0 ; policy drop ; }");
        assert!(warnings(&INTERCEPTING).contains("firewall drops IPv4 input"));
    });
}

#[test]
#[ignore = "needs namespaces nft strace"]
fn changes_nothing_on_a_kernel_without_nftables() {
    isolated(|| {
        let (site, before) = (site(), node_state());
        let traced = |options: &[&str]| {
            let mut strace = command("strace");
            strace.arg("--trace=socket").args(options).arg(&site.binary).arg("setup-node");
            String::from_utf8(strace.args(INTERCEPTING).output().unwrap().stderr).unwrap()
        };
        let first = traced(&[]).lines().position(|call| call.contains("NETLINK_NETFILTER"));
        run(site.command().args(["setup-node", "--undo"]).args(INTERCEPTING));

        // Such a kernel refuses that socket.
        let fault = format!("--inject=socket:error=EPROTONOSUPPORT:when={}", first.unwrap() + 1);
        let error = traced(&[&fault]);
        for part in ["the kernel lacks nftables", "deploy/transparent", "exited with 1"] {
            assert!(error.contains(part), "{error}");
        }
        assert_eq!(node_state(), before);
    });
}
