//! Changing the Corefile under a running server.

use std::fs;
use std::net::UdpSocket;
use std::os::unix::fs::symlink;

use testbed::dns::{self, RecordType};
use testbed::net::unique_address;
use testbed::process::Signal;
use testbed::scripted::Scripted;
use testbed::sidecar::{Sidecar, Site};
use testbed::stream::QueryStream;
use testbed::wait::wait_until;

use super::{ADDRESSES, API, HOSTS, serve};

const SUCCEEDED: &str = "sidecar_dns_reloads_total";
const FAILED: &str = "coredns_reload_failed_total";

/// Signals a reload of `corefile`, and waits for `counter` to show how it went.
fn reload(server: &Sidecar, corefile: &str, counter: &str) {
    let before = server.metric(counter, &[]);
    server.site.write_corefile(corefile);
    server.process.signal(Signal::USR1);
    wait_until(counter, || server.metric(counter, &[]) > before);
}

fn block(more: &str) -> String {
    Site::root_block(&format!("hosts hosts k8s.local {{\nttl 30\nreload 1h\n}}\n{more}"))
}

fn version(number: u8) -> String {
    format!("hosts /dev/null test {{\n192.0.2.{number} version.test\n}}")
}

#[test]
fn reloads_lose_no_query_and_keep_the_cache_and_the_counts() {
    let upstream = Scripted::constant([198, 51, 100, 1].into());
    let forward = format!("cache\nforward . {}", upstream.address);
    let server = serve(HOSTS, &forward);
    let streams = [
        QueryStream::expecting(server.site.dns, API, ADDRESSES),
        QueryStream::expecting(server.site.dns, "cached.example", &["198.51.100.1"]),
    ];
    for number in 1..=10 {
        // The number of workers goes up and down too.
        reload(
            &server,
            &block(&format!("{}\nmultisocket {}\n{forward}", version(number), 1 + number % 3)),
            SUCCEEDED,
        );
        assert_eq!(server.addresses("version.test"), [format!("192.0.2.{number}")]);
    }
    let answered: usize = streams.map(QueryStream::finish).iter().sum();
    assert_eq!(upstream.received_for("cached.example.").len(), 1);
    assert_eq!(
        server.metric("coredns_dns_requests_total", &["type=\"A\""]),
        (answered + 10) as f64
    );
}

#[test]
fn a_new_upstream_replaces_the_old_ones_answers_and_metrics() {
    let [old, new] = [1, 2].map(|host| Scripted::constant([198, 51, 100, host].into()));
    let server = serve(HOSTS, &format!("cache\nforward . {}", old.address));
    assert_eq!(server.addresses("a.example"), ["198.51.100.1"]);
    reload(&server, &block(&format!("cache\nforward . {}", new.address)), SUCCEEDED);
    assert_eq!(server.addresses("a.example"), ["198.51.100.2"]);
    let page = || testbed::http::get(server.site.http, "/metrics").body;
    wait_until("the old upstream's series to go", || !page().contains(&old.address.to_string()));
    assert!(page().contains(&new.address.to_string()));
}

#[test]
fn a_reload_keeps_the_records_of_a_file_that_is_gone() {
    let server = serve(HOSTS, "");
    fs::remove_file(server.site.files.path("hosts")).unwrap();
    for interval in ["1h", "2h", "0"] {
        reload(&server, &block("loadbalance").replace("1h", interval), SUCCEEDED);
        assert_eq!(server.addresses(API), ADDRESSES, "reload {interval}");
    }
    // A file that is not watched is read at a reload, and may be caught empty then.
    for (content, expected) in
        [(String::new(), ADDRESSES), (format!("192.0.2.5 {API}"), &["192.0.2.5"])]
    {
        server.site.files.write("hosts", content);
        reload(&server, &block("").replace("1h", "0"), SUCCEEDED);
        assert_eq!(server.addresses(API), expected);
    }
}

#[test]
fn a_bad_corefile_or_a_taken_port_keeps_the_old_configuration() {
    let server = serve(HOSTS, &version(1));
    let stream = QueryStream::expecting(server.site.dns, "version.test", &["192.0.2.1"]);
    reload(&server, &block(&format!("{}\ncahce", version(2))), FAILED);
    server.process.wait_for_log("Corefile:13: unknown directive `cahce`; did you mean `cache`?");
    reload(&server, "", FAILED);

    let taken = unique_address();
    let _holder = UdpSocket::bind(taken).unwrap();
    reload(
        &server,
        &format!("{}.:{} {{\nbind $IP\nhosts hosts\n}}", block(&version(3)), taken.port()),
        FAILED,
    );
    server.process.wait_for_log(&format!("cannot listen on {taken}"));
    stream.finish();
}

#[test]
fn listeners_come_and_go() {
    let server = serve(HOSTS, "");
    let extra = unique_address();
    reload(
        &server,
        &format!("{}.:{} {{\nbind $IP\nhosts hosts\n}}", block(""), extra.port()),
        SUCCEEDED,
    );
    assert_eq!(dns::answers(&dns::tcp(extra, &dns::query(API, RecordType::A))), ADDRESSES);
    assert!(dns::is_answering(extra));
    reload(&server, &block(""), SUCCEEDED);
    wait_until("the ports to be given up", || {
        UdpSocket::bind(extra).is_ok() && std::net::TcpListener::bind(extra).is_ok()
    });
}

#[test]
fn the_reload_directive_follows_configmap_swaps_and_imports() {
    let site = crate::site();
    let corefile = site.expand(&Site::root_block("reload 50ms 10ms\nimport version"));
    let root = site.files.root().to_owned();
    let swap = |number: u8, imported: &str| {
        let folder = root.join(format!("..{number}"));
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("Corefile"), &corefile).unwrap();
        fs::write(folder.join("version"), imported).unwrap();
        symlink(folder, root.join("..data_tmp")).unwrap();
        fs::rename(root.join("..data_tmp"), root.join("..data")).unwrap();
    };
    swap(1, &version(1));
    ["Corefile", "version"]
        .iter()
        .for_each(|name| symlink(format!("..data/{name}"), root.join(name)).unwrap());
    let mut command = site.serve_command();
    let server = site.start_with(&mut command);
    swap(2, &version(2));
    server.wait_for_addresses("version.test", &["192.0.2.2"]);
    swap(3, "nonsense");
    server.process.wait_for_log("version:1: unknown directive");
    swap(4, &version(4));
    server.wait_for_addresses("version.test", &["192.0.2.4"]);
    wait_until("the second reload to be counted", || server.metric(SUCCEEDED, &[]) == 2.0);
    assert_eq!(server.metric(FAILED, &[]), 1.0);
}
