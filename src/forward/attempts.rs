//! Failover: whom one query asks, and when it gives up.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout};

use super::{Failure, Fault, Forwarder, STALL, Standing, Upstream};
use crate::metrics::GLOBAL;
use crate::wire::{Protocol, Question, StoredAnswer};

/// When to ask everyone once more, in case a packet was lost. It is within CoreDNS's two seconds.
const RESEND_AFTER: Duration = Duration::from_millis(1200);
const GIVE_UP_AFTER: Duration = Duration::from_secs(5);

impl Forwarder {
    /// An attempt that stalls goes on beside the next one, so the first reply wins.
    pub async fn ask(
        &self,
        question: &Arc<Question>,
        mut client: Protocol,
    ) -> Result<StoredAnswer, Failure> {
        let settings = &self.plan.settings;
        let upstreams = self.roster.current();
        let candidates = self.candidates(&upstreams)?;
        let mut queue = VecDeque::from(candidates.clone());
        let mut attempts_left = settings.max_attempts.unwrap_or(usize::MAX);
        let mut running = FuturesUnordered::new();
        let mut newest = None;
        let mut has_resent = false;
        let mut result = Err(Failure::NoUpstream);
        let start = Instant::now();
        loop {
            if attempts_left > 0
                && let Some(upstream) = queue.pop_front()
            {
                attempts_left -= 1;
                newest = Some((upstream, upstream.health.replies()));
                running.push(async move { (upstream, upstream.attempt(question, client).await) });
            }
            let (upstream, fault) = match timeout(STALL, running.next()).await {
                Ok(None) => return result,
                Ok(Some((_, Ok(answer)))) if !settings.failover.contains(&answer.view().rcode) => {
                    return Ok(answer);
                }
                Ok(Some((_, Ok(answer)))) => {
                    result = Ok(answer);
                    continue;
                }
                Ok(Some((upstream, Err(fault)))) => (upstream, fault),
                Err(_stalled) => {
                    let Some((upstream, replies)) = newest else { return result };
                    upstream.doubt(replies);
                    // A query that loops joins its own flight, and so shows as a stall.
                    self.check_for_loops();
                    if !has_resent && queue.is_empty() && start.elapsed() >= RESEND_AFTER {
                        (has_resent, client) = (true, Protocol::Udp);
                        queue.extend(&candidates);
                    }
                    (upstream, Fault::Timeout)
                }
            };
            // A reply that `failover` passed over is still better than none.
            result = result.or(Err(Failure::Upstream(upstream.address, fault)));
            let is_hopeless =
                candidates.iter().all(|upstream| upstream.standing() >= Standing::Down);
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
        let mut order = self.roster.order(upstreams);
        let best = *order.first().ok_or(Failure::NoUpstream)?;
        order.retain(|upstream| upstream.standing() < Standing::Down);
        if !order.is_empty() {
            return Ok(order);
        }
        if best.standing() == Standing::Looping {
            return Err(Failure::Loop);
        }
        GLOBAL.all_upstreams_down.inc();
        if self.plan.settings.fail_fast { Err(Failure::AllDown) } else { Ok(vec![best]) }
    }
}
