//! `service_watch`, for pods' entries and for the shared cache, in front of CoreDNS's `kubernetes` plugin.

use std::net::UdpSocket;
use std::time::Duration;

use serde_json::{Value, json};
use testbed::cluster::Cluster;
use testbed::dns::{self, Message, RecordType};
use testbed::namespace::isolated;
use testbed::node::CLUSTER_DNS;
use testbed::node::network::{Network, ProxyMode, SERVICE_NAME, dns_address, lookup};
use testbed::pods::*;
use testbed::process::{Process, Signal, command, run};
use testbed::sidecar::Sidecar;
use testbed::wait::{PATIENCE, wait_for, wait_until};

use crate::sidecar;

const WEB: &str = "web.shop.svc.cluster.local";
const SERVICES: &str = "/api/v1/namespaces/shop/services";
const HEARTBEAT_AND_MORE: Duration = Duration::from_secs(2);
/// The manual says that a silent connection is given up after 45 s.
const SILENT_WATCH_AND_MORE: Duration = Duration::from_secs(60);

struct World {
    server: Sidecar,
    /// A pod's, and one to the shared cache.
    clients: [UdpSocket; 2],
    _coredns: Process,
    network: Network,
}

impl World {
    /// TTLs are longer than any wait, so only the watch can end an entry.
    fn start(directives: &str) -> Self {
        let mut network = Network::start(ProxyMode::Nftables);
        network.cluster.call(
            "POST",
            "/api/v1/namespaces",
            &json!({ "metadata": { "name": "shop" } }),
        );
        network.kill_coredns();
        let _coredns = network.spawn_coredns("coredns", "ttl 600", directives);
        wait_until("CoreDNS", || {
            lookup(&network.routed, CLUSTER_DNS, SERVICE_NAME).is_some_and(|it| !it.is_empty())
        });
        Self::serve(network, _coredns)
    }

    fn with_new_server(self) -> Self {
        drop(self.server);
        Self::serve(self.network, self._coredns)
    }

    fn serve(network: Network, _coredns: Process) -> Self {
        let shared = ".:$PORT {\nbind $IP\ncache\nservice_watch\nforward . service://kube-system/kube-dns\n}\n(common)";
        let server = sidecar().shipped_with(&network.cluster, |shipped| {
            shipped
                .replace("9984 30", "9984 600")
                .replace("9984 5", "9984 600")
                .replace("(common)", shared)
        });
        let server = server.start();
        let clients = [
            client(&network.routed, CLUSTER_DNS),
            dns::udp_socket(server.site.dns, PATIENCE).unwrap(),
        ];
        Self { server, clients, _coredns, network }
    }

    /// Returns once both clients get what `is_right` accepts.
    #[track_caller]
    fn wait_for(&self, name: &str, kind: RecordType, is_right: impl Fn(&Message) -> bool) {
        for client in &self.clients {
            wait_until(&format!("{name} {kind} to change"), || {
                is_right(&ask(client, &dns::query(name, kind)))
            });
        }
    }

    #[track_caller]
    fn wait_for_answers(&self, name: &str, kind: RecordType, expected: &[&str]) {
        self.wait_for(name, kind, |reply| {
            let answers = dns::answers(reply);
            answers.len() == expected.len()
                && answers.iter().zip(expected).all(|(got, it)| got.contains(it))
        });
    }

    /// Returns once both caches hold it.
    #[track_caller]
    fn cache(&self, name: &str, kind: RecordType) {
        ask_kernel(&self.server, &self.clients[0], &dns::query(name, kind));
        ask(&self.clients[1], &dns::query(name, kind));
        assert!(self.is_shared(name, kind), "{name} {kind}");
    }

    fn is_shared(&self, name: &str, kind: RecordType) -> bool {
        let explained = self.server.json(&["explain", name, &kind.to_string()]);
        explained.as_array().unwrap().iter().any(|it| it["outcome"] == "cached")
    }

    fn is_held(&self, name: &str) -> bool {
        self.server.json(&["explain", name])[0]["held"] != json!([])
    }
}

fn create(cluster: &Cluster, name: &str, mut spec: Value) {
    spec["ports"] = json!([{ "name": "http", "port": 80 }]);
    cluster.call("POST", SERVICES, &json!({ "metadata": { "name": name }, "spec": spec }));
}

