//! `bench/run services`: what `service_watch` costs in a large and busy cluster, and how soon a change shows.

use std::path::Path;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use serde_json::json;
use testbed::cluster::{Cluster, Options as ClusterOptions};
use testbed::coredns::CoreDns;
use testbed::dns::{self, RecordType};
use testbed::sidecar::{Sidecar, Site};
use testbed::wait::{PATIENCE, wait_for};

use crate::report::{Findings, Measure};
use crate::usage;

pub const MARKERS: [&str; 2] = ["<!-- services -->\n", "<!-- end of services -->\n"];
const PATH: &str = "/api/v1/namespaces/default/services";
const WRITERS: usize = 8;
const CHANGES_PER_SECOND: u32 = 100;
/// What each server's cache holds meanwhile.
const CACHED: usize = 5000;
const NEW_SERVICES: usize = 20;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(10_000..=100_000))]
    services: u32,
    /// For how long Services change
    #[arg(long, default_value_t = 40, value_parser = clap::value_parser!(u32).range(1..=600))]
    seconds: u32,
    /// Also put the table into this page, such as docs/performance.md
    #[arg(long, value_name = "PAGE")]
    pub publish: Option<std::path::PathBuf>,
}

/// It needs namespaces of its own.
pub fn run(options: &Options, binary: &Path) -> Findings {
    let cluster = Cluster::start(ClusterOptions::default());
    let count = options.services as usize;
    eprintln!("Making {count} Services");
    in_parallel(count, |index| create(&cluster, &format!("s{index}")));
    let kubeconfig = cluster.admin_kubeconfig().display().to_string();
    let coredns = CoreDns::start(&format!(
        ".:$PORT {{\nbind $IP\nkubernetes cluster.local {{\nkubeconfig {kubeconfig} testbed\nttl 30\n}}\n}}"
    ));
    wait_for("CoreDNS", 3 * PATIENCE, || exists(coredns.site.dns, "s0").then_some(()));

    // Both have a connection to the API server, as on a node.
    let block = format!(
        "endpoints k8s.local {{\nkubeconfig {kubeconfig}\n}}\ncache {{\nsuccess 9984 600 600\n}}\nforward . {}\n",
        coredns.site.dns
    );
    let watch = format!("service_watch {{\nkubeconfig {kubeconfig}\n}}");
    let servers = ["", &watch].map(|watch| Site::new(binary).start_block(&(block.clone() + watch)));
    wait_for("the watch", PATIENCE, || {
        (servers[1].metric("sidecar_dns_service_watch_synced", &[]) == 1.0).then_some(())
    });
    for server in &servers {
        (0..CACHED).for_each(|index| assert!(exists(server.site.dns, &format!("s{index}"))));
    }

    eprintln!("Changing Services for {} s", options.seconds);
    let cpu = || servers.each_ref().map(|it| usage::cpu(it.process.pid()).as_secs_f64());
    let (changes, before, start) =
        ((CHANGES_PER_SECOND * options.seconds) as usize, cpu(), Instant::now());
    in_parallel(changes, |index| {
        sleep(
            (Duration::from_secs(1) / CHANGES_PER_SECOND * index as u32)
                .saturating_sub(start.elapsed()),
        );
        // Not those that are cached, so that the cache stays full.
        let path = format!("{PATH}/s{}", CACHED + index % (count - CACHED));
        cluster.call(
            "PATCH",
            &path,
            &json!({ "metadata": { "annotations": { "change": index.to_string() } } }),
        );
    });
    let (seconds, after) = (start.elapsed().as_secs_f64(), cpu());
    let [plain, watching] = servers.each_ref().map(|it| usage::resident_mib(it.process.pid()));
    let delay = (0..NEW_SERVICES)
        .map(|index| delay(&cluster, &coredns, &servers[1], &format!("new{index}")))
        .max();

    let measures = vec![
        Measure::new("Changes to Services a second", "100", changes as f64 / seconds),
        Measure::new("Extra resident memory, MiB", "<2", watching - plain),
        Measure::new(
            "Extra CPU, % of a core",
            "<2",
            (after[1] - before[1] - (after[0] - before[0])) / seconds * 100.0,
        ),
        Measure::new(
            "Delay behind CoreDNS in resolving a new Service, slowest of 20, ms",
            "≤250",
            delay.unwrap_or_default().as_secs_f64() * 1000.0,
        ),
    ];
    Findings { tables: String::new(), measures }
}

fn in_parallel(count: usize, work: impl Fn(usize) + Sync) {
    let work = &work;
    scope(|scope| {
        (0..WRITERS).for_each(|first| {
            _ = scope.spawn(move || (first..count).step_by(WRITERS).for_each(work))
        })
    });
}

/// An alias takes no address, of which the cluster has few.
fn create(cluster: &Cluster, name: &str) {
    let spec = json!({ "type": "ExternalName", "externalName": "www.example.com" });
    cluster.call("POST", PATH, &json!({ "metadata": { "name": name }, "spec": spec }));
}

fn exists(server: std::net::SocketAddr, service: &str) -> bool {
    !dns::udp(
        server,
        &dns::query(&format!("{service}.default.svc.cluster.local"), RecordType::CNAME),
    )
    .answers
    .is_empty()
}

/// For a Service whose negative answer is cached.
fn delay(cluster: &Cluster, coredns: &CoreDns, server: &Sidecar, name: &str) -> Duration {
    assert!(!exists(server.site.dns, name));
    create(cluster, name);
    let [theirs, ours] = [coredns.site.dns, server.site.dns]
        .map(|it| wait_for(name, PATIENCE, || exists(it, name).then(Instant::now)));
    ours - theirs
}
