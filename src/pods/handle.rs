//! How the rest of the process starts, configures and stops the transparent cache. It only sends the driver commands.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tracing::error;

use super::attach::{Attacher, LoadedProgram, Messages};
use super::core::{Core, CoreSettings, Help};
use super::driver::{Command, DriverSnapshot, Job, PodDriver};
use super::kernel::layout::Shared;
use super::kernel::{Kernel, Time};
use super::routing::{Addresses, Intercepted, Views};
use crate::cache::{Holder, Outdated};
use crate::cluster::{ChangeWatch, PolicyWatch, ServiceView, cluster_domain};
use crate::pipeline::Pipeline;
use crate::server::Environment;
use crate::{changes, sys};

/// How often to check the node's addresses, the Service's endpoints and the forwarders' upstreams for changes.
const REFRESH_INTERVAL: Duration = Duration::from_millis(250);
/// A driver that takes longer is stuck, and its heartbeat has ended long before.
pub(super) const DRIVER_PATIENCE: Duration = Duration::from_secs(2);
/// So that one dead replica does not look like an outage.
const ATTEMPTS_AS_PODS: u32 = 3;

pub struct PodCache {
    pub(super) commands: mpsc::UnboundedSender<Command>,
    pub(super) snapshot: Arc<ArcSwap<DriverSnapshot>>,
    pub(super) shared: &'static Shared,
    pub(super) intercepted: Intercepted,
    /// The driver has its own copy, and never takes this lock.
    pub(super) routing: Mutex<SentRouting>,
    /// Absent once detaching from the pods has begun.
    attacher: Mutex<Option<Attacher>>,
}

/// What the driver was last told.
#[derive(Default)]
pub(super) struct SentRouting {
    /// Absent until a configuration listens.
    pub views: Option<Arc<Views>>,
    pub addresses: Addresses,
    service: Option<ServiceView>,
    fallen_back: Vec<SocketAddr>,
    /// The watch of network policies, and the `service_watch` whose API server it uses.
    pub policies: Option<(Weak<ChangeWatch>, PolicyWatch)>,
}

/// Whether the cluster's DNS answers the node's pods. It may do so and not answer the node.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Answered,
    Unanswered,
    /// No pod has sent a query yet.
    Unknown,
}

impl PodCache {
    /// Starts the driver. The program leaves all queries alone until [`Self::serve`].
    pub fn start(
        LoadedProgram { attacher, maps }: LoadedProgram,
        intercepted: Intercepted,
        help: Help,
        environment: &Arc<Environment>,
    ) -> io::Result<Arc<Self>> {
        let (kernel, messages) = (Kernel::new(maps), attacher.messages()?);
        let shared = kernel.shared();
        let ring = {
            let _on_its_runtime = environment.runtime.enter();
            sys::watch_for_input(kernel.ring().try_clone_to_owned()?)?
        };
        shared.only_observes.store((help == Help::Nothing).into(), SeqCst);
        shared.generation.store(1, SeqCst);
        changes::subscribe(move || {
            shared.generation.update(SeqCst, SeqCst, |it| it.checked_add(1).unwrap_or(1));
        });
        let ((commands, inbox), snapshot) =
            (mpsc::unbounded_channel(), Arc::<ArcSwap<_>>::default());
        let core =
            Core::new(CoreSettings { cluster_domain: cluster_domain(), help }, rand::make_rng());
        let driver = PodDriver::new(core, kernel, environment, commands.clone(), snapshot.clone());
        let guard = environment.liveness_guard();
        environment.runtime.spawn(async move {
            driver.run(ring, inbox).await;
            guard.finished();
        });
        let (routing, attacher) = (Mutex::default(), Mutex::new(Some(attacher)));
        let cache = Arc::new(Self { commands, snapshot, shared, intercepted, routing, attacher });
        tokio::spawn(cache.clone().relay_attacher(messages, environment.clone()));
        tokio::spawn(cache.clone().follow_addresses());
        Ok(cache)
    }

    pub(super) fn send(&self, command: Command) {
        // It fails only once the driver has ended.
        let _ = self.commands.send(command);
    }

    async fn relay_attacher(self: Arc<Self>, messages: Messages, environment: Arc<Environment>) {
        while let Some((message, socket)) = messages.next().await {
            self.send(Command::FromAttacher(message, socket));
        }
        if self.attacher.lock().is_some() {
            error!("the process that attaches to pods has died, so the health probe now fails");
            environment.has_lost_worker.store(true, Relaxed);
        }
    }

