//! One upstream server, and one attempt at it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsConnector;

use super::additions::Additions;
use super::health::{HealthTracker, Sent};
use super::pending::{AttemptResult, Fault, Request};
use super::recent::Recent;
use super::stream::StreamPool;
use super::udp::UdpPool;
use super::{Plan, Transport, UpstreamAddress};
use crate::metrics::UpstreamMetrics;
use crate::wire::{Flags, Form, Protocol, Question, ReplyError, StoredAnswer};

pub struct Upstream {
    pub address: UpstreamAddress,
    pub(super) plan: Arc<Plan>,
    pub(super) health: HealthTracker,
    pub(super) metrics: UpstreamMetrics,
    pub(super) recent: Recent,
    pub(super) additions: Additions,
    is_removed: AtomicBool,
    udp: UdpPool,
    pub(super) stream: StreamPool,
}

/// How a question is to be sent.
#[derive(Clone, Copy)]
pub(super) struct Delivery {
    /// The client's, which `force_tcp` and `prefer_udp` override.
    pub protocol: Protocol,
    pub form: Form,
    /// How many other queries the client has in flight.
    pub client_load: usize,
    /// Whether this upstream has been asked the question before.
    pub is_retry: bool,
}

impl std::fmt::Debug for Upstream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.address.fmt(f)
    }
}

impl Upstream {
    pub(super) fn new(
        address: UpstreamAddress,
        plan: Arc<Plan>,
        tls: Option<TlsConnector>,
    ) -> Arc<Self> {
        let metrics = UpstreamMetrics::new(address.socket.to_string());
        let stream_metrics = metrics.pool(if address.tls { "tcp-tls" } else { "tcp" });
        Arc::new(Self {
            health: HealthTracker::default(),
            recent: Recent::default(),
            additions: Additions::default(),
            is_removed: false.into(),
            udp: UdpPool::new(address.socket, plan.clone(), metrics.pool("udp")),
            stream: StreamPool::new(
                address.clone(),
                tls.filter(|_| address.tls),
                plan.clone(),
                stream_metrics,
            ),
            address,
            metrics,
            plan,
        })
    }

    pub(super) fn mark_removed(&self) {
        self.is_removed.store(true, SeqCst);
    }

    /// Whether its resolv.conf or host name has ceased to name it.
    pub(super) fn is_removed(&self) -> bool {
        self.is_removed.load(SeqCst)
    }

    /// A client's query, which counts in the metrics and towards the upstream's health.
    pub(super) async fn attempt(
        self: Arc<Self>,
        question: Arc<Question>,
        delivery: Delivery,
        sent: Sent,
    ) -> AttemptResult {
        let outcome = self.ask_in_any_form(&question, delivery, sent.at).await;
        self.note_outcome(&outcome, sent.at);
        match &outcome {
            Ok(answer) => {
                let took = sent.at.elapsed();
                self.metrics.replied(answer.view().rcode, took);
                self.health.note_duration(took);
            }
            Err(Fault::Busy) => {}
            Err(fault) => self.mark_failed(sent, Request { question: &question, delivery }, fault),
        }
        outcome
    }

    /// A query of our own, without EDNS.
    pub(super) async fn exchange(
        &self,
        question: &Arc<Question>,
        protocol: Protocol,
        start: Instant,
    ) -> AttemptResult {
        let delivery = Delivery { protocol, form: Form::BARE, client_load: 0, is_retry: false };
        self.ask(question, delivery, start).await
    }

    fn full_form(&self) -> Form {
        Form { edns_size: Some(self.plan.edns_size), asks_ad: true }
    }

    /// A query of our own, to see whether the upstream copes with our additions.
    pub(super) async fn exchange_with_additions(&self, question: &Arc<Question>) -> AttemptResult {
        let (protocol, form) = (Protocol::Udp, self.full_form());
        let delivery = Delivery { protocol, form, client_load: 0, is_retry: false };
        self.ask(question, delivery, Instant::now()).await
    }

    /// A silence may have been an outage, so the same question decides whether the additions stay off.
    fn test_additions(self: &Arc<Self>, question: &Arc<Question>) {
        let (upstream, question) = (self.clone(), question.clone());
        tokio::spawn(async move {
            if let Ok(answer) = upstream.exchange_with_additions(&question).await
                && answer.view().rcode.is_conclusive()
                && !is_truncated(&answer)
            {
                upstream.additions.note_worked(answer.view());
            }
        });
    }

