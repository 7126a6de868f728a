//! The shortcut as Services come and go, and as the API server and CoreDNS do.

use std::time::Instant;

use serde_json::Value;
use testbed::dns::{self, ResponseCode};
use testbed::namespace::isolated;
use testbed::node::CLUSTER_DNS;
use testbed::node::network::lookup;
use testbed::wait::wait_until;

use super::fixture::*;

#[test]
#[ignore = "needs root namespaces clang nft nsenter coredns etcd kube-apiserver kube-proxy kubectl"]
fn denials_end_with_a_services_event_or_a_lost_watch_and_outlast_coredns() {
    isolated(|| {
        let mut world = World::start();
        add_service(world.cluster(), "data", "db", "None");
        let server = world.serve(QUICK);
        let clients = world.clients(&server);
        let follow = |name: &str, expected: &[&str]| {
            for client in &clients {
                wait_until("CoreDNS to know", || {
                    dns::answers(&client.ask_coredns(name)) == expected
                });
                wait_until(&format!("{name} to be {expected:?}"), || {
                    client.agrees_with_coredns(name)
                });
            }
        };
        let denied_below = |parent: &str, name: &str| {
            world.wait_for_shortcut(&clients, parent);
            follow(name, &[]);
        };

        // A new namespace, a new Service in an old one, and a headless Service's first endpoint.
        let (web, cart) =
            ("web.shop.svc.cluster.local", "_http._tcp.cart.default.svc.cluster.local");
        denied_below("shop.svc", web);
        add_service(world.cluster(), "shop", "web", "198.51.100.80");
        follow(web, &["198.51.100.80"]);
        denied_below("cart.default.svc", cart);
        add_service(world.cluster(), "default", "cart", "198.51.100.81");
        follow(cart, &["198.51.100.81"]);
        denied_below("db.data.svc", "first.db.data.svc.cluster.local");
        world.cluster().set_endpoint("POST", "data", "db", "203.0.113.9");
        follow("first.db.data.svc.cluster.local", &["203.0.113.9"]);
        follow("192-0-2-1.shop.pod.cluster.local", &["192.0.2.1"]);

        world.cluster().call("DELETE", "/api/v1/namespaces/shop/services/web", &Value::Null);
        follow(web, &[]);
        add_service(world.cluster(), "shop", "web", "198.51.100.82");
        follow(web, &["198.51.100.82"]);

        // The shortcut has no part in this name, which has no parent.
        for client in &clients {
            let ttl = || client.ask("single.cluster.local").authorities[0].ttl;
            assert!(ttl() > 100 && ttl() > 100);
        }

        world.wait_for_shortcut(&clients, "example.com");
        world.network.cluster.kill_apiserver();
        wait_until_off(&server, "cannot watch the ConfigMap");
        wait_until("service_watch to be lost", || {
            server.metric("sidecar_dns_service_watch_synced", &[]) == 0.0
        });
        assert!(clients.iter().all(|it| (0..3).all(|_| !world.is_cut_short(it, "example.com"))));
        world.network.cluster.start_apiserver();
        wait_until_on(&server);

        // CoreDNS's own cache goes on denying the parent of a new Service.
        world.edit(&corefile("cache"));
        wait_until_off(&server, "in sync for less than the 600 s");
        let caching = corefile("cache").replace("ttl 600", "ttl 6");
        world.edit(&caching);
        world.restart_coredns(&caching);
        let (parent, name) = ("fresh.svc.cluster.local", "web.fresh.svc.cluster.local");
        world.wait_for_shortcut(&clients, "fresh.svc");
        add_service(world.cluster(), "fresh", "web", "198.51.100.83");
        wait_until("the event", || clients.iter().all(|it| !world.is_cut_short(it, "fresh.svc")));
        wait_until("CoreDNS to know", || !clients[0].ask_coredns(name).answers.is_empty());
        wait_until("CoreDNS's denial to end", || {
            for client in &clients {
                assert!(
                    !world.is_cut_short(client, "fresh.svc") && client.agrees_with_coredns(name)
                );
            }
            clients[0].ask_coredns(parent).metadata.response_code == ResponseCode::NoError
        });
        world.wait_for_shortcut(&clients, "example.com");

        // A name that the shortcut denied has no entry of its own to serve stale.
        world.network.set_replicas(&[]);
        wait_until_off(&server, "no ready endpoint");
        world.coredns.kill();
        let reply = clients[0].ask(&world.new_name("example.com"));
        assert_eq!(
            (reply.metadata.response_code, reply.authorities[0].ttl),
            (ResponseCode::NXDomain, 0)
        );
        assert_eq!(
            clients[0].ask(&world.new_name("example.org")).metadata.response_code,
            ResponseCode::ServFail
        );
        let pod_asks =
            || lookup(&world.network.routed, CLUSTER_DNS, &world.new_name("example.com"));
        let start = Instant::now();
        wait_until("a pod to get the parent's denial after its TTL", || {
            let is_expired = start.elapsed().as_secs() >= 6;
            pod_asks() == Some(Vec::new()) && is_expired
        });
    });
}
