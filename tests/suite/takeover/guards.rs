//! When the server takes the queries, and when it leaves them to CoreDNS.

use std::net::TcpListener;

use testbed::dns::{self, RecordType};
use testbed::http;
use testbed::namespace::isolated;
use testbed::node::network::{ProxyMode, SERVICE_NAME, dns_address, lookup};
use testbed::node::{CLUSTER_DNS, UPSTREAM};
use testbed::pods::LOCAL_IP;
use testbed::process::{Process, Signal, run};
use testbed::steady::assert_no_failure;
use testbed::wait::wait_until;

use super::deployment::{ADDRESSES, Takeover};
use crate::log_text::WOULD_LOOP;

/// Nothing answers there.
const SILENT: &str = "198.51.100.99";

#[test]
#[ignore = "needs root namespaces clang nft nsenter etcd kube-apiserver kube-proxy coredns"]
fn a_wrong_setting_breaks_nothing_and_an_outage_is_survived() {
    isolated(|| {
        let mut node = Takeover::start(ProxyMode::Nftables);
        run(&mut node.setup_node());
        let clients = node.ask_steadily(&ADDRESSES, SERVICE_NAME);
        waits_for_its_upstreams_and_sources(&node);
        let mut server = node.start_server("control.sock");
        assert!(!server.log().contains(WOULD_LOOP), "{}", server.log());
        assert_eq!(
            http::metric(([127, 0, 0, 1], 9254).into(), "sidecar_dns_intercepting", &[]),
            1.0
        );
        an_upgrade_to_a_wrong_address_stops_in_setup_node(&node);
        a_wrong_local_address_changes_nothing_for_the_old_one(&node);
        a_reload_to_a_wrong_upstream_is_refused(&node, &server);
        assert_no_failure(clients, "wrong settings");

        assert!(lookup(&node.network.routed, LOCAL_IP, SERVICE_NAME).is_some());
        node.network.kill_coredns();
        serves_stale_answers(&node);
        server.terminate();
        takes_over_if_coredns_is_down_and_stays_only_if_it_can_forward(&mut node);
        waits_for_a_program_that_closes_its_http_port_last(&node);
    });
}

fn forward_to(node: &Takeover, upstream: &str) {
    node.write_corefile(|shipped| {
        shipped
            .replace("forward . service://kube-system/kube-dns", &format!("forward . {upstream}"))
    });
}

fn waits_for_its_upstreams_and_sources(node: &Takeover) {
    let assert_waits = |cause: &str| {
        let mut server = Process::spawn(&mut node.serve("control.sock"));
        server.wait_for_log("to CoreDNS for now");
        wait_until(cause, || {
            let status = node.site.control("control.sock", &["status"]);
            // A cache that is merely off must not hold up a rolling update.
            status.status.success() != cause.starts_with("hosts")
                && String::from_utf8_lossy(&status.stdout).contains(cause)
                && server.log().contains(cause)
        });
        assert!(!node.holds(LOCAL_IP));
        server.terminate();
    };
    forward_to(node, SILENT);
    assert_waits("198.51.100.99:53 has not answered");
    forward_to(node, UPSTREAM);
    assert_waits("192.0.2.53:53 does not know cluster.local");
    node.write_corefile(|shipped| shipped.replace("\n.:53 {", "\ninternal.{$CLUSTER_NAME}:53 {"));
    assert_waits("forwards names outside the cluster");
    node.write_corefile(|shipped| {
        shipped
            .replace("forward . service://kube-system/kube-dns {", "hosts hosts {")
            .replace("force_tcp", "")
    });
    assert_waits("forwards cluster.local");
    node.write_corefile(|shipped| {
        shipped.replace("hosts hosts", "hosts missing").replace("fallthrough", "")
    });
    assert_waits("hosts missing");
    node.write_corefile(|shipped| shipped);
}

fn an_upgrade_to_a_wrong_address_stops_in_setup_node(node: &Takeover) {
    let output = node.site.command().args(["setup-node", "--intercept", SILENT]).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("does not answer"), "{output:?}");
    node.assert_resolves_api_name("control.sock", CLUSTER_DNS);
}

fn a_wrong_local_address_changes_nothing_for_the_old_one(node: &Takeover) {
    run(node.site.command().args(["setup-node", "169.254.20.99", "--intercept", CLUSTER_DNS]));
    wait_until("the old address", || node.holds(LOCAL_IP));
}

fn a_reload_to_a_wrong_upstream_is_refused(node: &Takeover, server: &Process) {
    forward_to(node, SILENT);
    server.signal(Signal::HUP);
    server.wait_for_log("the Corefile was not reloaded");
    assert!(server.log().contains("198.51.100.99:53 has not answered"), "{}", server.log());
    node.write_corefile(|shipped| shipped);
}

fn serves_stale_answers(node: &Takeover) {
    let (server, query) = (dns_address(LOCAL_IP), dns::query(SERVICE_NAME, RecordType::A));
    wait_until("the answer to expire", || {
        let query = query.clone();
        node.network.routed.run(move || dns::udp(server, &query)).answers[0].ttl == 0
            && http::metric(([127, 0, 0, 1], 9254).into(), "coredns_cache_served_stale_total", &[])
                > 0.0
    });
}

fn takes_over_if_coredns_is_down_and_stays_only_if_it_can_forward(node: &mut Takeover) {
    assert_eq!(lookup(&node.network.routed, CLUSTER_DNS, SERVICE_NAME), None);
    forward_to(node, SILENT);
    let server = node.start_server("control.sock");
    ADDRESSES.iter().for_each(|address| node.assert_resolves_api_name("control.sock", address));
    wait_until("the address to be held", || node.holds(LOCAL_IP));
    let api =
        dns::udp(dns_address(LOCAL_IP), &dns::query(&node.network.cluster.host(), RecordType::A));
    assert_eq!(api.answers.len(), 1, "the node's own query");

    node.network.start_coredns();
    wait_until("CoreDNS's answer", || {
        lookup(&node.network.routed, LOCAL_IP, SERVICE_NAME).is_some_and(|it| it == [CLUSTER_DNS])
    });
    server.wait_for_log("198.51.100.99:53 has not answered");
    assert!(!node.holds(LOCAL_IP));
    node.assert_resolves_api_name("control.sock", LOCAL_IP);
}

fn waits_for_a_program_that_closes_its_http_port_last(node: &Takeover) {
    node.write_corefile(|shipped| shipped);
    let ports = [53, 9254].map(|port| (port, TcpListener::bind((LOCAL_IP, port)).unwrap()));
    let server = Process::spawn(&mut node.serve("control.sock"));
    for (port, listener) in ports {
        server.wait_for_log(&format!(":{port} is held by another program"));
        drop(listener);
    }
    server.wait_for_log(" serves ");
}
