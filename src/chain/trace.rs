//! What directives say of a lookup that is run for `explain`, and not for a client.

use serde::{Deserialize, Serialize};

use crate::source::RecordReport;
use crate::upstream::UpstreamStatus;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Resolution {
    Local,
    Cached,
    Forwarded,
    Refused,
    Failed,
}

#[derive(Default)]
pub struct Trace {
    /// What became of the lookup, and why.
    pub conclusion: Option<(Resolution, String)>,
    pub notes: Vec<String>,
    pub records: Vec<RecordReport>,
    pub upstreams: Vec<UpstreamStatus>,
}

impl Trace {
    /// The first conclusion stands. Later ones are those of inner lookups, and become notes.
    pub fn conclude(&mut self, resolution: Resolution, reason: impl Into<String>) {
        match self.conclusion {
            None => self.conclusion = Some((resolution, reason.into())),
            Some(_) => self.note(reason),
        }
    }

    pub fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }
}
