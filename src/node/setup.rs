//! Puts the server's addresses and rules on the node, puts back what goes missing, or takes them off.

use std::net::IpAddr;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::addresses::{self, NodeAddresses};
use super::error::cannot;
use super::nftables::{self, RuleHandle};
use super::rules::Interception;
use super::{Error, Family, netlink, preflight};

/// How long CoreDNS has to answer the last queries that fell back.
const DRAIN_TIME: Duration = Duration::from_secs(2);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// The work of `setup-node`. Each step is idempotent, because every new pod runs it beside the old one. Each tells
/// `report` what it has done.
pub struct Setup {
    local: Vec<IpAddr>,
    tables: Vec<InstalledTable>,
    addresses: NodeAddresses,
}

struct InstalledTable {
    plan: Interception,
    /// The rules' handles when the table was last known to be whole.
    rules: Vec<RuleHandle>,
}

type Report<'a> = &'a mut dyn FnMut(String);

impl Setup {
    /// Call within a runtime.
    pub fn new(local: Vec<IpAddr>, intercepted: &[IpAddr]) -> Result<Self, Error> {
        let mut tables: Vec<InstalledTable> = Vec::new();
        for &cluster_dns in intercepted {
            let family = Family::of(cluster_dns);
            if let Some(first) = tables.iter().find(|each| each.plan.family() == family) {
                return Err(Error::SameFamily(first.plan.cluster_dns, cluster_dns));
            }
            if local.contains(&cluster_dns) {
                return Err(Error::InterceptedAndLocal(cluster_dns));
            }
            let mut plan = Interception { cluster_dns, local: Vec::new() };
            plan.add_local(local.iter().copied());
            tables.push(InstalledTable { plan, rules: Vec::new() });
        }
        let falls_back = |address| tables.iter().any(|each| each.plan.local.contains(address));
        if let Some(&address) = local.iter().find(|it| !tables.is_empty() && !falls_back(it)) {
            return Err(Error::NoFallback(address));
        }
        let netlink = netlink::connect().map_err(cannot("open a netlink socket"))?;
        Ok(Self { local, tables, addresses: NodeAddresses::new(netlink) })
    }

    /// Looks at the node, changes nothing, and gives warnings. Call before [`Self::install`].
    pub async fn prepare(&mut self) -> Result<Vec<String>, Error> {
        let mut warnings = Vec::new();
        for InstalledTable { plan, .. } in &mut self.tables {
            preflight::check_kernel(&plan.table())?;
            let installed = Interception::installed(plan.family());
            let installed = installed.map_err(cannot("list the packet rules"))?;
            keep_earlier_addresses(plan, installed.as_ref())?;
            preflight::check_cluster_dns(plan, installed.map(|it| it.cluster_dns)).await?;
            warnings.extend(preflight::firewall_warning(plan));
            warnings.extend(preflight::service_proxy_warning(plan));
        }
        if self.tables.is_empty() {
            warnings.extend(self.local.iter().find_map(|&address| leftover_rules(address)));
        }
        Ok(warnings)
    }

    /// The packet rules come last, since they depend on the rest.
    pub async fn install(&mut self, report: Report<'_>) -> Result<(), Error> {
        for &address in &self.local {
            let interface = self.addresses.interface().await?;
            report(match self.addresses.add(interface, address).await? {
                true => format!("added {address} to {interface}"),
                false => format!("{address} is on {interface} already"),
            });
        }
        for table in &mut self.tables {
            table.write()?;
            let cluster_dns = table.plan.cluster_dns;
            for local in &table.plan.local {
                report(format!(
                    "queries to {local} go to {cluster_dns} unless a server with --intercept holds it"
                ));
            }
        }
        Ok(())
    }

    /// Sets the node up and keeps it so, until a signal. It leaves everything in place for the next pod.
    pub async fn watch(&mut self) -> Result<(), Error> {
        let mut terminate = signal(SignalKind::terminate()).map_err(cannot("catch signals"))?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(cannot("catch signals"))?;
        self.prepare().await?.iter().for_each(|warning| warn!("{warning}"));
        self.install(&mut |step| info!("{step}")).await?;
        info!("watching for anything that is removed");
        let mut last_failure = None;
        loop {
            tokio::select! {
                _ = terminate.recv() => return Ok(()),
                _ = interrupt.recv() => return Ok(()),
                () = sleep(WATCH_INTERVAL) => {}
            }
            let result = self.repair(&mut |step| warn!("{step}")).await;
            let failure = result.err().map(|failure| failure.to_string());
            if let Some(failure) = failure.as_ref().filter(|_| failure != last_failure) {
                error!("{failure}");
            }
            last_failure = failure;
        }
    }

