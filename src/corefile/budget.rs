//! Bounds what a few words of a Corefile can grow into.

use std::cell::Cell;

use super::{Location, Problem};

const MAX_ZONES: usize = 100_000;
const MAX_FILE_ZONES: usize = 1000;
const MAX_PATTERN_MEMORY: usize = 32 << 20;

/// What one Corefile has used. All its nodes share it.
#[derive(Debug, Default)]
pub(super) struct Budget {
    zones: Cell<usize>,
    file_zones: Cell<usize>,
    pattern_memory: Cell<usize>,
}

impl Budget {
    pub fn count_zones(&self, at: &Location, count: usize) -> Result<(), Problem> {
        spend(at, &self.zones, count, MAX_ZONES, || {
            format!(
                "{MAX_ZONES} zones; a CIDR such as a /25 stands for up to 128, and a block's count for each directive and address"
            )
        })
    }

    /// Zones from files have a lower limit, since each is read, held and watched separately.
    pub fn count_file_zones(&self, at: &Location, count: usize) -> Result<(), Problem> {
        spend(at, &self.file_zones, count, MAX_FILE_ZONES, || {
            format!("{MAX_FILE_ZONES} zones from files")
        })
    }

    pub fn count_pattern_memory(&self, at: &Location, bytes: usize) -> Result<(), Problem> {
        spend(at, &self.pattern_memory, bytes, MAX_PATTERN_MEMORY, || {
            format!("{} MiB for all its regular expressions", MAX_PATTERN_MEMORY >> 20)
        })
    }
}

fn spend(
    at: &Location,
    used: &Cell<usize>,
    amount: usize,
    most: usize,
    limit: impl FnOnce() -> String,
) -> Result<(), Problem> {
    used.set(used.get().saturating_add(amount));
    if used.get() > most {
        return Err(at.error(format!("the Corefile is past the limit of {}", limit())));
    }
    Ok(())
}
