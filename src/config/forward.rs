//! The `forward` directive.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::syntax::Node;
use super::{Problem, Problems, Tls, Zones};
use crate::wire::{Name, NameRef, Rcode};

const MAX_UPSTREAMS: usize = 15;
const OPTIONS: &[&str] = &[
    "except",
    "force_tcp",
    "prefer_udp",
    "expire",
    "max_fails",
    "policy",
    "health_check",
    "max_concurrent",
    "tls",
    "tls_servername",
    "read_timeout",
    "max_idle_conns",
    "max_age",
    "max_connect_attempts",
    "next",
    "failover",
    "failfast_all_unhealthy_upstreams",
];

#[derive(Debug, Clone, PartialEq)]
pub struct Forward {
    pub from: Zones,
    pub except: Zones,
    pub targets: Vec<Target>,
    pub transport: Transport,
    pub selection: Selection,
    pub tls: Tls,
    pub health_check: HealthCheck,
    /// Zero turns health checking off.
    pub max_fails: u32,
    pub max_concurrent: usize,
    pub max_attempts: Option<usize>,
    pub read_timeout: Duration,
    pub expire: Duration,
    pub max_age: Option<Duration>,
    pub max_idle_connections: Option<usize>,
    /// Replies that send the query on to the block's next `forward`.
    pub next: Vec<Rcode>,
    /// Replies that send the query on to the next upstream.
    pub failover: Vec<Rcode>,
    pub fail_fast: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Target {
    Address(UpstreamAddress),
    ResolvConf(PathBuf),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct UpstreamAddress {
    pub socket: SocketAddr,
    pub tls: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    /// Whichever the client used.
    Follow,
    PreferUdp,
    ForceTcp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Selection {
    Random,
    RoundRobin,
    Sequential,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HealthCheck {
    pub interval: Duration,
    pub recursive: bool,
    pub domain: Name,
}

impl Forward {
    pub fn handles(&self, name: NameRef<'_>) -> bool {
        self.from.contains(name) && !self.except.contains(name)
    }

    /// Whether both take each name's answer from the same servers.
    pub fn routes_like(&self, other: &Self) -> bool {
        (&self.from, &self.except, &self.targets, &self.next)
            == (&other.from, &other.except, &other.targets, &other.next)
    }

    pub fn uses_tls(&self) -> bool {
        self.targets.iter().any(|target| matches!(target, Target::Address(address) if address.tls))
    }

    pub(super) fn parse(node: &Node, problems: &mut Problems) -> Result<Self, Problem> {
        let arguments = node.arguments();
        let [from, targets @ ..] = &arguments[..] else { return Err(node.usage("FROM TO...")) };
        match targets.len() {
            0 => return Err(node.usage("FROM TO...")),
            1..=MAX_UPSTREAMS => {}
            count => {
                return Err(node.error(format!(
                    "{count} upstreams are more than the limit of {MAX_UPSTREAMS}"
                )));
            }
        }
        let targets = targets.iter().map(|text| text.parse().map_err(|cause| node.error(cause)));
        let mut forward = Self {
            targets: targets.filter_map(|target| problems.keep(target)).collect(),
            from: problems.keep(Zones::parse(node, &[from], &Zones::default())).unwrap_or_default(),
            except: Zones::default(),
            transport: Transport::Follow,
            selection: Selection::Random,
            tls: Tls::default(),
            health_check: HealthCheck {
                interval: Duration::from_millis(500),
                recursive: true,
                domain: Name::root(),
            },
            max_fails: 2,
            max_concurrent: 2048,
            max_attempts: None,
            read_timeout: Duration::from_secs(2),
            expire: Duration::from_secs(10),
            max_age: None,
            max_idle_connections: None,
            next: Vec::new(),
            failover: Vec::new(),
            fail_fast: false,
        };
        node.each_option(problems, |option| forward.apply(node, option));
        if node.children().iter().any(|option| option.name().starts_with("tls"))
            && !arguments.iter().any(|target| target.starts_with("tls://"))
        {
            problems.add(
                node.at.warning("no upstream begins with tls://, so queries go out unencrypted"),
            );
        }
        Ok(forward)
    }

    fn apply(&mut self, node: &Node, option: &Node) -> Result<(), Problem> {
        let count = |least: usize| option.number(option.single("INTEGER")?, least..=1_000_000);
        let unless_zero = |count: usize| Some(count).filter(|count| *count > 0);
        let rcodes =
            || option.values::<Rcode>(&option.at_least_one("RCODE...")?, "a response code");
        match option.name() {
            "except" => self.except.0.extend(
                Zones::parse(option, &option.at_least_one("ZONE...")?, &Zones::default())?.0,
            ),
            "force_tcp" | "prefer_udp" => {
                option.flag()?;
                // With both, TCP wins, as in CoreDNS.
                let forced = option.name() == "force_tcp" || self.transport == Transport::ForceTcp;
                self.transport = if forced { Transport::ForceTcp } else { Transport::PreferUdp };
            }
            "policy" => {
                self.selection = match option.arguments()[..] {
                    ["random"] => Selection::Random,
                    ["round_robin"] => Selection::RoundRobin,
                    ["sequential"] => Selection::Sequential,
                    _ => return Err(option.usage("random|round_robin|sequential")),
                }
            }
            "health_check" => self.health_check = HealthCheck::parse(option)?,
            "max_fails" => self.max_fails = count(0)? as u32,
            "max_concurrent" => self.max_concurrent = count(1)?,
            "max_connect_attempts" => self.max_attempts = unless_zero(count(0)?),
            "max_idle_conns" => self.max_idle_connections = unless_zero(count(0)?),
            "read_timeout" => {
                self.read_timeout = option.positive_duration(option.single("DURATION")?)?
            }
            "expire" => self.expire = option.duration(option.single("DURATION")?)?,
            "max_age" => {
                self.max_age =
                    Some(option.duration(option.single("DURATION")?)?).filter(|age| !age.is_zero())
            }
            "tls" => self.tls.read_files(option)?,
            "tls_servername" => self.tls.set_server_name(option)?,
            "next" => self.next.extend(rcodes()?),
            "failover" if rcodes()?.contains(&Rcode::NOERROR) => {
                return Err(option.error("NOERROR is not a failure"));
            }
            "failover" => self.failover.extend(rcodes()?),
            "failfast_all_unhealthy_upstreams" => self.fail_fast = option.flag()?,
            _ => return Err(node.unknown_option(option, OPTIONS)),
        }
        Ok(())
    }
}

impl HealthCheck {
    fn parse(option: &Node) -> Result<Self, Problem> {
        const USAGE: &str = "DURATION [no_rec] [domain NAME]";
        let mut words = option.at_least_one(USAGE)?.into_iter();
        let interval = option.positive_duration(words.next().unwrap_or_default())?;
        let mut check = Self { interval, recursive: true, domain: Name::root() };
        while let Some(word) = words.next() {
            match word {
                "no_rec" => check.recursive = false,
                "domain" => {
                    check.domain =
                        option.domain(words.next().ok_or_else(|| option.usage(USAGE))?)?
                }
                _ => return Err(option.usage(USAGE)),
            }
        }
        Ok(check)
    }
}

impl std::str::FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (rest, tls) = match text.split_once("://") {
            None => (text, false),
            Some(("dns", rest)) => (rest, false),
            Some(("tls", rest)) => (rest, true),
            Some((scheme, _)) => {
                return Err(format!("{scheme}:// is not supported; use dns:// or tls://"));
            }
        };
        let bare = rest.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(rest);
        let with_default_port =
            bare.parse().map(|ip: IpAddr| SocketAddr::new(ip, if tls { 853 } else { 53 }));
        match with_default_port.or_else(|_| rest.parse()) {
            Ok(socket) if socket.port() != 0 => Ok(Self::Address(UpstreamAddress { socket, tls })),
            // A path may name a file that is yet to come. Any other word is more likely a mistyped address.
            _ if rest == text && (text.contains('/') || Path::new(text).is_file()) => {
                Ok(Self::ResolvConf(text.into()))
            }
            _ => Err(format!(
                "`{text}` is not an IP address, with or without a port, or the path of a resolv.conf"
            )),
        }
    }
}

impl fmt::Display for UpstreamAddress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}", if self.tls { "tls://" } else { "" }, self.socket)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(out),
            Self::ResolvConf(path) => path.display().fmt(out),
        }
    }
}
