//! The install guide's path from observing to serving all pods, and what a real Prometheus then shows in each mode.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread::{JoinHandle, scope, sleep};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use testbed::dns::{self, RecordType};
use testbed::node::network::{SERVICE_NAME, dns_address};
use testbed::node::pod::Pod;
use testbed::node::{self, CLUSTER_DNS, NODE_IP, POD_PATIENCE};
use testbed::prometheus::{Prometheus, Target};
use testbed::wait::{PATIENCE, wait_for};

use super::helm::Release;
use super::world::{LOCAL_IP, World};

const APP: &str = "names-node";
const SAVED: &str = "Share of CoreDNS's load saved";
const FORECAST: &str = "Share that observeOnly would save";
/// Each round of [`Workload`] has this many queries over UDP, and one over TCP.
const UDP_QUERIES: u32 = 6;
/// A Service's TTL of 5 s would not do: in the last second of each, CoreDNS's cache gives a TTL too short to keep.
const REPEATED: &str = "www.example.com";
const ROUND: Duration = Duration::from_millis(50);
const TIME_LIMIT: Duration = Duration::from_secs(900);

#[test]
#[ignore = "needs root namespaces cargo cc clang buildah setcap busybox containerd runc host-local nft nsenter etcd kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl helm coredns dig prometheus"]
fn the_forecast_and_the_dashboard_hold_from_observing_to_each_mode() {
    node::isolated(|| {
        let world = World::start("prod.example.com");
        world.kubectl("create namespace shop");
        world.kubectl("-n shop wait --for create --timeout 120s serviceaccount/default");
        world.kubectl("-n shop run web --image localhost/client:test");
        world.kubectl(
            "-n shop run shy --image localhost/client:test --annotations sidecar-dns/cache=off",
        );
        world.kubectl("-n shop wait --for condition=Ready --timeout 120s pod/web pod/shy");
        world.wait_for_answer("ordinary", CLUSTER_DNS, SERVICE_NAME, CLUSTER_DNS);
        let prometheus = Prometheus::scraping(&[]);
        scope(|scope| {
            let steps = scope.spawn(|| {
                let release =
                    Release { world: &world, namespace: "kube-system", app: APP, pod: "ordinary" };
                from_observing_to_all(&release, &prometheus);
                with_a_node_address(&release, &prometheus);
            });
            // In place of service discovery, which Debian's Prometheus lacks.
            while !steps.is_finished() {
                prometheus.set_targets(&targets(&world));
                sleep(Duration::from_secs(1));
            }
        });
    });
}

fn from_observing_to_all(release: &Release<'_>, prometheus: &Prometheus) {
    let world = release.world;
    world.checkout.files.write("log", "log n0.svc.cluster.local \"{pod}\"");
    release.roll_out(
        "install names deploy/chart --set mode=transparent,observeOnly=true,logFormat=json --set-file extraDirectives=log \
         --set image.repository=localhost/sidecar-dns,image.tag=test,test.image=localhost/client:test",
    );
    let workload =
        Workload::start(&Pod::of_process(world.node.pid("web", "web").unwrap()), CLUSTER_DNS);
    // The kernel answers four of the six queries that we see, but CoreDNS also gets the one over TCP.
    wait_for_panel(prometheus, FORECAST, 4.0 / 7.0);
    wait_for_panel(prometheus, SAVED, 0.0);
    assert_eq!(counts_of_pods(world), json!({ "served": 4, "left_out": 1 }));
    let log = world.kubectl(&format!("-n kube-system logs {}", world.pod(APP)));
    let lines = Vec::from_iter(log.lines().map(|it| it.parse::<Value>().expect(it)));
    assert!(lines.iter().any(|it| it["pod"] == "shop/web"), "{log}");
    assert!(release.helm("test names --timeout 120s").contains("Succeeded"));

    let upgrade =
        |values| release.roll_out(&format!("upgrade names deploy/chart --reuse-values {values}"));
    upgrade("--set observeOnly=false,pods.namespaces={kube-public,shop}");
    wait_for_panel(prometheus, SAVED, 4.0 / 7.0);
    wait_for_panel(prometheus, FORECAST, 0.0);
    assert_eq!(counts_of_pods(world), json!({ "served": 1, "left_out": 4 }));
    // Its pod runs in kube-public, since the release's namespace is left out.
    assert!(release.helm("test names --timeout 120s").contains("Succeeded"));

    upgrade("--set-json pods.namespaces=[]");
    wait_for_panel(prometheus, SAVED, 4.0 / 7.0);
    assert_eq!(counts_of_pods(world), json!({ "served": 4, "left_out": 1 }));

    let (asked, queries) =
        (workload.finish(), "sidecar_dns_namespace_queries_total{client_namespace='shop'}");
    let counted = prometheus.number(&format!("sum(max_over_time({queries}[1h]))")).unwrap();
    assert!((0.85..=1.0).contains(&(counted / asked)), "{counted} of {asked} queries were counted");
    let peak =
        prometheus.number(&format!("max_over_time(sum(rate({queries}[10s]))[1h:1s])")).unwrap();
    let fastest = f64::from(UDP_QUERIES) / ROUND.as_secs_f64();
    assert!(
        peak < 1.25 * fastest,
        "two upgrades showed {peak} queries a second, of at most {fastest}"
    );
}

