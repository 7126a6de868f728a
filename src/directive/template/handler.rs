//! What `template` does with a lookup.

use std::cell::LazyCell;
use std::sync::{Arc, OnceLock};

use super::Template;
use super::expression::{Expression, Group};
use super::metrics::Counters;
use super::record::Failure;
use crate::chain::{Driver, Handler, PerRoute, Reply, Resolution, Role, Step};
use crate::corefile::Located;
use crate::directive::Startup;
use crate::pattern::{Pattern, PatternSet};
use crate::wire::{
    Answer, Class, Counts, Flags, Lookup, NameRef, OptionCode, Rcode, RecordType, Section,
    Sections, StoredAnswer, escape,
};

pub(super) struct Templates {
    all: Vec<Running>,
    /// Every `match` of every template.
    patterns: PatternSet,
    /// One for each zone of each template, made at its first match.
    counters: PerRoute<Arc<[OnceLock<Box<Counters>>]>>,
}

struct Running {
    template: Located<Template>,
    /// The answer, if it is the same for every name.
    constant: Option<StoredAnswer>,
    /// The place of its first zone's counters.
    first_counter: usize,
    /// The place of its first `match` in the set.
    first_pattern: usize,
}

/// A lookup that a template answers.
struct Matched<'a> {
    lookup: &'a Lookup<'a>,
    zone: NameRef<'a>,
    regex: Option<&'a Pattern>,
    /// The query's class and type, or the template's where the query has ANY.
    class: Class,
    record_type: RecordType,
    counters: Option<&'a Counters>,
}

impl Templates {
    pub fn new(all: &[Located<Template>], startup: &Startup<'_>) -> Self {
        let (mut zones, mut patterns) = (0, 0);
        let start = |template: &Located<Template>| {
            let (first_counter, first_pattern) = (zones, patterns);
            patterns += template.patterns.len();
            zones += template.zones.iter().len();
            Running {
                constant: constant_answer(template),
                first_counter,
                first_pattern,
                template: template.clone(),
            }
        };
        let running = all.iter().map(start).collect();
        let patterns = PatternSet::new(all.iter().flat_map(|template| &template.patterns));
        let counters = startup.server_counters(|_| (0..zones).map(|_| OnceLock::new()).collect());
        Self { all: running, patterns, counters }
    }
}

/// Encodes the answer ahead of time if it is the same for every name. A CNAME never is: its target must be looked up.
fn constant_answer(template: &Template) -> Option<StoredAnswer> {
    let (mut counts, mut records, mut all) = (Counts::NONE, Vec::new(), Sections::default());
    for Located { value: (section, text), .. } in &template.records {
        let uses_name = |it: &Expression| *it.field() == Expression::Name;
        let has_fixed_owner = !text.expressions.iter().any(uses_name);
        if text.data_expressions().any(uses_name) || !text.is_at_question() && !has_fixed_owner {
            return None;
        }
        let record = template.render_for(text, NameRef::ROOT).ok();
        let record = record.filter(|record| record.record_type != RecordType::CNAME)?;
        if has_fixed_owner {
            record.append(&mut records)
        } else {
            record.append_at_question(&mut records)
        }
        *match section {
            Section::Answer => &mut counts.answer,
            Section::Authority => &mut counts.authority,
            Section::Additional => &mut counts.additional,
        } += 1;
        all.answer.push(record);
    }
    let written = all.clone();
    all.tidy();
    let answer =
        Answer { flags: Flags::AA, counts, records: &records, ..Answer::empty(template.rcode) };
    // A larger answer is rendered for each query, so that its names are compressed.
    (records.len() <= 256 && all == written).then(|| StoredAnswer::new(answer))
}

impl Handler for Templates {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        let matches = LazyCell::new(|| self.patterns.matches(&lookup.name.fqdn()));
        for running in self.all.iter().filter(|_| !lookup.is_transfer()) {
            let Located { value: template, at } = &running.template;
            let Some((index, zone)) =
                template.zones.closest(lookup.name).filter(|_| template.takes(lookup))
            else {
                continue;
            };
            let mut patterns = (running.first_pattern..).zip(&template.patterns);
            let regex = patterns.find(|(place, _)| matches.contains(*place)).map(|(_, it)| it);
            if regex.is_some() || template.patterns.is_empty() {
                let counters = driver.counters(&self.counters).map(|all| {
                    let make = || Counters::new(&driver.route.labels.server, zone).into();
                    &**all[running.first_counter + index].get_or_init(make)
                });
                let own_if = |is_any: bool| is_any.then_some(template);
                let class = own_if(lookup.class == Class::ANY).map_or(lookup.class, |it| it.class);
                let record_type = own_if(lookup.record_type == RecordType::ANY)
                    .map_or(lookup.record_type, |it| it.record_type);
                let matched = Matched { lookup, zone, regex, class, record_type, counters };
                return running.answer(&matched, driver);
            }
            if !template.fallthrough.contains(lookup.name) {
                driver.explain(|trace| {
                    let reason = format!(
                        "no `match` of the `template` at {at} fits, and it has no `fallthrough`"
                    );
                    trace.conclude(Resolution::Failed, reason);
                });
                return driver.empty(Rcode::SERVFAIL);
            }
        }
        driver.next(lookup)
    }

    fn role(&self) -> Role {
        Role::Decides(self.all.iter().flat_map(|it| it.template.zones.iter()).cloned().collect())
    }

    fn depends_on_client(&self) -> bool {
        let records = self.all.iter().flat_map(|running| &running.template.records);
        records.flat_map(|record| &record.1.expressions).any(|it| *it.field() == Expression::Remote)
    }

    fn sees_unusual_lookups(&self) -> bool {
        true
    }
}

