//! One pod's network namespace, and the program on its interfaces.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rtnetlink::sys::protocols::NETLINK_ROUTE;
use rtnetlink::sys::{Socket, SocketAddr};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use socket2::{Domain, Type};

use super::channel::PodIdentity;
use super::links::{self, NetDevice};
use super::netlink::Netlink;
use super::program::Program;
use super::servers::{ServerId, Servers};
use super::{clsact, tcx};
use crate::pods::kernel::layout::PodSerial;
use crate::sys::bpf;

/// Keeps a pod that can create interfaces from using up this process's file descriptors.
const MAX_INTERFACES: usize = 4;
const NSFS_MAGIC: u32 = 0x6e73_6673;

/// Identifies a network namespace. The kernel reuses its inode number, but not while the namespace is held open.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    device: u64,
    inode: u64,
}

impl Identity {
    /// `None` for anything but a namespace, such as the empty file that one is about to be mounted on.
    pub fn at(path: &Path) -> Option<Self> {
        let identity = Self::from(&fs::metadata(path).ok()?);
        let is_namespace = rustix::fs::statfs(path).ok()?.f_type as u32 == NSFS_MAGIC;
        // The mount may have come between the two calls.
        (is_namespace && Self::from(&fs::metadata(path).ok()?) == identity).then_some(identity)
    }

    pub fn of(file: &File) -> io::Result<Self> {
        Ok(Self::from(&file.metadata()?))
    }

    fn from(metadata: &Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }
}

pub fn current() -> io::Result<File> {
    File::open("/proc/thread-self/ns/net")
}

pub fn enter(namespace: &File) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

pub struct NetNamespace {
    pub serial: PodSerial,
    /// Readable when an interface, an address or a filter has changed.
    pub changes: Socket,
    /// A send-only socket, with which the server injects packets in the pod.
    pub packet_socket: socket2::Socket,
    /// The pod's identity, which is kept after the runtime removes the CNI result.
    pub pod: Option<PodIdentity>,
    /// Whether it has an interface that leads out of it.
    pub is_connected: bool,
    /// Whether it is to have the program.
    is_taken: bool,
    is_running: bool,
    /// Whether there is nothing to do until a change.
    is_settled: bool,
    /// The servers whose stubs were in the pod at the last visit.
    servers: BTreeSet<ServerId>,
    file: File,
    netlink: Netlink,
    stub: Option<OwnedFd>,
    /// The interfaces that have the stub, by interface index.
    attached: BTreeMap<u32, Interface>,
}

struct Interface {
    label: String,
    hook: Hook,
}

#[derive(Clone, Copy)]
enum Hook {
    Tcx,
    Clsact,
}

impl NetNamespace {
    /// Leaves the process in the pod's namespace.
    pub fn open(path: &Path, identity: Identity, serial: PodSerial) -> io::Result<Self> {
        enter(&File::open(path)?).map_err(needing("SYS_ADMIN"))?;
        // To hold the runtime's own file open would keep it from being unmounted.
        let file = current()?;
        if Identity::of(&file)? != identity {
            return Err(ErrorKind::NotFound.into());
        }
        let mut changes = Socket::new(NETLINK_ROUTE)?;
        let addresses = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_TC | addresses;
        changes.bind(&SocketAddr::new(0, groups as u32))?;
        changes.set_no_enobufs(true)?;
        changes.set_non_blocking(true)?;
        let packet_socket =
            socket2::Socket::new(Domain::PACKET, Type::RAW, None).map_err(needing("NET_RAW"))?;
        bpf::make_send_only(&packet_socket)?;
        Ok(Self {
            serial,
            changes,
            packet_socket,
            pod: None,
            is_connected: false,
            is_taken: false,
            is_running: false,
            is_settled: false,
            servers: BTreeSet::new(),
            file,
            netlink: Netlink::connect()?,
            stub: None,
            attached: BTreeMap::new(),
        })
    }

    pub fn note_change(&mut self) {
        // Bounded, so that a pod that makes changes without end cannot starve the others.
        (0..256).take_while(|_| self.changes.recv_from_full().is_ok()).for_each(drop);
        self.is_settled = false;
    }

    pub fn is_taken(&self) -> bool {
        self.is_taken
    }

    pub fn set_taken(&mut self, is_taken: bool) {
        self.is_settled &= std::mem::replace(&mut self.is_taken, is_taken) == is_taken;
    }

    /// Whether its containers have been seen to use the network. May leave the process in the pod's namespace.
    pub fn is_running(&mut self) -> io::Result<bool> {
        if !self.is_running {
            enter(&self.file)?;
            self.is_running = has_sent_traffic()?;
        }
        Ok(self.is_running)
    }

    pub fn needs_visit(&self, servers: &mut Servers) -> bool {
        !self.is_settled || self.servers.iter().any(|&it| servers.is_done(it))
    }

    pub fn interfaces(&self) -> Vec<String> {
        self.attached.values().map(|it| it.label.clone()).collect()
    }

