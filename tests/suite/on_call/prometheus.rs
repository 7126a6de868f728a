//! The dashboard's and the alerts' queries, on a Prometheus that scrapes a busy server.

use std::collections::BTreeSet;

use testbed::namespace::isolated;
use testbed::pods::{self, API, LOCAL_IP, Node, PLAIN};
use testbed::prometheus::{DASHBOARD, Prometheus, Target};

use super::*;

const RULES: &str = include_str!("../../../deploy/alerts/rules.yaml");

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter prometheus"]
fn every_query_of_the_dashboard_has_data_and_bad_upstreams_raise_alerts() {
    isolated(|| {
        let (failing, slow) = (Scripted::start(by_label), Scripted::start(by_label));
        let node = Node::start(crate::sidecar().listening(&format!(
            "service_watch {{\nkubeconfig absent\n}}\nforward failing.test {}\nforward slow.test {}\n{PLAIN}",
            failing.address,
            slow.address,
        )));
        let targets = [
            Target::new("sidecar-dns", node.server.site.http),
            Target::new("coredns", node.dns.metrics_address()),
        ];
        let (prometheus, socket) =
            (Prometheus::scraping(&targets), pods::client(&node.pod, LOCAL_IP));
        let mut round = 0;
        let mut wait_for_data = |query: &str| {
            wait_for(query, 3 * PATIENCE, || {
                let found = prometheus.query(query);
                if found.is_empty() {
                    round += 1;
                    for index in 0..150 {
                        ask(&socket, &format!("broken.{index}.{round}.failing.test"));
                        ask(&socket, [API, "long.example.org"][index % 2]);
                    }
                    ask(&socket, &format!("slow.{round}.slow.test"));
                    ask(&socket, &format!("{round}.wild.example.org"));
                }
                found.into_iter().next()
            })
        };

        // As Grafana fills them in when "All" is chosen.
        let dashboard: Value = DASHBOARD.parse().unwrap();
        let mut variables = vec![("$__rate_interval".to_owned(), "1m".to_owned())];
        let filled = |query: &Value, variables: &[(String, String)]| {
            let query = query.as_str().unwrap().to_owned();
            variables.iter().fold(query, |query, (name, value)| query.replace(name, value))
        };
        let listed = dashboard["templating"]["list"].as_array().unwrap().iter();
        for variable in listed.filter(|variable| variable["type"] == "query") {
            let query = filled(&variable["query"], &variables);
            let arguments = query.strip_prefix("label_values(").unwrap().strip_suffix(')').unwrap();
            let (selector, label) = arguments.rsplit_once(", ").unwrap();
            let value = wait_for_data(selector)["metric"][label].as_str().unwrap().to_owned();
            variables.push((format!("${}", variable["name"].as_str().unwrap()), value));
        }
        let panels = dashboard["panels"].as_array().unwrap().iter();
        let targets =
            panels.filter(|it| it["type"] != "row").map(|it| it["targets"].as_array().unwrap());
        let targets: Vec<_> = targets.flatten().collect();
        assert_eq!(targets.len(), DASHBOARD.matches("\"expr\"").count());
        for target in targets {
            let series = wait_for_data(&filled(&target["expr"], &variables));
            for rest in target["legendFormat"].as_str().unwrap().split("{{").skip(1) {
                let label = rest.split("}}").next().unwrap();
                // This node's pod has no name.
                let is_there = series["metric"][label].is_string() || label == "client_pod";
                assert!(is_there, "no {label} in {series} of {target}");
            }
        }

        let lines = RULES.lines().filter(|line| !line.trim_start().starts_with('#'));
        let words = lines.flat_map(|line| line.split(|c: char| c != '_' && !c.is_alphanumeric()));
        for metric in
            words.filter(|it| it.starts_with("sidecar_dns_") || it.starts_with("coredns_"))
        {
            wait_for_data(metric);
        }
        let expected = [
            "alertname='SidecarDNSFailures'".to_owned(),
            "alertname='SidecarDNSServiceWatchDown'".to_owned(),
            format!("alertname='SidecarDNSUpstreamFailing', to='{}'", failing.address),
            format!("alertname='SidecarDNSUpstreamSlow', to='{}'", slow.address),
        ];
        // They are pending. `alerts::` shows when they fire.
        let name = |alert: &Value| alert["metric"]["alertname"].to_string();
        let raised =
            BTreeSet::from(expected.map(|it| name(&wait_for_data(&format!("ALERTS{{{it}}}")))));
        let others = prometheus.query("ALERTS{alertname!~'SidecarDNS(Absent|ClientFloods)'}");
        assert_eq!(BTreeSet::from_iter(others.iter().map(name)), raised);
    });
}
