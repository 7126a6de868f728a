//! Debian's kernels in a virtual machine. A boot takes long, so each test makes several checks.

mod clsact;
mod interfaces;
mod kube_proxy;
mod limits;

use testbed::node::network::{Network, ProxyMode};
use testbed::vm::{self, Check, Kernel, check_all};

const REPEATS: Check = Check::Test(
    "transparent::replies::a_repeat_is_answered_in_the_pod_on_both_families_and_the_node_gets_nothing",
);
const RETRIES: Check =
    Check::Test("transparent::retries::a_slow_query_gets_one_reply_whichever_comes_first");

#[test]
#[ignore = "needs namespaces clang coredns nft nsenter ss linux-5.10"]
fn linux_5_10() {
    vm::run(Kernel::V5_10, || check_all(&[REPEATS, RETRIES]));
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter ss etcd kube-apiserver kube-proxy iptables ipset linux-6.1"]
fn linux_6_1() {
    let checks = [
        RETRIES,
        Check::Apart(
            "clsact filters",
            clsact::filters_overlap_in_an_upgrade_are_inert_after_a_kill_and_go_with_a_clean_stop,
        ),
        Check::Apart(
            "a sandbox's qdisc",
            clsact::a_sandbox_may_add_its_own_qdisc_however_late_and_is_then_left_alone,
        ),
        Check::Test("setup_node::adds_addresses_that_can_be_bound_at_once_and_undoes_it"),
        Check::Last("IPVS", || kube_proxy::both_caches_work(ProxyMode::Ipvs)),
    ];
    vm::run_with_cluster(Kernel::V6_1, Network::cluster_options(), |_| (), || check_all(&checks));
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter etcd kube-apiserver kube-proxy helm linux-6.12"]
fn linux_6_12() {
    let checks = [
        RETRIES,
        Check::Apart("netkit", interfaces::netkit_pods_are_served_in_both_modes),
        Check::Apart("ipvlan", interfaces::ipvlan_pods_do_no_worse_than_their_twins),
        Check::Apart("nodelocaldns", interfaces::a_cache_on_a_dummy_interface_keeps_its_pods),
        Check::Apart("limits", limits::a_full_node_fits_in_the_chart_s_limits),
        Check::Last("nftables", || kube_proxy::both_caches_work(ProxyMode::Nftables)),
    ];
    let cluster = Network::cluster_options();
    vm::run_with_cluster(Kernel::V6_12, cluster, limits::render_chart, || check_all(&checks));
}
