//! Corefiles that were written for CoreDNS, unchanged.

use std::net::SocketAddr;

use testbed::dns::{self, RecordType, ResponseCode};
use testbed::http;
use testbed::jail::Jail;
use testbed::namespace::{add_address, isolated};
use testbed::scripted::Scripted;

use super::{API, API_ADDRESSES, HOSTS};
use crate::log_text::{ERROR, WARNING};
use crate::site;

const NODELOCAL: &str = "\
cluster.local:53 {
    errors
    cache {
        success 9984 30
        denial 9984 5
    }
    reload
    loop
    bind 169.254.20.10
    forward . 100.64.0.10 {
        force_tcp
    }
    prometheus :9253
    health 169.254.20.10:3989
}
in-addr.arpa:53 {
    errors
    cache 30
    reload
    loop
    bind 169.254.20.10
    forward . 100.64.0.10 {
        force_tcp
    }
    prometheus :9253
}
ip6.arpa:53 {
    errors
    cache 30
    reload
    loop
    bind 169.254.20.10
    forward . 100.64.0.10 {
        force_tcp
    }
    prometheus :9253
}
.:53 {
    errors
    cache 30
    reload
    loop
    bind 169.254.20.10
    forward . /etc/resolv.conf
    prometheus :9253
}
";

/// kOps's stanza, among the directives that a cluster's CoreDNS has with their default addresses.
const KOPS: &str = "\
.:53 {
    errors
    health {
        lameduck 5s
    }
    ready
    hosts /rootfs/etc/hosts demo.k8s.local {
        ttl 30
        fallthrough
    }
    prometheus :9153
    forward . 127.0.0.1:5353 {
        max_concurrent 1000
    }
    cache 30
    loop
    reload
    loadbalance
}
";

fn at(address: &str) -> SocketAddr {
    address.parse().unwrap()
}

fn upstream(address: &str, answer: [u8; 4]) -> Scripted {
    Scripted::start_at(at(address), move |it| it.send(&it.address_reply(answer.into(), 300)))
}

fn assert_no_complaint(log: &str) {
    assert!(!log.contains(WARNING) && !log.contains(ERROR), "{log}");
}

#[test]
#[ignore = "needs ldd namespaces"]
fn the_corefile_of_nodelocal_dnscache_runs() {
    isolated(|| {
        ["169.254.20.10", "100.64.0.10", "192.0.2.53"].into_iter().for_each(add_address);
        let cluster = upstream("100.64.0.10:53", [198, 51, 100, 1]);
        let outside = upstream("192.0.2.53:53", [198, 51, 100, 2]);
        let mut site = site();
        (site.dns, site.http) = (at("169.254.20.10:53"), at("127.0.0.1:9253"));
        site.files.write("etc/resolv.conf", "search ec2.internal\nnameserver 192.0.2.53\n");
        site.files.write("Corefile", NODELOCAL);
        let mut command = Jail::new(&site).command();
        let server = site.start_with(command.args(["-conf", "/Corefile"]));

        for (name, zone, upstream, address, over_tcp) in [
            ("web.default.svc.cluster.local.", "cluster.local.", &cluster, "198.51.100.1", true),
            ("1.0.64.100.in-addr.arpa.", "in-addr.arpa.", &cluster, "198.51.100.1", true),
            ("1.0.0.2.ip6.arpa.", "ip6.arpa.", &cluster, "198.51.100.1", true),
            ("www.example.", ".", &outside, "198.51.100.2", false),
        ] {
            let reply = server.ask(name, RecordType::A);
            assert_eq!((dns::answers(&reply), reply.answers[0].ttl), (vec![address.into()], 30));
            assert_eq!(server.addresses(name), [address]);
            let asked: Vec<_> = upstream.received_for(name).iter().map(|it| it.is_tcp()).collect();
            assert_eq!(asked, [over_tcp], "{name}");
            let labels = [r#"server="dns://169.254.20.10:53""#, &format!("zones=\"{zone}\"")];
            assert_eq!(server.metric("coredns_cache_hits_total", &labels), 1.0, "{zone}");
        }
        assert_eq!(http::get(at("169.254.20.10:3989"), "/health").body, "OK");
        assert_no_complaint(&server.process.log());
    });
}

#[test]
#[ignore = "needs ldd namespaces"]
fn the_hosts_stanza_of_kops_runs() {
    isolated(|| {
        let _upstream = upstream("127.0.0.1:5353", [198, 51, 100, 1]);
        let mut site = site();
        (site.dns, site.http) = (at("127.0.0.1:53"), at("127.0.0.1:9153"));
        site.files.write("rootfs/etc/hosts", format!("192.0.2.9 node.example\n{HOSTS}"));
        site.files.write("Corefile", KOPS);
        let mut command = Jail::new(&site).command();
        let server = site.start_with(command.args(["-conf", "/Corefile"]));

        assert_eq!(server.addresses(API), API_ADDRESSES);
        let reply = dns::tcp(at("[::1]:53"), &dns::query(API, RecordType::AAAA));
        assert_eq!((dns::answers(&reply), reply.answers[0].ttl), (vec!["2001:db8::5".into()], 30));
        let reply = server.ask(API, RecordType::TXT);
        assert_eq!((reply.metadata.response_code, reply.answers.len()), (ResponseCode::NoError, 0));
        for passed_on in ["bastion.demo.k8s.local", "node.example"] {
            assert_eq!(server.addresses(passed_on), ["198.51.100.1"]);
        }
        server.site.files.write("rootfs/etc/hosts", format!("192.0.2.7\t{API}\n"));
        server.wait_for_addresses(API, &["192.0.2.7"]);

        assert_eq!(http::get(at("127.0.0.1:8080"), "/health").body, "OK");
        assert_eq!(http::get(at("[::1]:8181"), "/ready").body, "OK");
        assert!(server.metric("coredns_dns_requests_total", &[r#"server="dns://:53""#]) > 4.0);
        assert_no_complaint(&server.process.log());
    });
}
