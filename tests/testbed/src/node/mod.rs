//! A Kubernetes cluster of one or two nodes: real kubelets, containerd and kube-proxy, in namespaces.

mod addresses;
mod cgroup;
mod daemons;
pub mod image;
pub mod network;
pub mod pod;
mod second;

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

pub use addresses::Stack;
use addresses::{API_SERVER, FIRST, KUBERNETES_SERVICE, SERVICES};
pub use daemons::{Runtime, controller_manager};
pub use second::{SecondNode, SecondSetup, VarRun};
use serde_json::Value;

pub use self::daemons::{PODS, kube_proxy};
use crate::cluster::{Cluster, Options};
use crate::namespace::{self, bind_mount};
use crate::process::{Process, run};
use crate::scratch::Scratch;
use crate::wait::wait_for;

pub const NAME: &str = "node";
pub const SECOND_NAME: &str = "second";
pub const NODE_IP: &str = "192.0.2.10";
/// The address that the kubelet gives pods as their resolver. Nothing is there at first.
pub const CLUSTER_DNS: &str = "198.51.100.10";
/// The node's own resolver.
pub const UPSTREAM: &str = "192.0.2.53";
/// Long enough for a pod to start, or to stop, on a loaded machine.
pub const POD_PATIENCE: Duration = Duration::from_secs(120);

const PAUSE_IMAGE: &str = "localhost/pause:test";

/// As [`namespace::isolated`], with cgroups and state folders of its own.
pub fn isolated(body: impl FnOnce()) {
    let _held = (!namespace::is_isolated()).then(|| {
        // Another run of this test would use the same cgroups.
        let turn = lock(&std::env::temp_dir().join(cgroup::name() + ".lock"));
        (cgroup::Subtrees::create(), turn)
    });
    namespace::isolated(|| {
        daemons::prepare();
        body();
    });
}

/// A test may then replace `/etc/hosts` by a rename, which a mount over that one file would not allow.
fn use_a_copy_of_etc() {
    assert!(namespace::is_isolated(), "this would change the machine's own files");
    run(crate::process::command("cp").args(["-a", "/etc", "/run/etc"]));
    // It may be a link to a file of the machine.
    let _ = fs::remove_file("/run/etc/hosts");
    fs::write("/run/etc/hosts", "127.0.0.1 localhost\n").expect("write the node's hosts file");
    bind_mount("/run/etc".as_ref(), "/etc");
}

/// Waits for its turn, and keeps it until the file is dropped.
fn lock(path: &Path) -> File {
    let file = File::create(path).expect("create a lock file");
    file.lock().expect("lock a file");
    file
}

#[derive(Clone, Copy, Default)]
pub enum PodNetwork {
    /// Each pod is behind a veth of its own.
    #[default]
    Routed,
    /// All pods are on one bridge.
    Bridge,
}

/// What all nodes of a cluster have in common.
#[derive(Clone, Copy, Default)]
pub struct Setup {
    pub network: PodNetwork,
    pub stack: Stack,
}

/// The first node, which also runs the control plane. The test's own namespaces are this node's.
pub struct Node {
    pub setup: Setup,
    second: Option<SecondNode>,
    _agents: [Process; 2],
    _controllers: [Process; 2],
    _containerd: Process,
    _upstream: Process,
    pub cluster: Cluster,
    files: Scratch,
}

impl Node {
    /// Call within [`isolated`]. The API server also listens on [`NODE_IP`], as on a control-plane node.
    pub fn start(
        cluster_name: &str,
        network: PodNetwork,
        store: &image::Store,
        images: &[&str],
    ) -> Self {
        Self::start_with(cluster_name, Setup { network, ..Setup::default() }, store, images)
    }

