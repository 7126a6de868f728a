//! `sidecar-dns check`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::serve::DefaultPort;
use super::{Failure, Output};
use crate::config::{Config, Context, Loaded, Problem, Severity};
use crate::forward;
use crate::logging::Escaped;
use crate::source::hosts;

#[derive(Args)]
pub(super) struct Check {
    /// The Corefile
    #[arg(long, value_name = "FILE", default_value = "Corefile")]
    conf: PathBuf,
    #[command(flatten)]
    port: DefaultPort,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Check {
    pub fn run(self) -> Result<Output, Failure> {
        let Loaded { config, mut problems } =
            Config::from_file(&self.conf, &Context::of_process(self.port.get()));
        // What a start would find only later.
        for block in config.iter().flat_map(|config| &config.blocks) {
            for forward in &block.forwards {
                problems.keep(forward::connector(forward).map_err(|cause| forward.at.error(cause)));
            }
            for directive in block.hosts.iter().filter(|hosts| hosts.file.path.exists()) {
                hosts::complaints(&directive.file.path)
                    .into_iter()
                    .for_each(|complaint| problems.add(directive.at.warning(complaint)));
            }
        }
        let success = !problems.has_errors();
        if self.json {
            let as_json = |Problem { severity, at, message }: &Problem| json!({ "severity": severity, "file": &*at.file, "line": at.line, "message": message });
            let report = json!({ "valid": success, "problems": problems.iter().map(as_json).collect::<Vec<_>>() });
            return Ok(Output { text: super::json(&report)?, success });
        }
        let mut text: String = problems.iter().map(show).collect();
        let errors = problems.iter().filter(|problem| problem.severity == Severity::Error).count();
        let count = |count: usize, noun: &str| {
            format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
        };
        let verdict = if success { "valid".to_owned() } else { count(errors, "error") };
        text += &format!(
            "{}: {verdict}, {}\n",
            Escaped(&self.conf.to_string_lossy()),
            count(problems.len() - errors, "warning")
        );
        Ok(Output { text, success })
    }
}

fn show(Problem { severity, at, message }: &Problem) -> String {
    let severity = if *severity == Severity::Error { "error" } else { "warning" };
    let head = format!("{}\n", Escaped(&format!("{at}: {severity}: {message}")));
    match at.line {
        0 => head,
        line => format!("{head}{line:>5} | {}\n", Escaped(&at.text.replace('\t', "    "))),
    }
}