fn with_a_node_address(release: &Release<'_>, prometheus: &Prometheus) {
    for mode in ["daemonset", "takeover"] {
        release.roll_out(&format!("upgrade names deploy/chart --reuse-values --set mode={mode}"));
        release.world.wait_for_answer("node-local", LOCAL_IP, SERVICE_NAME, CLUSTER_DNS);
        let workload = Workload::start(&release.world.client("node-local"), LOCAL_IP);
        // This address also caches TCP.
        wait_for_panel(prometheus, SAVED, 5.0 / 7.0);
        workload.finish();
    }
}

fn targets(world: &World) -> Vec<Target> {
    let target = |job, port, pod: &Value| {
        let ip = pod["status"]["podIP"].as_str().unwrap_or(NODE_IP).parse().unwrap();
        Target {
            job,
            address: SocketAddr::new(ip, port),
            pod: pod["metadata"]["name"].as_str().unwrap().into(),
        }
    };
    let of = |app, job, port| {
        Vec::from_iter(
            world.node.pods(&format!("k8s-app={app}")).iter().map(|it| target(job, port, it)),
        )
    };
    [of(APP, "sidecar-dns", 9254), of("kube-dns", "coredns", 9153)].into_iter().flatten().collect()
}

#[track_caller]
fn wait_for_panel(prometheus: &Prometheus, title: &str, expected: f64) {
    let mut last = None;
    wait_for(&format!("\"{title}\" to be {expected:.2}"), POD_PATIENCE, || {
        let shown = prometheus.panel(title, "5s");
        if std::mem::replace(&mut last, shown) != shown {
            println!("{title}: {shown:?}");
        }
        shown.filter(|it| (it - expected).abs() < 0.03)
    });
}

fn counts_of_pods(world: &World) -> Value {
    let status = world
        .kubectl(&format!("-n kube-system exec {} -- /sidecar-dns status --json", world.pod(APP)));
    let cache = &status.parse::<Value>().unwrap()["kernel_cache"];
    assert!(cache["trouble"].is_null(), "{cache}");
    json!({ "served": cache["pods"], "left_out": cache["left_out_pods"] })
}

/// In each round, a pod repeats a name four times over UDP and once over TCP, and asks for two new names.
struct Workload {
    is_stopping: Arc<AtomicBool>,
    thread: JoinHandle<u32>,
}

impl Workload {
    fn start(pod: &Pod, server: &str) -> Self {
        static NAMES: AtomicU32 = AtomicU32::new(0);
        let (is_stopping, server) = (Arc::<AtomicBool>::default(), dns_address(server));
        let (must_stop, start) = (is_stopping.clone(), Instant::now());
        let thread = pod.spawn(move || {
            let (mut rounds, repeated) = (0, dns::query(REPEATED, RecordType::A));
            while !must_stop.load(Relaxed) && start.elapsed() < TIME_LIMIT {
                let new = || {
                    dns::query(
                        &format!("n{}.svc.cluster.local", NAMES.fetch_add(1, Relaxed)),
                        RecordType::A,
                    )
                };
                let socket = dns::udp_socket(server, PATIENCE).unwrap();
                for query in [&repeated, &repeated, &repeated, &repeated, &new(), &new()] {
                    socket.send(&dns::encode(query)).unwrap();
                    dns::receive(&socket).expect("a reply");
                }
                dns::tcp(server, &repeated);
                rounds += 1;
                sleep(ROUND);
            }
            rounds
        });
        Self { is_stopping, thread }
    }

    /// Gives the number of its queries over UDP.
    fn finish(self) -> f64 {
        self.is_stopping.store(true, Relaxed);
        f64::from(UDP_QUERIES * self.thread.join().expect("the workload"))
    }
}
