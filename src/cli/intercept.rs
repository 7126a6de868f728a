//! The flag `--intercept`.

use std::net::IpAddr;

use super::setup_node::parse_address;
use crate::app::Intercept;
use crate::cluster::ServiceName;

#[derive(Clone)]
pub(super) enum ClusterDnsFlag {
    Address(IpAddr),
    Service(ServiceName),
}

pub(super) fn parse(text: &str) -> Result<ClusterDnsFlag, String> {
    match text.split_once('/') {
        Some((first, _)) if first.parse::<IpAddr>().is_err() => {
            text.parse().map(ClusterDnsFlag::Service).map_err(|cause| cause.to_string())
        }
        _ => Ok(ClusterDnsFlag::Address(parse_address(text)?)),
    }
}

/// Merges the values of `--intercept`, which all name one DNS server.
pub(super) fn combine(values: Vec<ClusterDnsFlag>) -> Result<Intercept, String> {
    let mut intercept = Intercept::default();
    for value in values {
        match (value, &intercept.service) {
            (ClusterDnsFlag::Address(address), _) => intercept.addresses.push(address),
            (ClusterDnsFlag::Service(name), Some(first)) if name != *first => {
                return Err(format!("--intercept takes one Service, but got {first} and {name}"));
            }
            (ClusterDnsFlag::Service(name), _) => intercept.service = Some(name),
        }
    }
    Ok(intercept)
}
