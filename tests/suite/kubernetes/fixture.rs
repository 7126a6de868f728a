//! A cluster in which our ServiceAccount has just the permissions that the manual lists.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::{Value, json};
use testbed::cluster::{Cluster, Options};
use testbed::dns::{self, RecordType};
use testbed::process::{command, run};
use testbed::scratch::Scratch;
use testbed::sidecar::{Sidecar, Site};
use testbed::wait::{wait_for, wait_until};

pub const API: &str = "api.internal.demo.k8s.local";
pub const API_ADDRESS: &str = "192.0.2.1";
pub const ACCOUNT: &str = "system:serviceaccount:kube-system:sidecar-dns";
pub const KOPS_LABEL: &str = "discovery.kops.k8s.io/internal-name";
/// The usual block: everything by default, but for the kubeconfig.
pub const ENDPOINTS: &str = "endpoints k8s.local {\nkubeconfig kubeconfig\n}";
pub const NAMED: &str = "endpoints k8s.local {\nkubeconfig kubeconfig\ncluster demo.k8s.local\n}";
/// Longer than the longest pause between retries.
pub const RECOVERY: Duration = Duration::from_secs(40);

/// Gives the cluster and the account's token.
pub fn start_cluster(mut options: Options) -> (Cluster, String) {
    // The tests' relays listen there.
    options.certificate_names.push("127.0.0.1".into());
    let cluster = Cluster::start(options);
    let token = create_account(&cluster);
    for namespace in ["default", "kube-system"] {
        grant(&cluster, namespace, &["list", "watch"]);
    }
    (cluster, token)
}

pub fn create_account(cluster: &Cluster) -> String {
    let account = json!({ "metadata": { "name": "sidecar-dns" } });
    cluster.call("POST", "/api/v1/namespaces/kube-system/serviceaccounts", &account);
    cluster.token("kube-system", "sidecar-dns")
}

pub fn create_namespace(cluster: &Cluster, name: &str) {
    cluster.call("POST", "/api/v1/namespaces", &json!({ "metadata": { "name": name } }));
}

pub fn grant(cluster: &Cluster, namespace: &str, verbs: &[&str]) {
    grant_on(cluster, namespace, ("discovery.k8s.io", "endpointslices"), verbs);
}

pub fn grant_on(
    cluster: &Cluster,
    namespace: &str,
    (group, resource): (&str, &str),
    verbs: &[&str],
) {
    let rbac = format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}");
    let name = json!({ "name": format!("{}-{resource}", verbs.join("-")) });
    let rule = json!({ "apiGroups": [group], "resources": [resource], "verbs": verbs });
    cluster.call("POST", &format!("{rbac}/roles"), &json!({ "metadata": name, "rules": [rule] }));
    let binding = json!({
        "metadata": name,
        "roleRef": { "kind": "Role", "name": name["name"] },
        "subjects": [{ "kind": "ServiceAccount", "namespace": "kube-system", "name": "sidecar-dns" }],
    });
    cluster.call("POST", &format!("{rbac}/rolebindings"), &binding);
    let review = json!({ "spec": { "user": ACCOUNT, "resourceAttributes": {
        "namespace": namespace, "verb": verbs[0], "group": group, "resource": resource,
    }}});
    wait_until("the role to take effect", || {
        let reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        cluster.call("POST", reviews, &review)["status"]["allowed"] == true
    });
}

pub fn slices(namespace: &str) -> String {
    format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices")
}

pub fn endpoint(address: &str, conditions: Value) -> Value {
    json!({ "addresses": [address], "conditions": conditions })
}

pub fn ready(address: &str) -> Value {
    endpoint(address, json!({ "ready": true }))
}

pub fn create_slice(
    cluster: &Cluster,
    (namespace, name): (&str, &str),
    labels: Value,
    endpoints: &[Value],
) {
    let first = endpoints[0]["addresses"][0].as_str().unwrap();
    let family = match first {
        _ if first.contains(':') => "IPv6",
        _ if first.ends_with(char::is_alphabetic) => "FQDN",
        _ => "IPv4",
    };
    let metadata = json!({ "name": name, "labels": labels });
    let slice = json!({ "metadata": metadata, "addressType": family, "endpoints": endpoints });
    cluster.call("POST", &slices(namespace), &slice);
}

