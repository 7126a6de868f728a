//! `sidecar-dns` without a subcommand.

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use clap::Args;
use glob::Pattern;
use tracing::error;

use super::flags::ServeFlags;
use super::privilege::{self, CapabilitySet};
use super::{Error, Output, intercept, kernel_cache};
use crate::admin::control;
use crate::config::{Config, Context};
use crate::daemon::StartError;
use crate::node::cni;
use crate::pods::Help;
use crate::pods::attach::{Namespaces, PodSelection};
use crate::{daemon, directive, logging, sys};

#[derive(Args)]
#[group(skip)]
pub(super) struct Serve {
    #[command(flatten)]
    flags: ServeFlags,
    /// Serve this Corefile, in place of the flags above
    #[arg(long, value_name = "FILE", conflicts_with = "flags")]
    conf: Option<PathBuf>,
    #[command(flatten)]
    port: DefaultPort,
    /// Cache pods' queries to the cluster's DNS, which is at this address or is this Service; may repeat
    #[arg(long, value_name = "IP|NAMESPACE/SERVICE", value_parser = intercept::parse)]
    intercept: Vec<intercept::ClusterDnsFlag>,
    /// Answer repeated queries to the server's own addresses in the kernel; with a GLOB, only in pods whose veth on the node matches
    #[arg(long, value_name = "GLOB", num_args = 0..=1, default_missing_value = "*")]
    kernel_cache: Vec<Pattern>,
    /// With --intercept, whether a pod's query is sent again if it seems lost
    #[arg(long, value_name = "BOOL", default_value_t = true, action = clap::ArgAction::Set, hide_possible_values = true)]
    retries: bool,
    /// Let the kernel cache answer and retry nothing, and only count what it would save
    #[arg(long, requires = "intercept")]
    observe_only: bool,
    #[command(flatten)]
    namespaces: Namespaces,
    /// Where the container runtime keeps pods' network namespaces
    #[arg(long, value_name = "DIR", default_value = "/var/run/netns")]
    netns_dir: PathBuf,
    /// Where the container runtime notes which pod has each network namespace
    #[arg(long, value_name = "DIR", default_value = cni::DEFAULT_FOLDER)]
    cni_results: PathBuf,
    /// The socket for status, top, reload and the other subcommands that ask a server [default: /tmp/sidecar-dns-UID/control.sock]
    #[arg(long, value_name = "PATH")]
    control: Option<PathBuf>,
    /// Serve HTTP ports that name no address, such as :9254, on this address and not on all; may repeat
    #[arg(long, value_name = "IP")]
    http_ip: Vec<IpAddr>,
    /// How log lines are written
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t)]
    log_format: logging::Format,
    /// Write the process ID to this file
    #[arg(long, value_name = "FILE")]
    pidfile: Option<PathBuf>,
    /// Leave out the lines that say what is served
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true, value_name = "BOOL")]
    quiet: Option<bool>,
    /// List the directives and exit
    #[arg(long)]
    plugins: bool,
}

#[derive(Args)]
pub(super) struct DefaultPort {
    /// The port of server blocks that name none [default: 53]
    #[arg(long = "dns.port", short = 'p', alias = "p", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    dns_port: Option<u16>,
}

impl DefaultPort {
    pub fn get(&self) -> u16 {
        self.dns_port.unwrap_or(53)
    }
}

impl Serve {
    pub fn run(mut self) -> Result<Output, Error> {
        if self.plugins {
            let lines = directive::names().into_iter().map(|name| format!("{name}\n"));
            return Ok(lines.collect::<String>().into());
        }
        let nearby = Path::new("Corefile");
        let corefile = self.conf.or_else(|| {
            (self.flags == ServeFlags::default() && nearby.exists()).then(|| nearby.into())
        });
        if let (None, Some(port)) = (&corefile, self.port.dns_port) {
            if !self.flags.listen.is_empty() {
                return Err("-dns.port and --listen both set the port; give only --listen".into());
            }
            self.flags.listen.push((Ipv4Addr::LOCALHOST, port).into());
        }

        privilege::raise(CapabilitySet::NET_BIND_SERVICE);
        // DAC_OVERRIDE is for reading pods' names, which the server leaves to other processes. Root may need it for
        // other users' files.
        let is_root = rustix::process::geteuid().is_root();
        let unused = if is_root { CapabilitySet::empty() } else { CapabilitySet::DAC_OVERRIDE };
        privilege::lower(unused)?;
        sys::tune_allocator();
        let default_port = self.port.get();
        let loaded = match &corefile {
            Some(path) => Config::from_file(path, &Context::of_process(default_port)),
            None => self.flags.load(),
        };
        // With errors there will be no start to read the files, so check them here to report their problems too.
        let loaded = if loaded.config.is_some() { loaded } else { loaded.with_files_checked() };
        let intercept = intercept::combine(self.intercept)?;
        let loaded = intercept.review(loaded);
        // Empty patterns are dropped, so that a manifest can switch the flag off with an empty variable.
        self.kernel_cache.retain(|pattern| !pattern.as_str().is_empty());
        let is_wanted =
            !(intercept.is_empty() && self.kernel_cache.is_empty()) && loaded.config.is_some();
        let interface = if intercept.is_empty() { self.kernel_cache } else { Vec::new() };
        let selection = PodSelection {
            netns_dir: self.netns_dir,
            cni_results: self.cni_results,
            interface,
            namespaces: self.namespaces,
        };
        let kernel_cache = is_wanted.then(|| kernel_cache::load(&selection)).transpose()?;
        // Only now, since the attaching process can have no capability that the server lacks.
        privilege::give_up(unused)?;
        logging::start(self.log_format);
        logging::problems(&loaded.problems);
        let control = self.control.unwrap_or_else(control::default_path);
        let options = daemon::Options {
            corefile,
            default_port,
            control,
            http_ips: self.http_ip,
            pidfile: self.pidfile,
            quiet: self.quiet == Some(true),
            intercept,
            help: match (self.observe_only, self.retries) {
                (true, _) => Help::Nothing,
                (false, false) => Help::Answers,
                (false, true) => Help::AnswersAndRetries,
            },
            kernel_cache,
        };
        let success = loaded.config.is_some_and(|config| {
            let log = |cause: &StartError| match cause {
                StartError::Directives(problems) => logging::problems(problems),
                _ => error!("{cause}"),
            };
            daemon::run(config, options).inspect_err(log).is_ok()
        });
        logging::flush();
        Ok(Output { text: String::new(), success })
    }
}
