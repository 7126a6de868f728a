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
    other: Option<Other>,
}

#[derive(Clone, Copy)]
struct Other {
    address: IpAddr,
    /// The pod has asked it for a name in the cluster's domain, so it stands in for the cluster's DNS.
    is_for_cluster: bool,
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

    /// The pod has asked a server that the program does not know.
    pub fn note_other(&mut self, pod: PodSerial, address: IpAddr, is_for_cluster: bool) {
        let other = &mut self.pods.entry(pod).or_default().other;
        if is_for_cluster || !other.is_some_and(|it| it.is_for_cluster) {
            *other = Some(Other { address, is_for_cluster });
        }
    }

    /// A pod may have asked one of these before the program knew it.
    pub fn note_known_servers(&mut self, known: impl Iterator<Item = SocketAddr> + Clone) {
        for pod in self.pods.values_mut() {
            pod.other.take_if(|other| known.clone().any(|it| it.ip() == other.address));
        }
    }

    pub fn remove_pod(&mut self, pod: PodSerial) {
        self.pods.remove(&pod);
    }

    /// Those that pods ask in place of the servers that the program knows, the most used first.
    pub fn other_servers(&self) -> Vec<OtherServer> {
        let mut pods = BTreeMap::new();
        for (other, _) in self.bypassing() {
            *pods.entry(other.address).or_default() += 1;
        }
        let mut servers =
            Vec::from_iter(pods.into_iter().map(|(address, pods)| OtherServer { address, pods }));
        servers.sort_by_key(|it| std::cmp::Reverse(it.pods));
        servers
    }

    /// Each with the pod's number of queries.
    fn bypassing(&self) -> impl Iterator<Item = (Other, u64)> {
        let pods = self.pods.values().filter(|it| !it.has_asked_known_server);
        pods.filter_map(|it| Some((it.other?, it.queries_elsewhere)))
    }

    /// The server that most pods ask in place of ours. Pods with `dnsPolicy: Default` rightly ask the node's resolver,
    /// so a pod that has asked for no name of the cluster counts only while no pod asks a server that we know.
    pub fn preferred_other(&self) -> Option<IpAddr> {
        let served = self.pods.values().filter(|it| it.has_asked_known_server).count();
        let bypassing =
            Vec::from_iter(self.bypassing().filter(|it| it.0.is_for_cluster || served == 0));
        let queries: u64 = bypassing.iter().map(|it| it.1).sum();
        let pods_of = |address| bypassing.iter().filter(|it| it.0.address == address).count();
        let addresses = bypassing.iter().map(|it| it.0);
        let most_used = addresses.max_by_key(|it| (it.is_for_cluster, pods_of(it.address)))?;
        (bypassing.len() > served && queries >= MIN_QUERIES).then_some(most_used.address)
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
        let ask_other = |node: &mut Resolvers, pod, is_for_cluster| {
            node.count(PodSerial(pod), QueryCounts { elsewhere: 6, ..Default::default() });
            node.note_other(PodSerial(pod), other, is_for_cluster);
            node.preferred_other()
        };
        assert_eq!(ask_other(&mut node, 1, false), None);
        assert_eq!(ask_other(&mut node, 2, false), Some(other));
        node.count(PodSerial(3), QueryCounts { cluster: 1, ..Default::default() });
        assert_eq!(node.preferred_other(), None, "those two may have dnsPolicy: Default");
        assert_eq!(ask_other(&mut node, 1, true), None);
        assert_eq!(ask_other(&mut node, 2, true), Some(other));
        node.note_known_servers([SocketAddr::new(other, 53)].into_iter());
        assert_eq!((node.preferred_other(), node.other_servers().len()), (None, 0));
    }
}
