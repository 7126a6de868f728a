//! Whether a query that seems lost may be sent again, and which way.
//!
//! The throttle is a token bucket, as in gRPC. A retry costs a token, and one that rescues its query earns 1.1 back. So
//! retries go on while nine in ten are useful, as with one dead replica, and stop under an overload.
//!
//! A bucket empties too slowly for a CoreDNS that is only just keeping up, where a few dozen retries make a queue that
//! lasts for seconds. So retries also pause as soon as a late reply shows that queries are waiting, and not lost.
//!
//! A CoreDNS with a short queue drops queries and is never late. Most retries then earn their token back, though each
//! pushes out another query. So retries also pause once a replica that is known to work has dropped one.

use std::net::SocketAddr;
use std::time::Duration;

use foldhash::HashMap;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::bucket::Bucket;
use super::cluster::ClusterDns;
use super::origin::Origin;
use super::pending::Pending;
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
#[derive(Clone, Copy)]
pub struct Path {
    pub port: u16,
    pub server: SocketAddr,
}

struct Pod {
    bucket: Bucket,
    paused_until: Time,
    /// The last path that led to a live replica, and when it did.
    path: Option<(Path, Time)>,
}

pub struct Retries {
    node: Bucket,
    node_paused_until: Time,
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
            node_paused_until: Time(0),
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
            paused_until: Time(0),
            path: None,
        })
    }

    pub fn remove_pod(&mut self, pod: PodSerial) {
        self.pods.remove(&pod);
    }

    pub fn allows(&mut self, query: &Pending, now: Time) -> bool {
        let node_allows = now >= self.node_paused_until && self.node.tokens(now) >= 1.0;
        let pod = self.pod(query.origin.pod);
        let left = pod.bucket.tokens(now) - 1.0;
        let kept = if query.is_in_cluster { 0.0 } else { KEPT_FOR_CLUSTER };
        now >= pod.paused_until && left >= kept && (left >= POD_TOKENS - OWN_TOKENS || node_allows)
    }

    /// A retry goes to the address that the pod asked, so that the network chooses the replica. Only if the pod asked a
    /// replica itself does the server choose another.
    pub fn path(
        &mut self,
        query: &mut Pending,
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
            Some((path, _)) if servers.contains(&path.server) => {
                query.retried_on_known_path.get_or_insert(now);
                path
            }
            _ => Path { port: random_port(random), server: *servers.choose(random).expect("one") },
        }
    }

    pub fn note_sent(&mut self, pod: PodSerial, now: Time) {
        self.sent += 1;
        self.add(pod, -1.0, now);
    }

    pub fn note_answer(&mut self, retry: &Origin, now: Time) {
        let path = Path { port: retry.client.address.port(), server: retry.server.address };
        self.pod(retry.pod).path = Some((path, now));
    }

    pub fn note_rescue(&mut self, query: &Pending, retry: &Origin, now: Time) {
        (self.rescued, self.last_rescue) = (self.rescued + 1, Some(now));
        self.add(retry.pod, 1.0 + REWARD, now);
        // An earlier retry was dropped, and not just slow, since this one has overtaken it.
        if query.retried_on_known_path.is_some_and(|it| it < retry.time) {
            self.pause(retry.pod, now);
            // Or the pod would retry again while its neighbours keep the node paused.
            self.pod(retry.pod).bucket.limit_to(POD_TOKENS - OWN_TOKENS, now);
        }
    }

    /// The query that a retry rescued has been answered after all.
    pub fn note_needless(&mut self, pod: PodSerial, now: Time) {
        self.add(pod, -1.0 - REWARD, now);
    }

    /// One of this pod's queries has shown that CoreDNS is busy.
    pub fn pause(&mut self, pod: PodSerial, now: Time) {
        self.node_paused_until = now + PAUSE_WHEN_BUSY;
        self.pod(pod).paused_until = now + PAUSE_WHEN_BUSY;
    }

    /// The replica that a port led to may be gone.
    pub fn forget_paths(&mut self) {
        self.pods.values_mut().for_each(|pod| pod.path = None);
    }

    fn add(&mut self, pod: PodSerial, tokens: f32, now: Time) {
        self.node.add(tokens, now);
        self.pod(pod).bucket.add(tokens, now);
    }
}
