//! With `--observe-only`, every query leaves the pod, and the server works out which of them it could have saved.
//!
//! Entries and denials are kept exactly as if they were given. The reply to a query that they would have answered is
//! not kept, since no such reply would have come.

use super::observe;
use super::state::PodDriver;
use crate::chain::{self, DryRun, Step};
use crate::pods::core::{Event, Help, Origin};
use crate::pods::kernel::layout::{Report, ReportKind};
use crate::pods::routing::View;
use crate::pods::status::QueryCounts;
use crate::wire::{Lookup, Query};

impl PodDriver {
    pub(super) fn only_observes(&self) -> bool {
        self.core.queries().help() == Help::Nothing
    }

    /// Handles a query that the program would have answered or handed over. The program has counted the first kind
    /// already.
    pub(super) fn forecast(
        &mut self,
        report: &Report,
        view: &View,
        mut origin: Origin,
        query: &Query<'_>,
    ) {
        origin.is_avoidable = true;
        match report.kind {
            ReportKind::Replayed => self.on(Event::Used(report.slot)),
            ReportKind::Denied => {
                let plan = view.plan_for(&Lookup::of(query));
                let parents = plan.map(|it| it.parents(origin.view.id, query.name()));
                self.on(Event::ShortcutUsed(parents.unwrap_or_default()));
            }
            _ => {
                origin.is_avoidable = would_serve(view, &origin, query);
                let avoidable = origin.is_avoidable.into();
                self.count(origin.pod, QueryCounts { avoidable, ..Default::default() });
            }
        }
        self.note_passed(view, origin, query);
    }
}

/// Whether local data, or another upstream, would answer in place of the cluster's DNS.
fn would_serve(view: &View, origin: &Origin, query: &Query<'_>) -> bool {
    let (lookup, arrival, run) =
        (Lookup::of(query), observe::arrival(origin, origin.time), DryRun::default());
    view.plan_for(&lookup).is_some_and(|plan| {
        let chain = chain::Driver::new(&view.router.routes, &plan.route, &arrival);
        plan.forwards_elsewhere(lookup.name)
            || !matches!(chain.without_cache().dry(&run).next(&lookup), Step::Wait(_))
    })
}
