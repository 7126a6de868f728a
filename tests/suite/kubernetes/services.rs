//! `service://NAMESPACE/NAME`.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;

use serde_json::{Value, json};
use sidecar_dns::internals::{
    Clusters, Kubeconfig, ServiceEndpoint, ServiceState, ServiceView, ServiceWatch,
};
use testbed::cluster::{AuditLog, Cluster};
use testbed::coredns::CoreDns;
use testbed::dns::{self, RecordType, ResponseCode};
use testbed::namespace::{add_address, isolated};
use testbed::sidecar::Site;
use testbed::wait::{PATIENCE, wait_for, wait_until};

use super::fixture::*;

const SERVICES: &str = "/api/v1/namespaces/kube-system/services";
const FORWARD: &str = "forward . service://kube-system/kube-dns";

fn create_service(cluster: &Cluster, name: &str, ips: &[&str]) {
    let spec = json!({
        "clusterIP": ips[0], "clusterIPs": ips,
        "ipFamilyPolicy": if ips.len() == 2 { "RequireDualStack" } else { "SingleStack" },
        "ports": [
            { "name": "metrics", "port": 9153 },
            { "name": "dns", "port": 53, "protocol": "UDP", "targetPort": "dns" },
        ],
    });
    cluster.call("POST", SERVICES, &json!({ "metadata": { "name": name }, "spec": spec }));
}

fn delete_service(cluster: &Cluster) {
    cluster.call("DELETE", &format!("{SERVICES}/kube-dns"), &Value::Null);
}

fn create_endpoints(cluster: &Cluster, name: &str, service: &str, endpoints: &[Value]) {
    let labels = json!({ "kubernetes.io/service-name": service });
    create_slice(cluster, ("kube-system", name), labels, endpoints);
    let ports = json!([
        { "name": "metrics", "port": 9153 },
        { "name": "dns", "port": 5353, "protocol": "UDP" },
    ]);
    cluster.call("PATCH", &format!("{}/{name}", slices("kube-system")), &json!({ "ports": ports }));
}

#[track_caller]
fn view_when(watch: &ServiceWatch, wanted: impl Fn(&ServiceView) -> bool) -> ServiceView {
    wait_for("the Service to change", RECOVERY, || Some(watch.current()).filter(&wanted))
}

#[track_caller]
fn trouble_with(watch: &ServiceWatch, cause: &str) -> ServiceView {
    view_when(watch, |view| matches!(&view.state, ServiceState::Trouble(it) if it.contains(cause)))
}

