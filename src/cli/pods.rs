//! Pods' names and addresses, from the files in which the container runtime keeps its network plugins' results.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io};

use clap::Args;

use super::Error;
use super::privilege::{self, CapabilitySet};
use super::remote::Remote;
use crate::admin::report::{PodAddresses, Request};
use crate::node::cni::{self, Attachment, Dns};

const MAX_AGE: Duration = Duration::from_secs(2);

#[derive(Args)]
struct PodSource {
    /// The pod's addresses, in place of those that the container runtime has noted
    #[arg(long, value_name = "IP", value_delimiter = ',', requires = "pod")]
    pod_ip: Vec<IpAddr>,
    /// Where the container runtime notes pods' addresses
    #[arg(long, value_name = "DIR", default_value = cni::DEFAULT_FOLDER)]
    cni_results: PathBuf,
}

#[derive(Args)]
pub(super) struct ClientFilter {
    /// Only this client's queries
    #[arg(long, value_name = "IP")]
    client: Option<IpAddr>,
    /// Only the queries of this pod, or of the pods whose names begin so
    #[arg(long, value_name = "NAMESPACE[/NAME]", conflicts_with = "client")]
    pod: Option<String>,
    #[command(flatten)]
    source: PodSource,
}

#[derive(Args)]
pub(super) struct OnePod {
    /// For this pod alone
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = parse_pod)]
    pod: Option<String>,
    #[command(flatten)]
    source: PodSource,
}

fn parse_pod(text: &str) -> Result<String, &'static str> {
    let parts = text.split_once('/').filter(|it| !it.0.is_empty() && !it.1.is_empty());
    parts.map(|_| text.into()).ok_or("expected NAMESPACE/NAME")
}

pub(super) struct Pod {
    pub identity: PodAddresses,
    pub dns: Option<Dns>,
}

impl Pod {
    pub fn namespace(&self) -> &str {
        self.identity.name.split('/').next().unwrap_or_default()
    }
}

impl OnePod {
    /// `None` without `--pod`.
    pub fn find(&self) -> Result<Option<Pod>, Error> {
        let Some(wanted) = &self.pod else { return Ok(None) };
        let identity = self.source.find(wanted, false)?.remove(0);
        // An earlier pod of this name may have left its file.
        let is_own = |it: &&Attachment| {
            full_name(it).as_ref() == Some(wanted)
                && it.addresses().any(|ip| identity.addresses.contains(&ip))
        };
        let all = attachments(&self.source.cni_results).unwrap_or_default();
        let dns = all.iter().rev().filter(is_own).find_map(Attachment::dns).cloned();
        Ok(Some(Pod { identity, dns }))
    }
}

impl PodSource {
    /// Gives at least one pod.
    fn find(&self, wanted: &str, may_be_prefix: bool) -> Result<Vec<PodAddresses>, Error> {
        let all = attachments(&self.cni_results).unwrap_or_default();
        let noted =
            Vec::from_iter(all.iter().filter(|it| it.netns_name().is_some()).filter_map(full_name));
        let pod =
            |name, addresses| PodAddresses { is_noted: noted.contains(&name), name, addresses };
        if !self.pod_ip.is_empty() {
            let addresses = self.pod_ip.iter().map(IpAddr::to_canonical).collect();
            return Ok(vec![pod(wanted.into(), addresses)]);
        }
        let folder = self.cni_results.display();
        let names = read(&self.cni_results)
            .map_err(|cause| format!("cannot read pods' names from {folder}: {cause}"))?;
        let prefix = if wanted.contains('/') { wanted.to_owned() } else { format!("{wanted}/") };
        let is_exact = !may_be_prefix || names.values().any(|name| name == wanted);
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for (address, name) in BTreeMap::from_iter(names) {
            if name == wanted || !is_exact && name.starts_with(&prefix) {
                found.entry(name).or_default().push(address);
            }
        }
        if found.is_empty() {
            let hint = "is it on this node, with a network of its own?";
            return Err(format!("{folder} has no pod `{wanted}`; {hint}").into());
        }
        Ok(found.into_iter().map(|(name, addresses)| pod(name, addresses)).collect())
    }
}

pub(super) struct PodNames {
    folder: PathBuf,
    names: HashMap<IpAddr, String>,
    read: Instant,
}

impl ClientFilter {
    pub fn names(&self) -> PodNames {
        let folder = self.source.cni_results.clone();
        PodNames { names: read(&folder).unwrap_or_default(), folder, read: Instant::now() }
    }

    /// The addresses to watch, if not all. It fails if the server can see none of the chosen pods.
    pub fn addresses(&self, server: &Remote) -> Result<Option<Vec<IpAddr>>, Error> {
        let Some(wanted) = &self.pod else {
            return Ok(self.client.map(|it| vec![it.to_canonical()]));
        };
        let pods = self.source.find(wanted, true)?;
        let checks = pods.iter().map(|it| server.ask::<()>(&Request::CheckPod(it.clone())));
        checks.reduce(Result::or).transpose()?;
        Ok(Some(pods.into_iter().flat_map(|it| it.addresses).collect()))
    }
}

impl PodNames {
    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    /// The pod at this address, as `NAMESPACE/NAME`.
    pub fn of(&mut self, client: IpAddr) -> Option<String> {
        if self.read.elapsed() > MAX_AGE {
            (self.names, self.read) = (read(&self.folder).unwrap_or_default(), Instant::now());
        }
        self.names.get(&client).cloned()
    }
}

/// Maps addresses to pods' names. A file may outlast its pod, so the newest for an address wins.
fn read(folder: &Path) -> io::Result<HashMap<IpAddr, String>> {
    let mut names = HashMap::new();
    for attachment in attachments(folder)? {
        let Some(name) = full_name(&attachment) else { continue };
        names.extend(attachment.addresses().map(|ip| (ip, name.clone())));
    }
    Ok(names)
}

/// Reads all CNI results, the oldest first.
fn attachments(folder: &Path) -> io::Result<Vec<Attachment>> {
    // Only root may read the files.
    privilege::raise(CapabilitySet::DAC_OVERRIDE);
    let mut paths: Vec<_> = fs::read_dir(folder)?.flatten().map(|file| file.path()).collect();
    paths.sort_by_cached_key(|path| {
        fs::metadata(path).and_then(|it| it.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
    });
    Ok(paths.iter().filter_map(|path| Attachment::read(path)).collect())
}

fn full_name(attachment: &Attachment) -> Option<String> {
    attachment.pod().map(|(namespace, name)| format!("{namespace}/{name}"))
}
