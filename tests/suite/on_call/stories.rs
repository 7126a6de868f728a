//! The stories of docs/troubleshooting.md, from the symptom to the cause. Each runs the page's commands, and
//! writes what they print to `target/tmp/stories`. `node::on_call` goes on from an address to a pod's name.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use testbed::coredns::CoreDns;
use testbed::namespace::{add_address, cover, isolated};
use testbed::node::network::dns_address;
use testbed::node::pod::Pod;
use testbed::process::run;
use testbed::sidecar::Site;

use super::*;

const SERVER: &str = "192.0.2.53";
/// CoreDNS.
const GENERAL: &str = "192.0.2.10";
/// It is asked for `corp.example`.
const CORPORATE: &str = "192.0.2.20";
const ZONE: &str =
    "@ 30 SOA ns admin 1 60 60 60 30\nwww 30 A 192.0.2.80\nweb.shop.svc 30 A 192.0.2.81\n";

struct Story {
    server: Sidecar,
    pods: [Pod; 2],
    transcript: File,
    _upstreams: (CoreDns, Scripted),
}

impl Story {
    fn start(name: &str, corporate: impl Fn(&Exchange) + Send + Sync + 'static) -> Self {
        [SERVER, GENERAL, CORPORATE].into_iter().for_each(add_address);
        let site = Site { dns: dns_address(SERVER), ..crate::site() };
        let zone = site.files.write("zone", ZONE);
        let coredns = CoreDns::start(&format!(
            "example.com cluster.local {{\nbind {GENERAL}\nfile {} {{\nreload 0\n}}\n}}",
            zone.display()
        ));
        let corporate = Scripted::start_at(dns_address(CORPORATE), corporate);
        let server = site
            .start_block(&format!("cache\nforward corp.example {CORPORATE}\nforward . {GENERAL}"));
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stories");
        fs::create_dir_all(&folder).unwrap();
        Self {
            server,
            pods: [Pod::behind_veth("veth0", 17), Pod::behind_veth("veth1", 18)],
            transcript: File::create(folder.join(name)).unwrap(),
            _upstreams: (coredns, corporate),
        }
    }

    fn socket(&self, pod: usize) -> UdpSocket {
        self.pods[pod].run(|| dns::udp_socket(dns_address(SERVER), PATIENCE)).unwrap()
    }

    /// Repeats `traffic` while the command runs. The page must give the same command.
    fn run(&self, line: &str, mut traffic: impl FnMut()) -> String {
        let page = crate::docs::page("troubleshooting.md");
        let has = |target| page.contains(&format!("$ kubectl sidecar-dns {line}{target}\n"));
        assert!(has("") || has(" --node node-1"), "the page lacks {line}");
        let mut command = Process::spawn(&mut subcommand(&self.server, line));
        wait_until(line, || {
            traffic();
            command.exit_status().is_some()
        });
        writeln!(&self.transcript, "$ sidecar-dns {line}\n{}", command.log()).unwrap();
        command.log()
    }
}

/// The words of each row of the table that has `head` as a column.
#[track_caller]
fn table<'a>(output: &'a str, head: &str) -> Vec<Vec<&'a str>> {
    let is_head = |line: &str| line.split("  ").any(|cell| cell.trim() == head);
    let rows = output.lines().skip_while(|line| !is_head(line)).skip(1);
    let rows = rows.take_while(|row| !row.is_empty()).map(|row| row.split_whitespace().collect());
    let rows: Vec<_> = rows.collect();
    assert!(!rows.is_empty(), "no {head} in {output}");
    rows
}

/// The client or name that leads a table of `top`.
#[track_caller]
fn leader<'a>(output: &'a str, head: &str) -> &'a str {
    table(output, head)[0][7]
}

/// A name that no cache holds.
fn corporate_name() -> String {
    static LAST: AtomicU32 = AtomicU32::new(0);
    format!("db{}.corp.example", LAST.fetch_add(1, Ordering::Relaxed))
}

fn upstream_states(status: &str) -> Vec<String> {
    table(status, "UPSTREAM").iter().map(|row| row[..2].join(" ")).collect()
}

