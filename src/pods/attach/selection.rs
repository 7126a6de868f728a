//! The command line of the attaching process: which pods it is to take.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use glob::Pattern;

use super::channel::PodIdentity;
use crate::cluster::object_name;

pub const SUBCOMMAND: &str = "attach-to-pods";

#[derive(Args)]
#[group(skip)]
pub struct PodSelection {
    #[arg(long)]
    pub netns_dir: PathBuf,
    #[arg(long)]
    pub cni_results: PathBuf,
    /// Of the node's end of a pod's veth. Without any, all pods are taken.
    #[arg(long)]
    pub interface: Vec<Pattern>,
    #[command(flatten)]
    pub namespaces: Namespaces,
}

#[derive(Args)]
#[group(skip)]
pub struct Namespaces {
    /// Put the kernel cache only in pods of these namespaces [default: all]
    #[arg(long = "pod-namespaces", value_name = "LIST", value_delimiter = ',', value_parser = object_name)]
    only: Vec<String>,
    /// Put no kernel cache in pods of these namespaces
    #[arg(long = "except-pod-namespaces", value_name = "LIST", value_delimiter = ',', value_parser = object_name)]
    except: Vec<String>,
}

impl PodSelection {
    pub(super) fn arguments(&self) -> Vec<OsString> {
        let mut folder = OsString::from("--netns-dir=");
        folder.push(&self.netns_dir);
        let mut results = OsString::from("--cni-results=");
        results.push(&self.cni_results);
        let patterns = self.interface.iter().map(|it| format!("--interface={it}"));
        let only = self.namespaces.only.iter().map(|it| format!("--pod-namespaces={it}"));
        let except =
            self.namespaces.except.iter().map(|it| format!("--except-pod-namespaces={it}"));
        let lists = patterns.chain(only).chain(except).map(OsString::from);
        [SUBCOMMAND.into(), folder, results].into_iter().chain(lists).collect()
    }

    pub(super) fn takes_interface(&self, interface: &str) -> bool {
        self.interface.is_empty() || self.interface.iter().any(|it| it.matches(interface))
    }

    pub(super) fn takes_pod(&self, identity: &PodIdentity) -> bool {
        let (Namespaces { only, except }, namespace) = (&self.namespaces, &identity.pod.namespace);
        !identity.opts_out
            && (only.is_empty() || only.contains(namespace))
            && !except.contains(namespace)
    }

    /// Whether a pod must be identified to be taken.
    pub(super) fn chooses_namespaces(&self) -> bool {
        !(self.namespaces.only.is_empty() && self.namespaces.except.is_empty())
    }
}
