//! Plays a schedule: it moves packets between pods, our servers and the cluster, and writes down what it sees.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::SocketAddr;

use foldhash::HashMap;

use super::clients::Client;
use super::cluster::{self, Cluster, Name, Response, SECOND_SERVER};
use super::history::{History, Origin, Outcome, Reply};
use super::schedule::{Egress, Event, Ms, PodIndex, Schedule};
use super::server::{News, Output, Server, serial, time};
use crate::pods::kernel::layout::{Flow, MARK_FAMILY, ReportKind, Signature};
use crate::pods::tests::messages::{self, Content};
use crate::pods::tests::program::{self, Fate, Frame, Program, Shape};
use crate::wire::{Query, Rcode, RecordType};

/// From a change in the API server to its event in ours.
pub const WATCH_DELAY: Ms = 30;
const PROXY_PATIENCE: Ms = 300;
const PROBE_PATIENCE: Ms = 5000;
const STOP_GRACE: Ms = 20;
const FRAGMENT_SIZE: usize = 1448;
/// After the last lookup, for late replies.
const AFTERMATH: Ms = 4500;

enum Due {
    Event(Event),
    Send(usize),
    TimeOut {
        question: usize,
        attempt: u8,
    },
    Arrive(PodIndex, Frame, Cause),
    /// For one server, or for all.
    News(Option<u32>, News),
    End(u32),
}

/// The query that a packet from the network is in reply to.
#[derive(Clone, Copy)]
struct Cause {
    is_retry: bool,
    left: Ms,
}

/// One record type of one lookup, as its client follows it.
struct Question {
    lookup: usize,
    record_type: RecordType,
    attempts: u8,
    /// Of its attempts, while it waits.
    flows: Vec<Flow>,
}

/// A query that a replica holds.
struct Held {
    replica: usize,
    reply: Due,
}

struct World<'a> {
    schedule: &'a Schedule,
    has_cache: bool,
    now: Ms,
    queue: BTreeMap<(Ms, usize), Due>,
    queued: usize,
    cluster: Cluster,
    held: Vec<Held>,
    egress: Vec<Egress>,
    is_node_blocked: bool,
    /// Newest first, as on an interface. A server that has ended leaves its stub.
    programs: Vec<Program>,
    servers: Vec<Option<Server>>,
    questions: Vec<Question>,
    waiting: Vec<usize>,
    /// How many replies each flow may still get.
    owed: HashMap<Flow, usize>,
    /// The packets that the network is to drop.
    doomed: Vec<(Flow, Ms)>,
    history: History,
    trace: Option<String>,
}

pub fn run(schedule: &Schedule, has_cache: bool) -> History {
    World::play(schedule, has_cache, None).history
}

/// The same run, as text.
pub fn trace(schedule: &Schedule, has_cache: bool) -> String {
    World::play(schedule, has_cache, Some(String::new())).trace.unwrap()
}

impl<'a> World<'a> {
    fn play(schedule: &'a Schedule, has_cache: bool, trace: Option<String>) -> Self {
        let mut world = Self {
            schedule,
            has_cache,
            now: 0,
            queue: BTreeMap::new(),
            queued: 0,
            cluster: Cluster::new(schedule.seed, schedule.routing),
            held: Vec::new(),
            egress: vec![Egress::Allowed; schedule.clients.len()],
            is_node_blocked: false,
            programs: Vec::new(),
            servers: Vec::new(),
            questions: Vec::new(),
            waiting: Vec::new(),
            owed: HashMap::default(),
            doomed: Vec::new(),
            history: History::default(),
            trace,
        };
        schedule.events.iter().for_each(|&(at, event)| world.after(at, Due::Event(event)));
        for (index, lookup) in schedule.lookups.iter().enumerate() {
            for &record_type in schedule.clients[lookup.pod].types() {
                world.after(lookup.at, Due::Send(world.questions.len()));
                world.questions.push(Question {
                    lookup: index,
                    record_type,
                    attempts: 0,
                    flows: Vec::new(),
                });
                world.history.outcomes.push(Outcome {
                    lookup: *lookup,
                    answer: None,
                    met_stalled_server: false,
                });
            }
        }
        let end = schedule.lookups.iter().map(|it| it.at).max().unwrap_or(0) + AFTERMATH;
        while world.advance(end) {}
        world.history.load = world.cluster.load;
        world
    }

