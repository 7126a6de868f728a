//! The same queries give the same metrics and log lines as in CoreDNS.

use std::collections::{BTreeMap, BTreeSet};

use testbed::coredns::CoreDns;
use testbed::dns::{self, RecordType};
use testbed::http;
use testbed::process::Process;
use testbed::scripted::Scripted;
use testbed::sidecar::Site;
use testbed::wait::wait_until;

use super::{API, HOSTS};
use crate::{docs, site};

/// Labels that CoreDNS has added since 1.8.4.
const NEWER_LABELS: [&str; 4] = ["view", "zones", "plugin", "hostsfile"];

/// Each metric's samples, by their labels.
type Samples = BTreeMap<String, BTreeMap<BTreeSet<String>, f64>>;

fn scrape(site: &Site) -> Samples {
    let page = http::get(site.http, "/metrics").body.replace(&site.dns.to_string(), "ADDRESS");
    let mut samples = Samples::new();
    for line in page.lines().filter(|line| line.starts_with("coredns_")) {
        let (series, value) = line.rsplit_once(' ').unwrap();
        let mut parts = series.split(['{', ',', '}']).filter(|part| !part.is_empty());
        let metric = samples.entry(parts.next().unwrap().into()).or_default();
        let labels = parts.filter(|it| !NEWER_LABELS.contains(&it.split('=').next().unwrap()));
        *metric.entry(labels.map(String::from).collect()).or_default() +=
            value.parse::<f64>().unwrap();
    }
    samples
}

#[test]
#[ignore = "needs coredns"]
fn metrics_have_the_same_names_labels_and_counts() {
    let upstream = Scripted::constant([198, 51, 100, 1].into());
    let site = site();
    let hosts = site.files.write("hosts", HOSTS);
    let corefile = format!(
        "k8s.local:$PORT {{\nbind $IP\nprometheus $HTTP\nhosts {}\nacl {{\nblock type MX\nfilter type SRV\n}}\n}}\n\
         example:$PORT {{\nbind $IP\nprometheus $HTTP\ncache\nforward . {}\n}}",
        hosts.display(),
        upstream.address
    );
    let (coredns, server) = (CoreDns::start(&corefile), site.start(&corefile));
    for to in [coredns.site.dns, server.site.dns] {
        for record_type in [1, 28, 15, 33, 16, 4242] {
            dns::udp(to, &dns::query(API, record_type.into()));
        }
        dns::tcp(to, &dns::with_edns(dns::query(API, RecordType::A), 1232, true));
        (0..3).for_each(|_| drop(dns::udp(to, &dns::query("www.example", RecordType::A))));
    }
    wait_until("CoreDNS to count its last reply", || {
        http::metric(coredns.site.http, "coredns_dns_responses_total", &[]) == 10.0
    });

    let (theirs, ours) = (scrape(&coredns.site), scrape(&server.site));
    let page = docs::page("coredns-differences.md");
    let mut faults = Vec::new();
    let mut compared = 0;
    for (name, samples) in &theirs {
        let family = ["_bucket", "_sum", "_count"].iter().find_map(|end| name.strip_suffix(end));
        if page.contains(&format!("`{}`", family.unwrap_or(name))) {
            continue;
        }
        // Times vary, and CoreDNS compresses only the replies that would not fit otherwise.
        let varies = name.contains("_seconds") || name.contains("response_size");
        for (labels, value) in samples {
            let own = ours.get(name).and_then(|samples| samples.get(labels));
            if own.is_none_or(|own| own != value && (!varies || name.ends_with("_count"))) {
                faults.push(format!("{name}{labels:?} is {value} in CoreDNS and {own:?} here"));
            }
            compared += 1;
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(compared > 100, "only {compared} samples were compared");
}

#[test]
#[ignore = "needs coredns"]
fn query_lines_have_the_same_form() {
    let site = site();
    let hosts = site.files.write("hosts", HOSTS);
    let corefile =
        format!(".:$PORT {{\nbind $IP\nlog . {{combined}}\nhosts {}\n}}", hosts.display());
    let (coredns, server) = (CoreDns::start(&corefile), site.start(&corefile));
    let plain = dns::query("API.internal.demo.k8s.local", RecordType::A);
    let with_edns = dns::with_edns(dns::query(API, RecordType::AAAA), 1400, true);
    let lines = |process: &Process, to| {
        dns::udp(to, &plain);
        dns::tcp(to, &plain);
        dns::udp(to, &with_edns);
        wait_until("three lines", || process.log().matches(API).count() == 3);
        let steady = |line: &str| {
            let mut words: Vec<_> = line.split(' ').collect();
            let (client, port) = words[1].rsplit_once(':').unwrap();
            port.parse::<u16>().unwrap();
            words[1] = client;
            let size_and_duration: Vec<_> = words.drain(13..15).collect();
            size_and_duration[0].parse::<u16>().unwrap();
            size_and_duration[1].strip_suffix('s').unwrap().parse::<f64>().unwrap();
            words.join(" ")
        };
        process.log().lines().filter(|line| line.contains(API)).map(steady).collect::<BTreeSet<_>>()
    };
    assert_eq!(lines(&server.process, server.site.dns), lines(&coredns.process, coredns.site.dns));
}
