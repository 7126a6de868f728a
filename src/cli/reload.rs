//! `sidecar-dns reload`.

use clap::Args;

use super::check::show_problems;
use super::remote::Connection;
use super::{Failure, Output};
use crate::admin::report::{Reloaded, Request};

#[derive(Args)]
pub(super) struct Reload {
    #[command(flatten)]
    connection: Connection,
}

impl Reload {
    pub fn run(self) -> Result<Output, Failure> {
        let result: Reloaded = self.connection.ask(&Request::Reload)?;
        let success = result.reloaded;
        if self.connection.json {
            return Ok(Output { text: super::json(&result)?, success });
        }
        let verdict = match (result.reloaded, result.changed) {
            (true, true) => "reloaded\n",
            // The kubelet takes a while to update a mounted ConfigMap.
            (true, false) => "reloaded, but the Corefile had not changed\n",
            (false, _) => "not reloaded; the old configuration stays in service\n",
        };
        let text = show_problems(result.problems.into_iter(), result.left_out) + verdict;
        Ok(Output { text, success })
    }
}
