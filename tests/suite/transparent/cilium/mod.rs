//! The transparent cache under a real Cilium, in a virtual machine. The agent is slow to start, so each
//! set-up has one boot for all cases.

mod agent;
mod compiler;
mod node;

use std::time::Duration;

use testbed::dns::{self, ResponseCode};
use testbed::node::CLUSTER_DNS;
use testbed::node::pod::Pod;
use testbed::pods::{Counter, client, query, receive_within, send, status, wait_for_expiry};
use testbed::vm::{self, Kernel};
use testbed::wait::{PATIENCE, wait_for, wait_until};

use self::agent::Services;
use self::node::*;

/// The name that the `toFQDNs` rules allow.
const ALLOWED: &str = "www.example.com";
const REFUSED: &str = "www.example.net";

#[test]
#[ignore = "needs root namespaces cilium-agent cilium-cni clang clang-19 coredns etcd ipset iptables kube-apiserver kube-proxy kubectl linux-6.1 nft nsenter tar"]
fn with_kube_proxy() {
    run_cases(Kernel::V6_1, Services::KubeProxy);
}

#[test]
#[ignore = "needs root namespaces cilium-agent cilium-cni clang clang-19 coredns etcd ipset iptables kube-apiserver kubectl linux-6.12 nft nsenter tar"]
fn without_kube_proxy() {
    run_cases(Kernel::V6_12, Services::SocketLoadBalancing);
}

fn run_cases(kernel: Kernel, services: Services) {
    let guest = vm::Options { memory_mib: 3072, limit: Duration::from_secs(3600), ..kernel.into() };
    vm::run_with_cluster(guest, Default::default(), prepare, || {
        let mut node = Node::start(services);
        // Cilium translates the Service's address before the node's rules see a packet.
        let untranslated = Counter::new("untranslated", &format!("ip daddr {CLUSTER_DNS}"));
        without_a_policy(&mut node);
        under_a_late_policy_on_names(&mut node);
        under_a_policy_that_allows_only_coredns(&mut node);
        under_a_late_policy_that_allows_nothing(&node);
        in_an_outage(&mut node);
        assert_eq!(untranslated.packets(), 0, "packets to the Service's address left the node");
    });
}

fn without_a_policy(node: &mut Node) {
    only_the_twins_repeats_reach_coredns(node);
    only_the_twin_loses_queries_to_a_hung_replica(node);
}

fn under_a_late_policy_on_names(node: &mut Node) {
    for name in [ALLOWED, REFUSED] {
        assert_resolves(&node.twin, name);
        fill_entry(node, &node.pod, name);
    }
    let policy = Policy::by_name(SHOP, ALLOWED);
    node.apply(&policy, &node.both());
    // Ours goes first, because an address that the proxy has seen for one pod is open to all that the rule selects.
    assert!(!connects(&node.pod, WEBSITE), "allowed before the proxy has seen a lookup");
    for pod in node.both() {
        assert_resolves(pod, ALLOWED);
        assert!(connects(pod, WEBSITE), "the proxy has not seen the lookup");
        assert_refused(pod);
    }
    fill_entry(node, &node.pod, ALLOWED);
    assert!(connects(&node.pod, WEBSITE));

    only_the_twins_repeats_reach_coredns(node);
    only_the_twin_loses_queries_to_a_hung_replica(node);
    node.remove(&policy, &node.both());
}

fn under_a_policy_that_allows_only_coredns(node: &mut Node) {
    let policy = Policy::only_coredns();
    node.apply(&policy, &node.both());
    let drops = node.agent.policy_drops();
    only_the_twins_repeats_reach_coredns(node);
    only_the_twin_loses_queries_to_a_hung_replica(node);
    a_slow_name_is_retried_and_gets_one_reply(node, &node.pod);
    assert_eq!(node.agent.policy_drops(), drops, "we sent what the policy does not allow");
    node.remove(&policy, &node.both());
}

fn under_a_late_policy_that_allows_nothing(node: &Node) {
    fill_entry(node, &node.pod, ALLOWED);
    let policy = Policy::nothing();
    node.apply(&policy, &node.both());
    for pod in node.both() {
        assert_eq!([lookup(pod, ALLOWED), lookup(pod, &new_name())], [None, None]);
    }
    // Our own names reach every pod, whatever its policy.
    let api = lookup(&node.pod, &node.cluster.host()).expect("a reply for the API name");
    assert_eq!(dns::answers(&api), [node.cluster.options.address.to_string()]);
    assert_resolves(&node.neighbour, &new_name());
    node.remove(&policy, &node.both());
}

