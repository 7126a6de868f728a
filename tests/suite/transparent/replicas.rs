//! Two replicas behind a real kube-proxy, for pods' own queries and for `forward . service://`.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use serde_json::Value;
use testbed::dns::{self, ResponseCode};
use testbed::namespace::isolated;
use testbed::node::CLUSTER_DNS;
use testbed::node::network::{Network, ProxyMode, dns_address};
use testbed::node::pod::Pod;
use testbed::pods::*;
use testbed::process::{Signal, command, run};
use testbed::scripted::{Exchange, Scripted};
use testbed::sidecar::Sidecar;
use testbed::wait::{PATIENCE, wait_until};

use crate::alerts::Recording;
use crate::sidecar;

const SECOND: &str = "203.0.113.54:53";
const HOSTS: [u8; 2] = [53, 54];

fn wait_for_kube_proxy() {
    wait_until("kube-proxy", || {
        run(command("nft").args(["list", "ruleset"])).contains("203.0.113.54")
    });
}

/// Both are scripted, so that they can be slow or fail.
fn scripted_replicas(network: &mut Network) -> [Scripted; 2] {
    network.kill_coredns();
    let pods = [Pod::named("coredns"), network.add_pod("second", 54)];
    network.set_replicas(&HOSTS);
    wait_for_kube_proxy();
    [0, 1].map(|index| {
        pods[index]
            .run(|| Scripted::start_at(SocketAddr::from(([203, 0, 113, HOSTS[index]], 53)), answer))
    })
}

fn answer(exchange: &Exchange) {
    exchange.send(&exchange.address_reply([192, 0, 2, 80].into(), 0));
}

fn slow(exchange: &Exchange) {
    exchange
        .send_after(Duration::from_millis(600), exchange.address_reply([192, 0, 2, 80].into(), 0));
}

fn fail(exchange: &Exchange) {
    exchange.send(&exchange.reply(ResponseCode::ServFail));
}

/// Each from a new socket, and only once.
fn ask_new_names(count: usize, socket: impl Fn() -> UdpSocket) -> Vec<ResponseCode> {
    let name = || format!("n{}.www.example.com", rand::random::<u32>());
    (0..count).map(|_| ask(&socket(), &query(&name())).metadata.response_code).collect()
}

fn state(server: &Sidecar, address: &str) -> Vec<Value> {
    let status = server.json(&["status"]);
    let rows = status["upstreams"].as_array().unwrap().iter();
    rows.filter(|it| it["address"] == address).map(|it| it["standing"].clone()).collect()
}