#[test]
#[ignore = "needs root namespaces coredns"]
fn slow_dns_is_traced_to_an_upstream() {
    isolated(|| {
        let story = Story::start("slow", |exchange| {
            exchange.send_after(SLOW, exchange.address_reply([192, 0, 2, 82].into(), 30))
        });
        let socket = story.socket(0);
        let traffic = || {
            [corporate_name(), "www.example.com".into()]
                .iter()
                .for_each(|it| drop(ask(&socket, it)))
        };
        let start = Instant::now();
        traffic();
        assert!(start.elapsed() >= SLOW);

        let top = story.run("top --for 3", traffic);
        assert!(leader(&top, "SLOWEST NAME").ends_with(".corp.example"), "{top}");
        let tail = story.run("tail --slower-than 500ms --for 3", traffic);
        assert_eq!(table(&tail, "UPSTREAM")[0][4..6], ["forward", "192.0.2.20:53"]);
        let status = story.run("status", || {});
        assert_eq!(upstream_states(&status), ["192.0.2.20:53 slow", "192.0.2.10:53 healthy"]);
    });
}

#[test]
#[ignore = "needs root namespaces coredns"]
fn a_noisy_pod_and_its_name_are_found() {
    isolated(|| {
        let story = Story::start("noisy", by_label);
        let (noisy, quiet) = (story.socket(0), story.socket(1));
        let wanted = "redis.shop.svc.cluster.local";
        let traffic = || {
            (0..100).for_each(|_| drop(ask(&noisy, wanted)));
            ask(&quiet, "www.example.com");
        };
        (0..30).for_each(|_| traffic());
        assert!(story.server.metric("coredns_dns_requests_total", &[]) > 3000.0);

        let top = story.run("top --for 3", traffic);
        let address = leader(&top, "CLIENT");
        assert_eq!(address, noisy.local_addr().unwrap().ip().to_string());
        assert_eq!([leader(&top, "NAME"), leader(&top, "FAILING NAME")], [wanted; 2]);
        let tail = story.run(&format!("tail --client {address} --for 1"), traffic);
        for row in table(&tail, "CLIENT").iter().filter(|row| row[0] != "dropped") {
            assert_eq!([row[1], row[3], row[8]], [address, "NXDOMAIN", wanted]);
        }
    });
}

#[test]
#[ignore = "needs root namespaces coredns"]
fn failures_are_traced_to_an_upstream() {
    isolated(|| {
        let story = Story::start("failing", |it| it.send(&it.reply(ResponseCode::ServFail)));
        let socket = story.socket(0);
        let traffic = || {
            let code = |name: &str| ask(&socket, name).metadata.response_code;
            let codes = [code(&corporate_name()), code("www.example.com")];
            assert_eq!(codes, [ResponseCode::ServFail, ResponseCode::NoError]);
        };
        (0..3).for_each(|_| traffic());

        let tail = story.run("tail --rcode SERVFAIL --for 1", traffic);
        assert!(table(&tail, "UPSTREAM").iter().all(|row| row[5] == "192.0.2.20:53"), "{tail}");
        let status = story.run("status", || {});
        assert_eq!(upstream_states(&status), ["192.0.2.20:53 failing", "192.0.2.10:53 healthy"]);
        assert_eq!(table(&status, "UPSTREAM")[0][2], "Corefile:7");
        story.server.process.wait_for_log("upstream 192.0.2.20:53 is failing: its last 3 replies");
    });
}

#[test]
#[ignore = "needs root namespaces coredns nsenter getent"]
fn denials_are_traced_to_ndots() {
    isolated(|| {
        let story = Story::start("ndots", by_label);
        let search = "shop.svc.cluster.local svc.cluster.local cluster.local";
        let set_ndots = |ndots: u8| {
            let content = format!("nameserver {SERVER}\nsearch {search}\noptions ndots:{ndots}\n");
            cover("/etc/resolv.conf", &content);
        };
        let look_up = || {
            let found = run(story.pods[0].command("getent").args([
                "-s",
                "dns",
                "ahosts",
                "www.example.com",
            ]));
            assert!(found.contains("192.0.2.80"), "{found}");
        };
        set_ndots(5);
        let top = story.run("top --for 2", look_up);
        let mut denied: Vec<_> = table(&top, "FAILING NAME").iter().map(|row| row[7]).collect();
        denied.sort_by_key(|name| std::cmp::Reverse(name.len()));
        assert_eq!(
            denied,
            Vec::from_iter(search.split(' ').map(|it| format!("www.example.com.{it}")))
        );
        let tail = story.run("tail --name cluster.local --rcode NXDOMAIN --for 1", look_up);
        assert_eq!(table(&tail, "CLIENT")[0][1], leader(&top, "CLIENT"));

        set_ndots(2);
        let cured = story.run("top --for 2", look_up);
        assert!(
            leader(&cured, "NAME") == "www.example.com" && !cured.contains("FAILING"),
            "{cured}"
        );
    });
}
