//! `file`: answers from a zone file.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use indexmap::map::Entry;

use super::block::OwnedZones;
use super::{BlockSettings, Directive, Startup, has_answers_after};
use crate::chain::{Driver, Handler, Reply, Resolution, Role, Step, Trace};
use crate::corefile::{Located, Node, Problem, Problems, Zones};
use crate::source::{WatchedFile, ZoneFile};
use crate::wire::{Lookup, Rcode, RecordType};
use crate::zone::ZonePattern;
use crate::zone::file::Ending;

const OPTIONS: &[&str] = &["reload", "reload_by_mtime", "fallthrough", "upstream"];

#[derive(Debug, Clone, PartialEq)]
pub struct File {
    file: WatchedFile,
    zones: Zones,
    /// The zones in which a name without records goes on to the next directive.
    fallthrough: Option<Zones>,
}

impl Directive for File {
    const NAME: &'static str = "file";
    const REPEATS: bool = true;
    const ANSWERS: bool = true;

    fn parse(
        node: &Node,
        block: &mut BlockSettings,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        let arguments = node.at_least_one("PATH [ZONES...]")?;
        let (mut reload, mut fallthrough) = (Some(Duration::from_secs(60)), None);
        node.each_option(problems, |option| {
            match option.name() {
                "reload" => reload = option.duration_unless_zero()?,
                "fallthrough" => fallthrough = Some(Zones::of_option(option)?),
                // Accepted and ignored: any change is served, and CNAMEs are always followed.
                "reload_by_mtime" | "upstream" => {}
                _ => return Err(node.unknown_option(option, OPTIONS)),
            }
            Ok(())
        });
        let zones = Zones::parse(node, &arguments[1..], &block.zones)?;
        node.count_file_zones(zones.iter().len())?;
        block.owned_zones.push(node.locate(OwnedZones {
            zones: zones.clone(),
            fallthrough: fallthrough.clone().unwrap_or_default(),
        }));
        Ok(Self {
            file: WatchedFile { path: block.root.join(arguments[0]), reload },
            zones,
            fallthrough,
        })
    }

    fn validate(all: &[Located<Self>], block: &BlockSettings, problems: &mut Problems) {
        for Located { value: Self { file, zones, fallthrough }, at } in all {
            block.warn_of_outside_zones(zones.iter(), at, problems);
            if file.reload.is_some() && !file.path.exists() {
                problems.add(at.warning(format!("{} does not exist yet", file.path.display())));
            }
            if fallthrough.is_some() && !has_answers_after(block, Self::NAME) {
                problems.add(at.warning(super::sources::NOTHING_TO_FALL_TO));
            }
        }
    }

    fn check_files(all: &[Located<Self>], problems: &mut Problems) {
        for it in all.iter().filter(|it| it.file.reload.is_none() || it.file.path.exists()) {
            it.zones.iter().for_each(|zone| problems.add_all(ZoneFile::check(&it.file.path, zone)));
        }
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        let (mut sources, mut problems) = (IndexMap::new(), Problems::default());
        // Of two files for one zone the later counts, as in CoreDNS.
        for directive in all.iter().rev() {
            for origin in directive.zones.iter() {
                if let Entry::Vacant(place) = sources.entry(origin.clone()) {
                    match startup.pool.zone_file(&directive.file, origin) {
                        Ok(source) => _ = place.insert(source),
                        Err(found) => problems.add_all(found),
                    }
                }
            }
        }
        sources.sort_by_key(|origin, _| Reverse(origin.view().wire().len()));
        startup.engines.zone_files = sources.values().cloned().collect();
        startup.add_handler(ZoneFiles {
            zones: sources.keys().cloned().collect(),
            sources: sources.into_values().collect(),
            // As in CoreDNS, the last `fallthrough` holds for every `file` of the block.
            fallthrough: all.iter().rev().find_map(|it| it.fallthrough.clone()).unwrap_or_default(),
            is_last: !has_answers_after(startup.block, Self::NAME),
        });
        if problems.has_errors() { Err(problems) } else { Ok(()) }
    }
}

