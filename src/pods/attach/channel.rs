//! What the attaching process tells the server. Nothing goes the other way, so the server cannot direct it.

use std::collections::BTreeMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

use crate::pods::kernel::layout::PodSerial;
use crate::pods::kernel::maps;

const MAX_MESSAGE: usize = 8192;
const ANNOTATION_PREFIX: &str = "sidecar-dns/";
/// In bytes of JSON, which leaves room for the names.
const MAX_ANNOTATIONS: usize = MAX_MESSAGE / 2;
const CONTROL_SIZE: usize = rustix::cmsg_space!(ScmRights(maps::NAMES.len()));

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// Comes with the maps.
    Loaded {
        mark: u32,
    },
    /// The process ends after it.
    Failed {
        cause: String,
    },
    /// Comes with a packet socket in the pod's namespace, and again whenever the interfaces change.
    Attached {
        pod: PodSerial,
        interfaces: Vec<String>,
    },
    /// Follows each `Attached` once the runtime has written its result, which may be never.
    Identified {
        pod: PodSerial,
        identity: PodIdentity,
    },
    Detached {
        pod: PodSerial,
    },
    /// After the first look at the folder, and whenever the result differs.
    Scanned(Scan),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Scan {
    /// Pods that we could not attach to.
    pub skipped: usize,
    /// The first cause.
    pub trouble: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodIdentity {
    pub namespace: String,
    pub name: String,
    /// Only ours, as they were when the pod started.
    pub annotations: BTreeMap<String, String>,
}

impl PodIdentity {
    /// `None` for names that Kubernetes would not give. If the annotations do not fit in a message, the longest are
    /// left out.
    pub fn new<'a>(
        namespace: &str,
        name: &str,
        annotations: impl Iterator<Item = (&'a String, &'a String)>,
    ) -> Option<Self> {
        let is_allowed = |it: u8| it.is_ascii_alphanumeric() || b"-.".contains(&it);
        let is_name = |it: &str| (1..=253).contains(&it.len()) && it.bytes().all(is_allowed);
        let ours = annotations.filter(|it| it.0.starts_with(ANNOTATION_PREFIX));
        let mut ours: Vec<_> =
            ours.filter_map(|it| Some((serde_json::to_vec(&it).ok()?.len(), it))).collect();
        ours.sort_unstable();
        let mut total = 0;
        let fitting = ours.into_iter().map_while(|(size, (key, value))| {
            total += size;
            (total <= MAX_ANNOTATIONS).then(|| (key.clone(), value.clone()))
        });
        (is_name(namespace) && is_name(name)).then(|| Self {
            namespace: namespace.into(),
            name: name.into(),
            annotations: fitting.collect(),
        })
    }
}

pub fn send(socket: impl AsFd, message: &Message, attached: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_SIZE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(attached));
    let json = serde_json::to_vec(message)?;
    sendmsg(socket, &[IoSlice::new(&json)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Fails with `UnexpectedEof` once the other process has ended.
pub fn receive(socket: impl AsFd) -> io::Result<(Message, Vec<OwnedFd>)> {
    let (mut json, mut space) = ([0; MAX_MESSAGE], [MaybeUninit::uninit(); CONTROL_SIZE]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let data = &mut [IoSliceMut::new(&mut json)];
    let size = recvmsg(socket, data, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
    let attached = control.drain().flat_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => descriptors.collect(),
        _ => Vec::new(),
    });
    Ok((serde_json::from_slice(&json[..size])?, attached.collect()))
}
