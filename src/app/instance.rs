//! What the process knows of itself, across reloads.

use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::without_repeats;
use crate::cache::Lookups;
use crate::corefile::Problems;
use crate::node::AddressMonitor;
use crate::pipeline::Pipeline;
use crate::pods::{KernelCacheStatus, PodCache};
use crate::server::Environment;

pub const DEAD_WORKER: &str = "a DNS worker has died";

/// A server goes through these in order, and may skip the second.
#[derive(Clone, Default, PartialEq)]
pub enum Phase {
    #[default]
    Starting,
    /// It does not listen until it can take the queries over from another server. The text says why it waits.
    Waiting(String),
    Serving,
    /// It is not ready, and serves until its lameduck ends.
    Draining,
}

/// Whether pods' queries to the server's addresses reach it, or fall back to the cluster's DNS.
#[derive(Clone, Default, PartialEq)]
pub enum LeaseState {
    /// The server has no address with a fallback.
    #[default]
    Needless,
    Undecided,
    Held,
    /// The queries fall back, for this reason.
    Released(String),
}

impl LeaseState {
    pub fn cause(&self) -> Option<&str> {
        if let Self::Released(cause) = self { Some(cause) } else { None }
    }
}

pub struct Instance {
    pub pipeline: ArcSwap<Pipeline>,
    pub environment: Arc<Environment>,
    pub phase: Mutex<Phase>,
    /// Why the Corefile is not the one in service.
    pub rejected_reload: Mutex<Option<Problems>>,
    pub addresses: Arc<AddressMonitor>,
    pub lease: Mutex<LeaseState>,
    /// Whether the server was given `--intercept`.
    pub intercepts: bool,
    /// The listeners' addresses, without the intercepted ones.
    pub sockets: Mutex<Vec<SocketAddr>>,
    /// The transparent cache. Unset unless it was asked for. The error is why it is off.
    pub kernel_cache: OnceLock<Result<Arc<PodCache>, String>>,
    pub started: Instant,
}

impl Instance {
    pub fn new(environment: Arc<Environment>, intercepts: bool) -> Arc<Self> {
        Arc::new(Self {
            pipeline: ArcSwap::default(),
            environment,
            phase: Mutex::default(),
            rejected_reload: Mutex::default(),
            addresses: Arc::default(),
            lease: Mutex::default(),
            intercepts,
            sockets: Mutex::default(),
            kernel_cache: OnceLock::new(),
            started: Instant::now(),
        })
    }

    /// The liveness check. It depends on nothing outside the process, since a restart would not cure an outside fault.
    pub fn is_alive(&self) -> bool {
        !self.environment.has_lost_worker.load(Ordering::Relaxed)
    }

    /// Keeps each cache's hits of the last minute for `status`, and logs upstreams that have become failing.
    pub async fn take_samples(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Lookups::SAMPLE_INTERVAL).await;
            let pipeline = self.pipeline.load();
            pipeline.caches().for_each(|cache| cache.lookups.sample(Instant::now()));
            for forwarder in pipeline.forwarders() {
                forwarder.upstreams().iter().for_each(|upstream| upstream.log_if_failing());
            }
        }
    }

    pub fn running_kernel_cache(&self) -> Option<&Arc<PodCache>> {
        self.kernel_cache.get()?.as_ref().ok()
    }

    pub fn kernel_cache_status(&self) -> Option<KernelCacheStatus> {
        Some(match self.kernel_cache.get()? {
            Ok(kernel_cache) => kernel_cache.status(),
            Err(cause) => {
                KernelCacheStatus { trouble: Some(cause.to_string()), ..Default::default() }
            }
        })
    }

    /// What keeps the server from being ready. With `in_sync`, that includes a source whose records may be out of date.
    pub fn unready(&self, in_sync: bool) -> Vec<String> {
        let mut causes = match &*self.phase.lock() {
            Phase::Waiting(cause) => return vec![cause.clone()],
            Phase::Starting | Phase::Serving => Vec::new(),
            Phase::Draining => vec!["shutting down".to_owned()],
        };
        if !self.is_alive() {
            causes.push(DEAD_WORKER.to_owned());
        }
        causes.extend(self.running_kernel_cache().and_then(|it| it.unready()));
        if *self.lease.lock() == LeaseState::Undecided {
            causes.push("forwarding has not been checked yet".to_owned());
        }
        causes.extend(self.unready_sources(in_sync));
        causes
    }

    pub fn unready_sources(&self, in_sync: bool) -> Vec<String> {
        let (pipeline, mut causes) = (self.pipeline.load(), Vec::new());
        let tables = pipeline.bindings().map(|binding| (binding.feed(), binding.has_started()));
        let zones = pipeline.zone_files().map(|source| (&source.feed, source.zone().is_some()));
        for (feed, has_started) in tables.chain(zones) {
            let trouble = feed.condition().trouble;
            if !has_started || in_sync && trouble.is_some() {
                let cause =
                    trouble.map_or_else(|| "not read whole yet".into(), |trouble| trouble.cause);
                causes.push(format!("{} {}: {cause}", feed.kind.as_str(), feed.label));
            }
        }
        without_repeats(causes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_dead_worker_fails_liveness_and_a_finished_one_does_not() {
        let instance = Instance::new(Environment::new(tokio::runtime::Handle::current()), false);
        instance.environment.liveness_guard().finished();
        assert!(instance.is_alive());
        let guard = instance.environment.liveness_guard();
        let worker = std::thread::spawn(move || {
            let _guard = guard;
            std::panic::resume_unwind(Box::new(()));
        });
        assert!(worker.join().is_err());
        assert!(!instance.is_alive());
        assert_eq!(instance.unready(false), ["a DNS worker has died"]);
    }
}
