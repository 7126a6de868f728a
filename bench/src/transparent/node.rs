//! A node whose `kube-dns` address leads to CoreDNS in a pod, and sidecar-dns on it.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::Value;
use testbed::node::network::ip;
use testbed::node::pod::Pod;
use testbed::process::{Process, command, run};
use testbed::scratch::Scratch;
use testbed::sidecar::{Sidecar, Site};
use testbed::wait::wait_until;

use super::client::{Client, service};

pub const KUBE_DNS: SocketAddr =
    SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(198, 51, 100, 10), 53));
pub const API: &str = "api.internal.demo.k8s.local";
pub const TTL: u64 = 30;

pub struct Node {
    pub server: Sidecar,
    /// It has no program, and asks the peers too.
    pub plain: Pod,
    pub cached: Pod,
    _coredns: Process,
    _files: Scratch,
}

impl Node {
    pub fn start(sidecar: &Path) -> Self {
        let (plain, dns) = (Pod::behind_veth("plain", 2), Pod::behind_veth("coredns", 253));
        fs::write("/proc/sys/net/ipv4/ip_forward", "1").expect("turn forwarding on");
        ip("route add default dev coredns");
        let rule = format!("priority -100; ip daddr {} dnat to 203.0.113.253;", KUBE_DNS.ip());
        run(command("nft").arg(format!(
            "table ip proxy {{
                chain prerouting {{ type nat hook prerouting {rule} }}
                chain output {{ type nat hook output {rule} }}
            }}"
        )));
        let files = Scratch::default();
        files.write(
            "zone",
            format!("@ {TTL} SOA ns admin 1 60 60 60 {TTL}\n*.default.svc {TTL} A 192.0.2.80\n"),
        );
        files.write("Corefile", ". {\nerrors\nprometheus\nloadbalance\nfile zone cluster.local\n}");
        let _coredns = Process::spawn(dns.command("coredns").current_dir(files.root()));
        wait_until("CoreDNS", || Client::new(&plain, KUBE_DNS).try_ask(&service(0)).is_some());

        let site = Site::new(sidecar);
        site.files.write("hosts", format!("192.0.2.5 {API}\n"));
        let common = format!(
            "bind {0}\nerrors\nprometheus $HTTP\ncache {TTL}\nforward . {0}",
            KUBE_DNS.ip()
        );
        let common = common.replace("$HTTP", &site.http.to_string());
        site.write_corefile(&format!(
            "internal.demo.k8s.local {{\n{common}\nhosts hosts\n}}\n. {{\n{common}\n}}"
        ));
        fs::create_dir(site.files.path("netns")).expect("make a folder");
        let cached = Pod::behind_veth("cached", 3);
        symlink("/run/netns/cached", site.files.path("netns/cached")).expect("link a namespace");
        let mut serve = site.serve_command();
        serve.args(["--intercept", &KUBE_DNS.ip().to_string(), "--netns-dir", "netns"]);
        let node = Self {
            server: Sidecar { process: Process::spawn(&mut serve), site },
            plain,
            cached,
            _coredns,
            _files: files,
        };
        node.wait_for_pods(1);
        node
    }

    /// Lets the server see a namespace, as soon as that is mounted.
    pub fn list_namespace(&self, name: &str) {
        let link = self.server.site.files.path(&format!("netns/{name}"));
        symlink(format!("/run/netns/{name}"), link).expect("link a namespace");
    }

    pub fn wait_for_pods(&self, count: usize) {
        wait_until("the program in every pod", || self.status()["pods"] == count);
    }

    pub fn status(&self) -> Value {
        let output = self.server.control(&["status", "--json"]);
        serde_json::from_slice::<Value>(&output.stdout).unwrap_or_default()["kernel_cache"].take()
    }

    pub fn count(&self, field: &str) -> f64 {
        self.status()[field].as_f64().expect("a count")
    }
}
