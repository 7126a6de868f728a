//! Runs a lookup through a block's directives, synchronously until one of them has to wait.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::BoxFuture;

use super::{Arrival, Plugin, Reply, Resolution, Route, Routes, Stage, Trace};
use crate::cache::Cache;
use crate::wire::{Answer, Flags, Lookup, OptionCode, Rcode, RecordType, Sections};

/// How deeply inner lookups may nest, as along a CNAME chain.
const MAX_DEPTH: u8 = 8;

/// What has become of a lookup.
pub enum Step {
    Reply(Reply),
    /// The client gets nothing.
    Drop,
    /// Nothing is sent upstream until this is polled. From then on it must be run to its end.
    Wait(BoxFuture<'static, Reply>),
}

impl Step {
    /// Edits the reply, now or when it comes.
    #[inline]
    pub fn map(self, edit: impl FnOnce(Reply) -> Reply + Send + 'static) -> Self {
        match self {
            Self::Reply(reply) => Self::Reply(edit(reply)),
            Self::Drop => Self::Drop,
            Self::Wait(reply) => Self::Wait(Box::pin(async move { edit(reply.await) })),
        }
    }
}

/// Awaits `reply`, or returns SERVFAIL at `deadline`. It runs on in a task, since other queries may depend on it.
pub async fn within(deadline: Instant, reply: BoxFuture<'static, Reply>, plugin: Plugin) -> Reply {
    match tokio::time::timeout_at(deadline.into(), tokio::spawn(reply)).await {
        Ok(Ok(reply)) => reply,
        _ => Reply::empty(Rcode::SERVFAIL, plugin),
    }
}

/// A run that asks no upstream and stores nothing. Where it would ask, it gives a [`Step::Wait`] that never ends.
#[derive(Default)]
pub struct DryRun {
    /// Whether the run counts in metrics and the error log, because its reply goes to a real client.
    pub is_counted: bool,
    /// If present, handlers say in it what they do.
    pub trace: Option<RefCell<Trace>>,
    /// Set if the lookup that needs an upstream is an inner one.
    pub follows_alias: Cell<bool>,
}

/// A handler's place in a query: what comes after it, and who asks.
#[derive(Clone, Copy)]
pub struct Driver<'a> {
    pub arrival: &'a Arrival,
    pub route: &'a Arc<Route>,
    /// The directive that is being run.
    pub plugin: Plugin,
    /// Where an upstream's answer to this lookup is kept.
    pub cache: Option<&'a Arc<Cache>>,
    routes: &'a Arc<Routes>,
    rest: &'a [Stage],
    depth: u8,
    dry_run: Option<&'a DryRun>,
    uses_cache: bool,
}

impl<'a> Driver<'a> {
    /// Makes a driver positioned before the first directive of `route`, which is one of `routes`.
    #[inline]
    pub fn new(routes: &'a Arc<Routes>, route: &'a Arc<Route>, arrival: &'a Arrival) -> Self {
        let (rest, plugin) = (&route.chain.stages[..], Plugin::NONE);
        Self {
            arrival,
            route,
            plugin,
            cache: None,
            routes,
            rest,
            depth: 0,
            dry_run: None,
            uses_cache: true,
        }
    }

    pub fn dry(self, run: &'a DryRun) -> Self {
        Self { dry_run: Some(run), ..self }
    }

    #[inline]
    pub fn is_dry(&self) -> bool {
        self.dry_run.is_some()
    }

    pub fn without_cache(self) -> Self {
        Self { uses_cache: false, ..self }
    }

    #[inline]
    pub fn uses_cache(&self) -> bool {
        self.uses_cache
    }

    /// In a dry run, takes the place of asking an upstream: returns a wait that never ends.
    #[cold]
    pub fn withhold(&self) -> Step {
        self.dry_run.inspect(|run| run.follows_alias.set(self.depth > 0));
        Step::Wait(Box::pin(std::future::pending()))
    }

