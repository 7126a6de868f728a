//! Tells which pod has a network namespace, from the runtime's CNI results.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, DirEntry};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::channel::PodIdentity;
use crate::node::cni::Attachment;
use crate::pods::kernel::layout::PodSerial;

/// The runtime writes a result after it has made the interface, so a pod is attached first and identified later.
pub struct Identities {
    folder: PathBuf,
    /// Readable when the folder has changed.
    pub changes: Option<OwnedFd>,
    /// If not, the folder is read at each call.
    is_watched: bool,
    /// By file name.
    results: BTreeMap<OsString, ResultFile>,
    pods: Vec<Pod>,
}

struct ResultFile {
    modified: SystemTime,
    netns_name: OsString,
    identity: PodIdentity,
}

struct Pod {
    serial: PodSerial,
    netns_name: OsString,
    reported: Option<PodIdentity>,
    is_new: bool,
}

impl Identities {
    pub fn new(folder: PathBuf) -> Self {
        let changes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self { folder, changes, is_watched: false, results: BTreeMap::new(), pods: Vec::new() }
    }

    /// Its identity is among the news as soon as it is known, even if it has been before.
    pub fn add(&mut self, serial: PodSerial, netns: &Path) {
        self.remove(serial);
        let netns_name = netns.file_name().unwrap_or_default().into();
        self.pods.push(Pod { serial, netns_name, reported: None, is_new: true });
    }

    pub fn remove(&mut self, serial: PodSerial) {
        self.pods.retain(|it| it.serial != serial);
    }

    /// Costs one system call while nothing changes.
    pub fn news(&mut self) -> Vec<(PodSerial, PodIdentity)> {
        let has_changed = self.refresh();
        let mut news = Vec::new();
        for pod in self.pods.iter_mut().filter(|it| has_changed || it.is_new) {
            pod.is_new = false;
            // Of a pod's files, only some may have the annotations.
            let own = self.results.values().filter(|it| it.netns_name == pod.netns_name);
            let best = own.max_by_key(|it| (!it.identity.annotations.is_empty(), it.modified));
            let is_news = |new: &&PodIdentity| {
                pod.reported.as_ref().is_none_or(|old| old != *new && !new.annotations.is_empty())
            };
            if let Some(identity) = best.map(|it| &it.identity).filter(is_news) {
                pod.reported = Some(identity.clone());
                news.push((pod.serial, identity.clone()));
            }
        }
        news
    }

    /// Whether any result is new.
    fn refresh(&mut self) -> bool {
        let read = |changes| rustix::io::read(changes, &mut [0; 4096]).is_ok();
        if !self.changes.as_ref().is_some_and(read) && self.is_watched {
            return false;
        }
        let events = WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::DELETE;
        let watch = |changes| inotify::add_watch(changes, &self.folder, events).is_ok();
        self.is_watched = self.changes.as_ref().is_some_and(watch);

        let (mut before, mut has_changed) = (std::mem::take(&mut self.results), false);
        for file in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let Ok(modified) = file.metadata().and_then(|it| it.modified()) else { continue };
            let known = before.remove(&file.file_name()).filter(|it| it.modified == modified);
            let read = || ResultFile::read(&file, modified).inspect(|_| has_changed = true);
            self.results.extend(known.or_else(read).map(|it| (file.file_name(), it)));
        }
        has_changed
    }
}

impl ResultFile {
    fn read(file: &DirEntry, modified: SystemTime) -> Option<Self> {
        let attachment = Attachment::read(&file.path())?;
        let (namespace, name) = attachment.pod()?;
        let identity = PodIdentity::new(namespace, name, attachment.annotations())?;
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

    fn result(name: &str, mut rest: Value) -> String {
        rest["cniArgs"] = json!([["K8S_POD_NAMESPACE", "shop"], ["K8S_POD_NAME", name]]);
        rest.to_string()
    }

    fn annotated(annotations: Value) -> String {
        let capabilities = json!({ "dns": {}, "io.kubernetes.cri.pod-annotations": annotations });
        result("web", json!({ "netns": "/var/run/netns/cni-1", "capabilityArgs": capabilities }))
    }

    fn follow(folder: &Path) -> Identities {
        let mut identities = Identities::new(folder.into());
        identities.add(PodSerial(7), Path::new("/elsewhere/cni-1"));
        identities
    }

    fn names(identities: &mut Identities) -> Vec<String> {
        let name = |(_, it): (_, PodIdentity)| format!("{}/{}", it.namespace, it.name);
        identities.news().into_iter().map(name).collect()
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
            assert_eq!(names(&mut follow(files.root())), ["shop/web"]);
        }
    }

    #[test]
    fn a_result_that_comes_late_is_reported_once_for_each_attachment() {
        let files = Scratch::default();
        let mut identities = follow(&files.path("results"));
        assert!(identities.news().is_empty());
        fs::create_dir(files.path("results")).unwrap();
        files.write("results/eth0", "{\"kind\":");
        assert!(identities.news().is_empty());
        files.write("results/eth0", annotated(Value::Null));
        assert_eq!(names(&mut identities), ["shop/web"]);
        files.write("results/net1", annotated(json!({})));
        assert!(identities.news().is_empty());

        files.write("results/lo", annotated(json!({ "sidecar-dns/a": "b", "secret": "c" })));
        let annotations = BTreeMap::from([("sidecar-dns/a".into(), "b".into())]);
        assert_eq!(identities.news()[0].1.annotations, annotations);
        identities.add(PodSerial(7), Path::new("cni-1"));
        assert_eq!(identities.news()[0].1.annotations, annotations);
    }

    #[test]
    fn any_identity_fits_in_a_message() {
        let files = Scratch::default();
        files.write("a", result(&"n".repeat(9000), json!({ "netns": "cni-1" })));
        files.write("b", result("line\nbreak", json!({ "netns": "cni-1" })));
        let mut identities = follow(files.root());
        assert!(identities.news().is_empty());

        let mut all = Value::from_iter(
            (0..500).map(|it| (format!("sidecar-dns/a{it}"), "\u{1}".repeat(it % 200))),
        );
        all["sidecar-dns/z"] = json!("small");
        files.write("c", annotated(all));
        let (pod, identity) = identities.news().pop().unwrap();
        assert_eq!(identity.annotations["sidecar-dns/z"], "small");
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .unwrap();
        let message = Message::Identified { pod, identity: identity.clone() };
        channel::send(ours, &message, &[]).unwrap();
        let received = channel::receive(theirs).unwrap().0;
        assert!(matches!(received, Message::Identified { identity: it, .. } if it == identity));
    }
}
