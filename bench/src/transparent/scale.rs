//! Many pods, new pods, and a pod that floods.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use testbed::node::network::ip;
use testbed::node::pod::Pod;
use testbed::wait::wait_until;

use super::client::{Client, paced, query, service};
use super::node::{API, KUBE_DNS, Node, TTL};
use crate::usage;

const PODS: u8 = 110;
/// In all. With these, about 20,000 entries are live at a time.
const RATE: u32 = 3_500;
const POPULAR_NAMES: u32 = 150;
const NEW_SHARE: f64 = 0.1;

/// In milliseconds, from before the interface is made. That includes making its namespace and routes.
pub fn first_answer(node: &Node) -> f64 {
    let times = (200..220).map(|host| {
        let name = format!("new{host}");
        node.list_namespace(&name);
        let start = Instant::now();
        let client = Client::new(&Pod::behind_veth(&name, host), KUBE_DNS);
        while client.try_ask(&query(API)).is_none() {
            assert!(start.elapsed().as_secs() < 5, "a new pod gets no answer");
        }
        let time = start.elapsed();
        ip(&format!("netns delete {name}"));
        time
    });
    times.max().unwrap_or_default().as_secs_f64() * 1e3
}

pub struct Crowd {
    pub entries: f64,
    pub hit_percent: f64,
    pub mebibytes: f64,
}

pub fn crowd(node: &Node, seconds: u64) -> Crowd {
    let more = (1..PODS).map(|index| {
        node.list_namespace(&format!("pod{index}"));
        Pod::behind_veth(&format!("pod{index}"), 10 + index)
    });
    let clients =
        Vec::from_iter(more.chain([node.cached.clone()]).map(|pod| Client::new(&pod, KUBE_DNS)));
    node.wait_for_pods(PODS.into());
    node.server.control(&["flush"]);
    let zipf = (1..=POPULAR_NAMES).scan(0.0, |sum, rank| {
        *sum += 1.0 / f64::from(rank);
        Some(*sum)
    });
    let (zipf, mut random) = (Vec::from_iter(zipf), fastrand::Rng::with_seed(53));
    let before = node.count("replies");
    // When a perfect cache would have fetched each pod's name.
    let (mut fetched, mut allowed) = (HashMap::new(), 0.0);
    paced(RATE, RATE * seconds as u32, |index| {
        let (pod, point) = (random.usize(..clients.len()), random.f64() * zipf[zipf.len() - 1]);
        let popular = zipf.partition_point(|&sum| sum < point) as u32;
        let name = if random.f64() < NEW_SHARE { 10_000_000 + index } else { popular };
        if fetched.get(&(pod, name)).is_some_and(|time: &Instant| time.elapsed().as_secs() < TTL) {
            allowed += 1.0;
        } else {
            fetched.insert((pod, name), Instant::now());
        }
        clients[pod].ask(&service(name));
    });
    let (entries, mebibytes) =
        (node.count("entries"), usage::with_maps_mib(node.server.process.pid()));
    Crowd { entries, hit_percent: 100.0 * (node.count("replies") - before) / allowed, mebibytes }
}

pub struct Flood {
    pub entries_lost: f64,
    pub queries_lost: f64,
}

/// One pod asks for new names as fast as they are answered, in the server's zone and in CoreDNS's by turns, until it
/// has asked for twice as many as the cache has room for.
pub fn flood(node: &Node) -> Flood {
    const NAMES: u32 = 80_000;
    const IN_FLIGHT: u32 = 32;
    // The quiet pod asks each once, so that the server must answer it, and not the kernel.
    const LOCAL_NAMES: u32 = 5_000;
    let local_name = |index| format!("n{index}.{API}");
    let hosts = (0..=LOCAL_NAMES).map(|index| format!("192.0.2.5 {}\n", local_name(index)));
    node.server.site.files.replace("hosts", String::from_iter(hosts));
    let (quiet, flooder) =
        (Client::new(&node.cached, KUBE_DNS), Client::new(&Pod::named("pod1"), KUBE_DNS).0);
    wait_until("the new hosts file", || quiet.try_ask(&query(&local_name(LOCAL_NAMES))).is_some());
    node.server.control(&["flush"]);
    let kept = Vec::from_iter((0..100).map(service));
    let hits = || {
        let before = node.count("replies");
        kept.iter().for_each(|query| _ = quiet.ask(query));
        node.count("replies") - before
    };
    wait_until("the quiet pod's entries", || hits() == kept.len() as f64);
    let (is_done, mut queries_lost, start) = (AtomicBool::new(false), 0.0, Instant::now());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for index in (0..NAMES).take_while(|_| start.elapsed().as_secs() < TTL - 5) {
                let local = || query(&format!("n{index}.internal.demo.k8s.local"));
                let _ = flooder.send(&if index % 2 == 0 {
                    local()
                } else {
                    service(20_000_000 + index)
                });
                if index >= IN_FLIGHT {
                    let _ = flooder.recv(&mut [0; 512]);
                }
            }
            is_done.store(true, Relaxed);
        });
        for index in (0..LOCAL_NAMES).take_while(|_| !is_done.load(Relaxed)) {
            for query in [query(&local_name(index)), service(30_000_000 + index)] {
                queries_lost += f64::from(quiet.try_ask(&query).is_none());
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    });
    Flood { entries_lost: kept.len() as f64 - hits(), queries_lost }
}
