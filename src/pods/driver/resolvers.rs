//! Finds out when the cache is of no use because pods ask another name server, or because it sees no replies.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use crate::pods::kernel::layout::PodSerial;
use crate::pods::status::{OtherServer, QueryCounts};

/// A few stray queries show nothing.
const MIN_QUERIES: u64 = 10;

#[derive(Default)]
struct Pod {
    has_asked_known_server: bool,
    queries_elsewhere: u64,
    /// A server that the program does not know, and that the pod has asked for a name in the cluster's domain.
    other: Option<IpAddr>,
}

#[derive(Default)]
pub struct Resolvers {
    pods: BTreeMap<PodSerial, Pod>,
    lost: u64,
}

impl Resolvers {
    pub fn count(&mut self, pod: PodSerial, counts: QueryCounts) {
        let pod = self.pods.entry(pod).or_default();
        pod.has_asked_known_server |= counts.kernel + counts.server + counts.cluster > 0;
        pod.queries_elsewhere += counts.elsewhere;
        self.lost += counts.lost;
    }

    pub fn note_other(&mut self, pod: PodSerial, address: IpAddr) {
        self.pods.entry(pod).or_default().other = Some(address);
    }

    /// Stops counting these addresses as other servers. A pod may have asked one before the program knew it.
    pub fn note_known_servers(&mut self, known: impl Iterator<Item = SocketAddr> + Clone) {
        for pod in self.pods.values_mut() {
            pod.other.take_if(|other| known.clone().any(|it| it.ip() == *other));
        }
    }

    pub fn remove_pod(&mut self, pod: PodSerial) {
        self.pods.remove(&pod);
    }

    /// The name servers that pods ask in place of those that the program knows, the most used first.
    pub fn other_servers(&self) -> Vec<OtherServer> {
        let mut pods = BTreeMap::new();
        for (other, _) in self.bypassing() {
            *pods.entry(other).or_default() += 1;
        }
        let mut servers =
            Vec::from_iter(pods.into_iter().map(|(address, pods)| OtherServer { address, pods }));
        servers.sort_by_key(|it| std::cmp::Reverse(it.pods));
        servers
    }

    /// For each pod that asks only another server: that server, and the pod's number of queries.
    fn bypassing(&self) -> impl Iterator<Item = (IpAddr, u64)> {
        let pods = self.pods.values().filter(|it| !it.has_asked_known_server);
        pods.filter_map(|it| Some((it.other?, it.queries_elsewhere)))
    }

    /// The most used other server, if most pods bypass the known ones.
    pub fn preferred_other(&self) -> Option<IpAddr> {
        let served = self.pods.values().filter(|it| it.has_asked_known_server).count();
        let queries: u64 = self.bypassing().map(|(_, queries)| queries).sum();
        let is_usual = self.bypassing().count() > served && queries >= MIN_QUERIES;
        self.other_servers().first().filter(|_| is_usual).map(|it| it.address)
    }

    pub fn have_lost_queries(&self) -> bool {
        self.lost >= MIN_QUERIES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_most_pods_and_more_than_a_few_queries() {
        let (mut node, other) = (Resolvers::default(), IpAddr::from([192, 0, 2, 53]));
        let ask_other = |node: &mut Resolvers, pod| {
            node.count(PodSerial(pod), QueryCounts { elsewhere: 6, ..Default::default() });
            node.note_other(PodSerial(pod), other);
            node.preferred_other()
        };
        assert_eq!([1, 2].map(|pod| ask_other(&mut node, pod)), [None, Some(other)]);
        for pod in [3, 4] {
            node.count(PodSerial(pod), QueryCounts { cluster: 1, ..Default::default() });
        }
        assert_eq!([2, 5].map(|pod| ask_other(&mut node, pod)), [None, Some(other)]);
        node.note_known_servers([SocketAddr::new(other, 53)].into_iter());
        assert_eq!((node.preferred_other(), node.other_servers().len()), (None, 0));
    }
}
