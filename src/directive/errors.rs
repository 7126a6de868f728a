//! `errors`: logs why a query got SERVFAIL.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::runtime::Handle;
use tracing::{Level, debug, error, info, warn};

use super::{BlockSettings, Directive, Startup};
use crate::corefile::{Located, Node, Problem, Problems};
use crate::pattern::Pattern;
use crate::wire::{NameRef, RecordType};

#[derive(Debug, Clone, PartialEq)]
pub struct Errors {
    consolidate: Vec<Consolidate>,
}

#[derive(Debug, Clone, PartialEq)]
struct Consolidate {
    period: Duration,
    pattern: Pattern,
    level: Level,
    /// The first error of each period is logged in full.
    show_first: bool,
}

impl Directive for Errors {
    const NAME: &'static str = "errors";

    fn parse(node: &Node, _: &mut BlockSettings, problems: &mut Problems) -> Result<Self, Problem> {
        let (mut consolidate, mut warnings) = (Vec::new(), Problems::default());
        node.each_option(problems, |option| {
            match option.name() {
                "consolidate" => consolidate.push(Consolidate::parse(option)?),
                "stacktrace" => option.flag().map(|_| warnings.add(option.no_effect()))?,
                _ => return Err(node.unknown_option(option, &["consolidate", "stacktrace"])),
            }
            Ok(())
        });
        problems.add_all(warnings);
        match node.arguments()[..] {
            [] | ["stdout"] => Ok(Self { consolidate }),
            _ => Err(node.usage("[stdout]")),
        }
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        let group = |rule: &Consolidate| Arc::new(Group { rule: rule.clone(), count: 0.into() });
        let groups: Vec<_> = all[0].consolidate.iter().map(group).collect();
        let runtime = startup.runtime.clone();
        startup.errors = Arc::new(move |name, record_type, cause| {
            report(&groups, &runtime, name, record_type, cause)
        });
        Ok(())
    }
}

impl Consolidate {
    fn parse(option: &Node) -> Result<Self, Problem> {
        let mut words = option.arguments();
        let show_first = words.len() > 2 && words.pop_if(|last| *last == "show_first").is_some();
        let (period, pattern, level) = match words[..] {
            [period, pattern] | [period, pattern, "error"] => (period, pattern, Level::ERROR),
            [period, pattern, "warning"] => (period, pattern, Level::WARN),
            [period, pattern, "info"] => (period, pattern, Level::INFO),
            [period, pattern, "debug"] => (period, pattern, Level::DEBUG),
            _ => {
                return Err(option.usage("DURATION REGEXP [error|warning|info|debug] [show_first]"));
            }
        };
        let pattern = option.pattern(pattern)?;
        Ok(Self { period: option.duration(period)?, pattern, level, show_first })
    }
}

struct Group {
    rule: Consolidate,
    count: AtomicU64,
}

/// Logs an error in CoreDNS's format, so that existing log filters still match. The 2 is the rcode SERVFAIL.
fn report(
    groups: &[Arc<Group>],
    runtime: &Handle,
    name: NameRef<'_>,
    record_type: RecordType,
    cause: &dyn Display,
) {
    let cause = cause.to_string();
    let line = || format!("plugin/errors: 2 {} {record_type}: {cause}", name.fqdn());
    let Some(group) = groups.iter().find(|group| group.rule.pattern.is_match(&cause)) else {
        return error!("{}", line());
    };
    if group.count.fetch_add(1, Ordering::Relaxed) == 0 {
        runtime.spawn(group.clone().summarize());
        if group.rule.show_first {
            group.log(&line());
        }
    }
}

impl Group {
    async fn summarize(self: Arc<Self>) {
        let Consolidate { period, pattern, show_first, .. } = &self.rule;
        tokio::time::sleep(*period).await;
        let count = self.count.swap(0, Ordering::Relaxed);
        if count > 1 || !show_first {
            self.log(&format!(
                "plugin/errors: {count} errors like '{pattern}' occurred in last {period:?}"
            ));
        }
    }

    fn log(&self, line: &str) {
        match self.rule.level {
            Level::ERROR => error!("{line}"),
            Level::WARN => warn!("{line}"),
            Level::INFO => info!("{line}"),
            _ => debug!("{line}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn options() {
        let errors: Errors = parsed(
            "errors stdout {\nconsolidate 5m \".* timeout$\" warning\nconsolidate 1s x\nconsolidate 0 y info show_first\n}",
        );
        let show = |it: &Consolidate| {
            format!("{:?} {} {} {}", it.period, it.pattern, it.level, it.show_first)
        };
        let rules: Vec<_> = errors.consolidate.iter().map(show).collect();
        assert_eq!(rules, ["300s .* timeout$ WARN false", "1s x ERROR false", "0ns y INFO true"]);
        assert_warning("errors {\nstacktrace\n}", 3, "has no effect");
    }

    #[test]
    fn errors() {
        assert_errors(&[("errors stderr", "is written `errors [stdout]`")]);
        assert_option_errors(
            "errors",
            &[
                ("consolidate 1s", "DURATION REGEXP [error|warning|info|debug]"),
                ("consolidate 1s (", "`(` is not a regular expression"),
                ("stack", "it has consolidate, stacktrace"),
                ("consolidate 1s x show_first info", "[show_first]"),
            ],
        );
    }
}
