//! One pod's network namespace, and the program on its interfaces.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::packet_route::link::{
    InfoKind, LinkAttribute, LinkInfo, LinkLayerType, LinkMessage,
};
use rtnetlink::sys::protocols::NETLINK_ROUTE;
use rtnetlink::sys::{Socket, SocketAddr};
use rustix::net::netdevice;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use socket2::{Domain, Type};

use super::clsact;
use super::netlink::Netlink;
use super::program::Program;
use crate::pods::layout::PodSerial;
use crate::sys::bpf::{self, Direction};

/// A pod that may make interfaces of its own must not use up our descriptors.
const MAX_INTERFACES: usize = 4;
const NSFS_MAGIC: u32 = 0x6e73_6673;

/// The kernel uses a namespace's number again, but not while we hold the namespace open.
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

pub struct Namespace {
    pub serial: PodSerial,
    /// Readable when an interface or a filter has changed.
    pub changes: Socket,
    /// Bound to no protocol, so it can send and receives nothing.
    pub packet_socket: socket2::Socket,
    /// Whether there is nothing to do until a change.
    pub is_settled: bool,
    file: File,
    netlink: Netlink,
    stub: Option<OwnedFd>,
    /// By their indexes.
    attached: BTreeMap<u32, Interface>,
}

struct Interface {
    label: String,
    hook: Hook,
}

enum Hook {
    /// The program stays for as long as these links are open.
    Tcx {
        _links: [OwnedFd; 2],
    },
    Clsact,
}

impl Namespace {
    /// Leaves the process in the pod's namespace.
    pub fn open(path: &Path, identity: Identity, serial: PodSerial) -> io::Result<Self> {
        enter(&File::open(path)?).map_err(needing("SYS_ADMIN"))?;
        // To hold the runtime's own file open would keep it from being unmounted.
        let file = current()?;
        if Identity::of(&file)? != identity {
            return Err(ErrorKind::NotFound.into());
        }
        let mut changes = Socket::new(NETLINK_ROUTE)?;
        changes.bind(&SocketAddr::new(0, (libc::RTMGRP_LINK | libc::RTMGRP_TC) as u32))?;
        changes.set_no_enobufs(true)?;
        changes.set_non_blocking(true)?;
        Ok(Self {
            serial,
            changes,
            packet_socket: socket2::Socket::new(Domain::PACKET, Type::RAW, None)
                .map_err(needing("NET_RAW"))?,
            is_settled: false,
            file,
            netlink: Netlink::connect()?,
            stub: None,
            attached: BTreeMap::new(),
        })
    }

    pub fn note_change(&mut self) {
        // A bounded number, so that a pod that makes changes without end does not keep us from the others.
        (0..256).take_while(|_| self.changes.recv_from_full().is_ok()).for_each(drop);
        self.is_settled = false;
    }

    pub fn interfaces(&self) -> Vec<String> {
        self.attached.values().map(|it| it.label.clone()).collect()
    }

    /// To be called in the node's namespace. Leaves the process in the pod's.
    pub fn attach(&mut self, program: &Program, takes: impl Fn(&str) -> bool) -> io::Result<()> {
        let links = self.netlink.list(RouteNetlinkMessage::GetLink(LinkMessage::default()))?;
        let links = links.iter().filter_map(|message| match message {
            RouteNetlinkMessage::NewLink(link) => Some((link.header.index, label(link)?)),
            _ => None,
        });
        let wanted: BTreeMap<_, _> = links.filter(|it| takes(&it.1)).take(MAX_INTERFACES).collect();
        for (index, gone) in self.attached.extract_if(.., |index, _| !wanted.contains_key(index)) {
            gone.detach(&self.netlink, index, program);
        }
        enter(&self.file)?;
        self.packet_socket.set_mark(program.mark())?;
        let mut is_settled = true;
        for (index, label) in wanted {
            let known = self.attached.remove(&index).map(|it| it.hook);
            match self.hook(index, known, program)? {
                Some(hook) => drop(self.attached.insert(index, Interface { label, hook })),
                None => is_settled = false,
            }
        }
        self.is_settled = is_settled;
        Ok(())
    }

    /// `None` if it is too early.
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
        let link = |direction| bpf::attach_tcx(stub.as_fd(), index, direction);
        match known {
            Some(Hook::Tcx { .. }) => return Ok(known),
            Some(Hook::Clsact) => {}
            // Ingress first, so that no query is noted whose reply we would miss.
            None => match link(Direction::Ingress) {
                Ok(ingress) => {
                    return Ok(Some(Hook::Tcx { _links: [ingress, link(Direction::Egress)?] }));
                }
                // A kernel before 6.6.
                Err(cause) if cause.kind() == ErrorKind::InvalidInput => {}
                Err(cause) => return Err(cause),
            },
        }
        if !has_sent_traffic()? {
            return Ok(None);
        }
        clsact::attach(&self.netlink, index, stub.as_fd(), program.id).map(|()| Some(Hook::Clsact))
    }

    pub fn detach(self, program: &Program) {
        for (index, interface) in self.attached {
            interface.detach(&self.netlink, index, program);
        }
    }
}

impl Interface {
    fn detach(self, netlink: &Netlink, index: u32, program: &Program) {
        if let Hook::Clsact = self.hook {
            // The interface may be gone. A filter that does stay is inert, and the next server removes it.
            let _ = clsact::detach(netlink, index, program.id);
        }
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

/// What `status` calls an interface that leads out of the pod: a veth by the name of the node's end.
fn label(link: &LinkMessage) -> Option<String> {
    let (mut name, mut peer, mut kind, mut leads_out) = (None, None, None, false);
    for attribute in &link.attributes {
        match attribute {
            LinkAttribute::IfName(it) => name = Some(it),
            LinkAttribute::Link(it) => peer = Some(*it),
            LinkAttribute::LinkNetNsId(_) => leads_out = true,
            LinkAttribute::LinkInfo(all) => {
                kind = all
                    .iter()
                    .find_map(|it| if let LinkInfo::Kind(it) = it { Some(it) } else { None });
            }
            _ => {}
        }
    }
    // A network card that was moved into the pod has no kind.
    if link.header.link_layer_type != LinkLayerType::Ether || !(leads_out || kind.is_none()) {
        return None;
    }
    let peer = peer.filter(|_| matches!(kind, Some(InfoKind::Veth | InfoKind::Netkit)));
    let socket = socket2::Socket::new(Domain::UNIX, Type::DGRAM, None).ok();
    let node_end =
        socket.zip(peer).and_then(|(socket, it)| netdevice::index_to_name(socket, it).ok());
    node_end.or_else(|| name.cloned())
}

/// Whether the sandbox runs, and uses this kernel's network. Kata adds a qdisc as it starts, and fails if
/// ours is there first.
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
