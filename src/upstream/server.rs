//! One upstream server: its standing, its metrics and its health checks.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{info, warn};

use super::policy::{Attempt, Client, DOWN_AFTER, HasStanding, HealthState, Standing};
use super::recent::Recent;
use super::transport::{Dial, Link, Request};
use super::{AttemptError, AttemptResult, Plan, Transport, UpstreamAddress};
use crate::metrics::UpstreamMetrics;
use crate::wire::{Form, Protocol, Question, RecordType, StoredAnswer};

/// An unanswered health check holds up the next one for no longer, so that a recovery is seen soon.
const CHECK_PATIENCE: Duration = Duration::from_secs(1);

pub struct Upstream {
    pub address: UpstreamAddress,
    pub(super) metrics: UpstreamMetrics,
    pub(super) recent: Recent,
    /// The history of probes. It is kept apart, since a probe's latency says nothing of how long clients wait.
    pub(super) probes: Recent,
    pub(super) link: Box<dyn Link>,
    plan: Arc<Plan>,
    standing: Mutex<Standing>,
    is_checking: AtomicBool,
    is_removed: AtomicBool,
}

impl std::fmt::Debug for Upstream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.address.fmt(f)
    }
}

impl Upstream {
    pub(super) fn new(address: UpstreamAddress, plan: Arc<Plan>, dial: &Dial) -> Arc<Self> {
        let metrics = UpstreamMetrics::new(address.socket.to_string());
        Arc::new(Self {
            link: dial(&address, &plan, &metrics),
            standing: Mutex::default(),
            recent: Recent::default(),
            probes: Recent::default(),
            is_checking: false.into(),
            is_removed: false.into(),
            address,
            metrics,
            plan,
        })
    }

    pub(super) fn mark_removed(&self) {
        self.is_removed.store(true, SeqCst);
    }

    /// Whether its resolv.conf, host name or Service has ceased to name it.
    pub(super) fn is_removed(&self) -> bool {
        self.is_removed.load(SeqCst)
    }

    pub fn state(&self) -> HealthState {
        self.standing.lock().health.state()
    }

    pub fn has_replied(&self) -> bool {
        self.standing.lock().health.last_reply.is_some()
    }

    /// Sends one attempt of a client's query, and records the result in the upstream's standing.
    pub(super) async fn attempt(
        self: Arc<Self>,
        question: Arc<Question>,
        client: Client,
        attempt: Attempt,
        client_load: usize,
    ) -> AttemptResult {
        let Attempt { way, form, wants_new_connection, sent, .. } = attempt;
        let request = Request {
            question: &question,
            protocol: way.protocol,
            form,
            client_load,
            wants_new_connection,
        };
        let result = self.link.send(request, sent + self.plan.settings.read_timeout).await;
        let now = Instant::now();
        self.standing(|it| it.note(&client, &attempt, &result, &self.plan.settings, now));
        result
    }

    /// Sends a query that the server itself makes, without EDNS. A TCP-only upstream overrides `protocol`.
    pub(super) async fn ask_once(
        self: &Arc<Self>,
        question: &Arc<Question>,
        protocol: Protocol,
    ) -> AttemptResult {
        let protocol = if self.is_tcp_only() { Protocol::Tcp } else { protocol };
        // An idle connection may have been closed, which would look like a failure.
        let request = Request {
            question,
            protocol,
            form: Form::BARE,
            client_load: 0,
            wants_new_connection: true,
        };
        let result =
            self.link.send(request, Instant::now() + self.plan.settings.read_timeout).await;
        if matches!(result, Ok(_) | Err(AttemptError::Reply(_))) {
            self.standing(|it| it.health.note_reply(Instant::now()));
        }
        result
    }

    /// Records the result of a probe, which stands in for clients that query this upstream directly.
    pub fn note_probe(self: &Arc<Self>, sent: Instant, result: io::Result<StoredAnswer>) {
        let result = result.map_err(|cause| match cause.kind() {
            io::ErrorKind::TimedOut => AttemptError::Timeout,
            _ => cause.into(),
        });
        self.count_probe(sent, &result);
        let client =
            Client { protocol: Protocol::Udp, form: Form::BARE, needs_edns: false, name_hash: 0 };
        self.standing(|it| match &result {
            Ok(_) => it.health.note_reply(Instant::now()),
            Err(_) if self.plan.settings.max_fails == 0 => {}
            Err(fault) => it.health.note_silence(&client, sent, Some(fault)),
        });
    }

    async fn check(self: Arc<Self>) {
        let (settings, sent) = (&self.plan.settings, Instant::now());
        let check = &settings.health_check;
        let question =
            Arc::new(Question::probe(check.domain.clone(), RecordType::NS, check.recursive));
        let Err(fault) = self.ask_once(&question, Protocol::Udp).await else { return };
        let mut standing = self.standing.lock();
        if !standing.health.has_replied_since(sent) {
            self.metrics.health_failures.inc();
            let before = standing.health.state();
            standing.health.note_failed_check(settings.max_fails, Instant::now());
            if standing.health.state() != before {
                warn!("upstream {} is down: {fault}", self.address);
            }
        }
    }

    /// Updates `is_checking` under the lock, so that a new outage either sees the checks running or starts them.
    fn needs_checks(&self) -> bool {
        let standing = self.standing.lock();
        let is_needed = matches!(standing.health.state(), HealthState::Suspect | HealthState::Down);
        self.is_checking.store(is_needed, SeqCst);
        is_needed
    }
}

impl HasStanding for Arc<Upstream> {
    fn is_tcp_only(&self) -> bool {
        self.address.tls || self.plan.settings.transport == Transport::ForceTcp
    }

    fn is_replica(&self) -> bool {
        self.address.is_replica
    }

    /// Logs a recovery, and starts the health checks when they are due.
    fn standing<T>(&self, view: impl FnOnce(&mut Standing) -> T) -> T {
        let mut standing = self.standing.lock();
        let (before, result) = (standing.health.state(), view(&mut standing));
        match (before, standing.health.state()) {
            (HealthState::Down, HealthState::Healthy) => {
                info!("upstream {} answers again", self.address)
            }
            (
                HealthState::Healthy | HealthState::Looping,
                HealthState::Suspect | HealthState::Down,
            ) if !self.is_checking.swap(true, SeqCst) => {
                tokio::spawn(check_until_healthy(Arc::downgrade(self)));
            }
            _ => {}
        }
        result
    }
}

async fn check_until_healthy(upstream: Weak<Upstream>) {
    // However long the interval, the second check is in time to find it down.
    let mut longest = DOWN_AFTER;
    while let Some(upstream) = upstream.upgrade().filter(|it| it.needs_checks()) {
        let next = Instant::now() + upstream.plan.settings.health_check.interval.min(longest);
        longest = Duration::MAX;
        let _ = timeout(CHECK_PATIENCE, tokio::spawn(upstream.check())).await;
        sleep_until(next).await;
    }
}
