//! The commands of `deploy/takeover`, on both IP families.

use std::io::Write;
use std::net::TcpStream;
use std::ops::Range;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use serde_json::Value;
use testbed::dns;
use testbed::node::network::{CLUSTER_DNS_V6, Network, ProxyMode, dns_address, lookup};
use testbed::node::{CLUSTER_DNS, NODE_IP};
pub use testbed::pods::node_state;
use testbed::process::{Process, Signal};
use testbed::sidecar::Site;
use testbed::steady::SteadyClient;
use testbed::wait::{PATIENCE, wait_until};

pub const LOCAL_IP: &str = "169.254.20.11";
pub const LOCAL_IP_V6: &str = "2001:db8:9::11";
pub const ADDRESSES: [&str; 4] = [CLUSTER_DNS, LOCAL_IP, CLUSTER_DNS_V6, LOCAL_IP_V6];
pub const LOCAL_IPS: [&str; 2] = [LOCAL_IP, LOCAL_IP_V6];
const INTERCEPT: [&str; 4] = ["--intercept", CLUSTER_DNS, "--intercept", CLUSTER_DNS_V6];

pub struct Takeover {
    pub network: Network,
    pub site: Site,
}

impl Takeover {
    pub fn start(mode: ProxyMode) -> Self {
        let takeover = Self { network: Network::start(mode), site: crate::site() };
        takeover.site.files.write("hosts", "127.0.0.1 localhost\n");
        takeover.write_corefile(|shipped| shipped);
        takeover
    }

    /// The shipped Corefile, with files of our own, and the IPv6 addresses in place of the Service.
    pub fn write_corefile(&self, change: impl FnOnce(String) -> String) {
        let corefile = include_str!("../../../deploy/takeover/Corefile")
            .replace("bind ", &format!("bind {LOCAL_IP_V6} {CLUSTER_DNS_V6} "))
            .replace("{$CLUSTER_DNS} service://kube-system/kube-dns", "{$CLUSTER_DNS}")
            .replace("/node/etc/hosts", "hosts")
            .replace("/tmp/", "");
        self.site.files.replace("Corefile", change(corefile));
    }

    pub fn setup_node(&self) -> Command {
        let mut setup = self.site.command();
        setup.args(["setup-node", LOCAL_IP, LOCAL_IP_V6]).args(INTERCEPT);
        setup
    }

    /// Each server has a control socket of its own, as each pod has.
    pub fn serve(&self, name: &str) -> Command {
        let mut serve = self.site.command();
        serve.args(["-conf", "Corefile", "--control", name]).args(INTERCEPT);
        serve.env("KUBECONFIG", self.network.cluster.admin_kubeconfig()).envs([
            ("CLUSTER_NAME", self.network.cluster.options.name.as_str()),
            ("CLUSTER_DOMAIN", "cluster.local"),
            ("CLUSTER_DNS", CLUSTER_DNS),
            ("LOCAL_IP", LOCAL_IP),
            ("HTTP_PORT", "9254"),
            ("NODE_IP", NODE_IP),
        ]);
        serve
    }

    pub fn start_server(&self, name: &str) -> Process {
        let server = Process::spawn(&mut self.serve(name));
        wait_until("the server to be ready", || self.status(name).status.success());
        server
    }

    pub fn status(&self, name: &str) -> Output {
        self.site.command().args(["status", "--control", name]).output().unwrap()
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
            let query = dns::encode(&dns::query(&absent, dns::RecordType::A));
            let socket = || dns::udp_socket(dns_address(CLUSTER_DNS), Duration::from_secs(1));
            self.network.routed.run(|| socket()?.send(&query)).unwrap();
        };
        reveal_lapse();
        // A starved server may take over a second to come to a query that it was handed.
        let cluster = &self.network.cluster;
        let query = dns::encode(&dns::query(&cluster.host(), dns::RecordType::A));
        let reply =
            self.network.routed.run(|| dns::try_udp(dns_address(address), &query, PATIENCE));
        let got = reply.map(|it| dns::answers(&dns::decode(&it)));
        if got.as_ref().is_ok_and(|it| *it == [cluster.options.address.to_string()]) {
            return;
        }
        reveal_lapse();
        let output = self.site.command().args(["status", "--json", "--control", name]).output();
        let status: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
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

#[track_caller]
pub fn assert_no_failure(clients: [SteadyClient; 2], during: &str) {
    let answered = clients.map(|client| client.assert_no_failure(during));
    println!("{during}: {answered:?} answered, none failed");
}

/// Each kill lasts from the signal to the process's end. Gives the figures.
#[track_caller]
pub fn assert_only_kills_failed(clients: [SteadyClient; 2], kills: &[Range<Instant>]) -> String {
    // How long a query may have waited in the server on a loaded machine.
    const IN_FLIGHT: Duration = Duration::from_millis(250);
    let was_in_flight =
        |sent| kills.iter().any(|kill| (kill.start - IN_FLIGHT..kill.end).contains(&sent));
    let figures = clients.map(SteadyClient::finish).map(|mut report| {
        let (answered, lost) = (report.answered, report.failures.len());
        report.failures.retain(|failure| !was_in_flight(failure.sent));
        assert!(report.failures.is_empty(), "{report:#?} beside {kills:#?}");
        format!("{} kills: {answered} queries answered, {lost} lost\n", kills.len())
    });
    figures.concat()
}

pub fn stop(mut process: Process) {
    process.signal(Signal::TERM);
    assert!(process.wait_for_exit().success());
}
