//! `status`, `records`, `explain` and `flush`.

use serde_json::{Value, json};
use testbed::dns::RecordType;
use testbed::scripted::Scripted;
use testbed::sidecar::Sidecar;
use testbed::wait::wait_until;

use super::{assert_fails, invoke, parsed, printed};
use crate::site;

const HOSTS: &str = "\
192.0.2.1 a.k8s.local
127.0.0.1 self.k8s.local
192.0.2.2 *.apps.k8s.local stray.example
192.0.2.300 bad.k8s.local
";

/// The second block begins on line 12.
fn start() -> (Sidecar, Scripted) {
    let (site, upstream) = (site(), Scripted::constant([198, 51, 100, 1].into()));
    site.files.write("hosts", HOSTS);
    let server = site.start(&format!(
        "k8s.local:$PORT 192.0.2.0/24:$PORT {{\nbind $IP\nhosts hosts k8s.local {{\nttl 30\n\
         loopback 192.0.2.10\n2001:db8::1 a.k8s.local\n}}\nacl {{\nblock net 198.51.100.0/24\n}}\n}}\n\
         example:$PORT {{\nbind $IP\nhosts hosts ours.example\ncache\nforward . {}\n}}\n",
        upstream.address
    ));
    (server, upstream)
}

fn text(server: &Sidecar, line: &str) -> String {
    printed(invoke(&server.site, &format!("{line} --control control.sock")), 0)
}

fn json(server: &Sidecar, line: &str) -> Value {
    serde_json::from_str(&text(server, &format!("{line} --json"))).unwrap()
}

/// The lines, with single spaces and every age as `AGE`.
fn rows(text: &str) -> Vec<String> {
    let is_age = |word: &str| word.strip_suffix('s').is_some_and(|it| it.parse::<u8>().is_ok());
    let row = |line: &str| {
        let words = line.split_whitespace().map(|word| if is_age(word) { "AGE" } else { word });
        words.collect::<Vec<_>>().join(" ")
    };
    text.lines().filter(|line| !line.is_empty()).map(row).collect()
}

#[test]
fn status_shows_sources_upstreams_and_caches() {
    let (server, upstream) = start();
    server.ask("www.example", RecordType::A);
    let it = json(&server, "status");
    assert_eq!(
        json!([it["ready"], it["pid"], it["listening"], it["caches"][0]["entries"]]),
        json!([true, server.process.pid(), [server.site.dns], 1])
    );
    let upstream = upstream.address;
    let mut upstreams = it["upstreams"].clone();
    assert_eq!(upstreams[0].as_object_mut().unwrap().remove("last_minute").unwrap()["queries"], 1);
    assert_eq!(
        upstreams,
        json!([{ "address": upstream, "directive": "Corefile:16", "standing": "healthy" }])
    );
    let rows = rows(&text(&server, "status"));
    assert!(rows[0].contains(&format!("is ready on {}", server.site.dns)), "{rows:?}");
    assert_eq!(rows[1..3], ["SOURCE KIND RECORDS SKIPPED AGE STATE", "hosts hosts 4 1 AGE synced"]);
    assert!(rows[4].starts_with(&format!("{upstream} healthy Corefile:16 1 0 ")), "{rows:?}");
}

#[test]
fn status_fails_until_the_server_is_ready() {
    let server = site().start_block("hosts hosts");
    let text = printed(server.control(&["status"]), 1);
    assert!(text.contains("NOT READY") && text.contains("hosts hosts: cannot be read"), "{text}");
    let status = parsed(server.control(&["status", "--json"]), 1);
    assert!(status["ready"] == false && status["sources"][0]["trouble"].is_string(), "{status}");
    let explanation = printed(server.control(&["explain", "a"]), 0);
    assert!(explanation.contains("hosts is out of sync: cannot be read"), "{explanation}");
    server.site.files.write("hosts", HOSTS);
    wait_until("status to succeed", || server.control(&["status"]).status.success());
}

#[test]
fn records_lists_what_is_served_and_where_from() {
    let (server, _upstream) = start();
    assert_eq!(
        rows(&text(&server, "records")),
        [
            "NAME ADDRESS TTL AGE FROM",
            "*.apps.k8s.local 192.0.2.2 30 AGE hosts:3",
            "a.k8s.local 192.0.2.1 30 AGE hosts:1",
            "a.k8s.local 2001:db8::1 30 AGE Corefile:6",
            "self.k8s.local 192.0.2.10 30 AGE hosts:2",
        ]
    );
    let mut records = json(&server, "records apps.k8s.local");
    assert!(records[0].as_object_mut().unwrap().remove("age_seconds").unwrap().is_u64());
    assert_eq!(
        records,
        json!([{ "name": "*.apps.k8s.local", "address": "192.0.2.2", "ttl": 30, "kind": "hosts", "origin": "hosts:3", "overridden": false }])
    );
    assert_eq!(text(&server, "records absent"), "no records\n");
    assert_eq!(json(&server, "records absent"), json!([]));
}

