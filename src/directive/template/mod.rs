//! `template`: makes answers from the question.

mod expression;
mod handler;
mod metrics;
mod record;

use expression::{Expression, Group};
use record::{Failure, RecordTemplate};

use super::{BlockSettings, Directive, Startup};
use crate::corefile::{Located, Node, Problem, Problems, Zones};
use crate::pattern::Pattern;
use crate::wire::{Class, NameRef, Rcode, RecordType, ResourceRecord, Section, escape};

const OPTIONS: &[&str] =
    &["match", "answer", "authority", "additional", "rcode", "ederror", "fallthrough", "upstream"];
const MAX_ERROR_TEXT: usize = 1024;

#[derive(Debug, Clone, PartialEq)]
pub struct Template {
    class: Class,
    record_type: RecordType,
    zones: Zones,
    /// Empty to match every name.
    patterns: Vec<Pattern>,
    /// In the order of their sections.
    records: Vec<Located<(Section, RecordTemplate)>>,
    rcode: Rcode,
    /// The data of the EDNS option.
    extended_error: Option<Vec<u8>>,
    /// The zones in which a name that no pattern matches goes on to the next directive, instead of getting SERVFAIL.
    fallthrough: Zones,
}

const SECTIONS: [(&str, Section); 3] = [
    ("answer", Section::Answer),
    ("authority", Section::Authority),
    ("additional", Section::Additional),
];

fn section_name(section: Section) -> &'static str {
    SECTIONS[section as usize].0
}

impl Directive for Template {
    const NAME: &'static str = "template";
    const REPEATS: bool = true;
    const ANSWERS: bool = true;

    fn parse(
        node: &Node,
        block: &mut BlockSettings,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        let [class, record_type, zones @ ..] = &node.arguments()[..] else {
            return Err(node.usage("CLASS TYPE [ZONES...]"));
        };
        let mut template = Self {
            class: problems.keep(node.value(class, "a class")).unwrap_or(Class::ANY),
            record_type: problems
                .keep(node.value(record_type, "a record type"))
                .unwrap_or(RecordType::ANY),
            zones: problems.keep(Zones::parse(node, zones, &block.zones)).unwrap_or_default(),
            patterns: Vec::new(),
            records: Vec::new(),
            rcode: Rcode::NOERROR,
            extended_error: None,
            fallthrough: Zones::default(),
        };
        let (mut own, mut in_arguments) = (Problems::default(), Problems::default());
        node.each_option(&mut own, |option| template.apply(node, option, &mut in_arguments));
        own.add_all(in_arguments);
        template.records.sort_by_key(|record| record.0);
        // A pattern that failed to parse would make its groups seem absent.
        let has_all_patterns = !own.has_errors();
        for Located { value: (section, record), at } in &template.records {
            let result = template.check(record, has_all_patterns);
            own.keep(
                result.map_err(|cause| at.error(format!("`{}`: {cause}", section_name(*section)))),
            );
        }
        problems.add_all(own);
        // Even a template for IN takes a query of class ANY.
        block.serves_other_classes = true;
        Ok(template)
    }

    fn validate(all: &[Located<Self>], block: &BlockSettings, problems: &mut Problems) {
        all.iter().for_each(|it| block.warn_of_outside_zones(it.zones.iter(), &it.at, problems));
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        let templates = handler::Templates::new(all, startup);
        startup.add_handler(templates);
        Ok(())
    }
}

impl Template {
    fn apply(
        &mut self,
        node: &Node,
        option: &Node,
        problems: &mut Problems,
    ) -> Result<(), Problem> {
        if let Some((_, section)) = SECTIONS.into_iter().find(|(name, _)| *name == option.name()) {
            for text in option.at_least_one("\"RECORD\"...")? {
                let record = RecordTemplate::parse(text).map_err(|cause| option.error(cause));
                self.records.extend(problems.keep(record).map(|it| option.locate((section, it))));
            }
            return Ok(());
        }
        match option.name() {
            "match" => {
                for text in option.at_least_one("REGEX...")? {
                    self.patterns.extend(problems.keep(option.pattern(text)));
                }
            }
            "rcode" => self.rcode = option.value(option.single("CODE")?, "a response code")?,
            "ederror" => self.extended_error = Some(extended_error(option)?),
            "fallthrough" => self.fallthrough = Zones::of_option(option)?,
            // Accepted and ignored: CNAMEs are always followed.
            "upstream" => {}
            "var" | "expr" => {
                return Err(option.error("expressions are not supported; use `match`"));
            }
            _ => return Err(node.unknown_option(option, OPTIONS)),
        }
        Ok(())
    }

    /// A field's text, if it is the same for every query that this template answers.
    fn fixed_value(&self, field: &Expression) -> Option<String> {
        match (field, self.zones.only(), &self.patterns[..]) {
            (Expression::Zone, Some(zone), _) => Some(zone.fqdn()),
            (Expression::Class, ..) if self.class != Class::ANY => Some(self.class.to_string()),
            (Expression::Type, ..) if self.record_type != RecordType::ANY => {
                Some(self.record_type.to_string())
            }
            (Expression::Regex, _, [regex]) => Some(escape(regex.as_str().as_bytes())),
            _ => None,
        }
    }

    /// The record for a query for `name`, if it depends on nothing else.
    fn render_for(
        &self,
        record: &RecordTemplate,
        name: NameRef<'_>,
    ) -> Result<ResourceRecord, Failure> {
        record.render(&|field| match field {
            Expression::Name => Ok(name.fqdn()),
            _ => self.fixed_value(field).ok_or_else(String::new),
        })
    }

    /// Finds what would fail for every query.
    fn check(&self, record: &RecordTemplate, has_all_patterns: bool) -> Result<(), String> {
        for expression in record.expressions.iter().filter(|_| has_all_patterns) {
            let Expression::Group(group) = expression.field() else { continue };
            let has_group = |regex: &Pattern| match group {
                Group::Numbered(index) => *index < regex.group_count(),
                Group::Named(name) => regex.has_group_named(name),
            };
            match group {
                Group::Numbered(0) => {}
                _ if self.patterns.iter().any(has_group) => {}
                Group::Numbered(index) => return Err(format!("no `match` has a group {index}")),
                Group::Named(name) => {
                    return Err(format!("no `match` has a group called `{name}`"));
                }
            }
        }
        record.check_shape()?;
        let sample = NameRef::from_canonical(b"\x04name\x07example\0");
        match self.render_for(record, sample) {
            Err(Failure::Record(cause)) => Err(cause),
            Ok(_) | Err(Failure::Expression(_)) => Ok(()),
        }
    }
}

/// RFC 8914 section 2.
fn extended_error(option: &Node) -> Result<Vec<u8>, Problem> {
    let (code, text) = match option.arguments()[..] {
        [code] => (code, ""),
        [code, text] if text.len() <= MAX_ERROR_TEXT => (code, text),
        _ => return Err(option.usage(&format!("CODE [TEXT of up to {MAX_ERROR_TEXT} bytes]"))),
    };
    Ok([&option.number(code, 0..=u16::MAX)?.to_be_bytes(), text.as_bytes()].concat())
}

#[cfg(test)]
mod tests;
