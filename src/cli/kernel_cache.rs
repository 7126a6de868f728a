//! Divides the transparent cache's privileges between the server and the process that attaches to pods.

use std::io::{self, stdin};
use std::os::fd::AsFd;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::privilege::{self, CapabilitySet};
use super::{Error, Output};
use crate::pods::LoadedProgram;
use crate::pods::attach::{self, PodSelection};
use crate::sys;

const FOR_ATTACHING: CapabilitySet = CapabilitySet::SYS_ADMIN
    .union(CapabilitySet::NET_ADMIN)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::BPF);

/// Starts the attaching process, and drops the capabilities that only it needs. Capabilities belong to threads, so this
/// must run before a second thread starts.
pub(super) fn load(selection: &PodSelection) -> io::Result<Result<LoadedProgram, String>> {
    privilege::raise(CapabilitySet::BPF);
    let loaded = LoadedProgram::new(selection);
    privilege::give_up(FOR_ATTACHING - CapabilitySet::BPF)?;
    privilege::lower(CapabilitySet::BPF)?;
    if loaded.as_ref().is_ok_and(|it| !it.is_usable()) {
        privilege::raise(CapabilitySet::BPF);
    } else {
        privilege::give_up(CapabilitySet::BPF)?;
    }
    // Otherwise the server could regain the capabilities by running its own binary.
    rustix::thread::set_no_new_privs(true)?;
    let unusable = || "this kernel lets only a process with the capability BPF use maps".to_owned();
    Ok(loaded.and_then(|it| if it.is_usable() { Ok(it) } else { Err(unusable()) }))
}

/// Runs the attaching process. Its standard input is the channel to the server.
pub(super) fn attach(selection: PodSelection) -> Result<Output, Error> {
    sys::ignore_signals();
    rustix::thread::set_name(c"sidecar-attach")?;
    lift_memlock_limit();
    // Only root may read the files that name pods.
    let needed = FOR_ATTACHING | CapabilitySet::DAC_OVERRIDE;
    privilege::give_up(!needed)?;
    needed.iter().for_each(privilege::raise);
    match attach::run(selection, stdin().as_fd()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(cause.into()),
        _ => Ok(String::new().into()),
    }
}

/// Before Linux 5.11, maps count as locked memory. Passing the hard limit takes SYS_RESOURCE.
fn lift_memlock_limit() {
    let set = |limit| setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit });
    let _ = set(None).or_else(|_| set(getrlimit(Resource::Memlock).maximum));
}
