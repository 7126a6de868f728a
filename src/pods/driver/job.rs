//! What others want of a pass over the entries, and how far that pass has come.

use std::sync::mpsc::SyncSender;

use foldhash::HashSet;

use crate::cache::Subject;
use crate::pods::core::{Owner, Record};
use crate::pods::kernel::Time;
use crate::wire::{Name, Query, Rcode, RecordType};

/// What a pass is to do beyond the usual.
pub enum Job {
    /// Is answered once the snapshot is new.
    Refresh(SyncSender<()>),
    /// Removes the entries of `zone` and all below it. Is answered with how many were live.
    Flush { zone: Name, removed: usize, reply: SyncSender<usize> },
    /// Removes the entries that are about these Services.
    Changed(HashSet<Subject>),
    /// Is answered with the live entries for one question.
    Find {
        name: Name,
        record_type: RecordType,
        found: Vec<HeldEntry>,
        reply: SyncSender<Vec<HeldEntry>>,
    },
}

pub struct HeldEntry {
    pub owner: Owner,
    pub rcode: Rcode,
    /// Each record's type and data, sorted.
    pub records: Vec<String>,
}

impl Job {
    pub fn removes(&self, record: &Record) -> bool {
        match self {
            Self::Flush { zone, .. } => {
                Query::parse(&record.query).is_some_and(|it| it.name().is_within(zone.view()))
            }
            Self::Changed(subjects) => record.subjects.meet(subjects),
            Self::Refresh(_) | Self::Find { .. } => false,
        }
    }

    /// Whoever asked may have given up.
    pub fn finish(self) {
        match self {
            Self::Refresh(reply) => _ = reply.try_send(()),
            Self::Flush { removed, reply, .. } => _ = reply.try_send(removed),
            Self::Find { found, reply, .. } => _ = reply.try_send(found),
            Self::Changed(_) => {}
        }
    }
}

#[derive(Default)]
pub struct Sweeps {
    pub pass: Option<Pass>,
    pub last_start: Time,
    /// For the next pass, each with the time at which it came.
    pub queued: Vec<(Time, Job)>,
}

pub struct Pass {
    pub jobs: Vec<Job>,
    pub next_slot: usize,
    pub live: usize,
}
