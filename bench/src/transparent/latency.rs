//! A pod's lookups with no cache, with sidecar-dns, and with each peer on the node.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use testbed::namespace::add_address;
use testbed::process::{Process, command, find_program};
use testbed::scratch::Scratch;
use testbed::wait::wait_until;

use super::client::{Client, paced, service};
use super::node::{KUBE_DNS, Node};
use crate::samples::Samples;
use crate::servers::{Kind, Setup, configure};

const RATE: u32 = 1_000;
const ROUND: u32 = RATE / 2;
const BUSY_NAMES: u32 = 100;

/// In microseconds, over all rounds.
pub struct Latencies {
    pub name: String,
    pub repeated: f64,
    pub new_median: f64,
    pub new_tail: f64,
}

struct Peer {
    name: String,
    address: SocketAddr,
    _process: Process,
    _files: Scratch,
}

fn start_peers() -> Vec<Peer> {
    let setup = Setup {
        names: 1,
        addresses_a_name: 1,
        upstream: KUBE_DNS,
        more_upstreams: Vec::new(),
        directives: String::new(),
        is_for_pods: true,
        is_zone_file: false,
    };
    let packaged = [Kind::Coredns, Kind::Dnsmasq, Kind::Unbound].into_iter().filter_map(|kind| {
        let (program, files) = (kind.program("".as_ref())?, Scratch::default());
        let address = SocketAddr::from((kind.node_address(), 53));
        add_address(&address.ip().to_string());
        let mut serve = std::process::Command::new(&program);
        serve.current_dir(files.root()).args(configure::write(kind, address, &setup, &files));
        let name = format!("{} {}", kind.name(), kind.version(&program)?);
        Some(Peer { name, address, _process: Process::spawn(&mut serve), _files: files })
    });
    packaged.chain(find_program("node-cache").map(|_| node_local_dns_cache())).collect()
}

/// With the cluster's block of its own manifest.
fn node_local_dns_cache() -> Peer {
    let (ip, files) = (Ipv4Addr::new(169, 254, 20, 10), Scratch::default());
    add_address(&ip.to_string());
    let forward = format!("forward . {} {{\nforce_tcp\n}}", KUBE_DNS.ip());
    files.write(
        "Corefile",
        format!(". {{\nerrors\ncache 30\nbind {ip}\n{forward}\nprometheus :9253\n}}"),
    );
    let mut serve = command("node-cache");
    serve.current_dir(files.root()).args([
        "-localip",
        &ip.to_string(),
        "-setupinterface=false",
        "-pidfile",
        "pid",
    ]);
    serve.args(["-basecorefile", "Corefile", "-corefile", "served", "-conf", "served"]);
    Peer {
        name: "NodeLocal DNSCache".into(),
        address: (ip, 53).into(),
        _process: Process::spawn(&mut serve),
        _files: files,
    }
}

/// No cache comes first, then sidecar-dns, then the peers.
pub fn lookups(node: &Node, rounds: u32) -> Vec<Latencies> {
    let peers = start_peers();
    let mut clients = vec![
        ("No cache".to_owned(), Client::new(&node.plain, KUBE_DNS)),
        ("sidecar-dns".to_owned(), Client::new(&node.cached, KUBE_DNS)),
    ];
    clients.extend(
        peers.iter().map(|peer| (peer.name.clone(), Client::new(&node.plain, peer.address))),
    );
    for (name, client) in &clients {
        wait_until(name, || client.try_ask(&service(0)).is_some());
    }
    let busy = Vec::from_iter((0..BUSY_NAMES).map(service));
    let (mut samples, mut next_new) = (vec![[Vec::new(), Vec::new()]; clients.len()], BUSY_NAMES);
    for round in 0..rounds as usize {
        eprint!("    round {} of {rounds}\r", round + 1);
        for turn in (0..clients.len()).map(|turn| (turn + round) % clients.len()) {
            let (client, [repeated, new]) = (&clients[turn].1, &mut samples[turn]);
            let fresh = Vec::from_iter((next_new..next_new + ROUND).map(service));
            next_new += ROUND;
            paced(RATE, ROUND, |index| new.push(client.ask(&fresh[index as usize])));
            // Twice, so that every cache has them when it counts.
            paced(RATE, BUSY_NAMES + ROUND / 2, |index| {
                let latency = client.ask(&busy[(index % BUSY_NAMES) as usize]);
                repeated.extend((index >= BUSY_NAMES).then_some(latency));
            });
        }
    }
    let summarize = |((name, _), times): ((String, Client), [Vec<Duration>; 2])| {
        let [repeated, new] = times.map(Samples::from_iter);
        Latencies {
            name,
            repeated: repeated.microseconds(0.5),
            new_median: new.microseconds(0.5),
            new_tail: new.microseconds(0.99),
        }
    };
    clients.into_iter().zip(samples).map(summarize).collect()
}

/// The time with sidecar-dns divided by the time without. One thread sends and receives at both ends, so no wake-up
/// hides the cost.
pub fn other_packets(node: &Node) -> f64 {
    let receiver = UdpSocket::bind("203.0.113.1:0").expect("bind a socket");
    let address = receiver.local_addr().expect("a bound socket");
    let senders = [&node.plain, &node.cached].map(|pod| Client::new(pod, address).0);
    let mut times = [Vec::new(), Vec::new()];
    // Bursts alternate, because the difference is far smaller than the machine's drift.
    for _ in 0..2000 {
        for (sender, times) in senders.iter().zip(&mut times) {
            let (start, mut packet) = (Instant::now(), [0x17; 64]);
            for _ in 0..50 {
                let (_, pod) = sender
                    .send(&packet)
                    .and_then(|_| receiver.recv_from(&mut packet))
                    .expect("pass a packet");
                receiver
                    .send_to(&packet, pod)
                    .and_then(|_| sender.recv(&mut packet))
                    .expect("pass a packet");
            }
            times.push(start.elapsed());
        }
    }
    let [plain, cached] = times.map(|times| Samples::from_iter(times).microseconds(0.5));
    cached / plain
}
