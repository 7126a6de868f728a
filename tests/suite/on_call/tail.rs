//! `tail`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use serde_json::json;
use testbed::net::unique_address;
use testbed::process::Signal;

use super::*;

#[test]
fn shows_each_query_with_its_source_upstream_and_time() {
    let (server, upstream) = start();
    let (tail, socket) = (watch(&server, "tail --json"), client(&server, 7));
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let before = now();
    socket.send(&dns::encode(&dns::query("api.k8s.local", RecordType::TXT))).unwrap();
    for name in ["API.k8s.local", "slow.example", "slow.example", "broken.example"] {
        ask(&socket, name);
    }
    dns::tcp(server.site.dns, &dns::query("no.k8s.local", RecordType::AAAA));

    let (lines, upstream) = (lines(&tail, 6), upstream.address);
    let fields = ["name", "type", "protocol", "rcode", "source", "upstream"];
    assert_eq!(
        Value::from_iter(lines.iter().map(|line| json!(fields.map(|field| &line[field])))),
        json!([
            ["api.k8s.local", "TXT", "udp", null, null, null],
            ["api.k8s.local", "A", "udp", "NOERROR", "hosts", null],
            ["slow.example", "A", "udp", "NOERROR", "forward", upstream],
            ["slow.example", "A", "udp", "NOERROR", "cache", null],
            ["broken.example", "A", "udp", "SERVFAIL", "forward", upstream],
            ["no.k8s.local", "AAAA", "tcp", "NXDOMAIN", "hosts", null],
        ])
    );
    let (slow, port) = (&lines[2], socket.local_addr().unwrap().port());
    assert_eq!(json!([slow["client"], slow["port"]]), json!(["127.0.0.7", port]));
    assert!(slow["duration_ms"].as_f64() >= Some(900.0), "{slow}");
    assert!((before - 1.0..now()).contains(&slow["time"].as_f64().unwrap()), "{slow}");
}

#[test]
fn an_outage_shows_as_stale_answers_and_as_failures_that_name_the_upstream() {
    let answers_once = AtomicBool::new(true);
    let upstream = Scripted::start(move |exchange: &Exchange| {
        if exchange.name().starts_with("old.") && answers_once.swap(false, Ordering::Relaxed) {
            exchange.send(&exchange.address_reply([192, 0, 2, 80].into(), 1));
        }
    });
    let (silent, closed) = (upstream.address, unique_address());
    let server = crate::site().start_block(&format!(
        "cache {{\nsuccess 100 1 0\nserve_stale 1h\n}}\nforward closed {closed}\nforward . {silent}"
    ));
    let socket = client(&server, 7);
    wait_until("the entry to expire", || {
        ask(&socket, "old.example");
        server.metric("coredns_cache_served_stale_total", &[]) > 0.0
    });

    let tail = watch(&server, "tail --json");
    for name in ["old.example", "new.example", "new.closed"] {
        ask(&socket, name);
    }
    let summary = |line: &Value| json!([line["rcode"], line["source"], line["upstream"]]);
    assert_eq!(
        Value::from_iter(lines(&tail, 3).iter().map(summary)),
        json!([
            ["NOERROR", "stale", null],
            ["SERVFAIL", "forward", silent],
            ["SERVFAIL", "forward", closed],
        ])
    );
}

#[test]
fn filters_hold_alone_and_together() {
    let (server, _upstream) = start();
    let last = "slow.b.example";
    let cases = [
        ("--client ::ffff:127.0.0.8", &["broken.a.example", "www.b.example", last][..]),
        ("--name B.example", &["broken.b.example", "www.b.example", last]),
        ("--rcode servfail", &["broken.b.example", "broken.a.example"]),
        ("--client 127.0.0.8 --name b.example --rcode NOERROR", &["www.b.example", last]),
        ("--slower-than 899ms", &[last]),
    ];
    let tails = cases.map(|(filter, _)| watch(&server, &format!("tail --json {filter}")));
    let (one, other) = (client(&server, 7), client(&server, 8));
    ask(&one, "www.ab.example");
    ask(&one, "broken.b.example");
    for name in ["broken.a.example", "www.b.example", last] {
        ask(&other, name);
    }
    for ((filter, expected), tail) in cases.iter().zip(&tails) {
        let names = lines(tail, expected.len()).into_iter().map(|mut line| line["name"].take());
        assert_eq!(Vec::from_iter(names), *expected, "{filter}");
    }
}

