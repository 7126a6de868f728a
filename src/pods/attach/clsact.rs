//! Attaches with tc filters, on kernels without TCX. A filter outlives its process, so its name identifies its server.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd};

use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use rtnetlink::packet_route::RouteNetlinkMessage::{
    DelTrafficFilter, GetQueueDiscipline, GetTrafficFilter, NewQueueDiscipline, NewTrafficFilter,
};
use rtnetlink::packet_route::tc::{
    TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcMessage, TcOption,
};

use super::netlink::Netlink;
use super::servers::{ServerId, Servers};

const QDISC: &str = "clsact";
/// A filter's name is this prefix and the [`ServerId`].
const NAME_PREFIX: &str = "sidecar-dns-";
const PRIORITY: u32 = 1;
/// Ingress first, so that no query is reported before its reply can be seen.
const HOOKS: [u16; 2] = [TcHandle::MIN_INGRESS, TcHandle::MIN_EGRESS];

struct Filter {
    hook: u16,
    /// Absent if it is another program's filter.
    server: Option<ServerId>,
}

/// Adds the clsact qdisc and this server's filters, where they are missing.
pub fn attach(
    netlink: &Netlink,
    index: u32,
    stub: BorrowedFd<'_>,
    server: ServerId,
) -> io::Result<()> {
    let in_use =
        || io::Error::other("the kernel has no TCX, and the interface has another's qdisc");
    match qdisc_kind(netlink, index)?.as_deref() {
        Some(QDISC) => {}
        Some(_) => return Err(in_use()),
        None => match netlink.change(NewQueueDiscipline(qdisc(index)), NLM_F_CREATE | NLM_F_EXCL) {
            // The other server of an upgrade has just added it.
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
            result => result?,
        },
    }
    let filters = filters(netlink, index)?;
    let has_ours = filters.iter().any(|it| it.server == Some(server));
    if !has_ours && filters.iter().any(|it| it.server.is_none()) {
        return Err(in_use());
    }
    for hook in HOOKS {
        if !filters.iter().any(|it| it.hook == hook && it.server == Some(server)) {
            let mut message = filter(index, hook, server);
            let options = [
                TcFilterBpfOption::ProgFd(stub.as_raw_fd().cast_unsigned()),
                TcFilterBpfOption::ProgName(format!("{NAME_PREFIX}{}", server.0)),
                TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
            ];
            message.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
            netlink.change(NewTrafficFilter(message), NLM_F_CREATE | NLM_F_EXCL)?;
        }
    }
    Ok(())
}

/// Removes the filters of servers that are done, and returns the servers whose filters stay.
pub fn remove_leftovers(
    netlink: &Netlink,
    index: u32,
    servers: &mut Servers,
) -> io::Result<Vec<ServerId>> {
    let mut others = Vec::new();
    for Filter { hook, server } in filters(netlink, index)? {
        match server {
            Some(server) if servers.is_done(server) => {
                netlink.change(DelTrafficFilter(filter(index, hook, server)), 0)?;
            }
            server => others.extend(server),
        }
    }
    Ok(others)
}

/// Removes this server's filters. The qdisc stays, since adding or removing one briefly drops outgoing packets.
pub fn detach(netlink: &Netlink, index: u32, server: ServerId) -> io::Result<()> {
    let remove = |hook| netlink.change(DelTrafficFilter(filter(index, hook, server)), 0);
    HOOKS.into_iter().rev().try_for_each(remove)
}

fn qdisc(index: u32) -> TcMessage {
    let mut message = TcMessage::with_index(index.cast_signed());
    message.header.parent = TcHandle::CLSACT;
    message.header.handle = TcHandle { major: TcHandle::CLSACT.major, minor: 0 };
    message.attributes.push(TcAttribute::Kind(QDISC.into()));
    message
}

fn under(index: u32, hook: u16) -> TcMessage {
    let mut message = TcMessage::with_index(index.cast_signed());
    message.header.parent = TcHandle { major: TcHandle::CLSACT.major, minor: hook };
    message
}

fn filter(index: u32, hook: u16, server: ServerId) -> TcMessage {
    let mut message = under(index, hook);
    message.header.handle = server.0.into();
    message.header.info = PRIORITY << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    message.attributes.push(TcAttribute::Kind("bpf".into()));
    message
}

/// The kind of the qdisc, if any, that is attached where clsact would go.
fn qdisc_kind(netlink: &Netlink, index: u32) -> io::Result<Option<String>> {
    let all = netlink.list(GetQueueDiscipline(TcMessage::default()))?;
    Ok(all.into_iter().find_map(|message| {
        let NewQueueDiscipline(TcMessage { header, attributes, .. }) = message else { return None };
        let is_in_place = header.index == index.cast_signed() && header.parent == TcHandle::CLSACT;
        attributes.into_iter().find_map(|attribute| match attribute {
            TcAttribute::Kind(kind) if is_in_place => Some(kind),
            _ => None,
        })
    }))
}

fn filters(netlink: &Netlink, index: u32) -> io::Result<Vec<Filter>> {
    let mut filters = Vec::new();
    for hook in HOOKS {
        for message in netlink.list(GetTrafficFilter(under(index, hook)))? {
            // The list also has a heading, without a handle, for each priority.
            if let NewTrafficFilter(message) = message
                && message.header.handle != TcHandle::UNSPEC
            {
                filters.push(Filter { hook, server: server_of(&message) });
            }
        }
    }
    Ok(filters)
}

fn server_of(filter: &TcMessage) -> Option<ServerId> {
    let mut options = filter.attributes.iter().flat_map(|attribute| match attribute {
        TcAttribute::Options(options) => &options[..],
        _ => &[],
    });
    options.find_map(|option| match option {
        TcOption::Bpf(TcFilterBpfOption::ProgName(name)) => {
            name.strip_prefix(NAME_PREFIX)?.parse().ok().map(ServerId)
        }
        _ => None,
    })
}
