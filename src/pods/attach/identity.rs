//! Tells which pod has a network namespace, from the runtime's CNI results.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, DirEntry};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::time::{ClockId, clock_gettime};

use super::channel::PodIdentity;
use crate::node::cni::Attachment;
use crate::pod_names::PodName;

/// With any value but `on`, the pod gets no program. A mistyped `off` then still leaves it out.
const ANNOTATION: &str = "sidecar-dns/cache";
/// Keeps a [`PodIdentity`] small enough for one message on the channel.
const MAX_ADDRESSES: usize = 16;

/// Pods' identities, from CNI results. The runtime writes a result after it has made the pod's interface, and before it
/// starts the pod's containers.
pub struct Identities {
    folder: PathBuf,
    /// Readable when the folder has changed.
    pub changes: Option<OwnedFd>,
    /// Whether inotify watches the folder. If not, each refresh reads it.
    is_watched: bool,
    /// By file name.
    results: BTreeMap<OsString, ResultFile>,
    /// By the file name of the network namespace.
    pods: BTreeMap<OsString, PodIdentity>,
}

struct ResultFile {
    modified: SystemTime,
    netns_name: OsString,
    identity: PodIdentity,
}

impl Identities {
    pub fn new(folder: PathBuf) -> Self {
        let changes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self { folder, changes, is_watched: false, results: BTreeMap::new(), pods: BTreeMap::new() }
    }

    pub fn of(&self, netns: &Path) -> Option<&PodIdentity> {
        self.pods.get(netns.file_name()?)
    }

    /// Whether the runtime has written a result here since the node booted. A crash leaves older results behind.
    pub fn are_written(&self) -> bool {
        let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        self.results.values().any(|it| it.modified.elapsed().unwrap_or_default() <= uptime)
    }

    /// Costs one system call while nothing changes.
    pub fn refresh(&mut self) {
        let read = |changes| rustix::io::read(changes, &mut [0; 4096]).is_ok();
        if !self.changes.as_ref().is_some_and(read) && self.is_watched {
            return;
        }
        let events = WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::DELETE;
        let watch = |changes| inotify::add_watch(changes, &self.folder, events).is_ok();
        self.is_watched = self.changes.as_ref().is_some_and(watch);

        let mut before = std::mem::take(&mut self.results);
        for file in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let Ok(modified) = file.metadata().and_then(|it| it.modified()) else { continue };
            let known = before.remove(&file.file_name()).filter(|it| it.modified == modified);
            let result = known.or_else(|| ResultFile::read(&file, modified));
            self.results.extend(result.map(|it| (file.file_name(), it)));
        }
        // A pod has a file for each of its networks, and only some of them may have the annotations.
        self.pods.clear();
        for ResultFile { netns_name, identity, .. } in self.results.values() {
            let pod = self.pods.entry(netns_name.clone()).or_insert_with(|| identity.clone());
            pod.opts_out |= identity.opts_out;
            pod.addresses.extend(&identity.addresses);
            pod.addresses.sort();
            pod.addresses.dedup();
            pod.addresses.truncate(MAX_ADDRESSES);
        }
    }
}

impl ResultFile {
    /// `None` if the file is not a pod's CNI result, or if the pod's name or namespace is not valid in Kubernetes.
    fn read(file: &DirEntry, modified: SystemTime) -> Option<Self> {
        let attachment = Attachment::read(&file.path())?;
        let is_allowed = |it: u8| it.is_ascii_alphanumeric() || b"-.".contains(&it);
        let is_name = |it: &str| (1..=253).contains(&it.len()) && it.bytes().all(is_allowed);
        let (namespace, name) = attachment.pod().filter(|it| is_name(it.0) && is_name(it.1))?;
        let identity = PodIdentity {
            pod: PodName { namespace: namespace.into(), name: name.into() },
            addresses: attachment.addresses().collect(),
            opts_out: attachment.annotation(ANNOTATION).is_some_and(|value| value != "on"),
        };
        Some(Self { modified, netns_name: attachment.netns_name()?.into(), identity })
    }
}

