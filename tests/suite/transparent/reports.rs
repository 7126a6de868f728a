//! Each figure of `status`, `top` and the metrics, beside what the client and the cluster's DNS counted.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use testbed::dns;
use testbed::http;
use testbed::namespace::isolated;
use testbed::node::network::dns_address;
use testbed::pods::*;
use testbed::process::{Process, Signal};
use testbed::scratch::Scratch;
use testbed::sidecar::Sidecar;
use testbed::wait::{PATIENCE, wait_for, wait_until};

use super::choice::Results;
use crate::alerts::Recording;
use crate::on_call::top_of;
use crate::sidecar;

#[track_caller]
fn wait_for_trouble(server: &Sidecar, words: &str) {
    wait_until(words, || status(server)["trouble"].as_str().is_some_and(|it| it.contains(words)));
    assert_eq!(server.metric("sidecar_dns_kernel_cache_working", &[]), 0.0);
    server.process.wait_for_log(words);
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn each_namespace_s_counts_are_those_of_its_pods_and_of_coredns() {
    isolated(|| {
        let (node, results) = (BareNode::start(), Results::default());
        let pods = [(10, "shop"), (11, "shop"), (12, "bank")]
            .map(|(host, it)| results.add_pod(host, it, json!({})));
        let blocks = DEFAULT.replace(". {\n", ". {\nlog . \"{name} {pod}\"\n");
        let server = results.start_server(&blocks, &["--retries=false", "--log-format=json"]);
        for (pod, repeats) in pods.iter().zip([3, 5, 7]) {
            let socket = client(pod, V4);
            for _ in 0..repeats {
                [WEB, UNCACHED, API].iter().for_each(|name| drop(ask(&socket, &query(name))));
                status(&server);
            }
        }
        ask(&client(&pods[2], COREDNS), &query(WEB));
        pods[2].run(|| dns::tcp(dns_address(V4), &query(WEB)));

        let at_coredns = |hosts: &[u8]| -> usize {
            let from = |host| node.dns.queries_from(&format!("203.0.113.{host}"), "udp");
            hosts.iter().map(from).sum()
        };
        let cache = status(&server);
        for (namespace, hosts, asked, elsewhere) in
            [("shop", &[10, 11][..], 24, 0), ("bank", &[12], 22, 1)]
        {
            let rows = cache["namespaces"].as_array().unwrap();
            let row = &rows.iter().find(|it| it["namespace"] == namespace).unwrap()["last_minute"];
            let left = at_coredns(hosts);
            let expected = [asked - left - hosts.len(), hosts.len(), left - elsewhere, elsewhere];
            let label = format!("client_namespace=\"{namespace}\"");
            for (way, count) in
                ["kernel", "server", "cluster", "elsewhere"].into_iter().zip(expected)
            {
                let metric = server.metric(
                    "sidecar_dns_namespace_queries_total",
                    &[&label, &format!("to=\"{way}\"")],
                );
                assert_eq!((&row[way], metric), (&json!(count), count as f64), "{namespace} {way}");
            }
            let waits = server.metric("sidecar_dns_namespace_wait_seconds_count", &[&label]);
            assert_eq!(waits, (asked - elsewhere) as f64);
        }
        let sent_on = at_coredns(&[10, 11, 12]) - 1;
        let upstream = server
            .metric("coredns_proxy_request_duration_seconds_count", &["to=\"198.51.100.10:53\""]);
        assert_eq!((&cache["last_minute"]["cluster"], upstream), (&json!(sent_on), sent_on as f64));
        assert_eq!(cache["replies"], cache["last_minute"]["kernel"]);
        let from_node = || node.dns.queries_from("203.0.113.1", "udp");
        wait_until("the cache's own queries to be counted", || {
            status(&server)["own_queries"] == from_node()
        });

        // The block's hits come from these three entries.
        let caches = server.json(&["status"])["caches"].take();
        let root = caches
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["last_minute"]["hits"] == 12)
            .expect("hits");
        assert_eq!(root["entries"], 3, "{caches}");
        assert_eq!(
            server.metric("coredns_cache_entries", &["dns://198.51.100.10:53", "zones=\".\""]),
            3.0
        );

        for command in [&["status"][..], &["top", "--for", "1"]] {
            let text = server.text(command);
            assert!(text.contains("TCP") && text.contains("hostNetwork"), "{text}");
        }
        let logged = || {
            let lines = Vec::from_iter(
                server.process.log().lines().filter_map(|it| it.parse::<Value>().ok()),
            );
            lines
                .iter()
                .filter(|it| it["pod"] == "bank/pod12" && it["name"] == "web.cluster.local.")
                .count()
        };
        wait_until("a line with the pod's name for each query", || logged() == 7);
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter promtool"]
fn waits_losses_and_rescues_are_those_that_the_client_saw() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        let rescued = unlucky_client(&node.pod, V4);
        assert_eq!(try_lookup(&rescued, "rescued.cluster.local").unwrap(), [OLD]);

        // Only this zone is slow, so the node's probes are answered at once.
        node.dns.set_script(|it| match it.name() {
            name if name.ends_with("slow.test.") => {
                it.send_after(Duration::from_millis(600), usual_reply(it))
            }
            _ => answer_unless_held(it),
        });
        let (socket, mut waits) = (node.client(), Vec::new());
        let mut ask_slowly = || {
            let start = Instant::now();
            ask(&socket, &query(&format!("n{}.slow.test", waits.len())));
            waits.push(start.elapsed().as_secs_f64() * 1e3);
        };
        let recording = Recording::of(&node.server, &mut ask_slowly);
        recording.assert_fires("SidecarDNSUpstreamSlow", &[("to", "198.51.100.10:53")]);
        let top = top_of(&node.server, &mut ask_slowly);
        let longest = waits.iter().copied().fold(0.0, f64::max);
        let minute = status(&node.server)["last_minute"].take();
        assert_eq!(
            json!([minute["slow"], minute["rescued"], minute["lost"]]),
            json!([waits.len(), 1, 0])
        );
        for wait in [&minute["max_wait_ms"], &top["total"]["max_ms"]] {
            assert!(
                (600.0..=longest).contains(&wait.as_f64().unwrap()),
                "{wait} against {waits:?}"
            );
        }
        let upstreams = node.server.json(&["status"])["upstreams"].take();
        assert!(
            upstreams.as_array().unwrap().iter().all(|it| it["last_minute"]["mean_ms"].is_null()),
            "{upstreams}"
        );

        send(&socket, &query("held.test"));
        wait_until("the loss", || {
            node.server.metric("sidecar_dns_namespace_lost_queries_total", &[]) == 1.0
        });
        assert_eq!(node.server.metric("sidecar_dns_upstream_timeouts_total", &[]), 1.0);
        assert_eq!(node.server.metric("sidecar_dns_namespace_rescued_queries_total", &[]), 1.0);
        let asked = 2 + 1 + waits.len() + 1;
        assert_eq!(node.server.metric("sidecar_dns_namespace_queries_total", &[]), asked as f64);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter promtool"]
fn the_flood_alert_names_the_pod() {
    isolated(|| {
        let (_node, results) = (BareNode::start(), Results::default());
        let socket = client(&results.add_pod(10, "shop", json!({})), V4);
        let server = results.start_server(DEFAULT, &["--retries=false"]);
        let mut names = (0..).map(|number| format!("n{number}.wild.cluster.local"));
        let mut flood =
            || names.by_ref().take(200).for_each(|name| drop(ask(&socket, &query(&name))));
        let start = Instant::now();
        while server.metric("sidecar_dns_busiest_client_misses", &[]) <= 250.0 {
            assert!(start.elapsed() < 3 * PATIENCE, "no flood was seen");
            flood();
        }
        Recording::of(&server, flood)
            .assert_fires("SidecarDNSClientFloods", &[("client_pod", "shop/pod10")]);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_cache_that_no_pod_can_use_does_not_report_that_it_works() {
    isolated(|| {
        let (node, empty) = (BareNode::start(), Scratch::default());
        let server = sidecar().flags(["--netns-dir".as_ref(), empty.root()]).start();
        wait_for_trouble(&server, &format!("finds no pod in {}", empty.root().display()));
        drop(server);

        // As when pods ask a cache on their node.
        let server = sidecar().start();
        let socket = client(&node.pod, COREDNS);
        (0..20).for_each(|_| drop(ask(&socket, &query("www.example.com"))));
        assert!(status(&server)["trouble"].is_null(), "a pod may have dnsPolicy: Default");
        (0..10).for_each(|_| drop(ask(&socket, &query(WEB))));
        wait_for_trouble(
            &server,
            "pods send their queries to 203.0.113.53, and none to 198.51.100.10",
        );
        assert_eq!(status(&server)["other_servers"], json!([{ "address": COREDNS, "pods": 1 }]));
        assert!(server.text(&["status"]).contains("--intercept NAMESPACE/SERVICE"));

        deny("veth0");
        let socket = client(&node.pod, V4);
        (0..10).for_each(|number| send(&socket, &query(&format!("n{number}.test"))));
        wait_for_trouble(&server, "has seen no reply");
        nft("flush chain inet policies pods");
        ask(&client(&node.pod, V4), &query(WEB));
        assert!(status(&server)["trouble"].is_null());
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn of_two_servers_the_newer_answers_every_scrape_and_names_its_pod() {
    isolated(|| {
        let _node = BareNode::start();
        let old = sidecar().env("POD_NAME", "old").start();
        let pod_of_scrape = || {
            let page = http::get(old.site.http, "/metrics").body;
            let samples = Vec::from_iter(page.lines().filter(|it| !it.starts_with('#')));
            let has_all =
                |pod: &&str| samples.iter().all(|it| it.contains(&format!("pod=\"{pod}\"")));
            ["old", "new"].into_iter().find(has_all).expect("one label on all samples")
        };
        assert_eq!(pod_of_scrape(), "old");
        let mut beside = intercepting(&old.site, "new.sock");
        let mut new = Process::spawn(beside.env("POD_NAME", "new"));
        new.wait_for_log("serves");
        assert!((0..20).all(|_| pod_of_scrape() == "new"));
        new.signal(Signal::TERM);
        wait_for("the new server to end", PATIENCE, || new.exit_status());
        assert_eq!(pod_of_scrape(), "old");
    });
}
