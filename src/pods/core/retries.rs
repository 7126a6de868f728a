//! Whether a query that seems lost may be sent again, and which way.
//!
//! The throttle is a token bucket, as in gRPC. A retry costs a token, and one that rescues its query earns 1.1 back. So
//! retries go on while nine in ten are useful, as with one dead replica, and stop under an overload.
//!
//! A bucket empties too slowly for a CoreDNS that is only just keeping up, where a few dozen retries make a queue that
//! lasts for seconds. So retries also pause as soon as a late reply shows that queries are waiting, and not lost.
//!
//! A CoreDNS with a short queue drops queries and is never late. Most retries then earn their token back, though each
//! pushes out another query. So retries also pause when replicas keep dropping them between answers.

use std::net::SocketAddr;
use std::time::Duration;

use foldhash::HashMap;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::bucket::Bucket;
use super::cluster::ClusterDns;
use super::origin::Origin;
use super::pending::{KnownPathRetry, Pending};
use crate::pods::kernel::Time;
use crate::pods::kernel::layout::{FIRST_OWN_PORT, PodSerial};

pub const MAX_RETRIES: u8 = 6;
const POD_TOKENS: f32 = 12.0;
const POD_BUCKET: Bucket = Bucket::full(POD_TOKENS, Duration::from_secs(30));
const NODE_BUCKET: Bucket = Bucket::full(60.0, Duration::from_secs(1));
const REWARD: f32 = 0.1;
/// A pod's first tokens need none of the node's, so that its neighbours cannot leave it without help.
const OWN_TOKENS: f32 = 4.0;
/// Outside names are often just slow, so they leave a pod's last tokens to names in the cluster's domain.
const KEPT_FOR_CLUSTER: f32 = 4.0;
const PAUSE_WHEN_BUSY: Duration = Duration::from_secs(3);
/// How long a path that worked is reused. It is less than the life of a conntrack entry.
const PATH_LIFE: Duration = Duration::from_secs(20);

/// A retry's source port and destination. Behind a Service's address, conntrack takes the same port to the same
/// replica.
#[derive(Clone, Copy, PartialEq)]
pub struct Path {
    pub port: u16,
    pub server: SocketAddr,
}

#[derive(Default)]
struct Pause {
    cluster_names_until: Time,
    outside_names_until: Time,
}

impl Pause {
    /// What befell an outside name may be its own servers' doing, so it does not pause retries of cluster names.
    fn start(&mut self, cause: &Pending, now: Time) {
        self.outside_names_until = now + PAUSE_WHEN_BUSY;
        if cause.is_in_cluster {
            self.cluster_names_until = now + PAUSE_WHEN_BUSY;
        }
    }

    fn holds(&self, query: &Pending, now: Time) -> bool {
        now < if query.is_in_cluster { self.cluster_names_until } else { self.outside_names_until }
    }
}

struct Pod {
    bucket: Bucket,
    pause: Pause,
    /// The last path that led to a live replica, and when it did.
    path: Option<(Path, Time)>,
}

pub struct Retries {
    node: Bucket,
    node_pause: Pause,
    /// When the first of the retries that were lately dropped on a known path left.
    first_drop: Option<Time>,
    pods: HashMap<PodSerial, Pod>,
    pub sent: u64,
    pub rescued: u64,
    /// When a pod was last given a retry's answer.
    pub last_rescue: Option<Time>,
}

impl Default for Retries {
    fn default() -> Self {
        Self {
            node: NODE_BUCKET,
            node_pause: Pause::default(),
            first_drop: None,
            pods: HashMap::default(),
            sent: 0,
            rescued: 0,
            last_rescue: None,
        }
    }
}

pub fn random_port(random: &mut StdRng) -> u16 {
    random.random_range(FIRST_OWN_PORT..=u16::MAX)
}

impl Retries {
    fn pod(&mut self, pod: PodSerial) -> &mut Pod {
        self.pods.entry(pod).or_insert(Pod {
            bucket: POD_BUCKET,
            pause: Pause::default(),
            path: None,
        })
    }

