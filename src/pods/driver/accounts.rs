//! Adds each pod's queries to the figures that `status` and the metrics show.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use super::state::PodDriver;
use crate::cluster::cluster_domain;
use crate::metrics::UpstreamMetrics;
use crate::pods::core::{Answered, Origin};
use crate::pods::kernel::Time;
use crate::pods::kernel::layout::PodSerial;
use crate::pods::status::QueryCounts;
use crate::wire::Query;

impl PodDriver {
    pub(super) fn count(&mut self, pod: PodSerial, counts: QueryCounts) {
        if counts != QueryCounts::default() && self.interfaces.contains_key(&pod) {
            self.usage.count(pod, counts, Time::now());
            self.resolvers.count(pod, counts);
        }
    }

    /// Takes and resets the program's counters for a pod. They include the queries that it could not report.
    pub(super) fn take_program_s_counts(&mut self, pod: PodSerial) {
        let counters = &self.kernel.shared().pods[pod.slot()].queries;
        let [kernel, server, cluster, elsewhere, avoidable] = counters
            .each_ref()
            .map(|it| if it.load(Relaxed) > 0 { it.swap(0, Relaxed).into() } else { 0 });
        self.count(
            pod,
            QueryCounts { kernel, server, cluster, elsewhere, avoidable, ..Default::default() },
        );
    }

    pub(super) fn count_answer(&mut self, answered: &Answered) {
        let Answered { origin, time, written, is_rescued, .. } = answered;
        let counts = QueryCounts { rescued: (*is_rescued).into(), ..Default::default() };
        self.count_end(origin, *time, counts);
        self.cluster_metrics(origin)
            .inspect(|it| it.replied(written.rcode, time.since(origin.time)));
    }

    pub(super) fn count_loss(&mut self, origin: &Origin) {
        self.count_end(origin, Time::now(), QueryCounts { lost: 1, ..Default::default() });
        self.cluster_metrics(origin).inspect(|it| it.timeouts.inc());
    }

    /// The server has answered a query that was handed over. One that was also sent on has been counted as it left.
    pub(super) fn count_own_reply(&mut self, origin: &Origin, was_sent_on: bool) {
        let counts = QueryCounts { server: (!was_sent_on).into(), ..Default::default() };
        self.count_end(origin, Time::now(), counts);
    }

    /// Counts how a query ended, and how long its pod waited.
    fn count_end(&mut self, origin: &Origin, ended: Time, counts: QueryCounts) {
        self.usage.note_wait(origin.pod, ended.since(origin.time), ended);
        self.count(origin.pod, counts);
    }

    /// Notes a query to an unknown name server, of which the program reports about one a second for each pod. CoreDNS,
    /// and any pod with `dnsPolicy: Default`, rightly asks the node's resolver. Only a name of the cluster shows that a
    /// server stands in for the cluster's DNS.
    pub(super) fn note_other_server(&mut self, origin: &Origin, query: &[u8]) {
        let is_for_cluster = |it: Query<'_>| it.name().is_within(cluster_domain().view());
        if Query::parse(query).is_some_and(is_for_cluster)
            && self.interfaces.contains_key(&origin.pod)
        {
            self.resolvers.note_other(origin.pod, origin.server.address.ip());
        }
    }

    /// A pod's query does not show which replica had it, so it counts for the Service's address.
    fn cluster_metrics(&self, origin: &Origin) -> Option<&UpstreamMetrics> {
        let address = self.figures.cluster.address_like(origin.server.address)?;
        self.cluster_metrics.get(&address).filter(|_| origin.view.is_intercepted)
    }

    pub(super) fn set_cluster_metrics(&mut self, addresses: &[SocketAddr]) {
        self.cluster_metrics.retain(|address, _| addresses.contains(address));
        for &address in addresses {
            let new = || UpstreamMetrics::new(address.to_string());
            self.cluster_metrics.entry(address).or_insert_with(new);
        }
    }
}
