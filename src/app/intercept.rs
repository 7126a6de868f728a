//! The serving process's side of `--intercept`.

use std::io;
use std::net::{IpAddr, SocketAddr};

use tracing::info;

use super::ports;
use crate::config::Config;
use crate::corefile::{Problem, Problems, overlap};
use crate::node::DNS_PORT;
use crate::pipeline::Service;
use crate::server::sockets::TransparentSockets;

/// Needs NET_RAW or NET_ADMIN.
pub fn reserve_sockets(config: &Config) -> io::Result<TransparentSockets> {
    let workers = ports::wanted_workers(config).into_iter();
    TransparentSockets::reserve(&Vec::from_iter(workers.map(|(at, count)| (at, count.value))))
}

/// To forward to an intercepted address that we also bind is no loop: our own queries go to CoreDNS.
pub fn without_loop_warnings(problems: Problems, intercepted: &[IpAddr]) -> Problems {
    let is_moot = |problem: &Problem| {
        intercepted.iter().map(|&ip| SocketAddr::new(ip, DNS_PORT)).any(|address| {
            problem.message.starts_with(&format!("{address} is this block's own address"))
        })
    };
    // A list with errors stays whole, with its count of the problems that were left out.
    if problems.has_errors() {
        return problems;
    }
    problems.iter().filter(|problem| !is_moot(problem)).cloned().collect()
}

pub(super) fn announce(service: &Service, intercepted: &[IpAddr]) {
    for &ip in intercepted {
        let address = SocketAddr::new(ip, DNS_PORT);
        if !service.routers.iter().any(|router| overlap(router.address, address)) {
            info!("no block binds {address}, so pods' queries to it stay with CoreDNS");
        }
    }
}
