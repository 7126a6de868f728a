//! The chart's limits under cgroup v2, which charges BPF maps and programs to the container.

use std::fs;
use std::net::UdpSocket;
use std::ops::Range;
use std::path::Path;

use serde_json::Value;
use testbed::cluster::Cluster;
use testbed::dns;
use testbed::node::network::ip_batch;
use testbed::node::pod::Pod;
use testbed::pods::*;
use testbed::process::command;
use testbed::vm;
use testbed::wait::{PATIENCE, wait_for, wait_until};

use crate::manifests::Checkout;
use crate::sidecar;

const CGROUP: &str = "/sys/fs/cgroup/server";
/// The kubelet's default limit is 110.
const PODS: Range<u8> = 100..210;
/// The cache has room for 19,968 small entries, and a large one counts four times.
const ROOM: u64 = 19_968 / 4;
const NAMES_OF_A_POD: usize = 50;
const MIB: u64 = 1 << 20;

/// Runs outside the guest, where Helm is quicker.
pub fn render_chart(cluster: &Cluster) {
    let checkout = Checkout::new();
    let arguments = "template names deploy/chart -n kube-system -s templates/daemonset.yaml \
        --set mode=transparent,image.repository=sidecar-dns";
    cluster.files.write("daemonset.yaml", checkout.run(checkout.helm(), arguments));
}

/// With the limits that a kubelet would give the server's container.
fn make_cgroup() {
    let chart = fs::read_to_string(vm::cluster_folder().unwrap().join("daemonset.yaml")).unwrap();
    let daemonset: Value = serde_saphyr::from_str(&chart).unwrap();
    let limits = &daemonset["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"];
    let number = |name: &str, unit| -> u64 {
        limits[name].as_str().unwrap().strip_suffix(unit).unwrap().parse().unwrap()
    };
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory +cpu").unwrap();
    fs::create_dir(CGROUP).unwrap();
    let set = |file, value: String| fs::write(Path::new(CGROUP).join(file), value).unwrap();
    set("memory.max", (number("memory", "Mi") * MIB).to_string());
    set("cpu.max", format!("{} 100000", number("cpu", "") * 100_000));
}

fn read(file: &str) -> String {
    fs::read_to_string(Path::new(CGROUP).join(file)).unwrap()
}

fn figure(file: &str, name: &str) -> u64 {
    let value = |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok();
    read(file).lines().find_map(value).unwrap()
}

/// With as few processes as can be, since each takes long to emulate.
fn add_pods() -> Vec<Pod> {
    let on_the_node = PODS.map(|host| {
        format!(
            "netns add pod{host}
            link add pod{host} up type veth peer eth0 netns pod{host}
            route add 203.0.113.{host} dev pod{host}\n"
        )
    });
    ip_batch(&String::from_iter(on_the_node));
    Vec::from_iter(PODS.map(|host| {
        let in_the_pod = format!(
            "link set eth0 up
            address add 203.0.113.{host} peer 203.0.113.1 dev eth0
            route add default via 203.0.113.1"
        );
        let pod = Pod::named(&format!("pod{host}"));
        pod.run(|| ip_batch(&in_the_pod));
        pod
    }))
}

/// Answers each query with 1,000 bytes of a private record type. It parses nothing, to spare the guest's CPU.
fn serve_large_replies(socket: &UdpSocket) {
    let mut buffer = [0; 512];
    while let Ok((length, peer)) = socket.recv_from(&mut buffer) {
        let record = [0xc0, 12, 0xff, 0, 0, 1, 0, 0, 0, 30, 3, 232];
        let mut reply = [&buffer[..length], &record, &[0; 1000]].concat();
        (reply[2], reply[3], reply[7]) = (0x81, 0x80, 1);
        socket.send_to(&reply, peer).unwrap();
    }
}

pub fn a_full_node_fits_in_the_chart_s_limits() {
    make_cgroup();
    fs::write("/proc/sys/net/ipv6/conf/default/router_solicitations", "0").unwrap();
    BareNode::with_dns(|pod| {
        let socket = pod.run(|| UdpSocket::bind((COREDNS, 53))).unwrap();
        std::thread::spawn(move || serve_large_replies(&socket));
    });
    let pods = add_pods();
    let in_the_cgroup = sidecar().wrapped(|serve| {
        let enter = format!(r#"echo $$ >{CGROUP}/cgroup.procs && exec "$0" "$@""#);
        let mut shell = command("sh");
        shell.args(["-c", &enter]).arg(serve.get_program()).args(serve.get_args());
        shell.current_dir(serve.get_current_dir().unwrap());
        shell
    });
    let mut server = in_the_cgroup.start();
    wait_until("every pod", || status(&server)["pods"].as_u64() >= Some(pods.len() as u64 + 2));
    assert_eq!(read("cgroup.procs").lines().count(), 2, "the server and its attaching process");
    let kernel_before = figure("memory.stat", "kernel");

    let queries =
        Vec::from_iter((0..NAMES_OF_A_POD).map(|index| {
            dns::encode(&dns::query(&format!("n{index}.example.com"), 0xff00.into()))
        }));
    let sockets = Vec::from_iter(pods.iter().map(|pod| client(pod, V4)));
    // A server that falls behind keeps fewer replies, so one round may not fill it.
    let entries = wait_for("the cache to fill", 3 * PATIENCE, || {
        for socket in &sockets {
            queries.iter().for_each(|query| drop(exchange(socket, query)));
            server.process.wait_until_idle();
        }
        let entries = status(&server)["entries"].as_u64().unwrap();
        println!("{entries} entries");
        Some(entries).filter(|entries| *entries > ROOM * 9 / 10)
    });

    let (kernel, peak) = (figure("memory.stat", "kernel"), read("memory.peak"));
    println!("{entries} entries; the kernel's share is {kernel} bytes, and the peak {peak}");
    assert!(kernel > kernel_before + entries * 1000, "the entries were charged elsewhere");
    assert_eq!(["max", "oom_kill"].map(|event| figure("memory.events", event)), [0, 0]);
    assert_eq!(server.process.exit_status(), None);
    let last = ask_kernel(&server, sockets.last().unwrap(), &query(API));
    assert_eq!(dns::answers(&last), ["192.0.2.5"]);
}