#[cfg(test)]
mod tests {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
    use serde_json::{Value, json};
    use testbed::scratch::Scratch;

    use super::*;
    use crate::pods::attach::channel::{self, Message};
    use crate::pods::kernel::layout::PodSerial;

    fn result(name: &str, mut rest: Value) -> String {
        rest["cniArgs"] = json!([["K8S_POD_NAMESPACE", "shop"], ["K8S_POD_NAME", name]]);
        rest.to_string()
    }

    fn annotated(annotations: Value) -> String {
        let capabilities = json!({ "dns": {}, "io.kubernetes.cri.pod-annotations": annotations });
        result("web", json!({ "netns": "/var/run/netns/cni-1", "capabilityArgs": capabilities }))
    }

    fn identify(identities: &mut Identities) -> Option<PodIdentity> {
        identities.refresh();
        identities.of(Path::new("/elsewhere/cni-1")).cloned()
    }

    #[test]
    fn each_way_to_name_the_namespace_is_understood() {
        let sandbox = |path| json!({ "result": { "interfaces": [{}, { "sandbox": path }] } });
        for rest in [
            json!({ "netns": "/var/run/netns/cni-1", "result": { "interfaces": null } }),
            sandbox("/run/netns/cni-1"),
            sandbox("/proc//var/run/netns/cni-1/ns/net"),
        ] {
            let files = Scratch::default();
            files.write("other", result("other", json!({ "netns": "/var/run/netns/cni-11" })));
            files.write("own", result("web", rest));
            let identity = identify(&mut Identities::new(files.root().into())).unwrap();
            assert_eq!(identity.pod.to_string(), "shop/web");
        }
    }

    #[test]
    fn a_result_that_comes_late_is_found_and_any_of_a_pod_s_files_can_opt_it_out() {
        let files = Scratch::default();
        let mut identities = Identities::new(files.path("results"));
        let mut opts_out = || identify(&mut identities).map(|it| it.opts_out);
        assert_eq!(opts_out(), None);
        fs::create_dir(files.path("results")).unwrap();
        files.write("results/eth0", "{\"kind\":");
        assert_eq!(opts_out(), None);
        files.write("results/eth0", annotated(Value::Null));
        assert_eq!(opts_out(), Some(false));
        for (file, value, expected) in [("a", "on", false), ("b", "Off", true), ("c", "on", true)] {
            files.write(&format!("results/{file}"), annotated(json!({ ANNOTATION: value })));
            assert_eq!(opts_out(), Some(expected), "{file}");
        }
    }

    #[test]
    fn results_from_before_the_node_started_do_not_show_that_the_runtime_writes_them() {
        let files = Scratch::default();
        let old = fs::File::open(files.write("old", annotated(Value::Null))).unwrap();
        old.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let mut identities = Identities::new(files.root().into());
        identities.refresh();
        assert!(!identities.are_written());
        files.write("new", annotated(Value::Null));
        identities.refresh();
        assert!(identities.are_written());
    }

    #[test]
    fn any_identity_fits_in_a_message() {
        let files = Scratch::default();
        files.write("a", result(&"n".repeat(9000), json!({ "netns": "cni-1" })));
        files.write("b", result("line\nbreak", json!({ "netns": "cni-1" })));
        let mut identities = Identities::new(files.root().into());
        assert_eq!(identify(&mut identities), None);

        let address =
            |it| json!({ "address": format!("2001:db8:aaaa:bbbb:cccc:dddd:eeee:{it}/64") });
        let ips = Value::from_iter((1000..2000).map(address));
        let rest = json!({ "netns": "cni-1", "result": { "ips": ips } });
        files.write("c", result(&"n".repeat(253), rest));
        let identity = identify(&mut identities).unwrap();
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .unwrap();
        let message = Message::Identified { pod: PodSerial(7), identity: identity.clone() };
        channel::send(ours, &message, &[]).unwrap();
        let received = channel::receive(theirs).unwrap().0;
        assert!(matches!(received, Message::Identified { identity: it, .. } if it == identity));
    }
}
