//! `prometheus`.

use std::collections::BTreeSet;
use std::fs::File;

use testbed::dns::{self, OpCode, RecordType};
use testbed::http::{get, try_get};
use testbed::namespace::{add_address, isolated};
use testbed::net::unique_address;
use testbed::process::{Process, Signal, command};
use testbed::scripted::Scripted;
use testbed::sidecar::{Sidecar, Site};
use testbed::wait::{PATIENCE, wait_for, wait_until};

use super::INLINE_HOSTS;
use crate::{docs, site};

/// A file name that a label must escape.
const AWKWARD: &str = r#"ho"s\ts"#;

/// A server that has had a reason to show every metric.
pub fn exercised() -> (Sidecar, Scripted) {
    let (site, upstream) = (site(), Scripted::constant([198, 51, 100, 1].into()));
    site.files.write(AWKWARD, "192.0.2.1 a.k8s.local b.k8s.local\n192.0.2.300 c.k8s.local");
    let server = site.start_block(&format!(
        "acl {{\nblock type MX\nfilter type SRV\ndrop type TXT\n}}\nhosts {AWKWARD} k8s.local\ncache\nforward . {}",
        upstream.address
    ));
    let socket = dns::udp_socket(server.site.dns, PATIENCE).unwrap();
    socket.send(&dns::encode(&dns::query("a.k8s.local", RecordType::TXT))).unwrap();
    socket.send(b"short").unwrap();
    let mut status = dns::query("a.k8s.local", RecordType::A);
    status.metadata.op_code = OpCode::Status;
    socket.send(&dns::encode(&status)).unwrap();
    dns::receive(&socket).unwrap();
    server.ask("a.k8s.local", RecordType::MX);
    server.ask("a.k8s.local", RecordType::SRV);
    dns::tcp(
        server.site.dns,
        &dns::with_edns(dns::query("a.k8s.local", RecordType::A), 1232, true),
    );
    (0..3).for_each(|_| drop(server.ask("www.example", RecordType::A)));
    (server, upstream)
}

fn page_of_templates_and_dns64() -> String {
    let server = site().start_block(
        "dns64 { allow_ipv4 }\ntemplate IN AAAA\n\
         template IN A {\nmatch ^[^.]*\nanswer \"a A 192.0.2.{{ parseInt (index .Match 0) 10 0 }}\"\n}",
    );
    for name in ["300.test", "word.test"] {
        server.ask(name, RecordType::AAAA);
    }
    get(server.site.http, "/metrics").body
}

/// The kernel cache's metrics are there even if it cannot start.
fn page_of_a_node() -> String {
    add_address("192.0.2.53");
    let site = site();
    site.write_corefile(&Site::root_block("bind 192.0.2.53\nsearch_shortcut cluster.local\ncache\nservice_watch {\nkubeconfig absent\n}"));
    let mut serve = site.serve_command();
    let server = site.start_with(serve.args(["--kernel-cache", "veth*"]));
    server.process.wait_for_log(" serves ");
    get(server.site.http, "/metrics").body
}

fn series(server: &Sidecar) -> BTreeSet<String> {
    let page = get(server.site.http, "/metrics").body;
    let samples = page.lines().filter(|line| !line.starts_with('#'));
    samples.map(|line| line.rsplit_once(' ').unwrap().0.to_owned()).collect()
}

