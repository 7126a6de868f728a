//! The servers that are compared, each on the server's core from its first instruction.

pub mod configure;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::ValueEnum;
pub use configure::{CACHED_VETH, HOSTS, NAMES, Setup};
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CpuSet, sched_setaffinity};
use testbed::dns;
use testbed::process::{Process, command, find_program};
use testbed::scratch::Scratch;

use crate::load::{Client, Mix};
use crate::question::{Expected, NXDOMAIN, Question, SERVFAIL};
use crate::usage;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Kind {
    Echo,
    /// The limit for a forwarded miss, and used for nothing else.
    Relay,
    Sidecar,
    /// With `--kernel-cache` and `search_shortcut`, which only the work from a pod uses.
    Kernel,
    Coredns,
    Dnsmasq,
    Unbound,
    Nsd,
    Knot,
    Gdnsd,
}

impl Kind {
    pub const PEERS: [Self; 6] =
        [Self::Coredns, Self::Dnsmasq, Self::Unbound, Self::Nsd, Self::Knot, Self::Gdnsd];

    pub fn name(self) -> &'static str {
        match self {
            Self::Echo => "echo",
            Self::Relay => "relay",
            Self::Sidecar => "sidecar-dns",
            Self::Kernel => "+ kernel cache",
            Self::Coredns => "CoreDNS",
            Self::Dnsmasq => "dnsmasq",
            Self::Unbound => "Unbound",
            Self::Nsd => "NSD",
            Self::Knot => "Knot",
            Self::Gdnsd => "gdnsd",
        }
    }

    pub fn forwards(self) -> bool {
        matches!(self, Self::Sidecar | Self::Kernel | Self::Coredns | Self::Dnsmasq | Self::Unbound)
    }

    /// Its own, since a resolver can ask only port 53.
    pub fn node_address(self) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, 100 + self as u8)
    }

    /// How many queries it takes on a connection before it hangs up.
    pub fn tcp_lifetime(self) -> usize {
        match self {
            Self::Coredns => 128,
            Self::Dnsmasq => 100,
            _ => usize::MAX,
        }
    }

    pub fn program(self, sidecar: &Path) -> Option<PathBuf> {
        match self {
            Self::Echo | Self::Relay => std::env::current_exe().ok(),
            Self::Sidecar | Self::Kernel => Some(sidecar.to_owned()),
            Self::Knot => find_program("knotd"),
            _ => find_program(&self.name().to_lowercase()),
        }
    }

    /// The first dotted number that the program prints about itself.
    pub fn version(self, program: &Path) -> Option<String> {
        let flag = match self {
            Self::Echo | Self::Relay | Self::Kernel => return None,
            Self::Sidecar | Self::Coredns => "-version",
            Self::Dnsmasq | Self::Nsd => "-v",
            Self::Unbound | Self::Knot | Self::Gdnsd => "-V",
        };
        let output = Command::new(program).arg(flag).output().ok()?;
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
            .split(|letter: char| !letter.is_ascii_digit() && letter != '.')
            .find(|word| word.trim_matches('.').contains('.'))
            .map(str::to_owned)
    }
}

pub struct Server {
    pub kind: Kind,
    pub address: SocketAddr,
    pub setup: Setup,
    /// From the start of the process to its first right answer.
    pub start_time: Duration,
    core: usize,
    process: Process,
    pub files: Scratch,
}

impl Server {
    pub fn start(kind: Kind, program: &Path, core: usize, setup: &Setup) -> Self {
        let files = Scratch::default();
        let address =
            if setup.is_for_pods { (kind.node_address(), 53).into() } else { free_address() };
        let mut pinned = command("taskset");
        pinned.current_dir(files.root()).args(["-c", &core.to_string()]).arg(program);
        pinned.args(configure::write(kind, address, setup, &files));

        let start = Instant::now();
        let process = Process::spawn(&mut pinned);
        let (setup, start_time) = (setup.clone(), Duration::ZERO);
        let mut server = Self { kind, address, setup, start_time, core, process, files };
        // The last name, so that a server that answers while it loads gains nothing by it.
        server.await_name(server.setup.names - 1);
        server.start_time = start.elapsed();
        server
    }

    pub fn expected(&self) -> Expected {
        Expected {
            addresses_a_name: self.setup.addresses_a_name,
            constant: self.kind == Kind::Echo,
            local_denial: if self.kind == Kind::Coredns { SERVFAIL } else { NXDOMAIN },
        }
    }

    pub fn client(&self, mix: Mix) -> Client {
        Client::new(self.address, mix, self.expected())
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Knot moves its workers to cores of its own choice, the load's among them.
    pub fn pin_again(&self) {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.pid())).into_iter().flatten();
        for thread in threads.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()) {
            // This fails only for a thread that has just ended.
            let _ = pin(Pid::from_raw(thread), self.core);
        }
    }

    pub fn cpu(&self) -> Duration {
        usage::cpu(self.pid())
    }

    /// Only sidecar-dns has one.
    pub fn status(&self) -> serde_json::Value {
        let mut status = Command::new(format!("/proc/{}/exe", self.pid()));
        status.current_dir(self.files.root()).args([
            "status",
            "--json",
            "--control",
            "control.sock",
        ]);
        serde_json::from_slice(&status.output().expect("run status").stdout).unwrap_or_default()
    }

    /// Whether a local name has its addresses.
    pub fn ask_name(&self, index: u32) -> Result<(), String> {
        let (question, mut query) = (Question::local(index), [0; _]);
        let length = question.write(1, &mut query);
        let reply = dns::try_udp(self.address, &query[..length], Duration::from_millis(100));
        question.check(&reply.map_err(|error| error.to_string())?, self.expected())
    }

    /// Asks until a local name has its addresses. The pauses add 0.2 ms or 1% to the wait.
    pub fn await_name(&mut self, index: u32) {
        let start = Instant::now();
        while let Err(fault) = self.ask_name(index) {
            let name = self.kind.name();
            assert_eq!(self.process.exit_status(), None, "{name} exited");
            assert!(start.elapsed().as_secs() < 90, "{name} gives no right answer: {fault}");
            sleep((start.elapsed() / 100).max(Duration::from_micros(200)));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        kill_descendants(self.pid());
    }
}

/// NSD's children would outlive it.
pub fn kill_descendants(pid: u32) {
    for &child in &usage::family(pid)[1..] {
        let _ = Pid::from_raw(child as i32).map(|pid| kill_process(pid, Signal::KILL));
    }
}

/// Confines a thread, or else the calling one, to a core.
pub fn pin(thread: Option<Pid>, core: usize) -> rustix::io::Result<()> {
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(thread, &only)
}

/// Some peers listen only on an address that an interface has.
pub fn free_address() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, testbed::net::unique_address().port()).into()
}
