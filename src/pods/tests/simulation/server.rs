//! One of our servers: the real core, with a stand-in for the driver and the Corefile.

use std::net::SocketAddr;
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::StdRng;

use super::cluster::{Name, OWN_ADDRESS, PARENT_SERVICE};
use super::schedule::{Ms, PodIndex};
use crate::cache::{Kind, Subject, Subjects};
use crate::chain::Plugin;
use crate::cluster::PolicyChange;
use crate::pods::core::{
    Action, Answered, Arrived, ClusterDns, Core, CoreSettings, EntryRecord, Event, Help, Learned,
    Origin, Parent, ParentReply, ReplySummary, SendOn, Tick,
};
use crate::pods::kernel::Time;
use crate::pods::kernel::entry::Life;
use crate::pods::kernel::frame::Host;
use crate::pods::kernel::layout::{Denial, Flow, PodSerial, Report, ReportKind};
use crate::pods::tests::messages::{self, Content, DOMAIN};
use crate::pods::tests::program::{Frame, Program, Shape, VIEW};
use crate::testing::name;
use crate::wire::{HEADER_SIZE, Query, Rcode, RecordType, StoredAnswer};

pub fn time(ms: Ms) -> Time {
    Time((1_000_000 + ms) * 1_000_000)
}

pub fn serial(pod: PodIndex) -> PodSerial {
    PodSerial(pod as u32 + 1)
}

/// What the watches and the node's own queries bring. It waits while the server is paused.
#[derive(Clone)]
pub enum News {
    Cluster(ClusterDns),
    Policy(String),
    Service(u8),
    /// To a query that left at this time. `None` if it timed out.
    Answer(Name, Time, Option<StoredAnswer>),
}

/// What a server sends.
pub enum Output {
    InPod(PodSerial, Frame),
    FromNode(SocketAddr, Name),
}

pub struct Server {
    core: Core,
    pub news: Vec<News>,
    pub paused_until: Ms,
    pub is_stopping: bool,
    pub next_step: Ms,
    /// As `service_watch` has it: a Service's answers are not kept for a while after a change.
    changed: [Option<Time>; 4],
    last_sweep: Ms,
    output: Vec<Output>,
}

fn subjects(name: Name) -> Subjects {
    name.service()
        .map_or(Subjects::None, |it| Subjects::Few([Subject::new(b"shop", Some(&[it])); 2]))
}

fn parent() -> Parent {
    Parent { view: VIEW, name: Name::Service(PARENT_SERVICE).to_wire() }
}

impl Server {
    pub fn start(
        seed: u64,
        pods: usize,
        cluster: ClusterDns,
        program: &mut Program,
        now: Ms,
    ) -> Self {
        let core = Core::new(
            CoreSettings { cluster_domain: name(DOMAIN), help: Help::AnswersAndRetries },
            StdRng::seed_from_u64(seed),
        );
        let (news, changed, output) = Default::default();
        let mut server = Self {
            core,
            news,
            paused_until: 0,
            is_stopping: false,
            next_step: now,
            changed,
            last_sweep: now,
            output,
        };
        let mut on = |event| server.on(event, program, time(now));
        for pod in 0..pods {
            on(Event::PodAdded { pod: serial(pod), missed_replies: 0 });
            on(Event::PodIdentified { pod: serial(pod), namespace: pod.to_string() });
        }
        on(Event::Reloaded { capacity: 4096, watches_policies: true });
        on(Event::ClusterChanged(cluster));
        server
    }

    pub fn stop(&mut self, program: &mut Program, now: Ms) {
        self.is_stopping = true;
        self.on(Event::Stopping, program, time(now));
    }

    /// One turn of the driver's loop.
    pub fn step(&mut self, program: &mut Program, now_ms: Ms) -> Vec<Output> {
        let now = time(now_ms);
        std::mem::take(&mut self.news).into_iter().for_each(|news| self.hear(news, program, now));
        program.is_urgent = false;
        while let Some((report, frame)) = program.ring.pop_front() {
            self.handle(&report, &frame, program, now);
        }
        let counts =
            program.pods.iter().map(|(&pod, it)| (pod, it.missed_replies)).filter(|it| it.1 > 0);
        for (pod, count) in Vec::from_iter(counts) {
            self.on(Event::RepliesMissed { pod, count }, program, now);
        }
        self.on(Event::Tick(Tick { seen_until: now, answered: program.answered }), program, now);
        if now_ms >= self.last_sweep + 1000 {
            self.last_sweep = now_ms;
            self.sweep(&|_| false, program, now);
        }
        self.next_step = now_ms + if self.core.queries().is_waiting() { 20 } else { 50 };
        std::mem::take(&mut self.output)
    }

    fn sweep(
        &mut self,
        is_outdated: &dyn Fn(&EntryRecord) -> bool,
        program: &mut Program,
        now: Time,
    ) {
        self.on(
            Event::Sweep { slots: 0..self.core.entries().slot_count(), is_outdated },
            program,
            now,
        );
    }

    fn may_keep(&self, name: Name, now: Time) -> bool {
        let changed = name.service().and_then(|it| self.changed[usize::from(it)]);
        changed.is_none_or(|it| now.since(it) > Duration::from_secs(32))
    }

