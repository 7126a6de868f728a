//! Two nodes on dual stack, with CoreDNS on the first. The second has crun, and k3d's `/var/run`.

use serde_json::json;
use testbed::http;
use testbed::node::network::{SERVICE_NAME, dns_address};
use testbed::node::{
    self, CLUSTER_DNS, NAME, POD_PATIENCE, Runtime, SECOND_NAME, SecondSetup, Setup, Stack, VarRun,
};
use testbed::steady::SteadyClient;
use testbed::wait::wait_for;

use super::helm::Release;
use super::world::World;

const APP: &str = "names-node";
/// A client on each node.
const CLIENTS: [(&str, &str); 2] = [(NAME, "ordinary"), (SECOND_NAME, "far")];

#[test]
#[ignore = "needs root namespaces cargo cc clang buildah setcap busybox containerd runc crun host-local nft nsenter etcd kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl helm coredns dig"]
fn pods_on_both_lose_no_query_in_a_rollout() {
    node::isolated(|| {
        let setup = Setup { stack: Stack::Dual, ..Setup::default() };
        let mut world = World::start_with("prod.example.com", setup);
        world.node.add_second(SecondSetup { runtime: Runtime::Crun, var_run: VarRun::Separate });
        world.add_client("far", json!({ "nodeName": SECOND_NAME }));
        let servers = Stack::Dual.cluster_dns();
        for ((_, pod), server) in
            CLIENTS.iter().flat_map(|it| servers.iter().map(move |to| (it, to)))
        {
            world.wait_for_answer(pod, server, SERVICE_NAME, CLUSTER_DNS);
        }
        let addresses = Vec::from_iter(servers.iter().copied().map(dns_address));
        let clients = CLIENTS
            .map(|(_, pod)| SteadyClient::start(&world.client(pod), &addresses, SERVICE_NAME));

        let release = Release { world: &world, namespace: "kube-system", app: APP, pod: "far" };
        release.roll_out("install names deploy/chart --set mode=transparent,clusterName=prod.example.com,image.repository=localhost/sidecar-dns,image.tag=test,test.image=localhost/client:test");
        for (node, _) in CLIENTS {
            wait_for("replies", POD_PATIENCE, || {
                (world.node.on(node, || {
                    http::metric(
                        ([127, 0, 0, 1], 9254).into(),
                        "sidecar_dns_kernel_cache_replies_total",
                        &[],
                    )
                }) > 100.0)
                    .then_some(())
            });
        }
        release.test_and_discover();
        assert_ne!(world.pod_on(NAME, APP), world.pod_on(SECOND_NAME, APP));
        for client in clients {
            client.assert_no_failure("the install");
        }
    });
}
