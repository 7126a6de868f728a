//! The alert rules in `deploy/alerts`.

use std::collections::BTreeMap;

use serde_json::json;
use testbed::dns::RecordType;
use testbed::process::{command, run};
use testbed::scratch::Scratch;
use testbed::scripted::Scripted;
use testbed::sidecar::Sidecar;
use testbed::wait::{PATIENCE, wait_for};
use testbed::{http, net};

/// Two scrapes of a real server.
pub struct Recording([BTreeMap<String, f64>; 2]);

impl Recording {
    /// Between the scrapes, `traffic` runs until an upstream has replied, if there is one.
    pub fn of(server: &Sidecar, mut traffic: impl FnMut()) -> Self {
        let scrape = || {
            let page = http::get(server.site.http, "/metrics").body;
            let lines = page
                .lines()
                .filter(|line| !line.starts_with('#'))
                .filter_map(|line| line.rsplit_once(' '));
            BTreeMap::from_iter(
                lines.map(|(series, value)| (series.to_owned(), value.parse::<f64>().unwrap())),
            )
        };
        let replies = |page: &BTreeMap<String, f64>| {
            let counts = page
                .iter()
                .filter(|(it, _)| it.starts_with("coredns_proxy_request_duration_seconds_count"));
            counts.map(|(_, count)| count).sum::<f64>()
        };
        let before = scrape();
        let after = wait_for("upstreams' replies", PATIENCE, || {
            traffic();
            Some(scrape()).filter(|it| replies(it) == 0.0 || replies(it) >= replies(&before) + 4.0)
        });
        Self([before, after])
    }

    /// The alert fires with these labels, and with no others.
    #[track_caller]
    pub fn assert_fires(&self, alert: &str, labels: &[(&str, &str)]) {
        self.assert_fires_for(alert, labels);
        self.assert_fires_for(alert, &[]);
    }

    /// Has promtool play it for twenty minutes, with counters that go on growing as they did.
    #[track_caller]
    pub fn assert_fires_for(&self, alert: &str, labels: &[(&str, &str)]) {
        let [before, after] = &self.0;
        let series = after.iter().map(|(series, last)| {
            let name = series.split('{').next().unwrap();
            let counts =
                ["_total", "_bucket", "_count", "_sum"].iter().any(|it| name.ends_with(it));
            let step = if counts { last - before.get(series).unwrap_or(&0.0) } else { 0.0 };
            json!({ "series": series, "values": format!("{last}+{step}x20") })
        });
        let labels: String =
            labels.iter().map(|(name, value)| format!(", {name}='{value}'")).collect();
        let count = |labels: &str| {
            json!({
                "expr": format!("count(ALERTS{{alertstate='firing', alertname='{alert}'{labels}}})"),
                "eval_time": "20m",
                "exp_samples": [{ "labels": "{}", "value": 1 }],
            })
        };
        let test = json!({ "interval": "1m", "input_series": Vec::from_iter(series), "promql_expr_test": [count(&labels)] });
        let rules = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/alerts/rules.yaml");
        let files = Scratch::default();
        let cases = files
            .write("cases.yaml", json!({ "rule_files": [rules], "tests": [test] }).to_string());
        run(command("promtool").args(["test", "rules"]).arg(cases));
    }
}

#[test]
#[ignore = "needs promtool"]
fn fire_for_a_flood_a_missing_cache_and_a_missing_watch_on_a_real_run() {
    let (site, upstream) = (crate::site(), Scripted::constant([192, 0, 2, 1].into()));
    let directives =
        format!("cache\nservice_watch {{\nkubeconfig absent\n}}\nforward . {}", upstream.address);
    site.write_corefile(&testbed::sidecar::Site::root_block(&directives));
    let mut serve = site.serve_command();
    let server = site.start_with(serve.args(["--kernel-cache", "--netns-dir", "absent"]));
    let mut names = (0..).map(|number| format!("n{number}.example"));
    let mut flood =
        || names.by_ref().take(300).for_each(|name| drop(server.ask(&name, RecordType::A)));
    let start = std::time::Instant::now();
    while server.metric("sidecar_dns_busiest_client_misses", &[]) <= 250.0 {
        assert!(start.elapsed() < 3 * PATIENCE, "no flood was seen");
        flood();
    }
    let recording = Recording::of(&server, flood);
    recording.assert_fires("SidecarDNSClientFloods", &[("client", "127.0.0.1")]);
    recording.assert_fires("SidecarDNSCacheOff", &[]);
    recording.assert_fires("SidecarDNSServiceWatchDown", &[]);
}

#[test]
#[ignore = "needs promtool"]
fn fire_when_they_should_and_not_before() {
    let cases = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/alerts.yaml");
    assert!(run(command("promtool").args(["test", "rules", cases])).contains("SUCCESS"));
}

#[test]
fn use_only_metrics_that_the_server_exports() {
    let site = crate::site();
    site.files.write("hosts", "192.0.2.5 api.internal.demo.k8s.local\n");
    let server =
        site.start_block(&format!("hosts hosts\nloop\nforward . {}", net::unique_address()));
    let page = http::get(server.site.http, "/metrics").body;

    let words = include_str!("../../deploy/alerts/rules.yaml").split([' ', '(', ')', '[', '\n']);
    // These take more than a server on loopback. `on_call::prometheus` checks them too.
    let needs_more =
        |word: &str| ["_address_", "_kernel_", "_service_"].iter().any(|it| word.contains(it));
    let is_ours = |word: &&str| word.starts_with("sidecar_dns_") && !needs_more(word);
    let metrics: Vec<_> = words.filter(is_ours).collect();
    assert!(!metrics.is_empty());
    for metric in metrics {
        assert!(page.contains(&format!("# TYPE {metric} ")), "no {metric} in {page}");
    }
}
