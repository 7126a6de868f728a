//! `explain`, `flush`, `top` and `tail` with `--pod`.

use serde_json::{Value, json};
use testbed::dns;
use testbed::namespace::isolated;
use testbed::pods::*;
use testbed::sidecar::Sidecar;
use testbed::wait::wait_until;

use crate::sidecar;

/// Notes a pod as containerd does. Without `nameserver`, as CRI-O does.
fn note(server: &Sidecar, name: &str, netns: &str, host: u8, nameserver: Option<&str>) {
    let searches = ["shop.cluster.local", "internal.demo.k8s.local", "cluster.local"];
    let dns = nameserver
        .map(|it| json!({ "Servers": [it], "Searches": searches, "Options": ["ndots:2"] }));
    let result = json!({
        "netns": format!("/run/netns/{netns}"),
        "cniArgs": [["K8S_POD_NAMESPACE", "shop"], ["K8S_POD_NAME", name]],
        "capabilityArgs": { "dns": dns },
        "result": { "ips": [{ "address": format!("203.0.113.{host}/32") }] },
    });
    server.site.files.write(&format!("results/{name}"), result.to_string());
}

fn arguments(line: &str) -> Vec<&str> {
    line.split(' ').chain(["--cni-results", "results"]).collect()
}

/// Each step's name, source and code.
fn steps(server: &Sidecar, line: &str) -> Vec<String> {
    let lookup = server.json(&arguments(line));
    let show =
        |it: &Value| format!("{} {} {}", it["name"], it["source"], it["rcode"]).replace('"', "");
    lookup["steps"].as_array().unwrap().iter().map(show).collect()
}

#[track_caller]
fn assert_refused(server: &Sidecar, line: &str, cause: &str) {
    let output = server.control(&arguments(line));
    let says_why = String::from_utf8_lossy(&output.stderr).contains(cause);
    assert!(output.status.code() == Some(1) && says_why, "{line}: {output:?}");
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn explain_and_flush_concern_that_pod_alone() {
    isolated(|| {
        let node = Node::start(sidecar().flags(["--cni-results", "results"]));
        let server = &node.server;
        let (web, other) = (node.client(), client(&node.add_pod(3), V4));
        note(server, "web", "veth0", 2, Some(V4));
        note(server, "other", "veth3", 3, None);
        note(server, "left-out", "absent", 4, Some(V4));
        note(server, "astray", "vethdns", 53, Some("192.0.2.53"));
        wait_until("the pods' names", || {
            server.control(&arguments("flush --pod shop/other")).status.success()
        });

        // CoreDNS answers `me.test` with the address of the pod that asks.
        for name in ["me.test", WEB] {
            [&web, &other].iter().for_each(|it| drop(node.ask_kernel(it, &query(name))));
        }
        assert_eq!(
            steps(server, "explain web --pod shop/web"),
            [
                "web.shop.cluster.local cluster null",
                "web.internal.demo.k8s.local cluster null",
                "web.cluster.local entry NOERROR"
            ]
        );
        assert_eq!(
            steps(server, "explain api --pod shop/web"),
            ["api.shop.cluster.local cluster null", "api.internal.demo.k8s.local server NOERROR"]
        );
        assert_eq!(
            steps(server, "explain web --pod shop/other --dns-policy ClusterFirst").join(", "),
            "web.shop.svc.cluster.local cluster null, web.svc.cluster.local cluster null, web.cluster.local entry NOERROR"
        );
        let entry = |line| server.json(&arguments(line))["steps"][0]["entries"].take();
        wait_until("the entry to age", || {
            entry("explain me.test. --pod shop/web")[0]["age_seconds"].as_u64() >= Some(1)
        });
        let told = || u64::from(ask(&web, &query("me.test")).answers[0].ttl);
        let (before, shown, after) = (told(), entry("explain me.test. --pod shop/web"), told());
        let ttl = shown[0]["ttl"].as_u64().unwrap();
        assert!((after..=before).contains(&ttl), "{before}, {shown}, {after}");
        assert_eq!(shown.as_array().unwrap().len(), 1);
        assert_eq!(shown[0]["answer"], json!([format!("me.test. {ttl} IN A {POD}")]));

        let from = |client| server.text(&["explain", "me.test", "--from", client]);
        let text = from("203.0.113.3");
        for part in ["NOERROR, cached", "entry   NOERROR for 203.0.113.3, ", "IN A 203.0.113.3"] {
            assert!(text.contains(part), "{text}");
        }
        assert!(!text.contains("lacks it") && !text.contains(&format!("IN A {POD}")), "{text}");
        assert!(!from("203.0.113.4").contains("entry   "));

        let asked = || {
            ["me.test", WEB].map(|name| {
                let before = node.dns.askers(name).len();
                [&web, &other]
                    .iter()
                    .for_each(|it| assert_eq!(dns::answers(&ask(it, &query(name))).len(), 1));
                node.dns.askers(name).split_off(before).join(" ")
            })
        };
        assert_eq!(server.json(&arguments("flush cluster.local --pod shop/web"))["flushed"], 1);
        assert_eq!(asked(), ["", POD]);
        assert_eq!(server.json(&arguments("flush --pod shop/other"))["flushed"], 2);
        assert_eq!(asked(), ["203.0.113.3", "203.0.113.3"]);

        for command in ["explain web", "flush", "top --for 0.1", "tail --for 0.1"] {
            assert_refused(
                server,
                &format!("{command} --pod shop/absent"),
                "has no pod `shop/absent`",
            );
            assert_refused(
                server,
                &format!("{command} --pod shop/left-out"),
                "does not serve the pod `shop/left-out`",
            );
        }
        assert_refused(server, "flush --pod shop/we", "has no pod");
        assert_refused(server, "explain web --pod shop/astray", "asks 192.0.2.53");
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn without_pods_names_the_address_picks_the_pod_and_a_denied_parent_is_shown() {
    isolated(|| {
        let node = Node::start(sidecar().blocks(&format!(
            "cluster.local {{\nimport common\nsearch_shortcut\nforward . {V4}\n}}\n{DEFAULT}"
        )));
        let (server, socket) = (&node.server, node.client());
        let pod = format!("--pod shop/web --pod-ip {POD} --dns-policy None --dns-config");
        let config = json!({ "nameservers": [V4], "searches": ["cluster.local"], "options": [{ "name": "ndots", "value": "5" }] });
        let explain = |name| steps(server, &format!("explain {name} {pod} {config}"));
        wait_until("the parent's denial", || {
            ask(&socket, &query("old.example.com.cluster.local"));
            explain("new.example.com")[0]
                == "new.example.com.cluster.local search_shortcut NXDOMAIN"
        });
        node.ask_kernel(&socket, &query("www.example.com"));
        assert_eq!(explain("www.example.com")[1], "www.example.com entry NOERROR");
        assert_eq!(explain("www.example.org")[0], "www.example.org.cluster.local cluster null");
        let flush = |address| {
            server.json(&arguments(&format!("flush example.com --pod shop/web --pod-ip {address}")))
        };
        assert_eq!([flush(COREDNS), flush(POD)], [0, 1].map(|it| json!({ "flushed": it })));
    });
}
