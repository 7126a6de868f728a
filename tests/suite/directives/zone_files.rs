//! `file`: following the file, refusing a bad one, and showing it. The comparison with CoreDNS covers answers.

use serde_json::{Value, json};
use testbed::dns::{self, RecordType, ResponseCode};
use testbed::http::get;
use testbed::process::Signal;
use testbed::scripted::Scripted;
use testbed::sidecar::{Sidecar, Site};
use testbed::wait::wait_until;

use crate::site;

const HEAD: &str = "$TTL 60\n@ SOA ns admin 1 60 60 60 60\n@ NS ns\n";

fn serve(records: &str, directives: &str) -> Sidecar {
    let site = site();
    site.files.write("db", format!("{HEAD}{records}"));
    site.start_block(directives)
}

/// Each error of `check`, as `FILE:LINE: CAUSE`.
pub fn errors(site: &Site) -> Vec<String> {
    let output = site.command().args(["check", "--json"]).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let errors =
        report["problems"].as_array().unwrap().iter().filter(|it| it["severity"] == "error");
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    errors
        .map(|it| format!("{}:{}: {}", text(&it["file"]), it["line"], text(&it["message"])))
        .collect()
}

#[test]
fn an_edit_is_served_without_a_new_serial_and_so_is_one_of_an_included_file() {
    let server = serve("a A 192.0.2.1\n", "file db test");
    assert_eq!(server.addresses("a.test"), ["192.0.2.1"]);
    let files = &server.site.files;
    files.write("parts/more", "b A 192.0.2.3\n");
    files.replace("db", format!("{HEAD}a A 192.0.2.2\n$INCLUDE parts/more sub\n"));
    server.wait_for_addresses("a.test", &["192.0.2.2"]);
    assert_eq!(server.addresses("b.sub.test"), ["192.0.2.3"]);
    files.replace("parts/more", "b A 192.0.2.4\n");
    server.wait_for_addresses("b.sub.test", &["192.0.2.4"]);
}