    /// Does the next thing that is due. Gives whether there was one.
    fn advance(&mut self, end: Ms) -> bool {
        let next_step = |(server, program): (&Option<Server>, &Program)| {
            server.as_ref().map(|it| {
                let is_woken = program.is_urgent || !it.news.is_empty();
                it.paused_until.max(if is_woken { self.now } else { it.next_step })
            })
        };
        let steps = self.servers.iter().zip(&self.programs).map(next_step).enumerate();
        let step = steps.filter_map(|(index, at)| Some((at?, index))).min().filter(|it| it.0 < end);
        match (step, self.queue.first_key_value().map(|(key, _)| key.0)) {
            (Some((at, index)), due) if due.is_none_or(|due| at <= due) => {
                self.now = self.now.max(at);
                self.step_server(index);
            }
            (_, Some(due)) => {
                self.now = due;
                let (_, due) = self.queue.pop_first().unwrap();
                self.handle(due);
            }
            (_, None) => return false,
        }
        true
    }

    fn after(&mut self, delay: Ms, due: Due) {
        self.queued += 1;
        self.queue.insert((self.now + delay, self.queued), due);
    }

    fn note(&mut self, line: impl FnOnce() -> String) {
        if let Some(trace) = &mut self.trace {
            writeln!(trace, "{:>6} {}", self.now, line()).unwrap();
        }
    }

    fn handle(&mut self, due: Due) {
        match due {
            Due::Event(event) => self.apply(event),
            Due::Send(question) => self.send(question),
            Due::TimeOut { question, attempt } => {
                if self.waiting.contains(&question) && self.questions[question].attempts == attempt
                {
                    self.fail_attempt(question);
                }
            }
            Due::Arrive(pod, frame, cause) => self.arrive(pod, frame, cause),
            Due::News(mark, news) => {
                if let News::Answer(_, _, Some(answer)) = &news
                    && answer.view().rcode.is_conclusive()
                {
                    self.note(|| "the node is answered".into());
                    self.history.node_answered.push(self.now);
                }
                for (server, program) in self.servers.iter_mut().zip(&self.programs) {
                    if let Some(server) =
                        server.as_mut().filter(|_| mark.is_none_or(|it| it == program.mark))
                    {
                        server.news.push(news.clone());
                    }
                }
            }
            Due::End(mark) => {
                let index = self.programs.iter().position(|it| it.mark == mark).unwrap();
                self.step_server(index);
                self.end_server(index);
            }
        }
    }

    fn apply(&mut self, event: Event) {
        self.note(|| format!("{event:?}"));
        let oldest =
            self.servers.iter().rposition(|it| it.as_ref().is_some_and(|it| !it.is_stopping));
        let news = match (event, oldest) {
            (Event::Replica(index, condition), _) => {
                self.cluster.replicas[index].condition = condition;
                for Held { reply, .. } in
                    Vec::from_iter(self.held.extract_if(.., |it| it.replica == index))
                {
                    self.after(1, reply);
                }
                None
            }
            (Event::Ready(index, is_ready), _) => {
                self.cluster.replicas[index].is_ready = is_ready;
                Some(News::Cluster(self.cluster.describe()))
            }
            (Event::Service(index), _) => {
                self.cluster.versions[usize::from(index)] += 1;
                Some(News::Service(index))
            }
            (Event::Policy(pod, egress), _) => {
                self.egress[pod] = egress;
                self.history.denied.push((self.now, pod, egress == Egress::Denied));
                Some(News::Policy(pod.to_string()))
            }
            (Event::BlockNode, _) => {
                self.is_node_blocked = true;
                Some(News::Policy(cluster::NAMESPACE.into()))
            }
            (Event::Start, _) if self.has_cache => {
                let mark = MARK_FAMILY << 24 | self.programs.len() as u32;
                let mut program =
                    Program::new(mark, self.cluster.addresses(), self.schedule.ring_size);
                let (seed, pods) = (self.schedule.seed ^ u64::from(mark), self.egress.len());
                self.servers.insert(
                    0,
                    Some(Server::start(
                        seed,
                        pods,
                        self.cluster.describe(),
                        &mut program,
                        self.now,
                    )),
                );
                self.programs.insert(0, program);
                None
            }
            (Event::Stop | Event::Kill | Event::Pause(_), Some(index)) => {
                self.trouble_server(index, event);
                None
            }
            (Event::Start | Event::Stop | Event::Kill | Event::Pause(_), _) => None,
        };
        news.into_iter().for_each(|news| self.after(WATCH_DELAY, Due::News(None, news)));
        self.history.trouble.push((self.now, self.cluster.is_troubled()));
    }

