//! Real DNS servers on loopback, to forward to.

use std::net::SocketAddr;
use std::process::Command;

use crate::dns::{self, RecordType, ResponseCode};
use crate::net::unique_address;
use crate::pki::Identity;
use crate::process::{Process, command};
use crate::scratch::Scratch;
use crate::wait::wait_until;

/// The zone that every peer here serves.
pub const ZONE: &str = "example.test";

pub const APEX: &str = "$ORIGIN example.test.\n$TTL 300\n@ SOA ns hostmaster 1 3600 600 86400 120\n@ NS ns\nns A 192.0.2.53\n";

pub struct Peer {
    pub process: Process,
    pub address: SocketAddr,
    pub files: Scratch,
}

/// As these servers write addresses.
fn at(address: SocketAddr) -> String {
    format!("{}@{}", address.ip(), address.port())
}

impl Peer {
    /// `records` are zone file lines, relative to [`ZONE`].
    pub fn nsd(records: &str) -> Self {
        Self::nsd_at(unique_address(), records)
    }

    pub fn nsd_at(address: SocketAddr, records: &str) -> Self {
        let files = Scratch::default();
        files.write("zone", format!("{APEX}{records}\n"));
        let (folder, listen) = (files.root().display(), at(address));
        // The default `tcp-count` of 100 is fewer connections than a flood makes a forwarder open.
        let config = format!(
            "server:\n ip-address: {listen}\n username: \"\"\n chroot: \"\"\n zonesdir: {folder}\n database: \"\"\n \
             pidfile: \"\"\n zonelistfile: list\n xfrdfile: \"\"\n xfrdir: {folder}\n rrl-ratelimit: 0\n tcp-count: 2048\n\
             remote-control:\n control-enable: no\nzone:\n name: {ZONE}\n zonefile: zone\n"
        );
        let config = files.write("nsd.conf", config);
        Self::start(command("nsd").arg("-d").arg("-c").arg(config), address, files)
    }

    /// Signs the zone with keys of its own making.
    pub fn signing_knot(records: &str) -> Self {
        Self::knot_with(records, "on")
    }

    pub fn knot(records: &str) -> Self {
        Self::knot_with(records, "off")
    }

    fn knot_with(records: &str, signing: &str) -> Self {
        let (address, files) = (unique_address(), Scratch::default());
        files.write("zone", format!("{APEX}{records}\n"));
        let (folder, listen) = (files.root().display(), at(address));
        let config = format!(
            "server:\n  listen: {listen}\n  rundir: {folder}\n  udp-workers: 1\n  tcp-workers: 1\n\
             database:\n  storage: {folder}\n\
             zone:\n  - domain: {ZONE}\n    file: {folder}/zone\n    dnssec-signing: {signing}\n"
        );
        let config = files.write("knot.conf", config);
        Self::start(command("knotd").arg("-c").arg(config), address, files)
    }

    pub fn bind_with_zone(records: &str) -> Self {
        Self::bind(records, "no", "")
    }

    /// Recurses, but only by forwarding each of `zones` to `upstream`.
    pub fn bind_in_front(upstream: SocketAddr, zones: &[&str]) -> Self {
        let (ip, port) = (upstream.ip(), upstream.port());
        let zone = |name| {
            format!(
                "zone \"{name}\" {{ type forward; forward only; forwarders {{ {ip} port {port}; }}; }};\n"
            )
        };
        Self::bind("", "yes", &zones.iter().map(zone).collect::<String>())
    }

    /// BIND listens only on an address that an interface has. It is given no root server that it could reach.
    fn bind(records: &str, recursion: &str, zones: &str) -> Self {
        let (port, files) = (unique_address().port(), Scratch::default());
        files.write("zone", format!("{APEX}{records}\n"));
        files.write("hints", ". 60 NS root.\nroot. 60 A 127.255.255.254\n");
        let config = format!(
            "options {{ directory \"{}\"; listen-on port {port} {{ 127.0.0.1; }}; listen-on-v6 {{ none; }};
                pid-file none; session-keyfile none; dnssec-validation no; notify no; check-names primary ignore;
                minimal-responses yes; recursion {recursion}; }};
            controls {{ }};
            zone \".\" {{ type hint; file \"hints\"; }};
            zone \"{ZONE}\" {{ type primary; file \"zone\"; }};
            {zones}",
            files.root().display()
        );
        let config = files.write("named.conf", config);
        let address = ([127, 0, 0, 1], port).into();
        Self::start(command("named").args(["-g", "-n1", "-c"]).arg(config), address, files)
    }

    /// Answers from `records`, which have full names, and never recurses. `tls` is where to serve TLS, and as whom.
    pub fn unbound(records: &[&str], tls: Option<(SocketAddr, &Identity)>) -> Self {
        let (address, files) = (unique_address(), Scratch::default());
        let mut config = format!(
            "server:\n interface: {}\n username: \"\"\n chroot: \"\"\n directory: {}\n pidfile: \"\"\n use-syslog: no\n \
             module-config: iterator\n local-zone: . refuse\n local-zone: {ZONE} static\n \
             local-data: \"{ZONE} 300 SOA ns.{ZONE} hostmaster.{ZONE} 1 3600 600 86400 120\"\n",
            at(address),
            files.root().display(),
        );
        config.extend(records.iter().map(|record| format!(" local-data: \"{record}\"\n")));
        if let Some((address, identity)) = tls {
            files.write("tls.pem", &identity.certificate);
            files.write("tls.key", &identity.key);
            let (listen, port) = (at(address), address.port());
            config += &format!(
                " interface: {listen}\n tls-port: {port}\n tls-service-pem: tls.pem\n tls-service-key: tls.key\n"
            );
        }
        let config = files.write("unbound.conf", config);
        Self::start(command("unbound").arg("-d").arg("-c").arg(config), address, files)
    }

    fn start(command: &mut Command, address: SocketAddr, files: Scratch) -> Self {
        let mut process = Process::spawn(command);
        wait_until("the peer to serve its zone", || {
            assert_eq!(process.exit_status(), None, "the peer exited");
            dns::is_answering(address)
                && dns::udp(address, &dns::query(ZONE, RecordType::SOA)).metadata.response_code
                    == ResponseCode::NoError
        });
        Self { process, address, files }
    }
}

impl Drop for Peer {
    /// NSD's children outlive a parent that is killed outright.
    fn drop(&mut self) {
        if self.process.exit_status().is_none() {
            self.process.signal(crate::process::Signal::TERM);
            self.process.wait_for_exit();
        }
    }
}