impl Template {
    fn takes(&self, lookup: &Lookup<'_>) -> bool {
        (self.class == lookup.class || [self.class, lookup.class].contains(&Class::ANY))
            && (self.record_type == lookup.record_type
                || [self.record_type, lookup.record_type].contains(&RecordType::ANY))
    }
}

impl Running {
    fn answer(&self, matched: &Matched<'_>, driver: &Driver<'_>) -> Step {
        let Located { value: template, at } = &self.template;
        if let Some(counters) = matched.counters {
            counters.count_match(matched.class, matched.record_type);
        }
        let conclude = || {
            driver.explain(|it| {
                it.conclude(Resolution::Local, format!("the `template` at {at} matches"))
            })
        };
        let reply = |answer| {
            conclude();
            let mut reply = Reply::new(answer, driver.plugin);
            if let Some(data) = &template.extended_error {
                reply.set_option(OptionCode::EXTENDED_ERROR, data);
            }
            reply
        };
        match &self.constant {
            _ if template.rcode == Rcode::SERVFAIL => {
                Step::Reply(reply(Answer::empty(Rcode::SERVFAIL)))
            }
            Some(answer)
                if answer.view().types().all(|it| it.answers(matched.lookup.record_type)) =>
            {
                Step::Reply(reply(answer.view()))
            }
            _ => match self.render(matched, driver) {
                Ok(sections) => {
                    let empty = reply(Answer { flags: Flags::AA, ..Answer::empty(template.rcode) });
                    complete(empty, sections, matched.lookup, driver)
                }
                Err(cause) => driver.fail(matched.lookup, &cause),
            },
        }
    }

    fn render(&self, matched: &Matched<'_>, driver: &Driver<'_>) -> Result<Sections, String> {
        let name = matched.lookup.name.fqdn();
        let groups = LazyCell::new(|| matched.regex.and_then(|regex| regex.groups(&name)));
        let value = |field: &Expression| {
            Ok(match (field, &*groups) {
                (Expression::Zone, _) => matched.zone.fqdn(),
                (Expression::Class, _) => matched.class.to_string(),
                (Expression::Type, _) => matched.record_type.to_string(),
                (Expression::Regex, _) => {
                    escape(matched.regex.map_or(".*", Pattern::as_str).as_bytes())
                }
                (Expression::Remote, _) => driver.arrival.client_ip().to_string(),
                (Expression::Group(Group::Numbered(index)), Some(groups))
                    if *index >= groups.count() =>
                {
                    return Err(format!("the `match` that fits has no group {index}"));
                }
                (Expression::Group(group), Some(groups)) => {
                    let found = match group {
                        Group::Numbered(index) => groups.numbered(*index),
                        Group::Named(name) => groups.named(name),
                    };
                    found.to_owned()
                }
                // Without `match`, the only group is the whole name.
                _ => name.clone(),
            })
        };
        let mut sections = Sections::default();
        for Located { value: record, at } in &self.template.records {
            let rendered = record.1.render(&value).map_err(|failure| {
                if let Some(counters) = matched.counters {
                    counters.count_failure(&failure, matched.class, matched.record_type, record);
                }
                let (Failure::Expression(cause) | Failure::Record(cause)) = failure;
                format!("the record at {at}: {cause}")
            })?;
            match record.0 {
                Section::Answer => sections.answer.push(rendered),
                Section::Authority => sections.authority.push(rendered),
                Section::Additional => sections.additional.push(rendered),
            }
        }
        Ok(sections)
    }
}

/// Puts the records in `reply`. For an A or AAAA query, the target of a final CNAME is looked up too.
fn complete(
    reply: Reply,
    mut sections: Sections,
    lookup: &Lookup<'_>,
    driver: &Driver<'_>,
) -> Step {
    sections.keep_answers_to(lookup.record_type);
    let wants_address = matches!(lookup.record_type, RecordType::A | RecordType::AAAA);
    if wants_address && sections.answer.last().is_some_and(|it| it.record_type == RecordType::CNAME)
    {
        return driver.follow_alias(lookup, reply, sections);
    }
    Step::Reply(reply.with_sections(lookup.name, sections))
}
