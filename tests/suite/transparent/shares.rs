//! A pod that floods uses up only its own share.

use testbed::dns;
use testbed::namespace::isolated;
use testbed::process::Signal;

use super::fixture::*;

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_flood_of_new_names_costs_no_other_pod_an_entry_or_a_query() {
    isolated(|| {
        // The least room there is: 4,096 entries.
        let node = Node::start(&format!(
            ". {{\nbind {V4}\nhosts hosts k8s.local\ncache 30 {{\nsuccess 1024\ndenial 1024\n}}\nforward . {V4}\n}}"
        ));
        let (quiet, flooder) = (node.client(), client(&node.add_pod("veth1", 3), V4));
        let names =
            Vec::from_iter((0..100).map(|index| query(&format!("{index}.wild.cluster.local"))));
        let ask_all = |names: &[dns::Message]| {
            let before = node.kernel_replies();
            names.iter().for_each(|name| drop(ask(&quiet, name)));
            node.kernel_replies() - before
        };
        assert_eq!(ask_all(&names[..50]), 0);

        // Our own denials, since they come quicker than CoreDNS's answers.
        (0..6000).for_each(|index| drop(ask(&flooder, &query(&format!("{index}.k8s.local")))));
        let entries = status(&node.server)["entries"].as_u64().unwrap();
        assert!((2000..2200).contains(&entries), "{entries}");
        assert_eq!([ask_all(&names), ask_all(&names)], [50, 100]);

        // More than the ring holds, while nobody reads it.
        node.server.process.signal(Signal::STOP);
        (0..8000).for_each(|index| {
            drop(flooder.send(&dns::encode(&query(&format!("{index}.more.k8s.local")))))
        });
        node.server.process.signal(Signal::CONT);
        testbed::wait::wait_until("our own names", || {
            try_lookup(&quiet, API).is_some_and(|it| it == ["192.0.2.5"])
        });
        assert_eq!(ask_all(&names), 100);
    });
}