    fn trouble_server(&mut self, index: usize, event: Event) {
        let server = self.servers[index].as_mut().unwrap();
        match event {
            Event::Pause(length) => {
                server.paused_until = server.paused_until.max(self.now + length)
            }
            // One that is paused does not get to it, and is killed.
            Event::Stop if server.paused_until <= self.now => {
                server.stop(&mut self.programs[index], self.now);
                self.after(STOP_GRACE, Due::End(self.programs[index].mark));
            }
            _ => self.end_server(index),
        }
    }

    fn end_server(&mut self, index: usize) {
        (self.servers[index], self.programs[index].is_loaded) = (None, false);
    }

    fn step_server(&mut self, index: usize) {
        let (Some(server), mark) = (&mut self.servers[index], self.programs[index].mark) else {
            return;
        };
        for output in server.step(&mut self.programs[index], self.now) {
            match output {
                Output::InPod(pod, frame) => self.leave(pod.0 as usize - 1, frame),
                Output::FromNode(server, name) => self.ask_from_node(mark, server, name),
            }
        }
    }

    fn ask_from_node(&mut self, mark: u32, server: SocketAddr, name: Name) {
        self.note(|| format!("the node asks for {name:?}"));
        let (packet, sent) = (
            messages::query(&name.to_wire(), RecordType::A, 0, Default::default()),
            time(self.now),
        );
        let (query, ttl) = (Query::parse(&packet).unwrap(), self.schedule.ttl);
        let news = |content: Option<Content>| {
            let answer =
                content.map(|it| messages::parse(&query, &messages::reply(&query, it, ttl, 1)));
            Due::News(Some(mark), News::Answer(name, sent, answer))
        };
        let from = SocketAddr::from(([203, 0, 113, 1], self.queued as u16));
        match (!self.is_node_blocked)
            .then(|| self.cluster.ask(from, server, name, RecordType::A, self.now))
        {
            Some(Response::After(delay, content)) if delay < PROBE_PATIENCE => {
                self.after(delay, news(Some(content)))
            }
            _ => self.after(PROBE_PATIENCE, news(None)),
        }
    }

    fn client(&self, question: usize) -> (Client, PodIndex) {
        let pod = self.schedule.lookups[self.questions[question].lookup].pod;
        (self.schedule.clients[pod], pod)
    }

    fn send(&mut self, index: usize) {
        let ((client, pod), question) = (self.client(index), &mut self.questions[index]);
        let (lookup, from) =
            (self.schedule.lookups[question.lookup], client.socket(pod, question.lookup));
        question.attempts += 1;
        let (attempt, payload) =
            (question.attempts, client.query(lookup.name, question.record_type, question.lookup));
        if attempt == 1 {
            self.waiting.push(index);
        }
        let to = if client == Client::HasSecondServer && attempt == 2 {
            self.history.asked_second_server.push((self.now, pod));
            Some(SECOND_SERVER)
        } else {
            self.cluster.first_hop(from)
        };
        let Some(to) = to else { return self.fail_attempt(index) };
        let flow = Flow::new(serial(pod), from, to, &payload);
        self.questions[index].flows.push(flow);
        *self.owed.entry(flow).or_default() += 1;
        self.doomed.extend((lookup.is_lost && attempt == 1).then_some((flow, self.now)));
        self.after(client.patience(), Due::TimeOut { question: index, attempt });
        self.leave(pod, Frame { mark: client.mark(), ..Frame::new(from, to, payload) });
    }

