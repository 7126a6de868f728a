//! The serving flags, which are shorthand for a Corefile.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use clap::Args;

use super::Error;
use crate::config::{Config, Context, Loaded};
use crate::corefile::{Severity, listen_address, quote};
use crate::upstream::Target;
use crate::wire::Name;
use crate::zone::ZonePattern;

pub(super) const DEFAULT_PORT: u16 = 1053;
const OWNED_ZONE: &str = "k8s.local";
const DEFAULT_ZONES: [&str; 3] = [OWNED_ZONE, "api.internal.*", "kops-controller.internal.*"];
/// The file name that messages use for the Corefile that the flags stand for. `sidecar-dns config` prints that
/// Corefile.
const NAME: &str = "<flags>";

#[derive(Args, Default, PartialEq)]
#[group(id = "flags")]
pub(super) struct ServeFlags {
    /// Where to listen, on UDP and TCP; may repeat [default: 127.0.0.1:1053]
    #[arg(long, value_name = "ADDR", value_parser = listen)]
    pub listen: Vec<SocketAddr>,
    /// A hosts file to watch; may repeat [default: /etc/hosts]
    #[arg(long, value_name = "FILE", value_parser = word)]
    hosts: Vec<String>,
    /// A zone to own, or a prefix pattern; may repeat [default: k8s.local api.internal.* kops-controller.internal.*]
    #[arg(long, value_name = "ZONE|PATTERN", value_parser = |text: &str| ZonePattern::parse_all(text).and_then(|_| word(text)))]
    zone: Vec<String>,
    /// Where other names go: IP[:PORT], tls://IP[:PORT] or a resolv.conf; may repeat [default: /etc/resolv.conf]
    #[arg(long, value_name = "ADDR|FILE", value_parser = upstream)]
    upstream: Vec<String>,
    /// Also answer from the cluster's EndpointSlices
    #[arg(long)]
    kubernetes: bool,
    /// How to reach the cluster; implies --kubernetes [default: in-cluster, $KUBECONFIG, ~/.kube/config]
    #[arg(long, value_name = "FILE", value_parser = word)]
    kubeconfig: Option<String>,
    /// The cluster's name; implies --kubernetes [default: learnt from the API server]
    #[arg(long, value_name = "NAME")]
    cluster: Option<Name>,
    /// Serve /health, /ready and /metrics here
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    http: Option<SocketAddr>,
}

fn listen(text: &str) -> Result<SocketAddr, String> {
    text.parse().map(|ip| SocketAddr::new(ip, DEFAULT_PORT)).or_else(|_| listen_address(text))
}

/// Rejects a host name, which could be a mistyped file name, and needs the options of a Corefile.
fn upstream(text: &str) -> Result<String, String> {
    match text.parse()? {
        Target::Address(_) | Target::ResolvConf(_) => word(text),
        _ => Err(format!(
            "`{text}` is not an IP address or a resolv.conf; a host name or a Service needs a Corefile"
        )),
    }
}

fn word(text: &str) -> Result<String, String> {
    quote(text)
        .filter(|_| !text.is_empty())
        .ok_or_else(|| "this cannot be written as one word of a Corefile".into())
}

fn or_default<'a>(words: &'a [String], default: &[&'a str]) -> Vec<&'a str> {
    if words.is_empty() { default.to_vec() } else { words.iter().map(String::as_str).collect() }
}

impl ServeFlags {
    pub fn load(&self) -> Loaded {
        Config::from_text(&self.corefile(), NAME, &Context::of_process(DEFAULT_PORT))
    }

    pub fn checked_corefile(&self) -> Result<String, Error> {
        match self.load().problems.iter().find(|problem| problem.severity == Severity::Error) {
            Some(problem) => Err(problem.message.clone().into()),
            None => Ok(self.corefile()),
        }
    }

    fn corefile(&self) -> String {
        let default = [SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT))];
        let mut ports = BTreeMap::<_, Vec<_>>::new();
        for address in if self.listen.is_empty() { &default[..] } else { &self.listen } {
            ports.entry(address.port()).or_default().push(address.ip().to_string());
        }
        let directives: String =
            self.directives().iter().map(|line| format!("    {line}\n")).collect();
        let blocks = ports.iter().map(|(port, ips)| {
            format!(".:{port} {{\n    bind {}\n{directives}}}\n", ips.join(" "))
        });
        blocks.collect()
    }

    /// `internal.<cluster>`, unless a default zone has it or the user chose the zones. Real DNS may have names there
    /// too, so the server answers only for those that a source holds.
    fn shared_zone(&self) -> Option<String> {
        let cluster = self.cluster.as_ref().filter(|_| self.zone.is_empty())?.view();
        let owned: Name = OWNED_ZONE.parse().ok()?;
        (!cluster.is_root() && !cluster.is_within(owned.view()))
            .then(|| format!("internal.{cluster}"))
    }

    fn directives(&self) -> Vec<String> {
        let shared = self.shared_zone();
        let mut zones = or_default(&self.zone, &DEFAULT_ZONES);
        zones.extend(shared.as_deref());
        let zones = zones.join(" ");
        let fallthrough = shared.map(|zone| format!("fallthrough {zone}"));
        let mut lines = vec!["errors".to_owned()];
        let mut add = |directive: String, options: &[String]| {
            lines.push(if options.is_empty() { directive } else { directive + " {" });
            lines.extend(options.iter().map(|option| format!("    {option}")));
            lines.extend((!options.is_empty()).then(|| "}".to_owned()));
        };
        if let Some(address) = self.http {
            ["health", "ready", "prometheus"]
                .iter()
                .for_each(|directive| add(format!("{directive} {address}"), &[]));
        }
        let cluster = self.cluster.iter().map(|name| format!("cluster {name}"));
        let options: Vec<_> = cluster
            .chain(self.kubeconfig.iter().map(|path| format!("kubeconfig {path}")))
            .chain(fallthrough.clone())
            .collect();
        if self.kubernetes || !options.is_empty() {
            add(format!("endpoints {zones}"), &options);
        }
        let options: Vec<_> = ["ttl 30".into()].into_iter().chain(fallthrough).collect();
        for file in or_default(&self.hosts, &["/etc/hosts"]) {
            add(format!("hosts {file} {zones}"), &options);
        }
        add("cache".into(), &["serve_stale 1h verify".into()]);
        add("loop".into(), &[]);
        add(
            format!("forward . {}", or_default(&self.upstream, &["/etc/resolv.conf"]).join(" ")),
            &[],
        );
        lines
    }
}
