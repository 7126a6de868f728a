//! `log`, `errors`, `debug` and `--log-format`.

use std::fs::File;

use rustix::fs::{CWD, FileType, Mode, mknodat};
use serde_json::{Value, json};
use testbed::dns::{self, Name, RecordType};
use testbed::net::unique_address;
use testbed::process::command;
use testbed::sidecar::{Sidecar, Site};
use testbed::wait::wait_until;

use super::INLINE_HOSTS;
use crate::log_text::{ERROR, WARNING};
use crate::site;

fn start_with_json(directives: &str) -> Sidecar {
    let site = site();
    site.write_corefile(&Site::root_block(directives));
    let mut command = site.serve_command();
    site.start_with(command.args(["--log-format", "json"]))
}

/// Stops the server, which writes out what is queued, and gives the lines that have `text`.
pub fn final_lines(mut server: Sidecar, text: &str) -> Vec<String> {
    server.process.terminate();
    server.process.log().lines().filter(|line| line.contains(text)).map(String::from).collect()
}

fn ask_for_raw_bytes(server: &Sidecar) {
    let mut query = dns::query(".", RecordType::A);
    let labels: [&[u8]; 3] = [b"a\n[ERROR] \"x\"\x1b\xff.\\", b"k8s", b"local"];
    query.queries[0].set_name(Name::from_labels(labels).unwrap());
    dns::udp(server.site.dns, &query);
}

#[test]
fn every_placeholder_is_filled() {
    let format = "Q {remote} {port} {local} {>id} {>opcode} {type} {class} {name} {proto} {size} {>do} {>bufsize} {rcode} {>rflags} {rsize}";
    let server = site().start_block(&format!("log \"{format}\"\n{INLINE_HOSTS}"));
    let query = dns::with_edns(dns::query("A.k8s.local", RecordType::A), 1400, true);
    let socket = dns::udp_socket(server.site.dns, testbed::wait::PATIENCE).unwrap();
    let size = socket.send(&dns::encode(&query)).unwrap();
    let reply_size = dns::receive(&socket).unwrap().len();
    let (client, local, id) =
        (socket.local_addr().unwrap(), server.site.dns.ip(), query.metadata.id);
    let expected = format!(
        "[INFO] Q {} {} {local} {id} 0 A IN a.k8s.local. udp {size} true 1400 NOERROR qr,aa,rd {reply_size}",
        client.ip(),
        client.port()
    );
    assert_eq!(final_lines(server, "] Q "), [expected]);
}

#[test]
fn names_and_classes_choose_the_rule() {
    let server = site().start_block(
        "log k8s.local \"Q denied {name} {type}\" {\nclass denial\n}\n\
         log a.k8s.local \"Q other {name}\"\nlog . \"Q failed {name}\" {\nclass error\n}\n\
         hosts absent k8s.local {\n192.0.2.1 a.k8s.local unlogged.k8s.local\n}",
    );
    server.ask("a.k8s.local", RecordType::AAAA);
    for name in ["absent.k8s.local", "a.k8s.local", "unlogged.k8s.local", "www.example"] {
        server.ask(name, RecordType::A);
    }
    let mut lines = final_lines(server, "] Q ");
    lines.sort();
    let expected = [
        "denied a.k8s.local. AAAA",
        "denied absent.k8s.local. A",
        "failed www.example.",
        "other a.k8s.local.",
    ];
    assert_eq!(lines, expected.map(|line| format!("[INFO] Q {line}")));
}

#[test]
fn bytes_from_the_network_are_escaped() {
    const ESCAPED: &str = r"a\010\091error\093\032\034x\034\027\255\046\092.k8s.local.";
    let server = site().start_block("log \"Q {name}\"\nerrors");
    ask_for_raw_bytes(&server);
    let mut lines = final_lines(server, "k8s.local");
    lines.sort();
    let cause = "no directive in the block answers for this name";
    assert_eq!(
        lines,
        [format!("{ERROR} plugin/errors: 2 {ESCAPED} A: {cause}"), format!("[INFO] Q {ESCAPED}")]
    );

    let server = start_with_json("log {name}");
    ask_for_raw_bytes(&server);
    let line: Value = serde_json::from_str(&final_lines(server, "k8s.local")[0]).unwrap();
    assert_eq!(line["name"], ESCAPED);
}

#[test]
fn with_json_every_line_is_an_object() {
    let server = start_with_json(&format!("log\nerrors\n{INLINE_HOSTS}"));
    server.ask("a.k8s.local", RecordType::A);
    server.ask("www.example", RecordType::A);
    let lines: Vec<Value> = final_lines(server, "")
        .iter()
        .map(|line| serde_json::from_str(line).expect(line))
        .collect();
    assert!(lines.iter().all(|line| line["time"].as_f64().unwrap() > 1e9));
    let hit = lines.iter().find(|line| line["name"] == "a.k8s.local.").unwrap();
    let fields = ["level", "plugin", "type", "proto", "do", "size", "rcode"].map(|key| &hit[key]);
    assert_eq!(json!(fields), json!(["info", "hosts", "A", "udp", false, 29, "NOERROR"]));
    assert!(hit["duration"].is_f64());
    let error = lines.iter().find(|line| line["level"] == "error").unwrap();
    assert!(error["message"].as_str().unwrap().contains("www.example."));
}

