//! Whatever happens to the server, a query that would have passed still does.

use std::time::{Duration, Instant};

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, kill_process, pidfd_getfd, pidfd_open};
use testbed::dns;
use testbed::namespace::isolated;
use testbed::node::network::dns_address;
use testbed::pods::*;
use testbed::process::{Process, Signal, run};
use testbed::steady::SteadyClient;
use testbed::wait::wait_until;

use crate::sidecar;

fn ask_steadily(node: &Node, name: &str) -> SteadyClient {
    SteadyClient::start(&node.pod, &[V4, V6].map(dns_address), name)
}

fn start_beside(node: &Node, control: &str) -> Process {
    let process = Process::spawn(&mut intercepting(&node.server.site, control));
    node.server.site.wait_until_ready(control);
    process
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter strace"]
fn no_query_is_lost_to_a_hang_a_stuck_worker_a_bad_corefile_an_upgrade_or_a_kill() {
    isolated(|| {
        let mut node = Node::start(sidecar());
        let clients = [UNCACHED, WEB].map(|name| ask_steadily(&node, name));
        let go_on = || clients.iter().for_each(|client| client.wait_for_answers(400));

        node.server.process.signal(Signal::STOP);
        go_on();
        node.server.process.signal(Signal::CONT);
        let frozen = freeze_threads(&node.server.process, "dns", usize::MAX);
        go_on();
        drop(frozen);

        write_blocks(&node.server.site, ". {\nforwrad\n}");
        assert!(!node.server.control(&["reload"]).status.success());
        let mut crashing = Process::spawn(&mut intercepting(&node.server.site, "crashing"));
        assert!(!crashing.wait_for_exit().success());
        write_blocks(&node.server.site, DEFAULT);
        assert!(node.server.control(&["reload"]).status.success());

        let mut successor = start_beside(&node, "second");
        go_on();
        node.server.process.terminate();
        go_on();
        successor.kill();
        go_on();
        println!("{:?} answered", clients.map(|client| client.assert_no_failure("all of that")));
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn our_own_names_resolve_throughout_an_upgrade() {
    isolated(|| {
        let mut node = Node::start(sidecar());
        let mut successor = start_beside(&node, "second");
        // Each reply has another subset of the addresses, so a server must make each one.
        let large = query("large.internal.demo.k8s.local");
        let socket = node.client();
        node.server.process.signal(Signal::TERM);
        wait_until("the old server to end", || {
            assert_eq!(ask(&socket, &large).answers.len(), 29);
            node.server.process.exit_status().is_some()
        });
        assert_eq!(ask(&socket, &large).answers.len(), 29);
        successor.terminate();
        assert_eq!(try_lookup(&socket, API).unwrap(), [""; 0], "CoreDNS's answer");
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter strace"]
fn a_server_that_is_stuck_is_handed_no_query_after_a_quarter_of_a_second() {
    isolated(|| {
        let node = Node::start(sidecar());
        let (socket, name) = (node.client(), "other.internal.demo.k8s.local");
        let expect_passing = || {
            // What is handed over after this would wait for ever, however slow the machine.
            let stuck = Instant::now();
            wait_until("the heartbeat's life", || stuck.elapsed() >= Duration::from_millis(250));
            assert_eq!(dns::answers(&ask(&socket, &query(name))), ["192.0.2.84"]);
        };
        node.server.process.signal(Signal::STOP);
        expect_passing();
        node.server.process.signal(Signal::CONT);
        wait_until("our names again", || {
            try_lookup(&socket, "large.internal.demo.k8s.local").is_some_and(|it| !it.is_empty())
        });

        let _frozen = freeze_threads(&node.server.process, "dns", usize::MAX);
        // They stop at their next system call, which is a heartbeat away at most.
        wait_until("the worker to stop", || {
            // An answer that is cut gets no entry, so only the worker can give it.
            let large = query("large.internal.demo.k8s.local");
            let reply = node.pod.run(|| {
                dns::try_udp(dns_address(V4), &dns::encode(&large), Duration::from_millis(100))
            });
            reply.is_ok_and(|reply| dns::decode(&reply).answers.is_empty())
        });
        expect_passing();
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn the_end_of_the_attaching_process_fails_liveness_and_no_query() {
    isolated(|| {
        let node = Node::start(sidecar());
        let client = ask_steadily(&node, WEB);
        let health = || testbed::http::get(node.server.site.http, "/health").status;
        assert_eq!(health(), 200);
        kill_process(
            Pid::from_raw(attacher_of(&node.server.process) as i32).unwrap(),
            Signal::KILL,
        )
        .unwrap();
        wait_until("liveness to fail", || health() != 200);
        client.assert_no_failure("its end");
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter setpriv"]
fn only_a_process_that_reads_no_packet_is_privileged() {
    isolated(|| {
        let node = Node::start(sidecar().setpriv(&as_nobody(&["+dac_override"])));
        node.ask_kernel(&client(&node.add_pod(3), V4), &query(API));
        for thread in node.server.process.threads() {
            let status = std::fs::read_to_string(thread.join("status")).unwrap();
            assert!(
                status.contains("CapPrm:\t0000000000000400") && status.contains("NoNewPrivs:\t1"),
                "{status}"
            );
        }
        let attacher = attacher_of(&node.server.process);
        let status = std::fs::read_to_string(format!("/proc/{attacher}/status")).unwrap();
        assert!(status.contains("CapPrm:\t0000000000203002"), "{status}");
        // A packet socket that is bound to no protocol receives nothing.
        let sockets =
            node.pod.run(|| std::fs::read_to_string("/proc/thread-self/net/packet")).unwrap();
        let protocols =
            Vec::from_iter(sockets.lines().skip(1).map(|it| it.split_whitespace().nth(3).unwrap()));
        assert_eq!(protocols, ["0000"]);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter ss"]
fn the_server_s_socket_in_a_pod_has_a_locked_filter_that_accepts_nothing() {
    isolated(|| {
        let node = Node::start(sidecar());
        let listing =
            run(node.pod.command("ss").args(["--packet", "--all", "--bpf", "--processes"]));
        // One instruction, which returns zero.
        assert!(listing.contains("bpf filter (1):  0x06 0 0 0,"), "{listing}");

        let pid = node.server.process.pid();
        let descriptor = listing.split_once(&format!("pid={pid},fd=")).expect(&listing).1;
        let descriptor = descriptor.split(')').next().unwrap().parse().unwrap();
        let server = pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty()).unwrap();
        let socket = pidfd_getfd(server, descriptor, PidfdGetfdFlags::empty()).unwrap();
        let refusal = socket2::Socket::from(socket).detach_filter().unwrap_err();
        assert_eq!(refusal.kind(), std::io::ErrorKind::PermissionDenied);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn queries_pass_at_once_if_the_service_that_forward_names_cannot_be_read() {
    isolated(|| {
        let kubeconfig = r#"{ "current-context": "a", "contexts": [{ "name": "a", "context": { "cluster": "a", "user": "a" } }],
                "clusters": [{ "name": "a", "cluster": { "server": "http://127.0.0.1:9" } }],
                "users": [{ "name": "a", "user": {} }] }"#;
        let blocks =
            DEFAULT.replace(&format!("forward . {V4}"), "forward . service://kube-system/kube-dns");
        let options = sidecar().blocks(&blocks).file("kubeconfig", kubeconfig);
        let node = Node::start(options.env("KUBECONFIG", "kubeconfig"));
        // A query that the server has held and sent on has another hop limit.
        let (socket, untouched) = (node.client(), Counter::new("untouched", "ip ttl 33"));
        socket.set_ttl(33).unwrap();
        for name in [WEB, "me.test", UNCACHED] {
            assert_eq!(ask(&socket, &query(name)).answers.len(), 1);
        }
        assert_eq!(untouched.packets(), 3);
        assert_eq!(dns::answers(&ask(&socket, &query(API))), ["192.0.2.5"]);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter setpriv"]
fn a_node_where_we_cannot_attach_is_ready_says_why_and_works_as_without_us() {
    isolated(|| {
        let node = BareNode::start();
        for (options, folder, cause) in [
            (
                "--bounding-set=-sys_admin",
                "/run/netns",
                "capabilities SYS_ADMIN, NET_ADMIN and NET_RAW",
            ),
            ("--bounding-set=-net_raw", "/run/netns", "it takes the capability NET_RAW"),
            ("--nnp", "/run/none", "cannot read /run/none"),
        ] {
            let server = sidecar().flags(["--netns-dir", folder]).setpriv(options).start();
            let trouble = status(&server)["trouble"].to_string();
            assert!(trouble.contains(cause), "{trouble}");
            server.process.wait_for_log(cause);
            assert_eq!(testbed::http::get(server.site.http, "/ready").status, 200);
            assert_eq!(server.metric("sidecar_dns_kernel_cache_pods", &[]), 0.0);
            assert_eq!(dns::answers(&ask(&client(&node.pod, V4), &query(WEB))), ["192.0.2.80"]);
        }
    });
}
