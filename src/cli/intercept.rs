//! The flag `--intercept`.

use std::net::IpAddr;

use super::Failure;
use super::setup_node::parse_address;
use crate::app::Intercept;
use crate::cluster::ServiceName;

#[derive(Clone)]
pub(super) enum Target {
    Address(IpAddr),
    Service(ServiceName),
}

pub(super) fn parse(text: &str) -> Result<Target, String> {
    match text.split_once('/') {
        Some((first, _)) if first.parse::<IpAddr>().is_err() => {
            text.parse().map(Target::Service).map_err(|cause| cause.to_string())
        }
        _ => Ok(Target::Address(parse_address(text)?)),
    }
}

/// They all name one server.
pub(super) fn combine(targets: Vec<Target>) -> Result<Intercept, Failure> {
    let mut intercept = Intercept::default();
    for target in targets {
        match target {
            Target::Address(address) => intercept.addresses.push(address),
            Target::Service(name) => {
                if let Some(first) =
                    intercept.service.replace(name.clone()).filter(|it| *it != name)
                {
                    return Err(format!(
                        "--intercept takes one Service, but got {first} and {name}"
                    )
                    .into());
                }
            }
        }
    }
    Ok(intercept)
}
