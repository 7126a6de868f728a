//! `sidecar-dns stub`.

use std::net::IpAddr;

use clap::{Args, ValueEnum};

use super::{Error, Output};
use crate::upstream::{Target, UpstreamAddress};
use crate::wire::Name;

/// A block that binds other addresses than its neighbours gets none of their queries, and nothing would report that.
const DEFAULT_BIND: &str = "    \
    # Bind what the other blocks bind: give --nodelocal-address once for each address.
    # The upstream manifest binds the kube-dns address too. kOps on IPv6 binds fd00:90de:d95::1.
    bind 169.254.20.10
";

#[derive(Args)]
pub(super) struct Stub {
    /// The cluster's name
    #[arg(long, value_name = "NAME")]
    cluster: Name,
    /// Where sidecar-dns listens, as IP[:PORT]; may repeat
    #[arg(long, value_name = "ADDR", required = true, value_parser = plain_address)]
    to: Vec<UpstreamAddress>,
    /// Whose Corefile the block goes into
    #[arg(long = "for", value_name = "SERVER", value_enum, default_value_t = Server::Coredns)]
    server: Server,
    /// An address that NodeLocal DNSCache listens on; may repeat [default: 169.254.20.10]
    #[arg(long, value_name = "IP")]
    nodelocal_address: Vec<IpAddr>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Server {
    Coredns,
    Nodelocal,
}

fn plain_address(text: &str) -> Result<UpstreamAddress, &'static str> {
    match text.parse() {
        Ok(Target::Address(address)) if !address.tls => Ok(address),
        _ => Err("expected an IP address, with or without a port"),
    }
}

fn words<T: ToString>(items: &[T]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

impl Stub {
    /// The block has no `cache`, which would only make changes late, and no port, so that it takes the server's own.
    pub fn run(self) -> Result<Output, Error> {
        if self.cluster.view().is_root() || self.cluster.view().is_wildcard() {
            return Err("--cluster needs a cluster's name, such as demo.k8s.local".into());
        }
        let zone = "internal"
            .parse::<Name>()?
            .under(self.cluster.view())
            .map_err(|error| format!("--cluster: {error}"))?;
        let bind = match self.server {
            Server::Coredns if self.nodelocal_address.is_empty() => String::new(),
            Server::Coredns => return Err("--nodelocal-address goes with --for nodelocal".into()),
            Server::Nodelocal if self.nodelocal_address.is_empty() => DEFAULT_BIND.into(),
            Server::Nodelocal => format!("    bind {}\n", words(&self.nodelocal_address)),
        };
        Ok(format!("{zone} {{\n    errors\n{bind}    forward . {}\n}}\n", words(&self.to)).into())
    }
}