#[test]
#[ignore = "needs namespaces etcd kube-apiserver coredns"]
fn a_service_is_followed_through_its_life() {
    isolated(|| {
        let audit = AuditLog::of_user(ACCOUNT);
        let mut options = audit.options();
        options.flags.push("--service-cluster-ip-range=198.51.100.0/24,2001:db8::/112".into());
        let mut cluster = Cluster::start(options);
        let kubeconfig = cluster.kubeconfig(json!({ "token": create_account(&cluster) }));
        let path = cluster.files.path("ours.kubeconfig");
        cluster.files.write("ours.kubeconfig", &kubeconfig);
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let _context = runtime.enter();
        let server = Clusters::new(Arc::new(|_| Vec::new()))
            .server(&Some(Kubeconfig { path, context: None }));
        let watch = ServiceWatch::start(&"kube-system/kube-dns".parse().unwrap(), server);

        // Each missing right is named.
        trouble_with(&watch, "cannot list services in namespace kube-system");
        grant_on(&cluster, "kube-system", ("", "services"), &["list", "watch"]);
        create_service(&cluster, "other", &["198.51.100.99"]);
        view_when(&watch, |view| view.state == ServiceState::NoSuchService);
        create_service(&cluster, "kube-dns", &["198.51.100.10", "2001:db8::a"]);
        let view = trouble_with(&watch, "cannot list endpointslices.discovery.k8s.io");
        let address = |text: &str| text.parse::<SocketAddr>().unwrap();
        assert_eq!(view.addresses, ["198.51.100.10:53", "[2001:db8::a]:53"].map(address));
        grant(&cluster, "kube-system", &["list", "watch"]);
        view_when(&watch, |view| view.state == ServiceState::Synced);

        // Endpoints have the target port, and one that is in two slices counts once.
        let leaving = |ip| endpoint(ip, json!({ "ready": false, "terminating": true }));
        create_endpoints(&cluster, "other", "other", &[ready("192.0.2.99")]);
        create_endpoints(&cluster, "a", "kube-dns", &[ready("192.0.2.5"), leaving("192.0.2.6")]);
        create_endpoints(&cluster, "b", "kube-dns", &[leaving("192.0.2.5")]);
        create_endpoints(&cluster, "c", "kube-dns", &[ready("2001:db8:1::5")]);
        let at = |text, is_ready| ServiceEndpoint { address: address(text), is_ready };
        let v6 = at("[2001:db8:1::5]:5353", true);
        let view = view_when(&watch, |view| view.endpoints.contains(&v6));
        assert_eq!(view.endpoints, [at("192.0.2.5:5353", true), at("192.0.2.6:5353", false), v6]);
        delete_slice(&cluster, "a");
        view_when(&watch, |view| view.endpoints == [at("192.0.2.5:5353", false), v6]);

        delete_service(&cluster);
        let gone = ServiceView { state: ServiceState::NoSuchService, ..ServiceView::default() };
        view_when(&watch, |view| *view == gone);
        create_service(&cluster, "kube-dns", &["None"]);
        assert_eq!(trouble_with(&watch, "headless").addresses, []);

        // `forward` follows the cluster IP while there is no endpoint, with one watch for all blocks and reloads.
        let upstreams = [11, 12].map(|host| {
            add_address(&format!("198.51.100.{host}"));
            CoreDns::start(&format!(
                ".:53 {{\nbind 198.51.100.{host}\nhosts {{\n192.0.2.{host} a.test\n}}\n}}"
            ))
        });
        delete_service(&cluster);
        create_service(&cluster, "kube-dns", &["198.51.100.11"]);
        delete_slice(&cluster, "b");
        delete_slice(&cluster, "c");
        let before = audit.requests().len();
        let sidecar = serve_with(site_with(&kubeconfig), FORWARD, &[("KUBECONFIG", "kubeconfig")]);
        sidecar.wait_for_addresses("a.test", &["192.0.2.11"]);
        sidecar.process.wait_for_log("Service kube-system/kube-dns is at [198.51.100.11:53]");
        let other = format!("other:$PORT {{\nbind $IP\n{FORWARD}\n}}\n");
        sidecar.site.write_corefile(&(other + &Site::root_block(&format!("loop\n{FORWARD}"))));
        assert!(sidecar.control(&["reload"]).status.success());
        delete_service(&cluster);
        create_service(&cluster, "kube-dns", &["198.51.100.12"]);
        sidecar.wait_for_addresses("a.test", &["192.0.2.12"]);
        let requests = &audit.requests()[before..];
        assert_eq!(requests.iter().filter(|it| it["verb"] == "list").count(), 2, "{requests:#?}");

        // A query that went to a silent cluster IP is answered by the first replica to become known.
        drop(upstreams);
        add_address("192.0.2.7");
        let _replica = CoreDns::start(".:5353 {\nbind 192.0.2.7\nhosts {\n192.0.2.7 b.test\n}\n}");
        let silent = UdpSocket::bind("198.51.100.12:53").unwrap();
        silent.set_read_timeout(Some(PATIENCE)).unwrap();
        let client = dns::udp_socket(sidecar.site.dns, PATIENCE).unwrap();
        let query = dns::query("b.test", RecordType::A);
        client.send(&dns::encode(&query)).unwrap();
        while dns::decode(&dns::receive(&silent).unwrap()).queries != query.queries {}
        create_endpoints(&cluster, "d", "kube-dns", &[ready("192.0.2.7")]);
        assert_eq!(dns::answers(&dns::decode(&dns::receive(&client).unwrap())), ["192.0.2.7"]);
        let last = view_when(&watch, |it| it.endpoints.contains(&at("192.0.2.7:5353", true)));
        wait_until("the replica", || {
            sidecar.json(&["status"])["upstreams"][0]["address"] == "192.0.2.7:5353"
        });
        cluster.kill_apiserver();
        let view = trouble_with(&watch, "no answer from the API server");
        assert_eq!((view.addresses, view.endpoints), (last.addresses, last.endpoints));
        sidecar.process.wait_for_log("no answer from the API server");
        assert_eq!(sidecar.json(&["status"])["upstreams"][0]["address"], "192.0.2.7:5353");
    });
}

