//! A node with one pod, our server, and CoreDNS as its upstream.

use std::net::{SocketAddr, UdpSocket};
use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use testbed::coredns::CoreDns;
use testbed::dns::Message;
use testbed::namespace::add_address;
use testbed::node::network::{dns_address, ip};
use testbed::node::pod::Pod;
pub use testbed::pods::*;
use testbed::scratch::Scratch;
use testbed::sidecar::{Sidecar, Site};
use testbed::wait::wait_until;

pub const V4: &str = "192.0.2.53";
pub const V6: &str = "2001:db8::53";
/// How long the kernel may lag behind a change.
pub const LAG: Duration = Duration::from_millis(50);
pub const PLAIN: &str = "hosts hosts k8s.local
cache {
    success 9984 3600 0
    denial 9984 3600 0
}
forward . $UPSTREAM";

const UPSTREAM_ZONE: &str = "
@       2   SOA   ns admin 1 60 60 60 2
@       300 NS    ns
ns      300 A     192.0.2.100
long    300 A     192.0.2.101
long    300 AAAA  2001:db8::101
short   2   A     192.0.2.102
short   2   A     192.0.2.103
four    4   A     192.0.2.104
alias   300 CNAME short
mail    300 MX    10 long
text    3   TXT   odd
*.wild  300 A     192.0.2.105
";

pub struct Node {
    pub server: Sidecar,
    pub pod: Pod,
    pub upstream: CoreDns,
}

impl Node {
    pub fn start(directives: &str) -> Self {
        let node = Self::start_as(directives, |serve| serve);
        node.wait_for_interfaces(&["veth0"]);
        node
    }

    /// `wrap` may change the server's command.
    pub fn start_as(directives: &str, wrap: impl FnOnce(Command) -> Command) -> Self {
        add_address(V4);
        ip(&format!("address add {V6} dev lo nodad"));
        let zone = Scratch::default();
        let path = zone.write("zone", UPSTREAM_ZONE);
        let upstream = CoreDns::start(&format!(
            ".:$PORT {{\nbind $IP\nprometheus $HTTP\nfile {} example.org {{\nreload 0\n}}\n}}",
            path.display()
        ));
        let site = Site { dns: dns_address(V4), ..crate::site() };
        site.files.write("hosts", hosts("192.0.2.5"));
        site.files.write("zone", "@ 60 SOA ns admin 1 60 60 60 60\nwww 60 A 192.0.2.80\nout 60 CNAME short.example.org.\n");
        write_corefile(&site, upstream.site.dns, directives);
        let pod = Pod::behind_veth("veth0", 2);
        let mut serve = site.serve_command();
        serve.args(["--kernel-cache", "veth*", "--kernel-cache", "cali?"]);
        Self { server: site.start_with(&mut wrap(serve)), pod, upstream }
    }

    pub fn write_corefile(&self, directives: &str) {
        write_corefile(&self.server.site, self.upstream.site.dns, directives);
    }

    pub fn status(&self) -> Value {
        let output = self.server.control(&["status", "--json"]);
        serde_json::from_slice::<Value>(&output.stdout).unwrap_or_default()["kernel_cache"].take()
    }

    #[track_caller]
    pub fn wait_for_interfaces(&self, names: &[&str]) {
        wait_until(&format!("the kernel cache on {names:?}"), || {
            self.status()["interfaces"] == Value::from(names)
        });
    }

    pub fn kernel_replies(&self) -> u64 {
        self.server.metric("sidecar_dns_kernel_cache_replies_total", &[]) as u64
    }

    #[track_caller]
    pub fn ask_kernel(&self, socket: &UdpSocket, query: &Message) -> Message {
        ask_kernel(&self.server, socket, query)
    }

    pub fn explain(&self, name: &str) -> String {
        String::from_utf8(self.server.control(&["explain", name]).stdout).unwrap()
    }
}

fn write_corefile(site: &Site, upstream: SocketAddr, directives: &str) {
    let directives = directives.replace("$UPSTREAM", &upstream.to_string());
    site.write_corefile(&Site::root_block(&format!("bind {V6}\nmultisocket\n{directives}")));
}
