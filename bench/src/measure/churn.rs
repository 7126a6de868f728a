//! A burst of events among many slices, on a real API server.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use testbed::cluster::{self, Cluster};
use testbed::dns::{self, RecordType};
use testbed::http;
use testbed::wait::wait_for;

use super::{Lab, milliseconds};
use crate::figures::Metric;
use crate::question::address;
use crate::servers::{Kind, Server, Setup, free_address};
use crate::slice;

const SLICES: u32 = 10_000;
const EVENTS: u32 = 300;
const WRITERS: u32 = 4;

pub fn run(lab: &mut Lab) {
    if !lab.has(&["etcd", "kube-apiserver"]) {
        return;
    }
    let cluster = Cluster::start(cluster::Options::default());
    let create = |first| {
        for number in (first..SLICES).step_by(WRITERS as usize) {
            cluster.call("POST", slice::COLLECTION, &labelled(number, 0));
        }
    };
    scope(|threads| (0..WRITERS).for_each(|first| drop(threads.spawn(move || create(first)))));

    let (kubeconfig, health) = (cluster.admin_kubeconfig(), free_address());
    let options = format!("kubeconfig {}\nnamespaces default", kubeconfig.display());
    let directives = format!("health {health}\nendpoints {{\n{options}\n}}");
    for server in lab.start(&Setup { directives, ..lab.setup() }, |kind| kind == Kind::Sidecar) {
        await_version(&server, 0);
        let pid = Pid::from_raw(server.pid() as i32).expect("a process ID");
        for version in 1..=lab.few_rounds() {
            // The server is stopped meanwhile, so that the API server's write rate is not measured.
            kill_process(pid, Signal::STOP).expect("stop the server");
            for number in 0..EVENTS {
                let path = format!("{}/s{number}", slice::COLLECTION);
                cluster.call("PUT", &path, &labelled(number, version));
            }
            let start = Instant::now();
            kill_process(pid, Signal::CONT).expect("continue the server");
            let mut slowest = Duration::ZERO;
            let served = scope(|threads| {
                let waiting = threads.spawn(|| {
                    await_version(&server, version);
                    start.elapsed()
                });
                loop {
                    let asked = Instant::now();
                    assert_eq!(http::get(health, "/health").status, 200);
                    slowest = slowest.max(asked.elapsed());
                    if waiting.is_finished() {
                        return waiting.join().expect("the last event to be served");
                    }
                    sleep(Duration::from_millis(5));
                }
            });
            lab.record(&server, Metric::Change, milliseconds(served));
            lab.record(&server, Metric::SlowestProbe, milliseconds(slowest));
        }
    }
}

fn labelled(number: u32, version: u32) -> Value {
    let (name, mut slice) = (format!("s{number}"), slice::with([address(version, 0)]));
    let labels = json!({ "discovery.kops.k8s.io/internal-name": name });
    slice["metadata"] = json!({ "name": name, "labels": labels });
    slice
}

/// Events come in order, so the last one's slice tells.
fn await_version(server: &Server, version: u32) {
    let query = dns::query(&format!("s{}.internal.demo.k8s.local", EVENTS - 1), RecordType::A);
    let expected = [address(version, 0).to_string()];
    wait_for("the last slice's new address", Duration::from_secs(60), || {
        (dns::answers(&dns::udp(server.address, &query)) == expected).then_some(())
    });
}