    /// A first try has our additions. After an error or a close, and on a later try, they are left off.
    async fn ask_in_any_form(
        self: &Arc<Self>,
        question: &Arc<Question>,
        delivery: Delivery,
        start: Instant,
    ) -> AttemptResult {
        let plain = Delivery { form: self.additions.left_off(delivery.form), ..delivery };
        let full = self.full_form();
        let adds_something = plain.form.edns_size.is_none() || !plain.form.asks_ad;
        let is_first = !delivery.is_retry;
        let mut rejection = None;
        if is_first && self.additions.are_wanted(start) {
            match self.ask(question, Delivery { form: full, ..delivery }, start).await {
                // TCP did not help, but the client's own form may: its datagram can be larger than ours.
                // If TCP was silent, a resend is under way already.
                Ok(answer)
                    if is_truncated(&answer)
                        && plain.form != full
                        && start.elapsed() < self.plan.settings.read_timeout =>
                {
                    rejection = Some(Ok(answer))
                }
                Ok(answer) if answer.view().rcode.is_conclusive() => {
                    self.additions.note_worked(answer.view());
                    return Ok(answer);
                }
                Ok(answer)
                    if adds_something
                        && !self
                            .additions
                            .may_have_caused(answer.view().rcode, start.elapsed()) =>
                {
                    return Ok(answer);
                }
                outcome @ (Ok(_) | Err(Fault::Reply(_) | Fault::Closed)) if adds_something => {
                    rejection = Some(outcome)
                }
                outcome => return outcome,
            }
        }
        match Box::pin(self.ask(question, plain, Instant::now())).await {
            Ok(answer) if !answer.view().is_failure() && !is_truncated(&answer) => {
                self.additions.note_answer_without();
                if adds_something && (rejection.is_some() || !is_first) {
                    self.additions.note_failed(start);
                    if !is_first && self.additions.claim_test() {
                        self.test_additions(question);
                    }
                }
                Ok(answer)
            }
            outcome => {
                if rejection.is_some() && outcome.as_ref().is_ok_and(|it| it.view().is_failure()) {
                    self.additions.note_error_either_way();
                }
                rejection.filter(Result::is_ok).unwrap_or(outcome)
            }
        }
    }

    async fn ask(
        &self,
        question: &Arc<Question>,
        mut delivery: Delivery,
        start: Instant,
    ) -> AttemptResult {
        loop {
            match self.over_any_transport(Request { question, delivery }, start).await {
                // RFC 6891 section 6.2.2.
                Err(Fault::Reply(ReplyError::NoEdns(_))) => delivery.form.edns_size = None,
                outcome => return outcome,
            }
        }
    }

    /// Whether a client's query goes by TCP, though health checks go by UDP.
    pub(super) fn bypasses_udp(&self, delivery: Delivery) -> bool {
        delivery.protocol == Protocol::Tcp
            && self.plan.settings.transport == Transport::Follow
            && !self.address.tls
    }

    pub(super) fn uses_stream(&self, delivery: Delivery) -> bool {
        self.address.tls
            || self.plan.settings.transport == Transport::ForceTcp
            || self.bypasses_udp(delivery)
    }

    async fn over_any_transport(&self, request: Request<'_>, start: Instant) -> AttemptResult {
        let transport = self.plan.settings.transport;
        let over_stream = |start| self.transfer(Protocol::Tcp, request, start);
        if self.address.tls || transport == Transport::ForceTcp {
            return over_stream(start).await;
        }
        // An upstream that refuses TCP may still answer by UDP.
        if self.bypasses_udp(request.delivery)
            && let outcome @ (Ok(_) | Err(Fault::Reply(_) | Fault::Timeout)) =
                over_stream(start).await
        {
            return outcome;
        }
        let outcome = self.transfer(Protocol::Udp, request, start).await;
        let is_cut = match &outcome {
            Ok(answer) => is_truncated(answer),
            // So it seems if it was longer than we said that we take.
            Err(fault) => matches!(fault, Fault::Reply(ReplyError::Malformed)),
        };
        if !is_cut {
            return outcome;
        }
        // Should that fail, what we have is still true, and says that it is not all.
        over_stream(Instant::now()).await.or(outcome)
    }

    /// One message each way, within `read_timeout`.
    async fn transfer(
        &self,
        over: Protocol,
        request: Request<'_>,
        start: Instant,
    ) -> AttemptResult {
        let deadline = start + self.plan.settings.read_timeout;
        let outcome = match over {
            Protocol::Udp => timeout_at(deadline, self.udp.exchange(request))
                .await
                .unwrap_or(Err(Fault::Timeout)),
            Protocol::Tcp => Box::pin(self.stream.exchange(request, deadline)).await,
        };
        if matches!(outcome, Ok(_) | Err(Fault::Reply(_))) {
            self.mark_alive();
        }
        outcome
    }
}

fn is_truncated(answer: &StoredAnswer) -> bool {
    answer.view().flags.has(Flags::TC)
}
