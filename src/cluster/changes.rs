//! Watches all Services for changes, for `service_watch`. It reads only metadata, and needs no full list.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::core::NamespaceResourceScope;
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::api::ApiServer;
use super::follow::{Change, Selector, Subscriber, WatchState, follow};
use super::names::SERVICE_LABEL;
use super::partial::Named;
use super::policies::{PolicyChange, PolicyWatch};
use crate::cache::{Changes, Subject};
use crate::tasks::unblock;

/// Label selectors for the slices of headless Services, the only ones whose names resolve to endpoints. The second is
/// for hand-made slices, which may lack the headless label.
const SLICES: [&str; 2] = [
    "service.kubernetes.io/headless",
    "!service.kubernetes.io/headless,endpointslice.kubernetes.io/managed-by!=endpointslice-controller.k8s.io",
];
/// The least time between two sweeps of the caches.
const BATCH_TIME: Duration = Duration::from_millis(150);
/// A gap this short does not count as an outage: renewing a watch takes less, and loses no event.
pub const HARMLESS_GAP: Duration = Duration::from_millis(200);
const IDLE_PAUSE: Duration = Duration::from_secs(10);

/// Watches until it is dropped.
pub struct ChangeWatch {
    server: Arc<ApiServer>,
    shared: Arc<Shared>,
    _tasks: JoinSet<()>,
}

#[derive(Default)]
struct Shared {
    changes: Arc<Changes>,
    watches: Mutex<[Progress; 1 + SLICES.len()]>,
    wake: Notify,
}

struct Progress {
    closed_since: Option<Instant>,
    trouble: Option<String>,
    /// Whether the watch has restarted from a list, as after 410 Gone, and so may have missed events.
    has_skipped: bool,
}

impl Default for Progress {
    fn default() -> Self {
        Self {
            closed_since: Some(Instant::now() - HARMLESS_GAP),
            trouble: None,
            has_skipped: false,
        }
    }
}

impl ChangeWatch {
    /// Runs on the current runtime, and never waits for the network.
    pub(super) fn start(server: Arc<ApiServer>) -> Self {
        let (shared, mut tasks) = (Arc::<Shared>::default(), JoinSet::new());
        let services = Events::<Service> { shared: shared.clone(), index: 0, kind: PhantomData };
        tasks.spawn(follow(server.clone(), Selector::default(), services));
        for (index, labels) in (1..).zip(SLICES) {
            let slices =
                Events::<EndpointSlice> { shared: shared.clone(), index, kind: PhantomData };
            let selector = Selector { labels: Some(labels.into()), ..Selector::default() };
            tasks.spawn(follow(server.clone(), selector, slices));
        }
        tasks.spawn(shared.clone().tell_holders());
        Self { server, shared, _tasks: tasks }
    }

    /// Watches the same cluster's network policies, on the current runtime.
    pub fn watch_policies(
        &self,
        notify: impl Fn(PolicyChange) + Send + Sync + 'static,
    ) -> PolicyWatch {
        PolicyWatch::start(&self.server, notify)
    }

    pub fn changes(&self) -> &Arc<Changes> {
        &self.shared.changes
    }

    /// The reason that changes are not being seen, if there is one.
    pub fn trouble(&self) -> Option<String> {
        let cause = self.shared.watches.lock().iter().find_map(|it| it.trouble.clone());
        cause
            .or_else(|| (!self.changes().is_watched()).then(|| "waiting for the API server".into()))
    }
}

impl Shared {
    async fn tell_holders(self: Arc<Self>) {
        loop {
            let (gap, has_skipped) = {
                let mut watches = self.watches.lock();
                let gap = watches.iter().filter_map(|it| Some(it.closed_since?.elapsed())).max();
                (
                    gap,
                    watches
                        .iter_mut()
                        .fold(false, |any, it| any | std::mem::take(&mut it.has_skipped)),
                )
            };
            let changes = self.changes.clone();
            unblock(move || {
                changes.tell_holders(Instant::now());
                if has_skipped {
                    changes.note_skip();
                }
                changes
                    .set_watched(gap.is_none_or(|gap| gap < HARMLESS_GAP && changes.is_watched()));
            })
            .await;
            sleep(BATCH_TIME).await;
            if gap.is_none() || !self.changes.is_watched() {
                let _ = timeout(IDLE_PAUSE, self.wake.notified()).await;
            }
        }
    }
}

struct Events<K> {
    shared: Arc<Shared>,
    index: usize,
    kind: PhantomData<K>,
}

impl<K> Subscriber for Events<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + std::fmt::Debug
        + Send
        + Sync
        + 'static,
{
    type Object = Named<K>;
    type Kept = Named<K>;
    const NEEDS_ALL: bool = false;

    fn note_gap(&self) {
        self.shared.watches.lock()[self.index].closed_since.get_or_insert_with(Instant::now);
        self.shared.wake.notify_one();
    }

    async fn apply(&self, change: Change<Self::Kept>) {
        match change {
            Change::Listed(_) => self.shared.watches.lock()[self.index].has_skipped = true,
            Change::Applied(object) | Change::Deleted(object) => {
                let (namespace, is_service) =
                    (object.namespace().unwrap_or_default(), self.index == 0);
                let name = if is_service {
                    object.meta().name.as_ref()
                } else {
                    object.labels().get(SERVICE_LABEL)
                };
                let note = |subject| self.shared.changes.note(subject, Instant::now());
                if let Some(name) = name {
                    note(Subject::new(namespace.as_bytes(), Some(name.as_bytes())));
                    note(Subject::namesakes(name.as_bytes()));
                }
                // A namespace has names below it only if it has a Service.
                if is_service {
                    note(Subject::new(namespace.as_bytes(), None));
                }
            }
        }
        self.shared.wake.notify_one();
    }

    async fn set_state(&self, state: WatchState) {
        let mut watches = self.shared.watches.lock();
        let had_trouble = watches.iter().any(|it| it.trouble.is_some());
        let own = &mut watches[self.index];
        match state {
            WatchState::Failing(cause) => {
                if !had_trouble {
                    warn!(
                        "service_watch: {cause}; Services' names are kept for 5 s at most until that ends"
                    );
                }
                own.trouble = Some(cause);
            }
            _ => (own.closed_since, own.trouble) = (None, None),
        }
        if had_trouble && watches.iter().all(|it| it.trouble.is_none()) {
            info!("service_watch is in sync again");
        }
        self.shared.wake.notify_one();
    }
}