    pub fn with_cache(self, cache: &'a Arc<Cache>) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// Passes the lookup to the directives after this one.
    #[inline]
    pub fn next(&self, lookup: &Lookup<'_>) -> Step {
        let mut rest = self.rest;
        while let [Stage { plugin, handler }, later @ ..] = rest {
            rest = later;
            if lookup.is_ordinary() || handler.sees_unusual_lookups() {
                return handler.handle(lookup, &Self { rest, plugin: *plugin, ..*self });
            }
        }
        self.unanswered(lookup)
    }

    #[cold]
    fn unanswered(&self, lookup: &Lookup<'_>) -> Step {
        // A dry run without a trace is for the transparent cache, where an unanswered query goes on to CoreDNS.
        if self.depth == 0 && self.dry_run.is_some_and(|run| run.trace.is_none()) {
            return self.withhold();
        }
        let (rcode, resolution, reason) = if lookup.is_ordinary() {
            self.log_error(lookup, &"no directive in the block answers for this name");
            let reason = "no source holds or owns the name, and no `forward` takes it";
            (Rcode::SERVFAIL, Resolution::Failed, reason)
        } else {
            let reason = "zone transfers and classes other than IN are not served";
            (Rcode::REFUSED, Resolution::Refused, reason)
        };
        self.explain(|trace| trace.conclude(resolution, reason));
        Step::Reply(Reply::empty(rcode, Plugin::NONE))
    }

    /// An inner lookup. It starts at the top of the same listener, and may land in another block.
    pub fn ask(&self, lookup: &Lookup<'_>) -> Step {
        if self.depth == MAX_DEPTH {
            return self
                .fail(lookup, &format!("lookups go more than {MAX_DEPTH} deep; is there a loop?"));
        }
        let step = self.routes.find(lookup).map(|route| {
            let (rest, plugin) = (&route.chain.stages[..], Plugin::NONE);
            Driver { route, rest, plugin, cache: None, depth: self.depth + 1, ..*self }.next(lookup)
        });
        match step {
            None | Some(Step::Drop) => self.empty(Rcode::REFUSED),
            Some(step) => step,
        }
    }

    /// Completes `sections`, whose answer ends in a CNAME, by an inner lookup of the target, and puts them in `reply`.
    pub fn follow_alias(
        &self,
        lookup: &Lookup<'_>,
        mut reply: Reply,
        mut sections: Sections,
    ) -> Step {
        let (name, target) = (lookup.name.to_name(), sections.last_name(lookup.name));
        let asked = lookup.record_type;
        self.ask(&Lookup { name: target.view(), ..*lookup }).map(move |found| {
            let Sections { answer, mut authority, .. } = found.sections(target.view());
            sections.answer.extend(answer);
            // A negative answer is about the chain's last name, and so is its SOA record (RFC 2308 section 2, RFC
            // 6604).
            if found.rcode.is_conclusive() && !found.answer().has_type(asked) {
                authority.retain(|record| record.record_type == RecordType::SOA);
                (sections.authority, sections.additional) = (authority, Vec::new());
            }
            // If nobody here serves the target, the client's resolver can look for it.
            if matches!(found.rcode, Rcode::NXDOMAIN | Rcode::SERVFAIL) {
                reply.rcode = found.rcode;
            }
            reply.flags = reply.flags | found.flags & Flags::TC;
            reply.is_stale |= found.is_stale;
            // The combined answer holds only for the narrower of the two ECS scopes (RFC 7871 section 7.3).
            let subnets = [&reply, &found].map(|it| it.option(OptionCode::CLIENT_SUBNET));
            if let Some(subnet) =
                subnets.into_iter().flatten().max_by_key(|it| it.get(3)).map(Vec::from)
            {
                reply.set_option(OptionCode::CLIENT_SUBNET, &subnet);
            }
            reply.with_sections(name.view(), sections)
        })
    }

    /// As [`Step::map`], for an edit that needs the lookup or the driver.
    #[inline]
    pub fn then(
        &self,
        lookup: &Lookup<'_>,
        step: Step,
        edit: impl FnOnce(Reply, &Lookup<'_>, &Driver<'_>) -> Step + Send + 'static,
    ) -> Step {
        let reply = match step {
            Step::Reply(reply) => return edit(reply, lookup, self),
            Step::Drop => return Step::Drop,
            Step::Wait(reply) => reply,
        };
        let (routes, route, lookup) = (self.routes.clone(), self.route.clone(), lookup.to_stored());
        let (arrival, Self { plugin, depth, uses_cache, .. }) = (*self.arrival, *self);
        let (passed, cache) = (route.chain.stages.len() - self.rest.len(), self.cache.cloned());
        Step::Wait(Box::pin(async move {
            let reply = reply.await;
            let step = {
                // Caches must judge their entries by the present time.
                let arrival = Arrival { time: Instant::now(), ..arrival };
                let top = Driver::new(&routes, &route, &arrival);
                let (rest, cache) = (&top.rest[passed..], cache.as_ref());
                edit(
                    reply,
                    &lookup.view(),
                    &Driver { plugin, depth, rest, cache, uses_cache, ..top },
                )
            };
            match step {
                Step::Reply(reply) => reply,
                Step::Wait(reply) => reply.await,
                Step::Drop => Reply::empty(Rcode::REFUSED, plugin),
            }
        }))
    }

    /// Makes a reply that is attributed to the current directive.
    #[inline]
    pub fn reply(&self, answer: Answer<'_>) -> Step {
        Step::Reply(Reply::new(answer, self.plugin))
    }

    pub fn empty(&self, rcode: Rcode) -> Step {
        self.reply(Answer::empty(rcode))
    }

    /// SERVFAIL, with its cause in the log.
    #[cold]
    pub fn fail(&self, lookup: &Lookup<'_>, cause: &dyn Display) -> Step {
        self.log_error(lookup, cause);
        self.explain(|trace| trace.conclude(Resolution::Failed, cause.to_string()));
        self.empty(Rcode::SERVFAIL)
    }

    fn log_error(&self, lookup: &Lookup<'_>, cause: &dyn Display) {
        if self.is_counted() {
            (self.route.chain.errors)(lookup.name, lookup.record_type, cause);
        }
    }

    #[inline]
    fn is_counted(&self) -> bool {
        self.dry_run.is_none_or(|run| run.is_counted)
    }

    /// Runs `describe` only for `explain`.
    #[inline]
    pub fn explain(&self, describe: impl FnOnce(&mut Trace)) {
        if let Some(DryRun { trace: Some(trace), .. }) = self.dry_run {
            describe(&mut trace.borrow_mut());
        }
    }

    /// This route's counters, unless the block has no `prometheus` or no client is served.
    #[inline]
    pub fn counters<'c, T>(&self, counters: &'c super::PerRoute<T>) -> Option<&'c T> {
        counters.get(self.route).filter(|_| self.is_counted())
    }
}
