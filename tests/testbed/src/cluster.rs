//! A real etcd and kube-apiserver, inside [`crate::namespace::isolated`].

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use crate::net::unique_address;
use crate::pki::{self, Authority};
use crate::process::{Process, command, run};
use crate::scratch::Scratch;
use crate::wait::wait_for;
use crate::{https, namespace, vm};

const ADMIN_TOKEN: &str = "testbed-admin";
/// An API server takes about five seconds of CPU to start, and may share its cores with others.
const START_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub struct Options {
    /// The issuer is `https://api.internal.<name>`.
    pub name: String,
    /// Advertised, listened on, and added to `lo` unless an interface has it. It cannot be loopback.
    pub address: IpAddr,
    pub port: u16,
    /// More host names and addresses for the certificate.
    pub certificate_names: Vec<String>,
    /// More kube-apiserver flags, as `--flag=value`. They replace our own of the same name.
    pub flags: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            name: "demo.k8s.local".into(),
            address: [192, 0, 2, 1].into(),
            port: 443,
            certificate_names: Vec::new(),
            flags: Vec::new(),
        }
    }
}

/// The API server's record of one user's requests.
pub struct AuditLog(Scratch);

impl AuditLog {
    pub fn of_user(user: &str) -> Self {
        let files = Scratch::default();
        let policy = json!({
            "apiVersion": "audit.k8s.io/v1", "kind": "Policy",
            "rules": [{ "level": "Metadata", "users": [user] }],
        });
        files.write("policy", policy.to_string());
        Self(files)
    }

    /// For a cluster that writes this log.
    pub fn options(&self) -> Options {
        let flags = vec![
            format!("--audit-policy-file={}", self.0.path("policy").display()),
            format!("--audit-log-path={}", self.0.path("audit").display()),
        ];
        Options { flags, ..Options::default() }
    }

    /// One event for each request so far, oldest first.
    pub fn requests(&self) -> Vec<Value> {
        let log = std::fs::read_to_string(self.0.path("audit")).expect("read the audit log");
        let events = log.lines().flat_map(serde_json::from_str::<Value>);
        events.filter(|event| event["stage"] == "RequestReceived").collect()
    }
}

struct Etcd {
    _process: Process,
    url: String,
}

pub struct Cluster {
    /// Changes take effect at the next [`Self::start_apiserver`].
    pub options: Options,
    /// Signs the API server's certificate, and is trusted for client certificates.
    pub authority: Authority,
    apiserver: Option<Process>,
    /// A virtual machine's cluster runs outside it, so the guest has neither process.
    etcd: Option<Etcd>,
    /// Holds `ca.crt`, `admin.kubeconfig`, `service-account.key` and `service-account.pub`.
    pub files: Scratch,
}

impl Cluster {
    /// Returns once the API server is ready and the `default/kubernetes` slice exists.
    /// In the guest of [`vm::run_with_cluster`], gives the cluster that runs outside.
    pub fn start(options: Options) -> Self {
        assert!(namespace::is_isolated(), "a cluster takes fixed addresses");
        if let Some(folder) = vm::cluster_folder() {
            return Self::join(options, &folder);
        }
        let (files, authority) = (Scratch::default(), Authority::default());
        let signing_key = pki::new_key();
        files.write("ca.crt", authority.certificate());
        files.write("service-account.key", signing_key.serialize_pem());
        files.write("service-account.pub", signing_key.public_key_pem());
        files.write("tokens.csv", format!("{ADMIN_TOKEN},admin,admin,system:masters\n"));

        let [etcd_url, peer_url] = [(); 2].map(|()| format!("http://{}", unique_address()));
        let etcd = Process::spawn(command("etcd").current_dir(files.root()).args([
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            "--log-level=warn",
            &format!("--listen-client-urls={etcd_url}"),
            &format!("--advertise-client-urls={etcd_url}"),
            &format!("--listen-peer-urls={peer_url}"),
        ]));
        let etcd = Some(Etcd { _process: etcd, url: etcd_url });
        let mut cluster = Self { options, authority, apiserver: None, etcd, files };
        cluster.start_apiserver();
        cluster
    }

    /// Leaves in [`Self::files`] what [`Self::join`] needs.
    pub(crate) fn share(&self) {
        self.files.write("ca.key", self.authority.key());
        self.files.write("options", format!("{:?}", self.options));
    }

    fn join(options: Options, folder: &Path) -> Self {
        let files = Scratch::default();
        for entry in std::fs::read_dir(folder).expect("list the cluster's files").flatten() {
            if entry.path().is_file() {
                std::fs::copy(entry.path(), files.root().join(entry.file_name())).expect("copy");
            }
        }
        let read = |name| std::fs::read_to_string(files.path(name)).expect("a shared file");
        assert_eq!(read("options"), format!("{options:?}"), "the cluster outside differs");
        let key = rcgen::KeyPair::from_pem(&read("ca.key")).expect("the authority's key");
        Self { options, authority: Authority::with_key(key), apiserver: None, etcd: None, files }
    }

