//! sidecar-dns with a watch on a real API server, which shares the load's core.

use std::thread::sleep;
use std::time::Instant;

use testbed::cluster::{self, Cluster};
use testbed::dns::{self, RecordType};
use testbed::wait::PATIENCE;

use super::{Lab, footprint, milliseconds};
use crate::figures::Metric;
use crate::question::address;
use crate::servers::{Kind, Server, Setup};
use crate::slice;

const NAME: &str = "bench.internal.demo.k8s.local";

pub fn run(lab: &mut Lab) {
    if !lab.has(&["etcd", "kube-apiserver"]) {
        return;
    }
    let cluster = Cluster::start(cluster::Options::default());
    cluster.call("POST", slice::COLLECTION, &slice::with([address(0, 0)]));
    let kubeconfig = cluster.admin_kubeconfig();
    let (kubeconfig, service) = (kubeconfig.display(), slice::SERVICE);
    let directives = format!("endpoints {{\nkubeconfig {kubeconfig}\nservice {service} {NAME}\n}}");
    for server in lab.start(&Setup { directives, ..lab.setup() }, |kind| kind == Kind::Sidecar) {
        await_version(&server, 0);
        for version in 1..=lab.rounds {
            sleep(lab.round);
            // The watch may hear of a write before the writer does, so the clock starts ahead of it.
            let start = Instant::now();
            cluster.call("PUT", slice::PATH, &slice::with([address(version, 0)]));
            let write_time = start.elapsed();
            await_version(&server, version);
            lab.record(&server, Metric::Change, milliseconds(start.elapsed()));
            lab.record(&server, Metric::ApiWrite, milliseconds(write_time));
        }
        footprint::fill_and_weigh(lab, &server);
        footprint::rest(lab, &[server]);
    }
}

fn await_version(server: &Server, version: u32) {
    let (query, expected) = (dns::query(NAME, RecordType::A), [address(version, 0).to_string()]);
    testbed::wait::wait_for("the slice's new address", PATIENCE, || {
        (dns::answers(&dns::udp(server.address, &query)) == expected).then_some(())
    });
}