    fn hear(&mut self, news: News, program: &mut Program, now: Time) {
        match news {
            News::Cluster(cluster) => self.on(Event::ClusterChanged(cluster), program, now),
            News::Policy(namespace) => {
                self.on(Event::PolicyChanged(PolicyChange::Namespace(namespace)), program, now)
            }
            News::Service(index) => {
                self.changed[usize::from(index)] = Some(now);
                let changed = subjects(Name::Service(index));
                self.on(Event::SweepParents(&|_, it| it == changed), program, now);
                self.sweep(&|it| it.subjects == changed, program, now);
            }
            News::Answer(Name::Domain, sent, answer) => {
                if answer.is_some_and(|it| it.view().rcode.is_conclusive()) {
                    self.on(Event::ProbeAnswered { sent }, program, now);
                }
            }
            News::Answer(name, sent, answer) => {
                let reply = match answer.as_ref().map(StoredAnswer::view) {
                    Some(answer) if answer.rcode == Rcode::NXDOMAIN && self.may_keep(name, now) => {
                        let denial = Denial::new(
                            parent().name.view(),
                            answer,
                            sent,
                            answer.least_ttl().unwrap(),
                        );
                        let denial = Denial { generation: program.generation, ..denial.unwrap() };
                        ParentReply::Denied(denial.into(), subjects(name))
                    }
                    Some(answer) if answer.rcode == Rcode::NXDOMAIN => ParentReply::NotKept,
                    Some(answer) if answer.rcode == Rcode::NOERROR => ParentReply::Exists,
                    _ => ParentReply::Failed,
                };
                self.on(Event::ParentAnswered(parent(), reply), program, now);
            }
        }
    }

    fn handle(&mut self, report: &Report, frame: &Frame, program: &mut Program, now: Time) {
        let origin = |client, server| {
            let [client, server] =
                [client, server].map(|address| Host { hardware: [0; 6], address });
            Origin::new(report, true, client, server)
        };
        let Frame { from, to, ref payload, .. } = *frame;
        match report.kind {
            ReportKind::AskedElsewhere => {}
            ReportKind::Passed => {
                let query = &Query::parse(payload).unwrap();
                self.on(Event::Passed { origin: origin(from, to), query }, program, now);
            }
            ReportKind::HandedOver => {
                let (origin, query) = (origin(from, to), Query::parse(payload).unwrap());
                let event = match Name::of(query.name()) {
                    Name::Own => {
                        let reply = messages::reply(&query, Content::of(OWN_ADDRESS), 30, 1);
                        Event::OwnReply { origin, reply, was_sent_on: false }
                    }
                    _ => Event::SendOn { origin, query: payload, reason: SendOn::NotOurs },
                };
                self.on(event, program, now);
            }
            ReportKind::Arrived => {
                let missing =
                    if let Shape::FirstFragment(missing) = frame.shape { missing } else { 0 };
                let Report { pod, time, missed_replies, is_from_network, .. } = *report;
                let (flow, size) = (Flow::new(pod, to, from, payload), payload.len() + missing);
                self.on(
                    Event::Arrived(Arrived {
                        flow,
                        time,
                        missed_replies,
                        is_from_network,
                        payload,
                        size,
                    }),
                    program,
                    now,
                );
            }
            ReportKind::Replayed | ReportKind::Denied => {
                if report.kind == ReportKind::Denied {
                    self.on(Event::ShortcutUsed(vec![parent()]), program, now);
                }
                if report.is_stale {
                    let name_end = HEADER_SIZE
                        + payload[HEADER_SIZE..].iter().position(|&it| it == 0).unwrap()
                        + 1;
                    let name = crate::wire::Name::from_wire(&payload[HEADER_SIZE..name_end]);
                    let query = &messages::query(&name, RecordType::A, 0, Default::default());
                    self.on(Event::GaveExpired { origin: origin(to, from), query }, program, now);
                }
            }
        }
    }

    fn on(&mut self, event: Event<'_>, program: &mut Program, now: Time) {
        let mut actions = Vec::new();
        self.core.on(event, now, &mut actions);
        for action in actions {
            match action {
                Action::Kernel(change) => self
                    .output
                    .extend(program.apply(change).map(|(pod, it)| Output::InPod(pod, it))),
                Action::Answered(answered) => self.learn(&answered, program, now),
                Action::Probe(server) => self.output.push(Output::FromNode(server, Name::Domain)),
                Action::AskParent(server, parent) => {
                    self.output.push(Output::FromNode(server, Name::of(parent.name.view())))
                }
                Action::Vacated(..) | Action::Unanswered { .. } | Action::AccessSettled(_) => {}
            }
        }
    }

    fn learn(&mut self, answered: &Answered, program: &mut Program, now: Time) {
        let Answered { origin, time, written, .. } = *answered;
        let query = &Query::parse(&answered.query).unwrap();
        let (name, answer) =
            (Name::of(query.name()), answered.answer.as_ref().map(StoredAnswer::view));
        let Some(ttl) = answer.filter(|it| it.rcode.is_conclusive()).and_then(|it| it.least_ttl())
        else {
            return;
        };
        let entry =
            answered.message.as_deref().filter(|_| self.may_keep(name, now)).map(|message| {
                Learned {
                    message,
                    time,
                    life: Life {
                        lasts: Duration::from_secs(ttl.into()),
                        ttl: Some(ttl),
                        rotates: true,
                    },
                    is_from_cluster: true,
                    depends_on_our_data: false,
                    subjects: subjects(name),
                    summary: ReplySummary {
                        written,
                        plugin: Plugin::NONE,
                        cached: Some(Kind::Success),
                        plan: 0,
                    },
                    is_logged: false,
                }
            });
        self.on(Event::Learned { origin, query, entry }, program, now);
        if name.is_in_search_list() && written.rcode == Rcode::NXDOMAIN {
            self.on(Event::DeniedBelow(vec![parent()]), program, now);
        }
    }
}
