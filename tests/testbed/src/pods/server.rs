//! Starting our server on the node.

use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::network::{LOCAL_IP, LOCAL_IP_V6, V4, V6};
use super::status::status;
use crate::cluster::Cluster;
use crate::node::NODE_IP;
use crate::node::network::{dns_address, ip_batch};
use crate::process::{Process, command};
use crate::sidecar::{CONTROL, Sidecar, Site};
use crate::wait::wait_until;

/// A name in the server's hosts file, with the address 192.0.2.5.
pub const API: &str = "api.internal.demo.k8s.local";
pub const KUBE_DNS: &str = "kube-system/kube-dns";
/// In the cluster's folder.
const CNI_RESULTS: &str = "cni-results";

/// As the manifests have it: our own names in a block of their own, and the rest to the cluster's DNS.
pub const DEFAULT: &str = "internal.demo.k8s.local {
    import common
    hosts hosts {
        fallthrough
    }
    forward . 198.51.100.10
}
. {
    import common
    forward . 198.51.100.10
}";

/// Directives for [`SidecarBuilder::listening`].
pub const PLAIN: &str = "hosts hosts k8s.local
cache {
    success 9984 3600 0
    denial 9984 3600 0
}
forward . 198.51.100.10";

/// The options of a server. Without any, it is a transparent cache for [`V4`] and [`V6`] with the [`DEFAULT`] blocks.
pub struct SidecarBuilder {
    site: Site,
    command: Command,
    mode: Mode,
    wrap: Box<dyn FnOnce(Command) -> Command>,
}

enum Mode {
    /// With these values of `--intercept`.
    Intercepting(Vec<&'static str>),
    /// On sockets of its own, with `--kernel-cache`.
    Listening,
}

impl SidecarBuilder {
    pub fn new(site: Site) -> Self {
        site.files.write("hosts", hosts("192.0.2.5"));
        let (command, mode) = (site.serve_command(), Mode::Intercepting(vec![V4, V6]));
        Self { site, command, mode, wrap: Box::new(|serve| serve) }.blocks(DEFAULT)
    }

    /// See [`write_blocks`].
    pub fn blocks(self, blocks: &str) -> Self {
        write_blocks(&self.site, blocks);
        self
    }

    /// Pods ask the server at [`LOCAL_IP`] and [`LOCAL_IP_V6`], and nothing is intercepted. See [`write_directives`].
    pub fn listening(mut self, directives: &str) -> Self {
        ip_batch(&format!("address add {LOCAL_IP} dev lo\naddress add {LOCAL_IP_V6} dev lo nodad"));
        (self.site.dns, self.mode) = (dns_address(LOCAL_IP), Mode::Listening);
        write_directives(&self.site, directives);
        self.flags(["--kernel-cache", "veth*", "--kernel-cache", "cali?"])
    }

    /// As `deploy/transparent` runs it in `cluster`.
    pub fn shipped(self, cluster: &Cluster) -> Self {
        self.shipped_with(cluster, |text| text)
    }

    /// `edit` changes each file of the shipped configuration.
    pub fn shipped_with(mut self, cluster: &Cluster, edit: impl Fn(String) -> String) -> Self {
        for name in ["Corefile", "api-names.conf"] {
            let text = edit(shipped_file(&format!("transparent/{name}")));
            self.site.files.write(name, self.site.expand(&text.replace(":{$HTTP_PORT}", "$HTTP")));
        }
        add_settings(&mut self.command, cluster);
        self.command.arg("--cni-results").arg(cluster.files.path(CNI_RESULTS));
        self.file("hosts", "").intercept(&[KUBE_DNS])
    }

