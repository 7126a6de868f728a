//! The command line.

mod check;
mod copy_hosts;
mod explain;
mod flags;
mod flush;
mod intercept;
mod kernel_cache;
mod merge;
mod pods;
mod privilege;
mod remote;
mod resolver;
mod serve;
mod setup_node;
mod status;
mod stub;
mod symptoms;
mod table;
mod tail;
mod top;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::logging::Escaped;
use crate::pods::attach;

/// CoreDNS's flags, which Go lets people write with one dash.
const GO_FLAGS: [&str; 7] = ["conf", "dns.port", "quiet", "pidfile", "version", "plugins", "help"];

const EXAMPLES: &str = "\
Examples:
  sidecar-dns                                    ./Corefile if there is one, else the defaults
  sidecar-dns --hosts ./hosts --upstream 192.0.2.53
  sidecar-dns --cluster demo.k8s.local --http :8080
  sidecar-dns -conf /etc/coredns/Corefile
  dig @127.0.0.1 -p 1053 api.internal.demo.k8s.local";

/// A small DNS server for the internal API names of Kubernetes clusters.
#[derive(Parser)]
#[command(name = "sidecar-dns", version, args_conflicts_with_subcommands = true, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    serve: serve::Serve,
}

#[derive(Subcommand)]
enum Command {
    /// Print the Corefile that the flags stand for
    #[command(
        after_help = "Example:\n  sidecar-dns config --hosts ./hosts --http :8080 > Corefile"
    )]
    Config(flags::ServeFlags),
    /// Validate a Corefile without binding anything
    #[command(after_help = "Example:\n  sidecar-dns check -conf Corefile")]
    Check(check::Check),
    /// Print the server block that sends CoreDNS's queries for a cluster's names here
    #[command(
        after_help = "Example:\n  sidecar-dns stub --cluster demo.k8s.local --to 127.0.0.1:1053"
    )]
    Stub(stub::Stub),
    /// Show a running server's sources, upstreams and caches; exit 1 unless it is ready
    #[command(after_help = "Example:\n  sidecar-dns status --json")]
    Status(remote::Remote),
    /// Show the busiest clients and names, the names that fail, and the slowest
    #[command(after_help = "Examples:\n  sidecar-dns top\n  sidecar-dns top --for 10 --json")]
    Top(top::Top),
    /// Show queries as they are answered
    #[command(
        after_help = "Examples:\n  sidecar-dns tail --client 192.0.2.17\n  sidecar-dns tail --name example.com --slower-than 100ms"
    )]
    Tail(tail::Tail),
    /// List the records that a running server holds, and where each came from
    #[command(after_help = "Example:\n  sidecar-dns records internal.demo.k8s.local")]
    Records(remote::Subtree),
    /// Show what a running server would answer, and why
    #[command(
        after_help = "Examples:\n  sidecar-dns explain api.internal.demo.k8s.local AAAA\n  sidecar-dns explain 192.0.2.5\n  sidecar-dns explain db --pod shop/web-1"
    )]
    Explain(explain::Explain),
    /// Empty a running server's caches
    #[command(
        after_help = "Examples:\n  sidecar-dns flush example.com\n  sidecar-dns flush --pod shop/web-1"
    )]
    Flush(flush::Flush),
    /// Have a running server read its Corefile again; exit 1 if it keeps the old one
    #[command(after_help = "Example:\n  sidecar-dns reload --json")]
    Reload(remote::Remote),
    /// Put the DaemonSet's address on this node, or take it off
    #[command(
        after_help = "Examples:\n  sidecar-dns setup-node 169.254.20.11\n  sidecar-dns setup-node 169.254.20.11 --intercept 100.64.0.10 --watch"
    )]
    SetupNode(setup_node::SetupNode),
    /// The kubectl plugin runs this
    #[command(hide = true)]
    Merge(merge::Merge),
    /// Copy the node's hosts file to where a server in another container reads it
    #[command(after_help = "Example:\n  sidecar-dns copy-hosts /node/etc /copy/hosts --watch")]
    CopyHosts(copy_hosts::CopyHosts),
    /// The server starts this itself
    #[command(name = attach::SUBCOMMAND, hide = true)]
    Attach(attach::PodSelection),
}

/// Why a subcommand could not do its job.
type Error = Box<dyn std::error::Error>;

/// What a subcommand prints, and whether it then exits with zero.
struct Output {
    text: String,
    success: bool,
}

impl From<String> for Output {
    fn from(text: String) -> Self {
        Self { text, success: true }
    }
}

pub fn main() -> ExitCode {
    let cli = Cli::parse_from(std::env::args_os().map(with_two_dashes));
    let result = match cli.command {
        None => cli.serve.run(),
        Some(Command::Config(flags)) => flags.checked_corefile().map(Output::from),
        Some(Command::Check(check)) => check.run(),
        Some(Command::Stub(stub)) => stub.run(),
        Some(Command::Status(server)) => status::run(&server),
        Some(Command::Top(top)) => top.run(),
        Some(Command::Tail(tail)) => tail.run(),
        Some(Command::Reload(server)) => remote::reload(&server),
        Some(Command::Records(subtree)) => subtree.records(),
        Some(Command::Explain(explain)) => explain.run(),
        Some(Command::Flush(flush)) => flush.run(),
        Some(Command::Merge(merge)) => merge.run(),
        Some(Command::SetupNode(setup)) => setup.run(),
        Some(Command::CopyHosts(copy)) => copy.run(),
        Some(Command::Attach(selection)) => kernel_cache::attach(selection),
    };
    let printed = result.and_then(|Output { text, success }| print(&text).map(|_| success));
    let success = printed.unwrap_or_else(|failure| {
        eprintln!("error: {}", Escaped(&failure.to_string()));
        false
    });
    if success { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Prints the text, and returns whether there still is a reader. One such as `head` may exit early.
fn print(text: &str) -> Result<bool, Error> {
    // After serving there is nothing to print, and the query log may be stuck with the lock on the stream.
    if text.is_empty() {
        return Ok(true);
    }
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}

fn with_two_dashes(argument: OsString) -> OsString {
    let name = argument.to_str().and_then(|text| text.strip_prefix('-')?.split('=').next());
    match name {
        Some(name) if GO_FLAGS.contains(&name) => ["-".into(), argument].into_iter().collect(),
        _ => argument,
    }
}

fn json(value: &impl serde::Serialize) -> Result<String, Error> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}
