//! What others want of a pass over the entries, and how far that pass has come.

use std::net::IpAddr;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use crate::cache::{Held, Subject};
use crate::pods::core::{EntryRecord, Owner};
use crate::pods::kernel::Time;
use crate::pods::kernel::layout::{PodSerial, ViewId};
use crate::wire::{Name, Query, RecordType, StoredAnswer};

/// What a pass is to do beyond the usual.
pub enum Job {
    /// Is answered once the snapshot is new.
    Refresh(SyncSender<()>),
    /// Removes the entries of `zone` and all below it. Is answered with how many could still be given.
    Flush { zone: Name, holders: Holders, removed: usize, reply: SyncSender<usize> },
    /// Removes the entries that are about these Services.
    Changed(HashSet<Subject>),
    /// Is answered with the entries that pods may get for one question.
    Find {
        name: Name,
        record_type: RecordType,
        found: Vec<HeldEntry>,
        reply: SyncSender<Vec<HeldEntry>>,
    },
}

/// Whose entries are meant.
#[derive(Clone, PartialEq)]
pub enum Holders {
    All,
    /// A pod has two network namespaces while its sandbox is replaced.
    Pods(Vec<PodSerial>),
    /// For a pod whose name the server does not know.
    Addresses(Vec<IpAddr>),
}

impl Holders {
    pub fn include(&self, owner: &Owner) -> bool {
        match self {
            Self::All => true,
            Self::Pods(pods) => pods.contains(&owner.pod),
            Self::Addresses(addresses) => addresses.contains(&owner.client),
        }
    }
}

pub struct HeldEntry {
    pub owner: Owner,
    /// With the TTLs that it began with.
    pub answer: StoredAnswer,
    pub age: Duration,
    /// Whether its TTLs fall with its age.
    pub counts_down: bool,
    /// It is given only because of an outage.
    pub is_expired: bool,
}

impl Job {
    pub fn removes(&self, record: &EntryRecord) -> bool {
        match self {
            Self::Flush { zone, holders, .. } => {
                holders.include(&record.owner)
                    && Query::parse(&record.query)
                        .is_some_and(|it| it.name().is_within(zone.view()))
            }
            Self::Changed(subjects) => record.subjects.meet(subjects),
            Self::Refresh(_) | Self::Find { .. } => false,
        }
    }

    /// Sends the job's result, unless the caller has stopped waiting.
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
    /// The live entries that count as a block's cached answers, by the block's view and its place there.
    pub held: HashMap<(ViewId, u16), [Held; 2]>,
}

impl Pass {
    pub fn count_live(&mut self, record: &EntryRecord) {
        self.live += 1;
        if let Some(kind) = record.summary.cached {
            let all = self.held.entry((record.owner.view, record.summary.plan)).or_default();
            all[kind as usize] =
                all[kind as usize] + Held { entries: 1, bytes: record.size.bytes() };
        }
    }
}