#[test]
fn explain_gives_the_answer_and_the_reason() {
    let (server, upstream) = start();
    server.ask("cached.example", RecordType::A);
    #[rustfmt::skip]
    let cases = [
        ("A.k8s.local", "local", Some("NOERROR"), Some("A 192.0.2.1"), "`hosts` holds the name", Some("hosts:1")),
        ("a.k8s.local aaaa", "local", Some("NOERROR"), Some("2001:db8::1"), "holds the name", Some("hosts:1")),
        ("a.k8s.local MX", "local", Some("NOERROR"), None, "but not with this type", Some("hosts:1")),
        ("192.0.2.1", "local", Some("NOERROR"), Some("PTR a.k8s.local."), "holds the name", Some("hosts:1")),
        ("x.apps.k8s.local", "local", Some("NOERROR"), Some("192.0.2.2"), "a wildcard", Some("hosts:3")),
        ("self.k8s.local", "local", Some("NOERROR"), Some("127.0.0.1"), "holds the name", Some("hosts:2")),
        ("self.k8s.local --from 192.0.2.99", "local", Some("NOERROR"), Some("192.0.2.10"), "holds the name", Some("hosts:2")),
        ("apps.k8s.local", "local", Some("NOERROR"), None, "only below this name", None),
        ("k8s.local", "local", Some("NOERROR"), None, "the top of a zone", None),
        ("bad.k8s.local", "local", Some("NXDOMAIN"), None, "no source holds the name", None),
        ("a.k8s.local --from 198.51.100.7", "refused", Some("REFUSED"), None, "`acl` blocks", None),
        ("a.k8s.local --from ::ffff:198.51.100.7", "refused", Some("REFUSED"), None, "`acl` blocks", None),
        ("k8s.local AXFR", "refused", Some("REFUSED"), None, "zone transfers", None),
        ("www.test", "refused", Some("REFUSED"), None, "no server block", None),
        ("192.0.2.99", "failed", Some("SERVFAIL"), None, "no `forward` takes it", None),
        ("cached.example", "cached", Some("NOERROR"), Some("198.51.100.1"), "it expires in", None),
        ("stray.example", "forwarded", None, None, "the server's cache lacks it", None),
    ];
    for (arguments, outcome, rcode, answer, reason, origin) in cases {
        let it = json(&server, &format!("explain {arguments}"))[0].take();
        let seen = json!([it["outcome"], it["rcode"], it["records"][0]["origin"]]);
        assert_eq!(seen, json!([outcome, rcode, origin]), "{arguments}: {it}");
        assert!(it["reason"].as_str().unwrap().contains(reason), "{arguments}: {it}");
        let first = it["answer"][0].as_str();
        assert_eq!(
            first.map(|first| first.ends_with(answer.unwrap())),
            answer.map(|_| true),
            "{it}"
        );
    }
    assert_eq!(
        rows(&text(&server, "explain stray.example")),
        [
            "stray.example A: forwarded",
            "why no source holds or owns the name, and the server's cache lacks it",
            &server.site.expand("block example:$PORT (Corefile:12) on $IP:$PORT"),
            "note hosts:3 has the name, but it is outside that directive's zones",
            "UPSTREAM STATE DIRECTIVE",
            &format!("{} healthy Corefile:16", upstream.address),
        ]
    );
    assert_eq!(upstream.received().len(), 1, "explain must ask no upstream");
}

#[test]
fn flush_removes_a_name_and_those_below_it() {
    let (server, upstream) = start();
    let names = ["a.example.", "x.a.example.", "ba.example."];
    let times_fetched = || {
        names.map(|name| {
            server.ask(name, RecordType::A);
            upstream.received_for(name).len()
        })
    };
    assert_eq!(times_fetched(), [1, 1, 1]);
    assert_eq!(text(&server, "flush A.example"), "cache entries removed: 2\n");
    assert_eq!(times_fetched(), [2, 2, 1]);
    assert_eq!(json(&server, "flush"), json!({ "flushed": 3 }));
    assert_eq!(times_fetched(), [3, 3, 2]);
}

#[test]
fn without_a_server_each_says_where_it_looked() {
    for subcommand in
        ["status", "status --json", "records", "explain a", "flush", "top", "tail", "reload"]
    {
        let output = invoke(&site(), &format!("{subcommand} --control absent.sock"));
        assert_fails(output, 1, "cannot ask the server at absent.sock");
    }
}
