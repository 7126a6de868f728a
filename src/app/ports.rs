//! The sockets that a configuration listens on. A reload keeps those that it still needs.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use super::cpu_count;
use crate::admin::Instance;
use crate::admin::http::{HttpRoutes, HttpServer};
use crate::config::Config;
use crate::corefile::{Located, Location, Problem, overlap};
use crate::pipeline::Service;
use crate::pods::Intercepted;
use crate::server::Listener;
use crate::server::sockets::{self, Presence};

/// Without `multisocket N`. One worker answers some hundred thousand queries a second.
const MAX_DEFAULT_WORKERS: usize = 8;

#[derive(Default)]
pub(super) struct Ports {
    dns: BTreeMap<SocketAddr, Listener>,
    http: BTreeMap<SocketAddr, HttpServer>,
}

/// What each address is for, and the first line that asks for it.
type Wanted<T> = BTreeMap<SocketAddr, Located<T>>;

impl Ports {
    /// All or nothing: on an error, every address serves as it did.
    pub fn open(
        &mut self,
        config: &Config,
        service: &Service,
        intercepted: &Intercepted,
        instance: &Arc<Instance>,
    ) -> Result<(), Problem> {
        let routers = intercepted.with_sockets(service);
        let (mut workers, routes) = (wanted_workers(config), wanted_routes(config));
        workers.retain(|address, _| routers.iter().any(|router| router.address == *address));
        let presence = if intercepted.is_empty() { Presence::Required } else { Presence::Optional };
        if !config.shares_ports() && intercepted.is_empty() {
            let dns = workers.iter().map(|(address, workers)| (*address, &workers.at, true));
            for (address, at, is_dns) in
                dns.chain(routes.iter().map(|(address, routes)| (*address, &routes.at, false)))
            {
                if !self.dns.keys().chain(self.http.keys()).any(|own| overlap(*own, address)) {
                    sockets::ensure_free(address, is_dns)
                        .map_err(|error| cannot_listen(at, address, &error, true))?;
                }
            }
        }

        // What is new starts here, and is dropped again on an error.
        let mut new = Self::default();
        for (address, routes) in
            routes.iter().filter(|(address, _)| !self.http.contains_key(address))
        {
            let server = sockets::tcp(*address, Presence::Required).and_then(|socket| {
                HttpServer::start(socket, routes.value.clone(), instance.clone())
            });
            new.http.insert(
                *address,
                server.map_err(|error| cannot_listen(&routes.at, *address, &error, false))?,
            );
        }
        for router in &routers {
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

        self.dns.append(&mut new.dns);
        self.http.append(&mut new.http);
        self.dns.retain(|address, _| workers.contains_key(address));
        self.http.retain(|address, _| routes.contains_key(address));
        for ((listener, router), workers) in
            self.dns.values_mut().zip(&routers).zip(workers.values())
        {
            listener.set_router(router.clone());
            listener.keep_workers(workers.value);
        }
        self.http
            .values()
            .zip(routes.into_values())
            .for_each(|(server, routes)| server.set_routes(routes.value));
        Ok(())
    }

    pub fn close_dns(&mut self) {
        self.dns.clear();
    }
}

fn wanted_workers(config: &Config) -> Wanted<usize> {
    let mut wanted = Wanted::new();
    for block in &config.blocks {
        for Located { value: address, at } in block.all_addresses() {
            let workers = &mut wanted.entry(address).or_insert(Located { value: None, at }).value;
            *workers = block.multisocket.flatten().max(*workers);
        }
    }
    let or_default =
        |workers: Option<usize>| workers.unwrap_or(cpu_count().min(MAX_DEFAULT_WORKERS));
    wanted
        .into_iter()
        .map(|(address, Located { value, at })| (address, Located { value: or_default(value), at }))
        .collect()
}

fn wanted_routes(config: &Config) -> Wanted<HttpRoutes> {
    fn routes<'a>(
        wanted: &'a mut Wanted<HttpRoutes>,
        address: SocketAddr,
        at: &Location,
    ) -> &'a mut HttpRoutes {
        &mut wanted
            .entry(address)
            .or_insert(Located { value: HttpRoutes::default(), at: at.clone() })
            .value
    }
    let mut wanted = Wanted::new();
    for block in &config.blocks {
        if let Some(health) = &block.health {
            routes(&mut wanted, health.address, &health.at).health = true;
        }
        if let Some(ready) = &block.ready {
            let slot = &mut routes(&mut wanted, ready.address, &ready.at).ready;
            slot.get_or_insert(ready.value.clone()).continuously |= ready.continuously;
        }
        if let Some(prometheus) = &block.prometheus {
            routes(&mut wanted, prometheus.value, &prometheus.at).metrics = true;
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
