//! The targets of `forward`, and their syntax.

use std::fmt;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use rustls::pki_types::ServerName;

use crate::cluster::ServiceName;
use crate::corefile::CLUSTER_DNS_PLACEHOLDER;
use crate::wire::Name;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Target {
    Address(UpstreamAddress),
    Host(HostTarget),
    Service(ServiceName),
    ResolvConf(PathBuf),
    /// NodeLocal DNSCache's placeholder, where the environment has no address for it.
    UnsetClusterDns,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UpstreamAddress {
    pub socket: SocketAddr,
    pub tls: bool,
    /// Whether it is one of a Service's endpoints, which are interchangeable.
    pub is_replica: bool,
    /// The name that its certificate must have, unless `tls_servername` overrides it.
    pub server_name: Option<ServerName<'static>>,
}

/// An upstream whose addresses must be looked up.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostTarget {
    pub name: Name,
    /// It was written with its last dot, so no search domain is tried.
    pub is_absolute: bool,
    pub port: u16,
    pub tls: bool,
    pub server_name: Option<ServerName<'static>>,
}

impl UpstreamAddress {
    pub fn plain(socket: SocketAddr) -> Self {
        Self { socket, is_replica: false, tls: false, server_name: None }
    }
}

impl HostTarget {
    pub(super) fn at(&self, ip: IpAddr) -> UpstreamAddress {
        let own_name = || ServerName::try_from(self.name.to_string()).ok().filter(|_| self.tls);
        let server_name = self.server_name.clone().or_else(own_name);
        UpstreamAddress {
            socket: (ip, self.port).into(),
            is_replica: false,
            tls: self.tls,
            server_name,
        }
    }
}

impl Target {
    pub fn uses_tls(&self) -> bool {
        matches!(
            self,
            Self::Address(UpstreamAddress { tls: true, .. })
                | Self::Host(HostTarget { tls: true, .. })
        )
    }

    /// The name after `%` in a `tls://` target.
    pub fn server_name(&self) -> Option<&ServerName<'static>> {
        match self {
            Self::Address(address) => address.server_name.as_ref(),
            Self::Host(host) => host.server_name.as_ref(),
            Self::Service(_) | Self::ResolvConf(_) | Self::UnsetClusterDns => None,
        }
    }
}

/// `HOST[%SUFFIX][:PORT]`, where brackets may enclose the first two.
struct HostAndPort<'a> {
    host: &'a str,
    /// A TLS server name, or the interface of a link-local address.
    suffix: Option<&'a str>,
    port: Option<u16>,
}

impl<'a> HostAndPort<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (host, port) = match text.strip_prefix('[') {
            Some(rest) => match rest.split_once(']')? {
                (host, "") => (host, None),
                (host, rest) => (host, Some(rest.strip_prefix(':')?)),
            },
            // Any more colons are an IPv6 address's.
            None if text.matches(':').count() == 1 => {
                text.split_once(':').map(|(host, port)| (host, Some(port)))?
            }
            None => (text, None),
        };
        let port = match port {
            Some(port) => Some(port.parse().ok().filter(|port| *port != 0)?),
            None => None,
        };
        Some(match host.split_once('%') {
            Some((host, suffix)) => Self { host, suffix: Some(suffix), port },
            None => Self { host, suffix: None, port },
        })
    }

    fn target(self, tls: bool) -> Option<Target> {
        let port = self.port.unwrap_or(if tls { 853 } else { 53 });
        let server_name = match self.suffix {
            Some(name) if tls => Some(ServerName::try_from(name.to_owned()).ok()?),
            _ => None,
        };
        let socket = match (self.host.parse(), self.suffix.filter(|_| !tls)) {
            (Ok(IpAddr::V6(ip)), Some(interface)) => {
                SocketAddrV6::new(ip, port, 0, interface_index(interface)?).into()
            }
            (Ok(ip), _) => SocketAddr::new(ip, port),
            (Err(_), _) => {
                let (name, is_absolute) = (host_name(self.host)?, self.host.ends_with('.'));
                return Some(Target::Host(HostTarget {
                    name,
                    is_absolute,
                    port,
                    tls,
                    server_name,
                }));
            }
        };
        Some(Target::Address(UpstreamAddress { socket, is_replica: false, tls, server_name }))
    }
}

/// A name whose last label is a number is a mistyped address (RFC 1123 section 2.1).
fn host_name(text: &str) -> Option<Name> {
    let name: Name = text.parse().ok().filter(|_| !text.contains(['/', '*']))?;
    let is_number = name.view().labels().last()?.iter().all(u8::is_ascii_digit);
    (!is_number).then_some(name)
}

/// The index of the interface with this name or number.
pub(super) fn interface_index(interface: &str) -> Option<u32> {
    let by_name =
        || if_addrs::get_if_addrs().ok()?.iter().find(|known| known.name == interface)?.index;
    interface.parse().ok().or_else(by_name)
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(name) = text.strip_prefix(ServiceName::SCHEME) {
            return name.parse().map(Self::Service).map_err(|error| error.to_string());
        }
        let (rest, tls) = match text.split_once("://") {
            None if text == CLUSTER_DNS_PLACEHOLDER => return Ok(Self::UnsetClusterDns),
            None => (text, false),
            Some(("dns", rest)) => (rest, false),
            Some(("tls", rest)) => (rest, true),
            Some((scheme, _)) => {
                return Err(format!(
                    "{scheme}:// is not supported; use dns://, tls:// or service://"
                ));
            }
        };
        match HostAndPort::parse(rest).and_then(|authority| authority.target(tls)) {
            Some(address @ Self::Address(_)) => Ok(address),
            // A path may name a file that does not exist yet.
            _ if !tls && (rest.contains('/') || Path::new(rest).is_file()) => {
                Ok(Self::ResolvConf(rest.into()))
            }
            Some(host) => Ok(host),
            None => Err(format!(
                "`{text}` is not an IP address or a host name, with or without a port, or the path of a resolv.conf"
            )),
        }
    }
}

fn scheme(tls: bool) -> &'static str {
    if tls { "tls://" } else { "" }
}

impl fmt::Display for UpstreamAddress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}", scheme(self.tls), self.socket)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(out),
            Self::Host(host) => write!(out, "{}{}:{}", scheme(host.tls), host.name, host.port),
            Self::Service(name) => write!(out, "{}{name}", ServiceName::SCHEME),
            Self::ResolvConf(path) => path.display().fmt(out),
            Self::UnsetClusterDns => out.write_str(CLUSTER_DNS_PLACEHOLDER),
        }
    }
}
