//! Pods' names for `top` and `tail`, from the files in which the container runtime keeps its network plugins' results.

use std::collections::HashMap;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use clap::Args;

use super::Error;
use super::privilege::{self, CapabilitySet};
use crate::node::cni::{self, Attachment};

const MAX_AGE: Duration = Duration::from_secs(2);

#[derive(Args)]
pub(super) struct ClientFilter {
    /// Only this client's queries
    #[arg(long, value_name = "IP")]
    client: Option<IpAddr>,
    /// Only the queries of this pod, or of the pods whose names begin so
    #[arg(long, value_name = "NAMESPACE[/NAME]", conflicts_with = "client")]
    pod: Option<String>,
    /// Where the container runtime notes pods' addresses
    #[arg(long, value_name = "DIR", default_value = cni::DEFAULT_FOLDER)]
    cni_results: PathBuf,
}

pub(super) struct PodNames {
    folder: PathBuf,
    names: HashMap<IpAddr, String>,
    read: Instant,
}

impl ClientFilter {
    pub fn names(&self) -> PodNames {
        // Only root may read the files.
        privilege::raise(CapabilitySet::DAC_OVERRIDE);
        let names = read(&self.cni_results).unwrap_or_default();
        PodNames { folder: self.cni_results.clone(), names, read: Instant::now() }
    }

    /// The addresses to watch, if not all.
    pub fn addresses(&self, pods: &PodNames) -> Result<Option<Vec<IpAddr>>, Error> {
        let Some(wanted) = &self.pod else {
            return Ok(self.client.map(|it| vec![it.to_canonical()]));
        };
        let prefix = if wanted.contains('/') { wanted.clone() } else { format!("{wanted}/") };
        let has_exact = pods.names.values().any(|name| name == wanted);
        let is_wanted =
            |name: &String| if has_exact { name == wanted } else { name.starts_with(&prefix) };
        let found: Vec<_> =
            pods.names.iter().filter(|(_, name)| is_wanted(name)).map(|(ip, _)| *ip).collect();
        let folder = self.cni_results.display();
        match read(&self.cni_results) {
            _ if !found.is_empty() => Ok(Some(found)),
            Ok(_) => Err(format!(
                "{folder} has no pod `{wanted}`; is it on this node, with a network of its own?"
            )
            .into()),
            Err(cause) => Err(format!("cannot read pods' names from {folder}: {cause}").into()),
        }
    }
}

impl PodNames {
    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    /// `NAMESPACE/NAME`.
    pub fn of(&mut self, client: IpAddr) -> Option<String> {
        if self.read.elapsed() > MAX_AGE {
            (self.names, self.read) = (read(&self.folder).unwrap_or_default(), Instant::now());
        }
        self.names.get(&client).cloned()
    }
}

/// A file may outlast its pod, so the newest for an address counts.
fn read(folder: &Path) -> std::io::Result<HashMap<IpAddr, String>> {
    let mut paths: Vec<_> = fs::read_dir(folder)?.flatten().map(|file| file.path()).collect();
    paths.sort_by_cached_key(|path| {
        fs::metadata(path).and_then(|it| it.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
    });
    Ok(paths.iter().filter_map(|path| addresses(path)).flatten().collect())
}

fn addresses(path: &Path) -> Option<Vec<(IpAddr, String)>> {
    let attachment = Attachment::read(path)?;
    let (namespace, name) = attachment.pod()?;
    Some(attachment.addresses().map(|ip| (ip, format!("{namespace}/{name}"))).collect())
}
