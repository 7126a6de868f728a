//! Whether a pod can reach the cluster's DNS. Only then does it get what others have asked, or another upstream.
//!
//! Any reply that the pod gets is proof. When there has been none lately, we ask in its name.

use std::cmp::Reverse;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, FutureExt};
use tokio::sync::watch;
use tokio::time::timeout;

use super::PodCache;
use super::layout::{FIRST_OWN_PORT, monotonic_ns};
use super::pod::{Origin, Pod, Purpose};
use super::state::State;
use crate::cluster::cluster_domain;
use crate::node::probe::{self, ProbeReply};
use crate::wire::{Form, Question, Rcode, RecordType};

/// After this, the next query starts a probe.
const RECHECK_TRUSTED: Duration = Duration::from_secs(5);
const RECHECK_DENIED: Duration = Duration::from_secs(1);
/// After this, the next query also waits for the probe.
const MAX_TRUST: Duration = Duration::from_secs(30);
/// Each from a port of its own, so that one dead replica does not pass for a policy.
const ATTEMPTS: u32 = 3;
const ATTEMPT_WAIT: Duration = Duration::from_millis(60);
/// A pod can make up addresses.
const MAX_ADDRESSES: usize = 16;
const MAX_ASKERS: usize = 4;

#[derive(Default)]
pub struct Trust {
    is_trusted: bool,
    checked: Option<Instant>,
    /// While a probe runs. It is dropped at the verdict.
    probe: Option<watch::Sender<bool>>,
}

pub enum Permission {
    Trusted,
    Denied,
    Pending(BoxFuture<'static, bool>),
}

impl Trust {
    fn settle(&mut self, is_trusted: bool) {
        (self.is_trusted, self.checked) = (is_trusted, Some(Instant::now()));
        if let Some(probe) = self.probe.take() {
            probe.send_replace(is_trusted);
        }
    }
}

impl State {
    fn trust(&mut self, origin: &Origin) -> Option<&mut Trust> {
        let (all, client) =
            (&mut self.pods.get_mut(&origin.pod)?.trust, origin.client.address.ip());
        if all.len() >= MAX_ADDRESSES && !all.contains_key(&client) {
            all.retain(|_, it| it.checked.is_none_or(|time| time.elapsed() < MAX_TRUST));
        }
        (all.len() < MAX_ADDRESSES || all.contains_key(&client))
            .then(|| all.entry(client).or_default())
    }

    pub fn check_trust(&mut self, cache: &Arc<PodCache>, origin: &Origin) -> Permission {
        let Some(trust) = self.trust(origin) else { return Permission::Denied };
        let age = trust.checked.map_or(Duration::MAX, |time| time.elapsed());
        let recheck = if trust.is_trusted { RECHECK_TRUSTED } else { RECHECK_DENIED };
        if age >= recheck && trust.probe.is_none() {
            trust.probe = Some(watch::Sender::new(false));
            cache.environment.runtime.spawn(probe(cache.clone(), *origin));
        }
        match &trust.probe {
            Some(probe) if age >= MAX_TRUST => {
                Permission::Pending(verdict(probe.subscribe()).boxed())
            }
            _ if trust.is_trusted => Permission::Trusted,
            _ => Permission::Denied,
        }
    }

    fn send_probe(&mut self, mut origin: Origin) {
        origin.client.address.set_port(rand::random_range(FIRST_OWN_PORT..=u16::MAX));
        origin.time_ns = monotonic_ns();
        let question = Question::probe(cluster_domain(), RecordType::SOA, true);
        self.send_on(origin, &question.encode(rand::random(), Form::BARE), Purpose::Probe);
    }

    /// Asks in the name of a few pods, since a policy may deny some.
    pub fn probe_as_pods(&mut self) {
        for mut origin in self.latest_askers() {
            let mut servers = self.views.intercepted.addresses().into_iter();
            let server = servers.find(|it| it.is_ipv4() == origin.server.address.is_ipv4());
            origin.server.address = server.unwrap_or(origin.server.address);
            self.send_probe(origin);
        }
    }

    pub fn probe_as_pod(&mut self, server: SocketAddr) {
        let mut askers = self.latest_askers().into_iter();
        if let Some(mut origin) = askers.find(|it| it.server.address.is_ipv4() == server.is_ipv4())
        {
            origin.server.address = server;
            self.send_probe(origin);
        }
    }

    /// Those that were answered before come first, and then those that asked last.
    fn latest_askers(&self) -> Vec<Origin> {
        let is_trusted =
            |pod: &Pod| (pod.trust.values().any(|it| it.is_trusted), !pod.contact.is_silent());
        let mut askers: Vec<_> =
            self.pods.values().filter_map(|pod| Some((is_trusted(pod), pod.last_query?))).collect();
        askers.sort_by_key(|(is_trusted, origin)| Reverse((*is_trusted, origin.time_ns)));
        askers.into_iter().take(MAX_ASKERS).map(|(_, origin)| origin).collect()
    }

    /// The cluster's DNS has replied to a query from `origin`.
    pub fn note_contact(&mut self, origin: &Origin, rcode: Rcode, purpose: Purpose) {
        self.last_answered_ns = self.last_answered_ns.max(origin.time_ns);
        if rcode.is_conclusive() {
            self.last_served_ns = self.last_served_ns.max(origin.time_ns);
        }
        let is_refused = rcode == Rcode::REFUSED;
        // A refusal of the pod's own query may be meant for that name alone.
        if let Some(trust) = self.trust(origin).filter(|_| !is_refused || purpose == Purpose::Probe)
        {
            trust.settle(!is_refused);
        }
    }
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
    pub async fn ask_as_pods(self: &Arc<Self>, limit: Duration) -> Reach {
        let (started, started_ns) = (Instant::now(), monotonic_ns());
        let askers = self.current().latest_askers();
        if askers.is_empty() && !self.state.lock().pods.is_empty() {
            return Reach::Unknown;
        }
        while !askers.is_empty() && started.elapsed() < limit {
            self.state.lock().probe_as_pods();
            tokio::time::sleep(limit / ATTEMPTS).await;
            if self.current().last_served_ns > started_ns {
                return Reach::Answered;
            }
        }
        Reach::Unanswered
    }
}

async fn verdict(mut probe: watch::Receiver<bool>) -> bool {
    probe.changed().await.is_ok() && *probe.borrow()
}

/// Silence ends a pod's trust only if the cluster's DNS answers others, since an outage is no policy.
async fn probe(cache: Arc<PodCache>, origin: Origin) -> Option<()> {
    let (domain, started_ns) = (cluster_domain(), monotonic_ns());
    let (mut settled, was_trusted) = {
        let mut state = cache.state.lock();
        let trust = state.trust(&origin)?;
        (trust.probe.as_ref()?.subscribe(), trust.is_trusted)
    };
    let mut node_is_answered = false;
    for attempt in 0..ATTEMPTS {
        cache.state.lock().send_probe(origin);
        let ask_as_node = async {
            if was_trusted && attempt > 0 {
                node_is_answered |=
                    probe::ask(origin.server.address, domain.view()).await != ProbeReply::None;
            }
            std::future::pending().await
        };
        let wait = async { tokio::select!(_ = settled.changed() => (), () = ask_as_node => ()) };
        timeout(ATTEMPT_WAIT, wait).await.err()?;
    }
    let mut state = cache.state.lock();
    let others_are_answered = node_is_answered || state.last_answered_ns > started_ns;
    let trust = state.trust(&origin).filter(|it| it.probe.is_some())?;
    trust.settle(trust.is_trusted && !others_are_answered);
    Some(())
}
