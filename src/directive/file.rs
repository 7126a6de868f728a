//! `file`: answers from a zone file.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use super::block::OwnedZones;
use super::{BlockSettings, Directive, Startup};
use crate::chain::{Driver, Handler, Reply, Resolution, Role, Step, Trace};
use crate::corefile::{Located, Node, Problem, Problems, Zones};
use crate::source::{WatchedFile, ZoneFile};
use crate::wire::{Flags, Lookup, Name, Rcode};
use crate::zone::ZonePattern;
use crate::zone::file::FileZone;

const OPTIONS: &[&str] = &["reload", "reload_by_mtime", "fallthrough", "upstream"];

#[derive(Debug, Clone, PartialEq)]
pub struct File {
    file: WatchedFile,
    zones: Zones,
    /// Where NXDOMAIN sends the query on.
    fallthrough: Zones,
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
        let (mut reload, mut fallthrough) = (Some(Duration::from_secs(60)), Zones::default());
        node.each_option(problems, |option| {
            match option.name() {
                "reload" => reload = option.duration_unless_zero()?,
                "fallthrough" => fallthrough.extend_from(option)?,
                // Any change is served, and aliases are always followed.
                "reload_by_mtime" | "upstream" => {}
                _ => return Err(node.unknown_option(option, OPTIONS)),
            }
            Ok(())
        });
        let zones = Zones::parse(node, &arguments[1..], &block.zones())?;
        block.owned_zones.push(
            node.locate(OwnedZones { zones: zones.clone(), fallthrough: fallthrough.clone() }),
        );
        Ok(Self {
            file: WatchedFile { path: block.root.join(arguments[0]), reload },
            zones,
            fallthrough,
        })
    }

    fn validate(all: &[Located<Self>], block: &BlockSettings, problems: &mut Problems) {
        for Located { value: Self { file, zones, fallthrough }, at } in all {
            block.warn_of_outside_zones(&zones.0, at, problems);
            if file.reload.is_some() && !file.path.exists() {
                problems.add(at.warning(format!("{} does not exist yet", file.path.display())));
            }
            if !fallthrough.0.is_empty() && !block.has_answers_after(Self::NAME) {
                problems.add(at.warning(super::sources::NOTHING_TO_FALL_TO));
            }
        }
    }

    fn check_files(all: &[Located<Self>], problems: &mut Problems) {
        for it in all.iter().filter(|it| it.file.reload.is_none() || it.file.path.exists()) {
            it.zones
                .0
                .iter()
                .for_each(|zone| problems.add_all(ZoneFile::check(&it.file.path, zone)));
        }
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        let (mut zones, mut problems) = (Vec::<Served>::new(), Problems::default());
        // Of two files for one zone the later counts, as in CoreDNS.
        for directive in all.iter().rev() {
            for origin in &directive.zones.0 {
                if zones.iter().any(|served| served.source.origin == *origin) {
                    continue;
                }
                match startup.pool.zone_file(&directive.file, origin) {
                    Ok(source) => {
                        zones.push(Served { source, fallthrough: directive.fallthrough.clone() })
                    }
                    Err(found) => problems.add_all(found),
                }
            }
        }
        zones.sort_by_key(|served| Reverse(served.source.origin.view().wire().len()));
        startup.engines.zone_files = zones.iter().map(|served| served.source.clone()).collect();
        let is_last = !startup.block.has_answers_after(Self::NAME);
        startup.add_handler(ZoneFiles { zones, is_last });
        if problems.has_errors() { Err(problems) } else { Ok(()) }
    }
}

struct ZoneFiles {
    /// Longest zone first.
    zones: Vec<Served>,
    is_last: bool,
}

struct Served {
    source: Arc<ZoneFile>,
    fallthrough: Zones,
}

impl Handler for ZoneFiles {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        let holder = self.zones.iter().find(|it| lookup.name.is_within(it.source.origin.view()));
        let Some(Served { source, fallthrough }) = holder else {
            if !self.is_last {
                return driver.next(lookup);
            }
            driver
                .explain(|it| it.conclude(Resolution::Refused, "no zone of `file` holds the name"));
            return driver.empty(Rcode::REFUSED);
        };
        driver.explain(|trace| trace.notes.extend(source.feed.trouble_note()));
        let Some(zone) = &*source.zone() else {
            return driver
                .fail(lookup, &format_args!("{} has not been read yet", source.feed.label));
        };
        let reply = zone.answer(lookup, |answer| Reply::new(answer, driver.plugin));
        match reply.rcode {
            Rcode::NXDOMAIN if fallthrough.contains(lookup.name) => return driver.next(lookup),
            Rcode::SERVFAIL => {
                return driver
                    .fail(lookup, &"the name's aliases loop, or its records are too many");
            }
            _ => driver.explain(|trace| describe(source, lookup, &reply, trace)),
        }
        if FileZone::ends_in_alias(reply.answer(), lookup.record_type) {
            return follow_alias(zone.clone(), reply, lookup, driver);
        }
        Step::Reply(reply)
    }

    fn role(&self) -> Role {
        Role::Serves(
            self.zones.iter().map(|it| ZonePattern::Zone(it.source.origin.clone())).collect(),
        )
    }

    fn depends_on_client(&self) -> bool {
        false
    }
}

/// Completes an answer whose last alias leads out of the zone.
#[cold]
fn follow_alias(
    zone: Arc<FileZone>,
    reply: Reply,
    lookup: &Lookup<'_>,
    driver: &Driver<'_>,
) -> Step {
    let name: Name = lookup.name.to_name();
    let mut sections = reply.sections(lookup.name);
    let Some(target) = sections.answer.last().and_then(|alias| alias.target()) else {
        return Step::Reply(reply);
    };
    driver.ask(&Lookup { name: target.view(), ..*lookup }).map(move |found| {
        let mut reply = reply;
        let records = found.sections(target.view()).answer;
        let is_denial =
            found.rcode == Rcode::NXDOMAIN || found.rcode == Rcode::NOERROR && records.is_empty();
        sections.authority = if is_denial { &zone.soa } else { &zone.name_servers }.clone();
        sections.answer.extend(records);
        // If nobody here serves the target, the client's resolver can look for it.
        if matches!(found.rcode, Rcode::NXDOMAIN | Rcode::SERVFAIL) {
            reply.rcode = found.rcode;
        }
        reply.flags = reply.flags | found.flags & Flags::TC;
        reply.with_sections(name.view(), &sections)
    })
}

#[cold]
fn describe(source: &ZoneFile, lookup: &Lookup<'_>, reply: &Reply, trace: &mut Trace) {
    let records = source.records(|name| name == lookup.name);
    let answer = reply.answer();
    let verdict = match answer.counts.answer {
        _ if !answer.flags.has(Flags::AA) => "delegates the name to other servers",
        0 if answer.rcode == Rcode::NXDOMAIN => "does not have the name",
        0 => "has the name, but not with this type",
        _ if records.is_empty() => "has a wildcard that matches the name",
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
    use crate::directive::testing::*;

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
            ("fallthrough a", |it| it.fallthrough = zones(&["a"])),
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
