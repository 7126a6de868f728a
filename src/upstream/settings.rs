//! The settings of one `forward` directive.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustls::pki_types::{CertificateDer, ServerName};

use super::Target;
use crate::corefile::Zones;
use crate::crypto::ClientIdentity;
use crate::wire::{Answer, Name, NameRef, Rcode};

#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    pub from: Zones,
    pub except: Zones,
    pub targets: Vec<Target>,
    /// The resolvers for targets that are host names. If it is empty, the system's are used.
    pub resolvers: Vec<SocketAddr>,
    pub source_address: Option<IpAddr>,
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
    pub next_on_nodata: bool,
    /// Replies that send the query on to the next upstream.
    pub failover: Vec<Rcode>,
    pub fail_fast: bool,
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

impl Settings {
    pub fn handles(&self, name: NameRef<'_>) -> bool {
        self.from.contains(name) && !self.except.contains(name)
    }

    /// Whether both take each name's answer from the same servers.
    pub fn routes_like(&self, other: &Self) -> bool {
        (&self.from, &self.except, &self.targets) == (&other.from, &other.except, &other.targets)
            && (&self.next, self.next_on_nodata) == (&other.next, other.next_on_nodata)
    }

    /// Whether any reply sends a query on to the block's next `forward`.
    pub fn has_next(&self) -> bool {
        self.next_on_nodata || !self.next.is_empty()
    }

    pub(super) fn goes_to_next(&self, answer: Answer<'_>) -> bool {
        let is_nodata = answer.rcode == Rcode::NOERROR && answer.counts.answer == 0;
        self.next.contains(&answer.rcode) || self.next_on_nodata && is_nodata
    }

    pub fn uses_tls(&self) -> bool {
        self.targets.iter().any(Target::uses_tls)
    }
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Tls {
    /// When absent, the certificate must name the upstream's IP address.
    pub server_name: Option<ServerName<'static>>,
    /// The CA certificates. When absent, the system's are used.
    pub roots: Option<Vec<CertificateDer<'static>>>,
    pub identity: Option<ClientIdentity>,
}
