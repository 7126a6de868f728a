//! Why the node could not be set up.

use std::io;
use std::net::IpAddr;

use rustix::io::Errno;

const ALTERNATIVE: &str = "deploy/transparent needs no packet rules";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: this needs root, or the NET_ADMIN capability")]
    NotPermitted { action: String },
    #[error("cannot {action}: {cause}")]
    Failed { action: String, cause: io::Error },
    #[error("cannot set up the fallback on this node: {cause}. Nothing was changed; {ALTERNATIVE}")]
    Unsupported { cause: String },
    #[error(
        "{cluster_dns} {fault}, so it may not be the kube-dns Service's address. \
         Nothing was changed, because pods may depend on {in_use}"
    )]
    DoubtfulAddress { cluster_dns: IpAddr, fault: &'static str, in_use: IpAddr },
    #[error("--intercept takes one address of each family, but got {0} and {1}")]
    SameFamily(IpAddr, IpAddr),
    #[error(
        "{0} has nothing to fall back to: add --intercept with kube-dns's address of its family"
    )]
    NoFallback(IpAddr),
    #[error("{0} is given to --intercept, so it must be on no interface: take it out of ADDR")]
    InterceptedAndLocal(IpAddr),
}

pub(super) fn cannot(action: impl Into<String>) -> impl FnOnce(io::Error) -> Error {
    move |cause| match Errno::from_io_error(&cause) {
        Some(Errno::PERM) => Error::NotPermitted { action: action.into() },
        _ => Error::Failed { action: action.into(), cause },
    }
}

/// Whether a request changed anything. An error in `unchanged` means that there was nothing to do.
pub(super) fn changed(result: io::Result<()>, unchanged: &[Errno]) -> io::Result<bool> {
    match result {
        Err(error) if Errno::from_io_error(&error).is_some_and(|e| unchanged.contains(&e)) => {
            Ok(false)
        }
        result => result.map(|()| true),
    }
}