#[test]
#[ignore = "needs root namespaces clang coredns nsenter etcd kube-apiserver kube-proxy nft"]
fn every_kind_of_change_ends_its_answers_and_no_others() {
    use RecordType::{A, PTR, SRV};
    isolated(|| {
        let world = World::start("");
        let (cluster, srv) = (&world.network.cluster, &format!("_http._tcp.{WEB}"));
        let (old, db) = ("old.shop.svc.cluster.local", "db.shop.svc.cluster.local");
        let (alias, reverse) = ("alias.default.svc.cluster.local", "81.100.51.198.in-addr.arpa");
        for (name, kind) in [(SERVICE_NAME, A), (WEB, A), (srv, SRV)] {
            world.cache(name, kind);
        }
        world.wait_for_answers("80.100.51.198.in-addr.arpa", PTR, &[]);
        create(cluster, "web", json!({ "clusterIP": "198.51.100.80" }));
        world.wait_for_answers(WEB, A, &["198.51.100.80"]);
        world.wait_for_answers(srv, SRV, &[WEB]);
        world.wait_for_answers("80.100.51.198.in-addr.arpa", PTR, &[WEB]);
        assert!(world.is_held(SERVICE_NAME) && world.is_shared(SERVICE_NAME, A));
        assert!(!world.is_held(WEB) && !world.is_shared(WEB, A), "a replica's cache may be behind");

        // A new server has not seen these being made, so it keeps their answers.
        create(cluster, "old", json!({ "clusterIP": "198.51.100.81" }));
        create(cluster, "db", json!({ "clusterIP": "None" }));
        // By hand, so that the slice lacks the label of a headless Service.
        cluster.set_endpoint("POST", "shop", "db", "192.0.2.11");
        let spec = json!({ "type": "ExternalName", "externalName": old });
        cluster.call(
            "POST",
            "/api/v1/namespaces/default/services",
            &json!({ "metadata": { "name": "alias" }, "spec": spec }),
        );
        let world = world.with_new_server();
        let cluster = &world.network.cluster;
        for (name, kind, expected) in [
            (old, A, &["198.51.100.81"][..]),
            (reverse, PTR, &[old]),
            (alias, A, &["198.51.100.81", old]),
            (db, A, &["192.0.2.11"]),
        ] {
            world.wait_for_answers(name, kind, expected);
            world.cache(name, kind);
        }
        cluster.set_endpoint("PATCH", "shop", "db", "192.0.2.12");
        world.wait_for_answers(db, A, &["192.0.2.12"]);
        assert!(world.is_held(old) && world.is_shared(old, A));
        cluster.call("DELETE", &format!("{SERVICES}/old"), &Value::Null);
        world.wait_for_answers(old, A, &[]);
        world.wait_for_answers(reverse, PTR, &[]);
        world.wait_for(alias, A, |reply| reply.answers.len() < 2);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nsenter etcd kube-apiserver kube-proxy nft"]
fn a_replicas_own_cache_and_a_broken_watch_make_nothing_staler() {
    isolated(|| {
        let mut world = World::start("cache 8");
        world.cache(WEB, RecordType::A);
        create(&world.network.cluster, "web", json!({ "clusterIP": "198.51.100.80" }));
        wait_until("the change", || !world.is_held(WEB) && !world.is_shared(WEB, RecordType::A));
        wait_until("CoreDNS's own cache to end", || {
            let is_new = !dns::udp(dns_address(COREDNS), &query(WEB)).answers.is_empty();
            let ours = world.clients.each_ref().map(|it| !ask(it, &query(WEB)).answers.is_empty());
            assert!(!is_new || ours == [true; 2]);
            is_new
        });
        wait_until("the name to be kept again", || {
            ask(&world.clients[0], &query(WEB));
            world.is_held(WEB)
        });

        world.network.cluster.kill_apiserver();
        world.server.process.wait_for_log("kept for 5 s at most");
        wait_until("the entries to end", || !world.is_held(WEB));
        let other = query("other.shop.svc.cluster.local");
        assert!(ask_kernel(&world.server, &world.clients[0], &other).authorities[0].ttl < 5);
        assert_eq!(ask(&world.clients[1], &other).authorities[0].ttl, 5);
        world.network.cluster.start_apiserver();
        wait_for("the watch", 3 * PATIENCE, || {
            world.server.json(&["status"])["service_watch"]["trouble"].is_null().then_some(())
        });
        assert_eq!(world.server.process.log().matches("kept for 5 s at most").count(), 1);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nsenter etcd kube-apiserver kube-proxy nft ss"]
fn an_entry_ends_when_the_server_cannot_hear_of_a_change() {
    isolated(|| {
        let world = World::start("");
        let (cluster, pod) = (&world.network.cluster, &world.clients[0]);
        let create_and_wait = |name: &str, address: &str| {
            create(cluster, name, json!({ "clusterIP": address }));
            let name = format!("{name}.shop.svc.cluster.local");
            wait_until("CoreDNS to know it", || {
                dns::answers(&dns::udp(dns_address(COREDNS), &query(&name))) == [address]
            });
        };

        world.cache(WEB, RecordType::A);
        world.server.process.signal(Signal::STOP);
        create_and_wait("web", "198.51.100.80");
        wait_for("the heartbeat to end", HEARTBEAT_AND_MORE, || {
            (dns::answers(&ask(pod, &query(WEB))) == ["198.51.100.80"]).then_some(())
        });
        world.server.process.signal(Signal::CONT);
        assert_eq!(
            dns::answers(&ask(pod, &query(WEB))),
            ["198.51.100.80"],
            "before it has caught up"
        );

        let db = "db.shop.svc.cluster.local";
        world.cache(db, RecordType::A);
        let connections = run(command("ss").args(["-Htnp", "dport", "=", "443"]));
        let pid = format!("pid={},", world.server.process.pid());
        let own = connections.lines().filter(|it| it.contains(&pid));
        let ports = Vec::from_iter(
            own.map(|it| it.split_whitespace().nth(3).unwrap().rsplit(':').next().unwrap()),
        )
        .join(", ");
        // The server's open connections to the API server go silent.
        nft(&format!(
            "table ip silence {{ chain input {{ type filter hook input priority 0; tcp dport {{ {ports} }} drop; }}; }}"
        ));
        create_and_wait("db", "198.51.100.81");
        wait_for("the watch to time out", SILENT_WATCH_AND_MORE, || {
            (dns::answers(&ask(pod, &query(db))) == ["198.51.100.81"]).then_some(())
        });
    });
}