#[test]
fn without_a_login_the_rest_is_served() {
    let site = crate::site();
    site.files.write("hosts", "192.0.2.1 a.test\n");
    site.write_corefile(&Site::root_block(&format!("hosts hosts test\n{FORWARD}")));
    let mut command = site.serve_command();
    clean_environment(&mut command, &site);
    let sidecar = site.start_with(&mut command);
    sidecar.process.wait_for_log("Service kube-system/kube-dns: cannot log in to Kubernetes");
    assert_eq!(sidecar.addresses("a.test"), ["192.0.2.1"]);
    assert_eq!(sidecar.rcode("a.example", RecordType::A), ResponseCode::ServFail);
}

#[test]
#[ignore = "needs namespaces etcd kube-apiserver"]
fn service_watch_names_missing_rights_once_and_never_lists_all() {
    isolated(|| {
        let audit = AuditLog::of_user(ACCOUNT);
        let (cluster, token) = start_cluster(audit.options());
        let upstream = testbed::scripted::Scripted::start(|it| {
            it.send(&it.address_reply([192, 0, 2, 1].into(), 300))
        });
        let directives = format!(
            "cache\nservice_watch {{\nkubeconfig kubeconfig\n}}\nforward . {}",
            upstream.address
        );
        let sidecar =
            serve_with(site_with(&cluster.kubeconfig(json!({ "token": token }))), &directives, &[]);
        let ttl = |name: &str| sidecar.ask(name, RecordType::A).answers[0].ttl;
        sidecar.process.wait_for_log("in all namespaces");
        assert_eq!(["a.shop.svc.cluster.local", "a.example"].map(ttl), [5, 300]);

        let rules = json!([{ "apiGroups": ["", "discovery.k8s.io"], "resources": ["services", "endpointslices"], "verbs": ["list", "watch"] }]);
        let (rbac, name) = ("/apis/rbac.authorization.k8s.io/v1", json!({ "name": "watch" }));
        cluster.call(
            "POST",
            &format!("{rbac}/clusterroles"),
            &json!({ "metadata": name, "rules": rules }),
        );
        let binding = json!({ "metadata": name, "roleRef": { "kind": "ClusterRole", "name": "watch" }, "subjects": [{ "kind": "User", "name": ACCOUNT }] });
        cluster.call("POST", &format!("{rbac}/clusterrolebindings"), &binding);
        wait_for("the watch", RECOVERY, || {
            sidecar.json(&["status"])["service_watch"]["trouble"].is_null().then_some(())
        });
        assert_eq!(ttl("b.shop.svc.cluster.local"), 300);
        assert_eq!(sidecar.json(&["status"])["service_watch"]["lately_changed"], 0);
        assert_eq!(sidecar.process.log().matches("service_watch: ").count(), 1);
        let lists: Vec<_> =
            audit.requests().into_iter().filter(|it| it["verb"] == "list").collect();
        assert!(
            lists.len() >= 3
                && lists.iter().all(|it| it["requestURI"].as_str().unwrap().ends_with("?&limit=1")),
            "{lists:#?}"
        );
    });
}
