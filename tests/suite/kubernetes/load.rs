//! What a node asks of a real API server.

use std::time::Duration;

use serde_json::json;
use testbed::cluster::AuditLog;
use testbed::namespace::isolated;
use testbed::wait::wait_until;

use super::fixture::*;
use super::peers::Relay;

#[test]
#[ignore = "needs etcd kube-apiserver namespaces"]
fn long_watches_resume_after_a_cut_and_long_lists_come_in_pages() {
    isolated(|| {
        let audit = AuditLog::of_user(ACCOUNT);
        let (cluster, token) = start_cluster(audit.options());
        let requests = |verb: &str| -> Vec<String> {
            let events = audit.requests().into_iter().filter(|event| event["verb"] == verb);
            events.map(|event| event["requestURI"].as_str().unwrap().into()).collect()
        };
        for number in 0..501 {
            let name = format!("s{number}");
            create_labelled(&cluster, &name, &name, &[ready("192.0.2.10")]);
        }
        let relay = Relay::start(cluster.address());
        let kubeconfig = cluster.kubeconfig_for(&relay.url(), json!({ "token": token }));
        let sidecar = serve(site_with(&kubeconfig), NAMED);
        assert_serves_api(&sidecar);
        assert_eq!(sidecar.metric("sidecar_dns_source_records", &["endpoints"]), 502.0);
        assert_eq!(requests("list").len(), 3, "one page, and two pages");

        relay.cut();
        set_endpoints(&cluster, "s0", &[ready("192.0.2.11")]);
        sidecar.wait_for_addresses("s0.internal.demo.k8s.local", &["192.0.2.11"]);
        wait_until("both watches to resume", || requests("watch").len() == 4);
        assert_eq!(requests("list").len(), 3);
        for url in requests("watch") {
            let mut query = form_urlencoded::parse(url.as_bytes());
            let seconds = query.find(|(key, _)| key == "timeoutSeconds").unwrap().1;
            assert!(
                Duration::from_secs(seconds.parse().unwrap()) >= Duration::from_mins(5),
                "{url}"
            );
        }
    });
}
