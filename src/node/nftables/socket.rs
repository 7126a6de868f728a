//! Transactions and listings over NETLINK_NETFILTER.
//!
//! The kernel handles a request within the call that sends it, so no read here ever waits.

use std::io;

use netlink_packet_netfilter::nftables::NfTablesMessage;
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use rtnetlink::packet_core::{
    NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage,
    NetlinkPayload,
};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Commit,
    /// The kernel checks everything, and then drops it, as for `nft --check`.
    Abort,
}

/// Sends the changes as one atomic batch.
pub fn transact(
    family: NetfilterProtoFamily,
    changes: Vec<NfTablesMessage>,
    ending: Ending,
) -> io::Result<()> {
    let subsystem = libc::NFNL_SUBSYS_NFTABLES as u16;
    let control = |message: ControlMessage| {
        let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, subsystem);
        encode(NetfilterMessage::new(header, message), 0)
    };
    let mut batch = control(ControlMessage::BatchBegin);
    for change in changes {
        let flags = match change {
            NfTablesMessage::DeleteRule(_) | NfTablesMessage::DeleteTable(_) => 0,
            NfTablesMessage::NewRule(_) => NLM_F_CREATE | NLM_F_APPEND,
            _ => NLM_F_CREATE,
        };
        batch.extend(encode(in_family(family, change), flags));
    }
    if ending == Ending::Commit {
        batch.extend(control(ControlMessage::BatchEnd));
    }
    exchange(&batch).map(drop)
}

pub fn list(
    family: NetfilterProtoFamily,
    request: NfTablesMessage,
) -> io::Result<Vec<NfTablesMessage>> {
    exchange(&encode(in_family(family, request), NLM_F_DUMP))
}

fn in_family(family: NetfilterProtoFamily, message: NfTablesMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), message)
}

fn encode(message: NetfilterMessage, flags: u16) -> Vec<u8> {
    let mut message = NetlinkMessage::from(message);
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

/// The replies, or the first error among them.
fn exchange(request: &[u8]) -> io::Result<Vec<NfTablesMessage>> {
    let socket = Socket::new(NETLINK_NETFILTER)?;
    socket.set_non_blocking(true)?;
    socket.send(request, 0)?;
    let mut replies = Vec::new();
    loop {
        let datagram = match socket.recv_from_full() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(replies),
            result => result?.0,
        };
        let mut rest = &datagram[..];
        while let Ok(length) = NetlinkBuffer::new_checked(rest).map(|each| each.length() as usize) {
            let message = NetlinkMessage::<NetfilterMessage>::deserialize(&rest[..length]);
            match message.map_err(io::Error::other)?.payload {
                NetlinkPayload::Error(error) => return Err(error.to_io()),
                NetlinkPayload::InnerMessage(NetfilterMessage {
                    inner: NetfilterMessageInner::NfTables(reply),
                    ..
                }) => replies.push(reply),
                _ => {}
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
