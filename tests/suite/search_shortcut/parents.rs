//! Which parents prove a name's absence to CoreDNS's `kubernetes` plugin, with a shortcut that is always on.

use testbed::dns::{self, Message, RecordType, ResponseCode};
use testbed::namespace::isolated;
use testbed::node::CLUSTER_DNS;
use testbed::node::network::{Network, ProxyMode, dns_address};
use testbed::sidecar::Sidecar;
use testbed::wait::wait_until;

use super::fixture::add_service;

const DENIALS: &str = "sidecar_dns_search_shortcut_denials_total";

fn start() -> (Network, Sidecar) {
    let network = Network::start(ProxyMode::Nftables);
    let corefile = format!(
        "cluster.local:$PORT in-addr.arpa:$PORT {{\nbind $IP\nprometheus $HTTP\ncache\nsearch_shortcut\nforward . {CLUSTER_DNS}\n}}"
    );
    for (name, address) in [("web", "None"), ("pay", "198.51.100.77")] {
        add_service(&network.cluster, "shop", name, address);
        network.cluster.set_endpoint("POST", "shop", name, "203.0.113.9");
    }
    wait_until("CoreDNS to know the Services", || {
        ["web", "pay"].iter().all(|name| {
            !from_coredns(&format!("{name}.shop.svc"), RecordType::A).answers.is_empty()
        })
    });
    (network, crate::site().start(&corefile))
}

fn from_coredns(below: &str, record_type: RecordType) -> Message {
    dns::udp(dns_address(CLUSTER_DNS), &dns::query(&format!("{below}.cluster.local"), record_type))
}

/// Every name of up to `depth` of these labels.
fn names(labels: &[&str], depth: usize) -> Vec<String> {
    let shorter = if depth > 1 { names(labels, depth - 1) } else { Vec::new() };
    let longer = shorter
        .iter()
        .flat_map(|parent| labels.iter().map(move |label| format!("{label}.{parent}")));
    labels.iter().map(ToString::to_string).chain(longer).collect()
}

#[test]
#[ignore = "needs root namespaces nft nsenter iptables coredns etcd kube-apiserver kube-proxy"]
fn denies_only_what_coredns_denies_and_spares_it_the_search_list() {
    isolated(|| {
        let (network, server) = start();
        let ask =
            |below: &str, record_type| server.ask(&format!("{below}.cluster.local"), record_type);

        let labels = ["first", "_http", "_tcp", "web", "pay", "com"];
        let mut all = names(&["svc", "pod", "dns", "ns", "dns-version", "shop", "203-0-113-9"], 3);
        for parent in ["svc", "shop.svc", "web.shop.svc"] {
            all.extend(names(&labels, 2).iter().map(|name| format!("{name}.{parent}")));
        }
        // Twice, so that each name is also asked once its ancestors are known.
        for name in all.iter().chain(&all) {
            for record_type in [RecordType::A, RecordType::SRV, RecordType::TXT] {
                let (ours, theirs) = (ask(name, record_type), from_coredns(name, record_type));
                assert_eq!(dns::answers(&ours), dns::answers(&theirs), "{name} {record_type}");
                let is_denied = ours.metadata.response_code == ResponseCode::NXDomain;
                assert!(!is_denied || ours.authorities[0].ttl <= 5, "{ours}");
                // For TXT, the plugin may give an empty answer without checking that the name exists.
                if ours.metadata.response_code != theirs.metadata.response_code {
                    assert_eq!(record_type, RecordType::TXT, "{name}");
                    assert_eq!(
                        from_coredns(name, RecordType::A).metadata.response_code,
                        ours.metadata.response_code,
                        "{name} {record_type}"
                    );
                }
            }
        }
        assert!(server.metric(DENIALS, &[]) > 1000.0);

        let denials = server.metric(DENIALS, &[]);
        for host in 100..200 {
            server.ask(&format!("{host}.100.51.198.in-addr.arpa"), RecordType::PTR);
        }
        assert_eq!(server.metric(DENIALS, &[]), denials);
        let reverse = server.ask("77.100.51.198.in-addr.arpa", RecordType::PTR);
        assert_eq!(dns::answers(&reverse), ["pay.shop.svc.cluster.local."]);

        let forwarded = || server.metric("coredns_proxy_request_duration_seconds_count", &[]);
        let before = forwarded();
        for index in 0..200 {
            for suffix in [".shop.svc", ".svc", ""] {
                for record_type in [RecordType::A, RecordType::AAAA] {
                    let name = format!("www.site{index}.{}{suffix}", ["org", "net"][index % 2]);
                    assert_eq!(
                        ask(&name, record_type).metadata.response_code,
                        ResponseCode::NXDomain
                    );
                }
            }
        }
        assert!(forwarded() - before <= 60.0, "{} of 1200 were forwarded", forwarded() - before);

        // What was denied by way of its namespace appears once that denial ends.
        wait_until("the shortcut", || {
            let before = server.metric(DENIALS, &[]);
            ask("api.org.svc", RecordType::A);
            server.metric(DENIALS, &[]) > before
        });
        let explained = server.control(&["explain", "x.api.org.svc.cluster.local"]).stdout;
        assert!(String::from_utf8_lossy(&explained).contains("`search_shortcut` denies it"));
        add_service(&network.cluster, "org", "api", "198.51.100.78");
        server.wait_for_addresses("api.org.svc.cluster.local", &["198.51.100.78"]);
    });
}
