//! The arguments and options of `forward`.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use super::tls;
use crate::corefile::{Node, Problem, Problems, Zones};
use crate::upstream::{HealthCheck, Selection, Settings, Target, Tls, Transport};
use crate::wire::{Name, Rcode};

const MAX_COUNT: usize = 1_000_000;
/// The interval that is used for `health_check 0`.
const SHORTEST_CHECK_INTERVAL: Duration = Duration::from_millis(10);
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
    "next_on_nodata",
    "resolver",
    "source_address",
    "failover",
    "failfast_all_unhealthy_upstreams",
];

pub(super) fn settings(
    node: &Node,
    root: &Path,
    problems: &mut Problems,
) -> Result<Settings, Problem> {
    let arguments = node.arguments();
    let [from, targets @ ..] = &arguments[..] else { return Err(node.usage("FROM TO...")) };
    match targets.len() {
        0 => return Err(node.usage("FROM TO...")),
        1..=MAX_UPSTREAMS => {}
        count => {
            return Err(
                node.error(format!("{count} upstreams are more than the limit of {MAX_UPSTREAMS}"))
            );
        }
    }
    let targets = targets.iter().map(|text| text.parse().map_err(|cause| node.error(cause)));
    let targets = targets.filter_map(|target| problems.keep(target)).collect();
    let from = problems.keep(Zones::parse(node, &[from], &Zones::default())).unwrap_or_default();
    let mut forward = defaults(from, targets);
    node.each_option(problems, |option| apply(&mut forward, node, option, root));
    if node.children().iter().any(|option| option.name().starts_with("tls"))
        && !arguments.iter().any(|target| target.starts_with("tls://"))
    {
        problems
            .add(node.at.warning("no upstream begins with tls://, so queries go out unencrypted"));
    }
    for target in &forward.targets {
        problems.keep(check_target(&forward, target).map_err(|cause| node.error(cause)));
    }
    Ok(forward)
}

fn defaults(from: Zones, targets: Vec<Target>) -> Settings {
    Settings {
        from,
        targets,
        resolvers: Vec::new(),
        source_address: None,
        next_on_nodata: false,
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
    }
}

/// Finds an option that cannot go with `target`.
fn check_target(forward: &Settings, target: &Target) -> Result<(), String> {
    match (target, forward.source_address) {
        _ if target.server_name().is_some() && forward.tls.server_name.is_some() => {
            Err(format!("{target} has a server name of its own, so leave out `tls_servername`"))
        }
        (Target::Address(to), Some(source)) if to.socket.is_ipv4() != source.is_ipv4() => {
            Err(format!("{target} cannot be reached from the `source_address` {source}"))
        }
        _ => Ok(()),
    }
}

fn apply(forward: &mut Settings, node: &Node, option: &Node, root: &Path) -> Result<(), Problem> {
    let count = || option.number(option.single("INTEGER")?, 0..=MAX_COUNT);
    let unless_zero = |count: usize| Some(count).filter(|count| *count > 0);
    let rcodes = || option.values::<Rcode>(&option.at_least_one("RCODE...")?, "a response code");
    match option.name() {
        "except" => forward.except.add(Zones::parse(
            option,
            &option.at_least_one("ZONE...")?,
            &Zones::default(),
        )?),
        "force_tcp" | "prefer_udp" => {
            option.flag()?;
            // With both, TCP wins, as in CoreDNS.
            let forced = option.name() == "force_tcp" || forward.transport == Transport::ForceTcp;
            forward.transport = if forced { Transport::ForceTcp } else { Transport::PreferUdp };
        }
        "policy" => {
            forward.selection = match option.arguments()[..] {
                ["random"] => Selection::Random,
                ["round_robin"] => Selection::RoundRobin,
                ["sequential"] => Selection::Sequential,
                _ => return Err(option.usage("random|round_robin|sequential")),
            }
        }
        "health_check" => forward.health_check = health_check(option)?,
        "max_fails" => forward.max_fails = count()? as u32,
        "max_concurrent" => forward.max_concurrent = unless_zero(count()?).unwrap_or(MAX_COUNT),
        "max_connect_attempts" => forward.max_attempts = unless_zero(count()?),
        "max_idle_conns" => forward.max_idle_connections = unless_zero(count()?),
        "read_timeout" => {
            forward.read_timeout = option.positive_duration(option.single("DURATION")?)?
        }
        "expire" => forward.expire = option.duration(option.single("DURATION")?)?,
        "max_age" => forward.max_age = option.duration_unless_zero()?,
        "tls" => tls::read_files(&mut forward.tls, option, root)?,
        "tls_servername" => forward.tls.server_name = Some(tls::server_name(option)?),
        "next" => forward.next.extend(rcodes()?),
        "next_on_nodata" => forward.next_on_nodata = option.flag()?,
        "resolver" => forward.resolvers = resolvers(option)?,
        "source_address" => {
            forward.source_address = Some(option.value(option.single("IP")?, "an IP address")?)
        }
        "failover" if rcodes()?.contains(&Rcode::NOERROR) => {
            return Err(option.error("NOERROR is not a failure"));
        }
        "failover" => forward.failover.extend(rcodes()?),
        "failfast_all_unhealthy_upstreams" => forward.fail_fast = option.flag()?,
        _ => return Err(node.unknown_option(option, OPTIONS)),
    }
    Ok(())
}

fn resolvers(option: &Node) -> Result<Vec<SocketAddr>, Problem> {
    let resolver = |text: &str| match text.parse() {
        Ok(Target::Address(address)) if !address.tls => Ok(address.socket),
        _ => Err(option.error(format!("`{text}` is not an IP address, with or without a port"))),
    };
    option.at_least_one("IP[:PORT]...")?.into_iter().map(resolver).collect()
}

fn health_check(option: &Node) -> Result<HealthCheck, Problem> {
    const USAGE: &str = "DURATION [no_rec] [domain NAME]";
    let mut words = option.at_least_one(USAGE)?.into_iter();
    let interval = option.duration(words.next().unwrap_or_default())?;
    let interval = if interval.is_zero() { SHORTEST_CHECK_INTERVAL } else { interval };
    let mut check = HealthCheck { interval, recursive: true, domain: Name::root() };
    while let Some(word) = words.next() {
        match word {
            "no_rec" => check.recursive = false,
            "domain" => {
                check.domain = option.domain(words.next().ok_or_else(|| option.usage(USAGE))?)?
            }
            _ => return Err(option.usage(USAGE)),
        }
    }
    Ok(check)
}
