//! Finds out, before anything is changed, whether interception can work and is safe.

use std::net::IpAddr;

use rustix::io::Errno;

use super::error::cannot;
use super::netlink::find_link;
use super::nftables::{self, Ruleset};
use super::probe::{self, ProbeReply};
use super::rules::Interception;
use super::{DNS_PORT, Error};

/// Plugins that may translate Service addresses before packet rules see them, and the interface that gives each away.
const EBPF_PROXIES: [(&str, &str); 2] =
    [("cilium_host", "Cilium"), ("bpfin.cali", "Calico's eBPF mode")];

/// Only a warning, since kube-proxy may run beside the plugin, and the `kube-dns` address needs no fallback.
pub fn service_proxy_warning(plan: &Interception) -> Option<String> {
    let (_, plugin) = EBPF_PROXIES.iter().find(|(interface, _)| find_link(interface).is_ok())?;
    let local = plan.local.first()?;
    Some(format!(
        "this node runs {plugin}; unless kube-proxy runs too, {local} has no fallback, \
         and pods are safer asking {}",
        plan.cluster_dns
    ))
}

pub fn check_kernel(table: &Ruleset) -> Result<(), Error> {
    table.check().map_err(|cause| match Errno::from_io_error(&cause) {
        Some(Errno::NOENT | Errno::OPNOTSUPP | Errno::PROTONOSUPPORT | Errno::AFNOSUPPORT) => {
            Error::Unsupported {
                cause: format!(
                    "the kernel lacks nftables for {}, its socket, fib, masq or ct expression, \
                     or conntrack zones ({cause})",
                    table.family
                ),
            }
        }
        _ => cannot("check the packet rules")(cause),
    })
}

/// Checks that `cluster_dns` is a safe fallback. The new rules send it the queries for the local addresses, and replace
/// the rules for the `earlier` fallback. If a server answers on any of those, `cluster_dns` must answer as well.
/// Otherwise there is nothing to lose, and at boot CoreDNS may be waiting for sidecar-dns.
pub async fn check_cluster_dns(plan: &Interception, earlier: Option<IpAddr>) -> Result<(), Error> {
    let cluster_dns = plan.cluster_dns;
    if earlier == Some(cluster_dns) {
        return Ok(());
    }
    let ask = |address| probe::ask_cluster_dns((address, DNS_PORT).into());
    let local = plan.local.iter().filter(|&&address| super::interface_with(address).is_some());
    for &in_use in local.chain(&earlier) {
        let fault = match ask(in_use).await {
            ProbeReply::None => continue,
            theirs => match ask(cluster_dns).await {
                ProbeReply::None => "does not answer",
                reply if theirs == ProbeReply::Success && reply < theirs => {
                    "does not know the cluster's domain"
                }
                _ => continue,
            },
        };
        return Err(Error::DoubtfulAddress { cluster_dns, fault, in_use });
    }
    Ok(())
}

/// Only a warning, since the firewall may well have a rule that lets DNS in.
pub fn firewall_warning(plan: &Interception) -> Option<String> {
    nftables::input_is_dropped_by_default(plan.family()).unwrap_or(false).then(|| {
        format!(
            "the node's firewall drops {} input by default; \
             it must accept pods' untracked packets to port 53, or they will have no DNS",
            plan.family()
        )
    })
}