/// Both replicas hang, while Cilium's proxy goes on refusing a neighbour's queries.
fn in_an_outage(node: &mut Node) {
    node.apply(&Policy::by_name("default", ALLOWED), &[&node.neighbour]);
    a_slow_name_is_retried_and_gets_one_reply(node, &node.neighbour);
    node.server.control(&["flush"]);
    assert_resolves(&node.twin, SHORT);
    [&node.pod, &node.neighbour].iter().for_each(|pod| fill_entry(node, pod, SHORT));
    wait_for_expiry(&node.server);

    node.replicas.iter().for_each(Replica::hang);
    for pod in [&node.pod, &node.neighbour] {
        let expired = wait_for("an expired answer", PATIENCE, || {
            let socket = start_lookup(pod, SHORT);
            (0..10).find_map(|_| {
                assert_refused(&node.neighbour);
                receive_within(&socket, Duration::from_millis(100))
            })
        });
        assert_eq!(dns::answers(&expired), [WEBSITE.to_string()]);
        assert_eq!(expired.answers[0].ttl, 0);
    }
    assert_eq!(lookup(&node.twin, SHORT), None);

    node.replicas.iter_mut().for_each(|it| it.restart(&node.cluster));
    for pod in [&node.pod, &node.neighbour] {
        wait_until("a fresh answer", || {
            lookup(pod, SHORT).is_some_and(|it| it.answers.first().is_some_and(|it| it.ttl > 0))
        });
    }
}

fn only_the_twins_repeats_reach_coredns(node: &Node) {
    const REPEATS: usize = 10;
    let name = new_name();
    fill_entry(node, &node.pod, &name);
    let reached = node.both().map(|pod| {
        let before = node.queries_for(&name);
        (0..REPEATS).for_each(|_| assert_resolves(pod, &name));
        node.queries_for(&name) - before
    });
    assert_eq!(reached, [0, REPEATS]);
}

fn only_the_twin_loses_queries_to_a_hung_replica(node: &mut Node) {
    const LOOKUPS: usize = 30;
    node.replicas[1].hang();
    // Socket load balancing gives new sockets the replicas in turn. If Cilium's proxy opened one of its own between
    // each two, they would all get the same replica.
    let [ours, twins] = node.both().map(|pod| [(); LOOKUPS].map(|()| client(pod, CLUSTER_DNS)));
    let is_lost = |socket| {
        send(socket, &query(&new_name()));
        receive_within(socket, REPLY_PATIENCE).is_none()
    };
    assert!(twins.iter().any(is_lost), "the twin never met the hung replica");
    let saved = || status(&node.server)["saved"].as_u64().unwrap();
    let before = saved();
    let lost = ours.iter().filter(|it| is_lost(it)).count();
    // Where the network chooses the replica, all the retries of one query may go to the hung one too.
    assert!(lost <= 1, "{lost} of {LOOKUPS} were lost: {}", status(&node.server));
    wait_until("a retry to count as useful", || saved() > before);
    node.replicas[1].restart(&node.cluster);
}

fn a_slow_name_is_retried_and_gets_one_reply(node: &Node, pod: &Pod) {
    let retries = || status(&node.server)["retries"].as_u64().unwrap();
    let before = retries();
    let socket = start_lookup(pod, SLOW);
    assert_eq!(receive_within(&socket, PATIENCE).expect("a reply").answers.len(), 1);
    assert_eq!(receive_within(&socket, REPLY_PATIENCE), None);
    assert!(retries() > before);
}

/// Returns once the pod's lookup of `name` is answered without CoreDNS.
#[track_caller]
fn fill_entry(node: &Node, pod: &Pod, name: &str) {
    wait_until(&format!("an entry for {name}"), || {
        let before = node.queries_for(name);
        assert_resolves(pod, name);
        node.queries_for(name) == before
    });
}

#[track_caller]
fn assert_refused(pod: &Pod) {
    let reply = lookup(pod, REFUSED).expect("a reply from Cilium's proxy");
    assert_eq!(reply.metadata.response_code, ResponseCode::Refused);
}
