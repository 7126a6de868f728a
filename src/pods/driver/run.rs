//! The driver's loop: commands, reports, a tick and a step of the sweep, in turn.

use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::yield_now;
use tokio::time::sleep;
use tracing::{info, warn};

use super::command::Command;
use super::observe;
use super::state::{PodDriver, Waiter};
use crate::pods::core::{Action, Event, Tick};
use crate::pods::kernel::layout::Signature;
use crate::pods::kernel::{Change, Time};
use crate::pods::routing::{Addresses, Views};

const IDLE_PAUSE: Duration = Duration::from_millis(50);
const BUSY_PAUSE: Duration = Duration::from_millis(10);
/// With this many reports between two ticks, the driver polls, and replies no longer wake it.
const BUSY_REPORTS: usize = 6;
/// The most reports or commands that are handled before the tick and other tasks get a turn.
const BATCH: usize = 128;
/// How long a stop waits for a query that the program was handing over just as the heartbeat ended.
const HANDOVER_GRACE: Duration = Duration::from_millis(20);
/// Leaves room for the entries of local names, even if no block has a `cache`.
const MIN_CAPACITY: usize = 4096;

impl PodDriver {
    /// Returns after [`Command::End`].
    pub async fn run(mut self, ring: AsyncFd<OwnedFd>, mut commands: UnboundedReceiver<Command>) {
        let (mut inbox, mut last_tick) = (Vec::new(), Time::default());
        let (mut lately, mut is_busy) = (0, false);
        loop {
            inbox.extend(std::iter::from_fn(|| commands.try_recv().ok()).take(BATCH));
            for command in inbox.drain(..) {
                if let Command::End(ended) = command {
                    self.on(Event::Stopping);
                    return drop(ended);
                }
                self.guarded(|driver| driver.obey(command));
            }
            let count = self.read_reports();
            lately += count;
            is_busy |= lately >= BUSY_REPORTS;
            if Time::now().since(last_tick) >= BUSY_PAUSE {
                (last_tick, is_busy) = (Time::now(), std::mem::take(&mut lately) >= BUSY_REPORTS);
                self.tick();
            }
            self.release_waiters();
            let is_sweeping = self.sweep();

            let shared = self.kernel.shared();
            let was_asleep = shared.is_asleep.swap((!is_busy).into(), Relaxed) != 0;
            // A reply that came just before `is_asleep` was set woke nobody, so the first pause is a short one.
            let is_idle = !is_busy
                && was_asleep
                && !self.core.queries().is_waiting()
                && self.waiters.is_empty();
            if count == BATCH || is_sweeping {
                yield_now().await;
                continue;
            }
            tokio::select! {
                biased;
                Ok(mut ready) = ring.readable() => ready.clear_ready(),
                _ = commands.recv_many(&mut inbox, BATCH) => {}
                () = sleep(if is_idle { IDLE_PAUSE } else { BUSY_PAUSE }) => {}
            }
        }
    }

    /// Catches a panic, so that a bug that one packet triggers does not stop the driver. The panic hook reports it.
    fn guarded(&mut self, work: impl FnOnce(&mut Self)) {
        let _ = catch_unwind(AssertUnwindSafe(|| work(self)));
    }

    /// Handles up to a batch of reports, and returns how many there were.
    fn read_reports(&mut self) -> usize {
        let (mut frame, mut count) = (std::mem::take(&mut self.frame), 0);
        while count < BATCH {
            let before = Time::now();
            let Some(report) = self.kernel.next_report(&mut frame) else {
                self.seen_until = before;
                break;
            };
            (self.seen_until, count) = (report.time, count + 1);
            self.guarded(|driver| driver.handle_report(&report, &frame));
        }
        self.frame = frame;
        count
    }

    fn tick(&mut self) {
        let shared = self.kernel.shared();
        let missed_replies = shared.missed_replies.load(Relaxed);
        if std::mem::replace(&mut self.missed_replies, missed_replies) != missed_replies {
            for pod in Vec::from_iter(self.interfaces.keys().copied()) {
                let count = shared.pods[pod.slot()].missed_replies.load(Relaxed);
                self.on(Event::RepliesMissed { pod, count });
            }
        }
        self.on(Event::OwnDataChanged(shared.generation.load(Relaxed)));
        let answered = Time(shared.answered_ns.load(Relaxed));
        self.on(Event::Tick(Tick { seen_until: self.seen_until, answered }));
        let counts = self.core.queries().counts();
        match (std::mem::replace(&mut self.figures.is_outage, counts.is_outage), counts.is_outage) {
            (false, true) if self.only_observes() => warn!("the cluster's DNS answers no pod"),
            (false, true) => {
                warn!(
                    "the cluster's DNS answers no pod, so pods get their expired answers until it does"
                )
            }
            // A pause of the server, or a new policy, also ends an outage, so CoreDNS may still be down.
            (true, false) => info!("the cluster's DNS no longer counts as down"),
            _ => {}
        }
        if let Some(forwarder) = self.views.cluster_forwarder() {
            self.prober.survey_if_due(forwarder, counts);
        }
    }

