//! The Corefile of `deploy/daemonset`, without a cluster.

use testbed::dns::{self, RecordType, ResponseCode};
use testbed::namespace::{add_address, cover, isolated};
use testbed::node::CLUSTER_DNS;
use testbed::node::network::dns_address;
use testbed::pods::{LOCAL_IP_V6, shipped_file};
use testbed::process::{Process, command};
use testbed::sidecar::Site;
use testbed::wait::wait_until;

const FAILING: &str = "192.0.2.1";
const WORKING: &str = "192.0.2.2";

/// A CoreDNS whose every reply is made by this line of a `template`.
fn resolver(site: &Site, address: &str, reply: &str) -> Process {
    add_address(address);
    let corefile = format!(
        ". {{\nbind {address}\ntemplate IN A {{\n{reply}\n}}\n\
         template IN AAAA {{\nrcode {}\n}}\n}}",
        if address == FAILING { "SERVFAIL" } else { "NOERROR" }
    );
    let corefile = site.files.write(address, corefile);
    let coredns = Process::spawn(command("coredns").arg("-conf").arg(corefile));
    coredns.wait_for_log("CoreDNS-");
    coredns
}

fn serve(site: &Site, settings: &[(&str, &str)]) -> Process {
    let shipped = shipped_file("daemonset/Corefile");
    let (before, rest) = shipped.split_once("    endpoints {").unwrap();
    let corefile = format!("{before}{}", rest.split_once("\n    }\n").unwrap().1);
    site.files.write("hosts", "");
    site.files.write("Corefile", corefile);
    let mut serve = site.serve_command();
    serve.envs(settings.iter().copied()).envs([
        ("CLUSTER_NAME", "demo.k8s.local"),
        ("CLUSTER_DOMAIN", "cluster.local"),
        ("CLUSTER_DNS", CLUSTER_DNS),
        ("LOCAL_IP", LOCAL_IP_V6),
        ("HTTP_PORT", "9254"),
        ("NODE_IP", "192.0.2.10"),
    ]);
    let server = Process::spawn(&mut serve);
    server.wait_for_log(" serves ");
    server
}

#[test]
#[ignore = "needs namespaces coredns"]
fn fails_over_serves_stale_answers_and_translates_if_set_to() {
    isolated(|| {
        let site = crate::site();
        add_address(LOCAL_IP_V6);
        cover("/etc/resolv.conf", &format!("nameserver {FAILING}\nnameserver {WORKING}\n"));
        let answer = r#"answer "{{ .Name }} 1 IN A 192.0.2.80""#;
        let resolvers = [(FAILING, "rcode SERVFAIL"), (WORKING, answer), (CLUSTER_DNS, answer)]
            .map(|(address, reply)| resolver(&site, address, reply));
        let ask = |name: &str, kind| dns::udp(dns_address(LOCAL_IP_V6), &dns::query(name, kind));

        for (settings, expected) in [
            (&[][..], &[][..]),
            (&[("DNS64", "dns64")], &["64:ff9b::c000:250"]),
            (
                &[("DNS64", "dns64"), ("DNS64_PREFIX", "2001:db8:64::/96")],
                &["2001:db8:64::c000:250"],
            ),
        ] {
            let _server = serve(&site, settings);
            assert_eq!(dns::answers(&ask("www.example.com", RecordType::AAAA)), expected);
        }

        let _server = serve(&site, &[]);
        for index in 0..20 {
            let reply = ask(&format!("n{index}.example.com"), RecordType::A);
            assert_eq!(dns::answers(&reply), ["192.0.2.80"]);
        }
        let names = ["n0.example.com", "web.default.svc.cluster.local", "1.2.0.192.in-addr.arpa"];
        for name in names {
            assert_eq!(ask(name, RecordType::A).metadata.response_code, ResponseCode::NoError);
        }
        drop(resolvers);
        wait_until("a stale answer from each cache", || {
            names.iter().all(|name| ask(name, RecordType::A).answers[0].ttl == 0)
                && testbed::http::metric(
                    ([127, 0, 0, 1], 9254).into(),
                    "coredns_cache_served_stale_total",
                    &[],
                ) >= 6.0
        });
    });
}
