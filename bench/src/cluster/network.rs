//! Network namespaces, each routed over a veth from the namespace of the thread that made it.

use std::io::Write;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Stdio;

use testbed::node::pod::Pod;
use testbed::process::command;
use testbed::wait::wait_until;

/// As Calico has it.
const GATEWAY: &str = "169.254.1.1";
const MACS: [&str; 2] = ["02:00:00:00:00:01", "02:00:00:00:00:02"];

pub struct Namespace {
    name: String,
    pub inside: Pod,
}

impl Namespace {
    pub fn path(name: &str) -> PathBuf {
        format!("/run/netns/{name}").into()
    }

    /// The outer end of its veth has the same name.
    pub fn add(name: &str, address: Ipv4Addr) -> Self {
        // Neighbours are static, since all namespaces share a table of 1,024 learned ones.
        let [outer, inner] = MACS;
        ip(&format!(
            "netns add {name}
            link add {name} address {outer} up type veth peer eth0 address {inner} netns {name}
            route add {address} dev {name}
            neighbour add {address} lladdr {inner} dev {name}"
        ));
        let inside = Pod::named(name);
        inside.run(|| {
            ip(&format!(
                "link set lo up
                link set eth0 addrgenmode none
                link set eth0 up
                address add {address} dev eth0
                neighbour add {GATEWAY} lladdr {outer} dev eth0
                route add default via {GATEWAY} dev eth0 onlink"
            ));
            wait_for_carrier("eth0");
        });
        wait_for_carrier(name);
        Self { name: name.to_owned(), inside }
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // A namespace that stays ends with the run.
        let _ = command("ip").args(["netns", "delete", &self.name]).output();
    }
}

/// Until the kernel has seen the carrier, an end drops packets.
fn wait_for_carrier(interface: &str) {
    wait_until("a veth's carrier", || ip(&format!("link show {interface}")).contains("state UP"));
}

/// Runs one command a line.
fn ip(script: &str) -> String {
    let mut ip = command("ip");
    ip.args(["-batch", "-"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut ip = ip.spawn().expect("start ip");
    writeln!(ip.stdin.take().expect("a pipe"), "{script}").expect("write to ip");
    let output = ip.wait_with_output().expect("wait for ip");
    assert!(output.status.success(), "ip failed on:\n{script}\n{output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}
