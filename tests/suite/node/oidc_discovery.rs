//! OIDC discovery from an ordinary pod: without us, and with each mode from each source.

use std::fs;

use testbed::node::{self, CLUSTER_DNS, NODE_IP};
use testbed::process::run;

use super::world::{DAC_OVERRIDE, LOCAL_IP, NET_BIND_SERVICE, World};

#[test]
#[ignore = "needs root namespaces cargo cc clang buildah setcap busybox containerd runc host-local nft nsenter etcd kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl coredns dig"]
fn each_mode_serves_a_gossip_cluster() {
    node::isolated(|| each_mode_serves("demo.k8s.local"));
}

#[test]
#[ignore = "needs root namespaces cargo cc clang buildah setcap busybox containerd runc host-local nft nsenter etcd kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl coredns dig"]
fn each_mode_serves_a_cluster_of_another_name() {
    node::isolated(|| each_mode_serves("prod.example.com"));
}

fn each_mode_serves(cluster_name: &str) {
    let world = World::start(cluster_name);
    world.write_hosts(Some("127.0.0.1"));
    world.wait_for_answer("ordinary", CLUSTER_DNS, "www.example.com", "192.0.2.80");
    world.assert_no_such_host("ordinary");

    // After each mode the failure is back, so the next one proves itself alone.
    sidecar(&world);
    world.assert_no_such_host("ordinary");
    stub(&world);
    world.assert_no_such_host("ordinary");
    daemonset(&world);
}

/// Deploys a mode with only its `hosts`, and then as shipped with the name gone from the hosts
/// file. The two sources give different addresses of the API server, which tells them apart.
fn from_each_source(world: &World, mode: &str, pod: &str, server: &str, deploy: impl Fn()) {
    let check = |address: &str| {
        deploy();
        world.wait_for_answer(pod, server, &world.node.cluster.host(), address);
        assert_eq!(world.discover(pod), Ok(()), "{mode} at {address}");
        world.wait_for_answer(pod, server, "kube-dns.kube-system.svc.cluster.local", CLUSTER_DNS);
        world.wait_for_answer(pod, server, "www.example.com", "192.0.2.80");
    };
    let corefile = format!("{mode}/Corefile");
    let shipped = world.checkout.edit(&corefile, |text| {
        let (before, rest) = text.split_once("    endpoints {").expect("an endpoints directive");
        format!("{before}{}", rest.split_once("\n    }\n").expect("its end").1)
    });
    world.write_hosts(Some("127.0.0.1"));
    check(NODE_IP);
    follows_a_rename(world, pod, server);

    world.checkout.edit(&corefile, |_| shipped);
    world.write_hosts(None);
    check(&world.node.cluster.options.address.to_string());
}

/// As Ansible and `sed -i` change the file. No container may restart, since that would leave a gap.
fn follows_a_rename(world: &World, pod: &str, server: &str) {
    let containers = || {
        world.kubectl("-n kube-system get pods -o jsonpath={..containerStatuses[*].containerID}")
    };
    let (before, name) = (containers(), world.node.cluster.host());
    fs::write("/etc/hosts.new", format!("192.0.2.77 {name}\n")).unwrap();
    fs::rename("/etc/hosts.new", "/etc/hosts").unwrap();
    world.wait_for_answer(pod, server, &name, "192.0.2.77");
    let after = containers();
    assert!(after.split(' ').all(|id| before.contains(id)), "{before} became {after}");
}

fn sidecar(world: &World) {
    let pod_spec =
        || world.kubectl("-n kube-system get deployment/coredns -o jsonpath={.spec.template.spec}");
    let before = pod_spec();
    let manage = |step| run(world.checkout.manage_sidecar(&world.node.cluster).arg(step));
    from_each_source(world, "sidecar", "ordinary", CLUSTER_DNS, || {
        manage("install");
        world.wait_for_rollout("deployment/coredns", "kube-dns");
    });
    world.assert_confined("kube-dns", 0);

    manage("remove");
    world.wait_for_rollout("deployment/coredns", "kube-dns");
    assert_eq!(pod_spec(), before);
}

