//! Each server's configuration: the same names, one worker, no query log, no rate limit, no DNSSEC.

use std::fmt::Write;
use std::net::{Ipv4Addr, SocketAddr};

use testbed::scratch::Scratch;

use super::{Kind, free_address};
use crate::question::{address, local_name};

/// The usual number of local names.
pub const NAMES: u32 = 1_000;
/// Alone in its folder, which is how dnsmasq can watch it.
pub const HOSTS: &str = "hosts.d/hosts";
/// The only interface with the kernel cache, so that the peers do not pay for its program.
pub const CACHED_VETH: &str = "veth-cached";
const SOA: &str = "k8s.local. 30 IN SOA ns.k8s.local. hostmaster.k8s.local. 1 7200 1800 86400 5";

#[derive(Clone)]
pub struct Setup {
    pub names: u32,
    pub addresses_a_name: u32,
    pub upstream: SocketAddr,
    /// Only the Corefile names them.
    pub more_upstreams: Vec<SocketAddr>,
    /// More directives for the Corefile's local block.
    pub directives: String,
    pub is_for_pods: bool,
    /// Whether the Corefile has `file` in place of `hosts`.
    pub is_zone_file: bool,
}

impl Setup {
    pub fn new(upstream: SocketAddr) -> Self {
        Self {
            names: NAMES,
            addresses_a_name: 3,
            upstream,
            more_upstreams: Vec::new(),
            directives: String::new(),
            is_for_pods: false,
            is_zone_file: false,
        }
    }

    pub fn hosts(&self) -> String {
        self.lines(|text, name, address| writeln!(text, "{address}\t{name}"))
    }

    /// Its serial is the number of names, since CoreDNS and Knot load only a higher one.
    pub fn zone(&self) -> String {
        let records = self.lines(|text, name, address| writeln!(text, "{name}. 30 IN A {address}"));
        let soa = SOA.replace(" 1 ", &format!(" {} ", self.names));
        format!("{soa}\nk8s.local. 30 IN NS ns.k8s.local.\nns.k8s.local. 30 IN A 127.0.0.1\n")
            + &records
    }

    fn lines(&self, line: impl Fn(&mut String, &str, Ipv4Addr) -> std::fmt::Result) -> String {
        let mut text = String::new();
        for index in 0..self.names {
            for nth in 0..self.addresses_a_name {
                line(&mut text, &local_name(index), address(index, nth)).expect("write a string");
            }
        }
        text
    }
}

