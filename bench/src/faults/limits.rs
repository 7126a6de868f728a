//! A node with as many pods as the server takes, and every limit reached.

use std::fs;
use std::net::UdpSocket;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use testbed::dns::{self, RecordType};
use testbed::http;
use testbed::process::{command, run};
use testbed::wait::wait_until;

use super::client::TIMEOUT;
use crate::cluster::outside::{LARGE_REPLY, RESOLVER, SLOW_REPLY, Shape};
use crate::cluster::{Cache, Cluster, KUBE_DNS, Node, api_name};
use crate::report::{Findings, Measure};
use crate::usage;

/// More than the shipped Corefile gives room for.
const LARGE_NAMES: usize = 48 * 1024;
const UNANSWERED_A_POD: usize = 256;
/// The time for one query from each of 1,024 pods. Any faster, and the server would not see them all.
const ROUND: Duration = Duration::from_millis(20);
/// Each pod asks each once, so that the server must answer, and not the kernel.
const LOCAL_NAMES: usize = 64;
/// A block for this zone has the server ask the resolver.
const FORWARDED: &str = "forwarded.example";
/// The node drops queries whose first label is this.
const LOST: &str = "lost";

pub fn run_at_limits(cluster: &Cluster, pods: usize) -> Findings {
    eprintln!("{pods} pods at every limit");
    let node = Node::start(cluster, Cache::Ours);
    configure(&node);
    let namespaces = node.add_pods(vec!["default"; pods]);
    node.wait_for_shortcut();
    let open = || dns::udp_socket((KUBE_DNS, 53).into(), TIMEOUT).expect("open a socket");
    let sockets = || Vec::from_iter(namespaces.iter().map(|pod| pod.inside.run(open)));
    let server = node.server();
    let memory = || usage::with_maps_mib(server.process.pid());
    let mut local = LocalNames { sockets: sockets(), asked: 0, missed: 0 };

    fill(&sockets(), 0);
    let (entries, filled) = (node.kernel_cache()["entries"].as_f64().expect("a count"), memory());
    let calm = local.longest_wait(|| sleep(Duration::from_millis(100)));
    let scrape = local.longest_wait(|| {
        assert_eq!(node.inside().run(|| http::get(server.site.http, "/metrics")).status, 200);
    });
    let status = local.longest_wait(|| _ = node.kernel_cache());

    let pressed = sockets();
    let peak = scope(|scope| {
        let (pressure, mut peak) = (scope.spawn(|| press(&pressed)), filled);
        while !pressure.is_finished() {
            peak = peak.max(memory());
            sleep(Duration::from_millis(200));
        }
        peak
    });
    eprintln!("    given up to CoreDNS: {}", node.kernel_cache()["given_up"]);

    sleep(TIMEOUT);
    fill(&sockets(), LARGE_NAMES);
    let peak = peak.max(memory());
    let reload = local.longest_wait(|| reload(&node, "# Changed\n"));

    let measure = |what, target, it| Measure::new(format!("At every limit: {what}"), target, it);
    let measures = vec![
        measure("pods", "1,024", pods as f64),
        measure("entries of the largest size", "", entries),
        measure("peak memory, including BPF maps, MiB", "<96", peak.max(memory())),
        measure("longest wait for a local name, undisturbed, ms", "", calm),
        measure("the same during scrapes, ms", "as undisturbed", scrape),
        measure("the same during `status`, ms", "as undisturbed", status),
        measure("the same during reloads, ms", "as undisturbed", reload),
        measure("unanswered queries for local names", "0", local.missed as f64),
    ];
    Findings { tables: String::new(), measures }
}