    pub fn start_with(
        cluster_name: &str,
        setup: Setup,
        store: &image::Store,
        images: &[&str],
    ) -> Self {
        let (files, stack) = (Scratch::default(), setup.stack);
        daemons::set_uplink_families(stack);
        use_a_copy_of_etc();
        let upstream = daemons::upstream_at(&files, stack.upstream());
        let containerd = daemons::containerd(&files, &FIRST, setup, Runtime::Runc);

        store.build_from_programs(PAUSE_IMAGE, &["busybox"], &["busybox", "sleep", "inf"]);
        for image in images.iter().chain(&[PAUSE_IMAGE]) {
            let archive = files.path("image.tar");
            store.save(image, &archive);
            daemons::import(&archive);
            fs::remove_file(archive).expect("remove an archive");
        }

        let cluster = Cluster::start(Options {
            name: cluster_name.into(),
            address: stack.primary(API_SERVER).parse().expect("an IP address"),
            certificate_names: vec![stack.primary(KUBERNETES_SERVICE).into()],
            flags: vec![
                format!("--bind-address={}", stack.primary(["0.0.0.0", "::"])),
                format!("--service-cluster-ip-range={}", stack.list(SERVICES)),
                "--kubelet-preferred-address-types=InternalIP".into(),
            ],
            ..Options::default()
        });
        let node = Self {
            setup,
            second: None,
            _agents: daemons::agents(&cluster, &FIRST, stack),
            _controllers: [daemons::scheduler(&cluster), controller_manager(&cluster)],
            _containerd: containerd,
            _upstream: upstream,
            cluster,
            files,
        };
        node.kubectl("wait --for create --timeout 120s serviceaccount/default");
        node
    }

    /// Joins [`SECOND_NAME`] to the cluster, with this node's images. Returns once pods can be scheduled there.
    pub fn add_second(&mut self, own: SecondSetup) {
        assert!(self.second.is_none(), "there is a second node already");
        let archive = self.files.path("images.tar");
        let images = run(daemons::ctr().args(["images", "list", "--quiet", "name~=^localhost/"]));
        run(daemons::ctr().args(["images", "export"]).arg(&archive).args(images.lines()));
        self.second = Some(SecondNode::start(&self.cluster, self.setup, own, &archive));
        fs::remove_file(archive).expect("remove an archive");
        self.kubectl(&format!("wait --for create --timeout 120s node/{SECOND_NAME}"));
        wait_for("the second node to lose its taints", POD_PATIENCE, || {
            let node =
                self.cluster.call("GET", &format!("/api/v1/nodes/{SECOND_NAME}"), &Value::Null);
            node["spec"]["taints"].is_null().then_some(())
        });
    }

    /// Runs `work` in the namespaces of the node with this name.
    #[track_caller]
    pub fn on<T: Send>(&self, node: &str, work: impl FnOnce() -> T + Send) -> T {
        match (node, &self.second) {
            (NAME, _) => work(),
            (SECOND_NAME, Some(second)) => second.run(work),
            _ => panic!("there is no node {node}"),
        }
    }

    /// Runs kubectl with arguments that hold no spaces.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        run(self.cluster.kubectl().args(arguments.split_whitespace()))
    }

    /// Rewrites the node's `/etc/hosts` in place.
    pub fn write_hosts(&self, content: &str) {
        fs::write("/etc/hosts", content).expect("write the node's hosts file");
    }

    /// The pods that match a label selector, those that are stopping included.
    pub fn pods(&self, selector: &str) -> Vec<Value> {
        let path = format!("/api/v1/pods?labelSelector={selector}");
        let mut list = self.cluster.call("GET", &path, &Value::Null);
        serde_json::from_value(list["items"].take()).expect("a list of pods")
    }

    /// The process of a pod's running container, on either node. This asks containerd, not the API server.
    pub fn pid(&self, pod: &str, container: &str) -> Option<u32> {
        let filter = format!(
            r#"labels."io.kubernetes.pod.name"=={pod},labels."io.kubernetes.container.name"=={container}"#
        );
        let find = || {
            let ids = run(daemons::ctr().args(["containers", "list", "--quiet", &filter]));
            let tasks = run(daemons::ctr().args(["tasks", "list"]));
            tasks.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                [id, pid, "RUNNING"] if ids.lines().any(|ours| ours == id) => pid.parse().ok(),
                _ => None,
            })
        };
        find().or_else(|| self.second.as_ref()?.run(find))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        for resource in ["events", "pods"] {
            let arguments = ["get", resource, "--all-namespaces", "--request-timeout=5s"];
            if let Ok(output) = self.cluster.kubectl().args(arguments).output() {
                eprintln!("--- {resource} ---\n{}", String::from_utf8_lossy(&output.stdout));
            }
        }
        print_container_logs();
        if let Some(second) = &self.second {
            second.run(print_container_logs);
        }
    }
}

fn print_container_logs() {
    for log in fs::read_dir("/var/log/containers").into_iter().flatten().flatten() {
        let text = fs::read_to_string(log.path()).unwrap_or_default();
        eprintln!("--- {} ---\n{text}", log.file_name().display());
    }
}
