//! What the attaching process tells the server. Nothing goes the other way, so the server cannot direct it.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

use crate::pod_names::PodName;
use crate::pods::kernel::layout::PodSerial;
use crate::pods::kernel::maps;

const MAX_MESSAGE: usize = 8192;
const CONTROL_SIZE: usize = rustix::cmsg_space!(ScmRights(maps::NAMES.len()));

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// The cache program is loaded. The maps' descriptors come with this message.
    Loaded {
        mark: u32,
    },
    /// Loading has failed, and the attaching process exits.
    Failed {
        cause: String,
    },
    /// Sent whenever the pod's attached interfaces change, with a packet socket in the pod's namespace.
    Attached {
        pod: PodSerial,
        interfaces: Vec<String>,
    },
    /// Sent once the runtime has written the pod's CNI result, which may be never. Also sent for pods that are left
    /// out.
    Identified {
        pod: PodSerial,
        identity: PodIdentity,
    },
    Detached {
        pod: PodSerial,
    },
    /// Sent after the first scan of the folder of network namespaces, and whenever the result differs.
    Scanned(Scan),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Scan {
    /// Pods in which attaching failed.
    pub skipped: usize,
    /// Pods that get no program because of their namespace or their annotation.
    pub left_out: usize,
    /// Running pods that get no program because their namespace is unknown.
    pub unidentified: usize,
    /// The first problem found, worded to complete the sentence "the kernel cache ...".
    pub trouble: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodIdentity {
    pub pod: PodName,
    pub addresses: Vec<IpAddr>,
    /// Whether the pod had the annotation that turns the cache off when it started.
    pub opts_out: bool,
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
