//! Which replicas of the cluster's DNS answer. A pod's query does not show which one had it, so the node asks each.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::timeout;

use super::PodCache;
use super::layout::monotonic_ns;
use super::state::State;
use crate::cluster::cluster_domain;
use crate::upstream::Upstream;
use crate::wire::{Question, RecordType};

const PATIENCE: Duration = Duration::from_millis(250);
/// Slow names call for surveys too, so the pause grows while they find nothing.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

#[derive(Default)]
pub struct Replicas {
    /// Set when a pod's query is overdue, or gets an error.
    pub is_survey_wanted: bool,
    ready: Vec<SocketAddr>,
    /// By the latest survey.
    good: Vec<SocketAddr>,
    bad: Vec<SocketAddr>,
    /// Those that have answered a probe in a pod's name, since that survey began.
    reached_by_pods: Vec<SocketAddr>,
    last_survey: Option<Instant>,
    pause: Duration,
}

impl Replicas {
    /// Gives whether they have changed.
    pub fn set_ready(&mut self, ready: Vec<SocketAddr>) -> bool {
        self.good.retain(|it| ready.contains(it));
        self.bad.retain(|it| ready.contains(it));
        std::mem::replace(&mut self.ready, ready) != self.ready
    }

    pub fn note_answer_to_pod(&mut self, server: SocketAddr) {
        if !self.reached_by_pods.contains(&server) {
            self.reached_by_pods.push(server);
        }
    }

    /// If none answers, the node may just not be allowed to ask.
    pub fn are_mixed(&self) -> bool {
        !self.good.is_empty() && !self.bad.is_empty()
    }

    pub fn is_bad(&self, server: SocketAddr) -> bool {
        self.are_mixed() && self.bad.contains(&server)
    }

    /// One in the family of `like`.
    pub fn good(&self, like: SocketAddr) -> Option<SocketAddr> {
        choose(self.good.iter().filter(|it| it.is_ipv4() == like.is_ipv4()))
    }

    pub fn other_than(&self, asked: SocketAddr) -> Option<SocketAddr> {
        choose(
            self.ready.iter().filter(|it| {
                it.is_ipv4() == asked.is_ipv4() && **it != asked && !self.is_bad(**it)
            }),
        )
    }
}

fn choose<'a>(choices: impl Iterator<Item = &'a SocketAddr>) -> Option<SocketAddr> {
    fastrand::choice(Vec::from_iter(choices)).copied()
}

impl State {
    pub fn survey_if_due(&mut self, cache: &Arc<PodCache>) {
        let replicas = &mut self.replicas;
        let idle = replicas.last_survey.map_or(Duration::MAX, |last| last.elapsed());
        if !(replicas.is_survey_wanted || replicas.are_mixed()) || idle < replicas.pause {
            return;
        }
        let pause = if idle > 2 * LONGEST_PAUSE {
            SHORTEST_PAUSE
        } else {
            LONGEST_PAUSE.min(2 * replicas.pause)
        };
        (replicas.is_survey_wanted, replicas.last_survey, replicas.pause) =
            (false, Some(Instant::now()), pause);
        replicas.reached_by_pods.clear();
        // Its upstreams keep the results, for `status` and the metrics.
        let forwarder =
            self.views.service.forwarders().find(|it| self.views.intercepted.is_all_of(it));
        let Some(upstreams) = forwarder.map(|it| it.upstreams()) else { return };
        for unheard in upstreams.iter().filter(|it| it.address.is_replica && !it.has_replied()) {
            self.probe_as_pod(unheard.address.socket);
        }
        let patience = PATIENCE.max(self.losses.pace.patience());
        cache.environment.runtime.spawn(survey(cache.clone(), upstreams, patience));
    }

    /// CoreDNS may accept only pods, and the node that it runs on. So the silence of one that has never answered
    /// the node counts only if pods suffer too.
    fn is_to_blame(&self, upstream: &Upstream) -> bool {
        let (address, replicas) = (&upstream.address.socket, &self.replicas);
        let pods_suffer = self.losses.are_recent(monotonic_ns())
            || self.outage.is_on()
            || replicas.bad.contains(address);
        upstream.has_replied()
            || pods_suffer
                && !replicas.reached_by_pods.contains(address)
                && (self.outage.is_on() || !replicas.good.is_empty())
    }
}

async fn survey(cache: Arc<PodCache>, upstreams: Arc<Vec<Arc<Upstream>>>, patience: Duration) {
    let question = Arc::new(Question::probe(cluster_domain(), RecordType::SOA, true));
    let ask = |upstream: &Arc<Upstream>| {
        let (cache, asked) = (cache.clone(), upstream.clone());
        let blames = move || cache.state.lock().is_to_blame(&asked);
        timeout(patience, tokio::spawn(upstream.clone().survey(question.clone(), blames)))
    };
    let results = join_all(upstreams.iter().map(ask)).await;
    let mut state = cache.state.lock();
    let ready = upstreams
        .iter()
        .zip(results)
        .filter(|(it, _)| state.replicas.ready.contains(&it.address.socket));
    let (good, others): (Vec<_>, Vec<_>) =
        ready.partition(|(_, result)| matches!(result, Ok(Ok(true))));
    state.replicas.good = good.iter().map(|(it, _)| it.address.socket).collect();
    state.replicas.bad = others
        .iter()
        .filter(|(it, _)| state.is_to_blame(it))
        .map(|(it, _)| it.address.socket)
        .collect();
    if state.replicas.are_mixed() {
        state.replicas.pause = SHORTEST_PAUSE;
    }
}