/// Writes the server's files, and gives its arguments.
pub fn write(kind: Kind, listen: SocketAddr, setup: &Setup, files: &Scratch) -> Vec<String> {
    let (ip, port, folder) = (listen.ip(), listen.port(), files.root().display());
    let (upstream_ip, upstream_port) = (setup.upstream.ip(), setup.upstream.port());
    let arguments: &[&str] = match kind {
        Kind::Echo => &["echo", &listen.to_string()],
        Kind::Relay => &["relay", &listen.to_string(), &setup.upstream.to_string()],
        Kind::Sidecar | Kind::Kernel | Kind::Coredns => {
            match setup.is_zone_file {
                true => files.write("zone", setup.zone()),
                false => files.write(HOSTS, setup.hosts()),
            };
            files.write("Corefile", corefile(kind, listen, setup));
            match kind {
                Kind::Sidecar => &["-conf", "Corefile", "--control", "control.sock"],
                Kind::Kernel => &[
                    "-conf",
                    "Corefile",
                    "--control",
                    "control.sock",
                    "--kernel-cache",
                    CACHED_VETH,
                ],
                _ => &["-conf", "Corefile"],
            }
        }
        Kind::Dnsmasq => {
            files.write(HOSTS, setup.hosts());
            let config = format!(
                "listen-address={ip}\nport={port}\nbind-interfaces\nno-resolv\nno-hosts
                hostsdir={folder}/hosts.d\nlocal=/k8s.local/\nlocal-ttl=30
                server={upstream_ip}#{upstream_port}\ncache-size=20000\ndns-forward-max=1024\n"
            );
            files.write("config", config);
            // In this mode it also serves TCP without a fork for each connection.
            &["--no-daemon", "--log-facility=-", "--conf-file=config"]
        }
        Kind::Unbound => {
            let records =
                setup.lines(|text, name, ip| writeln!(text, "local-data: '{name}. 30 A {ip}'"));
            let config = format!(
                "server:\ninterface: {ip}@{port}\nnum-threads: 1\ndo-ip6: no
                access-control: 192.0.2.0/24 allow\naccess-control: 203.0.113.0/24 allow
                username: ''\nchroot: ''\npidfile: ''\ndirectory: '{folder}'\nuse-syslog: no
                module-config: iterator\ndo-not-query-localhost: no\nqname-minimisation: no
                msg-cache-size: 16m\nrrset-cache-size: 32m
                local-zone: k8s.local. static\nlocal-data: '{SOA}'\n{records}
                forward-zone:\nname: .\nforward-addr: {upstream_ip}@{upstream_port}\n"
            );
            files.write("config", config);
            &["-d", "-c", &format!("{folder}/config")]
        }
        Kind::Nsd => {
            files.write("zone", setup.zone());
            files.write("config", nsd_config(listen, files));
            &["-d", "-c", &format!("{folder}/config")]
        }
        Kind::Knot => {
            files.write("zone", setup.zone());
            let config = format!(
                "server:\n  listen: {ip}@{port}\n  rundir: {folder}\n  \
                udp-workers: 1\n  tcp-workers: 1\n  background-workers: 1\n\
                database:\n  storage: {folder}\n\
                zone:\n  - domain: k8s.local\n    file: {folder}/zone\n"
            );
            files.write("config", config);
            &["-c", "config"]
        }
        Kind::Gdnsd => {
            files.write("zones/k8s.local", setup.zone());
            let config = format!(
                "options => {{ listen => {listen}, udp_threads => 1, tcp_threads => 1,
                run_dir => {folder}/run, state_dir => {folder}/state }}\n"
            );
            files.write("config", config);
            &["-c", &folder.to_string(), "start"]
        }
    };
    arguments.iter().map(|&argument| argument.to_owned()).collect()
}

fn nsd_config(listen: SocketAddr, files: &Scratch) -> String {
    let (ip, port, folder) = (listen.ip(), listen.port(), files.root().display());
    format!(
        r#"server:
        ip-address: {ip}@{port}
        server-count: 1
        minimal-responses: yes
        rrl-ratelimit: 0
        rrl-whitelist-ratelimit: 0
        username: ""
        database: ""
        pidfile: ""
        zonesdir: "{folder}"
        xfrdir: "{folder}"
        xfrdfile: xfrd.state
        zonelistfile: zone.list
        remote-control:
        control-enable: no
        zone:
        name: k8s.local
        zonefile: zone
        "#
    )
}

/// Local names have a block of their own, which spares CoreDNS its cache on the way to `hosts`.
fn corefile(
    kind: Kind,
    listen: SocketAddr,
    Setup { upstream, more_upstreams, directives, is_zone_file, .. }: &Setup,
) -> String {
    let more: String = more_upstreams.iter().map(|address| format!(" {address}")).collect();
    let port = listen.port();
    let shortcut = if kind == Kind::Kernel { "search_shortcut cluster.local\n" } else { "" };
    let source = match is_zone_file {
        true => "file zone {\nreload 2s\n}".into(),
        false => format!("hosts {HOSTS} {{\nttl 30\n}}"),
    };
    let common = format!("bind {}\nerrors\nprometheus {}", listen.ip(), free_address());
    format!(
        "k8s.local:{port} {{\n{common}\n{source}\n{directives}\n}}\n\
        .:{port} {{\n{common}\ncache\n{shortcut}loop\nforward . {upstream}{more}\n}}\n"
    )
}
