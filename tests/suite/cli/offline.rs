//! What needs no running server: `check`, `config`, `stub`, `-version` and `-plugins`.

use serde_json::json;
use testbed::scripted::Scripted;

use super::{assert_fails, invoke, parsed, printed};
use crate::log_text::WOULD_LOOP;
use crate::site;

const FAULTY: &str = "\
. {
    forwrad . 192.0.2.1
    kubernetes cluster.local
}
a {
    hosts hosts
    forward . 192.0.2.1
}
";

#[test]
fn check_shows_every_problem_with_its_line() {
    let site = site();
    site.files.write("faulty", FAULTY);
    site.files.write("hosts", "");
    let text = printed(invoke(&site, "check -conf faulty"), 1);
    let lines: Vec<_> = text.lines().collect();
    let heads = [
        "faulty:2: error: unknown directive `forwrad`; did you mean `forward`?",
        "    2 |     forwrad . 192.0.2.1",
        "faulty:3: error: `kubernetes` is a CoreDNS plugin that sidecar-dns does not have: leave",
        "    3 |     kubernetes cluster.local",
        "faulty:7: warning: nothing can reach this `forward`",
        "    7 |     forward . 192.0.2.1",
        "faulty: 2 errors, 1 warning",
    ];
    assert!(
        lines.len() == 7 && lines.iter().zip(heads).all(|(line, head)| line.starts_with(head)),
        "{text}"
    );

    let report = parsed(invoke(&site, "check --conf=faulty --json"), 1);
    let problems = report["problems"].as_array().unwrap();
    let places: Vec<_> =
        problems.iter().map(|it| json!([it["severity"], it["file"], it["line"]])).collect();
    assert_eq!(
        json!([report["valid"], places]),
        json!([false, [["error", "faulty", 2], ["error", "faulty", 3], ["warning", "faulty", 7]]])
    );
}

#[test]
fn check_binds_nothing_and_reads_the_hosts_file() {
    let site = site();
    let _holds_the_port = Scripted::start_at(site.dns, |_| {});
    site.write_corefile(".:$PORT {\nbind $IP\nhosts hosts\n}");
    site.files.write("hosts", "192.0.2.1 a\n");
    assert_eq!(printed(invoke(&site, "check"), 0), "Corefile: valid, 0 warnings\n");
    assert_eq!(parsed(invoke(&site, "check --json"), 0), json!({ "valid": true, "problems": [] }));
    site.files.write("hosts", "192.0.2.1 a\n192.0.2.300 b\n");
    let text = printed(invoke(&site, "check"), 0);
    assert!(text.starts_with("Corefile:3: warning: hosts:2: entry skipped"), "{text}");
}

#[test]
fn check_sees_no_loop_in_forwarding_to_an_intercepted_address() {
    let site = site();
    site.write_corefile(".:53 {\nbind 192.0.2.10\nforward . 192.0.2.10\n}");
    let check = |ip: &str| printed(invoke(&site, &format!("check --intercept {ip}")), 0);
    assert_eq!(check("192.0.2.10"), "Corefile: valid, 0 warnings\n");
    let warning = format!("192.0.2.10:53 is this block's own address, so queries {WOULD_LOOP}");
    assert!(check("192.0.2.11").contains(&warning));
}

#[test]
fn check_fails_on_what_would_stop_a_start() {
    let site = site();
    let text = printed(invoke(&site, "check"), 1);
    assert!(text.starts_with("Corefile: error: cannot read the Corefile"), "{text}");

    site.write_corefile(". {\nhosts\n}\n.:54 {\nhosts\n}");
    printed(invoke(&site, "check"), 0);
    assert!(printed(invoke(&site, "check -dns.port 54"), 1).contains("already served"));

    site.write_corefile(". {\nhosts\nhealth :53\n}");
    let text = printed(invoke(&site, "check"), 1);
    assert!(text.starts_with("Corefile:3: error: cannot serve HTTP on [::]:53"), "{text}");

    site.write_corefile(". {\nforward . tls://192.0.2.1\n}");
    let empty = site.files.write("empty/ca.pem", "");
    let mut check = site.command();
    check.arg("check").env("SSL_CERT_FILE", empty).env_remove("SSL_CERT_DIR");
    assert!(printed(check.output().unwrap(), 1).starts_with("Corefile:2: error: "));
}

#[test]
fn check_escapes_what_it_quotes() {
    let site = site();
    site.write_corefile(". {\n\x1b[2Jhosts\n}");
    let text = printed(invoke(&site, "check"), 1);
    assert!(!text.contains('\x1b') && text.contains(r"\u{1b}[2Jhosts"), "{text:?}");
}

#[test]
fn config_prints_a_corefile_that_serves() {
    let (site, upstream) = (site(), Scripted::constant([198, 51, 100, 1].into()));
    let hosts = "my \"hosts\" #1";
    site.files.write(hosts, "192.0.2.1 a.k8s.local");
    let flags = site.expand(&format!("config --listen $IP:$PORT --upstream {}", upstream.address));
    let output = site.command().args(flags.split(' ')).args(["--hosts", hosts]).output().unwrap();
    let server = site.start(&printed(output, 0));
    assert_eq!(server.addresses("a.k8s.local"), ["192.0.2.1"]);
    assert_eq!(server.addresses("www.example"), ["198.51.100.1"]);
    assert_eq!(printed(invoke(&server.site, "check"), 0), "Corefile: valid, 0 warnings\n");
}

