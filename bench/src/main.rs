//! The command behind `bench/run`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bench::{
    directives, faults, measure, report, requests, responder, services, soak, sys, transparent,
    workload,
};
use clap::{Parser, Subcommand};
use testbed::namespace;
use testbed::process::{command, run};

/// Covered with a file system of our own, so that even a killed run leaves nothing behind.
const SCRATCH: &str = "/dev/shm";

/// Compares sidecar-dns with other DNS servers. `bench/run micro` runs the micro-benchmarks.
#[derive(Parser)]
#[command(bin_name = "bench/run", args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    task: Option<Task>,
    /// The sidecar-dns to run [default: build the release binary]
    #[arg(long, global = true, value_name = "PATH")]
    binary: Option<PathBuf>,
    #[command(flatten)]
    options: measure::Options,
    /// Where results.md, results.json and chart.svg go
    #[arg(long, value_name = "FOLDER", default_value = "target/bench")]
    out: PathBuf,
    /// Measure only what the manual shows, and put it into this page, such as docs/performance.md
    #[arg(long, value_name = "PAGE")]
    publish: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Task {
    /// Causes faults under load, and checks every reply against a model
    Soak(soak::Options),
    /// Counts what many nodes ask of a real API server
    Requests(requests::Options),
    /// Measures `--intercept` from pods, beside no cache and beside caches on the node
    Transparent(transparent::Options),
    /// Measures whole lookups and the load on CoreDNS, beside no cache and NodeLocal DNSCache
    Workload(workload::Options),
    /// Measures pods with and without `--intercept` while CoreDNS is in trouble, and a node at every limit
    Faults(faults::Options),
    /// Measures what `service_watch` costs among 10,000 Services
    Services(services::Options),
    /// Measures each directive beside CoreDNS with the same Corefile
    Directives(directives::Options),
    #[command(hide = true)]
    Echo { listen: SocketAddr },
    #[command(hide = true)]
    Relay { listen: SocketAddr, upstream: SocketAddr },
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    match arguments.task {
        Some(Task::Echo { listen }) => responder::echo(listen),
        Some(Task::Relay { listen, upstream }) => responder::relay(listen, upstream),
        _ => {}
    }
    let result = if namespace::is_isolated() { work(&arguments) } else { isolate(&arguments) };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

/// Runs this program again, in namespaces of its own.
fn isolate(arguments: &Arguments) -> Result<ExitCode, String> {
    let mut inner = namespace::isolated_self();
    inner.args(std::env::args_os().skip(1)).env("TMPDIR", SCRATCH);
    if arguments.binary.is_none() {
        inner.arg("--binary").arg(build_release()?);
    }
    let status = sys::end_with_this_process(&mut inner).status();
    let status = status.map_err(|error| format!("cannot run unshare: {error}"))?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Builds the static binary that the image holds.
fn build_release() -> Result<PathBuf, String> {
    let target = run(command("rustc").args(["--print", "host-tuple"]));
    let mut cargo = command("cargo");
    cargo.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    // `cargo run` set these. Build scripts watch them, and would discard a build made by hand.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo.env("RUSTFLAGS", "-C target-feature=+crt-static").stderr(std::io::stderr());
    cargo.args([
        "rustc",
        "--bin=sidecar-dns",
        "--release",
        "--locked",
        "--features=kernel-cache",
        "--target",
        target.trim(),
    ]);
    cargo.arg("--message-format=json-render-diagnostics");
    run(cargo.args(["--", "-Clink-arg=-Wl,-z,pack-relative-relocs"]))
        .lines()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok())
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .ok_or("cargo built no binary".into())
}

fn work(arguments: &Arguments) -> Result<ExitCode, String> {
    namespace::prepare();
    run(command("mount").args(["-t", "tmpfs", "tmpfs", SCRATCH]));
    let binary = arguments.binary.as_deref().ok_or("--binary is missing")?;
    let binary = binary.canonicalize().map_err(about(binary))?;
    if let Some(Task::Soak(options)) = &arguments.task {
        println!("{}", soak::run(options, &binary)?);
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(Task::Requests(options)) = &arguments.task {
        print!("{}", requests::run(options, &binary));
        return Ok(ExitCode::SUCCESS);
    }

    let findings = match &arguments.task {
        Some(Task::Transparent(it)) => {
            Some((transparent::run(it, &binary), transparent::MARKERS, &it.publish))
        }
        Some(Task::Workload(it)) => {
            Some((workload::run(it, &binary), workload::MARKERS, &it.publish))
        }
        Some(Task::Faults(it)) => Some((faults::run(it, &binary), faults::MARKERS, &it.publish)),
        Some(Task::Services(it)) => {
            Some((services::run(it, &binary), services::MARKERS, &it.publish))
        }
        Some(Task::Directives(it)) => {
            Some((directives::run(it, &binary), directives::MARKERS, &it.publish))
        }
        _ => None,
    };
    if let Some((findings, markers, page)) = findings {
        println!("{}", findings.with_targets());
        if let Some(page) = page {
            report::replace_between(markers, &findings.for_the_manual(), page)
                .map_err(about(page))?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    let figures = measure::run(&arguments.options, arguments.publish.is_some(), &binary);
    println!("{}", report::markdown(&figures));
    report::save(&figures, &arguments.out).map_err(about(&arguments.out))?;
    eprintln!("The tables, every round as JSON, and the chart are in {}", arguments.out.display());
    if !figures.failures.is_empty() {
        return Err("the figures do not hold: see \"Failures\" above".into());
    }
    if let Some(page) = &arguments.publish {
        report::publish(&figures, page).map_err(about(page))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn about(path: &Path) -> impl Fn(std::io::Error) -> String {
    move |error| format!("{}: {error}", path.display())
}
