//! What all tests of pods in network namespaces share: asking from a pod, reading the cache's state, and disturbing
//! the node and the server.

use std::net::UdpSocket;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Pid, kill_process};
use serde_json::Value;

use crate::dns::{self, Message, RecordType};
use crate::node::network::{dns_address, ip};
use crate::node::pod::Pod;
use crate::process::{Process, Signal, command, run};
use crate::sidecar::Sidecar;
use crate::wait::{PATIENCE, wait_for, wait_until};

pub const API: &str = "api.internal.demo.k8s.local";

pub fn query(name: &str) -> Message {
    dns::query(name, RecordType::A)
}

/// A socket of the pod's that talks to one address.
pub fn client(pod: &Pod, server: &str) -> UdpSocket {
    let server = dns_address(server);
    pod.run(move || dns::udp_socket(server, PATIENCE)).unwrap()
}

#[track_caller]
pub fn exchange(socket: &UdpSocket, packet: &[u8]) -> Vec<u8> {
    socket.send(packet).unwrap();
    dns::receive(socket).expect("a reply")
}

#[track_caller]
pub fn ask(socket: &UdpSocket, query: &Message) -> Message {
    dns::decode(&exchange(socket, &dns::encode(query)))
}

/// Repeats the query until the kernel answers it, and gives that reply.
#[track_caller]
pub fn ask_kernel(server: &Sidecar, socket: &UdpSocket, query: &Message) -> Message {
    let replies = || server.metric("sidecar_dns_kernel_cache_replies_total", &[]);
    wait_for(&format!("the kernel to answer {}", query.queries[0]), PATIENCE, || {
        let (before, reply) = (replies(), ask(socket, query));
        (replies() > before).then_some(reply)
    })
}

pub fn send(socket: &UdpSocket, query: &Message) {
    socket.send(&dns::encode(query)).unwrap();
}

#[track_caller]
pub fn receive(socket: &UdpSocket) -> Message {
    dns::decode(&dns::receive(socket).expect("a reply"))
}

/// `None` if nothing comes in time, or an ICMP error does.
pub fn receive_within(socket: &UdpSocket, limit: Duration) -> Option<Message> {
    let before = socket.read_timeout().unwrap();
    socket.set_read_timeout(Some(limit)).unwrap();
    let reply = dns::receive(socket).ok();
    socket.set_read_timeout(before).unwrap();
    reply.map(|reply| dns::decode(&reply))
}

/// The pod's addresses for `name`, if a reply comes in the time that the server may hold a query, and more.
pub fn try_lookup(socket: &UdpSocket, name: &str) -> Option<Vec<String>> {
    send(socket, &query(name));
    receive_within(socket, Duration::from_millis(700)).map(|reply| dns::answers(&reply))
}

pub fn status(server: &Sidecar) -> Value {
    let output = server.control(&["status", "--json"]);
    serde_json::from_slice::<Value>(&output.stdout).unwrap_or_default()["kernel_cache"].take()
}

/// The queries for our server that went to CoreDNS instead, for this reason.
#[track_caller]
pub fn given_up(server: &Sidecar, reason: &str) -> u64 {
    status(server)["given_up"][reason].as_u64().expect(reason)
}

#[track_caller]
pub fn wait_for_expiry(server: &Sidecar) {
    wait_until("the entries to expire", || status(server)["entries"] == 0);
}

#[track_caller]
pub fn wait_for_interface(server: &Sidecar, name: &str) {
    let has_it =
        |status: Value| status["interfaces"].as_array().is_some_and(|it| it.contains(&name.into()));
    wait_until(&format!("the program on {name}"), || has_it(status(server)));
}

pub fn nft(rules: &str) {
    run(command("nft").arg(rules));
}

/// Counts the packets that come to the node and match a rule, before any NAT.
pub struct Counter(&'static str);

impl Counter {
    pub fn new(name: &'static str, rule: &str) -> Self {
        nft(&format!(
            "table inet {name} {{
                counter seen {{ }}
                chain pods {{ type filter hook prerouting priority -300; {rule} counter name seen; }}
            }}"
        ));
        Self(name)
    }

    pub fn packets(&self) -> u64 {
        let listing =
            run(command("nft").args(["--json", "list", "counter", "inet", self.0, "seen"]));
        let listing: Value = serde_json::from_str(&listing).unwrap();
        listing["nftables"][1]["counter"]["packets"].as_u64().unwrap()
    }
}

/// Runs `step` again and again, for a fault that takes this long to show.
pub fn repeat_for(time: Duration, mut step: impl FnMut()) {
    let start = Instant::now();
    wait_for("the time to pass", time + PATIENCE, || {
        step();
        (start.elapsed() >= time).then_some(())
    });
}

/// As at the end of a container, where neither process has time to clean up.
pub fn kill_both_processes(server: &mut Process) {
    let attacher = attacher_of(server);
    server.signal(Signal::STOP);
    kill_process(Pid::from_raw(attacher as i32).unwrap(), Signal::KILL).unwrap();
    wait_until("the attaching process to end", || {
        std::fs::read_to_string(format!("/proc/{attacher}/status")).unwrap().contains("zombie")
    });
    server.kill();
}

/// The process that holds SYS_ADMIN.
pub fn attacher_of(server: &Process) -> u32 {
    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", server.pid()));
    children.unwrap().trim().parse().expect("one child")
}

/// Keeps the threads of this name from doing anything, for as long as the result lives.
pub fn freeze_threads(server: &Process, name: &str, limit: usize) -> Process {
    let named = server
        .threads()
        .filter(|it| std::fs::read_to_string(it.join("comm")).unwrap().trim() == name);
    let mut strace = command("strace");
    strace.args(["--inject=all:delay_enter=60s", "--output=/dev/null"]);
    for thread in named.take(limit) {
        strace.arg("--attach").arg(thread.file_name().unwrap());
    }
    let strace = Process::spawn(&mut strace);
    strace.wait_for_log("attached");
    strace
}

pub fn through_setpriv(serve: &Command, options: &str) -> Command {
    let folder = serve.get_current_dir().unwrap();
    std::fs::set_permissions(folder, std::fs::Permissions::from_mode(0o777)).unwrap();
    // The checkout may be closed to other users.
    if !folder.join("sidecar-dns").exists() {
        std::fs::copy(serve.get_program(), folder.join("sidecar-dns")).unwrap();
    }
    let mut setpriv = command("setpriv");
    setpriv
        .current_dir(folder)
        .args(options.split(' '))
        .arg("./sidecar-dns")
        .args(serve.get_args());
    setpriv
}

pub fn hosts(api_address: &str) -> String {
    let pool = (1..=3)
        .map(|host| format!("192.0.2.{host} pool.k8s.local\n2001:db8::{host} pool.k8s.local\n"));
    let large = (1..=40).map(|host| format!("198.51.100.{host} large.k8s.local\n"));
    pool.chain(large).chain([format!("{api_address} {API}\n")]).collect()
}

/// Everything that `setup-node` could leave behind. kube-proxy's tables are there by name only.
pub fn node_state() -> String {
    let listings = ["-4 rule", "-6 rule", "-4 route show table all", "-6 route show table all"];
    let tables = run(command("nft").args(["list", "tables"]));
    listings.map(ip).concat() + &ip("-brief address") + &tables
}
