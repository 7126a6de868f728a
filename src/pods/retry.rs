//! Asks again for a pod whose query seems lost, and hands it the first answer.
//!
//! The copy leaves the pod as its own packet, so its policy applies.

use std::net::SocketAddr;
use std::time::Duration;

use super::layout::{FIRST_OWN_PORT, ID_SIZE, PodSerial, monotonic_ns};
use super::pod::{Flow, Origin, Pending, Pod, Purpose};
use super::state::State;
use crate::upstream::Pace;
use crate::wire::Rcode;

/// A pod's budget. It earns a part of a try with each query, and gets back more than it paid for a query that was
/// really lost. So one dead replica of two is covered, and slow ones get a tenth more.
const BURST: f32 = 20.0;
const PER_QUERY: f32 = 0.1;
const MAX_TRIES: u32 = 12;
/// While queries are being lost, so many tries follow each other closely.
const QUICK_TRIES: u32 = 7;
/// A copy that is answered so soon shows that the query was lost, and not slow.
const QUICK: Duration = Duration::from_millis(50);
const LOSS_MEMORY: Duration = Duration::from_secs(10);
/// Less than a conntrack entry's life.
const PATH_LIFE: Duration = Duration::from_secs(20);

pub fn between(from_ns: u64, to_ns: u64) -> Duration {
    Duration::from_nanos(to_ns.saturating_sub(from_ns))
}

/// The node's part.
#[derive(Default)]
pub struct Losses {
    pub pace: Pace,
    last_ns: Option<u64>,
    pub tries: u64,
    /// Queries whose answer came by a copy.
    pub saved: u64,
    /// The reply to a copy would no longer reach us.
    is_stopping: bool,
}

/// A pod's part.
#[derive(Default)]
pub struct Retries {
    debt: f32,
    /// The last that worked. Behind a Service's address, the same port leads to the same replica.
    path: Option<(Path, u64)>,
    /// Whether the search for one tries the Service's address next, and not a replica's.
    tries_service: bool,
}

#[derive(Clone, Copy)]
struct Path {
    port: u16,
    server: SocketAddr,
}

/// A query's part.
#[derive(Default, Clone, Copy)]
pub struct Tries {
    count: u32,
    last_ns: u64,
    /// Only a copy has been sent.
    is_held_back: bool,
}

impl Losses {
    pub fn are_recent(&self, now_ns: u64) -> bool {
        self.last_ns.is_some_and(|last| between(last, now_ns) < LOSS_MEMORY)
    }
}

impl Retries {
    pub fn forget_path(&mut self) {
        self.path = None;
    }

    pub fn earn(&mut self) {
        self.debt = (self.debt - PER_QUERY).max(0.0);
    }
}

impl Pending {
    fn is_due(&self, patience: Duration, is_losing: bool, now_ns: u64) -> bool {
        let wait = match (self.tries.count, is_losing) {
            (0, false) => patience,
            (0, true) => patience - QUICK,
            (1..QUICK_TRIES, true) => patience / 4,
            (count, true) => patience * (1 << (count - QUICK_TRIES)),
            (count, false) => patience * (1 << count) / 4,
        };
        let since = between(self.tries.last_ns.max(self.origin.time_ns), now_ns);
        !self.purpose.is_own() && self.tries.count < MAX_TRIES && since >= wait
    }
}

impl State {
    /// Gives whether any query still waits.
    pub fn ask_again(&mut self) -> bool {
        let (now_ns, patience) = (monotonic_ns(), self.losses.pace.patience());
        let is_losing = self.losses.are_recent(now_ns);
        let (mut due, mut is_waiting) = (Vec::new(), false);
        for (&serial, pod) in self.pods.iter().filter(|(_, pod)| !pod.pending.is_empty()) {
            let is_covered = |it: &Pending| {
                pod.contact.is_recent(now_ns)
                    && self.views.get(it.origin.view).is_some_and(|view| view.is_intercepted)
            };
            for (&flow, pending) in
                pod.pending.iter().filter(|(_, it)| is_covered(it) || it.tries.is_held_back)
            {
                is_waiting = true;
                due.extend(pending.is_due(patience, is_losing, now_ns).then_some((
                    pending.tries.count,
                    serial,
                    flow,
                )));
            }
        }
        due.sort_unstable_by_key(|(tries, ..)| *tries);
        for (tries, pod, flow) in due {
            self.replicas.is_survey_wanted = true;
            // A pod whose slow names have used up its budget must still get a first try.
            self.try_again(
                pod,
                flow,
                if is_losing && tries == 0 { 2.0 * BURST } else { BURST },
                now_ns,
            );
        }
        is_waiting
    }

    fn try_again(
        &mut self,
        serial: PodSerial,
        flow: Flow,
        max_debt: f32,
        now_ns: u64,
    ) -> Option<()> {
        let pod = self.pods.get_mut(&serial)?;
        let Pending { origin, tries, .. } = *pod.pending.get(&flow)?;
        if tries.is_held_back {
            pod.retries.path.take_if(|(_, worked_ns)| *worked_ns < origin.time_ns);
            pod.retries.tries_service ^= true;
            return self.release(serial, flow, now_ns);
        }
        (pod.retries.debt + 1.0 <= max_debt).then_some(())?;
        pod.retries.debt += 1.0;
        pod.pending.get_mut(&flow)?.tries =
            Tries { count: tries.count + 1, last_ns: now_ns, is_held_back: false };
        self.losses.tries += 1;
        // Some policies allow only the Service's address, and under socket load balancing it may lead nowhere.
        let asked_service = self.views.intercepted.addresses().contains(&flow.server);
        let replica = (tries.count % 2 == 0 || !asked_service)
            .then(|| self.replicas.other_than(flow.server))
            .flatten();
        let path = self.known_path(&origin, now_ns).filter(|_| tries.count == 0);
        self.send_copy(
            serial,
            flow,
            path.unwrap_or_else(|| new_path(replica.unwrap_or(flow.server))),
        )
    }

