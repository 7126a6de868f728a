//! The alert rules in `deploy/alerts`.

use testbed::process::{command, run};
use testbed::{http, net};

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
    // A server on loopback has no address to lose. `on_call::prometheus` checks those too.
    let is_ours = |word: &&str| word.starts_with("sidecar_dns_") && !word.contains("_address_");
    let metrics: Vec<_> = words.filter(is_ours).collect();
    assert!(!metrics.is_empty());
    for metric in metrics {
        assert!(page.contains(&format!("# TYPE {metric} ")), "no {metric} in {page}");
    }
}
