//! The denials that the BPF program makes.

use rustix::process::Signal;
use testbed::dns::{self, Message, RecordType};
use testbed::namespace::isolated;
use testbed::node::CLUSTER_DNS;
use testbed::node::network::CLUSTER_DNS_V6;
use testbed::process::{command, run};
use testbed::wait::wait_until;

use super::fixture::*;

/// The parents of an outside name, in the search list of a pod in `default`.
const PARENTS: [&str; 3] = ["example.com.default.svc", "example.com.svc", "example.com"];

/// Without the ID and the TTL. Only the question keeps its letter case, as in any reply from a cache.
fn comparable(mut reply: Message) -> String {
    reply.metadata.id = 0;
    reply.authorities.iter_mut().for_each(|it| it.ttl = it.ttl.min(1));
    format!("{} {}", reply.queries[0], reply.to_string().to_lowercase())
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter coredns etcd kube-apiserver kube-proxy kubectl"]
fn the_kernel_denies_as_coredns_does_and_only_for_pods_that_it_answers() {
    isolated(|| {
        let world = World::start();
        let server = world.serve(QUICK);
        let clients =
            [CLUSTER_DNS, CLUSTER_DNS_V6].map(|it| Client::of_pod(&world.network.routed, it));
        PARENTS.iter().for_each(|parent| world.wait_for_shortcut(&clients, parent));

        let forms: [fn(Message) -> Message; 4] = [
            |query| query,
            |query| dns::with_edns(query, 1232, false),
            |query| dns::with_edns(query, 4096, false),
            |mut query| {
                (query.metadata.recursion_desired, query.metadata.checking_disabled) =
                    (false, true);
                query.metadata.authentic_data = true;
                query
            },
        ];
        for (client, parent) in clients.iter().flat_map(|it| PARENTS.map(|parent| (it, parent))) {
            for (form, kind) in
                forms.iter().flat_map(|it| [(it, RecordType::A), (it, RecordType::AAAA)])
            {
                // A late heartbeat lets a query pass.
                wait_until("a denial from the kernel", || {
                    let name = world
                        .new_name(parent)
                        .replace("host", "HoSt")
                        .replace("com", "cOM")
                        .replace("local", "LOCal");
                    let query = form(dns::query(&name, kind));
                    let ours = client.exchange(&query);
                    let is_from_kernel = !world.was_asked(&name);
                    assert_eq!(comparable(ours), comparable(client.exchange_with_coredns(&query)));
                    is_from_kernel
                });
            }
        }
        let name = world.new_name(PARENTS[0]);
        clients[0].exchange(&dns::with_edns(dns::query(&name, RecordType::A), 1232, true));
        assert!(world.was_asked(&name), "a client that validates needs CoreDNS's own denial");

        // This stands in for a NetworkPolicy that allows the pod nothing.
        let blocked = world.network.add_pod("blocked", 7);
        let rule = "table inet policies { chain pods { type filter hook forward priority 0; ip saddr 203.0.113.7 drop; }; }";
        run(command("nft").arg(rule));
        wait_until("the program", || {
            server.json(&["status"])["kernel_cache"]["interfaces"].to_string().contains("blocked")
        });
        for parent in PARENTS {
            assert_eq!(
                testbed::node::network::lookup(&blocked, CLUSTER_DNS, &world.new_name(parent)),
                None
            );
        }
        run(command("nft").arg("delete table inet policies"));
        world.wait_for_shortcut(&[Client::of_pod(&blocked, CLUSTER_DNS)], PARENTS[0]);

        server.process.signal(Signal::STOP);
        wait_until("the heartbeat to end", || !world.is_cut_short(&clients[0], PARENTS[0]));
        assert!(PARENTS.iter().all(|parent| !world.is_cut_short(&clients[0], parent)));
        server.process.signal(Signal::CONT);
        world.wait_for_shortcut(&clients, PARENTS[0]);

        // Even an edit that leaves the Corefile plain ends them, until the replicas have had time to load it.
        world.edit(&corefile("errors").replace(RELOAD, "reload 1h"));
        wait_until_off(&server, "was edited");
        assert!(PARENTS.iter().all(|parent| !world.is_cut_short(&clients[0], parent)));
    });
}
