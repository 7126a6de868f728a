//! Decides whether the shortcut is on, from CoreDNS's Corefile, its Service and the state of the watches.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::plain::{self, Reading};
use crate::cluster::{
    ConfigMapName, CorefileView, HARMLESS_GAP, Revision, ServiceState, ServiceView,
};
use crate::corefile::{Problem, Zones};

/// kube-proxy puts every Service's address on this interface, and nothing listens there.
const IPVS_INTERFACE: &str = "kube-ipvs0";
/// The most characters that are quoted from the ConfigMap.
const MAX_QUOTE: usize = 300;

#[derive(Debug, Clone, PartialEq)]
pub struct CorefileSettings {
    pub config_map: ConfigMapName,
    /// How long an edit may take to reach every replica's file.
    pub settle: Duration,
}

/// Why the shortcut is off.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Off {
    pub reason: String,
    /// The number of the line of CoreDNS's Corefile that is the cause, if one is.
    pub line: Option<u32>,
    /// That line as it is written.
    pub text: Option<String>,
    /// Whether the only known cause is that CoreDNS has no ready replica.
    #[serde(skip)]
    pub(super) is_outage: bool,
}

impl Off {
    pub(super) fn because(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), line: None, text: None, is_outage: false }
    }
}

impl From<&Problem> for Off {
    fn from(problem: &Problem) -> Self {
        let quote = |text: &str| text.trim().chars().take(MAX_QUOTE).collect::<String>();
        let line = Some(problem.at.line).filter(|line| *line > 0);
        let text = line.map(|_| quote(&problem.at.text));
        Self { line, text, ..Self::because(quote(&problem.to_string())) }
    }
}

/// What is known at one moment.
pub(super) struct Facts {
    pub config_map: CorefileView,
    /// Since when `service_watch` has missed no event.
    pub watched_since: Option<Instant>,
    /// Where the block forwards the zones.
    pub upstream: ServiceView,
    /// The node's addresses, each with its interface.
    pub local_addresses: std::io::Result<Vec<(IpAddr, String)>>,
}

pub(super) struct Judge {
    zones: Zones,
    settings: CorefileSettings,
    latest: Option<(Arc<Revision>, Reading)>,
    /// The slowest `reload` among the Corefiles that a replica may be running.
    reload: Duration,
    /// The replicas that were running while the Corefile had no `reload`, and so may never load a newer one.
    stuck_replicas: Vec<SocketAddr>,
    /// Whether the shortcut has been off for an edit since it was last on.
    pub has_met_edit: bool,
}

impl Judge {
    pub fn new(zones: Zones, settings: CorefileSettings) -> Self {
        let (latest, reload, stuck_replicas, has_met_edit) = Default::default();
        Self { zones, settings, latest, reload, stuck_replicas, has_met_edit }
    }

    /// Returns how long CoreDNS caches a negative answer if the shortcut is on, or else why it is off.
    pub fn decide(&mut self, facts: &Facts) -> Result<Duration, Off> {
        self.take_note(facts);
        let (name, config_map) = (&self.settings.config_map, &facts.config_map);
        if let Some(cause) = &config_map.trouble {
            return Err(Off::because(format!("cannot watch the ConfigMap {name}: {cause}")));
        }
        if !config_map.has_listed
            || config_map.closed_since.is_some_and(|it| it.elapsed() >= HARMLESS_GAP)
        {
            return Err(Off::because("waiting for the API server"));
        }
        let Some((revision, reading)) =
            self.latest.as_ref().filter(|_| config_map.corefile.is_some())
        else {
            self.has_met_edit = true;
            return Err(Off::because(format!(
                "there is no ConfigMap {name} with the key `Corefile`"
            )));
        };
        let pause = self.settings.settle + self.reload;
        let is_settled = revision.age() >= pause;
        self.has_met_edit |=
            !is_settled || reading.verdict.is_err() || !self.stuck_replicas.is_empty();
        let plain = reading.verdict.as_ref()?;
        if !is_settled {
            return Err(Off::because(format!(
                "{name} was edited in the last {} s, so a replica may still run an earlier Corefile",
                pause.as_secs()
            )));
        }
        self.reload = reading.reload.unwrap_or_default();
        if let Some(replica) = self.stuck_replicas.first() {
            return Err(Off::because(format!(
                "the replica at {replica} may still run an earlier Corefile, which had no `reload`"
            )));
        }
        check_upstream(facts)?;
        match facts.watched_since {
            None => Err(Off::because("`service_watch` is not in sync")),
            // A replica may still have a cached NXDOMAIN for the parent of a Service that was made before the watch
            // began.
            Some(since) if since.elapsed() < plain.denials_last => Err(Off::because(format!(
                "`service_watch` has been in sync for less than the {} s that CoreDNS keeps a denial",
                plain.denials_last.as_secs()
            ))),
            Some(_) => Ok(plain.denials_last),
        }
    }

    /// Remembers what bears on which Corefile the replicas run.
    fn take_note(&mut self, facts: &Facts) {
        if let Some(revision) = &facts.config_map.corefile
            && self.latest.as_ref().is_none_or(|(known, _)| !Arc::ptr_eq(known, revision))
        {
            let reading =
                plain::read(&revision.text, &self.settings.config_map.to_string(), &self.zones);
            self.reload = self.reload.max(reading.reload.unwrap_or_default());
            self.latest = Some((revision.clone(), reading));
        }
        let replicas = Vec::from_iter(facts.upstream.endpoints.iter().map(|it| it.address));
        match &self.latest {
            Some((_, Reading { reload: None, .. })) => self.stuck_replicas = replicas,
            _ => self.stuck_replicas.retain(|it| replicas.contains(it)),
        }
    }
}

/// Checks that CoreDNS itself answers at the upstream's address, since its Corefile says nothing of another resolver.
fn check_upstream(Facts { upstream, local_addresses, .. }: &Facts) -> Result<(), Off> {
    if upstream.state != ServiceState::Synced {
        return Err(Off::because(format!("the DNS Service: {}", upstream.state)));
    }
    let ips = upstream.ips();
    let local_addresses = local_addresses
        .as_ref()
        .map_err(|error| Off::because(format!("cannot list the node's addresses: {error}")))?;
    let mut others = local_addresses.iter().filter(|(_, interface)| interface != IPVS_INTERFACE);
    if let Some((ip, interface)) = others.find(|(ip, _)| ips.contains(ip)) {
        return Err(Off::because(format!(
            "the DNS Service's address {ip} is on the interface {interface}, so another resolver may answer there"
        )));
    }
    if !upstream.endpoints.iter().any(|it| it.is_ready) {
        return Err(Off {
            is_outage: true,
            ..Off::because("the DNS Service has no ready endpoint")
        });
    }
    Ok(())
}