#[test]
fn a_blocked_reader_blocks_neither_dns_nor_the_exit() {
    let site = site();
    let pipe = site.files.path("pipe");
    mknodat(CWD, &pipe, FileType::Fifo, Mode::RWXU, 0).unwrap();
    let _never_read = File::options().read(true).write(true).open(pipe).unwrap();
    let padding = "x".repeat(4000);
    site.write_corefile(&Site::root_block(&format!(
        "log {{name}}{padding}\nerrors\n{INLINE_HOSTS}"
    )));
    let mut shell = command("sh");
    shell.current_dir(site.files.root()).args(["-c", r#"exec "$@" >pipe 2>&1"#, "sh"]);
    shell.arg(&site.binary).args(site.serve_command().get_args());
    let mut server = site.start_with(&mut shell);
    for _ in 0..500 {
        assert_eq!(server.addresses("a.k8s.local"), ["192.0.2.1"]);
        server.ask("fails.example", RecordType::A);
    }
    assert!(server.metric("sidecar_dns_dropped_log_lines_total", &[]) > 0.0);
    server.process.terminate();
}

#[test]
fn a_failed_query_is_logged_with_errors_or_debug() {
    let dead = unique_address();
    for (directive, expected) in [
        ("errors", Some(format!("[ERROR] plugin/errors: 2 www.example. A: upstream {dead}: "))),
        ("debug", Some(format!("[DEBUG] www.example. A failed: upstream {dead}: "))),
        ("", None),
    ] {
        let server = site().start_block(&format!("{directive}\nforward . {dead}"));
        server.process.wait_for_log(" serves ");
        server.ask("www.example", RecordType::A);
        let lines = final_lines(server, "www.example");
        assert_eq!(lines.len(), usize::from(expected.is_some()), "{lines:?}");
        assert!(expected.is_none_or(|head| lines[0].starts_with(&head)), "{lines:?}");
    }
}

#[test]
fn consolidate_sums_up_matching_errors_only() {
    let server = site().start_block(&format!(
        "errors {{\nconsolidate 300ms \"^no directive\" warning\n}}\nforward test {}",
        unique_address()
    ));
    (0..5).for_each(|_| drop(server.ask("www.example", RecordType::A)));
    server.ask("www.test", RecordType::A);
    testbed::wait::wait_until("summaries of five errors", || {
        let count = |line: &str| {
            let line = line.strip_prefix("[WARNING] plugin/errors: ")?;
            line.strip_suffix(" errors like '^no directive' occurred in last 300ms")?
                .parse::<u32>()
                .ok()
        };
        server.process.log().lines().filter_map(count).sum::<u32>() == 5
    });
    let lines = final_lines(server, "[ERROR]");
    assert!(matches!(&lines[..], [only] if only.contains("www.test.")), "{lines:?}");
}

#[test]
fn a_flood_of_errors_is_not_a_flood_of_lines() {
    let server = site().start_block("errors");
    (0..300).for_each(|_| drop(server.ask("www.example", RecordType::A)));
    let lines = final_lines(server, "www.example").len();
    assert!((20..=60).contains(&lines), "{lines}");
}

#[test]
fn every_error_of_a_corefile_is_logged_or_counted() {
    for (count, expected) in
        [(30, "Corefile:31: unknown directive"), (230, "30 more problems were left out")]
    {
        let site = site();
        let lines: String = (0..count).map(|number| format!("wrong{number}\n")).collect();
        site.write_corefile(&format!(".:$PORT {{\n{lines}}}"));
        let log = String::from_utf8(site.serve_command().output().unwrap().stderr).unwrap();
        assert_eq!(log.matches("unknown directive").count(), count.min(200));
        assert!(log.contains(expected), "{log}");
    }
}

#[test]
fn show_first_logs_the_first_error_of_a_period_in_full() {
    let server = site().start_block("errors {\nconsolidate 1s . warning show_first\n}");
    server.ask("first.example", RecordType::A);
    server
        .process
        .wait_for_log(&format!("{WARNING} plugin/errors: 2 first.example. A: no directive"));
    let summary = " errors like '.' occurred";
    wait_until("a summary", || {
        (0..3).for_each(|_| drop(server.ask("later.example", RecordType::A)));
        server.process.log().contains(summary)
    });
    assert!(!server.process.log().contains(&format!(" 1{summary}")));
}