    async fn repair(&mut self, report: Report<'_>) -> Result<(), Error> {
        for &address in &self.local {
            let interface = self.addresses.interface().await?;
            if self.addresses.add(interface, address).await? {
                report(format!("put back {address} on {interface}"));
            }
        }
        for table in &mut self.tables {
            let cluster_dns = table.plan.cluster_dns;
            if table.repair()? {
                report(format!("put back the packet rules for {cluster_dns}"));
            }
        }
        Ok(())
    }

    /// Waits for the queries that fell back, since without the table their replies would come from the wrong address.
    async fn drain(&self) -> Result<(), Error> {
        // If the rules cannot be listed, deleting them says why.
        let installed =
            |table: &InstalledTable| Interception::installed(table.plan.family()).ok()?;
        let installed: Vec<_> = self.tables.iter().filter_map(installed).collect();
        for each in &installed {
            each.draining_table().write().map_err(cannot("write the packet rules"))?;
        }
        if !installed.is_empty() {
            sleep(DRAIN_TIME).await;
        }
        Ok(())
    }

    pub async fn remove(&self, report: Report<'_>) -> Result<(), Error> {
        self.drain().await?;
        for family in self.tables.iter().map(|table| table.plan.family()) {
            let table = format!("{family} nftables table {}", nftables::TABLE);
            let had_table = nftables::delete_table(family);
            report(match had_table.map_err(cannot(format!("delete the {table}")))? {
                true => format!("deleted the {table}"),
                false => format!("there is no {table}"),
            });
        }
        for &address in &self.local {
            let interfaces = self.addresses.remove(address).await?;
            if interfaces.is_empty() {
                report(format!("{address} is on neither sidecar-dns nor lo"));
            }
            interfaces.iter().for_each(|name| report(format!("removed {address} from {name}")));
        }
        if let Some(interface) = self.addresses.delete_interface_if_unused().await? {
            report(format!("deleted the interface {interface}"));
        }
        Ok(())
    }
}

/// Pods may use an address of an earlier setting, so it falls back for as long as the node has it.
/// Those addresses stay first, and so keep their conntrack zones.
fn keep_earlier_addresses(
    plan: &mut Interception,
    installed: Option<&Interception>,
) -> Result<(), Error> {
    let wanted = std::mem::take(&mut plan.local);
    let earlier = installed.into_iter().flat_map(|installed| installed.local.iter().copied());
    plan.add_local(earlier.filter(|&address| super::interface_with(address).is_some()));
    plan.add_local(addresses::on_our_interface()?);
    plan.add_local(wanted);
    Ok(())
}

/// Warns of rules from an earlier `--intercept`, which send no queries to a server without that flag.
fn leftover_rules(address: IpAddr) -> Option<String> {
    let Interception { cluster_dns, local } =
        Interception::installed(Family::of(address)).ok()??;
    local.contains(&address).then(|| {
        format!(
            "rules from --intercept send pods' queries for {address} to {cluster_dns}; \
             remove them with `setup-node --undo --intercept {cluster_dns}`"
        )
    })
}

impl InstalledTable {
    fn write(&mut self) -> Result<(), Error> {
        self.plan.table().write().map_err(cannot("write the packet rules"))?;
        self.rules = self.current_rules()?;
        Ok(())
    }

    /// Rewrites the table if a rule is missing, and returns whether it did.
    fn repair(&mut self) -> Result<bool, Error> {
        let current = self.current_rules()?;
        let kept = self.rules.iter().filter(|rule| current.contains(rule)).count();
        // Only another `setup-node` replaces every rule. It may be a newer release or have other
        // settings, and two watchers must not undo each other's work.
        if kept == 0 && !current.is_empty() {
            self.rules = current;
            return Ok(false);
        }
        let is_damaged = current.is_empty() || kept < self.rules.len();
        if is_damaged {
            self.write()?;
        }
        Ok(is_damaged)
    }

    fn current_rules(&self) -> Result<Vec<RuleHandle>, Error> {
        nftables::rule_handles(self.plan.family()).map_err(cannot("list the packet rules"))
    }
}
