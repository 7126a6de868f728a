//! Real Prometheus, with the project's alert rules.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::http::try_get;
use crate::net::unique_address;
use crate::process::{Process, command};
use crate::scratch::Scratch;

const RULES: &str = include_str!("../../../deploy/chart/alerts/rules.yaml");
pub const DASHBOARD: &str = include_str!("../../../deploy/chart/dashboards/sidecar-dns.json");
/// It takes a target's own label `pod` as the chart's PodMonitor does.
const CONFIG: &str = "
global: { scrape_interval: 500ms, evaluation_interval: 1s }
rule_files: [rules.yaml]
scrape_configs:
  - { job_name: all, honor_labels: true, file_sd_configs: [{ files: [targets.json] }] }
";

pub struct Target {
    pub job: &'static str,
    pub address: SocketAddr,
    /// As Kubernetes' service discovery would label it.
    pub pod: String,
}

impl Target {
    pub fn new(job: &'static str, address: SocketAddr) -> Self {
        Self { job, address, pod: String::new() }
    }
}

pub struct Prometheus {
    web: SocketAddr,
    _process: Process,
    files: Scratch,
}

impl Prometheus {
    pub fn scraping(targets: &[Target]) -> Self {
        let (files, web) = (Scratch::default(), unique_address());
        files.write("rules.yaml", RULES);
        files.write("prometheus.yml", CONFIG);
        write_targets(&files, targets);
        let mut prometheus = command("prometheus");
        prometheus.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        prometheus.arg(format!("--web.listen-address={web}")).current_dir(files.root());
        Self { web, _process: Process::spawn(&mut prometheus), files }
    }

    /// Prometheus takes up to 5 s to follow.
    pub fn set_targets(&self, targets: &[Target]) {
        write_targets(&self.files, targets);
    }

    /// The series that have a number.
    #[track_caller]
    pub fn query(&self, query: &str) -> Vec<Value> {
        let encoded = String::from_iter(form_urlencoded::byte_serialize(query.as_bytes()));
        let response = try_get(self.web, &format!("/api/v1/query?query={encoded}"));
        let body = response.map(|response| response.body).unwrap_or_default();
        let reply: Value = body.parse().unwrap_or_default();
        assert_ne!(reply["status"], "error", "{query}: {reply}");
        let all = reply["data"]["result"].as_array().into_iter().flatten();
        all.filter(|series| series["value"][1] != "NaN").cloned().collect()
    }

    /// The number of the first series, if there is one.
    #[track_caller]
    pub fn number(&self, query: &str) -> Option<f64> {
        self.query(query).first()?["value"][1].as_str()?.parse().ok()
    }

    /// What the first query of the dashboard's panel gives for all targets, over the last `window`, such as `30s`.
    #[track_caller]
    pub fn panel(&self, title: &str, window: &str) -> Option<f64> {
        let dashboard: Value = DASHBOARD.parse().expect("JSON");
        let mut panels = dashboard["panels"].as_array().expect("panels").iter();
        let panel = panels.find(|it| it["title"] == title).expect("a panel with that title");
        let query = panel["targets"][0]["expr"].as_str().expect("a query");
        let values = [
            ("$__rate_interval", window),
            ("$job", "sidecar-dns"),
            ("$instance", ".*"),
            ("$coredns", "coredns"),
        ];
        self.number(
            &values.iter().fold(query.into(), |query: String, (name, it)| query.replace(name, it)),
        )
    }
}

fn write_targets(files: &Scratch, targets: &[Target]) {
    let group = |it: &Target| json!({ "targets": [it.address], "labels": { "job": it.job, "pod": it.pod } });
    files.replace("targets.json", Value::from_iter(targets.iter().map(group)).to_string());
}
