//! The metrics of `template`.

use std::sync::OnceLock;

use super::record::{Failure, RecordTemplate};
use super::section_name;
use crate::metrics::{Counter, Label, Series, TypeLabel};
use crate::wire::{Class, NameRef, RecordType, Section};

const MATCHES: &str = "coredns_template_matches_total";
const EXPRESSION_FAILURES: &str = "coredns_template_template_failures_total";
const RECORD_FAILURES: &str = "coredns_template_rr_failures_total";

/// The counters of one zone of one template, at one address.
pub(super) struct Counters {
    server: String,
    zone: String,
    /// For class IN, by type. They are made as queries come.
    matches: [OnceLock<Counter>; TypeLabel::COUNT],
}

impl Counters {
    pub fn new(server: &str, zone: NameRef<'_>) -> Self {
        Self { server: server.into(), zone: zone.fqdn(), matches: Default::default() }
    }

    fn counter(
        &self,
        family: &'static str,
        class: Class,
        record_type: RecordType,
        more: &[Label<'_>],
    ) -> Counter {
        let class = if class.is_named() { class.to_string() } else { "other".into() };
        let record_type = TypeLabel::of(record_type).text();
        let labels = [
            ("server", &*self.server),
            ("zone", &self.zone),
            ("view", ""),
            ("class", &class),
            ("type", &record_type),
        ];
        Counter::new([Series::new(family, &[&labels, more].concat())])
    }

    pub fn count_match(&self, class: Class, record_type: RecordType) {
        let make = || self.counter(MATCHES, class, record_type, &[]);
        match class {
            Class::IN => self.matches[TypeLabel::of(record_type).0].get_or_init(make).increment(),
            _ => make().increment(),
        }
    }

    pub fn count_failure(
        &self,
        failure: &Failure,
        class: Class,
        record_type: RecordType,
        (section, record): &(Section, RecordTemplate),
    ) {
        let family = match failure {
            Failure::Expression(_) => EXPRESSION_FAILURES,
            Failure::Record(_) => RECORD_FAILURES,
        };
        let more = [("section", section_name(*section)), ("template", &record.text)];
        self.counter(family, class, record_type, &more).increment();
    }
}