    fn fail_attempt(&mut self, question: usize) {
        if self.questions[question].attempts < self.client(question).0.attempts() {
            self.send(question);
        } else {
            self.waiting.retain(|&it| it != question);
        }
    }

    fn leave(&mut self, pod: PodIndex, frame: Frame) {
        let is_own_reply = frame.signature.is_some() && frame.payload[2] & 0x80 != 0;
        let flow = Flow::new(serial(pod), frame.from, frame.to, &frame.payload);
        let rings = Vec::from_iter(self.programs.iter().map(|it| it.ring.len()));
        let fate = program::leave(&mut self.programs, serial(pod), frame, time(self.now));
        for (index, before) in rings.into_iter().enumerate() {
            let is_stalled =
                self.servers[index].as_ref().is_some_and(|it| it.paused_until > self.now);
            if is_stalled
                && self.programs[index]
                    .ring
                    .range(before..)
                    .any(|it| it.0.kind == ReportKind::HandedOver)
            {
                for question in self.waiting_for(flow) {
                    self.history.outcomes[question].met_stalled_server = true;
                }
            }
        }
        match fate {
            Fate::Left(frame) => self.route(pod, frame),
            Fate::Arrived(frame) if is_own_reply => {
                let is_own_data =
                    Content::read(&frame.payload).0.address == Some(cluster::OWN_ADDRESS);
                self.deliver(
                    pod,
                    frame,
                    if is_own_data { Origin::OwnData } else { Origin::Retry },
                    self.now,
                );
            }
            Fate::Arrived(frame) => self.deliver(pod, frame, Origin::Kernel, self.now),
            Fate::Dropped => {}
        }
    }

    /// A query has left the pod.
    fn route(&mut self, pod: PodIndex, frame: Frame) {
        let (query, now) = (Query::parse(&frame.payload).unwrap(), self.now);
        let (Frame { from, to, signature, .. }, name) = (frame.clone(), Name::of(query.name()));
        self.note(|| {
            format!(
                "pod {pod} sends {name:?} {} from {} to {to} {signature:?}",
                query.record_type,
                from.port()
            )
        });
        if to != SECOND_SERVER {
            self.history.queries_left.push(now);
            if !self.cluster.may_get(to) {
                self.history
                    .misrouted_packets
                    .push(format!("at {now}, a packet of pod {pod} went to {to}"));
            }
        }
        let is_doomed =
            self.doomed.contains(&(Flow::new(serial(pod), from, to, &frame.payload), now));
        if is_doomed || self.egress[pod] == Egress::Denied {
            return;
        }
        let cause = Cause { is_retry: signature == Some(Signature::Retry), left: now };
        let reply = |content: Content| {
            let copies = if name == Name::Large { 100 } else { 1 };
            let mut reply =
                Frame::new(to, from, messages::reply(&query, content, self.schedule.ttl, copies));
            if let Some(missing @ 1..) = reply.payload.len().checked_sub(FRAGMENT_SIZE) {
                reply.payload.truncate(FRAGMENT_SIZE);
                reply.shape = Shape::FirstFragment(missing);
            }
            Due::Arrive(pod, reply, cause)
        };
        let (delay, due) = match self.cluster.ask(from, to, name, query.record_type, now) {
            Response::After(delay, content) => (delay, reply(content)),
            _ if self.egress[pod] == Egress::Proxied => {
                (PROXY_PATIENCE, reply(Content::empty(Rcode::REFUSED)))
            }
            Response::Later(replica, content) => {
                return self.held.push(Held { replica, reply: reply(content) });
            }
            Response::Refused => {
                (1, Due::Arrive(pod, Frame { shape: Shape::IcmpError, ..frame.clone() }, cause))
            }
            Response::Lost => return,
        };
        self.after(delay, due);
    }

