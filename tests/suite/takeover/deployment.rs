//! The commands of `deploy/takeover`, on both IP families.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use testbed::dns;
use testbed::node::CLUSTER_DNS;
use testbed::node::network::{CLUSTER_DNS_V6, Network, ProxyMode, dns_address, lookup};
use testbed::pods::*;
use testbed::process::Process;
use testbed::sidecar::Site;
use testbed::steady::SteadyClient;
use testbed::wait::{PATIENCE, wait_until};

pub const ADDRESSES: [&str; 4] = [CLUSTER_DNS, LOCAL_IP, CLUSTER_DNS_V6, LOCAL_IP_V6];

pub struct Takeover {
    pub network: Network,
    pub site: Site,
}

impl Takeover {
    pub fn start(mode: ProxyMode) -> Self {
        Self::on(Network::start(mode))
    }

    pub fn on(network: Network) -> Self {
        let takeover = Self { network, site: crate::site() };
        takeover.site.files.write("hosts", "127.0.0.1 localhost\n");
        takeover.write_corefile(|shipped| shipped);
        takeover
    }

    /// The shipped Corefile, with files of our own, and the IPv6 addresses in place of the Service.
    pub fn write_corefile(&self, change: impl FnOnce(String) -> String) {
        let corefile = shipped_file("takeover/Corefile")
            .replace("bind ", &format!("bind {LOCAL_IP_V6} {CLUSTER_DNS_V6} "))
            .replace("{$CLUSTER_DNS} service://kube-system/kube-dns", "{$CLUSTER_DNS}");
        self.site.files.replace("Corefile", change(corefile));
    }

    pub fn setup_node(&self) -> Command {
        let mut setup = self.site.command();
        setup.args(["setup-node", LOCAL_IP, LOCAL_IP_V6]);
        setup.args(["--intercept", CLUSTER_DNS, "--intercept", CLUSTER_DNS_V6]);
        setup
    }

    /// Each server has a control socket of its own, as each pod has.
    pub fn serve(&self, name: &str) -> Command {
        let mut serve = intercepting(&self.site, name);
        add_settings(&mut serve, &self.network.cluster);
        serve.envs([("CLUSTER_DNS", CLUSTER_DNS), ("LOCAL_IP", LOCAL_IP), ("HTTP_PORT", "9254")]);
        serve
    }

    pub fn start_server(&self, name: &str) -> Process {
        let server = Process::spawn(&mut self.serve(name));
        self.site.wait_until_ready(name);
        server
    }

    /// TCP comes only to our socket, so this tells who has the address.
    pub fn holds(&self, address: &str) -> bool {
        let (server, query) = (dns_address(address), dns::framed(&self.network.cluster.host()));
        let reply = self.network.routed.run(|| {
            let mut stream = TcpStream::connect_timeout(&server, Duration::from_secs(1))?;
            stream.set_read_timeout(Some(Duration::from_secs(1)))?;
            stream.write_all(&query)?;
            dns::read_frame(&mut stream)
        });
        reply.is_ok_and(|reply| !dns::decode(&reply).answers.is_empty())
    }

    /// Only we know it.
    pub fn resolves_api_name(&self, server: &str) -> bool {
        let cluster = &self.network.cluster;
        let expected = [cluster.options.address.to_string()];
        lookup(&self.network.routed, server, &cluster.host()).is_some_and(|got| got == expected)
    }

    /// The manual lets a server that has stalled for 200 ms leave a query to CoreDNS. So a miss is excused if
    /// the server with the control socket `name` has counted a lapse of its heartbeat, and then answers.
    #[track_caller]
    pub fn assert_resolves_api_name(&self, name: &str, address: &str) {
        // A lapse is counted only for a query that would have been handed over, which one to a held address is not.
        let reveal_lapse = || {
            let absent = format!("absent.internal.{}", self.network.cluster.options.name);
            send(&client(&self.network.routed, CLUSTER_DNS), &query(&absent));
        };
        reveal_lapse();
        // A starved server may take over a second to come to a query that it was handed.
        let cluster = &self.network.cluster;
        let socket = client(&self.network.routed, address);
        send(&socket, &query(&cluster.host()));
        let got = receive_within(&socket, PATIENCE).map(|reply| dns::answers(&reply));
        if got.as_ref().is_some_and(|it| *it == [cluster.options.address.to_string()]) {
            return;
        }
        reveal_lapse();
        let output = self.site.control(name, &["status", "--json"]);
        let status: Value = serde_json::from_slice(&output.stdout).unwrap();
        let given_up = &status["kernel_cache"]["given_up"];
        assert!(
            given_up["no_heartbeat"].as_u64() > Some(0),
            "{got:?} for the API name at {address}; given up: {given_up}; status: {status}"
        );
        wait_until("the API name after a stall", || self.resolves_api_name(address));
    }

    /// A client in each pod.
    pub fn ask_steadily(&self, servers: &[&str], name: &str) -> [SteadyClient; 2] {
        let servers: Vec<_> = servers.iter().copied().map(dns_address).collect();
        [&self.network.bridged, &self.network.routed]
            .map(|pod| SteadyClient::start(pod, &servers, name))
    }
}
