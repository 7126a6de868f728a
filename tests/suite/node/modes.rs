//! The chart's modes and a kustomization, one after another, for any IP families and on every node.

use testbed::http;
use testbed::node::POD_PATIENCE;
use testbed::node::network::{dns_address, lookup};
use testbed::steady::SteadyClient;
use testbed::wait::wait_for;

use super::helm::{Release, block_in};
use super::world::{World, signal};

pub const APP: &str = "names-node";
/// It has an IPv4 address, whatever the cluster's families are.
const NAME: &str = "www.example.com";
const ADDRESS: &str = "192.0.2.80";

/// A pod whose resolver is the `kube-dns` Service.
#[derive(Clone, Copy)]
pub struct Client {
    pub node: &'static str,
    pub pod: &'static str,
}

pub struct Modes<'a> {
    world: &'a World,
    clients: &'a [Client],
    release: Release<'a>,
    cluster_dns: Vec<&'static str>,
}

impl<'a> Modes<'a> {
    pub fn new(world: &'a World, clients: &'a [Client]) -> Self {
        let cluster_dns = world.node.setup.stack.cluster_dns();
        for client in clients {
            for server in &cluster_dns {
                world.wait_for_answer(client.pod, server, NAME, ADDRESS);
            }
            world.assert_no_such_host(client.pod);
        }
        let release = Release { world, namespace: "kube-system", app: APP, pod: clients[0].pod };
        Self { world, clients, release, cluster_dns }
    }

    /// Installs it, or rolls it out again with `more_values`.
    pub fn transparent(&self, more_values: &str) {
        self.losing_no_query(&self.cluster_dns, "a rollout", || {
            self.roll_out(&format!("mode=transparent,{more_values}"));
        });
        self.assert_kernel_answers(&self.cluster_dns);
        self.assert_api_is_reached();
    }

    /// In this order, because the takeover's rules stay on a node and would bypass the DaemonSet.
    pub fn the_others(&self) {
        self.daemonset();
        self.takeover();
        self.kustomized_takeover();
        self.stub();
    }

    fn daemonset(&self) {
        self.roll_out("mode=daemonset,kernelCache={*}");
        self.assert_local_ip_is_served();
        // `helm test` would fail, because the kubelets do not give pods this address.
        assert_eq!(self.world.discover("node-local"), Ok(()));
    }

    fn takeover(&self) {
        let (world, local_ip) = (self.world, self.world.local_ip());
        let servers = [&self.cluster_dns[..], &[local_ip]].concat();
        self.losing_no_query(&servers, "the change to a takeover", || {
            self.roll_out("mode=takeover");
        });
        self.assert_local_ip_is_served();
        self.assert_kernel_answers(&self.cluster_dns);
        self.assert_api_is_reached();

        for client in self.clients {
            let pid = world.node.pid(&world.pod_on(client.node, APP), "sidecar-dns").unwrap();
            signal(pid, "-STOP");
            // Over TCP too, so the kernel's entries cannot stand in for CoreDNS.
            world.wait_for_answer(client.pod, local_ip, NAME, ADDRESS);
            assert_eq!(world.node.pid(&world.pod_on(client.node, APP), "sidecar-dns"), Some(pid));
            signal(pid, "-CONT");
        }
        self.losing_no_query(&servers, "the removal", || self.release.uninstall());
        for client in self.clients {
            world.wait_for_answer(client.pod, local_ip, &world.node.cluster.host(), "");
        }
    }

    fn kustomized_takeover(&self) {
        self.world.kubectl("apply -k deploy/takeover");
        self.world.wait_for_rollout("daemonset/sidecar-dns-node", "sidecar-dns-node");
        self.assert_local_ip_is_served();
        self.assert_kernel_answers(&self.cluster_dns);
        self.world.kubectl("delete -k deploy/takeover");
    }

    fn stub(&self) {
        let (world, release) = (self.world, Release { app: "names-stub", ..self.release });
        let notes = release.roll_out(&self.upgrade("mode=stub"));
        let address =
            world.kubectl("-n kube-system get service names-stub -o jsonpath={.spec.clusterIP}");
        world.wait_for_no_pod("sidecar-dns-node");
        world.assert_no_such_host(release.pod);
        world.set_coredns_extra(&block_in(&notes).replace("ADDRESS", &address));
        world.restart_coredns();
        self.wait_for_api_name(self.cluster_dns[0]);
        release.test_and_discover();
    }

    fn upgrade(&self, values: &str) -> String {
        format!(
            "upgrade --install names deploy/chart --set {values} --set clusterName={} \
             --set image.repository=localhost/sidecar-dns,image.tag=test \
             --set test.image=localhost/client:test",
            self.world.node.cluster.options.name
        )
    }

    fn roll_out(&self, values: &str) {
        self.release.roll_out(&self.upgrade(values));
        // Helm does not wait for every node.
        self.world.wait_for_rollout(&format!("daemonset/{APP}"), APP);
    }

    #[track_caller]
    fn losing_no_query(&self, servers: &[&str], during: &str, work: impl FnOnce()) {
        let servers = Vec::from_iter(servers.iter().copied().map(dns_address));
        let start = |it: &Client| SteadyClient::start(&self.world.client(it.pod), &servers, NAME);
        let steady = Vec::from_iter(self.clients.iter().map(start));
        work();
        for (steady, client) in steady.into_iter().zip(self.clients) {
            steady.assert_no_failure(&format!("{during}, on {}", client.node));
        }
    }

    #[track_caller]
    fn assert_kernel_answers(&self, servers: &[&str]) {
        for &client in self.clients {
            servers.iter().for_each(|server| assert_kernel_answers(self.world, client, server));
        }
    }

    #[track_caller]
    fn assert_local_ip_is_served(&self) {
        self.wait_for_api_name(self.world.local_ip());
        self.assert_kernel_answers(&[self.world.local_ip()]);
    }

    #[track_caller]
    fn wait_for_api_name(&self, server: &str) {
        let cluster = &self.world.node.cluster;
        let (name, address) = (cluster.host(), cluster.options.address.to_string());
        for client in self.clients {
            self.world.wait_for_answer(client.pod, server, &name, &address);
        }
    }

    #[track_caller]
    fn assert_api_is_reached(&self) {
        self.release.test_and_discover();
        for client in &self.clients[1..] {
            assert_eq!(self.world.discover(client.pod), Ok(()), "on {}", client.node);
        }
    }
}

/// No other pod of that node may be asking meanwhile.
#[track_caller]
pub fn assert_kernel_answers(world: &World, client: Client, server: &str) {
    const REPEATS: u32 = 10;
    let pod = world.client(client.pod);
    let replies = || {
        let (page, name) =
            (([127, 0, 0, 1], 9254).into(), "sidecar_dns_kernel_cache_replies_total");
        world.node.on(client.node, || http::metric(page, name, &[]))
    };
    wait_for(&format!("the kernel to answer {} for {server}", client.pod), POD_PATIENCE, || {
        let before = replies();
        let are_answered =
            (0..REPEATS).all(|_| lookup(&pod, server, NAME).is_some_and(|it| it == [ADDRESS]));
        (are_answered && replies() - before == f64::from(REPEATS)).then_some(())
    });
}
