//! What real resolvers and awkward clients need.

use std::io::Write;
use std::net::{Shutdown, SocketAddr};
use std::path::Path;
use std::process::Command;

use testbed::dns::{self, RecordType, ResponseCode, framed};
use testbed::namespace::{add_address, cover, isolated};
use testbed::peers::Peer;
use testbed::process::{command, run};
use testbed::scripted::Scripted;
use testbed::wait::{PATIENCE, wait_for};

use super::strict_clients::{NAMES, serve_each_kind};
use super::{ADDRESSES, API, HOSTS, serve};

/// Builds a lookup program with `build`, and runs it as a pod would, with `ndots:5` and a search list.
fn resolves_in_a_pod(build: impl FnOnce(&Path, &Path) -> Command) {
    isolated(|| {
        let upstream = Peer::unbound(&[], None);
        let mut site = crate::site();
        site.dns = ([127, 0, 0, 1], 53).into();
        site.files.write("hosts", format!("{HOSTS}192.0.2.9 api.internal.prod.example\n2001:db8::9 api.internal.prod.example\n"));
        let folder = testbed::scratch::Scratch::default();
        let program = folder.path("lookup");
        run(&mut build(
            &Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/serving/resolvers"),
            &program,
        ));
        let server = site.start_block(&format!(
            "log\nhosts hosts k8s.local api.internal.*\nforward . {}",
            upstream.address
        ));
        cover("/etc/nsswitch.conf", "hosts: files dns\n");
        cover(
            "/etc/resolv.conf",
            "nameserver 127.0.0.1\nsearch default.svc.example.test svc.example.test example.test\noptions ndots:5\n",
        );

        // The first has no IPv6 address. NXDOMAIN for that would make musl drop the others too.
        for (name, expected) in
            [(API, ADDRESSES), ("api.internal.prod.example", &["192.0.2.9", "2001:db8::9"])]
        {
            let output = run(Command::new(&program).arg(name));
            let mut addresses: Vec<_> = output.lines().collect();
            addresses.sort();
            assert_eq!(addresses, expected);
            server.process.wait_for_log(&format!("{name}.default.svc.example.test."));
        }

        let address = server.site.dns;
        drop(server);
        let _servers = serve_each_kind(Some(address));
        for name in NAMES {
            assert_eq!(
                run(Command::new(&program).arg(format!("{name}."))),
                "127.0.0.1\n",
                "{name}"
            );
        }
    });
}

fn c_compiler(name: &str, sources: &Path, program: &Path) -> Command {
    let mut compiler = command(name);
    compiler.args(["-Wall", "-Wextra", "-Werror", "-o"]).arg(program).arg(sources.join("lookup.c"));
    compiler
}

#[test]
#[ignore = "needs cc unbound nsd namespaces"]
fn glibc_walks_its_search_list() {
    resolves_in_a_pod(|sources, program| c_compiler("cc", sources, program));
}

#[test]
#[ignore = "needs musl-gcc unbound nsd namespaces"]
fn musl_walks_its_search_list() {
    resolves_in_a_pod(|sources, program| c_compiler("musl-gcc", sources, program));
}

