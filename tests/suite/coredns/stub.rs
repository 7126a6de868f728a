//! CoreDNS with the block that `stub` prints.

use std::net::SocketAddr;
use std::time::Duration;

use testbed::coredns::CoreDns;
use testbed::dns::{self, RecordType, ResponseCode};
use testbed::http::metric;
use testbed::namespace::{add_address, isolated};
use testbed::process::run;
use testbed::scripted::Scripted;
use testbed::wait::wait_until;

use super::{API, API_ADDRESSES, HOSTS};
use crate::site;

fn resolve_through(flavour: &str, address: &str, protocol: &str) {
    let site = site();
    let to = site.dns.to_string();
    let mut block = run(site.command().args([
        "stub",
        "--cluster",
        "demo.k8s.local",
        "--to",
        &to,
        "--for",
        flavour,
    ]));
    if protocol == "tcp" {
        block = block.replace(&to, &format!("{to} {{\nforce_tcp\n}}"));
    }
    let coredns = CoreDns::start(&format!("{block}.:$PORT {{\nbind $IP\nprometheus $HTTP\n}}\n"));
    let front: SocketAddr = address.parse().unwrap();
    let ask = |name, record_type| dns::udp(front, &dns::query(name, record_type));
    let counted = |name| metric(coredns.site.http, name, &[]);

    // CoreDNS probes a server only after it has failed, so ask before ours has started.
    let early = dns::encode(&dns::query(API, RecordType::A));
    let _ = dns::try_udp(front, &early, Duration::from_millis(10));
    wait_until("CoreDNS to take us for down", || {
        counted("coredns_forward_healthcheck_broken_total") > 0.0
    });

    let dead = Scripted::silent();
    site.files.write("hosts", HOSTS);
    let server = site.start_block(&format!("hosts hosts k8s.local\nforward . {}", dead.address));
    wait_until("CoreDNS to take us for healthy, with our upstream dead", || {
        let before = counted("coredns_forward_healthcheck_broken_total");
        assert_eq!(dns::answers(&ask(API, RecordType::A)), API_ADDRESSES);
        counted("coredns_forward_healthcheck_broken_total") == before
    });
    assert!(!dead.received_for(".").is_empty(), "the probe was to meet the dead upstream");

    assert_eq!(dns::answers(&ask(API, RecordType::AAAA)), ["2001:db8::5"]);
    let denial = ask("absent.internal.demo.k8s.local", RecordType::TXT);
    assert_eq!(denial.metadata.response_code, ResponseCode::NXDomain);
    assert_eq!(denial.authorities[0].record_type(), RecordType::SOA);
    let labels = [r#"type="AAAA""#, &format!("proto=\"{protocol}\"")];
    assert_eq!(server.metric("coredns_dns_requests_total", &labels), 1.0);
}

#[test]
#[ignore = "needs coredns namespaces"]
fn over_udp() {
    isolated(|| resolve_through("coredns", "127.0.0.1:53", "udp"));
}

#[test]
#[ignore = "needs coredns namespaces"]
fn with_force_tcp() {
    isolated(|| resolve_through("coredns", "127.0.0.1:53", "tcp"));
}

#[test]
#[ignore = "needs coredns namespaces"]
fn at_the_address_of_nodelocal_dnscache() {
    isolated(|| {
        add_address("169.254.20.10");
        resolve_through("nodelocal", "169.254.20.10:53", "udp");
    });
}