    /// To be called in the node's namespace. Leaves the process in the pod's.
    pub fn attach(
        &mut self,
        program: &Program,
        servers: &mut Servers,
        takes: impl Fn(&str) -> bool,
    ) -> io::Result<()> {
        let mut links = links::list(&self.netlink)?;
        links.retain(NetDevice::leads_out);
        self.is_connected = !links.is_empty();
        // gVisor removes an interface's addresses, and reads it by a packet socket. That gets a packet before the
        // program can drop it, so the pod would see the replies to the server's retries, and answer them with ICMP
        // errors.
        let addressed = links::with_addresses(&self.netlink)?;
        let in_use = links.iter().filter(|it| it.is_port || addressed.contains(&it.index));
        let labelled = in_use.filter(|_| self.is_taken).map(|link| (link, link.label()));
        let (blind, wanted): (Vec<_>, Vec<_>) =
            labelled.filter(|it| takes(&it.1)).partition(|it| it.0.is_ipvlan_l3s);
        let wanted = wanted.into_iter().map(|(link, label)| (link.index, label));
        let wanted: BTreeMap<_, _> = wanted.take(MAX_INTERFACES).collect();
        enter(&self.file)?;
        let gone = self.attached.extract_if(.., |index, _| !wanted.contains_key(index));
        for (index, gone) in Vec::from_iter(gone) {
            self.unhook(index, gone.hook, program);
        }
        self.packet_socket.set_mark(program.mark())?;
        self.servers.clear();
        let mut is_settled = true;
        // An earlier server may have had another choice of pods.
        let others = links.iter().map(|it| it.index).filter(|it| !wanted.contains_key(it));
        for index in others.take(MAX_INTERFACES) {
            let others = tcx::remove_leftovers(index, servers)
                .or_else(|_| clsact::remove_leftovers(&self.netlink, index, servers));
            self.servers.extend(others.into_iter().flatten());
        }
        for (index, label) in wanted {
            let known = self.attached.remove(&index).map(|it| it.hook);
            let Some(hook) = self.hook(index, known, program)? else {
                is_settled = false;
                continue;
            };
            self.attached.insert(index, Interface { label, hook });
            let others = match hook {
                Hook::Tcx => tcx::remove_leftovers(index, servers),
                Hook::Clsact => clsact::remove_leftovers(&self.netlink, index, servers),
            };
            // Another server may be removing the same ones.
            is_settled &= others.map(|others| self.servers.extend(others)).is_ok();
        }
        if !blind.is_empty() && self.attached.is_empty() {
            return Err(io::Error::other("ipvlan in L3S mode does not show us the pod's replies"));
        }
        self.is_settled = is_settled;
        Ok(())
    }

    /// Attaches the stub to one interface. `None` if clsact is needed and the sandbox has sent no traffic yet.
    fn hook(
        &mut self,
        index: u32,
        known: Option<Hook>,
        program: &Program,
    ) -> io::Result<Option<Hook>> {
        let stub = match &mut self.stub {
            Some(stub) => stub,
            empty => empty.insert(program.stub(self.serial)?),
        };
        match known {
            Some(Hook::Tcx) => return Ok(known),
            Some(Hook::Clsact) => {}
            None => match tcx::attach(index, stub.as_fd()) {
                // A kernel before 6.6.
                Err(cause) if cause.kind() == ErrorKind::InvalidInput => {}
                result => return result.map(|()| Some(Hook::Tcx)),
            },
        }
        if !has_sent_traffic()? {
            return Ok(None);
        }
        clsact::attach(&self.netlink, index, stub.as_fd(), program.id).map(|()| Some(Hook::Clsact))
    }

    /// Leaves the process in the pod's namespace.
    pub fn detach(self, program: &Program) {
        if enter(&self.file).is_ok() {
            self.attached.iter().for_each(|(&index, it)| self.unhook(index, it.hook, program));
        }
    }

    fn unhook(&self, index: u32, hook: Hook, program: &Program) {
        // The interface may be gone. A stub that does stay is idle, and the next server removes it.
        let _ = match (hook, &self.stub) {
            (Hook::Tcx, Some(stub)) => tcx::detach(index, stub.as_fd()),
            _ => clsact::detach(&self.netlink, index, program.id),
        };
    }
}

fn needing(capability: &str) -> impl FnOnce(io::Error) -> io::Error {
    move |cause| match cause.kind() {
        ErrorKind::PermissionDenied => {
            io::Error::other(format!("it takes the capability {capability}"))
        }
        _ => cause,
    }
}

/// Whether the sandbox runs, and uses this kernel's network. Kata adds a qdisc as it starts, and fails if the stub's
/// clsact qdisc is there first.
fn has_sent_traffic() -> io::Result<bool> {
    let v4 = fs::read_to_string("/proc/thread-self/net/snmp")?;
    let lines: Vec<_> = v4.lines().map(str::split_whitespace).collect();
    let v4 =
        lines.as_chunks().0.iter().flat_map(|[names, values]| names.clone().zip(values.clone()));
    // A kernel may be without IPv6.
    let v6 = fs::read_to_string("/proc/thread-self/net/snmp6").unwrap_or_default();
    let v6 = v6.lines().filter_map(|line| line.split_once(char::is_whitespace));
    Ok(v4.chain(v6).any(|(name, value)| {
        matches!(name, "OutDatagrams" | "OutSegs" | "Udp6OutDatagrams") && value.trim() != "0"
    }))
}