#[test]
#[ignore = "needs go unbound nsd namespaces"]
fn go_walks_its_search_list() {
    resolves_in_a_pod(|sources, program| {
        let go = || {
            let mut go = command("go");
            go.current_dir(sources).env("CGO_ENABLED", "0").env("GOTOOLCHAIN", "local");
            go.env("GOCACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("go"));
            go
        };
        run(go().args(["vet", "lookup.go"]));
        let mut build = go();
        build.args(["build", "-o"]).arg(program).arg("lookup.go");
        build
    });
}

#[test]
fn a_large_answer_is_cut_to_whole_records_and_comes_whole_over_tcp() {
    let server =
        serve((1..=60).map(|host| format!("192.0.2.{host} {API}\n")).collect::<String>(), "");
    let query = dns::query(API, RecordType::A);
    for (query, limit) in [
        (query.clone(), 512),
        (dns::with_edns(query.clone(), 100, false), 512),
        (dns::with_edns(query.clone(), 800, false), 800),
    ] {
        let packet = dns::try_udp(server.site.dns, &dns::encode(&query), PATIENCE).unwrap();
        assert!(
            (limit - 15..=limit).contains(&packet.len()),
            "{} bytes for a limit of {limit}",
            packet.len()
        );
        let reply = dns::decode(&packet);
        assert!(reply.metadata.truncation);
        assert_eq!(reply.edns.is_some(), query.edns.is_some());
    }
    for reply in [
        dns::tcp(server.site.dns, &query),
        dns::udp(server.site.dns, &dns::with_edns(query, 1232, false)),
    ] {
        assert_eq!((reply.answers.len(), reply.metadata.truncation), (60, false));
    }
}

/// A connected socket hears only the address that it asked.
#[test]
#[ignore = "needs namespaces"]
fn replies_come_from_the_address_that_was_asked() {
    isolated(|| {
        add_address("2001:db8::53/128");
        let upstream = Scripted::constant([198, 51, 100, 1].into());
        for (bind, asked) in [
            ("", &["127.0.0.2", "::1", "2001:db8::53"][..]),
            ("bind 0.0.0.0", &["127.0.0.2", "127.0.0.3"]),
        ] {
            let site = crate::site();
            site.files.write("hosts", HOSTS);
            let server = site.start(&format!(
                ".:$PORT {{\n{bind}\nhosts hosts k8s.local\nforward . {}\n}}",
                upstream.address
            ));
            for ip in asked {
                let address = SocketAddr::new(ip.parse().unwrap(), server.site.dns.port());
                let socket = std::net::UdpSocket::bind(if address.is_ipv4() {
                    "127.0.0.1:0"
                } else {
                    "[::1]:0"
                })
                .unwrap();
                socket.connect(address).unwrap();
                socket.set_read_timeout(Some(PATIENCE)).unwrap();
                for (name, expected) in [(API, ADDRESSES), ("forwarded.example", &["198.51.100.1"])]
                {
                    socket.send(&dns::encode(&dns::query(name, RecordType::A))).unwrap();
                    assert_eq!(
                        dns::answers(&dns::decode(&dns::receive(&socket).unwrap())),
                        expected,
                        "{name} at {ip}"
                    );
                }
                assert_eq!(
                    dns::answers(&dns::tcp(address, &dns::query(API, RecordType::A))),
                    ADDRESSES
                );
            }
        }
    });
}

#[test]
fn a_slow_query_does_not_hold_up_the_next_on_its_connection() {
    let upstream = Scripted::silent();
    let server = serve(HOSTS, &format!("forward . {} {{\nread_timeout 1m\n}}", upstream.address));
    let mut stream = dns::connect(server.site.dns);
    stream.write_all(&[framed("slow.example"), framed(API)].concat()).unwrap();
    // A client may close its own side and still await replies.
    stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!(dns::answers(&dns::decode(&dns::read_frame(&mut stream).unwrap())), ADDRESSES);

    let slow =
        wait_for("the slow query", PATIENCE, || upstream.received_for("slow.example.").pop());
    slow.send(&slow.address_reply([198, 51, 100, 1].into(), 60));
    assert_eq!(
        dns::answers(&dns::decode(&dns::read_frame(&mut stream).unwrap())),
        ["198.51.100.1"]
    );
    assert!(dns::read_frame(&mut stream).is_err(), "the server closes its side too");
}

#[test]
fn queries_may_come_in_any_pieces() {
    let server = serve(HOSTS, "");
    let mut stream = dns::connect(server.site.dns);
    stream.set_nodelay(true).unwrap();
    let bytes = [framed(API), framed("absent.k8s.local")].concat().repeat(200);
    bytes.chunks(7).for_each(|piece| stream.write_all(piece).unwrap());
    for expected in [ResponseCode::NoError, ResponseCode::NXDomain].repeat(200) {
        assert_eq!(
            dns::decode(&dns::read_frame(&mut stream).unwrap()).metadata.response_code,
            expected
        );
    }
}
