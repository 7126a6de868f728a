//! All that the node asks the cluster's DNS for the transparent cache: whether it is alive, whether a parent name
//! exists, and how each replica does. The last only names a bad replica in `status` and the metrics.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::command::{Command, ParentQuery};
use crate::cluster::cluster_domain;
use crate::node::probe::look_up;
use crate::pods::core::{Counts, Parent};
use crate::pods::kernel::Time;
use crate::upstream::{Forwarder, Upstream};
use crate::wire::Question;

/// As long as a client waits.
const PATIENCE: Duration = Duration::from_secs(5);
const REPLICA_PATIENCE: Duration = Duration::from_secs(2);
/// A replica that takes longer is worth asking again soon.
const SLOW: Duration = Duration::from_millis(250);
/// The pause between surveys of the replicas. Slow names trigger surveys too, so it grows while no replica does worse
/// than another.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
/// For this long after a retry has rescued a query, pods count as losing queries.
const LOSS_MEMORY: Duration = Duration::from_secs(10);

pub struct Prober {
    /// How many queries it has sent.
    pub sent: u64,
    commands: UnboundedSender<Command>,
    /// The running survey. Its result is whether some replicas did well and others did not.
    survey: Option<JoinHandle<bool>>,
    last_survey: Time,
    pause: Duration,
}

impl Prober {
    pub fn new(commands: UnboundedSender<Command>) -> Self {
        Self {
            sent: 0,
            commands,
            survey: None,
            last_survey: Time::default(),
            pause: Duration::ZERO,
        }
    }

    pub fn probe(&mut self, server: SocketAddr) {
        self.sent += 1;
        let (commands, sent) = (self.commands.clone(), Time::now());
        tokio::spawn(async move {
            let answer = look_up(server, &Question::soa_probe(cluster_domain()), PATIENCE).await;
            if answer.is_ok_and(|it| it.view().rcode.is_conclusive()) {
                let _ = commands.send(Command::ProbeAnswered { sent });
            }
        });
    }

    pub fn ask_parent(&mut self, server: SocketAddr, parent: Parent, generation: u32) {
        self.sent += 1;
        let (commands, asked) =
            (self.commands.clone(), ParentQuery { sent: Time::now(), generation });
        tokio::spawn(async move {
            let answer = look_up(server, &parent.question(), PATIENCE).await.ok();
            let _ = commands.send(Command::ParentAnswered { parent, asked, answer });
        });
    }

    /// A pod's query does not show which replica had it. So when one has failed, the node asks each replica.
    pub fn survey_if_due(&mut self, forwarder: &Forwarder, counts: Counts) {
        if self.survey.as_ref().is_some_and(|it| !it.is_finished()) {
            return;
        }
        if self.survey.take().and_then(|it| it.now_or_never()?.ok()) == Some(true) {
            self.pause = SHORTEST_PAUSE;
        }
        let (now, idle) = (Time::now(), Time::now().since(self.last_survey));
        if counts.last_failure.is_none_or(|it| it < self.last_survey) || idle < self.pause {
            return;
        }
        self.pause = if idle > 2 * LONGEST_PAUSE {
            SHORTEST_PAUSE
        } else {
            LONGEST_PAUSE.min(2 * self.pause)
        };
        self.last_survey = now;
        let pods_lose_queries =
            counts.is_outage || counts.last_rescue.is_some_and(|it| now.since(it) < LOSS_MEMORY);
        let replicas = forwarder.upstreams();
        self.sent += replicas.len() as u64;
        self.survey = Some(tokio::spawn(survey(replicas, pods_lose_queries)));
    }
}

async fn survey(replicas: Arc<Vec<Arc<Upstream>>>, pods_lose_queries: bool) -> bool {
    let question = &Question::soa_probe(cluster_domain());
    let ask = async |replica: &Arc<Upstream>| {
        let (sent, result) =
            (Instant::now(), look_up(replica.address.socket, question, REPLICA_PATIENCE).await);
        // A policy may block the node from a healthy replica, so blame such a one only if pods lose queries too.
        (result.is_ok() || replica.has_replied() || pods_lose_queries).then_some(())?;
        let is_good =
            sent.elapsed() < SLOW && result.as_ref().is_ok_and(|it| !it.view().is_failure());
        replica.note_probe(sent, result);
        Some(is_good)
    };
    let mut asked = Vec::new();
    replicas.iter().for_each(|replica| asked.push(ask(replica)));
    let results = join_all(asked).await;
    results.contains(&Some(true)) && results.contains(&Some(false))
}