    fn describe(&self, pod: PodIndex, frame: &Frame, origin: Origin) -> Reply {
        let (content, ttl) = Content::read(&frame.payload);
        let question = &frame.payload[12..];
        let (name, rest) = question.split_at(question.iter().position(|&it| it == 0).unwrap() + 1);
        let name = Name::of(crate::wire::Name::from_wire(name).view());
        Reply {
            at: self.now,
            pod,
            name,
            record_type: RecordType(rest[1].into()),
            content,
            ttl,
            origin,
        }
    }

    fn arrive(&mut self, pod: PodIndex, frame: Frame, cause: Cause) {
        let origin = if cause.is_retry { Origin::Retry } else { Origin::Network };
        if frame.shape != Shape::IcmpError && frame.from != SECOND_SERVER {
            let reply = self.describe(pod, &frame, origin);
            self.note(|| format!("the cluster gives port {}: {reply:?}", frame.to.port()));
            self.history.from_cluster.extend(reply.content.rcode.is_conclusive().then_some(reply));
        }
        let Fate::Arrived(frame) =
            program::arrive(&mut self.programs, serial(pod), frame, time(self.now))
        else {
            return;
        };
        if origin == Origin::Retry {
            self.history
                .stray_packets
                .push(format!("at {}, pod {pod} got what was for our retry: {frame:?}", self.now));
        } else if frame.shape == Shape::IcmpError {
            let flow = Flow::new(serial(pod), frame.from, frame.to, &frame.payload);
            self.waiting_for(flow).into_iter().for_each(|question| self.fail_attempt(question));
        } else {
            self.deliver(pod, frame, Origin::Network, cause.left);
        }
    }

    fn waiting_for(&self, flow: Flow) -> Vec<usize> {
        self.waiting
            .iter()
            .copied()
            .filter(|&it| self.questions[it].flows.contains(&flow))
            .collect()
    }

    /// A reply has come to the pod's IP stack, for a query that left at `left`.
    fn deliver(&mut self, pod: PodIndex, frame: Frame, origin: Origin, left: Ms) {
        let (reply, flow) = (
            self.describe(pod, &frame, origin),
            Flow::new(serial(pod), frame.to, frame.from, &frame.payload),
        );
        self.note(|| format!("port {} gets {reply:?}", frame.to.port()));
        let mut stray = |what| self.history.stray_packets.push(format!("{what}: {reply:?}"));
        match self.owed.get_mut(&flow) {
            Some(owed @ 1..) => *owed -= 1,
            _ => stray("a reply too many"),
        }
        if frame.mark != 0 {
            stray("a reply with a mark");
        }
        let waiting = self.waiting_for(flow);
        if waiting.is_empty()
            && !self.schedule.clients[pod].listens_at(frame.to.port())
            && origin != Origin::Network
        {
            let error = Frame { shape: Shape::IcmpError, ..frame };
            if program::leave(&mut self.programs, serial(pod), error, time(self.now))
                != Fate::Dropped
            {
                self.history.stray_packets.push(format!("an ICMP error for our {reply:?}"));
            }
        }
        self.history.replies.push(reply);
        for question in waiting {
            // With one socket and one ID, a client may take the reply to an earlier query. That luck sets no bar for us.
            let is_luck = !self.has_cache && left < self.history.outcomes[question].lookup.at;
            if reply.content.rcode.is_conclusive() && is_luck {
                continue;
            } else if reply.content.rcode.is_conclusive() {
                self.history.outcomes[question].answer = Some((self.now, reply.content));
                self.waiting.retain(|&it| it != question);
            } else {
                self.fail_attempt(question);
            }
        }
    }
}
