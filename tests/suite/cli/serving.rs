//! The flags of the server.

use testbed::dns::{self, RecordType, ResponseCode};
use testbed::http::get;
use testbed::jail::Jail;
use testbed::namespace::isolated;
use testbed::net::unique_address;
use testbed::process::{Process, Signal};
use testbed::scripted::Scripted;
use testbed::sidecar::{Sidecar, Site};
use testbed::wait::wait_until;

use super::printed;
use crate::site;

const PORTLESS: &str = ". {\nbind $IP\nhosts hosts\n}";

fn start(site: Site, flags: &str) -> Sidecar {
    site.files.write("hosts", "192.0.2.1 a.k8s.local");
    let mut command = site.command();
    command.args(site.expand(flags).split(' ')).args(["--control", "control.sock"]);
    site.start_with(&mut command)
}

#[test]
fn the_flags_of_coredns_in_each_spelling() {
    for (flags, is_quiet) in [
        ("-conf Corefile -dns.port $PORT", false),
        ("--conf=Corefile --dns.port=$PORT --quiet", true),
        ("-conf=Corefile -p $PORT -quiet=false", false),
        ("-p=$PORT -quiet", true),
        ("--p $PORT -quiet=true", true),
    ] {
        let site = site();
        site.write_corefile(PORTLESS);
        let mut server = start(site, flags);
        assert_eq!(server.addresses("a.k8s.local"), ["192.0.2.1"], "{flags}");
        server.process.terminate();
        assert_eq!(server.process.log().contains(" serves "), !is_quiet, "{flags}");
    }
}

#[test]
fn the_pid_file_lasts_as_long_as_the_process() {
    let site = site();
    site.write_corefile(PORTLESS);
    let path = site.files.path("pid");
    let mut server = start(site, "-p $PORT -pidfile pid");
    let expected = format!("{}\n", server.process.pid());
    wait_until("the pid file", || std::fs::read_to_string(&path).is_ok_and(|pid| pid == expected));
    server.process.signal(Signal::INT);
    assert!(server.process.wait_for_exit().success() && !path.exists());

    let flags = server.site.expand("-p $PORT -pidfile absent/pid --control control.sock");
    let mut failed = Process::spawn(server.site.command().args(flags.split(' ')));
    assert_eq!(failed.wait_for_exit().code(), Some(1));
    assert!(failed.log().contains("cannot write the pid file absent/pid"));
}

#[test]
fn serving_flags_stand_in_for_a_corefile() {
    let (site, second) = (site(), unique_address());
    let upstream = Scripted::constant([198, 51, 100, 1].into());
    site.files.write("Corefile", "a flag means that this is not read");
    site.files.write("more", "192.0.2.2 a.k8s.local db.corp.example unlisted.example");
    let flags =
        "--listen $IP:$PORT --hosts hosts --hosts more --zone k8s.local --zone db.* --http $HTTP";
    let server = start(site, &format!("{flags} --listen {second} --upstream {}", upstream.address));
    server.process.wait_for_log(" serves ");

    assert_eq!(server.addresses("a.k8s.local"), ["192.0.2.1", "192.0.2.2"]);
    let reply = dns::tcp(second, &dns::query("db.corp.example", RecordType::A));
    assert_eq!((dns::answers(&reply), reply.answers[0].ttl), (vec!["192.0.2.2".into()], 30));
    assert_eq!(server.rcode("b.k8s.local", RecordType::A), ResponseCode::NXDomain);
    for name in ["db.vendor.example", "unlisted.example", "unlisted.example"] {
        assert_eq!(server.addresses(name), ["198.51.100.1"]);
    }
    assert_eq!(server.metric("coredns_cache_hits_total", &[]), 1.0);
    assert_eq!(["/health", "/ready"].map(|path| get(server.site.http, path).status), [200, 200]);
}

#[test]
#[ignore = "needs ldd namespaces"]
fn with_no_flags_it_serves_the_machines_files() {
    isolated(|| {
        let _upstream = Scripted::start_at("127.0.0.53:53".parse().unwrap(), |it| {
            it.send(&it.address_reply([198, 51, 100, 1].into(), 60))
        });
        let mut site = site();
        site.dns = "127.0.0.1:1053".parse().unwrap();
        site.files.write("etc/resolv.conf", "nameserver 127.0.0.53");
        let ours =
            ["a.k8s.local", "api.internal.prod.example", "kops-controller.internal.prod.example"];
        site.files.write("etc/hosts", format!("192.0.2.1 {} node.example", ours.join(" ")));
        let jail = Jail::new(&site);
        let server = site.start_with(&mut jail.command());
        ours.iter().for_each(|name| assert_eq!(server.addresses(name), ["192.0.2.1"]));
        assert_eq!(server.addresses("node.example"), ["198.51.100.1"]);
        assert!(!dns::is_answering("127.0.0.2:1053".parse().unwrap()));
        server.process.wait_for_log("the rest to /etc/resolv.conf (127.0.0.53:53)");
        let status = printed(jail.command().arg("status").output().unwrap(), 0);
        assert!(status.contains("is ready on 127.0.0.1:1053"), "{status}");
    });
}
