//! Which replicas of the cluster's DNS answer. A pod's query does not show which one had it, so the node asks each.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::timeout;

use super::PodCache;
use super::state::State;
use crate::source::cluster_domain;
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
    last_survey: Option<Instant>,
    pause: Duration,
}

impl Replicas {
    pub fn set_ready(&mut self, ready: Vec<SocketAddr>) {
        self.good.retain(|it| ready.contains(it));
        self.bad.retain(|it| ready.contains(it));
        self.ready = ready;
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
        // Its upstreams keep the results, for `status` and the metrics.
        if let Some(forwarder) =
            self.views.service.forwarders().find(|it| self.views.intercepted.is_all_of(it))
        {
            cache.environment.runtime.spawn(survey(cache.clone(), forwarder.upstreams()));
        }
    }
}

async fn survey(cache: Arc<PodCache>, upstreams: Arc<Vec<Arc<Upstream>>>) {
    let question = Arc::new(Question::probe(cluster_domain(), RecordType::SOA, true));
    let ask = |upstream: &Arc<Upstream>| {
        let (cache, all) = (cache.clone(), upstreams.clone());
        // CoreDNS may accept only pods.
        let blames =
            move || all.iter().any(|it| it.has_replied()) || cache.state.lock().outage.is_on();
        timeout(PATIENCE, tokio::spawn(upstream.clone().survey(question.clone(), blames)))
    };
    let results = join_all(upstreams.iter().map(ask)).await;
    let replicas = &mut cache.state.lock().replicas;
    let with = |wanted| {
        let found =
            upstreams.iter().zip(&results).filter(|(_, it)| matches!(it, Ok(Ok(true))) == wanted);
        found
            .map(|(upstream, _)| upstream.address.socket)
            .filter(|it| replicas.ready.contains(it))
            .collect()
    };
    (replicas.good, replicas.bad) = (with(true), with(false));
    if replicas.are_mixed() {
        replicas.pause = SHORTEST_PAUSE;
    }
}
