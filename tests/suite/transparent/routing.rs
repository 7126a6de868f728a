//! A pod's packets go only where Kubernetes could have sent them, and its answers come from there.

use std::time::Duration;

use serde_json::{Value, json};
use testbed::dns::{self, RecordType, ResponseCode};
use testbed::namespace::{cover, isolated};
use testbed::node::network::{Network, ProxyMode, ip, lookup};
use testbed::node::pod::Pod;
use testbed::node::{CLUSTER_DNS, NAME, UPSTREAM};
use testbed::pods::*;
use testbed::process::{command, run};
use testbed::scripted::{Exchange, Scripted};
use testbed::wait::wait_until;

use crate::sidecar;

const SLOW: Duration = Duration::from_millis(700);
const SERVICE: &str = "/api/v1/namespaces/kube-system/services/kube-dns";
const SLICE: &str = "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices/kube-dns-ipv4";

/// Its answer is 192.0.2.HOST. The one on our node takes long over a name that starts with `slow`, and all
/// take longer still over `stuck`.
fn replica(pod: &Pod, host: u8) -> Scripted {
    serve_in(pod, move |it| match it.address_reply([192, 0, 2, host].into(), 0) {
        _ if it.query.queries[0].query_type != RecordType::A => answer(it),
        reply if it.name().starts_with("stuck") => it.send_after(OUTAGE_DELAY, reply),
        reply if host == 53 && it.name().starts_with("slow") => it.send_after(SLOW, reply),
        reply => it.send(&reply),
    })
}

fn endpoint(host: u8, node: &str, zone: &str) -> Value {
    let (address, hints) = (format!("203.0.113.{host}"), json!({ "forZones": [{ "name": zone }] }));
    json!({ "addresses": [address], "nodeName": node, "zone": zone, "hints": hints })
}

#[test]
#[ignore = "needs root namespaces clang coredns nsenter etcd kube-apiserver kube-proxy nft"]
fn a_retry_keeps_to_the_traffic_policy_the_zone_hints_and_the_way_that_the_pod_asks() {
    isolated(|| {
        let mut network = Network::start(ProxyMode::Nftables);
        network.kill_coredns();
        let _local = replica(&Pod::named("coredns"), 53);
        let [near, far] = [("near", 54), ("far", 55)]
            .map(|(name, host)| replica(&network.add_pod(name, host), host));
        let twin = network.add_pod("twin", 9).unlisted();
        let patch = |path: &str, change: Value| drop(network.cluster.call("PATCH", path, &change));
        let zone = json!({ "metadata": { "labels": { "topology.kubernetes.io/zone": "here" } } });
        patch(&format!("/api/v1/nodes/{NAME}"), zone);
        patch(
            SERVICE,
            json!({ "spec": { "internalTrafficPolicy": "Local", "trafficDistribution": "PreferClose" } }),
        );
        let endpoints = [
            endpoint(53, NAME, "here"),
            endpoint(54, "near", "here"),
            endpoint(55, "far", "there"),
        ];
        patch(SLICE, json!({ "endpoints": endpoints }));
        wait_until("kube-proxy", || {
            run(command("nft").args(["list", "ruleset"])).contains("kube-dns/udp/dns__203.0.113.53")
        });
        let server = sidecar().shipped(&network.cluster).start();

        // Under socket load balancing a pod asks a replica itself, and the Service's address leads nowhere.
        let strays = Counter::new(
            "strays",
            &format!("ip saddr 203.0.113.60-203.0.113.126 ip daddr {CLUSTER_DNS}"),
        );
        // Slow names use up a pod's retries, so each lookup has a new pod.
        let mut hosts = 60..127;
        let mut balanced_pod = || {
            let host = hosts.next().unwrap();
            let pod = network.add_pod(&format!("pod{host}"), host);
            // Its packets go by way of the node, as Cilium's do, and not straight over the bridge.
            ip(&format!(
                "-netns pod{host} neighbour add {COREDNS} lladdr 02:00:00:00:00:01 dev eth0"
            ));
            wait_for_interface(&server, &format!("veth-pod{host}"));
            wait_until("its first answer", || lookup(&pod, COREDNS, "quick.test").is_some());
            pod
        };
        let slow_lookup =
            |pod: Pod| dns::answers(&ask(&client(&pod, COREDNS), &query("slow.cluster.local")));
        let slow_queries = |replica: &Scripted| replica.received_for("slow.cluster.local.").len();
        for (pod, address) in [(&network.routed, CLUSTER_DNS), (&balanced_pod(), COREDNS)] {
            for name in ["quick.test", "slow.cluster.local"] {
                assert_eq!(
                    ask_both(pod, &twin, address, name),
                    [["192.0.2.53"]; 2],
                    "{name} at {address}"
                );
            }
        }
        assert_eq!([&near, &far].map(slow_queries), [0, 0]);
        ask(&client(&balanced_pod(), COREDNS), &query("stuck.cluster.local"));

        patch(SERVICE, json!({ "spec": { "internalTrafficPolicy": "Cluster" } }));
        wait_until("a retry in the same zone", || slow_lookup(balanced_pod()) == ["192.0.2.54"]);
        (0..4).for_each(|_| drop(slow_lookup(balanced_pod())));
        assert_eq!(slow_queries(&far), 0);

        // Hints that leave this zone without a replica are ignored, as kube-proxy does.
        patch(
            SLICE,
            json!({ "endpoints": [endpoint(53, NAME, "there"), endpoint(55, "far", "there")] }),
        );
        wait_until("a retry in the other zone", || slow_lookup(balanced_pod()) == ["192.0.2.55"]);
        assert_eq!(strays.packets(), 0);
    });
}

