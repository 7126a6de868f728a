//! The kernel's replies follow sources, flushes, reloads and time.

use std::time::Instant;

use testbed::dns;
use testbed::namespace::isolated;
use testbed::pods::*;
use testbed::process::Signal;
use testbed::wait::wait_until;

use super::{LAG, start};

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_changed_source_a_reload_or_a_flush_ends_the_entry() {
    isolated(|| {
        let node = start(&format!("file zone zone.test\n{PLAIN}"));
        let socket = client(&node.pod, LOCAL_IP);
        let (site, files) = (&node.server.site, &node.server.site.files);
        let expect = |name: &str, address: &str, change: &dyn Fn()| {
            node.ask_kernel(&socket, &query(name));
            change();
            node.server.wait_for_addresses(name, &[address]);
            std::thread::sleep(LAG);
            assert_eq!(dns::answers(&ask(&socket, &query(name))), [address]);
            assert_eq!(dns::answers(&node.ask_kernel(&socket, &query(name))), [address]);
        };
        expect(API, "192.0.2.6", &|| files.replace("hosts", hosts("192.0.2.6")));
        expect("www.zone.test", "192.0.2.81", &|| {
            files.replace("zone", "@ 60 SOA ns admin 2 60 60 60 60\nwww 60 A 192.0.2.81\n");
        });
        expect(API, "192.0.2.101", &|| {
            write_directives(site, &format!("rewrite name {API} long.example.org\n{PLAIN}"));
            node.server.process.signal(Signal::HUP);
        });

        let misses = || node.server.metric("coredns_cache_misses_total", &[]);
        let before = misses();
        assert!(node.server.control(&["flush", "example.org"]).status.success());
        ask(&socket, &query(API));
        assert_eq!(misses(), before + 1.0);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_ttl_counts_down_and_the_entry_ends_with_it() {
    isolated(|| {
        let node = start(PLAIN);
        let (socket, query) = (client(&node.pod, LOCAL_IP), query("four.example.org"));
        ask(&socket, &query);
        let (stored, mut from_kernel) = (Instant::now(), Vec::new());
        wait_until("the name to be fetched again", || {
            let (before, age) = (node.kernel_replies(), stored.elapsed().as_secs() as u32);
            let ttl = ask(&socket, &query).answers[0].ttl;
            let is_new = node.server.metric("coredns_cache_misses_total", &[]) > 1.0;
            assert!(is_new || ttl + age <= 4, "a TTL of {ttl} after {age} s");
            from_kernel.extend((node.kernel_replies() > before).then_some(ttl));
            is_new
        });
        from_kernel.dedup();
        assert!(from_kernel.len() > 1, "{from_kernel:?}");
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn prefetch_still_sees_what_is_popular() {
    isolated(|| {
        let node = start("cache {\nprefetch 3 1m 50%\n}\nforward . 198.51.100.10");
        let (socket, query) = (client(&node.pod, LOCAL_IP), query("four.example.org"));
        node.ask_kernel(&socket, &query);
        wait_until("two prefetches", || {
            ask(&socket, &query);
            node.server.metric("coredns_cache_prefetch_total", &[]) >= 2.0
        });
        assert_eq!(node.server.metric("coredns_cache_misses_total", &[]), 1.0);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_name_that_the_kernel_answers_is_not_evicted_as_unused() {
    isolated(|| {
        let node = start("cache {\nsuccess 1024\n}\nforward . 198.51.100.10");
        let (socket, busy) = (client(&node.pod, LOCAL_IP), query("long.example.org"));
        node.ask_kernel(&socket, &busy);
        for index in 0..6000 {
            ask(&socket, &query(&format!("{index}.wild.example.org")));
            ask(&socket, &busy);
        }
        assert!(node.server.metric("coredns_cache_evictions_total", &[]) > 4000.0);
        assert_eq!(node.server.metric("coredns_cache_misses_total", &[]), 6001.0);
    });
}
