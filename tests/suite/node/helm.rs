//! The chart from `helm install` to `helm uninstall`, in each mode.

use testbed::node::network::{SERVICE_NAME, dns_address};
use testbed::node::{self, CLUSTER_DNS, POD_PATIENCE};
use testbed::steady::SteadyClient;
use testbed::wait::wait_for;

use super::plugin;
use super::world::{LOCAL_IP, World};

#[test]
#[ignore = "needs root namespaces cargo cc clang buildah setcap busybox containerd runc host-local nft nsenter etcd kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl helm coredns dig"]
fn installs_tests_upgrades_rolls_back_and_uninstalls_in_each_mode() {
    node::isolated(|| {
        let world = World::start("prod.example.com");
        world.wait_for_answer("ordinary", CLUSTER_DNS, SERVICE_NAME, CLUSTER_DNS);
        stub(&world);
        daemonset(&world);
        takeover(&world);
    });
}

fn stub(world: &World) {
    world.assert_no_such_host("ordinary");
    world.kubectl("create namespace dns");
    world.kubectl("label namespace dns pod-security.kubernetes.io/enforce=restricted");
    let release = Release { world, namespace: "dns", app: "names-stub", pod: "ordinary" };
    let notes = release.install("mode=stub,hostsFile=false,networkPolicy.enabled=true");

    plugin::the_stub_is_found(world);

    // As on kOps, where CoreDNS reads the node's hosts file.
    let cluster = &world.node.cluster;
    let entry = format!("{} {}", cluster.options.address, cluster.host());
    world.set_coredns_extra(&format!("prod.example.com {{\nhosts {{\n{entry}\n}}\n}}\n"));
    world.restart_coredns();
    assert_eq!(world.discover("ordinary"), Ok(()));
    release.assert_test_fails("names-stub-test", "does not forward internal.prod.example.com");

    let (block, command) = (block_in(&notes), command_in(&notes, "kubectl -n"));
    let address = world.kubectl(&command["kubectl".len()..].replace('\'', ""));
    world.set_coredns_extra(&block.replace("ADDRESS", &address));
    world.restart_coredns();
    release.check(&notes);

    let notes = release.upgrade_and_roll_back(&address, "corp.example:1053 {");
    assert_eq!(block_in(&notes), block.replace("ADDRESS", &address));

    // With no pod behind the Service, the name cannot resolve.
    world.kubectl("-n dns scale deployment/names-stub --replicas 0");
    world.wait_for_no_pod(release.app);
    release.assert_test_fails("names-stub-test", "does not resolve");

    world.set_coredns_extra("");
    world.restart_coredns();
    release.uninstall();
}

fn daemonset(world: &World) {
    world.assert_no_such_host("ordinary");
    let release = Release { world, namespace: "kube-system", app: "names-node", pod: "node-local" };
    let notes = release.install("mode=daemonset");
    assert!(block_in(&notes).contains(&format!("forward . {LOCAL_IP}\n")), "{notes}");
    release.test_and_discover();
    plugin::the_shared_cache_is_shown(world);
    let client = release.ask_steadily(LOCAL_IP, &world.node.cluster.host());
    release.upgrade_and_roll_back(LOCAL_IP, "corp.example {\nimport common");
    client.assert_no_failure("an upgrade and a rollback");
    release.uninstall();
}

fn takeover(world: &World) {
    world.assert_no_such_host("ordinary");
    let release = Release { world, namespace: "default", app: "names-node", pod: "ordinary" };
    let client = release.ask_steadily(CLUSTER_DNS, SERVICE_NAME);
    release.check(&release.install("mode=takeover"));
    release.upgrade_and_roll_back(LOCAL_IP, "corp.example {\nimport common");
    release.a_bad_corefile_does_not_reach_the_old_pod();
    release.uninstall();
    client.assert_no_failure("the release's life");
}

pub fn block_in(notes: &str) -> &str {
    let block = &notes[notes.find("\ninternal.").expect("a block")..];
    &block[..block.find("}\n").expect("its end") + 2]
}

fn command_in<'a>(notes: &'a str, start: &str) -> &'a str {
    notes.lines().map(str::trim).find(|line| line.starts_with(start)).expect("a command")
}

/// It is always called `names`.
pub struct Release<'a> {
    pub world: &'a World,
    pub namespace: &'a str,
    pub app: &'a str,
    /// A client whose queries reach it.
    pub pod: &'a str,
}