    fn release_waiters(&mut self) {
        for (_, waiter) in self.waiters.extract_if(.., |(time, _)| *time <= self.seen_until) {
            // The waiter may have timed out.
            match waiter {
                Waiter::Thread(sender) => _ = sender.try_send(()),
                Waiter::Task(sender) => _ = sender.send(()),
            }
        }
    }

    pub(super) fn on(&mut self, event: Event<'_>) {
        let mut actions = std::mem::take(&mut self.actions);
        self.core.on(event, Time::now(), &mut actions);
        // Changes to the kernel go first, since what the other actions set off may depend on them.
        let mut others = Vec::new();
        for action in actions.drain(..) {
            match action {
                Action::Kernel(change) => {
                    let is_ours = matches!(&change, Change::Send(it) if it.signature == Some(Signature::Retry));
                    self.figures.queries_as_pods += u64::from(is_ours);
                    self.kernel.apply(change);
                }
                Action::Vacated(slot, record) => _ = self.count_hits(slot, Some(&record)),
                other => others.push(other),
            }
        }
        self.actions = actions;
        others.into_iter().for_each(|action| self.act(action));
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Kernel(_) | Action::Vacated(..) => unreachable!("`on` has carried these out"),
            Action::Answered(answered) => {
                self.count_answer(&answered);
                self.note_answer(&answered);
            }
            Action::Unanswered { origin, query } => {
                self.count_loss(&origin);
                observe::unanswered(&origin, &query);
            }
            Action::Probe(server) => self.prober.probe(server),
            Action::AskParent(server, parent) => {
                self.prober.ask_parent(
                    server,
                    parent,
                    self.kernel.shared().generation.load(Relaxed),
                );
            }
            Action::AccessSettled(owner) => self.resume(|it| it == owner),
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Route { views, addresses } => self.route(views, addresses),
            Command::FromAttacher(message, socket) => self.hear_attacher(message, socket),
            Command::PolicyChanged(change) => self.on(Event::PolicyChanged(change)),
            Command::ServicesUnknown => self.on(Event::ServicesUnknown),
            Command::Sweep(job) => self.start_job(job),
            Command::CatchUp(done) => self.waiters.push((Time::now(), Waiter::Thread(done))),
            Command::FindPod(pod, reply) => _ = reply.try_send(self.find_pod(pod)),
            Command::FindDenial(parents, reply) => {
                let left = |it| self.core.denial_left(it, Time::now());
                let _ = reply
                    .try_send(parents.iter().find_map(|it| Some((it.name.clone(), left(it)?))));
            }
            Command::AskAsPods(reply) => {
                self.on(Event::AskAsPods);
                let _ = reply.send(self.core.queries().has_seen_query());
            }
            Command::StopTaking(done) => {
                self.on(Event::Stopping);
                self.handed_over.is_stopping = true;
                self.resume(|_| true);
                self.waiters.push((Time::now() + HANDOVER_GRACE, Waiter::Task(done)));
            }
            Command::End(_) => unreachable!("`run` has returned"),
            Command::Slow(waiting) => self.race_with_cluster(&waiting),
            Command::Resolved { waiting, reply, was_sent_on } => {
                self.finish_waiting(&waiting, reply, was_sent_on);
            }
            Command::ProbeAnswered { sent } => self.on(Event::ProbeAnswered { sent }),
            Command::ParentAnswered { parent, asked, answer } => {
                let reply = self.judge_parent(&parent, asked, answer.as_ref());
                self.on(Event::ParentAnswered(parent, reply));
            }
        }
    }

    fn route(&mut self, views: Option<Arc<Views>>, Addresses { servers, cluster }: Addresses) {
        if let Some(views) = views {
            let rooms = views
                .pipeline
                .caches()
                .map(|it| it.settings.success.capacity + it.settings.denial.capacity);
            self.on(Event::Reloaded {
                // Doubled, since pods hold copies of the same answers, and one pod may fill only half of the room.
                capacity: MIN_CAPACITY.max(2 * rooms.max().unwrap_or(0)),
                watches_policies: views.pipeline.service_watch().is_some(),
            });
            self.figures.names_trouble = self.kernel.set_names(views.names.clone()).err();
            let old = std::mem::replace(&mut self.views, views);
            // Dropping the old views may free the old configuration's tables, which is slow.
            tokio::task::spawn_blocking(move || drop(old));
        }
        self.set_cluster_metrics(&cluster.addresses);
        self.resolvers.note_known_servers(servers.keys().copied());
        self.figures.cluster = cluster.clone();
        self.on(Event::ClusterChanged(cluster));
        self.figures.servers_trouble = self.kernel.set_servers(servers).err();
        self.figures.is_routed = true;
        self.publish();
    }
}
