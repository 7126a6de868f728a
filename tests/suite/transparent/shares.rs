//! A pod that floods uses up only its own share.

use testbed::dns;
use testbed::namespace::isolated;
use testbed::pods::*;
use testbed::process::Signal;
use testbed::wait::{PATIENCE, wait_for};

use crate::sidecar;

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_flood_of_new_names_costs_no_other_pod_an_entry() {
    isolated(|| {
        // The least room there is: 4,096 entries.
        let node = Node::start(sidecar().blocks(&format!(
            ". {{\nbind {V4}\nhosts hosts k8s.local\ncache 600 {{\nsuccess 1024\ndenial 1024\n}}\nforward . {V4}\n}}"
        )));
        let (quiet, flooder) = (node.client(), client(&node.add_pod(3), V4));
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
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_pod_that_fills_its_share_of_the_ring_leaves_room_for_another_pod_s_query() {
    isolated(|| {
        let node = Node::start(sidecar());
        let (quiet, flooder) = (node.client(), client(&node.add_pod(3), V4));
        deny("veth3");
        // More than the ring's 512 KiB. The small ones fill the gap that the large ones leave.
        let small = dns::encode(&query("a.internal.demo.k8s.local"));
        let large = [&small[..], &[0; 400]].concat();
        let flood = [vec![&large; 1200], vec![&small; 10]].concat();

        // All of it must happen while nobody reads the ring, and within the heartbeat's 200 ms.
        let (reply, overflow) = wait_for("a flood that is quick enough", PATIENCE, || {
            node.server.control(&["flush"]);
            let counts = || ["no_heartbeat", "ring_full"].map(|it| given_up(&node.server, it));
            let before = counts();
            node.server.process.signal(Signal::STOP);
            flood.iter().for_each(|packet| drop(flooder.send(packet)));
            send(&quiet, &query(API));
            node.server.process.signal(Signal::CONT);
            let (reply, after) = (receive(&quiet), counts());
            (after[0] == before[0]).then_some((reply, after[1] - before[1]))
        });
        assert!(overflow > 0, "the flood was too small");
        assert_eq!(dns::answers(&reply), ["192.0.2.5"]);
    });
}
