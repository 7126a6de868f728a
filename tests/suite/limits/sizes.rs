//! Inputs whose cost once grew faster than their size. The server has little memory, so such growth ends it.

use std::fs;

use testbed::dns::{RecordType, ResponseCode};
use testbed::process::Signal;
use testbed::sidecar::Sidecar;
use testbed::wait::wait_until;

use super::{HOSTS, LITTLE, Memory, assert_serving, capped, corefile};

fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(|number| line(number) + "\n").collect()
}

fn reload(server: &Sidecar, corefile: &str, outcome: &str) {
    let seen = server.process.log().len();
    server.site.write_corefile(corefile);
    server.process.signal(Signal::USR1);
    wait_until(outcome, || server.process.log()[seen..].contains(outcome));
    assert_serving(server);
}

#[test]
#[ignore = "needs prlimit"]
fn names_of_many_labels_cost_what_their_text_does() {
    let (server, deep) = (capped(LITTLE, 256, ""), "a.".repeat(115));
    server
        .site
        .files
        .replace("hosts", lines(10_000, |n| format!("192.0.2.9 {deep}n{n}.test")) + HOSTS);
    server.wait_for_addresses(&format!("{deep}n9999.test"), &["192.0.2.9"]);
    let zone = lines(10_000, |n| format!("{deep}n{n} TXT x"));
    server.site.files.write("db", format!("@ SOA ns admin 1 1 1 1 1\n{zone}"));
    reload(&server, &corefile("file db zone"), "reloaded the Corefile");
    for zone in ["test", "zone"] {
        assert_eq!(server.rcode(&format!("a.a.n7.{zone}"), RecordType::A), ResponseCode::NoError);
        assert_eq!(server.rcode(&format!("b.a.n7.{zone}"), RecordType::A), ResponseCode::NXDomain);
    }
}

#[test]
#[ignore = "needs prlimit"]
fn a_large_zone_is_edited_in_little_memory_and_files_share_a_thread() {
    let server = capped(LITTLE, 256, "");
    let threads = || {
        let names =
            server.process.threads().filter_map(|it| fs::read_to_string(it.join("comm")).ok());
        names.filter(|name| !name.starts_with("control")).count()
    };
    // A thread has its parent's name until it first runs, so each must have done some work.
    server.site.files.replace("hosts", format!("192.0.2.9 new.test\n{HOSTS}"));
    server.wait_for_addresses("new.test", &["192.0.2.9"]);
    let before = threads();
    let write = |file: &str, count: u32, host: u8| {
        let zone = format!("@ SOA ns admin 1 1 1 1 1\n$GENERATE 1-{count} h$ A 192.0.2.{host}\n");
        server.site.files.replace(file, zone);
    };
    (0..50).for_each(|n| write(&format!("db{n}"), if n == 0 { 30_000 } else { 1 }, 1));
    reload(&server, &corefile(&lines(50, |n| format!("file db{n} z{n}"))), "reloaded the Corefile");
    for host in 2..5 {
        write("db0", 30_000 - u32::from(host), host);
        server.wait_for_addresses("h1.z0", &[&format!("192.0.2.{host}")]);
    }
    write("db49", 1, 9);
    server.wait_for_addresses("h1.z49", &["192.0.2.9"]);
    wait_until("no more threads", || threads() <= before);
}

#[test]
#[ignore = "needs prlimit"]
fn patterns_and_zone_lists_are_served_or_refused_at_their_limits() {
    let server = capped(Memory(128), 256, "");
    let reverse = |count: usize| {
        lines(count, |n| format!("10.{}.{}.0/25", n / 256, n % 256)).replace('\n', " ")
    };
    let (patterns, zones) =
        ("32 MiB for all its regular expressions", "past the limit of 100000 zones");
    let names = lines(3000, |n| format!("z{n}")).replace('\n', " ");
    let block = |keys: &str, directives: &str| {
        let keys = keys.replace(' ', ":$PORT ");
        corefile("") + &format!("{keys} {{\nbind $IP\nprometheus $HTTP\n{directives}\n}}")
    };
    for (text, outcome) in [
        (corefile(&"rewrite name regex (a{100}){100} b\n".repeat(200)), patterns),
        (corefile(&format!("rewrite name regex {} b", "(a)".repeat(3000))), patterns),
        (
            corefile(&lines(2000, |n| {
                format!(r"rewrite name regex (.*)\.z{n}\.example {{1}}.test")
            })),
            "reloaded",
        ),
        (block(&reverse(20_000), "whoami"), zones),
        (corefile(&format!("hosts hosts {}", reverse(20_000))), zones),
        (corefile(&format!("file db {}", reverse(8))), "past the limit of 1000 zones from files"),
        (block(&names, &"template IN A\n".repeat(100)), zones),
        (corefile(&format!("hosts hosts {0}\ntemplate IN A {0}", reverse(200))), "reloaded"),
        (block(&names, "cache\nhosts hosts\ntemplate IN A\nforward . 127.0.0.1:1"), "reloaded"),
    ] {
        reload(&server, &text, outcome);
    }
}
