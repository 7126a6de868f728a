//! A cluster without IPv4.

use testbed::node::network::ip;
use testbed::node::{self, NAME, Setup, Stack};

use super::modes::{Client, Modes};
use super::world::World;

#[test]
#[ignore = "needs root namespaces cargo cc clang buildah setcap busybox containerd runc host-local nft nsenter etcd kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl helm coredns dig"]
fn each_mode_serves_a_cluster_that_has_only_ipv6() {
    node::isolated(|| {
        let setup = Setup { stack: Stack::Ipv6, ..Setup::default() };
        let world = World::start_with("prod.example.com", setup);
        let modes = Modes::new(&world, &[Client { node: NAME, pod: "ordinary" }]);
        modes.transparent("");
        modes.the_others();
        assert_eq!(ip("-4 address show scope global"), "");
    });
}
