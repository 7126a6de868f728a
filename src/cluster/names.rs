//! How things are named in a cluster.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::wire::{Name, NameRef};

/// On an EndpointSlice, the name of its Service.
pub const SERVICE_LABEL: &str = "kubernetes.io/service-name";

/// `NAMESPACE/NAME`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ServiceName {
    pub namespace: String,
    pub name: String,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ServiceNameError {
    #[error("`{0}` is not a Service's NAMESPACE/NAME, such as kube-system/kube-dns")]
    Form(String),
    #[error(
        "`{0}` is not a Kubernetes name: up to 63 lower-case letters, digits and inner hyphens"
    )]
    Part(String),
}

impl ServiceName {
    /// The prefix of a Service's name in a Corefile.
    pub const SCHEME: &str = "service://";

    /// The cluster IP from the environment, which needs no API server: `$CLUSTER_DNS` for kube-dns, or else the
    /// kubelet's `$NAME_SERVICE_HOST`.
    pub fn address_in_environment(&self) -> Option<IpAddr> {
        let is_usual = (&*self.namespace, &*self.name) == ("kube-system", "kube-dns");
        let link = format!("{}_SERVICE_HOST", self.name.to_uppercase().replace('-', "_"));
        let mut variables = is_usual.then_some("CLUSTER_DNS").into_iter().chain([&*link]);
        variables.find_map(|variable| std::env::var(variable).ok()?.parse().ok())
    }
}

/// Checks that a name is an RFC 1123 label, as Kubernetes requires, since it goes into URLs and selectors.
pub fn object_name(text: &str) -> Result<String, ServiceNameError> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_label = (1..=63).contains(&text.len())
        && text.chars().all(is_allowed)
        && text.trim_matches('-') == text;
    if is_label { Ok(text.into()) } else { Err(ServiceNameError::Part(text.into())) }
}

/// The zone of the cluster's Services. The manifests set the variable.
pub fn cluster_domain() -> Name {
    let chosen = std::env::var("CLUSTER_DOMAIN").ok().filter(|text| !text.is_empty());
    chosen
        .and_then(|text| text.parse().ok())
        .unwrap_or_else(|| "cluster.local".parse().expect("a valid name"))
}

/// What follows `api.internal`, which is how kOps names an API server.
pub fn cluster_in(name: NameRef<'_>) -> Option<NameRef<'_>> {
    name.strip_prefix(NameRef::from_canonical(b"\x03api\x08internal\0"))
}

impl FromStr for ServiceName {
    type Err = ServiceNameError;

    fn from_str(text: &str) -> Result<Self, ServiceNameError> {
        match text.split('/').collect::<Vec<_>>()[..] {
            [namespace, name] if !namespace.is_empty() && !name.is_empty() => {
                Ok(Self { namespace: object_name(namespace)?, name: object_name(name)? })
            }
            _ => Err(ServiceNameError::Form(text.into())),
        }
    }
}

impl fmt::Display for ServiceName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_two_labels() {
        let parse = str::parse::<ServiceName>;
        assert_eq!(parse("kube-system/kube-dns").unwrap().to_string(), "kube-system/kube-dns");
        for text in ["", "kube-dns", "/a", "a/", "a/b/c"] {
            assert_eq!(parse(text), Err(ServiceNameError::Form(text.into())));
        }
        for part in ["DNS", "dns:53", "a.b", "-a", "a,b", &"a".repeat(64)] {
            for text in [format!("a/{part}"), format!("{part}/a")] {
                assert_eq!(parse(&text), Err(ServiceNameError::Part(part.into())));
            }
        }
    }
}
