//! Capabilities for a process that is not root.
//!
//! Kubernetes gives such a process a capability only if its binary has it as a file capability. The image marks them as
//! permitted but not effective: with the effective bit, the kernel would refuse to start the binary in any container
//! that drops them. So each subcommand raises the ones that it uses.

use std::io;

pub use rustix::thread::CapabilitySet;
use rustix::thread::{capabilities, set_capabilities};

/// Gives up `unwanted` for good, in this thread and in those that it starts later.
pub fn give_up(unwanted: CapabilitySet) -> io::Result<()> {
    let mut sets = capabilities(None)?;
    for set in [&mut sets.effective, &mut sets.permitted, &mut sets.inheritable] {
        *set -= unwanted;
    }
    Ok(set_capabilities(None, sets)?)
}

/// Makes `wanted` effective, if it is permitted, in this thread and in those that it starts later.
pub fn raise(wanted: CapabilitySet) {
    if let Ok(mut sets) = capabilities(None)
        && sets.permitted.contains(wanted)
    {
        sets.effective |= wanted;
        // The call that needs the capability reports its absence, and knows what it was for.
        let _ = set_capabilities(None, sets);
    }
}

/// Undoes [`raise`].
pub fn lower(unwanted: CapabilitySet) -> io::Result<()> {
    let mut sets = capabilities(None)?;
    sets.effective -= unwanted;
    Ok(set_capabilities(None, sets)?)
}
