//! All that the driver owns.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use arc_swap::ArcSwap;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::command::Command;
use super::job::Sweeps;
use super::prober::Prober;
use super::resolvers::Resolvers;
use super::snapshot::{DriverSnapshot, SnapshotInputs};
use super::usage::Usage;
use super::waiting::HandedOver;
use crate::metrics::UpstreamMetrics;
use crate::pods::attach::PodIdentity;
use crate::pods::core::{Action, Core};
use crate::pods::kernel::layout::PodSerial;
use crate::pods::kernel::{Kernel, Time};
use crate::pods::routing::Views;
use crate::server::Environment;

/// Someone who waits for the reports up to some time to be handled.
pub enum Waiter {
    Thread(SyncSender<()>),
    Task(oneshot::Sender<()>),
}

pub struct PodDriver {
    pub(super) core: Core,
    pub(super) kernel: Kernel,
    pub(super) views: Arc<Views>,
    pub(super) environment: Arc<Environment>,
    /// Lets the tasks that the driver spawns send their results back.
    pub(super) commands: UnboundedSender<Command>,
    pub(super) snapshot: Arc<ArcSwap<DriverSnapshot>>,
    pub(super) figures: SnapshotInputs,
    pub(super) interfaces: BTreeMap<PodSerial, Vec<String>>,
    /// Includes the pods that are left out.
    pub(super) identities: BTreeMap<PodSerial, PodIdentity>,
    pub(super) usage: Usage,
    pub(super) resolvers: Resolvers,
    /// What pods' queries show of the cluster's DNS, by its addresses.
    pub(super) cluster_metrics: BTreeMap<SocketAddr, UpstreamMetrics>,
    pub(super) handed_over: HandedOver,
    pub(super) sweeps: Sweeps,
    pub(super) prober: Prober,
    pub(super) waiters: Vec<(Time, Waiter)>,
    /// All reports from before this time have been handled.
    pub(super) seen_until: Time,
    /// The program's count for all pods, as last read.
    pub(super) missed_replies: u32,
    /// The packet of the report that is being handled.
    pub(super) frame: Vec<u8>,
    pub(super) actions: Vec<Action>,
}

impl PodDriver {
    pub fn new(
        core: Core,
        kernel: Kernel,
        environment: &Arc<Environment>,
        commands: UnboundedSender<Command>,
        snapshot: Arc<ArcSwap<DriverSnapshot>>,
    ) -> Self {
        Self {
            core,
            kernel,
            views: Arc::default(),
            environment: environment.clone(),
            prober: Prober::new(commands.clone()),
            commands,
            snapshot,
            figures: SnapshotInputs::default(),
            interfaces: BTreeMap::new(),
            identities: BTreeMap::new(),
            usage: Usage::default(),
            resolvers: Resolvers::default(),
            cluster_metrics: BTreeMap::new(),
            handed_over: HandedOver::default(),
            sweeps: Sweeps::default(),
            waiters: Vec::new(),
            seen_until: Time::default(),
            missed_replies: 0,
            frame: Vec::new(),
            actions: Vec::new(),
        }
    }
}
