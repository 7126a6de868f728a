//! `sidecar-dns check`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::serve::DefaultPort;
use super::{Failure, Output};
use crate::config::{Config, Context};
use crate::corefile::{Problem, Severity};
use crate::logging::Escaped;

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
        let context = Context::of_process(self.port.get());
        let problems = Config::from_file(&self.conf, &context).with_files_checked().problems;
        let success = !problems.has_errors();
        if self.json {
            let as_json = |Problem { severity, at, message }: &Problem| json!({ "severity": severity, "file": &*at.file, "line": at.line, "message": message });
            let mut report = json!({ "valid": success, "problems": problems.iter().map(as_json).collect::<Vec<_>>() });
            if problems.left_out() > 0 {
                report["left_out"] = problems.left_out().into();
            }
            return Ok(Output { text: super::json(&report)?, success });
        }
        let mut text: String = problems.iter().map(show).collect();
        if problems.left_out() > 0 {
            text += &format!("{} more problems were left out\n", problems.left_out());
        }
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
