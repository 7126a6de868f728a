//! Listening for DNS on UDP and TCP.

mod backlog;
mod connections;
mod misses;
pub mod sockets;
mod tcp;
mod udp;

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
pub use connections::Connections;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use udp::{Progress, Worker};

use crate::pipeline::Router;

/// The grace period for packets and handshakes that the kernel assigned to a socket before it began to close.
const STRAGGLERS: Duration = Duration::from_millis(50);

/// What all listeners share.
pub struct Environment {
    /// Where TCP and forwarding run.
    pub runtime: Handle,
    pub connections: Connections,
    /// Everything that must finish before the process exits.
    pub in_flight: TaskTracker,
    pub has_lost_worker: AtomicBool,
    workers: Mutex<Vec<Weak<Progress>>>,
}

impl Environment {
    pub fn new(runtime: Handle) -> Arc<Self> {
        Arc::new(Self {
            runtime,
            connections: Connections::default(),
            in_flight: TaskTracker::new(),
            has_lost_worker: false.into(),
            workers: Mutex::default(),
        })
    }

    fn add_worker(&self, progress: Progress) -> Arc<Progress> {
        let (progress, mut workers) = (Arc::new(progress), self.workers.lock());
        workers.retain(|it| it.strong_count() > 0);
        workers.push(Arc::downgrade(&progress));
        progress
    }

    /// Whether a UDP worker has left a query waiting since the last call.
    pub fn has_stuck_worker(&self) -> bool {
        self.workers.lock().iter().filter_map(Weak::upgrade).filter(|it| it.is_stuck()).count() > 0
    }

    pub fn liveness_guard(self: &Arc<Self>) -> LivenessGuard {
        LivenessGuard(Some(self.clone()))
    }
}

/// Fails liveness if it is dropped by anything but [`Self::finished`], such as a panic.
pub struct LivenessGuard(Option<Arc<Environment>>);

impl LivenessGuard {
    pub fn finished(mut self) {
        self.0 = None;
    }
}

impl Drop for LivenessGuard {
    fn drop(&mut self) {
        if let Some(environment) = &self.0 {
            environment.has_lost_worker.store(true, Ordering::Relaxed);
            tracing::error!("a DNS worker has died, so the health probe now fails");
        }
    }
}

/// The UDP workers and TCP listener of one address. When dropped, it takes no more queries and drains the rest.
pub struct Listener {
    router: Arc<ArcSwap<Router>>,
    workers: Vec<Worker>,
    closing: CancellationToken,
    environment: Arc<Environment>,
}

impl Listener {
    pub fn start(
        router: Arc<Router>,
        tcp: TcpListener,
        environment: &Arc<Environment>,
    ) -> io::Result<Self> {
        let router = Arc::new(ArcSwap::new(router));
        let closing = CancellationToken::new();
        tcp::start(tcp, router.clone(), closing.clone(), environment)?;
        Ok(Self { router, workers: Vec::new(), closing, environment: environment.clone() })
    }

    /// Queries from now on see `router`. Those in flight finish with the old one.
    pub fn set_router(&self, router: Arc<Router>) {
        self.router.store(router);
    }

    pub fn worker_count(&self) -> usize {
        self.workers.len()
    }

    pub fn add_worker(&mut self, socket: UdpSocket) -> io::Result<()> {
        self.workers.push(Worker::start(socket, self.router.clone(), self.environment.clone())?);
        Ok(())
    }

    pub fn keep_workers(&mut self, count: usize) {
        self.workers.truncate(count);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.closing.cancel();
    }
}
