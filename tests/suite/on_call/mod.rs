//! What someone on call uses: `top`, `tail`, `reload`, `status` and the dashboard.

mod merge;
mod names;
mod plugin;
mod prometheus;
mod reload;
mod status;
mod stories;
mod tail;
mod top;

use std::net::{IpAddr, UdpSocket};
use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use testbed::dns::{self, Message, RecordType, ResponseCode};
use testbed::process::Process;
use testbed::scripted::{Exchange, Scripted};
use testbed::sidecar::Sidecar;
use testbed::wait::{PATIENCE, wait_for, wait_until};

const SLOW: Duration = Duration::from_millis(900);

fn subcommand(server: &Sidecar, line: &str) -> Command {
    let mut command = server.site.command();
    command.args(line.split(' ')).args(["--control", "control.sock"]);
    command
}

#[track_caller]
fn json(server: &Sidecar, line: &str) -> Value {
    server.json(&Vec::from_iter(line.split(' ')))
}

pub fn watchers(server: &Sidecar) -> usize {
    server.metric("sidecar_dns_watchers", &[]) as usize
}

/// Returns once the server shows it queries.
pub fn watch(server: &Sidecar, line: &str) -> Process {
    let before = watchers(server);
    let watcher = Process::spawn(&mut subcommand(server, line));
    wait_until("the command to watch", || watchers(server) > before);
    watcher
}

/// What `tail --json` has printed, once that is `count` lines or more.
#[track_caller]
pub fn lines(tail: &Process, count: usize) -> Vec<Value> {
    wait_for(&format!("{count} lines"), PATIENCE, || {
        let lines: Vec<_> = tail.log().lines().map_while(|it| it.parse().ok()).collect();
        (lines.len() >= count).then_some(lines)
    })
}

/// The report of a `top` that saw all of `traffic`. On a busy machine that may take a longer try.
pub fn top_of(server: &Sidecar, mut traffic: impl FnMut()) -> Value {
    for seconds in [2, 6, 20, 60] {
        let mut top = watch(server, &format!("top --json --for {seconds}"));
        traffic();
        let saw_all = watchers(server) > 0;
        assert!(wait_for("top to end", 4 * PATIENCE, || top.exit_status()).success());
        wait_until("its watcher to end", || watchers(server) == 0);
        if saw_all {
            return top.log().parse().unwrap();
        }
    }
    panic!("the traffic outlasted every try");
}

/// The name's first label says what it gets.
fn by_label(exchange: &Exchange) {
    let answer = exchange.address_reply([192, 0, 2, 80].into(), 300);
    match exchange.name().split(['.', '-']).next() {
        Some("broken") => exchange.send(&exchange.reply(ResponseCode::ServFail)),
        Some("absent") => exchange.send(&exchange.reply(ResponseCode::NXDomain)),
        Some("slow") => exchange.send_after(SLOW, answer),
        Some("silent") => {}
        _ => exchange.send(&answer),
    }
}

fn start() -> (Sidecar, Scripted) {
    let (site, upstream) = (crate::site(), Scripted::start(by_label));
    site.files.write("hosts", "192.0.2.5 api.k8s.local\n");
    let directives = "acl {\ndrop type TXT\n}\nhosts hosts k8s.local\ncache\nforward .";
    let server = site.start_block(&format!("{directives} {}", upstream.address));
    (server, upstream)
}

/// A socket at 127.0.0.`host`.
fn client(server: &Sidecar, host: u8) -> UdpSocket {
    dns::udp_socket_from(IpAddr::from([127, 0, 0, host]), server.site.dns, PATIENCE).unwrap()
}

#[track_caller]
fn ask(socket: &UdpSocket, name: &str) -> Message {
    socket.send(&dns::encode(&dns::query(name, RecordType::A))).unwrap();
    dns::decode(&dns::receive(socket).expect("a reply"))
}

/// A name that would clear a terminal, and forge a line.
fn hostile_query() -> Message {
    let mut query = dns::query("a", RecordType::A);
    let labels = [&b"\x1b[2j\n\x9b\xe2\x80\xae"[..], b"k8s", b"local"];
    query.queries[0].set_name(dns::Name::from_labels(labels).unwrap());
    query
}

#[track_caller]
fn assert_shows_hostile_name_as_text(output: &str) {
    assert!(output.contains(r"\027\0912j\010\155\226\128\174.k8s.local"), "{output}");
    assert!(output.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')), "{output:?}");
}
