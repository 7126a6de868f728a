//! `sidecar-dns check`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::intercept;
use super::serve::DefaultPort;
use super::table::count;
use super::{Error, Output};
use crate::admin::report::ProblemReport;
use crate::config::{Config, Context};
use crate::corefile::{Location, Problem, Severity};
use crate::logging::Escaped;

#[derive(Args)]
pub(super) struct Check {
    /// The Corefile
    #[arg(long, value_name = "FILE", default_value = "Corefile")]
    conf: PathBuf,
    #[command(flatten)]
    port: DefaultPort,
    /// As the server is to be given it; may repeat
    #[arg(long, value_name = "IP|NAMESPACE/SERVICE", value_parser = intercept::parse)]
    intercept: Vec<intercept::ClusterDnsFlag>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Check {
    pub fn run(self) -> Result<Output, Error> {
        let context = Context::of_process(self.port.get());
        let loaded = Config::from_file(&self.conf, &context).with_files_checked();
        let problems = intercept::combine(self.intercept)?.review(loaded).problems;
        let success = !problems.has_errors();
        if self.json {
            let as_json = |Problem { severity, at, message, .. }: &Problem| json!({ "severity": severity, "file": &*at.file, "line": at.line, "message": message });
            let mut report = json!({ "valid": success, "problems": problems.iter().map(as_json).collect::<Vec<_>>() });
            if problems.left_out() > 0 {
                report["left_out"] = problems.left_out().into();
            }
            return Ok(Output { text: super::json(&report)?, success });
        }
        let mut text =
            show_problems(&Vec::from_iter(problems.iter().map(Into::into)), problems.left_out());
        let errors = problems.iter().filter(|problem| problem.severity == Severity::Error).count();
        let verdict = if success { "valid".to_owned() } else { count(errors, "error") };
        text += &format!(
            "{}: {verdict}, {}\n",
            Escaped(&self.conf.to_string_lossy()),
            count(problems.len() - errors, "warning")
        );
        Ok(Output { text, success })
    }
}

pub(super) fn show_problems(problems: &[ProblemReport], left_out: usize) -> String {
    let mut text: String = problems.iter().map(show).collect();
    if left_out > 0 {
        text += &format!("{left_out} more problems were left out\n");
    }
    text
}

fn show(ProblemReport { severity, file, line, message, text }: &ProblemReport) -> String {
    let severity = if *severity == Severity::Error { "error" } else { "warning" };
    let at = Location::line_of(file, *line, text);
    let head = format!("{}\n", Escaped(&format!("{at}: {severity}: {message}")));
    match line {
        0 => head,
        line => format!("{head}{line:>5} | {}\n", Escaped(&text.replace('\t', "    "))),
    }
}
