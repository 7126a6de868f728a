//! Attaches by TCX, from Linux 6.6 on. It uses no BPF link, since that would detach the stub if the process is killed.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};

use aya::programs::{SchedClassifier, TcAttachType};
use rustix::net::netdevice;
use socket2::{Domain, Type};

use super::servers::{ServerId, Servers};
use crate::sys::bpf::{self, Direction};

/// Ingress first, so that no query is reported before its reply can be seen.
const HOOKS: [(Direction, TcAttachType); 2] =
    [(Direction::Ingress, TcAttachType::Ingress), (Direction::Egress, TcAttachType::Egress)];

/// Call this in the pod's namespace. A kernel without TCX gives `InvalidInput`.
pub fn attach(index: u32, stub: BorrowedFd<'_>) -> io::Result<()> {
    let attach = |(direction, _)| match bpf::attach_tcx(stub, index, direction) {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(()),
        result => result,
    };
    HOOKS.into_iter().try_for_each(attach).inspect_err(|_| _ = detach(index, stub))
}

/// Call this in the pod's namespace.
pub fn detach(index: u32, stub: BorrowedFd<'_>) -> io::Result<()> {
    let [ingress, egress] = HOOKS.map(|(direction, _)| direction);
    bpf::detach_tcx(stub, index, egress).and(bpf::detach_tcx(stub, index, ingress))
}

/// Removes the stubs of servers that are done, and returns the servers whose stubs stay. Call this in the pod's
/// namespace.
pub fn remove_leftovers(index: u32, servers: &mut Servers) -> io::Result<Vec<ServerId>> {
    let name =
        netdevice::index_to_name(socket2::Socket::new(Domain::UNIX, Type::DGRAM, None)?, index)?;
    let mut others = Vec::new();
    for (direction, hook) in HOOKS {
        for program in SchedClassifier::query_tcx(&name, hook).map_err(io::Error::other)?.1 {
            match program.name_as_str().and_then(ServerId::of_stub) {
                Some(server) if servers.is_done(server) => {
                    let stub = program.fd().map_err(io::Error::other)?;
                    bpf::detach_tcx(stub.as_fd(), index, direction)?;
                }
                server => others.extend(server),
            }
        }
    }
    Ok(others)
}
