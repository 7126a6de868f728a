//! The command line of the attaching process: which pods it is to take.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use glob::Pattern;

pub const SUBCOMMAND: &str = "attach-to-pods";

#[derive(Args)]
#[group(skip)]
pub struct Selection {
    #[arg(long)]
    pub netns_dir: PathBuf,
    #[arg(long)]
    pub cni_results: PathBuf,
    /// Of the node's end of a pod's veth. Without any, all pods are taken.
    #[arg(long)]
    pub interface: Vec<Pattern>,
}

impl Selection {
    pub(super) fn arguments(&self) -> Vec<OsString> {
        let mut folder = OsString::from("--netns-dir=");
        folder.push(&self.netns_dir);
        let mut results = OsString::from("--cni-results=");
        results.push(&self.cni_results);
        let patterns = self.interface.iter().map(|it| format!("--interface={it}").into());
        [SUBCOMMAND.into(), folder, results].into_iter().chain(patterns).collect()
    }

    pub(super) fn takes(&self, interface: &str) -> bool {
        self.interface.is_empty() || self.interface.iter().any(|it| it.matches(interface))
    }
}