fn stub(world: &World) {
    from_each_source(world, "stub", "ordinary", CLUSTER_DNS, || {
        world.kubectl("apply -k deploy/stub");
        world.wait_for_rollout("deployment/sidecar-dns-stub", "sidecar-dns-stub");
        let address =
            world.kubectl("-n kube-system get service/sidecar-dns-stub -o jsonpath={..clusterIP}");
        let cluster = &world.node.cluster.options.name;
        let arguments = ["stub", "--cluster", cluster, "--to", &address];
        world.set_coredns_extra(&run(crate::site().command().args(arguments)));
        world.restart_coredns();
    });
    world.assert_confined("sidecar-dns-stub", 0);
    assert_rights(world, "sidecar-dns-stub", [&[SLICES], &[SLICES], &[]]);
    let budget = "-n kube-system wait --timeout 60s poddisruptionbudget/sidecar-dns-stub";
    world.kubectl(&format!("{budget} --for jsonpath={{.status.disruptionsAllowed}}=1"));

    world.set_coredns_extra("");
    world.restart_coredns();
    world.kubectl("delete -k deploy/stub");
}

fn daemonset(world: &World) {
    from_each_source(world, "daemonset", "node-local", LOCAL_IP, || world.deploy_daemonset());
    world.assert_confined("sidecar-dns-node", DAC_OVERRIDE | NET_BIND_SERVICE);
    let everywhere = [&POLICIES[..], &[SLICES, SERVICES]].concat();
    let in_kube_system = [&everywhere[..], &[KUBE_DNS, COREFILE]].concat();
    assert_rights(world, "sidecar-dns-node", [&everywhere, &in_kube_system, &everywhere]);

    // As beside NodeLocal DNSCache: the pods keep their resolver, and it forwards the zone to us.
    let cluster = &world.node.cluster;
    let arguments = ["stub", "--cluster", &cluster.options.name, "--to", LOCAL_IP];
    world.set_coredns_extra(&run(crate::site().command().args(arguments)));
    world.restart_coredns();
    let address = cluster.options.address.to_string();
    world.wait_for_answer("ordinary", CLUSTER_DNS, &cluster.host(), &address);
    assert_eq!(world.discover("ordinary"), Ok(()));
}

const SLICES: &str = "endpointslices.discovery.k8s.io [] [] [list watch]";
const SERVICES: &str = "services [] [] [list watch]";
const KUBE_DNS: &str = "services [] [kube-dns] [list watch]";
const COREFILE: &str = "configmaps [] [coredns] [list watch]";
const POLICIES: [&str; 3] = [
    "networkpolicies.networking.k8s.io [] [] [list watch]",
    "ciliumnetworkpolicies.cilium.io [] [] [list watch]",
    "ciliumclusterwidenetworkpolicies.cilium.io [] [] [list watch]",
];

/// What the account that an app's pods run as may do and a stranger may not, in three namespaces.
fn assert_rights(world: &World, app: &str, expected: [&[&str]; 3]) {
    let pod = &world.node.pods(&format!("k8s-app={app}"))[0];
    let account = pod["spec"]["serviceAccountName"].as_str().unwrap();
    for (namespace, expected) in ["default", "kube-system", "kube-public"].into_iter().zip(expected)
    {
        let [mut rights, common] = [account, "stranger"].map(|account| {
            let user = format!("system:serviceaccount:kube-system:{account}");
            let table = world.kubectl(&format!("auth can-i --list -n {namespace} --as {user}"));
            let rows =
                table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" "));
            rows.collect::<Vec<_>>()
        });
        rights.retain(|right| !common.contains(right));
        let mut expected = expected.to_vec();
        expected.sort_unstable();
        rights.sort();
        assert_eq!(rights, expected, "{account} in {namespace}");
    }
}