impl Release<'_> {
    #[track_caller]
    pub fn helm(&self, arguments: &str) -> String {
        self.world.checkout.run(self.world.helm(), &format!("-n {} {arguments}", self.namespace))
    }

    /// Returns once only the new pods are left.
    #[track_caller]
    pub fn roll_out(&self, arguments: &str) -> String {
        let output = self.helm(&format!("{arguments} --wait --timeout 120s"));
        self.world.wait_for_old_pods_to_go(self.app);
        output
    }

    fn install(&self, values: &str) -> String {
        let cluster = &self.world.node.cluster.options.name;
        self.roll_out(&format!(
            "install names deploy/chart --set {values},clusterName={cluster} \
             --set image.repository=localhost/sidecar-dns,image.tag=test \
             --set test.image=localhost/client:test"
        ))
    }

    fn ask_steadily(&self, server: &str, name: &str) -> SteadyClient {
        SteadyClient::start(&self.world.client(self.pod), &[dns_address(server)], name)
    }

    #[track_caller]
    pub fn test_and_discover(&self) {
        let report =
            self.helm(&format!("test names --timeout 120s --filter name={}-test", self.app));
        assert!(report.contains("Succeeded"), "{report}");
        assert_eq!(self.world.discover(self.pod), Ok(()));
    }

    /// `helm test` must fail in this pod, whose log must give the cause.
    #[track_caller]
    pub fn assert_test_fails(&self, pod: &str, cause: &str) {
        let arguments = ["test", "-n", self.namespace, "names"];
        let test = self.world.helm().args(arguments).output().unwrap();
        let names_pod = String::from_utf8_lossy(&test.stderr).contains(pod);
        assert!(!test.status.success() && names_pod, "{test:?}");
        let log = self.world.kubectl(&format!("-n {} logs {pod}", self.namespace));
        assert!(log.contains(cause), "{log}");
        self.world.kubectl(&format!("-n {} delete pod {pod}", self.namespace));
    }

    /// Also runs the command that the notes give for an ordinary pod.
    fn check(&self, notes: &str) {
        self.test_and_discover();
        // kubectl may attach too late for the output, but the exit code is the container's.
        self.world.kubectl(&command_in(notes, "kubectl run")["kubectl".len()..]);
    }

    /// The upgrade adds a name in a block that begins with `start`. Gives its notes.
    fn upgrade_and_roll_back(&self, server: &str, start: &str) -> String {
        let block = format!("{start}\nhosts /etc/hosts {{\n192.0.2.7 new.corp.example\n}}\n}}");
        self.world.checkout.files.write("block", block);
        let upgrade = "upgrade names deploy/chart --reuse-values --set-file extraCorefile=block";
        let notes = self.roll_out(upgrade);
        self.world.wait_for_answer(self.pod, server, "new.corp.example", "192.0.2.7");
        assert_eq!(self.world.discover(self.pod), Ok(()));

        self.roll_out("rollback names 1");
        self.world.wait_for_answer(self.pod, server, "new.corp.example", "");
        self.test_and_discover();
        notes
    }

    pub fn a_bad_corefile_does_not_reach_the_old_pod(&self) {
        let (node, old) = (&self.world.node, self.world.pod(self.app));
        let pid = node.pid(&old, "sidecar-dns").expect("a running server");
        self.helm("upgrade names deploy/chart --reuse-values --set extraDirectives=helth");
        wait_for("the new pod to crash", POD_PATIENCE, || {
            let pods = node.pods(&format!("k8s-app={}", self.app));
            let mut states = pods.iter().map(|pod| &pod["status"]["containerStatuses"][0]);
            states.any(|state| state["restartCount"].as_u64() > Some(0)).then_some(())
        });
        assert_eq!(node.pid(&old, "sidecar-dns"), Some(pid));
        self.test_and_discover();
    }

    pub fn uninstall(&self) {
        self.helm("uninstall names --wait --timeout 120s");
        self.world.wait_for_no_pod(self.app);
        let kinds =
            "deployments,daemonsets,services,serviceaccounts,roles,rolebindings,pdb,netpol,pc";
        let left = format!("get {kinds} -A -l app.kubernetes.io/instance=names -o name");
        assert_eq!(self.world.kubectl(&left), "");
    }
}
