//! The transparent cache: a program on each pod's own interface repeats the replies that this pod has had.
//!
//! A pod gets only our own names, and what the server that it asks has already told that same pod. Every other
//! query goes on its way as the pod's own.

pub mod attach;
mod attacher;
mod channel;
mod entries;
mod entry;
mod frame;
mod intercepted;
mod layout;
mod learn;
mod maps;
mod observe;
mod outage;
mod pod;
mod replicas;
mod report;
mod retry;
mod serve;
mod state;
mod trust;
mod view;
mod views;
mod worker;

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use attacher::Attacher;
pub use attacher::Loaded;
use entries::{Held, Moment};
pub use intercepted::Intercepted;
use layout::{Shared, monotonic_ns};
use parking_lot::{Mutex, MutexGuard};
pub use report::{HeldAnswer, KernelCacheStatus, KernelWatch};
use state::State;
use tracing::error;
pub use trust::Reach;

use crate::cache::{Holder, Outdated};
use crate::pipeline::Service;
use crate::server::Environment;
use crate::wire::{NameRef, Query};
use crate::{changes, sys};

/// More than the ring holds. It ends a round that the program keeps adding to.
const MAX_BACKLOG: usize = 8192;
/// For a query that the program was handing over just as the heartbeat ended.
const HANDOVER_GRACE: Duration = Duration::from_millis(20);

pub struct PodCache {
    state: Mutex<State>,
    shared: &'static Shared,
    environment: Arc<Environment>,
    attacher: Mutex<Option<Attacher>>,
    /// The heartbeat has ended.
    is_stopping: AtomicBool,
}

impl PodCache {
    /// All queries pass until [`Self::serve`].
    pub fn start(
        Loaded { attacher, maps }: Loaded,
        intercepted: Intercepted,
        environment: &Arc<Environment>,
    ) -> io::Result<Arc<Self>> {
        let (shared, messages) = (maps.shared, attacher.messages()?);
        let events = {
            let _on_its_runtime = environment.runtime.enter();
            sys::watch_for_input(maps.events.as_fd().try_clone_to_owned()?)?
        };
        shared.generation.store(1, SeqCst);
        changes::subscribe(move || {
            shared.generation.update(SeqCst, SeqCst, |it| it.checked_add(1).unwrap_or(1));
        });
        let cache = Arc::new(Self {
            state: Mutex::new(State::new(maps, intercepted)),
            shared,
            environment: environment.clone(),
            attacher: Mutex::new(Some(attacher)),
            is_stopping: false.into(),
        });
        let (worker, guard) = (worker::run(cache.clone(), events), environment.liveness_guard());
        environment.runtime.spawn(async move {
            worker.await;
            guard.finished();
        });
        let follower = cache.clone();
        tokio::spawn(async move {
            attacher::follow(&follower, messages).await;
            if !follower.is_stopping.load(Relaxed) {
                error!("the process that attaches to pods has died, so the health probe now fails");
                follower.environment.has_lost_worker.store(true, Relaxed);
            }
        });
        Ok(cache)
    }

    /// The state, with all that has happened in pods up to now.
    fn current(self: &Arc<Self>) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.read_events(self, MAX_BACKLOG);
        state
    }

    /// From now on, this configuration decides.
    pub fn serve(self: &Arc<Self>, service: Arc<Service>) {
        for freshness in service.caches().filter_map(|cache| cache.freshness.get()) {
            freshness.changes.add_holder(Arc::downgrade(self) as _);
        }
        self.current().replace_service(service);
    }

    /// Pods' queries to these addresses of ours go to the intercepted server, so they are treated as its.
    pub fn set_fallen_back(&self, addresses: &[SocketAddr]) {
        let views = &mut self.state.lock().views;
        if views.fallen_back != addresses {
            views.fallen_back = addresses.to_vec();
            views.refresh();
        }
    }

    /// Other trouble leaves a node as it would be without us, and so must not hold up a rolling update.
    pub fn unready(&self) -> Option<String> {
        let state = self.state.lock();
        let intercepted = &state.views.intercepted;
        match state.scan {
            None => Some("the running pods have not been found yet".into()),
            Some(_) => intercepted.trouble().filter(|_| intercepted.is_missing()),
        }
    }

    /// Removes the entries of `zone` and all below it, and gives their number.
    pub fn flush(self: &Arc<Self>, zone: NameRef<'_>) -> usize {
        let mut state = self.current();
        let is_within =
            |held: &Held| Query::parse(&held.query).is_some_and(|it| it.name().is_within(zone));
        let now = Moment::now(self.shared);
        state.remove_entries(|held| is_within(held) && !held.is_live(now));
        state.remove_entries(is_within)
    }

    /// From now on all queries pass. Those that were handed over are still served.
    pub async fn stop_taking(self: &Arc<Self>) {
        {
            // Under the lock, so that no heartbeat comes meanwhile.
            let mut state = self.state.lock();
            state.stop_steering();
            self.is_stopping.store(true, Relaxed);
            self.shared.alive_until_ns.store(0, SeqCst);
        }
        tokio::time::sleep(HANDOVER_GRACE).await;
        drop(self.current());
    }

    /// Takes the program off all pods.
    pub async fn detach(&self) {
        self.is_stopping.store(true, Relaxed);
        self.shared.alive_until_ns.store(0, SeqCst);
        let attacher = self.attacher.lock().take();
        if let Some(attacher) = attacher {
            attacher.stop().await;
        }
    }
}

impl Holder for PodCache {
    fn forget(&self, outdated: &Outdated) {
        let mut state = self.state.lock();
        match outdated {
            Outdated::These(changed) => {
                _ = state.remove_entries(|held| held.subjects.meet(changed))
            }
            Outdated::All => self.shared.services_since_ns.store(monotonic_ns(), Relaxed),
        }
    }
}
