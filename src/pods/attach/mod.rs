//! The process that holds SYS_ADMIN. It puts the program on pods' interfaces, and reads no packet.
//!
//! The server starts it, and it ends when the server does.

mod channel;
mod clsact;
mod identity;
mod links;
mod namespace;
mod netlink;
mod process;
mod program;
mod selection;
mod servers;
mod tcx;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::{Duration, Instant};

pub use channel::{Message, PodIdentity, Scan};
use identity::Identities;
use links::NetDevice;
use namespace::{Identity, NetNamespace};
use netlink::Netlink;
pub use process::{Attacher, LoadedProgram, Messages};
pub(super) use program::Program;
use program::needs;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
pub use selection::{Namespaces, PodSelection, SUBCOMMAND};
use servers::Servers;

use super::kernel::layout::{MAX_PODS, PodSerial};

/// How often to rescan for changes that raise no event: a new folder, a sandbox that starts, or an error that clears.
const RETRY_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000_000 };
/// How long pods may be missing from the folder before that is reported. A pod's veth and its namespace's file come and
/// go at slightly different times.
const MAX_MISMATCH: Duration = Duration::from_secs(2);

/// Returns when the server closes `channel`.
pub fn run(selection: PodSelection, channel: BorrowedFd<'_>) -> io::Result<()> {
    let started = Program::load().and_then(|program| {
        let home = namespace::current().map_err(|cause| format!("cannot read /proc: {cause}"))?;
        namespace::enter(&home).map_err(|cause| needs(&cause))?;
        Ok((program, home))
    });
    let (program, home) = match started {
        Ok(started) => started,
        Err(cause) => return channel::send(channel, &Message::Failed { cause }, &[]),
    };
    channel::send(channel, &Message::Loaded { mark: program.mark() }, &program.maps())?;
    let (pods, identities) = (BTreeMap::new(), Identities::new(selection.cni_results.clone()));
    let mut node = Attaching {
        selection,
        program,
        home,
        channel,
        pods,
        identities,
        count: 0,
        unseen_since: None,
    };
    let result = node.follow();
    // A stub with gates stays, to drop the replies that are still on their way.
    for namespace in node.pods.into_values().filter(|it| !node.program.has_gates(it.serial)) {
        namespace.detach(&node.program);
    }
    result
}

/// The state of the attaching process.
struct Attaching<'a> {
    selection: PodSelection,
    program: Program,
    /// The node's own namespace.
    home: File,
    channel: BorrowedFd<'a>,
    pods: BTreeMap<Identity, NetNamespace>,
    identities: Identities,
    /// Counts the pods seen so far, to make their serials.
    count: u32,
    /// Since when the node has had pods while the folder of namespaces showed none.
    unseen_since: Option<Instant>,
}

/// Whether a pod gets the program.
#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Taken,
    LeftOut,
    /// The runtime has yet to write the pod's result, if it is a pod at all.
    Starting,
    /// The pod runs without a CNI result, so it may be in a Kubernetes namespace that is left out.
    Unidentified,
}