#[test]
#[ignore = "needs root namespaces clang coredns nsenter etcd kube-apiserver kube-proxy nft promtool"]
fn a_pod_that_tries_once_loses_almost_nothing_to_a_dead_replica_which_is_named() {
    isolated(|| {
        let network = Network::start(ProxyMode::Nftables);
        network.add_pod("second", 54);
        let second = network.spawn_coredns("second", "", "");
        second.wait_for_log("CoreDNS-");
        network.set_replicas(&HOSTS);
        wait_for_kube_proxy();
        let socket = || client(&network.routed, CLUSTER_DNS);
        // With a dead replica of two, a pod without us loses half. Ours loses a query if all its six retries go
        // there too, or if our server gets no CPU in time.
        let nearly_all_answered = |count: usize| {
            let is_lost = |_: &usize| {
                let socket = socket();
                send(
                    &socket,
                    &query(&format!("n{}.default.svc.cluster.local", rand::random::<u32>())),
                );
                receive_within(&socket, Duration::from_secs(2)).is_none()
            };
            let lost = (0..count).filter(is_lost).count();
            assert!(lost <= count / 20, "{lost} of {count} were lost");
        };
        let all_answered =
            |count| assert_eq!(ask_new_names(count, socket), vec![ResponseCode::NoError; count]);

        // It knows no replica, and has only new ports to try.
        let by_address = sidecar().shipped_with(&network.cluster, |shipped| {
            shipped.replace("service://kube-system/kube-dns", CLUSTER_DNS)
        });
        let by_address = by_address.intercept(&[CLUSTER_DNS]).start();
        all_answered(10);
        second.signal(Signal::STOP);
        nearly_all_answered(60);
        drop(by_address);
        second.signal(Signal::CONT);

        let server = sidecar().shipped(&network.cluster).start();
        all_answered(10);
        second.signal(Signal::STOP);
        nearly_all_answered(100);
        wait_until("the replica to be named", || state(&server, SECOND) == ["down"]);
        assert_eq!(state(&server, "203.0.113.53:53"), ["healthy"]);
        Recording::of(&server, || nearly_all_answered(20))
            .assert_fires("SidecarDNSUpstreamDown", &[("to", SECOND)]);

        // A policy allows only the Service's address.
        nft(
            "table ip network_policy { chain pods { type filter hook prerouting priority -200; iifname veth-routed ip daddr 203.0.113.0/25 drop; }; }",
        );
        nearly_all_answered(60);

        // kube-proxy rejects all queries to a Service without endpoints.
        server.control(&["flush"]);
        second.signal(Signal::CONT);
        let denial = query("absent.default.svc.cluster.local");
        // Not kube-dns's own name: its slice is hand-made, so a change of it ends that entry.
        let known = query("kubernetes.default.svc.cluster.local");
        [known.clone(), denial.clone()].iter().for_each(|it| drop(ask(&socket(), it)));
        network.set_replicas(&[]);
        wait_until("the outage", || {
            send(&socket(), &query("new.default.svc.cluster.local"));
            status(&server)["outage"] == true
        });
        assert_eq!(dns::answers(&ask(&socket(), &known)), ["198.51.100.1"]);
        assert_eq!(ask(&socket(), &denial).metadata.response_code, ResponseCode::NXDomain);
        network.set_replicas(&HOSTS[..1]);
        wait_until("its end", || status(&server)["outage"] == false);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nsenter etcd kube-apiserver kube-proxy nft promtool"]
fn slow_replicas_get_little_more_load_and_a_slow_or_failing_one_raises_an_alert() {
    isolated(|| {
        let mut network = Network::start(ProxyMode::Nftables);
        let replicas = scripted_replicas(&mut network);
        let server = sidecar().shipped(&network.cluster).start();
        let socket = || client(&network.routed, CLUSTER_DNS);
        ask_new_names(10, socket);
        replicas.iter().for_each(|it| it.set_script(slow));
        replicas.iter().for_each(Scripted::forget);
        std::thread::scope(|scope| {
            (0..20).for_each(|_| _ = scope.spawn(|| ask_new_names(10, socket)))
        });
        let load: usize = replicas.iter().map(|it| it.received().len()).sum();
        assert!((200..280).contains(&load), "{load} messages for 200 queries");

        replicas[0].set_script(answer);
        let traffic = || drop(ask_new_names(2, socket));
        wait_until("it to be named slow", || {
            traffic();
            state(&server, SECOND) == ["slow"]
        });
        // Pods' waits may raise it for the Service's address too.
        Recording::of(&server, traffic)
            .assert_fires_for("SidecarDNSUpstreamSlow", &[("to", SECOND)]);
        replicas[1].set_script(fail);
        wait_until("it to be named failing", || {
            traffic();
            state(&server, SECOND) == ["failing"]
        });
        Recording::of(&server, traffic)
            .assert_fires("SidecarDNSUpstreamFailing", &[("to", SECOND)]);
    });
}

#[test]
#[ignore = "needs root namespaces coredns nsenter etcd kube-apiserver kube-proxy nft"]
fn forward_follows_the_replicas_and_starts_without_the_api_server() {
    isolated(|| {
        let mut network = Network::start(ProxyMode::Nftables);
        let replicas = scripted_replicas(&mut network);
        let start = |network: &Network| {
            let site = crate::site();
            site.write_corefile(&testbed::sidecar::Site::root_block(
                "forward . service://kube-system/kube-dns {\nforce_tcp\n}",
            ));
            let mut serve = site.serve_command();
            site.start_with(
                serve
                    .env("KUBECONFIG", network.cluster.admin_kubeconfig())
                    .env("CLUSTER_DNS", CLUSTER_DNS),
            )
        };
        let all_answered = |server: &Sidecar| {
            let codes = ask_new_names(40, || dns::udp_socket(server.site.dns, PATIENCE).unwrap());
            assert_eq!(codes, [ResponseCode::NoError; 40]);
        };
        let server = start(&network);
        wait_until("the replicas", || state(&server, SECOND) == ["healthy"]);
        assert_eq!(state(&server, &dns_address(CLUSTER_DNS).to_string()), [Value::Null; 0]);
        for script in [fail, |_: &Exchange| {}, answer] {
            replicas[1].set_script(script);
            all_answered(&server);
        }

        network.set_replicas(&HOSTS[..1]);
        wait_until("the replica to go", || state(&server, SECOND).is_empty());
        replicas[1].forget();
        all_answered(&server);
        assert!(replicas[1].received().iter().all(|it| it.name() == "."));

        network.cluster.kill_apiserver();
        all_answered(&start(&network));
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nsenter etcd kube-apiserver kube-proxy nft"]
fn a_replica_that_accepts_only_pods_is_not_called_bad() {
    isolated(|| {
        let mut network = Network::start(ProxyMode::Nftables);
        let replicas = scripted_replicas(&mut network);
        nft(
            "table ip network_policy { chain node { type filter hook output priority 0; ip daddr 203.0.113.54 drop; }; }",
        );
        let server = sidecar().shipped(&network.cluster).start();
        let socket = || client(&network.routed, CLUSTER_DNS);
        for replica in &replicas {
            replica
                .set_script(|it| if it.name() == "slow.example." { slow(it) } else { answer(it) });
        }
        let surveys = || replicas[0].received_for("cluster.local.").len();
        wait_until("several surveys", || {
            ask_new_names(4, socket);
            ask(&socket(), &query("slow.example"));
            surveys() >= 3
        });
        assert!(state(&server, SECOND).iter().all(|it| it == "healthy"));
        replicas[1].forget();
        ask_new_names(40, socket);
        assert!(replicas[1].received().len() > 5);
    });
}
