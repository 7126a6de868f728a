//! A server block: its zones and ports, its directives, and what those tell one another.

use std::any::Any;
use std::cell::LazyCell;
use std::collections::HashSet;
use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use crate::cache::CacheSettings;
use crate::cluster::{Kubeconfig, ServiceName};
use crate::corefile::{Located, Location, Problems, Zones, zone_names};
use crate::upstream;
use crate::wire::Name;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct BlockKey {
    pub zone: Name,
    pub port: u16,
}

#[derive(Debug, Default, Clone, PartialEq)]
pub struct BlockSettings {
    pub at: Location,
    pub keys: Vec<BlockKey>,
    /// The zones of `keys`, without duplicates.
    pub zones: Zones,
    /// The directives, in the table's order. Each holds its own settings; the fields below are what others need of
    /// them.
    pub directives: Vec<Arc<dyn Parsed>>,
    /// The addresses to listen on, with port 0. If both this and `bind_services` are empty, it listens on all.
    pub bind: Vec<Located<SocketAddr>>,
    /// The Services whose cluster IPs are added to `bind` once they are known.
    pub bind_services: Vec<Located<ServiceName>>,
    pub bufsize: Option<u16>,
    pub cache: Option<CacheSettings>,
    pub owned_zones: Vec<Located<OwnedZones>>,
    pub detect_loops: bool,
    pub forwards: Vec<upstream::Settings>,
    pub service_watch: Option<ServiceWatchSettings>,
    /// Where relative paths start. Empty for the working directory.
    pub root: PathBuf,
    /// Whether a directive answers for a class other than IN.
    pub serves_other_classes: bool,
}

/// All the lines of one directive in one block, with the directive's type hidden.
pub trait Parsed: Any + fmt::Debug + Send + Sync {
    fn name(&self) -> &'static str;
    /// Whether a block with only this directive can answer queries.
    fn answers(&self) -> bool;
    fn equals(&self, other: &dyn Any) -> bool;
}

impl PartialEq for dyn Parsed {
    fn eq(&self, other: &Self) -> bool {
        self.equals(other)
    }
}

/// The zones whose queries a directive never passes on, except for the names under `fallthrough`.
#[derive(Debug, Clone, PartialEq)]
pub struct OwnedZones {
    pub zones: Zones,
    pub fallthrough: Zones,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ServiceWatchSettings {
    pub zones: Zones,
    pub kubeconfig: Option<Kubeconfig>,
}

impl BlockSettings {
    /// The block's lines of one directive.
    pub fn all<D: Any>(&self) -> &[Located<D>] {
        let mut directives = self.directives.iter().map(|parsed| &**parsed as &dyn Any);
        directives.find_map(|it| it.downcast_ref::<Vec<Located<D>>>()).map_or(&[], Vec::as_slice)
    }

    pub fn has<D: Any>(&self) -> bool {
        !self.all::<D>().is_empty()
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.directives.iter().map(|parsed| parsed.name())
    }

    /// The directives that can answer, in their order.
    pub fn answering(&self) -> impl Iterator<Item = &'static str> {
        self.directives.iter().filter(|parsed| parsed.answers()).map(|parsed| parsed.name())
    }

    /// Adds to `bind` an address that it lacks.
    pub fn bind_to(&mut self, address: Located<SocketAddr>) {
        if self.bind.iter().all(|bound| bound.value != address.value) {
            self.bind.push(address);
        }
    }

    /// Where a key is served, each with the line that says so.
    pub fn addresses(&self, key: &BlockKey) -> Vec<Located<SocketAddr>> {
        let mut addresses = self.bind.clone();
        if addresses.is_empty() && self.bind_services.is_empty() {
            addresses
                .push(Located { value: (Ipv6Addr::UNSPECIFIED, 0).into(), at: self.at.clone() });
        }
        addresses.iter_mut().for_each(|address| address.value.set_port(key.port));
        addresses
    }

    /// [`Self::addresses`] of every key. Keys with one port repeat an address.
    pub fn all_addresses(&self) -> impl Iterator<Item = Located<SocketAddr>> {
        self.keys.iter().flat_map(|key| self.addresses(key))
    }

    pub fn addresses_match(&self, other: &Self) -> bool {
        fn values<T>(all: &[Located<T>]) -> impl Iterator<Item = &T> {
            all.iter().map(|it| &it.value)
        }
        values(&self.bind).eq(values(&other.bind))
            && values(&self.bind_services).eq(values(&other.bind_services))
    }

    pub(super) fn warn_of_outside_zones<'a>(
        &self,
        zones: impl IntoIterator<Item = &'a Name>,
        at: &Location,
        problems: &mut Problems,
    ) {
        // A zone above one of the block's holds some of its names.
        let above = LazyCell::new(|| -> HashSet<_> {
            self.zones.iter().flat_map(|zone| zone.view().ancestry()).collect()
        });
        for zone in zones {
            if !self.zones.contains(zone.view()) && !above.contains(&zone.view()) {
                let message = format!(
                    "`{zone}` is outside this block's zones, so no query for it comes here"
                );
                problems.add(at.warning(message));
            }
        }
    }
}

impl BlockKey {
    /// `[dns://]ZONE[:PORT]`. A CIDR may stand for several zones.
    pub fn parse(text: &str, default_port: u16) -> Result<Vec<Self>, String> {
        let rest = match text.split_once("://") {
            None => text,
            Some(("dns", rest)) => rest,
            Some((scheme, _)) => {
                return Err(format!(
                    "cannot listen on {scheme}://; only plain DNS (dns://) is served"
                ));
            }
        };
        if rest.ends_with('{') {
            return Err("`{` needs a space before it".into());
        }
        let (zone, port) = match rest.rsplit_once(':') {
            Some((zone, port)) if !port.contains('/') => {
                let number = port.parse().ok().filter(|port| *port != 0);
                (zone, number.ok_or_else(|| format!("`{port}` is not a port from 1 to 65535"))?)
            }
            _ => (rest, default_port),
        };
        if zone.parse::<std::net::IpAddr>().is_ok() {
            return Err(format!(
                "`{zone}` is an address, not a zone; to listen on it, put `bind {zone}` in the block"
            ));
        }
        let zones = zone_names(if zone.is_empty() { "." } else { zone })?;
        Ok(zones.into_iter().map(|zone| Self { zone, port }).collect())
    }
}

impl fmt::Display for BlockKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.zone, self.port)
    }
}

impl fmt::Display for BlockSettings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys: Vec<_> = self.keys.iter().map(ToString::to_string).collect();
        write!(out, "{} ({})", keys.join(" "), self.at)
    }
}
