//! Drives one query: sends the attempts that the policy asks for, and feeds their results back to it.

use std::future::poll_fn;
use std::hash::BuildHasher;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use foldhash::fast::FixedState;
use futures_util::FutureExt;
use futures_util::future::{Either, select};
use smallvec::SmallVec;
use tokio::time::{Instant, timeout_at};

use super::policy::{Attempt, Client, Decision, HealthState, QueryState};
use super::{ForwardError, Forwarder, Response, Upstream, UpstreamRequest};
use crate::metrics::GLOBAL;
use crate::tasks;

impl Forwarder {
    /// `client_load` is how many other queries the client has in flight.
    pub(super) async fn ask(
        &self,
        request: &UpstreamRequest,
        client_load: usize,
    ) -> Result<Response, ForwardError> {
        let upstreams = self.set.ready().await;
        let deadline = Instant::now() + self.plan.time_for_query();
        let mut first = pin!(self.ask_among(&upstreams, request, client_load));
        // All upstreams can be replaced mid-query, as when a Service's replicas take over from its ClusterIP. The query
        // is polled often enough to notice without a wake-up of its own.
        let are_replaced = || !upstreams.is_empty() && upstreams.iter().all(|it| it.is_removed());
        let failure = poll_fn(|context| match first.poll_unpin(context) {
            Poll::Pending if are_replaced() => Poll::Ready(None),
            result => result.map(Some),
        });
        let failure = match failure.await {
            Some(result) if result.is_ok() || !are_replaced() => return result,
            failure => failure,
        };

        let successors = self.set.current();
        let second =
            Box::pin(timeout_at(deadline, self.ask_among(&successors, request, client_load)));
        let (failure, second) = match failure {
            Some(failure) => (failure, second.await),
            // The old upstreams may only be slow.
            None => match select(first, second).await {
                Either::Left((Ok(response), _)) | Either::Right((Ok(Ok(response)), _)) => {
                    return Ok(response);
                }
                Either::Left((failure, second)) => (failure, second.await),
                Either::Right((_, first)) => return first.await,
            },
        };
        second.ok().filter(Result::is_ok).unwrap_or(failure)
    }

    async fn ask_among(
        &self,
        upstreams: &[Arc<Upstream>],
        request: &UpstreamRequest,
        client_load: usize,
    ) -> Result<Response, ForwardError> {
        let UpstreamRequest { question, protocol, form, .. } = request;
        let (needs_edns, name_hash) =
            (question.needs_edns(), FixedState::default().hash_one(&question.name));
        let client = Client { protocol: *protocol, form: *form, needs_edns, name_hash };
        let order = self.set.order(upstreams, &client);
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
        let mut query = QueryState::new(&self.plan, client, &order, Instant::now());
        // A late reply still shows that its upstream lives.
        let leave = |attempt: Attempt, result| {
            order[attempt.upstream].clone().count_later(attempt.sent, result)
        };
        query.outbox.drain(..).for_each(|trial| leave(trial, send(trial)));
        if are_all_down && self.plan.settings.fail_fast {
            return Err(ForwardError::AllDown);
        }
        let (mut ended, mut running) = (None::<(Attempt, _)>, SmallVec::<[_; 1]>::new());
        let (index, result) = loop {
            let decision = query.on(ended.as_ref(), Instant::now());
            if let Some((attempt, result)) = ended.filter(|_| !query.has_followed_up) {
                order[attempt.upstream].count(attempt.sent, &result);
            }
            running.extend(query.outbox.drain(..).map(|attempt| (attempt, send(attempt))));
            let wake = match decision {
                Decision::Wait(wake) => wake,
                Decision::Finish(index, result) => break (index, result),
            };
            // There is nearly always just one attempt, for which `FuturesUnordered` would cost two large allocations.
            let first_to_end = poll_fn(|context| {
                for index in 0..running.len() {
                    if let Poll::Ready(result) = running[index].1.poll_unpin(context) {
                        return Poll::Ready((running.remove(index).0, result));
                    }
                }
                Poll::Pending
            });
            // A forwarding loop shows as a slow query, since the query comes back and waits on its own flight.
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
