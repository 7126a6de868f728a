//! What the rest of the process tells the driver.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use tokio::sync::oneshot;

use super::job::{Holders, Job};
use super::waiting::Waiting;
use crate::chain::Reply;
use crate::cluster::PolicyChange;
use crate::pods::attach::Message;
use crate::pods::core::Parent;
use crate::pods::kernel::Time;
use crate::pods::routing::{Addresses, Views};
use crate::pods::status::PodAddresses;
use crate::wire::{Name, StoredAnswer};

pub enum Command {
    /// Without views, only the addresses have changed.
    Route {
        views: Option<Arc<Views>>,
        addresses: Addresses,
    },
    FromAttacher(Message, Option<OwnedFd>),
    PolicyChanged(PolicyChange),
    /// Changes of Services may have been missed.
    ServicesUnknown,
    /// A pass over all entries, once the reports up to now have been handled.
    Sweep(Job),
    /// Is answered once the reports up to now have been handled.
    CatchUp(SyncSender<()>),
    /// Is answered with `None` if the program is known not to be in that pod.
    FindPod(PodAddresses, SyncSender<Option<Holders>>),
    /// Is answered with the first of these parents that is denied, and for how much longer.
    FindDenial(Vec<Parent>, SyncSender<Option<(Name, Duration)>>),
    /// Probes the cluster's DNS from a few pods. Is answered with whether any pod's addresses are known from a query.
    AskAsPods(oneshot::Sender<bool>),
    /// Ends the heartbeat. Is answered once every query that was handed over has been taken up.
    StopTaking(oneshot::Sender<()>),
    /// Is answered when the driver has ended.
    End(oneshot::Sender<()>),

    /// The server's upstreams have not answered this query in time.
    Slow(Waiting),
    Resolved {
        waiting: Waiting,
        reply: Reply,
        was_sent_on: bool,
    },
    ProbeAnswered {
        sent: Time,
    },
    ParentAnswered {
        parent: Parent,
        asked: ParentQuery,
        answer: Option<StoredAnswer>,
    },
}

/// How things stood when the node asked for a parent.
#[derive(Clone, Copy)]
pub struct ParentQuery {
    pub sent: Time,
    pub generation: u32,
}
