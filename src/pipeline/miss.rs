//! A query that waits for an upstream.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;

use super::sender::Sender;
use crate::chain::{Arrival, Reply, Route};
use crate::wire::Query;

pub struct Miss {
    pub(super) reply: BoxFuture<'static, Reply>,
    pub(super) packet: Box<[u8]>,
    pub(super) arrival: Arrival,
    pub(super) route: Arc<Route>,
    pub(super) sender: Sender,
}

impl Miss {
    /// Gives the reply. It must be run to its end, since other queries may be waiting on it.
    pub async fn resolve(self) -> Vec<u8> {
        let misses = &self.route.misses;
        misses.started.fetch_add(1, Relaxed);
        let reply = self.reply.await;
        misses.ended.fetch_add(1, Relaxed);
        if !reply.rcode.is_conclusive() {
            misses.failed.fetch_add(1, Relaxed);
        }
        let query = Query::parse(&self.packet).expect("it parsed before");
        let mut out = Vec::with_capacity(self.packet.len() + reply.answer().records.len());
        self.sender.send(&self.route, &query, &self.arrival, &reply, &mut out);
        out
    }
}
