//! The cluster around the node: names, replicas, kube-proxy or socket load balancing, and other resolvers.

use std::hash::{BuildHasher, Hash};
use std::net::{Ipv4Addr, SocketAddr};

use foldhash::quality::FixedState;

use super::schedule::Ms;
use crate::pods::core::ClusterDns;
use crate::pods::tests::messages::{Content, DOMAIN, OWN_ZONE};
use crate::pods::tests::program::DNS_PORT;
use crate::wire::{self, NameRef, Rcode, RecordType};

pub const SERVICE: SocketAddr = server(10);
/// A pod's second name server, outside the cluster.
pub const SECOND_SERVER: SocketAddr = server(99);
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 5);
pub const NAMESPACE: &str = "kube-system";
/// The Service that the search list's names are below, if it exists.
pub const PARENT_SERVICE: u8 = 3;

const fn server(host: u8) -> SocketAddr {
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::new(198, 51, 100, host)), DNS_PORT)
}

fn replica_address(index: usize) -> SocketAddr {
    server(20 + index as u8)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Name {
    Service(u8),
    /// In the cluster's domain.
    Absent(u16),
    InSearchList(u16),
    Outside(u16),
    /// An outside name whose own server takes this long.
    Slow(Ms, u16),
    /// Its reply comes in fragments.
    Large,
    /// The replicas deny it, and other resolvers know it.
    Private,
    Own,
    /// In our zone, but no source has it.
    NotOurs,
    /// The cluster's domain itself, which the node probes with.
    Domain,
}

impl Name {
    pub fn to_wire(self) -> wire::Name {
        crate::testing::name(&match self {
            Self::Service(index) => format!("s-{index}.shop.svc.{DOMAIN}"),
            Self::Absent(index) => format!("a-{index}.{DOMAIN}"),
            Self::InSearchList(index) => format!("h-{index}.s-{PARENT_SERVICE}.shop.svc.{DOMAIN}"),
            Self::Outside(index) => format!("o-{index}.test"),
            Self::Slow(delay, index) => format!("w-{delay}-{index}.test"),
            Self::Large => "l.test".into(),
            Self::Private => "p.test".into(),
            Self::Own => format!("y.{OWN_ZONE}"),
            Self::NotOurs => format!("n.{OWN_ZONE}"),
            Self::Domain => DOMAIN.into(),
        })
    }

    pub fn of(name: NameRef<'_>) -> Self {
        let label = str::from_utf8(name.labels().next().unwrap()).unwrap();
        let number = |index| label.split('-').nth(index).unwrap().parse::<u16>().unwrap();
        match &label[..1] {
            "s" => Self::Service(number(1) as u8),
            "a" => Self::Absent(number(1)),
            "h" => Self::InSearchList(number(1)),
            "o" => Self::Outside(number(1)),
            "w" => Self::Slow(number(1).into(), number(2)),
            "l" => Self::Large,
            "p" => Self::Private,
            "y" => Self::Own,
            "n" => Self::NotOurs,
            _ => Self::Domain,
        }
    }

    pub fn is_in_search_list(self) -> bool {
        matches!(self, Self::InSearchList(_))
    }

    pub fn is_in_cluster(self) -> bool {
        matches!(self, Self::Absent(_) | Self::Domain) || self.service().is_some()
    }

    pub fn service(self) -> Option<u8> {
        match self {
            Self::Service(index) => Some(index),
            Self::InSearchList(_) => Some(PARENT_SERVICE),
            _ => None,
        }
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub enum Condition {
    #[default]
    Healthy,
    Slow(Ms),
    /// It drops a third of its queries.
    Lossy,
    /// Each query takes `cost`, and those past `queue` are dropped.
    Overloaded {
        cost: Ms,
        queue: u64,
    },
    /// It answers what it has got when it next changes.
    Hung,
    /// Its port refuses.
    Dead,
    Failing,
}

#[derive(Debug, Clone, Copy)]
pub struct Routing {
    pub replicas: usize,
    pub is_socket_balanced: bool,
    /// Only the first replica is on this node.
    pub is_local: bool,
    /// It holds the Service's address, and takes this long.
    pub other_resolver: Option<Ms>,
}

#[derive(Clone, Copy)]
pub struct Replica {
    pub condition: Condition,
    pub is_ready: bool,
    busy_until: Ms,
}

/// What becomes of a query.
pub enum Response {
    After(Ms, Content),
    /// When this replica's condition next changes.
    Later(usize, Content),
    Refused,
    Lost,
}

pub struct Cluster {
    seed: u64,
    routing: Routing,
    pub replicas: Vec<Replica>,
    /// How often each Service has changed. The third change of every three deletes it.
    pub versions: [u8; 4],
    pub load: Load,
}

/// Counts of the queries that came to the replicas.
#[derive(Debug, Default, Clone, Copy)]
pub struct Load {
    pub all: usize,
    /// At those that were not healthy.
    pub troubled: usize,
    /// For want of room in a queue.
    pub dropped: usize,
}

impl Cluster {
    pub fn new(seed: u64, routing: Routing) -> Self {
        let replica = Replica { condition: Condition::Healthy, is_ready: true, busy_until: 0 };
        Self {
            seed,
            routing,
            replicas: vec![replica; routing.replicas],
            versions: [1, 1, 0, 0],
            load: Load::default(),
        }
    }

    /// The same in both runs for the same key, whatever else has been sent.
    fn chance(&self, key: impl Hash) -> u64 {
        FixedState::with_seed(self.seed).hash_one(key)
    }

    /// Those that Kubernetes may choose for this node.
    fn eligible(&self) -> impl Iterator<Item = usize> {
        let count = if self.routing.is_local { 1 } else { self.replicas.len() };
        (0..count).filter(|&it| self.replicas[it].is_ready)
    }

    /// As conntrack does, it gives one client port one replica.
    fn choose(&self, client: SocketAddr) -> Option<usize> {
        self.eligible().max_by_key(|replica| self.chance((client, replica)))
    }

    /// The address that a packet to the Service has as it leaves `client`. `None` if it never becomes a packet.
    pub fn first_hop(&self, client: SocketAddr) -> Option<SocketAddr> {
        if self.routing.is_socket_balanced {
            self.choose(client).map(replica_address)
        } else {
            Some(SERVICE)
        }
    }

    /// Whether Kubernetes could ever send a pod's packet there.
    pub fn may_get(&self, to: SocketAddr) -> bool {
        let count = if self.routing.is_local { 1 } else { self.replicas.len() };
        match self.routing.is_socket_balanced {
            true => (0..count).any(|it| replica_address(it) == to),
            false => to == SERVICE,
        }
    }

    /// Whether a query to the Service could now go without a real answer for as long as a probe waits.
    pub fn is_troubled(&self) -> bool {
        let is_sound = |it: usize| {
            matches!(self.replicas[it].condition, Condition::Healthy | Condition::Slow(..=1000))
        };
        self.routing.other_resolver.is_none()
            && (self.eligible().count() == 0 || !self.eligible().all(is_sound))
    }

    /// As the API server shows it.
    pub fn describe(&self) -> ClusterDns {
        let others =
            |asked| self.eligible().filter(|&it| it != asked).map(replica_address).collect();
        ClusterDns {
            addresses: vec![SERVICE],
            alternatives: (0..self.replicas.len())
                .map(|it| (replica_address(it), others(it)))
                .collect(),
            has_no_ready_endpoint: self.replicas.iter().all(|it| !it.is_ready),
            namespace: Some(NAMESPACE.into()),
        }
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        (0..self.replicas.len()).map(replica_address).chain([SERVICE]).collect()
    }

    /// Each server has addresses of its own, so that they all disagree.
    fn content(&self, name: Name, record_type: RecordType, server: u8) -> Content {
        let version = name.service().map_or(1, |it| self.versions[usize::from(it)]);
        match name {
            Name::Absent(_) | Name::Own | Name::NotOurs => Content::empty(Rcode::NXDOMAIN),
            Name::Private if server < 20 => Content::empty(Rcode::NXDOMAIN),
            _ if version.is_multiple_of(3) => Content::empty(Rcode::NXDOMAIN),
            _ if record_type != RecordType::A => Content::empty(Rcode::NOERROR),
            _ => Content::of(Ipv4Addr::new(10, 0, server, version)),
        }
    }

    pub fn ask(
        &mut self,
        from: SocketAddr,
        to: SocketAddr,
        name: Name,
        record_type: RecordType,
        now: Ms,
    ) -> Response {
        let own_delay = if let Name::Slow(delay, _) = name { delay } else { 1 };
        let replica = match (to, self.routing.other_resolver) {
            (SECOND_SERVER, _) => {
                return Response::After(own_delay, self.content(name, record_type, 99));
            }
            (SERVICE, Some(delay)) => {
                return Response::After(delay + own_delay, self.content(name, record_type, 50));
            }
            (SERVICE, None) => self.choose(from),
            _ => (0..self.replicas.len()).find(|&it| replica_address(it) == to),
        };
        let Some(index) = replica else { return Response::Refused };
        self.load.all += 1;
        self.load.troubled += usize::from(self.replicas[index].condition != Condition::Healthy);
        let (content, is_unlucky) = (
            self.content(name, record_type, index as u8),
            self.chance((from, now)).is_multiple_of(3),
        );
        let replica = &mut self.replicas[index];
        match replica.condition {
            Condition::Lossy if is_unlucky => Response::Lost,
            Condition::Healthy | Condition::Lossy => Response::After(own_delay, content),
            Condition::Slow(delay) => Response::After(delay.max(own_delay), content),
            Condition::Overloaded { cost, queue } if replica.busy_until > now + cost * queue => {
                self.load.dropped += 1;
                Response::Lost
            }
            Condition::Overloaded { cost, .. } => {
                replica.busy_until = replica.busy_until.max(now) + cost;
                Response::After(replica.busy_until - now + own_delay, content)
            }
            Condition::Hung => Response::Later(index, content),
            Condition::Dead => Response::Refused,
            Condition::Failing => Response::After(1, Content::empty(Rcode::SERVFAIL)),
        }
    }
}
