//! Pods' names for `top` and `tail`, from the files in which the container runtime keeps its network plugins' results.

use std::collections::HashMap;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use clap::Args;
use ipnet::IpNet;
use serde::Deserialize;

use super::Error;
use super::privilege::{self, CapabilitySet};
use crate::files;

const MAX_FILE_SIZE: usize = 1 << 20;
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
    #[arg(long, value_name = "DIR", default_value = "/var/lib/cni/results")]
    cni_results: PathBuf,
}

pub(super) struct PodNames {
    folder: PathBuf,
    names: HashMap<IpAddr, String>,
    read: Instant,
}

/// libcni's cache entry.
#[derive(Deserialize)]
struct Attachment {
    #[serde(rename = "cniArgs")]
    arguments: Vec<(String, String)>,
    result: Addresses,
}

#[derive(Deserialize)]
struct Addresses {
    ips: Vec<Address>,
}

#[derive(Deserialize)]
struct Address {
    address: String,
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
    let Attachment { arguments, result } =
        serde_json::from_slice(&files::read_regular(path, MAX_FILE_SIZE).ok()?).ok()?;
    let argument = |key| arguments.iter().find(|(it, _)| it == key).map(|(_, value)| value);
    let name = format!("{}/{}", argument("K8S_POD_NAMESPACE")?, argument("K8S_POD_NAME")?);
    let ips =
        result.ips.iter().filter_map(|it| it.address.parse::<IpNet>().ok()).map(|it| it.addr());
    // Each pod has a file for its loopback too.
    Some(ips.filter(|ip| !ip.is_loopback()).map(|ip| (ip, name.clone())).collect())
}
