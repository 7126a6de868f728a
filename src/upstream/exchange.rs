//! The one driver: it sends what the policy says, and tells it what came of that.

use std::future::poll_fn;
use std::hash::BuildHasher;
use std::task::Poll;

use foldhash::fast::FixedState;
use futures_util::FutureExt;
use tokio::time::{Instant, timeout_at};

use super::policy::{Attempt, Client, HealthState, Query, Step};
use super::{ForwardError, Forwarder, Response, UpstreamRequest};
use crate::metrics::GLOBAL;
use crate::tasks;

impl Forwarder {
    /// `client_load` is how many other queries the client has in flight.
    pub(super) async fn ask(
        &self,
        request: &UpstreamRequest,
        client_load: usize,
    ) -> Result<Response, ForwardError> {
        let UpstreamRequest { question, protocol, form, .. } = request;
        let (needs_edns, name_hash) =
            (question.needs_edns(), FixedState::default().hash_one(&question.name));
        let client = Client { protocol: *protocol, form: *form, needs_edns, name_hash };
        let upstreams = self.set.ready().await;
        let order = self.set.order(&upstreams, &client);
        if order.is_empty() {
            return Err(if upstreams.is_empty() {
                ForwardError::NoUpstream
            } else {
                ForwardError::Loop
            });
        }
        let are_all_down = order.iter().all(|upstream| upstream.state() == HealthState::Down);
        GLOBAL.all_upstreams_down.inc_by(are_all_down.into());
        tasks::keep_ticking();

        let send = |attempt: Attempt| {
            let upstream = order[attempt.upstream].clone();
            Box::pin(upstream.attempt(question.clone(), client, attempt, client_load))
        };
        let mut query = Query::new(&self.plan, client, &order, Instant::now());
        // A late reply still shows that its upstream lives.
        let leave = |attempt: Attempt, result| {
            order[attempt.upstream].clone().count_later(attempt.sent, result)
        };
        query.outbox.drain(..).for_each(|trial| leave(trial, send(trial)));
        if are_all_down && self.plan.settings.fail_fast {
            return Err(ForwardError::AllDown);
        }
        let (mut ended, mut running) = (None::<(Attempt, _)>, Vec::new());
        let (index, result) = loop {
            let step = query.on(ended.as_ref(), Instant::now());
            if let Some((attempt, result)) = ended.filter(|_| !query.has_followed_up) {
                order[attempt.upstream].count(attempt.sent, &result);
            }
            running.extend(query.outbox.drain(..).map(|attempt| (attempt, send(attempt))));
            let wake = match step {
                Step::Wait(wake) => wake,
                Step::Finish(index, result) => break (index, result),
            };
            // Nearly always there is one, for which `FuturesUnordered` would cost two large allocations.
            let first_to_end = poll_fn(|context| {
                for index in 0..running.len() {
                    if let Poll::Ready(result) = running[index].1.poll_unpin(context) {
                        return Poll::Ready((running.remove(index).0, result));
                    }
                }
                Poll::Pending
            });
            // A query that loops joins its own flight, and so is slow.
            ended =
                timeout_at(wake, first_to_end).await.inspect_err(|_| self.check_for_loops()).ok();
        };
        running.into_iter().for_each(|(attempt, result)| leave(attempt, result));
        match result {
            Ok(answer) => Ok(Response { answer, from: Some(order[index].clone()) }),
            Err(fault) => Err(ForwardError::Upstream(order[index].clone(), fault)),
        }
    }
}
