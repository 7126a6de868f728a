//! The sockets that a configuration listens on. A reload keeps those that it still needs.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use super::cpu_count;
use crate::admin::http::HttpServer;
use crate::app::Instance;
use crate::config::{Config, HttpRoute};
use crate::corefile::{Located, Location, Problem, overlap};
use crate::directive::Multisocket;
use crate::pipeline::{Pipeline, Router};
use crate::pods::Intercepted;
use crate::server::Listener;
use crate::server::sockets::{self, Presence};

/// The most UDP workers for an address without `multisocket N`. One answers some hundred thousand queries a second.
const MAX_DEFAULT_WORKERS: usize = 8;

#[derive(Default)]
pub(super) struct Ports {
    dns: BTreeMap<SocketAddr, Listener>,
    http: BTreeMap<SocketAddr, HttpServer>,
    /// See [`super::Options::http_ips`].
    http_ips: Vec<IpAddr>,
}

/// What each address is for, and the first line that asks for it.
type Wanted<T> = BTreeMap<SocketAddr, Located<T>>;

impl Ports {
    pub fn new(http_ips: Vec<IpAddr>) -> Self {
        Self { http_ips, ..Self::default() }
    }

    pub fn http_addresses(&self, config: &Config) -> Vec<SocketAddr> {
        wanted_routes(config, &self.http_ips).into_keys().collect()
    }

    /// Opens and closes sockets to match the configuration. On an error, every address serves as it did.
    pub fn open(
        &mut self,
        config: &Config,
        pipeline: &Pipeline,
        intercepted: &Intercepted,
        instance: &Arc<Instance>,
    ) -> Result<(), Problem> {
        let routers = intercepted.with_sockets(pipeline);
        let (mut workers, routes) = (wanted_workers(config), wanted_routes(config, &self.http_ips));
        workers.retain(|address, _| routers.iter().any(|router| router.address == *address));
        let presence = if intercepted.is_empty() { Presence::Required } else { Presence::Optional };
        if !config.shares_ports() && intercepted.is_empty() {
            workers
                .iter()
                .try_for_each(|(address, it)| self.ensure_free(*address, &it.at, true))?;
            routes
                .iter()
                .try_for_each(|(address, it)| self.ensure_free(*address, &it.at, false))?;
        }

        let counts = Vec::from_iter(self.dns.values().map(Listener::worker_count));
        let mut new = self
            .start_missing(&routers, &workers, &routes, presence, instance)
            .inspect_err(|_| {
                self.dns.values_mut().zip(counts).for_each(|(it, count)| it.keep_workers(count));
            })?;
        self.dns.append(&mut new.dns);
        self.http.append(&mut new.http);
        self.dns.retain(|address, _| workers.contains_key(address));
        self.http.retain(|address, _| routes.contains_key(address));
        for (listener, router) in self.dns.values_mut().zip(&routers) {
            listener.set_router(router.clone());
            listener.keep_workers(workers[&router.address].value);
        }
        self.http.iter().for_each(|(address, it)| it.set_routes(routes[address].value.clone()));
        Ok(())
    }

    /// Returns the listeners for new addresses. Workers for an address that is open already are added in place, and
    /// stay there after an error.
    fn start_missing(
        &mut self,
        routers: &[Arc<Router>],
        workers: &Wanted<usize>,
        routes: &Wanted<Vec<HttpRoute>>,
        presence: Presence,
        instance: &Arc<Instance>,
    ) -> Result<Self, Problem> {
        let mut new = Self::default();
        for (&address, routes) in routes.iter().filter(|it| !self.http.contains_key(it.0)) {
            // A node's address may be on no interface, as behind NAT.
            let is_given = self.http_ips.contains(&address.ip());
            let presence = if is_given { Presence::Optional } else { Presence::Required };
            let server = sockets::tcp(address, presence)
                .and_then(|it| HttpServer::start(it, routes.value.clone(), instance.clone()))
                .map_err(|error| cannot_listen(&routes.at, address, &error, false))?;
            new.http.insert(address, server);
        }
        for router in routers {
            let (address, wanted) = (router.address, &workers[&router.address]);
            let mut listen = || {
                let listener = match self.dns.get_mut(&address) {
                    Some(listener) => listener,
                    None => {
                        let socket = sockets::tcp(address, presence)?;
                        let listener =
                            Listener::start(router.clone(), socket, &instance.environment)?;
                        new.dns.entry(address).or_insert(listener)
                    }
                };
                (listener.worker_count()..wanted.value)
                    .try_for_each(|_| listener.add_worker(sockets::udp(address, presence)?))
            };
            listen().map_err(|error| cannot_listen(&wanted.at, address, &error, false))?;
        }
        Ok(new)
    }

    /// Fails if another process holds the address.
    fn ensure_free(&self, address: SocketAddr, at: &Location, is_dns: bool) -> Result<(), Problem> {
        if self.dns.keys().chain(self.http.keys()).any(|own| overlap(*own, address)) {
            return Ok(());
        }
        sockets::ensure_free(address, is_dns).map_err(|it| cannot_listen(at, address, &it, true))
    }

    pub fn close_dns(&mut self) {
        self.dns.clear();
    }
}

/// The number of UDP workers for each address. If several blocks' `multisocket` give one, the highest counts.
fn wanted_workers(config: &Config) -> Wanted<usize> {
    let mut wanted = Wanted::<Option<usize>>::new();
    for block in &config.blocks {
        let count = block.all::<Multisocket>().first().and_then(|it| it.0);
        for Located { value: address, at } in block.all_addresses() {
            let workers = &mut wanted.entry(address).or_insert(Located { value: None, at }).value;
            *workers = count.max(*workers);
        }
    }
    let usual_count = cpu_count().min(MAX_DEFAULT_WORKERS);
    let or_usual = |Located { value, at }: Located<Option<usize>>| Located {
        value: value.unwrap_or(usual_count),
        at,
    };
    wanted.into_iter().map(|(address, count)| (address, or_usual(count))).collect()
}

fn wanted_routes(config: &Config, http_ips: &[IpAddr]) -> Wanted<Vec<HttpRoute>> {
    let mut wanted = Wanted::new();
    for (route, address, at) in config.http_routes() {
        let is_narrowed = address.ip() == Ipv6Addr::UNSPECIFIED && !http_ips.is_empty();
        let written = [address.ip()];
        for &ip in if is_narrowed { http_ips } else { &written } {
            let first = || Located { value: Vec::new(), at: at.clone() };
            let mut address = address;
            address.set_ip(ip);
            wanted.entry(address).or_insert_with(first).value.push(route);
        }
    }
    wanted
}

fn cannot_listen(
    at: &Location,
    address: SocketAddr,
    error: &io::Error,
    might_share: bool,
) -> Problem {
    let hint = match error.kind() {
        io::ErrorKind::AddrInUse if might_share => {
            "; to share it with another sidecar-dns in an upgrade, add `multisocket`"
        }
        io::ErrorKind::PermissionDenied => "; a port below 1024 takes CAP_NET_BIND_SERVICE",
        io::ErrorKind::AddrNotAvailable => {
            "; no interface has that address (`sidecar-dns setup-node` adds one)"
        }
        _ => "",
    };
    at.error(format!("cannot listen on {address}: {error}{hint}"))
}
