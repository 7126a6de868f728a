//! What `status` says of upstreams, caches and records.

use std::net::Ipv4Addr;

use serde_json::json;
use testbed::process::run;
use testbed::sidecar::Site;

use super::*;

#[test]
fn counts_an_upstreams_replies_and_a_caches_hits_without_prometheus() {
    let upstream = Scripted::start(by_label);
    let server = crate::site().start(&format!(
        ".:$PORT {{\nbind $IP\ncache\nforward . {} {{\nmax_connect_attempts 1\n}}\n}}",
        upstream.address
    ));
    for name in ["www", "www", "www", "www", "absent", "broken", "slow", "silent"] {
        server.ask(&format!("{name}.example"), RecordType::A);
    }
    json(&server, "explain www.example");
    let status = json(&server, "status");
    let minute = &status["upstreams"][0]["last_minute"];
    assert_eq!(minute["replies"], json!({ "NOERROR": 2, "NXDOMAIN": 1, "SERVFAIL": 1 }));
    assert_eq!(json!([minute["queries"], minute["timeouts"]]), json!([5, 1]));
    let [mean, max] = ["mean_ms", "max_ms"].map(|field| minute[field].as_f64().unwrap());
    assert!(max >= 900.0 && (225.0..max).contains(&mean), "{minute}");
    assert_eq!(status["caches"][0]["last_minute"], json!({ "hits": 3, "misses": 5 }));
    let text = run(&mut subcommand(&server, "status"));
    assert!(text.contains("2 NOERROR, 1 NXDOMAIN, 1 SERVFAIL") && text.contains(" 37%"), "{text}");
}

#[test]
fn an_upstream_with_only_errors_is_failing_until_it_answers() {
    let (server, upstream) = start();
    let state = || {
        let standing = json(&server, "status")["upstreams"][0]["standing"].take();
        json!([standing, server.metric("sidecar_dns_upstream_failing", &[])])
    };
    server.addresses("broken-1.example");
    assert_eq!(state(), json!(["healthy", 0.0]));
    server.addresses("broken-2.example");
    server.addresses("broken-3.example");
    server.process.wait_for_log(&format!("upstream {} is failing", upstream.address));
    assert_eq!(state(), json!(["failing", 1.0]));
    server.addresses("absent.example");
    assert_eq!(state(), json!(["healthy", 0.0]));
    server.process.wait_for_log("is no longer failing");
    assert_eq!(server.process.log().matches("is failing").count(), 1);
}

#[test]
fn its_record_count_agrees_with_records() {
    let site = crate::site();
    site.files.write(
        "hosts",
        "127.0.0.1 localhost self.test\n192.0.2.1 a.test b.test c.other\n192.0.2.1 a.test\n",
    );
    site.files
        .write("zone", "@ 60 SOA ns admin 1 1 1 1 1\nin.sub 60 A 192.0.2.2\nout 60 A 192.0.2.3\n");
    let block = |zone: &str, rest: &str| format!("{zone}:$PORT {{\nbind $IP\n{rest}\n}}\n");
    for blocks in [
        block(".", "hosts hosts test"),
        block("test", "hosts hosts {\n192.0.2.9 inline.test\nloopback drop\n}"),
        block(".", "hosts hosts") + &block("test", "hosts hosts"),
        block(".", "hosts hosts") + &block("test", "hosts hosts {\nttl 7\n}"),
        block("sub.zone", "file zone zone") + &block("other", "hosts hosts"),
    ] {
        site.write_corefile(&blocks);
        let server = Process::spawn(&mut site.serve_command());
        server.wait_for_log(" serves ");
        let ask = |what| -> Value {
            run(site.command().args([what, "--json", "--control", "control.sock"])).parse().unwrap()
        };
        let (status, records) = (ask("status"), ask("records"));
        for source in status["sources"].as_array().unwrap() {
            let listed =
                records.as_array().unwrap().iter().filter(|it| it["kind"] == source["kind"]);
            assert_eq!(source["records"], listed.count(), "{blocks}{records:#}");
            assert!(source["records"] != 0 && source["held"] != 0, "{source}");
        }
    }
}

#[test]
fn its_record_counts_follow_edits_and_reloads() {
    const SOA: &str = "@ 60 SOA ns admin 1 1 1 1 1\n";
    let site = crate::site();
    site.files.write("hosts", "192.0.2.1 a.test a.other\n");
    site.files.write("db", SOA);
    let server = site.start_block("hosts hosts test\nfile db zone");
    let counts = || {
        let sources = json(&server, "status")["sources"].take();
        json!([sources[0]["records"], sources[1]["records"]])
    };
    assert_eq!(counts(), json!([1, 1]));
    server.site.files.replace("hosts", "192.0.2.1 a.test b.test a.other\n");
    wait_until("the new name to be counted", || counts() == json!([2, 1]));
    server.site.files.replace("db", format!("{SOA}a 60 A 192.0.2.2\n"));
    wait_until("the new record to be counted", || counts() == json!([2, 2]));
    server.site.write_corefile(&Site::root_block("hosts hosts test other\nfile db zone"));
    assert!(server.control(&["reload"]).status.success());
    assert_eq!(counts(), json!([3, 2]));
}

#[test]
fn each_cause_and_each_address_is_named_once() {
    let site = crate::site();
    let IpAddr::V4(own) = site.dns.ip() else { panic!("a site is on IPv4") };
    // No process has this one as its own.
    let other = own | Ipv4Addr::new(0, 128, 0, 0);
    let rest = format!("{{\nbind $IP {other}\nhosts absent-1\nhosts absent-2\n}}\n");
    let server = site.start(&format!(".:$PORT a.test:$PORT {rest}b.test:$PORT {rest}"));
    let addresses = server.site.expand(&format!(" on $IP:$PORT, {other}:$PORT: "));
    server.process.wait_for_log(&format!("serves ., a.test{addresses}"));
    let unready = json(&server, "status")["unready"].take();
    assert_eq!(unready.as_array().unwrap().len(), 2, "{unready}");
}
