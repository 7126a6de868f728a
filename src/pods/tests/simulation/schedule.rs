//! What happens in one run, whether or not the cache is there. Times are in milliseconds.

use std::fmt;

use fastrand::Rng;

use super::clients::{Client, Lookup};
use super::cluster::{Condition, Name, PARENT_SERVICE, Routing};

pub type Ms = u64;
pub type PodIndex = usize;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Event {
    Replica(usize, Condition),
    /// Whether the replica is a ready endpoint.
    Ready(usize, bool),
    /// Makes the Service, changes its address or deletes it.
    Service(u8),
    /// A policy for the namespace, and what it lets its pods do.
    Policy(PodIndex, Egress),
    /// A policy that lets only pods reach the cluster's DNS.
    BlockNode,
    /// Another of our servers starts, beside any that runs.
    Start,
    /// These three are for the oldest server that runs.
    Stop,
    Kill,
    Pause(Ms),
}

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub enum Egress {
    #[default]
    Allowed,
    Denied,
    /// A proxy sees each query, as under Cilium's DNS rules. It makes REFUSED when no replica answers.
    Proxied,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Focus {
    Faults,
    /// The replicas are only slow or overloaded.
    Load,
    /// All pods but the first are a nuisance, and no fault depends on chance.
    Neighbours,
}

#[derive(Clone)]
pub struct Schedule {
    pub seed: u64,
    pub focus: Focus,
    pub routing: Routing,
    pub ttl: u32,
    /// In reports.
    pub ring_size: usize,
    /// Each pod has a namespace of its own.
    pub clients: Vec<Client>,
    pub events: Vec<(Ms, Event)>,
    pub lookups: Vec<Lookup>,
}

/// Lookups and events come before this time.
const LENGTH: Ms = 12_000;

fn one_of<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Schedule {
    fn new(seed: u64, focus: Focus, pods: usize) -> (Self, Rng) {
        let mut random = Rng::with_seed(seed);
        let routing = Routing {
            replicas: random.usize(1..=3),
            is_socket_balanced: random.u8(..3) == 0,
            is_local: random.u8(..4) == 0,
            other_resolver: None,
        };
        let clients = (0..pods).map(|_| one_of(&mut random, &Client::ALL)).collect();
        let (ttl, ring_size) =
            (one_of(&mut random, &[2, 3, 5, 30]), one_of(&mut random, &[6, 4000, 4000, 4000]));
        let events = vec![(0, Event::Start)];
        (
            Self { seed, focus, routing, ttl, ring_size, clients, events, lookups: Vec::new() },
            random,
        )
    }

    fn look_up(&mut self, at: Ms, pod: PodIndex, name: Name, is_lost: bool) {
        self.lookups.push(Lookup { at, pod, name, is_lost });
    }

    /// Each pod asks a few names again and again.
    fn add_repeats(&mut self, random: &mut Rng, count: usize) {
        let mut name = || match random.u8(..16) {
            0..5 => Name::Service(random.u8(..3)),
            5..8 => Name::Outside(random.u16(..3)),
            8 => Name::Private,
            9 | 10 => Name::Slow(one_of(random, &[150, 700, 2500]), 0),
            11 => Name::Large,
            12 => one_of(random, &[Name::Own, Name::NotOurs]),
            _ => Name::InSearchList(0),
        };
        let names = [(); 4].map(|()| name());
        for _ in 0..count {
            let name = match one_of(random, &names) {
                Name::InSearchList(_) => Name::InSearchList(random.u16(..)),
                name => name,
            };
            self.look_up(
                random.u64(1..LENGTH),
                random.usize(..self.clients.len()),
                name,
                random.u8(..8) == 0,
            );
        }
    }

    fn add_trouble_of_ours(&mut self, random: &mut Rng) {
        let at = random.u64(..LENGTH);
        match random.u8(..5) {
            0 => {
                let news = one_of(
                    random,
                    &[
                        Event::Service(0),
                        Event::Service(PARENT_SERVICE),
                        Event::Policy(0, Egress::Denied),
                    ],
                );
                self.events.push((at, Event::Pause(one_of(random, &[150, 300, 1000, 4000, 4000]))));
                self.events.extend(random.bool().then_some((at + 100, news)));
            }
            // Starved: it gets a moment now and then.
            1 => {
                let period = random.u64(100..500);
                self.events
                    .extend((0..10).map(|turn| (at + turn * period, Event::Pause(period - 1))));
            }
            2 => self.events.extend([(at, Event::Kill), (at + random.u64(..3000), Event::Start)]),
            _ => {
                let end = one_of(random, &[Event::Stop, Event::Stop, Event::Kill]);
                self.events.extend([(at, Event::Start), (at + random.u64(..5000), end)]);
            }
        }
    }

    fn random_policy(&self, random: &mut Rng) -> Event {
        let egress =
            one_of(random, &[Egress::Allowed, Egress::Denied, Egress::Denied, Egress::Proxied]);
        if random.u8(..4) == 0 {
            Event::BlockNode
        } else {
            Event::Policy(random.usize(..self.clients.len()), egress)
        }
    }

    pub fn mixed(seed: u64) -> Self {
        let (mut schedule, mut random) = Self::new(seed, Focus::Faults, 1 + seed as usize % 3);
        let random = &mut random;
        if random.u8(..6) == 0 {
            schedule.routing.other_resolver = Some(one_of(random, &[1, 150]));
            schedule.routing.is_socket_balanced = false;
        }
        schedule.add_repeats(random, 24);
        for _ in 0..random.usize(..6) {
            let (at, replica) = (random.u64(..LENGTH), random.usize(..schedule.routing.replicas));
            let event = match random.u8(..10) {
                0..5 => {
                    let slow = Condition::Slow(one_of(random, &[120, 450, 1000, 3000]));
                    let faults = [
                        slow,
                        slow,
                        Condition::Hung,
                        Condition::Hung,
                        Condition::Dead,
                        Condition::Lossy,
                        Condition::Failing,
                    ];
                    schedule.events.push((
                        at + random.u64(500..8000),
                        Event::Replica(replica, Condition::Healthy),
                    ));
                    Event::Replica(replica, one_of(random, &faults))
                }
                5 => Event::Ready(replica, random.bool()),
                6 | 7 => Event::Service(random.u8(..4)),
                _ => schedule.random_policy(random),
            };
            schedule.events.push((at, event));
        }
        (0..random.usize(..3)).for_each(|_| schedule.add_trouble_of_ours(random));
        schedule
    }

    /// Entries expire, and then all replicas fail at once, or something else makes the node fall silent.
    pub fn around_an_outage(seed: u64) -> Self {
        let (mut schedule, mut random) = Self::new(seed, Focus::Faults, 2 + seed as usize % 2);
        let random = &mut random;
        schedule.ttl = 2;
        schedule.add_repeats(random, 32);
        let (from, until) = (random.u64(3000..6000), random.u64(8000..LENGTH));
        let faults = [
            Condition::Hung,
            Condition::Dead,
            Condition::Failing,
            Condition::Slow(1000),
            Condition::Healthy,
        ];
        let (fault, is_unready) = (one_of(random, &faults), random.u8(..3) == 0);
        for replica in 0..schedule.routing.replicas {
            schedule.events.extend([
                (from, Event::Replica(replica, fault)),
                (until, Event::Replica(replica, Condition::Healthy)),
            ]);
            if is_unready {
                schedule.events.extend([
                    (from, Event::Ready(replica, false)),
                    (until, Event::Ready(replica, true)),
                ]);
            }
        }
        if is_unready && random.u8(..3) == 0 {
            (schedule.routing.other_resolver, schedule.routing.is_socket_balanced) =
                (Some(150), false);
        } else if fault == Condition::Healthy {
            // Only the denied pod asks for a while.
            schedule.events.extend([
                (one_of(random, &[0, from]), Event::BlockNode),
                (from, Event::Policy(0, Egress::Denied)),
            ]);
            schedule.lookups.retain(|it| it.pod == 0 || !(from..from + 4000).contains(&it.at));
        }
        for _ in 0..random.usize(..2) {
            let policy = schedule.random_policy(random);
            schedule.events.push((random.u64(..LENGTH), policy));
        }
        (0..random.usize(..2)).for_each(|_| schedule.add_trouble_of_ours(random));
        schedule
    }

    /// New names only, so that hits hide no extra query.
    pub fn under_load(seed: u64) -> Self {
        let (mut schedule, mut random) = Self::new(seed, Focus::Load, 1 + seed as usize % 3);
        let (random, count) = (&mut random, 600);
        let slow_share = one_of(random, &[0, 0, 50]);
        for index in 0..count {
            let name = match random.u8(..100) {
                share if share < slow_share => Name::Slow(700, index),
                share if share % 2 == 0 => Name::Outside(index),
                _ => Name::Absent(index),
            };
            schedule.look_up(
                random.u64(1..LENGTH),
                random.usize(..schedule.clients.len()),
                name,
                false,
            );
        }
        let usable = if schedule.routing.is_local { 1 } else { schedule.routing.replicas };
        let percent = one_of(random, &[90, 110, 130, 200]);
        let cost = LENGTH * usable as u64 * percent / 100 / u64::from(count);
        // A full queue drops a query before its client would give up.
        let overloaded =
            Condition::Overloaded { cost, queue: 1 + one_of(random, &[60, 500, 3000]) / cost };
        let slow = Condition::Slow(one_of(random, &[120, 450, 1000]));
        let (condition, healthy) =
            (one_of(random, &[overloaded, overloaded, slow]), random.usize(..2));
        // At the edge of an overload, one packet more decides whether hundreds of clients time out and ask again.
        let may_retransmit = condition == slow && random.bool();
        schedule.clients.fill(if may_retransmit { Client::Retransmits } else { Client::TriesOnce });
        for replica in healthy.min(usable - 1)..schedule.routing.replicas {
            schedule.events.push((0, Event::Replica(replica, condition)));
        }
        (0..random.usize(..2)).for_each(|_| schedule.add_trouble_of_ours(random));
        schedule
    }

    /// The replicas drop what they cannot answer within 60 ms, so no reply is late.
    pub fn with_a_short_queue(seed: u64) -> Self {
        let (mut schedule, mut random) = Self::new(seed, Focus::Load, 1 + seed as usize % 12);
        let (random, count) = (&mut random, 1500);
        schedule.ring_size = 4000;
        schedule.clients.fill(Client::TriesOnce);
        let outside_share = one_of(random, &[0, 50, 100]);
        for index in 0..count {
            let is_outside = random.u8(..100) < outside_share;
            let name = if is_outside { Name::Outside(index) } else { Name::Absent(index) };
            let (at, pod) = (random.u64(1..LENGTH), random.usize(..schedule.clients.len()));
            schedule.look_up(at, pod, name, false);
        }
        let usable = if schedule.routing.is_local { 1 } else { schedule.routing.replicas };
        let percent = one_of(random, &[100, 115, 130, 200]);
        let cost = LENGTH * usable as u64 * percent / 100 / u64::from(count);
        let overloaded = Condition::Overloaded { cost, queue: 60 / cost };
        let replicas = 0..schedule.routing.replicas;
        schedule.events.extend(replicas.map(|replica| (0, Event::Replica(replica, overloaded))));
        schedule
    }

    pub fn with_neighbours(seed: u64) -> Self {
        let (mut schedule, mut random) = Self::new(seed, Focus::Neighbours, 2 + seed as usize % 12);
        let random = &mut random;
        schedule.ring_size = 4000;
        for _ in 0..12 {
            let name =
                one_of(random, &[Name::Service(0), Name::Outside(0), Name::Outside(1), Name::Own]);
            schedule.look_up(random.u64(1..LENGTH), 0, name, random.u8(..3) == 0);
        }
        if random.bool() {
            schedule.events.push((one_of(random, &[0, 3000]), Event::BlockNode));
        }
        for pod in 1..schedule.clients.len() {
            let is_denied = random.u8(..3) == 0;
            schedule.events.extend(
                is_denied.then(|| (random.u64(..4000), Event::Policy(pod, Egress::Denied))),
            );
            for index in 0..6 {
                let name = if is_denied { Name::Absent(index) } else { Name::Slow(2500, index) };
                schedule.look_up(random.u64(1..LENGTH / 2), pod, name, false);
            }
        }
        schedule
    }

    pub fn is_overloaded(&self) -> bool {
        self.events.iter().any(|it| matches!(it.1, Event::Replica(_, Condition::Overloaded { .. })))
    }

    /// The same, with only the first pod at work.
    pub fn without_neighbours(&self) -> Self {
        let mut alone = self.clone();
        alone.lookups.retain(|it| it.pod == 0);
        alone.events.retain(|(_, event)| !matches!(event, Event::Policy(1.., _)));
        alone
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { routing, ttl, ring_size, clients, .. } = self;
        write!(out, "{routing:?}, a TTL of {ttl}, a ring of {ring_size}, pods {clients:?}")
    }
}