fn configure(node: &Node) {
    let hosts = (0..LOCAL_NAMES).map(|index| format!("192.0.2.5 {}\n", local_name(index)));
    node.server().site.files.write("hosts", String::from_iter(hosts));
    reload(node, &format!("{FORWARDED}:53 {{\nimport common\nforward . {RESOLVER}\n}}\n"));
    wait_until("the local names", || {
        node.server().json(&["records"]).to_string().contains(&local_name(0))
    });
    // The label follows the UDP header, the DNS header and its own length.
    let label = u32::from_be_bytes(LOST.as_bytes().try_into().expect("four letters"));
    let rule = format!("priority raw; udp dport 53 @th,{},32 {label} drop;", (8 + 12 + 1) * 8);
    let table = format!("table ip loss {{ chain pods {{ type filter hook prerouting {rule} }}; }}");
    node.inside().run(|| run(command("nft").arg(table)));
}

fn local_name(index: usize) -> String {
    api_name(&format!("api-{index}"))
}

fn reload(node: &Node, addition: &str) {
    let files = &node.server().site.files;
    let corefile = fs::read_to_string(files.path("Corefile")).expect("read the Corefile");
    files.replace("Corefile", corefile + addition);
    let output = node.server().control(&["reload"]);
    assert!(output.status.success(), "the reload failed: {output:?}");
}

/// The pods take turns to ask for new names with large answers.
fn fill(sockets: &[UdpSocket], first: usize) {
    const IN_FLIGHT: usize = 8;
    for index in 0..LARGE_NAMES + IN_FLIGHT {
        if index < LARGE_NAMES {
            let query = dns::query(&Shape::Large.name(first + index, "example"), RecordType::TXT);
            let query = dns::encode(&dns::with_edns(query, LARGE_REPLY, false));
            sockets[index % sockets.len()].send(&query).expect("send a query");
        }
        if let Some(earlier) = index.checked_sub(IN_FLIGHT) {
            let length = sockets[earlier % sockets.len()].recv(&mut [0; 2048]).expect("a reply");
            assert!(length > 1400, "a reply has only {length} bytes");
        }
    }
}

/// Each pod sends queries that are lost, which the server retries, and queries that wait for a slow upstream.
fn press(sockets: &[UdpSocket]) {
    for round in 0..UNANSWERED_A_POD {
        let start = Instant::now();
        for (pod, socket) in sockets.iter().enumerate() {
            let index = round * sockets.len() + pod;
            let send = |name: String| {
                socket.send(&dns::encode(&dns::query(&name, RecordType::A))).expect("send a query")
            };
            // Near the longest query that the program takes.
            send(format!("{LOST}.{index:060}.{index:060}.svc.cluster.local"));
            if (round + pod) % 4 == 0 {
                send(Shape::Slow.name(index, FORWARDED));
            }
        }
        sleep(start + ROUND - Instant::now());
    }
    sleep(SLOW_REPLY);
}

struct LocalNames {
    sockets: Vec<UdpSocket>,
    asked: usize,
    missed: usize,
}

impl LocalNames {
    /// In milliseconds, while `disturb` runs again and again for two seconds.
    fn longest_wait(&mut self, disturb: impl Fn() + Sync) -> f64 {
        let start = Instant::now();
        scope(|scope| {
            let disturbance = scope.spawn(|| {
                while start.elapsed() < Duration::from_secs(2) {
                    disturb();
                    sleep(Duration::from_millis(200));
                }
            });
            let mut longest = Duration::ZERO;
            while !disturbance.is_finished() {
                longest = longest.max(self.ask());
                sleep(Duration::from_millis(1));
            }
            longest.as_secs_f64() * 1e3
        })
    }

    fn ask(&mut self) -> Duration {
        let pods = self.sockets.len();
        let (socket, name) = (&self.sockets[self.asked % pods], self.asked / pods % LOCAL_NAMES);
        self.asked += 1;
        let query = dns::encode(&dns::query(&local_name(name), RecordType::A));
        let (mut reply, sent) = ([0; 512], Instant::now());
        let length = socket.send(&query).and_then(|_| socket.recv(&mut reply));
        let wait = sent.elapsed();
        let is_answered = length.is_ok_and(|it| !dns::decode(&reply[..it]).answers.is_empty());
        self.missed += usize::from(!is_answered);
        wait
    }
}
