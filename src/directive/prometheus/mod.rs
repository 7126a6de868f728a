//! `prometheus`: counts a block's queries, and serves `/metrics`.

mod queries;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use queries::QueryMetrics;
pub use queries::collect as collect_queries;

use super::{BlockSettings, Directive, Startup};
use crate::chain::{Arrival, Exchange, Observer, PerRoute, Route};
use crate::corefile::{Located, Node, Problem, Problems};
use crate::metrics::RouteLabels;
use crate::wire::Query;

#[derive(Debug, PartialEq)]
pub struct Prometheus(pub SocketAddr);

impl Directive for Prometheus {
    const NAME: &'static str = "prometheus";

    fn parse(node: &Node, _: &mut BlockSettings, problems: &mut Problems) -> Result<Self, Problem> {
        let mut warnings = Problems::default();
        node.each_option_named("runtime_metrics", problems, |option| {
            option.flag().map(|_| warnings.add(option.no_effect()))
        });
        problems.add_all(warnings);
        node.http_address("localhost:9153").map(Self)
    }

    fn start(_: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        startup.add_observer(Counting(startup.counters(QueryMetrics::named)));
        Ok(())
    }
}

/// Counts the queries that no block takes, for a route with index 0.
pub fn unrouted_observer(labels: &RouteLabels) -> Box<dyn Observer> {
    Box::new(Counting(PerRoute(vec![QueryMetrics::named(labels)])))
}

struct Counting(PerRoute<Arc<QueryMetrics>>);

impl Observer for Counting {
    fn received(&self, route: &Route, query: &Query<'_>, arrival: &Arrival) {
        if let Some(metrics) = self.0.get(route) {
            metrics.count_query(query, arrival, 1);
        }
    }

    fn sent(&self, route: &Route, exchange: &Exchange<'_>) {
        if let Some(metrics) = self.0.get(route) {
            metrics.count_reply(exchange, exchange.arrival.time.elapsed(), 1);
        }
    }

    fn repeated(&self, route: &Route, exchange: &Exchange<'_>, times: u64) {
        if let Some(metrics) = self.0.get(route) {
            metrics.count_query(exchange.query, exchange.arrival, times);
            // The BPF program's latency is not measured: that would take longer than the reply itself.
            metrics.count_reply(exchange, Duration::ZERO, times);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn settings() {
        #[rustfmt::skip]
assert_settings(&[
            ("prometheus", |it| it.all::<super::Prometheus>()[0].0 == address("127.0.0.1:9153")),
            ("prometheus :9253", |it| it.all::<super::Prometheus>()[0].0 == address("[::]:9253")),
        ]);
    }

    #[test]
    fn warnings() {
        assert_warning("prometheus {\nruntime_metrics\n}", 3, "has no effect");
    }

    #[test]
    fn errors() {
        assert_errors(&[("prometheus metrics.example:9153", "is not an address")]);
        assert_option_errors("prometheus", &[("x", "it has runtime_metrics")]);
    }
}