impl Attaching<'_> {
    fn follow(&mut self) -> io::Result<()> {
        // A namespace appears as a mount on a file that was made before, which inotify would not report.
        let mounts = File::open("/proc/self/mountinfo")?;
        let mut last = None;
        loop {
            let scan = self.scan()?;
            if last.replace(scan.clone()).as_ref() != Some(&scan) {
                channel::send(self.channel, &Message::Scanned(scan), &[])?;
            }
            let mut waits = vec![
                PollFd::new(&self.channel, PollFlags::IN),
                PollFd::new(&mounts, PollFlags::PRI),
            ];
            waits.extend(self.pods.values().map(|it| PollFd::new(&it.changes, PollFlags::IN)));
            waits.extend(self.identities.changes.iter().map(|it| PollFd::new(it, PollFlags::IN)));
            rustix::io::retry_on_intr(|| poll(&mut waits, Some(&RETRY_INTERVAL)))?;
            let ready: Vec<_> = waits.iter().map(|it| !it.revents().is_empty()).collect();
            if ready[0] {
                return Ok(());
            }
            for (namespace, _) in self.pods.values_mut().zip(&ready[2..]).filter(|it| *it.1) {
                namespace.note_change();
            }
        }
    }

    /// Fails only if the server is gone, or this process cannot return to the node's namespace.
    fn scan(&mut self) -> io::Result<Scan> {
        let folder = self.selection.netns_dir.clone();
        let mut scan = Scan::default();
        self.identities.refresh();
        let files = fs::read_dir(&folder).inspect_err(|cause| {
            scan.trouble = Some(format!("cannot read {}: {cause}", folder.display()));
        });
        // CRI-O lists the node's own namespace for each hostNetwork pod, so names do not tell pods apart.
        let paths = files.into_iter().flatten().flatten().map(|file| file.path());
        let mut found: BTreeMap<_, _> =
            paths.filter_map(|it| Some((Identity::at(&it)?, it))).collect();
        found.remove(&Identity::of(&self.home)?);

        for (_, namespace) in self.pods.extract_if(.., |it, _| !found.contains_key(it)) {
            channel::send(self.channel, &Message::Detached { pod: namespace.serial }, &[])?;
            namespace.detach(&self.program);
            namespace::enter(&self.home)?;
        }
        let mut servers = Servers::default();
        for (identity, path) in found {
            match self.visit(identity, &path, &mut servers)? {
                Ok(Verdict::Taken | Verdict::Starting) => {}
                Ok(Verdict::LeftOut) => scan.left_out += 1,
                Ok(Verdict::Unidentified) => scan.unidentified += 1,
                // The pod has gone meanwhile.
                Err(_) if Identity::at(&path) != Some(identity) => {}
                Err(cause) => {
                    scan.skipped += 1;
                    let trouble = || format!("cannot attach in {}: {cause}", path.display());
                    scan.trouble.get_or_insert_with(trouble);
                }
            }
        }
        if scan.unidentified > 0 {
            let results = self.selection.cni_results.display();
            scan.trouble.get_or_insert(format!(
                "leaves out pods that it cannot identify: namespaces are chosen, but {results} does not name these pods"
            ));
        }
        if self.looks_in_wrong_folder() {
            scan.trouble.get_or_insert(format!(
                "finds no pod in {}, though the node has some; set --netns-dir, or the chart's netnsDir, \
                 to the container runtime's folder of network namespaces",
                folder.display()
            ));
        }
        Ok(scan)
    }

    fn looks_in_wrong_folder(&mut self) -> bool {
        let has_veth = || {
            let links = Netlink::connect().and_then(|it| links::list(&it));
            links.is_ok_and(|links| links.iter().any(NetDevice::leads_to_pod))
        };
        let misses_pods = match self.identities.are_written() {
            true => self.pods.values().all(|it| it.pod.is_none()),
            false => self.pods.values().all(|it| !it.is_connected) && has_veth(),
        };
        self.unseen_since = misses_pods.then(|| self.unseen_since.unwrap_or_else(Instant::now));
        self.unseen_since.is_some_and(|it| it.elapsed() >= MAX_MISMATCH)
    }

    /// The inner error is the pod's, and the outer one ends the process.
    fn visit(
        &mut self,
        identity: Identity,
        path: &Path,
        servers: &mut Servers,
    ) -> io::Result<io::Result<Verdict>> {
        if !self.pods.contains_key(&identity) {
            let opened = self.next_serial().and_then(|it| NetNamespace::open(path, identity, it));
            namespace::enter(&self.home)?;
            match opened {
                Ok(namespace) => self.pods.insert(identity, namespace),
                Err(cause) => return Ok(Err(cause)),
            };
        }
        let Self { selection, identities, channel, home, .. } = self;
        let namespace = self.pods.get_mut(&identity).expect("inserted above");
        let pod = namespace.serial;
        // A pod's results are removed one by one when it ends, so an identity that shrinks is ignored.
        let is_news = |new: &&PodIdentity| {
            namespace.pod.as_ref().is_none_or(|old| {
                new.addresses.len() > old.addresses.len() || new.opts_out && !old.opts_out
            })
        };
        if let Some(identity) = identities.of(path).filter(is_news).cloned() {
            namespace.pod = Some(identity.clone());
            channel::send(*channel, &Message::Identified { pod, identity }, &[])?;
        }
        let verdict = match &namespace.pod {
            Some(identity) if selection.takes_pod(identity) => Verdict::Taken,
            Some(_) => Verdict::LeftOut,
            // Without results, no pod's annotation can be known.
            None if !selection.chooses_namespaces()
                && (namespace.is_taken() || !identities.are_written()) =>
            {
                Verdict::Taken
            }
            None => {
                let is_running = namespace.is_running().unwrap_or(false);
                namespace::enter(home)?;
                match is_running {
                    false => Verdict::Starting,
                    // No pod is without an interface, so this is some other program's namespace.
                    true if selection.chooses_namespaces() && !namespace.is_connected => {
                        Verdict::Starting
                    }
                    true if selection.chooses_namespaces() => Verdict::Unidentified,
                    true => Verdict::Taken,
                }
            }
        };
        namespace.set_taken(verdict == Verdict::Taken);
        if !namespace.needs_visit(servers) {
            return Ok(Ok(verdict));
        }
        let before = namespace.interfaces();
        let result = namespace.attach(&self.program, servers, |it| selection.takes_interface(it));
        namespace::enter(home)?;
        let interfaces = namespace.interfaces();
        if interfaces != before {
            let socket = [namespace.packet_socket.as_fd()];
            channel::send(*channel, &Message::Attached { pod, interfaces }, &socket)?;
        }
        Ok(result.map(|()| verdict))
    }

    fn next_serial(&mut self) -> io::Result<PodSerial> {
        let taken: BTreeSet<_> = self.pods.values().map(|it| it.serial.slot()).collect();
        let slot = (0..MAX_PODS).find(|slot| !taken.contains(slot));
        let slot = slot.ok_or_else(|| io::Error::other(format!("more than {MAX_PODS} pods")))?;
        self.count = self.count % (u32::MAX / MAX_PODS as u32) + 1;
        Ok(PodSerial(self.count * MAX_PODS as u32 + slot as u32))
    }
}