    pub fn start_apiserver(&mut self) {
        assert!(self.apiserver.is_none(), "the API server is running");
        let address = self.options.address.to_string();
        if run(command("ip").args(["address", "show", "to", &address])).is_empty() {
            namespace::add_address(&address);
        }
        let mut names = vec![self.host(), address, "kubernetes.default.svc".into()];
        names.extend(self.options.certificate_names.iter().cloned());
        let identity = self.authority.server(&names);
        self.files.write("apiserver.crt", identity.certificate);
        self.files.write("apiserver.key", identity.key);
        self.files.write("admin.kubeconfig", self.kubeconfig(json!({ "token": ADMIN_TOKEN })));

        let mut apiserver = Process::spawn(
            command("kube-apiserver").current_dir(self.files.root()).args(self.flags()),
        );
        let slice = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";
        for path in ["/readyz", "/api/v1/namespaces/kube-system", slice] {
            wait_for(&format!("the API server's {path}"), START_LIMIT, || {
                assert_eq!(apiserver.exit_status(), None, "kube-apiserver exited");
                self.admin().request("GET", path, "").ok().filter(|reply| reply.status == 200)
            });
        }
        self.apiserver = Some(apiserver);
    }

    fn flags(&self) -> Vec<String> {
        let Options { address, port, flags: chosen, .. } = &self.options;
        let issuer = format!("https://{}", self.host());
        let etcd = self.etcd.as_ref().expect("a guest cannot start the API server outside it");
        let ours = [
            ("etcd-servers", etcd.url.as_str()),
            ("advertise-address", &address.to_string()),
            ("bind-address", &address.to_string()),
            ("secure-port", &port.to_string()),
            ("tls-cert-file", "apiserver.crt"),
            ("tls-private-key-file", "apiserver.key"),
            ("client-ca-file", "ca.crt"),
            ("token-auth-file", "tokens.csv"),
            ("authorization-mode", "RBAC"),
            ("service-account-key-file", "service-account.pub"),
            ("service-account-signing-key-file", "service-account.key"),
            ("service-account-issuer", &issuer),
            ("service-account-jwks-uri", &format!("{issuer}/openid/v1/jwks")),
            ("service-cluster-ip-range", "198.51.100.0/24"),
        ]
        .map(|(flag, value)| (format!("--{flag}="), value.to_owned()));
        ours.into_iter()
            .filter(|(flag, _)| !chosen.iter().any(|choice| choice.starts_with(flag)))
            .map(|(flag, value)| flag + &value)
            .chain(chosen.iter().cloned())
            .collect()
    }

    /// As a crash would: with SIGKILL.
    pub fn kill_apiserver(&mut self) {
        self.apiserver.take().expect("a running API server");
    }

    pub fn apiserver(&mut self) -> &mut Process {
        self.apiserver.as_mut().expect("a running API server")
    }

    /// `api.internal.<cluster>`.
    pub fn host(&self) -> String {
        format!("api.internal.{}", self.options.name)
    }

    pub fn address(&self) -> SocketAddr {
        (self.options.address, self.options.port).into()
    }

    /// The text of a kubeconfig that dials the API server's address as `user`, such as `{"token": …}`.
    pub fn kubeconfig(&self, user: Value) -> String {
        self.kubeconfig_for(&format!("https://{}", self.address()), user)
    }

    pub fn kubeconfig_for(&self, server: &str, user: Value) -> String {
        let cluster =
            json!({ "server": server, "certificate-authority": self.files.path("ca.crt") });
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "testbed",
            "contexts": [{ "name": "testbed", "context": { "cluster": "testbed", "user": "tester" } }],
            "clusters": [{ "name": "testbed", "cluster": cluster }],
            "users": [{ "name": "tester", "user": user }],
        })
        .to_string()
    }

    pub fn admin_kubeconfig(&self) -> PathBuf {
        self.files.path("admin.kubeconfig")
    }

    /// kubectl as the administrator.
    pub fn kubectl(&self) -> Command {
        let mut kubectl = command("kubectl");
        kubectl.env("KUBECONFIG", self.admin_kubeconfig());
        kubectl.env("KUBECACHEDIR", self.files.path("kubectl-cache"));
        kubectl
    }

    pub fn admin(&self) -> https::Client {
        https::Client {
            address: self.address(),
            host: self.host(),
            authority: self.authority.certificate(),
            token: ADMIN_TOKEN.into(),
        }
    }

    /// A call as the administrator, which must succeed. `body` may be null.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Value {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let reply = self.admin().request(method, path, &body).expect("reach the API server");
        assert!(reply.status < 300, "{method} {path}: {reply:?}");
        serde_json::from_str(&reply.body).expect("a JSON reply")
    }

    /// Gives a Service one endpoint on port 80, with the host name `first`. `method` is `POST` at first, and then `PATCH`.
    pub fn set_endpoint(&self, method: &str, namespace: &str, service: &str, address: &str) {
        let name = if method == "POST" { String::new() } else { format!("/{service}") };
        let metadata =
            json!({ "name": service, "labels": { "kubernetes.io/service-name": service } });
        let ports = json!([{ "name": "http", "port": 80, "protocol": "TCP" }]);
        // Old CoreDNS reads Endpoints.
        let endpoints = json!({ "metadata": metadata, "subsets": [{ "addresses": [{ "ip": address, "hostname": "first" }], "ports": ports }] });
        self.call(method, &format!("/api/v1/namespaces/{namespace}/endpoints{name}"), &endpoints);
        let slice = json!({ "metadata": metadata, "addressType": "IPv4", "endpoints": [{ "addresses": [address], "hostname": "first" }], "ports": ports });
        let path = format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices{name}");
        self.call(method, &path, &slice);
    }

    /// A new token for an existing ServiceAccount, like the one that the kubelet projects into a pod.
    #[track_caller]
    pub fn token(&self, namespace: &str, account: &str) -> String {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let reply = self.call("POST", &path, &json!({ "spec": { "expirationSeconds": 86_400 } }));
        reply["status"]["token"].as_str().expect("a token").to_owned()
    }
}