/// A slice in kube-system with the kOps label.
pub fn create_labelled(cluster: &Cluster, name: &str, label: &str, endpoints: &[Value]) {
    create_slice(cluster, ("kube-system", name), json!({ KOPS_LABEL: label }), endpoints);
}

pub fn set_endpoints(cluster: &Cluster, name: &str, endpoints: &[Value]) {
    let path = format!("{}/{name}", slices("kube-system"));
    cluster.call("PATCH", &path, &json!({ "endpoints": endpoints }));
}

pub fn delete_slice(cluster: &Cluster, name: &str) {
    cluster.call("DELETE", &format!("{}/{name}", slices("kube-system")), &Value::Null);
}

/// For tests that run no API server.
pub fn kubeconfig_without_cluster(server: &str, user: Value) -> String {
    json!({
        "current-context": "c",
        "contexts": [{ "name": "c", "context": { "cluster": "c", "user": "u" } }],
        "clusters": [{ "name": "c", "cluster": { "server": server } }],
        "users": [{ "name": "u", "user": user }],
    })
    .to_string()
}

pub fn site_with(kubeconfig: &str) -> Site {
    let site = crate::site();
    site.files.write("kubeconfig", kubeconfig);
    site
}

/// Keeps the credentials and proxies of whoever runs the tests out of the server's sight.
pub fn clean_environment<'a>(command: &'a mut Command, site: &Site) -> &'a mut Command {
    command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", site.files.root())
}

pub fn serve(site: Site, directives: &str) -> Sidecar {
    serve_with(site, directives, &[])
}

pub fn serve_with(site: Site, directives: &str, variables: &[(&str, &str)]) -> Sidecar {
    site.write_corefile(&Site::root_block(directives));
    let mut command = site.serve_command();
    clean_environment(&mut command, &site).envs(variables.iter().copied());
    site.start_with(&mut command)
}

/// Mounts what the kubelet gives a pod, and returns the variables that go with it.
pub fn become_pod(cluster: &Cluster, token: &str) -> (Scratch, [(&'static str, &'static str); 2]) {
    const FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
    let volume = Scratch::default();
    volume.write("token", token);
    volume.write("ca.crt", cluster.authority.certificate());
    volume.write("namespace", "kube-system");
    assert!(testbed::namespace::is_isolated());
    run(command("mount").args(["-t", "tmpfs", "tmpfs", "/var/run"]));
    std::fs::create_dir_all(FOLDER).unwrap();
    testbed::namespace::bind_mount(volume.root(), FOLDER);
    (volume, [("KUBERNETES_SERVICE_HOST", API_ADDRESS), ("KUBERNETES_SERVICE_PORT", "443")])
}

#[track_caller]
pub fn wait_for_sync(sidecar: &Sidecar, expected: bool) {
    wait_for(&format!("synced to be {expected}"), RECOVERY, || {
        let synced = sidecar.metric("sidecar_dns_source_synced", &["kind=\"endpoints\""]);
        ((synced == 1.0) == expected).then_some(())
    });
}

#[track_caller]
pub fn assert_serves_api(sidecar: &Sidecar) {
    wait_for_sync(sidecar, true);
    assert_eq!(sidecar.addresses(API), [API_ADDRESS]);
}

#[track_caller]
pub fn assert_not_logged(sidecar: &Sidecar, texts: &[&str]) {
    let log = sidecar.process.log();
    for text in texts {
        assert!(!log.contains(text), "{text:?} is in the log");
    }
}

/// Asks for one name without pause or retransmission, until it is finished.
pub struct QueryStream {
    stop: Arc<AtomicBool>,
    thread: JoinHandle<Vec<Vec<String>>>,
}

impl QueryStream {
    pub fn start(server: SocketAddr, name: &'static str) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let ask = move || dns::answers(&dns::udp(server, &dns::query(name, RecordType::A)));
        let mut seen = vec![ask()];
        let thread = thread::spawn(move || {
            loop {
                let is_last = stopped.load(Ordering::SeqCst);
                seen.push(ask());
                seen.dedup();
                if is_last {
                    return seen;
                }
                thread::sleep(Duration::from_millis(2));
            }
        });
        Self { stop, thread }
    }

    /// Each answer that differed from the one before.
    pub fn finish(self) -> Vec<Vec<String>> {
        self.stop.store(true, Ordering::SeqCst);
        self.thread.join().expect("every query to be answered")
    }
}