    pub fn remove_pod(&mut self, pod: PodSerial) {
        self.pods.remove(&pod);
    }

    pub fn allows(&mut self, query: &Pending, now: Time) -> bool {
        let node_allows = !self.node_pause.holds(query, now) && self.node.tokens(now) >= 1.0;
        let pod = self.pod(query.origin.pod);
        let left = pod.bucket.tokens(now) - 1.0;
        let kept = if query.is_in_cluster { 0.0 } else { KEPT_FOR_CLUSTER };
        !pod.pause.holds(query, now)
            && left >= kept
            && (left >= POD_TOKENS - OWN_TOKENS || node_allows)
    }

    /// A retry goes to the address that the pod asked, so that the network chooses the replica. Only if the pod asked a
    /// replica itself does the server choose another.
    pub fn path(
        &mut self,
        query: &Pending,
        cluster: &ClusterDns,
        random: &mut StdRng,
        now: Time,
    ) -> Path {
        let asked = [query.origin.server.address];
        let others = cluster.alternatives.get(&asked[0]).filter(|it| !it.is_empty());
        let servers = others.map_or(&asked[..], Vec::as_slice);
        let known = &mut self.pod(query.origin.pod).path;
        // Forget a path that is old, or that has not worked since this query's last retry, which may have used it.
        let is_repeat = query.retries_left < MAX_RETRIES;
        known.take_if(|(_, worked)| {
            now.since(*worked) > PATH_LIFE || is_repeat && *worked <= query.last_sent
        });
        match *known {
            Some((path, _)) if servers.contains(&path.server) => path,
            _ => Path { port: random_port(random), server: *servers.choose(random).expect("one") },
        }
    }

    pub fn note_sent(&mut self, query: &mut Pending, path: Path, now: Time) {
        self.sent += 1;
        query.retries_left -= 1;
        self.add(query.origin.pod, -1.0, now);
        if let Some((known, path_worked)) = self.pod(query.origin.pod).path
            && known == path
        {
            query.known_path_retry.get_or_insert(KnownPathRetry { path_worked, sent: now });
        }
    }

    pub fn note_answer(&mut self, retry: &Origin, now: Time) {
        let path = Path { port: retry.client.address.port(), server: retry.server.address };
        self.pod(retry.pod).path = Some((path, now));
    }

    pub fn note_rescue(&mut self, query: &Pending, retry: &Origin, now: Time) {
        (self.rescued, self.last_rescue) = (self.rescued + 1, Some(now));
        self.add(retry.pod, 1.0 + REWARD, now);
        if let Some(overtaken) = query.known_path_retry.filter(|it| it.sent < retry.time) {
            self.note_drop(query, overtaken, now);
        }
    }

    /// A replica that has just hung drops retries too, but only on paths that last worked before the first drop.
    fn note_drop(&mut self, query: &Pending, retry: KnownPathRetry, now: Time) {
        self.first_drop.take_if(|it| now.since(*it) > PATH_LIFE);
        if *self.first_drop.get_or_insert(retry.sent) < retry.path_worked {
            self.pause(query, now);
            // Or the pod would retry again while its neighbours keep the node paused.
            self.pod(query.origin.pod).bucket.limit_to(POD_TOKENS - OWN_TOKENS, now);
        }
    }

    /// The query that a retry rescued has been answered after all.
    pub fn note_needless(&mut self, pod: PodSerial, now: Time) {
        self.add(pod, -1.0 - REWARD, now);
    }

    /// This query has shown that CoreDNS is busy.
    pub fn pause(&mut self, query: &Pending, now: Time) {
        self.node_pause.start(query, now);
        self.pod(query.origin.pod).pause.start(query, now);
    }

    /// The replica that a port led to may be gone.
    pub fn forget_paths(&mut self) {
        self.first_drop = None;
        self.pods.values_mut().for_each(|pod| pod.path = None);
    }

    fn add(&mut self, pod: PodSerial, tokens: f32, now: Time) {
        self.node.add(tokens, now);
        self.pod(pod).bucket.add(tokens, now);
    }
}