    async fn follow_addresses(self: Arc<Self>) {
        loop {
            sleep(REFRESH_INTERVAL).await;
            self.route(&mut self.routing.lock(), None);
        }
    }

    /// Tells the driver what has changed.
    fn route(&self, routing: &mut SentRouting, new_pipeline: Option<Arc<Pipeline>>) {
        let outdated = routing.views.as_ref().filter(|it| it.are_outdated(&self.intercepted));
        let pipeline = new_pipeline.or_else(|| outdated.map(|it| it.pipeline.clone()));
        let views = pipeline.map(|it| Arc::new(Views::new(it, &self.intercepted)));
        let Some(current) = views.as_ref().or(routing.views.as_ref()).cloned() else { return };
        // With many replicas, their alternatives take a while to work out.
        let service = self.intercepted.service.as_ref().map(|it| it.current());
        let is_same =
            std::mem::replace(&mut routing.service, service) == routing.service && views.is_none();
        let cluster = if is_same {
            routing.addresses.cluster.clone()
        } else {
            self.intercepted.cluster_dns()
        };
        let addresses = current.addresses(&self.intercepted, cluster, &routing.fallen_back);
        if views.is_some() || addresses != routing.addresses {
            (routing.views, routing.addresses) = (Some(current), addresses.clone());
            self.send(Command::Route { views, addresses });
        }
    }

    /// Makes this pipeline the one that decides what happens to pods' queries.
    pub fn serve(self: &Arc<Self>, pipeline: Arc<Pipeline>) {
        for freshness in pipeline.caches().filter_map(|cache| cache.freshness.get()) {
            freshness.changes.add_holder(Arc::downgrade(self) as _);
        }
        let (mut routing, watch) = (self.routing.lock(), pipeline.service_watch());
        let running = routing.policies.take();
        routing.policies = watch.map(|watch| {
            let commands = self.commands.clone();
            let notify = move |change| _ = commands.send(Command::PolicyChanged(change));
            let same = running.filter(|(it, _)| it.as_ptr() == Arc::as_ptr(watch));
            same.unwrap_or_else(|| (Arc::downgrade(watch), watch.watch_policies(notify)))
        });
        // The server's own answers and the denials of parents end at once, and the driver ends the other entries.
        changes::announce();
        self.route(&mut routing, Some(pipeline));
    }

    /// Sets the server's addresses that have fallen back. Queries to them reach the cluster's DNS, and are treated so.
    pub fn set_fallen_back(&self, addresses: &[SocketAddr]) {
        let mut routing = self.routing.lock();
        if routing.fallen_back != addresses {
            routing.fallen_back = addresses.to_vec();
            self.route(&mut routing, None);
        }
    }

    /// Why the cache is not ready. Other trouble leaves a node as it would be without the cache, and so must not hold
    /// up a rolling update.
    pub fn unready(&self) -> Option<String> {
        let snapshot = self.snapshot.load();
        if !(snapshot.has_found_pods && snapshot.is_routed) {
            return Some("the running pods have not been found yet".into());
        }
        self.intercepted.trouble().filter(|_| self.intercepted.is_missing())
    }

    /// Asks the cluster's DNS in the name of a few pods.
    pub async fn ask_as_pods(&self, limit: Duration) -> Reach {
        let (deadline, started) = (Instant::now() + limit, Time::now());
        while Instant::now() < deadline {
            if self.request(Command::AskAsPods).await != Some(true) {
                let has_pods = self.snapshot.load().status.pods > 0;
                return if has_pods { Reach::Unknown } else { Reach::Unanswered };
            }
            sleep(limit / ATTEMPTS_AS_PODS).await;
            if Time(self.shared.answered_ns.load(Relaxed)) > started {
                return Reach::Answered;
            }
        }
        Reach::Unanswered
    }

    async fn request<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Option<T> {
        let (sender, reply) = oneshot::channel();
        self.send(command(sender));
        timeout(DRIVER_PATIENCE, reply).await.ok()?.ok()
    }

    /// Stops the program from handing queries over. Those that were handed over already are still served.
    pub async fn stop_taking(&self) {
        self.request(Command::StopTaking).await;
    }

    /// Takes the program off the pods.
    pub async fn detach(&self) {
        let attacher = self.attacher.lock().take();
        self.request(Command::End).await;
        if let Some(attacher) = attacher {
            attacher.stop().await;
        }
    }
}

impl Holder for PodCache {
    fn forget(&self, outdated: &Outdated) {
        self.send(match outdated {
            Outdated::These(changed) => Command::Sweep(Job::Changed(changed.clone())),
            Outdated::All => Command::ServicesUnknown,
        });
    }
}
