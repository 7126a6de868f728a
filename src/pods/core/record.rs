//! What is known of the replies that the kernel keeps.

use std::time::Duration;

use super::origin::Owner;
use crate::cache::{Kind, Subjects};
use crate::chain::Plugin;
use crate::pods::kernel::Time;
use crate::pods::kernel::entry::{EntrySize, Life};
use crate::pods::kernel::layout::{Denial, EntryKey, ViewId};
use crate::wire::{Name, Question, RecordType, Written};

/// How long an expired reply is kept in case of an outage. An hour is also usual for `serve_stale`.
pub const MAX_STALE: Duration = Duration::from_secs(3600);

/// A reply that the Corefile lets a pod keep.
pub struct Learned<'a> {
    pub message: &'a [u8],
    pub time: Time,
    pub life: Life,
    /// If not, the server's pipeline made the reply.
    pub is_from_cluster: bool,
    /// Whether a change of the local names must end the entry.
    pub depends_on_our_data: bool,
    pub subjects: Subjects,
    pub summary: ReplySummary,
    /// Whether `log` wants a line for each hit.
    pub is_logged: bool,
}

/// What metrics and logs need to know of an entry's reply.
#[derive(Clone, Copy)]
pub struct ReplySummary {
    pub written: Written,
    pub plugin: Plugin,
    /// Whether it counts as a cached success or denial. `None` for a local name.
    pub cached: Option<Kind>,
    /// The index of the name's `RoutePlan` in its view.
    pub plan: u16,
}

/// The server's record of an entry.
pub struct EntryRecord {
    pub owner: Owner,
    /// The query in the normalized form that the program looks up.
    pub query: Box<[u8]>,
    pub summary: ReplySummary,
    pub subjects: Subjects,
    pub size: EntrySize,
    pub(super) starts: Time,
    pub(super) lasts_ms: u32,
    pub(super) generation: u32,
    pub(super) may_be_stale: bool,
    /// Whether it has had a hit since its pod last needed room.
    pub(super) is_used: bool,
}

impl EntryRecord {
    pub fn key(&self) -> EntryKey {
        key(self.owner, &self.query).expect("it fitted before")
    }

    pub(super) fn ends(&self) -> Time {
        self.starts + Duration::from_millis(self.lasts_ms.into())
    }
}

pub(super) fn key(Owner { pod, client, view }: Owner, normalized: &[u8]) -> Option<EntryKey> {
    EntryKey::new(pod, client, view, normalized)
}

/// A name, such as `com.svc.cluster.local`, whose denial would prove that of all names below it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Parent {
    pub view: ViewId,
    pub name: Name,
}

impl Parent {
    pub fn question(&self) -> Question {
        Question::probe(self.name.clone(), RecordType::A, true)
    }
}

pub enum ParentReply {
    Denied(Box<Denial>, Subjects),
    Exists,
    /// The parent does not exist, but the Corefile or a recent change forbids caching that.
    NotKept,
    Failed,
}