#[test]
fn what_happens_is_counted() {
    let (server, upstream) = exercised();
    let to = format!("to=\"{}\"", upstream.address);
    #[rustfmt::skip]
    let rows: &[(&str, &[&str], f64)] = &[
        ("coredns_dns_requests_total", &[r#"zone=".""#, r#"view="""#], 7.0),
        ("coredns_dns_requests_total", &[r#"proto="tcp""#, r#"family="1""#, r#"type="A""#], 1.0),
        ("coredns_dns_do_requests_total", &[], 1.0),
        ("coredns_dns_responses_total", &[r#"plugin="hosts""#, r#"rcode="NOERROR""#], 1.0),
        ("coredns_dns_responses_total", &[r#"plugin="acl""#, r#"rcode="REFUSED""#], 1.0),
        ("coredns_dns_responses_total", &[r#"plugin="forward""#], 1.0),
        ("coredns_dns_responses_total", &[r#"plugin="cache""#], 2.0),
        ("coredns_dns_request_duration_seconds_count", &[r#"zone=".""#], 6.0),
        ("coredns_acl_blocked_requests_total", &[], 1.0),
        ("coredns_acl_filtered_requests_total", &[], 1.0),
        ("coredns_acl_dropped_requests_total", &[], 1.0),
        ("coredns_cache_requests_total", &[r#"zones=".""#], 3.0),
        ("coredns_cache_hits_total", &[r#"type="success""#], 2.0),
        ("coredns_cache_misses_total", &[], 1.0),
        ("coredns_cache_entries", &[r#"type="success""#], 1.0),
        ("coredns_proxy_request_duration_seconds_count", &[&to, r#"proxy_name="forward""#], 1.0),
        ("coredns_proxy_conn_cache_misses_total", &[&to, r#"proto="udp""#], 1.0),
        ("coredns_plugin_enabled", &[r#"name="acl""#], 1.0),
        ("coredns_hosts_entries", &[r#"hostsfile="ho\"s\\ts""#], 2.0),
        ("coredns_panics_total", &[], 0.0),
        ("sidecar_dns_source_records", &[r#"kind="hosts""#], 2.0),
        ("sidecar_dns_source_skipped_entries", &[], 1.0),
        ("sidecar_dns_source_synced", &[], 1.0),
        ("sidecar_dns_upstream_healthy", &[&to], 1.0),
        ("sidecar_dns_dropped_packets_total", &[r#"reason="too_short""#], 1.0),
        ("sidecar_dns_rejected_queries_total", &[r#"rcode="NOTIMP""#], 1.0),
    ];
    let check = || {
        for (name, labels, expected) in rows {
            assert_eq!(server.metric(name, labels), *expected, "{name}{labels:?}");
        }
    };
    check();
    assert!(server.metric("process_resident_memory_bytes", &[]) > 1e6);
    server.process.signal(Signal::USR1);
    wait_until("a reload", || server.metric("sidecar_dns_reloads_total", &[]) == 1.0);
    check();
}

#[test]
#[ignore = "needs namespaces"]
fn the_manual_lists_exactly_the_metrics_that_exist() {
    isolated(compare_with_the_manual);
}

fn compare_with_the_manual() {
    let (server, _upstream) = exercised();
    let page =
        get(server.site.http, "/metrics").body + &page_of_templates_and_dns64() + &page_of_a_node();
    let served: BTreeSet<_> =
        page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    let manual = docs::page("monitoring.md");
    let is_metric = |word: &&str| {
        ["coredns_", "sidecar_dns_", "process_"].iter().any(|prefix| word.starts_with(prefix))
            && !word.ends_with('_')
    };
    let rows = manual.lines().filter(|line| line.starts_with('|'));
    let listed: BTreeSet<_> = rows.flat_map(|row| row.split('`')).filter(is_metric).collect();
    assert_eq!(served.symmetric_difference(&listed).collect::<Vec<_>>(), [&""; 0]);
}

#[test]
fn clients_and_upstreams_cannot_add_labels() {
    // The record type chooses a response code that has no name.
    let upstream = Scripted::start(|it| {
        it.send(&it.reply((u16::from(it.query.queries[0].query_type) % 2000 + 32).into()))
    });
    let server = site().start(&format!(
        "example:$PORT {{\nbind $IP\nprometheus $HTTP\ncache\nforward . {}\n}}",
        upstream.address
    ));
    let ask = |number: u16| {
        for zone in ["example".to_owned(), format!("zone{number}")] {
            let query = dns::query(&format!("name{number}.{zone}"), (1000 + number).into());
            dns::udp(server.site.dns, &dns::with_edns(query, 512 + number, false));
        }
    };
    ask(0);
    let before = series(&server);
    (1..200).for_each(ask);
    assert_eq!(series(&server), before);
    let labels = [r#"rcode="other""#, r#"zone="example.""#];
    assert_eq!(server.metric("coredns_dns_responses_total", &labels), 200.0);
    let labels = [r#"type="other""#, r#"zone="dropped""#];
    assert_eq!(server.metric("coredns_dns_requests_total", &labels), 200.0);
}

#[test]
fn only_blocks_with_the_directive_are_counted() {
    let server = site().start(&format!(
        "k8s.local:$PORT {{\nbind $IP\n{INLINE_HOSTS}\n}}\na:$PORT b:$PORT {{\nbind $IP\nprometheus $HTTP\nacl {{\nblock\n}}\n}}"
    ));
    for name in ["a.k8s.local", "x.a", "x.b", "y.b"] {
        server.ask(name, RecordType::A);
    }
    let asked = |zone| server.metric("coredns_dns_requests_total", &[&format!("zone=\"{zone}\"")]);
    assert_eq!(["k8s.local.", "a.", "b."].map(asked), [0.0, 1.0, 2.0]);
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_page() {
    let (server, _upstream) = exercised();
    let page = server.site.files.write("page", get(server.site.http, "/metrics").body);
    let mut promtool = command("promtool");
    let output =
        promtool.args(["check", "metrics"]).stdin(File::open(page).unwrap()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
#[ignore = "needs prometheus"]
fn prometheus_scrapes_the_page() {
    let (server, _upstream) = exercised();
    let (files, web) = (&server.site.files, unique_address());
    let job = "{job_name: dns, scrape_interval: 1s, static_configs: [{targets: ['$HTTP']}]}";
    files.write("prometheus.yml", server.site.expand(&format!("scrape_configs: [{job}]")));
    let _prometheus = Process::spawn(
        command("prometheus")
            .current_dir(files.root())
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
            .arg(format!("--web.listen-address={web}")),
    );
    let value = |query: &str| {
        wait_for(query, 3 * PATIENCE, || {
            let body = try_get(web, &format!("/api/v1/query?query={query}")).ok()?.body;
            let reply: serde_json::Value = serde_json::from_str(&body).ok()?;
            reply["data"]["result"][0]["value"][1].as_str()?.parse::<f64>().ok()
        })
    };
    assert_eq!(value("sum(coredns_cache_hits_total)"), 2.0);
    assert_eq!(value("scrape_samples_scraped"), series(&server).len() as f64);
    let median = value("histogram_quantile(0.5,coredns_proxy_request_duration_seconds_bucket)");
    assert!(median > 0.0 && median < 8.2, "{median}");
}
