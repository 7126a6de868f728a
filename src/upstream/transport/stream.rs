//! The pool of TCP or TLS connections to one upstream (RFC 7766 section 6.2).
//!
//! Many servers, CoreDNS among them, answer a connection's queries one by one, so a slow name would hold up
//! those behind it. A query therefore has a connection to itself, unless there are too many or the upstream
//! has shown that it answers out of order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::time::Instant;
use tokio_rustls::TlsConnector;

use super::connection::{Connection, StreamDialer};
use super::{AttemptError, AttemptResult, Plan, Request, UpstreamAddress};
use crate::metrics::PoolMetrics;

/// The limit for all upstreams of one `forward` together.
const MAX_CONNECTIONS: usize = 1024;
/// Queries on one connection to an upstream that answers out of order, before another is opened.
const MAX_SHARING: usize = 64;
/// A client with this many queries in flight may not use the reserved connections.
const HEAVY_LOAD: usize = 32;

pub(super) struct StreamPool {
    dialer: Arc<StreamDialer>,
    /// This pool's share of `MAX_CONNECTIONS`.
    limit: AtomicUsize,
    state: Mutex<State>,
    metrics: PoolMetrics,
}

#[derive(Default)]
struct State {
    /// Longest idle first.
    idle: VecDeque<Arc<Connection>>,
    busy: Vec<Busy>,
    answers_out_of_order: bool,
}

struct Busy {
    connection: Arc<Connection>,
    queries: usize,
    /// Whether a client with many queries in flight took it.
    is_heavy: bool,
    /// A query on it went unanswered, so the peer may be stuck or gone. It is closed once its queries end.
    is_retired: bool,
}

/// One query's use of a connection.
struct Lease<'a> {
    pool: &'a StreamPool,
    connection: Arc<Connection>,
    was_answered: bool,
}

fn share_among(upstreams: usize) -> usize {
    // Clients' connections may take half of the descriptors.
    let affordable =
        getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize / 4);
    (MAX_CONNECTIONS.min(affordable) / upstreams).max(1)
}

impl StreamPool {
    pub fn new(
        upstream: UpstreamAddress,
        tls: Option<TlsConnector>,
        plan: Arc<Plan>,
        metrics: PoolMetrics,
    ) -> Self {
        Self {
            dialer: Arc::new(StreamDialer::new(upstream, tls, plan)),
            limit: share_among(1).into(),
            state: Mutex::default(),
            metrics,
        }
    }

    pub fn set_upstream_count(&self, upstreams: usize) {
        self.limit.store(share_among(upstreams), Relaxed);
    }

    pub async fn exchange(&self, request: Request<'_>, deadline: Instant) -> AttemptResult {
        let connection = self.pick(request).ok_or(AttemptError::Busy)?;
        let mut lease = Lease { pool: self, connection, was_answered: false };
        let result = lease.connection.exchange(request, deadline).await;
        lease.was_answered = matches!(result, Ok(_) | Err(AttemptError::Reply(_)));
        match result {
            Err(AttemptError::Closed) if lease.connection.waiters.has_answered() => {
                Err(AttemptError::Expired)
            }
            result => result,
        }
    }

    fn pick(&self, request: Request<'_>) -> Option<Arc<Connection>> {
        let Request { client_load, wants_new_connection, .. } = request;
        let limit = self.limit.load(Relaxed);
        // The last eighth is for quiet clients, so that a flood cannot make them queue.
        let reserve = limit / 8;
        let is_heavy = client_load >= HEAVY_LOAD.min(reserve);
        let state = &mut *self.state.lock();
        let is_full = state.busy.len() >= limit - if is_heavy { reserve } else { 0 };
        let mut newest_first = std::iter::from_fn(|| state.idle.pop_back());
        let idle = if is_full || wants_new_connection {
            None
        } else {
            newest_first.find(|it| self.is_usable(it))
        };
        // With every connection gone, another server may have the address by now.
        state.answers_out_of_order &= idle.is_some() || !state.busy.is_empty();
        if is_full || idle.is_none() && state.answers_out_of_order && !wants_new_connection {
            let has_room = |it: &Busy| {
                if is_full { it.is_heavy || !is_heavy } else { it.queries < MAX_SHARING }
            };
            let open = state
                .busy
                .iter_mut()
                .filter(|it| !it.is_retired && has_room(it) && self.is_usable(&it.connection));
            if let Some(busy) = open.min_by_key(|it| it.queries) {
                self.metrics.hits.inc();
                busy.queries += 1;
                return Some(busy.connection.clone());
            }
        }
        if is_full {
            return None;
        }
        let connection = idle.inspect(|_| self.metrics.hits.inc()).unwrap_or_else(|| {
            self.metrics.misses.inc();
            if state.idle.len() + state.busy.len() >= limit {
                state.idle.pop_front();
            }
            Arc::new(Connection::open(self.dialer.clone()))
        });
        let busy = Busy { connection: connection.clone(), queries: 1, is_heavy, is_retired: false };
        state.busy.push(busy);
        Some(connection)
    }

    fn is_usable(&self, connection: &Connection) -> bool {
        let max_age = self.dialer.plan.settings.max_age;
        !connection.waiters.is_closed()
            && max_age.is_none_or(|age| connection.opened.elapsed() < age)
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let state = &mut *self.pool.state.lock();
        let is_ours = |busy: &Busy| Arc::ptr_eq(&busy.connection, &self.connection);
        let Some(index) = state.busy.iter().rposition(is_ours) else { return };
        state.answers_out_of_order |= self.connection.waiters.has_reordered();
        let busy = &mut state.busy[index];
        busy.queries -= 1;
        busy.is_retired |= !self.was_answered;
        if busy.queries > 0 {
            return;
        }
        let Busy { connection, is_retired, .. } = state.busy.swap_remove(index);
        if !is_retired {
            state.idle.push_back(connection);
        }
        let allowed = self.pool.dialer.plan.settings.max_idle_connections.unwrap_or(usize::MAX);
        while state.idle.len() > allowed
            || state.idle.front().is_some_and(|idle| idle.waiters.is_closed())
        {
            state.idle.pop_front();
        }
    }
}