    /// Replaces the values of `--intercept`.
    pub fn intercept(self, values: &[&'static str]) -> Self {
        Self { mode: Mode::Intercepting(values.into()), ..self }
    }

    /// Writes a file in the server's working directory, after [`Site::expand`].
    pub fn file(self, name: &str, content: &str) -> Self {
        self.site.files.write(name, self.site.expand(content));
        self
    }

    pub fn flags(mut self, flags: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.command.args(flags);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    /// `wrap` gets the server's complete command, and gives the command to run in its place.
    pub fn wrapped(self, wrap: impl FnOnce(Command) -> Command + 'static) -> Self {
        Self { wrap: Box::new(wrap), ..self }
    }

    /// Runs it through `setpriv` with these options.
    pub fn setpriv(self, options: &str) -> Self {
        let options = options.to_owned();
        self.wrapped(move |serve| through_setpriv(&serve, &options))
    }

    /// Returns at once.
    pub fn spawn(mut self) -> Sidecar {
        if let Mode::Intercepting(values) = &self.mode {
            self.command.args(values.iter().flat_map(|it| ["--intercept", it]));
        }
        Sidecar { process: Process::spawn(&mut (self.wrap)(self.command)), site: self.site }
    }

    /// Returns once it is ready.
    pub fn start(self) -> Sidecar {
        let Mode::Intercepting(values) = &self.mode else {
            return self.site.start_with(&mut (self.wrap)(self.command));
        };
        let follows_service = values.contains(&KUBE_DNS);
        let server = self.spawn();
        server.site.wait_until_ready(CONTROL);
        if follows_service {
            wait_until("the Service", || status(&server)["trouble"].is_null());
            wait_until("service_watch", || {
                server.metric("sidecar_dns_service_watch_synced", &[]) == 1.0
            });
        }
        server
    }
}

/// Writes the Corefile of a server that intercepts. `blocks` may `import common`, which binds both addresses and caches.
pub fn write_blocks(site: &Site, blocks: &str) {
    let common = format!("(common) {{\nbind {V4} {V6}\nprometheus $HTTP\ncache 30\n}}");
    let probes =
        format!("probes.test {{\nbind {V4}\nhealth $HTTP\nready $HTTP\nprometheus $HTTP\n}}");
    site.write_corefile(&format!("{common}\n{blocks}\n{probes}\n"));
}

/// Writes the Corefile of a server that listens: one root block around `directives`.
pub fn write_directives(site: &Site, directives: &str) {
    site.write_corefile(&Site::root_block(&format!(
        "bind {LOCAL_IP_V6}\nmultisocket\n{directives}"
    )));
}

/// A hosts file with [`API`], a name with three addresses in each family, and a name with 40.
pub fn hosts(api_address: &str) -> String {
    let pool = (1..=3)
        .map(|host| format!("192.0.2.{host} pool.k8s.local\n2001:db8::{host} pool.k8s.local\n"));
    let large = (1..=40).map(|host| format!("198.51.100.{host} large.internal.demo.k8s.local\n"));
    pool.chain(large).chain([format!("{api_address} {API}\n")]).collect()
}

/// The command for one of several servers that share a site and intercept [`V4`] and [`V6`], as in an upgrade.
pub fn intercepting(site: &Site, control: &str) -> Command {
    let mut serve = site.serve_command_with(control);
    serve.args(["--intercept", V4, "--intercept", V6]);
    serve
}

/// A file in `deploy`, with its paths moved into the server's working directory.
pub fn shipped_file(path: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy").join(path);
    let text = std::fs::read_to_string(path).expect("read a shipped file");
    text.replace("/node/etc/hosts", "hosts").replace("/tmp/", "")
}

/// The environment that every shipped Corefile needs in `cluster`.
pub fn add_settings(serve: &mut Command, cluster: &Cluster) {
    serve.env("KUBECONFIG", cluster.admin_kubeconfig()).envs([
        ("CLUSTER_NAME", &*cluster.options.name),
        ("CLUSTER_DOMAIN", "cluster.local"),
        ("NODE_IP", NODE_IP),
    ]);
}

/// Tells a [shipped](SidecarBuilder::shipped) server, as containerd does, that the network namespace `name` belongs
/// to a pod in `namespace`.
pub fn identify(cluster: &Cluster, namespace: &str, name: &str) {
    let arguments = [["K8S_POD_NAMESPACE", namespace], ["K8S_POD_NAME", name]];
    let result = json!({ "kind": "cniCacheV1", "netns": format!("/var/run/netns/{name}"), "cniArgs": arguments });
    cluster.files.write(&format!("{CNI_RESULTS}/{name}-eth0"), result.to_string());
}

/// The options of `setpriv` for an ordinary user with the server's capabilities, and `more`, such as `+dac_override`.
pub fn as_nobody(more: &[&str]) -> String {
    let granted = [more, &["+sys_admin,+net_admin,+net_raw,+net_bind_service"]].concat().join(",");
    format!("--reuid=65534 --inh-caps={granted} --ambient-caps={granted}")
}

pub fn through_setpriv(serve: &Command, options: &str) -> Command {
    let folder = serve.get_current_dir().unwrap();
    std::fs::set_permissions(folder, std::fs::Permissions::from_mode(0o777)).unwrap();
    // The checkout may be closed to other users.
    if !folder.join("sidecar-dns").exists() {
        std::fs::copy(serve.get_program(), folder.join("sidecar-dns")).unwrap();
    }
    let mut setpriv = command("setpriv");
    setpriv
        .current_dir(folder)
        .args(options.split(' '))
        .arg("./sidecar-dns")
        .args(serve.get_args());
    setpriv
}
