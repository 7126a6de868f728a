//! `--kernel-cache` together with `--intercept`.

use testbed::namespace::isolated;
use testbed::node::CLUSTER_DNS;
use testbed::node::network::{ProxyMode, SERVICE_NAME, lookup};
use testbed::process::{Process, Signal, run};
use testbed::wait::wait_until;

use super::fixture::{ADDRESSES, Takeover};

#[test]
#[ignore = "needs root namespaces clang nft nsenter iptables coredns etcd kube-apiserver kube-proxy"]
fn pods_are_answered_in_the_kernel_and_by_coredns_once_we_die() {
    isolated(|| {
        let takeover = Takeover::start(ProxyMode::Nftables);
        run(&mut takeover.setup_node());
        let mut server =
            Process::spawn(takeover.serve("control").args(["--kernel-cache", "veth-*ed"]));
        takeover.wait_for_api_name(CLUSTER_DNS);
        let pods = [&takeover.network.bridged, &takeover.network.routed];
        let all_resolve = || {
            let resolves = |pod, address| {
                lookup(pod, address, SERVICE_NAME).is_some_and(|it| it == [CLUSTER_DNS])
            };
            pods.iter().all(|pod| ADDRESSES.iter().all(|address| resolves(pod, address)))
        };
        // A stopped server's sockets still take the queries, so only the kernel can answer.
        wait_until("replies from the kernel", || {
            server.signal(Signal::CONT);
            assert!(all_resolve());
            server.signal(Signal::STOP);
            all_resolve() && all_resolve()
        });
        server.kill();
        assert!(all_resolve());
    });
}