    fn known_path(&self, origin: &Origin, now_ns: u64) -> Option<Path> {
        let (path, worked_ns) = self.pods.get(&origin.pod)?.retries.path?;
        let is_usable = path.server.is_ipv4() == origin.server.address.is_ipv4()
            && !self.replicas.is_bad(path.server);
        (is_usable && between(worked_ns, now_ns) < PATH_LIFE).then_some(path)
    }

    fn send_copy(&mut self, serial: PodSerial, flow: Flow, path: Path) -> Option<()> {
        let original = self.pods.get(&serial)?.pending.get(&flow)?;
        let (mut origin, mut copy) = (original.origin, original.query.to_vec());
        origin.client.address.set_port(path.port);
        (origin.server.address, origin.time_ns) = (path.server, monotonic_ns());
        copy[..ID_SIZE].copy_from_slice(&rand::random::<[u8; ID_SIZE]>());
        self.send_on(origin, &copy, Purpose::Retry(flow));
        Some(())
    }

    /// While a replica is known to be dead, a copy goes to a living one in place of the pod's query. To ask again
    /// would be too late where the dead one refuses, since the pod hears of that at once.
    pub fn steer(&mut self, origin: &Origin, query: &[u8]) -> Option<()> {
        let (flow, now_ns) = (Flow::new(origin.client, origin.server, query)?, monotonic_ns());
        let Pod { contact, retries, .. } = self.pods.get(&origin.pod)?;
        let is_needed = self.replicas.are_mixed() && self.views.get(origin.view)?.is_intercepted;
        (is_needed
            && !self.losses.is_stopping
            && contact.is_recent(now_ns)
            && retries.debt < BURST)
            .then_some(())?;
        let server = if retries.tries_service && !self.replicas.is_bad(flow.server) {
            Some(flow.server)
        } else {
            self.replicas.good(flow.server)
        };
        let path = self.known_path(origin, now_ns).or(server.map(new_path))?;
        self.pods.get_mut(&origin.pod)?.pending.get_mut(&flow)?.tries.is_held_back = true;
        self.send_copy(origin.pod, flow, path)
    }

    pub fn stop_steering(&mut self) {
        self.losses.is_stopping = true;
        let pods = self.pods.iter();
        for (pod, flow) in pods
            .flat_map(|(&serial, pod)| pod.pending.keys().map(move |&flow| (serial, flow)))
            .collect::<Vec<_>>()
        {
            self.release(pod, flow, monotonic_ns());
        }
    }

    /// Sends a query that was held back.
    fn release(&mut self, serial: PodSerial, flow: Flow, now_ns: u64) -> Option<()> {
        let pod = self.pods.get_mut(&serial)?;
        pod.pending.get_mut(&flow).filter(|it| it.tries.is_held_back)?.tries =
            Tries { last_ns: now_ns, ..Tries::default() };
        pod.retries.debt += 1.0;
        let Pending { origin, query, .. } = &pod.pending[&flow];
        pod.send_query(origin, query);
        Some(())
    }

    /// The cluster's DNS has replied to the query that was sent at `sent`.
    pub fn note_answer(&mut self, sent: &Origin, rcode: Rcode, purpose: Purpose, now_ns: u64) {
        self.outage.note_reply(self.pods.get_mut(&sent.pod).map(|pod| &mut pod.contact), now_ns);
        self.replicas.is_survey_wanted |= !rcode.is_conclusive();
        match purpose {
            Purpose::Probe => self.replicas.note_answer_to_pod(sent.server.address),
            _ => self.losses.pace.note(between(sent.time_ns, now_ns)),
        }
    }

    /// Gives the pod a copy's `answer`, if it still waits. An error is not given, since the pod's own query may do better.
    pub fn relay(
        &mut self,
        copy: &Origin,
        (original, query): (Flow, &[u8]),
        answer: Option<&[u8]>,
        now_ns: u64,
    ) -> Option<Pending> {
        let Some(answer) = answer else {
            return self.release(copy.pod, original, now_ns).and(None);
        };
        let pod = self.pods.get_mut(&copy.pod)?;
        pod.retries.path =
            Some((Path { port: copy.client.address.port(), server: copy.server.address }, now_ns));
        // The pod may have used the ID again.
        pod.pending.get(&original).filter(|it| it.query[ID_SIZE..] == query[ID_SIZE..])?;
        let pending = pod.pending.remove(&original)?;
        pod.send_reply(&pending.origin, &[&original.id, &answer[ID_SIZE..]].concat());
        self.losses.saved += u64::from(pending.tries.count > 0);
        if pending.tries.count > 0 && between(copy.time_ns, now_ns) < QUICK {
            pod.retries.debt = (pod.retries.debt - (pending.tries.count + 1) as f32).max(0.0);
            self.losses.last_ns = Some(now_ns);
        }
        Some(pending)
    }
}

fn new_path(server: SocketAddr) -> Path {
    Path { port: rand::random_range(FIRST_OWN_PORT..=u16::MAX), server }
}
