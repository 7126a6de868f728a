//! Keeps the addresses of an upstream that is given by its host name.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tracing::{info, warn};

use super::set::{FirstLookup, UpstreamSet};
use super::transport::over_sockets;
use super::{HostTarget, Plan, Transport, Upstream, UpstreamAddress, resolv_conf};
use crate::corefile::reaches;
use crate::files;
use crate::wire::{Flags, Name, Protocol, Question, RecordType, Sections};
use crate::zone::hosts_file;

const HOSTS_FILE: &str = "/etc/hosts";
const RESOLV_CONF: &str = "/etc/resolv.conf";
const MAX_FILE_SIZE: usize = 1 << 20;
const MAX_ADDRESSES: usize = 15;
/// In seconds: the bounds of a TTL, and the time until a hosts file is read again.
const MIN_TTL: u32 = 1;
const MAX_TTL: u32 = 3600;
const HOSTS_TTL: u32 = 5;
const RETRY_AFTER: Duration = Duration::from_secs(1);

struct Found {
    addresses: Vec<IpAddr>,
    ttl: u32,
}

/// Looks the name up whenever its TTL ends. After a failure the last addresses stay.
pub(super) async fn follow(
    host: HostTarget,
    target: usize,
    set: Arc<UpstreamSet>,
    first: FirstLookup,
) {
    let mut first = Some(first);
    let mut is_failing = false;
    loop {
        let pause = match find(&host, &set.plan).await {
            Ok(Found { mut addresses, ttl }) => {
                // So that a resolver which shuffles them does not change the order of `sequential`.
                addresses.sort();
                addresses.dedup();
                addresses.truncate(MAX_ADDRESSES);
                let upstreams: Vec<_> = addresses.iter().map(|ip| host.at(*ip)).collect();
                if set.set_target(target, upstreams.clone()) != upstreams || is_failing {
                    info!("upstream {} is at {addresses:?}", host.name);
                }
                is_failing = false;
                Duration::from_secs(ttl.clamp(MIN_TTL, MAX_TTL).into())
            }
            Err(cause) => {
                if !std::mem::replace(&mut is_failing, true) {
                    warn!(
                        "cannot look up upstream {}: {cause}; any last addresses stay",
                        host.name
                    );
                }
                RETRY_AFTER
            }
        };
        drop(first.take());
        sleep(pause).await;
    }
}

async fn find(host: &HostTarget, plan: &Plan) -> Result<Found, String> {
    let (mut servers, mut names) = (plan.settings.resolvers.clone(), vec![host.name.clone()]);
    if servers.is_empty() {
        if let Some(found) = in_hosts_file(&host.name) {
            return Ok(found);
        }
        let text = read(RESOLV_CONF).map_err(|error| format!("{RESOLV_CONF}: {error}"))?;
        servers = resolv_conf::nameservers(&text, RESOLV_CONF).iter().map(|it| it.socket).collect();
        let domains =
            if host.is_absolute { Vec::new() } else { resolv_conf::search_domains(&text) };
        names = resolv_conf::search_order(&host.name, &domains, resolv_conf::DEFAULT_NDOTS);
    }
    // Skip this server's own addresses: it would forward the lookup to the very upstream being looked up.
    servers.retain(|server| !plan.own_addresses.iter().any(|own| reaches(*server, *own)));
    let mut cause = format!("{RESOLV_CONF} names no server but this one; set `resolver`");
    for server in servers {
        let server = client_for(server, plan);
        for name in &names {
            match ask(&server, name).await {
                Ok(found) if !found.addresses.is_empty() => return Ok(found),
                Ok(_) => cause = format!("{} has no address for it", server.address),
                Err(failure) => {
                    cause = format!("{}: {failure}", server.address);
                    break;
                }
            }
        }
    }
    Err(cause)
}

fn read(path: &str) -> std::io::Result<String> {
    Ok(files::decode(&files::read_regular(Path::new(path), MAX_FILE_SIZE)?).into_owned())
}

fn in_hosts_file(name: &Name) -> Option<Found> {
    let records = hosts_file::parse(&read(HOSTS_FILE).ok()?, HOSTS_FILE).ok()?.records;
    let entries = records.iter().filter(|record| record.name == name.view());
    let addresses: Vec<_> = entries.map(|record| record.address).collect();
    (!addresses.is_empty()).then_some(Found { addresses, ttl: HOSTS_TTL })
}

fn client_for(server: SocketAddr, plan: &Plan) -> Arc<Upstream> {
    let mut plan = plan.clone();
    plan.settings.transport = Transport::Follow;
    plan.settings.source_address.take_if(|source| source.is_ipv4() != server.is_ipv4());
    Upstream::new(UpstreamAddress::plain(server), Arc::new(plan), &over_sockets(None))
}

/// Addresses of one family are enough, should the query for the other fail.
async fn ask(server: &Arc<Upstream>, name: &Name) -> Result<Found, String> {
    let ask_for = async |record_type| {
        let question = Arc::new(Question::probe(name.clone(), record_type, true));
        let mut answer = server.ask_once(&question, Protocol::Udp).await;
        if answer.as_ref().is_ok_and(|it| it.view().flags.has(Flags::TC)) {
            answer = server.ask_once(&question, Protocol::Tcp).await.or(answer);
        }
        let answer = answer.map_err(|fault| fault.to_string())?;
        let sections = Sections::decode(name.view(), answer.view());
        let sections = sections.filter(|_| !answer.view().is_failure());
        sections.map(|sections| sections.answer).ok_or_else(|| answer.view().rcode.to_string())
    };
    let (v4, v6) = tokio::join!(ask_for(RecordType::A), ask_for(RecordType::AAAA));
    let records = || v4.iter().chain(&v6).flatten();
    let addresses: Vec<_> = records().filter_map(|record| record.address()).collect();
    let ttl = records().map(|record| record.ttl).min().unwrap_or(0);
    match v4.and(v6) {
        Err(failure) if addresses.is_empty() => Err(failure),
        _ => Ok(Found { addresses, ttl }),
    }
}