/// Knows a private name, which takes it long.
fn resolve(exchange: &Exchange) {
    match exchange.name().as_str() {
        "kept.corp.test." => exchange.send_after(SLOW, usual_reply(exchange)),
        _ => answer(exchange),
    }
}

#[test]
#[ignore = "needs root namespaces clang coredns nsenter etcd kube-apiserver kube-proxy nft"]
fn another_resolver_on_the_service_s_address_gives_the_answers_with_or_without_endpoints() {
    isolated(|| {
        let network = Network::start(ProxyMode::Nftables);
        let resolver = serve_in(&network.add_pod("resolver", 60), resolve);
        let rule = format!("ip daddr {CLUSTER_DNS} dnat to 203.0.113.60");
        nft(&format!(
            "table ip resolver {{
                chain pods {{ type nat hook prerouting priority -150; {rule}; }}
                chain node {{ type nat hook output priority -150; {rule}; }}
            }}"
        ));
        let (pod, twin) = (&network.routed, network.add_pod("twin", 9).unlisted());
        let server = sidecar().shipped(&network.cluster).start();
        let_expire(&server, &[&client(pod, CLUSTER_DNS)], &[EXPIRING, "expiring-removed.test"]);

        assert_eq!(lookup(&twin, COREDNS, "kept.corp.test").unwrap(), [""; 0], "CoreDNS denies it");
        for _ in 0..2 {
            assert_eq!(ask_both(pod, &twin, CLUSTER_DNS, "kept.corp.test"), [[OLD]; 2]);
        }

        resolver.set_script(|it| {
            let reply = if it.name().contains("removed") { denial(it) } else { changed_reply(it) };
            it.send_after(Duration::from_millis(150), reply);
        });
        network.set_replicas(&[]);
        // An idle time first, since no reply in it must not count as an outage.
        repeat_for(OUTAGE_DELAY, || assert_eq!(status(&server)["outage"], false));
        assert_eq!(ask_both(pod, &twin, CLUSTER_DNS, EXPIRING), [[NEW]; 2]);
        assert_eq!(ask_both(pod, &twin, CLUSTER_DNS, "expiring-removed.test"), [[""; 0]; 2]);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nsenter etcd kube-apiserver kube-proxy nft getent"]
fn no_expired_answer_hides_a_pod_s_second_name_server() {
    isolated(|| {
        let mut network = Network::start(ProxyMode::Nftables);
        network.kill_coredns();
        let outside = "www.example.com";
        let _replica = serve_in(&Pod::named("coredns"), move |it| {
            if it.name().starts_with(outside) { it.send(&denial(it)) } else { answer(it) }
        });
        let (pod, other, twin) =
            (&network.routed, &network.bridged, network.add_pod("twin", 9).unlisted());
        let server = sidecar().shipped(&network.cluster).start();
        let socket = |pod| client(pod, CLUSTER_DNS);
        cover("/etc/nsswitch.conf", "hosts: dns\n");
        cover(
            "/etc/resolv.conf",
            &format!("nameserver {CLUSTER_DNS}\nnameserver {UPSTREAM}\noptions timeout:1\n"),
        );
        let glibc = |pod: &Pod| {
            let output = pod.command("getent").args(["ahostsv4", outside]).output().unwrap().stdout;
            String::from_utf8(output).unwrap().split_whitespace().next().map(str::to_owned)
        };
        assert_eq!([pod, &twin].map(glibc), [None, None]);
        let_expire(&server, &[&socket(pod), &socket(other)], &[EXPIRING, ABSENT, outside]);

        network.set_replicas(&[]);
        wait_until("the outage", || {
            try_lookup(&socket(other), UNCACHED);
            status(&server)["outage"] == true
        });
        // A pod with one name server gets its expired answers, and denials only in the cluster's domain.
        assert_eq!(try_lookup(&socket(other), EXPIRING).unwrap(), [OLD]);
        assert_eq!(
            ask(&socket(other), &query(ABSENT)).metadata.response_code,
            ResponseCode::NXDomain
        );
        assert_eq!(try_lookup(&socket(other), outside), None);

        assert_eq!([pod, &twin].map(glibc), [Some(OLD.into()), Some(OLD.into())]);
        // That pod has now asked another name server, so it gets none at all.
        assert_eq!([EXPIRING, ABSENT].map(|name| try_lookup(&socket(pod), name)), [None, None]);
    });
}
