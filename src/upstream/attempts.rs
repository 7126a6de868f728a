//! Failover: whom one query asks, and when it gives up.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, timeout};

use super::{Failure, Fault, Forwarder, HealthState, Response, STALL, Upstream};
use crate::metrics::GLOBAL;
use crate::timers;
use crate::wire::{Answer, Flags, Protocol, Question};

/// When to ask everyone once more, in case a packet was lost. It is within CoreDNS's two seconds.
const RESEND_AFTER: Duration = Duration::from_millis(1200);
const GIVE_UP_AFTER: Duration = Duration::from_secs(5);

impl Forwarder {
    /// An attempt that stalls goes on beside the next one, so the first reply wins.
    pub async fn ask(
        &self,
        question: &Arc<Question>,
        mut client: Protocol,
    ) -> Result<Response, Failure> {
        let settings = &self.plan.settings;
        let upstreams = self.set.ready().await;
        let candidates = self.candidates(&upstreams)?;
        let mut queue = candidates.iter().copied();
        let mut attempts_left = settings.max_attempts.unwrap_or(usize::MAX);
        let mut running = Vec::new();
        let mut newest = None;
        let mut has_resent = false;
        let mut result = Err(Failure::NoUpstream);
        let is_final = |answer: Answer<'_>| {
            !answer.flags.has(Flags::TC) && !settings.failover.contains(&answer.rcode)
        };
        let start = Instant::now();
        timers::keep_ticking();
        loop {
            if attempts_left > 0
                && let Some(upstream) = queue.next()
            {
                attempts_left -= 1;
                newest = Some((upstream, upstream.health.replies()));
                running.push(Box::pin(
                    upstream.attempt(question, client).map(move |outcome| (upstream, outcome)),
                ));
            }
            let (upstream, fault) = match timeout(STALL, first_to_end(&mut running)).await {
                Ok(None) => return result,
                Ok(Some((upstream, Ok(answer)))) => {
                    let is_final = is_final(answer.view());
                    result = Ok(Response { answer, from: Some(upstream.clone()) });
                    if is_final {
                        return result;
                    }
                    continue;
                }
                Ok(Some((upstream, Err(fault)))) => (upstream, fault),
                Err(_stalled) => {
                    let Some((upstream, replies)) = newest else { return result };
                    upstream.mark_suspect(replies);
                    // A query that loops joins its own flight, and so shows as a stall.
                    self.check_for_loops();
                    if !has_resent && queue.len() == 0 && start.elapsed() >= RESEND_AFTER {
                        (has_resent, client) = (true, Protocol::Udp);
                        queue = candidates.iter().copied();
                    }
                    (upstream, Fault::Timeout)
                }
            };
            // A reply that was passed over is still better than none.
            result = result.or(Err(Failure::Upstream(upstream.address.clone(), fault)));
            let is_hopeless =
                candidates.iter().all(|upstream| upstream.state() >= HealthState::Down);
            if is_hopeless || start.elapsed() >= GIVE_UP_AFTER.max(settings.read_timeout) {
                return result;
            }
        }
    }

    /// Never empty. If all are down, one still gets a short try.
    fn candidates<'a>(
        &self,
        upstreams: &'a [Arc<Upstream>],
    ) -> Result<Vec<&'a Arc<Upstream>>, Failure> {
        let mut order = self.set.order(upstreams);
        let best = *order.first().ok_or(Failure::NoUpstream)?;
        order.retain(|upstream| upstream.state() < HealthState::Down);
        if !order.is_empty() {
            return Ok(order);
        }
        if best.state() == HealthState::Looping {
            return Err(Failure::Loop);
        }
        GLOBAL.all_upstreams_down.inc();
        if self.plan.settings.fail_fast { Err(Failure::AllDown) } else { Ok(vec![best]) }
    }
}

/// Nearly always there is one, for which `FuturesUnordered` would cost two large allocations.
async fn first_to_end<F: Future>(running: &mut Vec<Pin<Box<F>>>) -> Option<F::Output> {
    poll_fn(|context| {
        for index in 0..running.len() {
            if let Poll::Ready(output) = running[index].as_mut().poll(context) {
                running.swap_remove(index);
                return Poll::Ready(Some(output));
            }
        }
        if running.is_empty() { Poll::Ready(None) } else { Poll::Pending }
    })
    .await
}
