//! One upstream server, and one attempt at it.

use std::sync::Arc;

use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsConnector;

use super::health::HealthTracker;
use super::pending::{AttemptResult, Fault, Request};
use super::stream::StreamPool;
use super::udp::UdpPool;
use super::{HealthState, Plan, Transport, UpstreamAddress};
use crate::metrics::UpstreamMetrics;
use crate::wire::{Flags, Protocol, Question, ReplyError};

pub struct Upstream {
    pub address: UpstreamAddress,
    pub(super) plan: Arc<Plan>,
    pub(super) health: HealthTracker,
    pub(super) metrics: UpstreamMetrics,
    udp: UdpPool,
    stream: StreamPool,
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

    pub fn state(&self) -> HealthState {
        self.health.state(self.plan.settings.max_fails)
    }

    /// A client's query, which counts in the metrics and towards the upstream's health.
    pub(super) async fn attempt(
        self: &Arc<Self>,
        question: &Arc<Question>,
        client: Protocol,
    ) -> AttemptResult {
        let start = Instant::now();
        let replies = self.health.replies();
        let outcome = self.exchange(question, client, start).await;
        match &outcome {
            Ok(answer) => self.metrics.replied(answer.view().rcode, start.elapsed()),
            Err(_) => self.mark_suspect(replies),
        }
        outcome
    }

    pub(super) async fn exchange(
        &self,
        question: &Arc<Question>,
        client: Protocol,
        start: Instant,
    ) -> AttemptResult {
        let conversation = async {
            let mut request = Request { question, edns_size: Some(self.plan.edns_size) };
            loop {
                match self.transfer(request, client).await {
                    // RFC 6891 section 6.2.2.
                    Err(Fault::Reply(ReplyError::NoEdns(_))) => request.edns_size = None,
                    outcome => return outcome,
                }
            }
        };
        let outcome = timeout_at(start + self.plan.settings.read_timeout, conversation)
            .await
            .unwrap_or(Err(Fault::Timeout));
        if matches!(outcome, Ok(_) | Err(Fault::Reply(ReplyError::Bare(_)))) {
            self.mark_alive();
        }
        outcome
    }

    async fn transfer(&self, request: Request<'_>, client: Protocol) -> AttemptResult {
        let transport = self.plan.settings.transport;
        let over_stream = || Box::pin(self.stream.exchange(request));
        if self.address.tls || transport == Transport::ForceTcp {
            return over_stream().await;
        }
        // An upstream that cannot be reached by TCP may still answer by UDP.
        if client == Protocol::Tcp
            && transport == Transport::Follow
            && let outcome @ (Ok(_) | Err(Fault::Reply(_))) = over_stream().await
        {
            return outcome;
        }
        let answer = self.udp.exchange(request).await?;
        if answer.view().flags.has(Flags::TC) {
            // Should that fail, what we have is still true, and says that it is not all.
            return Ok(over_stream().await.unwrap_or(answer));
        }
        Ok(answer)
    }
}