#[test]
fn names_reach_the_terminal_as_text() {
    let (server, _upstream) = start();
    let tail = watch(&server, "tail");
    dns::udp(server.site.dns, &hostile_query());
    tail.wait_for_log(".k8s.local\n");
    assert_shows_hostile_name_as_text(&tail.log());
    assert_eq!(tail.log().lines().count(), 2);
}

#[test]
fn a_stopped_reader_holds_up_nothing_and_is_told_what_it_lost() {
    let (server, _upstream) = start();
    let (tail, socket) = (watch(&server, "tail --json"), client(&server, 7));
    let filtered = watch(&server, "tail --json --name example");
    [&tail, &filtered].iter().for_each(|process| process.signal(Signal::STOP));
    let flood = 12_000;
    (0..flood).for_each(|_| drop(ask(&socket, "api.k8s.local")));
    ask(&socket, "www.example");
    [&tail, &filtered].iter().for_each(|process| process.signal(Signal::CONT));

    assert_eq!(lines(&filtered, 1)[0]["name"], "www.example");
    let count = |line: &Value| line["dropped"].as_u64().unwrap_or(1);
    wait_until("every query to be shown or counted", || {
        lines(&tail, 1).iter().map(count).sum::<u64>() == flood + 1
    });
    assert!(tail.log().contains("{\"dropped\":"));
}

#[test]
fn watching_ends_with_its_span_its_reader_or_the_server() {
    let (server, _upstream) = start();
    assert!(subcommand(&server, "tail --for 0.1").output().unwrap().status.success());
    wait_until("the span's watcher to end", || watchers(&server) == 0);
    drop(watch(&server, "tail --name never.example"));
    wait_until("the killed command's watcher to end", || watchers(&server) == 0);

    // As in `tail | head -1`.
    let mut piped = subcommand(&server, "tail").stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(piped.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    wait_until("the command to end", || {
        server.addresses("api.k8s.local");
        piped.try_wait().unwrap().is_some()
    });
    assert!(piped.wait().unwrap().success());
    wait_until("its watcher to end", || watchers(&server) == 0);

    let mut tail = watch(&server, "tail");
    server.process.signal(Signal::TERM);
    assert_eq!(tail.wait_for_exit().code(), Some(1));
    assert!(tail.log().contains("the server has stopped"));
}

#[test]
fn forgotten_watchers_lock_nobody_out() {
    let (server, _upstream) = start();
    let mut forgotten: Vec<_> = (0..8).map(|_| watch(&server, "tail")).collect();
    assert!(subcommand(&server, "top --for 0.1").output().unwrap().status.success());
    assert_eq!(forgotten[0].wait_for_exit().code(), Some(1));
    assert!(forgotten[0].log().contains("8 newer watchers"));
    server.addresses("api.k8s.local");
    forgotten[1].wait_for_log("api.k8s.local");
}

#[test]
fn bad_arguments_are_named() {
    for line in [
        "tail --slower-than 100",
        "tail --rcode BAD",
        "tail --client pod",
        "top --for 0",
        "top --for NaN",
        "top --for 1e30",
    ] {
        let arguments: Vec<_> = line.split(' ').collect();
        let output = crate::site()
            .command()
            .args(&arguments)
            .args(["--control", "absent"])
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(2), "{line}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(arguments[1]), "{output:?}");
    }
}