#[test]
fn config_spells_out_each_flag() {
    let site = site();
    let defaults = printed(invoke(&site, "config"), 0);
    assert!(
        crate::docs::page("command-line.md").contains(&defaults),
        "the manual lacks\n{defaults}"
    );
    for (flags, part) in [
        ("--listen ::1 --listen 127.0.0.2", ".:1053 {\n    bind ::1 127.0.0.2\n"),
        ("--listen :53 --listen 127.0.0.1:54", "}\n.:54 {\n    bind 127.0.0.1\n"),
        ("--hosts a --hosts b --zone z --zone p.*", "hosts b z p.* {"),
        ("--upstream tls://192.0.2.1 --upstream ./r", "forward . tls://192.0.2.1 ./r\n"),
        ("--kubernetes --zone z", "    endpoints z\n"),
        ("--kubeconfig k", " {\n        kubeconfig k\n    }"),
        ("--cluster demo.k8s.local", " {\n        cluster demo.k8s.local\n    }"),
        ("--http :80", "health [::]:80\n    ready [::]:80\n    prometheus [::]:80\n"),
    ] {
        let corefile = printed(invoke(&site, &format!("config {flags}")), 0);
        assert!(corefile.contains(part), "{flags}: {corefile}");
    }
}

#[test]
fn stub_prints_a_block() {
    let site = site();
    let stub =
        |flags| printed(invoke(&site, &format!("stub --cluster Demo.k8s.local. {flags}")), 0);
    assert_eq!(
        stub("--to 127.0.0.1:1053 --to ::1"),
        "internal.demo.k8s.local {\n    errors\n    forward . 127.0.0.1:1053 [::1]:53\n}\n"
    );
    assert!(stub("--to ::1 --for nodelocal").contains("\n    bind 169.254.20.10\n"));
    assert!(
        stub("--to ::1 --for nodelocal --nodelocal-address fd00::1").contains("bind fd00::1\n")
    );
    for advice in ["--nodelocal-address once for each address", "fd00:90de:d95::1"] {
        assert!(stub("--to ::1 --for nodelocal").contains(advice));
    }
    let both = "--nodelocal-address 169.254.20.10 --nodelocal-address 10.96.0.10";
    assert_eq!(
        stub(&format!("--to ::1 --for nodelocal {both}")),
        "internal.demo.k8s.local {\n    errors\n    bind 169.254.20.10 10.96.0.10\n    \
         forward . [::1]:53\n}\n"
    );
}

#[test]
fn version_and_plugins_take_one_dash_or_two() {
    let site = site();
    for dashes in ["-", "--"] {
        let version = printed(invoke(&site, &format!("{dashes}version")), 0);
        assert_eq!(version, concat!("sidecar-dns ", env!("CARGO_PKG_VERSION"), "\n"));
        let plugins = printed(invoke(&site, &format!("{dashes}plugins")), 0);
        assert!(plugins.starts_with("acl\nany\nbind\n") && plugins.contains("\nendpoints\n"));
        assert!(printed(invoke(&site, &format!("{dashes}help")), 0).contains("Examples:"));
    }
}

#[test]
fn bad_arguments_say_what_is_wrong() {
    let site = site();
    for (line, code, message) in [
        ("config --listen nowhere", 2, "`nowhere` is not an address such as"),
        ("config --http 8080", 2, "`8080` is not an address"),
        ("config --zone a..b", 2, "`a..b` is not a zone"),
        ("config --upstream dns.example", 2, "is not an IP address"),
        ("config --hosts a\n}", 2, "cannot be written as one word"),
        ("config --hosts {$HOME}", 2, "cannot be written as one word"),
        ("config --cluster .", 1, "is not a cluster's name"),
        ("config --listen :53 --http :53", 1, "DNS has that port"),
        ("config --host a", 2, "--hosts"),
        ("-conf absent --hosts a", 2, "cannot be used with"),
        ("-conf absent -dns.port 0", 2, "--dns.port"),
        ("-conf absent --log-format xml", 2, "text, json"),
        ("-conf absent", 1, "[ERROR] absent: cannot read the Corefile"),
        ("-p $PORT --listen $IP --upstream $HTTP", 1, "give only --listen"),
        ("stub --to ::1", 2, "--cluster"),
        ("stub --cluster a --to tls://::1", 2, "expected an IP address"),
        ("stub --cluster . --to ::1", 1, "needs a cluster's name"),
        ("stub --cluster a --to ::1 --for bind", 2, "coredns, nodelocal"),
        ("explain a AAA --control absent", 2, "expected a type such as"),
        ("explain a..b --control absent", 1, "`a..b` is not a name"),
        ("stauts", 2, "'status'"),
    ] {
        assert_fails(invoke(&site, line), code, message);
    }
}
