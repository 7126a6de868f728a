//! `log`: a line for each query.

mod format;
mod line;

use format::{COMMON, LogPart};

use super::{BlockSettings, Directive, Startup};
use crate::chain::{Exchange, Observer, Route};
use crate::corefile::{Located, Node, Problem, Problems, Zones};
use crate::logging::{self, Format};
use crate::wire::Rcode;

#[derive(Debug, Clone, PartialEq)]
pub struct Log {
    names: Zones,
    /// Empty for all.
    classes: Vec<LogClass>,
    format: Vec<LogPart>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum LogClass {
    Success,
    Denial,
    Error,
}

impl Directive for Log {
    const NAME: &'static str = "log";
    const REPEATS: bool = true;

    fn parse(node: &Node, _: &mut BlockSettings, problems: &mut Problems) -> Result<Self, Problem> {
        let mut classes = Vec::new();
        node.each_option_named("class", problems, |option| {
            const USAGE: &str = "all|success|denial|error...";
            for word in option.at_least_one(USAGE)? {
                classes.extend_from_slice(match word {
                    "all" => &[LogClass::Success, LogClass::Denial, LogClass::Error],
                    "success" => &[LogClass::Success],
                    "denial" => &[LogClass::Denial],
                    "error" => &[LogClass::Error],
                    _ => return Err(option.usage(USAGE)),
                });
            }
            Ok(())
        });
        let mut names = node.arguments();
        let format = names.pop_if(|last| last.contains('{')).unwrap_or(COMMON);
        let format = format::parse(node, format, problems);
        Ok(Self { names: Zones::parse(node, &names, &Zones::everything())?, classes, format })
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        startup.add_observer(QueryLog(all.iter().map(|log| log.value.clone()).collect()));
        Ok(())
    }
}

struct QueryLog(Vec<Log>);

impl QueryLog {
    /// The first rule that matches the query, so that it is logged at most once.
    fn rule_for(&self, exchange: &Exchange<'_>) -> Option<&Log> {
        let class = match exchange.written.rcode {
            Rcode::NOERROR if exchange.written.answers > 0 => LogClass::Success,
            Rcode::NOERROR | Rcode::NXDOMAIN => LogClass::Denial,
            _ => LogClass::Error,
        };
        let takes = |rule: &&Log| {
            rule.names.contains(exchange.query.name())
                && (rule.classes.is_empty() || rule.classes.contains(&class))
        };
        self.0.iter().find(takes)
    }
}

impl Observer for QueryLog {
    fn needs_each(&self, exchange: &Exchange<'_>) -> bool {
        self.rule_for(exchange).is_some()
    }

    fn sent(&self, _: &Route, exchange: &Exchange<'_>) {
        if let Some(rule) = self.rule_for(exchange) {
            logging::query_line(&match logging::format() {
                Format::Text => line::text(exchange, &rule.format),
                Format::Json => line::json(exchange, &rule.format),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::format::FIELDS;
    use super::*;
    use crate::testing::*;

    #[test]
    fn options() {
        let log = parsed::<Log>;
        assert_eq!(log("log"), log("log . {common}"));
        assert_eq!(log("log {combined}"), log(r#"log "{common} \"{>opcode}\"""#));
        let it = log("log a b \"{\\\"q\\\": {name}}\" {\nclass denial\nclass error\n}");
        assert_eq!(
            (it.names, it.classes),
            (zones(&["a", "b"]), vec![LogClass::Denial, LogClass::Error])
        );
        let text = |text: &str| LogPart::Text(text.into());
        let name = FIELDS.iter().position(|field| field.0 == "{name}").unwrap();
        assert_eq!(it.format, [text("{\"q\": "), LogPart::Field(name), text("}")]);
        assert_eq!(log("log {\nclass all\n}").classes.len(), 3);
    }

    #[test]
    fn an_unknown_placeholder_prints_a_dash() {
        assert_eq!(parsed::<Log>("log . a{nmae}").format, [LogPart::Text("a-".into())]);
        assert_warning("log {nmae}", 2, "it is not a placeholder; did you mean `{name}`?");
    }

    #[test]
    fn errors() {
        assert_option_errors(
            "log",
            &[
                ("classes all", "did you mean `class`?"),
                ("class failure", "all|success|denial|error"),
            ],
        );
    }
}
