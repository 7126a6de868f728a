//! The task that turns the shortcut on and off.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::info;

use super::verdict::{CorefileSettings, Facts, Judge, Off};
use crate::cache::{Holder, Outdated};
use crate::cluster::{
    ApiServer, ChangeWatch, CorefileView, HARMLESS_GAP, ServiceEndpoint, ServiceState, ServiceView,
    ServiceWatch, follow_corefile,
};
use crate::corefile::Zones;
use crate::tasks::unblock;

/// The task polls because no event comes when the node's addresses change, or when a verdict's waiting time ends.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// The server that the block forwards the zones to.
pub enum ForwardTarget {
    Service(Arc<ServiceWatch>),
    Address(SocketAddr),
    /// Several upstreams, a host name or a resolv.conf, which one Corefile cannot vouch for.
    Unknown,
}

impl ForwardTarget {
    fn subscribe(&self) -> watch::Receiver<ServiceView> {
        let mut view = ServiceView::default();
        match *self {
            Self::Service(ref service) => return service.subscribe(),
            // Its replicas are unknown, so the address stands in for them.
            Self::Address(address) => {
                view.addresses.push(address);
                view.endpoints.push(ServiceEndpoint { address, is_ready: true });
                view.state = ServiceState::Synced;
            }
            Self::Unknown => {
                view.state = ServiceState::Trouble(
                    "`forward` must name it alone, by `service://` or by its address".into(),
                );
            }
        }
        watch::channel(view).1
    }
}

/// Runs until it is dropped.
pub struct Switch {
    state: Arc<State>,
    _tasks: JoinSet<()>,
}

struct State {
    is_on: AtomicBool,
    holds_in_outage: AtomicBool,
    off: Mutex<Option<Off>>,
    wake: Notify,
}

impl Switch {
    /// Runs on the current runtime, and never waits for the network.
    pub fn start(
        zones: Zones,
        settings: CorefileSettings,
        server: Arc<ApiServer>,
        services: Option<Arc<ChangeWatch>>,
        upstream: ForwardTarget,
    ) -> Self {
        let off = Mutex::new(Some(Off::because("waiting for the API server")));
        let state = Arc::new(State {
            is_on: false.into(),
            holds_in_outage: false.into(),
            off,
            wake: Notify::new(),
        });
        if let Some(services) = &services {
            services.changes().add_holder(Arc::downgrade(&state) as _);
        }
        let (sender, config_map) = watch::channel(CorefileView::default());
        let mut tasks = JoinSet::new();
        tasks.spawn(follow_corefile(server, settings.config_map.clone(), sender));
        let task = Task {
            state: state.clone(),
            judge: Judge::new(zones, settings),
            config_map,
            services,
            upstream,
            may_hold_parents: false,
        };
        tasks.spawn(task.run());
        Self { state, _tasks: tasks }
    }

    pub fn is_on(&self) -> bool {
        self.state.is_on.load(SeqCst)
    }

    pub fn holds_in_outage(&self) -> bool {
        self.state.holds_in_outage.load(SeqCst)
    }

    pub fn off(&self) -> Option<Off> {
        self.state.off.lock().clone()
    }
}

/// The switch holds no answers. It registers as a holder only to hear when `service_watch` loses its watch.
impl Holder for State {
    fn forget(&self, outdated: &Outdated) {
        if matches!(outdated, Outdated::All) {
            self.wake.notify_one();
        }
    }
}

struct Task {
    state: Arc<State>,
    judge: Judge,
    config_map: watch::Receiver<CorefileView>,
    services: Option<Arc<ChangeWatch>>,
    upstream: ForwardTarget,
    /// Whether the kernel may still hold NXDOMAIN entries for parents that have not been invalidated.
    may_hold_parents: bool,
}

impl Task {
    async fn run(mut self) {
        let mut upstream = self.upstream.subscribe();
        loop {
            let config_map = self.config_map.borrow_and_update().clone();
            let is_renewing = config_map.closed_since.is_some_and(|it| it.elapsed() < HARMLESS_GAP);
            let view = upstream.borrow_and_update().clone();
            self = unblock(move || {
                self.step(config_map, view);
                self
            })
            .await;
            tokio::select! {
                Ok(()) = self.config_map.changed() => {}
                Ok(()) = upstream.changed() => {}
                () = self.state.wake.notified() => {}
                () = sleep(if is_renewing { HARMLESS_GAP } else { POLL_INTERVAL }) => {}
            }
        }
    }

    fn step(&mut self, config_map: CorefileView, upstream: ServiceView) {
        let changes = self.services.as_ref().map(|it| it.changes());
        let local_addresses = if_addrs::get_if_addrs()
            .map(|all| all.into_iter().map(|it| (it.ip(), it.name)).collect());
        let facts = Facts {
            config_map,
            watched_since: changes.and_then(|it| it.watched_since()),
            upstream,
            local_addresses,
        };
        let verdict = self.judge.decide(&facts);
        if let (Ok(denials_last), Some(changes)) = (&verdict, changes) {
            changes.note_ttl(*denials_last);
        }
        let off = verdict.err();
        let is_on = off.is_none();
        if is_on || self.judge.has_met_edit {
            self.state.holds_in_outage.store(is_on, SeqCst);
        }
        // After an edit, cached negative answers may stem from the shortcut, or from a Corefile that was not plain.
        let outdated = changes.filter(|_| self.judge.has_met_edit);
        if is_on {
            outdated.inspect(|it| it.expire_all());
            (self.judge.has_met_edit, self.may_hold_parents) = (false, true);
        }
        self.state.is_on.store(is_on, SeqCst);
        // In an outage the parents' entries stay, since pods need them to get to the end of their search lists.
        if off.as_ref().is_some_and(|it| !it.is_outage)
            && std::mem::take(&mut self.may_hold_parents)
        {
            crate::changes::announce();
            outdated.inspect(|it| it.expire_all());
        }
        if std::mem::replace(&mut *self.state.off.lock(), off.clone()) != off {
            match off {
                Some(off) => info!("search_shortcut is off: {}", off.reason),
                None => info!("search_shortcut is on"),
            }
        }
    }
}