#[test]
fn a_bad_edit_keeps_the_last_good_zone_also_through_a_reload() {
    let server = serve("a A 192.0.2.1\n", "file db test");
    server.site.files.replace("db", format!("{HEAD}a A 192.0.2.300\nb MX ten a\n"));
    server.process.wait_for_log("zone file db is refused; keeping its 3 records");
    let log = server.process.log();
    assert!(log.contains("db:4: bad A data") && log.contains("db:5: bad MX data"), "{log}");
    assert_eq!(server.metric("sidecar_dns_source_synced", &[r#"kind="file""#]), 0.0);
    assert!(
        server.json(&["status"])["sources"][0]["trouble"].as_str().unwrap().starts_with("db:4")
    );

    server.site.write_corefile(&Site::root_block("file db test {\nreload 5s\n}"));
    server.process.signal(Signal::USR1);
    server.process.wait_for_log("reloaded the Corefile");
    assert_eq!(server.addresses("a.test"), ["192.0.2.1"]);
    server.site.files.replace("db", format!("{HEAD}a A 192.0.2.2\n"));
    server.wait_for_addresses("a.test", &["192.0.2.2"]);
    wait_until("the zone to be in sync", || server.metric("sidecar_dns_source_synced", &[]) == 1.0);
}

#[test]
fn a_name_that_a_half_written_file_lacks_is_still_served_and_a_removed_one_goes() {
    let server = serve("a A 192.0.2.1\nb A 192.0.2.2\n", "file db test");
    // The version that adds `new` is the one that lacks `b`, and an alias tells of both in one answer.
    server.site.files.replace("db", format!("{HEAD}a A 192.0.2.1\nnew CNAME b\n"));
    server.wait_for_addresses("new.test", &["192.0.2.2", "b.test."]);
    wait_until("the name to go, although edits go on", || {
        let text = format!("{HEAD}a A 192.0.2.1\nnew CNAME b\n; {}", rand::random::<u32>());
        server.site.files.replace("db", text);
        server.rcode("b.test", RecordType::A) == ResponseCode::NXDomain
    });
}

#[test]
fn a_missing_file_is_waited_for() {
    let server = site().start_block("errors\nfile db test");
    assert_eq!(server.rcode("a.test", RecordType::A), ResponseCode::ServFail);
    assert!(get(server.site.http, "/ready").body.contains("file db: db: db cannot be read"));
    server.site.files.replace("db", format!("{HEAD}a A 192.0.2.1\n"));
    server.wait_for_addresses("a.test", &["192.0.2.1"]);
    wait_until("readiness", || get(server.site.http, "/ready").body == "OK");
    assert_eq!(server.rcode("elsewhere.example", RecordType::A), ResponseCode::Refused);
}

#[test]
fn a_name_without_records_falls_through() {
    let upstream = Scripted::constant([198, 51, 100, 1].into());
    let directives = format!("file db test {{\nfallthrough\n}}\nforward . {}", upstream.address);
    let server = serve("a.b TXT x\n", &directives);
    assert_eq!(server.addresses("absent.test"), ["198.51.100.1"]);
    assert_eq!(server.addresses("b.test"), ["198.51.100.1"]);
    assert_eq!(server.addresses("a.b.test"), [""; 0]);

    // The last one holds for the block, and only in its zones.
    let files = "file db one.test {\nfallthrough\n}\nfile db two.test {\nfallthrough b.one.test\n}";
    let server = serve("", &format!("{files}\nforward . {}", upstream.address));
    assert_eq!(server.addresses("a.b.one.test"), ["198.51.100.1"]);
    for name in ["a.one.test", "a.two.test"] {
        assert_eq!(server.rcode(name, RecordType::A), ResponseCode::NXDomain);
    }
}

#[test]
fn every_problem_is_named_with_those_of_the_corefile_and_stops_the_start() {
    let site = site();
    site.files.write("part", "ok A 192.0.2.1\nx SRV 1 2 3\n");
    let lines = [
        ("a A 192.0.2.1 192.0.2.2", "db:4: A data has 1 words"),
        ("a..b A 192.0.2.1", "db:5: `a..b` is not a name"),
        ("a 1x A 192.0.2.1", "db:6: `1x` is not a TTL"),
        ("a AA 192.0.2.1", "db:7: `AA` is not a record type"),
        ("a TXT \"open", "db:8: this quote is never closed"),
        ("a CH TXT x", "db:9: the class is CH"),
        (r"a NS \# 2 c00c", "db:10: this is not valid NS data"),
        ("$GENERATE 250-260 a$ A 192.0.2.$", "db:11: bad A data"),
        ("$INCLUDE absent", "db:12: absent cannot be read"),
        ("a TXT ( x", "db:13: this `(` is never closed"),
    ];
    let text: String = lines.iter().map(|(line, _)| format!("{line}\n")).collect();
    site.files.write("db", format!("{}{text}", HEAD.replace("@ NS ns", "$INCLUDE part")));
    site.write_corefile(&Site::root_block("file db test\ncahce"));
    let expected =
        ["Corefile:7: unknown directive"].into_iter().chain(lines.map(|(_, error)| error));
    let expected: Vec<_> = expected.chain(["part:2: SRV data has 4 words"]).collect();
    let found = errors(&site);
    assert!(
        found.len() == expected.len() && found.iter().zip(&expected).all(|(a, b)| a.starts_with(b)),
        "{found:#?}"
    );
    for corefile in ["file db test\ncahce", "file db test"] {
        site.write_corefile(&Site::root_block(corefile));
        let output = site.serve_command().output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && expected[1..].iter().all(|it| log.contains(it)),
            "{log}"
        );
    }
}

#[test]
fn a_zone_past_a_limit_is_refused() {
    let site = site();
    site.write_corefile(&Site::root_block("file db test"));
    site.files.write("empty", "");
    let many = |count, line: fn(usize) -> String| (0..count).map(line).collect::<String>();
    for (text, error) in [
        ("a A 192.0.2.1".to_owned(), "db:0: there is no SOA record for the zone test"),
        ("$INCLUDE db".to_owned(), "does one include itself?"),
        ("$INCLUDE empty\n".repeat(33), "db:33: the zone is past the limit of 32 includes"),
        (format!("$GENERATE 1-2 a$ TXT ${{{}}}", "0".repeat(5000)), "may have 4096 bytes at most"),
        ("a DS 1 8 2 abcd".to_owned(), "db:1: this is not valid DS data"),
        ("a TXT caf\u{fffd}".to_owned(), "db:1: bad TXT data: a byte is not UTF-8"),
        ("$INCLUDE /dev/zero".to_owned(), "larger than the limit of 64 MiB"),
        ("$GENERATE 0-65536 a$ A 192.0.2.1".to_owned(), "may make 65536 records at most"),
        (
            format!("$GENERATE 1-65536 a$ TXT {}", "x".repeat(4000)),
            "db:1: the zone is past the limit of 64 MiB of text",
        ),
        (
            many(700, |n| format!("a TXT {n:0100}\n")),
            "db:1: a.test is past the limit of 64500 bytes for one name",
        ),
        (format!("a TXT {}", "x".repeat(65_000)), "more than the limit of 64000 bytes"),
    ] {
        site.files.write("db", text);
        let found = errors(&site);
        assert!(matches!(&found[..], [only] if only.contains(error)), "{found:?}");
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let text = format!("{HEAD}; Büro\nbücher A 192.0.2.1\n\tTXT ( \"a\"\n \"b\" )");
    let utf16: Vec<u8> =
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants =
        [text.replace('\n', "\r\n"), text.replace('\n', "\r"), format!("\u{feff}{text} \n\n")];
    for bytes in variants.map(String::into_bytes).into_iter().chain([utf16]) {
        let site = site();
        site.files.write("db", bytes);
        let server = site.start_block("file db test");
        assert_eq!(server.addresses("xn--bcher-kva.test"), ["192.0.2.1"]);
        assert_eq!(dns::answers(&server.ask("xn--bcher-kva.test", RecordType::TXT)), ["ab"]);
        assert_eq!(server.json(&["records", "bücher.test"])[1]["origin"], "db:5");
    }
}

#[test]
fn records_status_and_explain_show_the_zone() {
    let server = serve("a A 192.0.2.1\n*.w MX 10 a\nother.example. A 192.0.2.2\n", "file db test");
    server
        .process
        .wait_for_log("db:6: other.example is outside the zone test, so it is not served");
    let source = server.json(&["status"])["sources"][0].take();
    assert_eq!(
        json!([source["kind"], source["records"], source["skipped"]]),
        json!(["file", 4, 1])
    );
    let records = server.json(&["records"]);
    let summary =
        |it: &Value| json!([it["name"], it["type"], it["address"], it["data"], it["origin"]]);
    assert_eq!(records.as_array().unwrap().len(), 4);
    assert_eq!(summary(&records[0]), json!(["*.w.test", "MX", null, "10 a.test.", "db:5"]));
    assert_eq!(summary(&records[1]), json!(["a.test", "A", "192.0.2.1", "192.0.2.1", "db:4"]));
    assert!(server.text(&["records"]).contains("MX 10 a.test."));
    for (name, record_type, reason) in [
        ("a.test", "A", "the zone test, from the `file` db, has the name"),
        ("a.test", "MX", "but not with this type"),
        ("x.w.test", "MX", "has a wildcard"),
        ("b.test", "A", "does not have the name"),
    ] {
        let it = server.json(&["explain", name, record_type])[0].take();
        assert!(
            it["outcome"] == "local" && it["reason"].as_str().unwrap().contains(reason),
            "{it}"
        );
    }
}

#[test]
fn odd_names_and_data_are_shown_as_a_zone_file_would_have_them() {
    let rows = [
        (r"my\032printer._ipp._tcp", "SRV 0 0 631 ns", "0 0 631 ns.test."),
        (r"a\043b", r#"TXT a "two words" \255\""#, r#""a" "two words" "\255\034""#),
        ("alias", r"CNAME \027", r"\# 8 011b047465737400"),
        ("key", "SSHFP 1 9 0102 0304", "1 9 01020304"),
        ("pgp", "OPENPGPKEY ( AAAA\nBBBB )", "AAAABBBB"),
        ("web", "HTTPS 1 . port=1 alpn=h2", "1 . alpn=h2 port=1"),
    ];
    let lines: String = rows.iter().map(|(name, data, _)| format!("{name} {data}\n")).collect();
    let server = serve(&lines, "file db test");
    assert_eq!(server.json(&["records"]).as_array().unwrap().len(), rows.len() + 2);
    for (name, written, shown) in rows {
        let (name, record_type) = (format!("{name}.test"), written.split(' ').next().unwrap());
        let listed = &server.json(&["records", &name])[0];
        assert_eq!([&listed["name"], &listed["data"]], [&name, shown]);
        let explained = server.json(&["explain", &name, record_type]);
        assert!(explained[0]["answer"][0].as_str().unwrap().ends_with(shown), "{explained}");
    }
}

#[test]
fn each_bad_edit_is_logged_even_if_its_first_error_is_the_same() {
    let server = serve("", "file db test");
    for (lines, error) in [("a A bad\n", "db:4: bad A"), ("a A bad\nd MX x\n", "db:5: MX data has")]
    {
        server.site.files.replace("db", format!("{HEAD}{lines}"));
        server.process.wait_for_log(error);
    }
}

#[test]
fn one_file_for_two_zones_has_a_row_for_each_and_shows_trouble_in_either() {
    let label = "x".repeat(63);
    let long = format!("{label}.test");
    let server = serve("", &format!("file db test {long}"));
    let sources = server.json(&["status"])["sources"].take();
    assert_eq!(json!([sources[0]["zone"], sources[1]["zone"]]), json!([long, "test"]));
    let text = server.text(&["status"]);
    assert!(text.contains("db (test)") && text.contains(&format!("db ({long})")), "{text}");

    // This name is too long only in the longer zone.
    server.site.files.replace("db", format!("{HEAD}{label}.{label}.{label} A 192.0.2.1\n"));
    server.process.wait_for_log("zone file db is refused");
    assert_eq!(server.metric("sidecar_dns_source_synced", &[]), 0.0);
}