struct ZoneFiles {
    zones: Zones,
    /// One for each zone.
    sources: Vec<Arc<ZoneFile>>,
    fallthrough: Zones,
    is_last: bool,
}

impl Handler for ZoneFiles {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        // A zone's DS record is its parent's (RFC 4035 section 2.4).
        let parent = lookup.name.parent().filter(|_| lookup.record_type == RecordType::DS);
        let holder = parent
            .and_then(|it| self.zones.closest(it))
            .or_else(|| self.zones.closest(lookup.name));
        let Some(source) = holder.map(|(index, _)| &self.sources[index]) else {
            if !self.is_last {
                return driver.next(lookup);
            }
            driver
                .explain(|it| it.conclude(Resolution::Refused, "no zone of `file` holds the name"));
            return driver.empty(Rcode::REFUSED);
        };
        driver.explain(|trace| trace.notes.extend(source.feed.trouble_note()));
        let answered = source.zone().as_ref().map(|zone| {
            zone.answer(lookup.name, lookup.record_type, |answer, ending| {
                (Reply::new(answer, driver.plugin), ending)
            })
        });
        let Some((reply, ending)) = answered else {
            return driver
                .fail(lookup, &format_args!("{} has not been read yet", source.feed.label));
        };
        if reply.rcode == Rcode::SERVFAIL {
            return driver.fail(lookup, &"the name's aliases loop, or its records are too many");
        }
        if matches!(ending, Ending::NoSuchName | Ending::OnlyDescendants)
            && reply.answer().counts.answer == 0
            && self.fallthrough.contains(lookup.name)
        {
            return driver.next(lookup);
        }
        driver.explain(|trace| describe(source, lookup, ending, trace));
        if ending == Ending::LeadsOut {
            let sections = reply.sections(lookup.name);
            return driver.follow_alias(lookup, reply, sections);
        }
        Step::Reply(reply)
    }

    fn role(&self) -> Role {
        Role::Serves(self.zones.iter().cloned().map(ZonePattern::Zone).collect())
    }

    fn depends_on_client(&self) -> bool {
        false
    }
}

#[cold]
fn describe(source: &ZoneFile, lookup: &Lookup<'_>, ending: Ending, trace: &mut Trace) {
    let records = source.records(|name| name == lookup.name);
    let verdict = match ending {
        Ending::Delegated => "delegates the name to other servers",
        Ending::NoSuchName => "does not have the name",
        Ending::NoSuchType | Ending::OnlyDescendants => "has the name, but not with this type",
        _ if records.is_empty() => "has a wildcard or a DNAME that matches the name",
        _ => "has the name",
    };
    let (origin, path) = (&source.origin, &source.feed.label);
    trace.conclude(
        Resolution::Local,
        format!("the zone {origin}, from the `file` {path}, {verdict}"),
    );
    trace.records.extend(records);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn options() {
        let it: File = parsed("root /tmp\nfile db a b");
        assert_eq!(it.file, WatchedFile { path: "/tmp/db".into(), reload: Some(seconds(60.0)) });
        assert_eq!(
            (it.zones, parsed::<File>("file db").zones),
            (zones(&["a", "b"]), zones(&["."]))
        );
        #[rustfmt::skip]
        check_options("file db", parsed::<File>, &[
            ("reload 5s", |it| it.file.reload = Some(seconds(5.0))),
            ("reload 0", |it| it.file.reload = None),
            ("fallthrough a", |it| it.fallthrough = Some(zones(&["a"]))),
            ("reload_by_mtime\nupstream 192.0.2.1", |_| {}),
        ]);
    }

    #[test]
    fn problems() {
        assert_errors(&[
            ("file", "is written `file PATH [ZONES...]`"),
            ("file db a..b", "is not a zone"),
        ]);
        assert_option_errors(
            "file db",
            &[("reload", "`reload DURATION`"), ("transfer to *", "has no option `transfer`")],
        );
        assert_warning("file /absent/db", 2, "/absent/db does not exist yet");
        assert_warning("file /dev/null { fallthrough }", 2, "has no `forward` to fall to");
        assert_warning(
            "file /dev/null\nforward . 192.0.2.1",
            3,
            "at Corefile:2 owns all its names",
        );
    }
}
