//! Turns the program's reports into the core's events.

use super::observe;
use super::state::PodDriver;
use crate::pods::core::{Arrived, Event, Origin};
use crate::pods::kernel::frame::Datagram;
use crate::pods::kernel::layout::{Flow, ID_SIZE, Report, ReportKind};
use crate::pods::routing::View;
use crate::wire::{HEADER_SIZE, Lookup, Query};

impl PodDriver {
    pub(super) fn handle_report(&mut self, report: &Report, frame: &[u8]) {
        let Some(datagram) = Datagram::parse(frame) else { return };
        let Datagram { from, to, payload, size, .. } = datagram;
        let view = self.views.get(report.view).cloned();
        let is_intercepted = view.as_ref().is_some_and(|it| it.is_intercepted);
        let origin = |client, server| Origin::new(report, is_intercepted, client, server);
        match (report.kind, view) {
            (ReportKind::AskedElsewhere, _) => self.note_other_server(&origin(from, to), payload),
            (ReportKind::Passed, Some(view)) => {
                Query::parse(payload).inspect(|it| self.note_passed(&view, origin(from, to), it));
            }
            (ReportKind::HandedOver | ReportKind::Replayed | ReportKind::Denied, view)
                if self.only_observes() =>
            {
                if let Some((view, query)) = view.zip(Query::parse(payload)) {
                    self.forecast(report, &view, origin(from, to), &query);
                }
            }
            (ReportKind::HandedOver, view) => self.serve(view, origin(from, to), payload),
            // A reply with a wrong checksum is ignored, since the pod's kernel drops it.
            (ReportKind::Arrived, _) if !datagram.is_whole() || datagram.has_right_checksum() => {
                self.figures.has_seen_reply = true;
                self.on(Event::Arrived(Arrived {
                    flow: Flow::new(report.pod, to.address, from.address, payload),
                    time: report.time,
                    missed_replies: report.missed_replies,
                    is_from_network: report.is_from_network,
                    payload,
                    size,
                }));
            }
            (ReportKind::Replayed, _) => self.note_replay(report, origin(to, from), payload),
            (ReportKind::Denied, Some(view)) => {
                self.note_denial(&view, report, origin(to, from), payload)
            }
            _ => {}
        }
    }

    pub(super) fn note_passed(&mut self, view: &View, origin: Origin, query: &Query<'_>) {
        observe::passed(view, &origin, query);
        self.on(Event::Passed { origin, query });
    }

    fn note_replay(&mut self, report: &Report, origin: Origin, reply: &[u8]) {
        self.figures.replays += 1;
        // The slot may have gone to another entry meanwhile.
        let Some(record) = self.core.entries().get(report.slot) else { return };
        let Some(question) = Query::parse(&record.query).map(|it| it.question_bytes()) else {
            return;
        };
        let Some(spelled) = reply.get(HEADER_SIZE..HEADER_SIZE + question.len()) else { return };
        if record.owner != origin.owner() || !spelled.eq_ignore_ascii_case(question) {
            return;
        }
        let mut query = record.query.to_vec();
        query[..ID_SIZE].copy_from_slice(&reply[..ID_SIZE]);
        query[HEADER_SIZE..][..spelled.len()].copy_from_slice(spelled);
        observe::replayed(&self.views, record, report, &origin, &query, reply);
        self.on(Event::Used(report.slot));
        if report.is_stale {
            self.on(Event::GaveExpired { origin, query: &query });
        }
    }

    fn note_denial(&mut self, view: &View, report: &Report, origin: Origin, reply: &[u8]) {
        let Some(packet) = observe::query_of_denial(reply) else { return };
        let Some(query) = Query::parse(&packet) else { return };
        let Some(plan) = view.plan_for(&Lookup::of(&query)) else { return };
        observe::denied(plan, report, &origin, &query, reply);
        if report.is_stale {
            self.on(Event::GaveExpired { origin, query: &packet });
        }
        self.on(Event::ShortcutUsed(plan.parents(origin.view.id, query.name())));
    }
}
