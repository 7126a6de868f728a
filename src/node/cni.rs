//! The files in which the container runtime keeps its network plugins' results. containerd and CRI-O both write them
//! with libcni, one for each of a pod's networks.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use serde::Deserialize;

use crate::files;

pub const DEFAULT_FOLDER: &str = "/var/lib/cni/results";
const MAX_FILE_SIZE: usize = 1 << 20;

/// libcni's cache entry.
#[derive(Deserialize)]
pub struct Attachment {
    /// Absent before libcni 1.2.
    netns: Option<String>,
    #[serde(rename = "cniArgs")]
    arguments: Vec<(String, String)>,
    #[serde(rename = "capabilityArgs")]
    capabilities: Option<Capabilities>,
    result: Option<PluginResult>,
}

#[derive(Deserialize)]
struct Capabilities {
    /// libcni keeps the annotations even if no plugin asks for them.
    #[serde(rename = "io.kubernetes.cri.pod-annotations")]
    annotations: Option<BTreeMap<String, String>>,
    /// containerd passes it, and CRI-O does not.
    dns: Option<Dns>,
}

/// The lines of the pod's resolv.conf, as the kubelet made them.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Dns {
    pub servers: Option<Vec<String>>,
    pub searches: Option<Vec<String>>,
    pub options: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct PluginResult {
    interfaces: Option<Vec<Interface>>,
    ips: Option<Vec<Address>>,
}

#[derive(Deserialize)]
struct Interface {
    /// The path of the interface's network namespace. Absent for the node's end.
    sandbox: Option<String>,
}

#[derive(Deserialize)]
struct Address {
    address: String,
}

impl Attachment {
    /// `None` for a file that cannot be read, is of another format, or is not yet whole.
    pub fn read(path: &Path) -> Option<Self> {
        serde_json::from_slice(&files::read_regular(path, MAX_FILE_SIZE).ok()?).ok()
    }

    /// The pod's namespace and name.
    pub fn pod(&self) -> Option<(&str, &str)> {
        let argument = |key| self.arguments.iter().find(|it| it.0 == key).map(|it| it.1.as_str());
        argument("K8S_POD_NAMESPACE").zip(argument("K8S_POD_NAME"))
    }

    /// An annotation of the pod, as it was when the pod started.
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.capabilities.as_ref()?.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub fn dns(&self) -> Option<&Dns> {
        self.capabilities.as_ref()?.dns.as_ref().filter(|it| it.servers.is_some())
    }

    /// The pod's addresses, without loopback, for which a pod may have a file too.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let all = self.result.iter().flat_map(|it| it.ips.iter().flatten());
        let ips = all.filter_map(|it| it.address.parse::<IpNet>().ok()).map(|it| it.addr());
        ips.filter(|ip| !ip.is_loopback())
    }

    /// The file name of the pod's network namespace. Its folder may be mounted elsewhere in the server's container.
    pub fn netns_name(&self) -> Option<&OsStr> {
        let interfaces = self.result.iter().flat_map(|it| it.interfaces.iter().flatten());
        let mut paths = self.netns.iter().chain(interfaces.flat_map(|it| &it.sandbox));
        // Some plugins put the path inside `/proc/PID/ns/net`, in place of the PID.
        paths.find_map(|path| Path::new(path.strip_suffix("/ns/net").unwrap_or(path)).file_name())
    }
}
