//! What the tests of Corefiles share: Corefile text in, settings or problems out.

use std::fmt::Debug;
use std::net::SocketAddr;
pub use std::time::Duration;

use crate::config::{Config, Context, Loaded};
pub use crate::corefile::Severity;
use crate::corefile::Zones;
use crate::directive::{BlockSettings, Directive};
use crate::wire::Name;

pub fn load_as(text: &str, file: &str) -> Loaded {
    let environment = |name: &str| {
        let value = match name {
            "ZONE" => "demo.k8s.local",
            "PORT" => "1053",
            "AWKWARD" => "a b\n} # \"{$ZONE}",
            _ => return None,
        };
        Some(value.to_owned())
    };
    Config::from_text(text, file, &Context { default_port: 53, environment: &environment })
}

pub fn load(text: &str) -> Loaded {
    load_as(text, "Corefile")
}

/// A root block whose directives begin on line 2.
pub fn in_block(directives: &str) -> String {
    format!(". {{\n{directives}\n}}\n")
}

#[track_caller]
pub fn blocks(text: &str) -> Vec<BlockSettings> {
    let Loaded { config, problems, .. } = load(text);
    config.unwrap_or_else(|| panic!("{text}\n{problems:#?}")).blocks
}

#[track_caller]
pub fn block(directives: &str) -> BlockSettings {
    blocks(&in_block(directives)).remove(0)
}

pub fn zones(names: &[&str]) -> Zones {
    names.iter().map(|name| name.parse().unwrap()).collect()
}

/// The text has exactly one problem of this severity.
#[track_caller]
pub fn assert_one(severity: Severity, text: &str, line: u32, message: &str) {
    let Loaded { config, problems, .. } = load(text);
    let found: Vec<_> = problems.iter().filter(|problem| problem.severity == severity).collect();
    assert!(
        matches!(found[..], [only] if only.at.line == line && only.message.contains(message)),
        "expected {message:?} on line {line} of\n{text}\nbut found {problems:#?}"
    );
    assert_eq!(config.is_some(), severity == Severity::Warning, "{text}");
}

/// The first line of a directive in a block with `directives`.
#[track_caller]
pub fn parsed<D: Directive + Clone>(directives: &str) -> D {
    block(directives).all::<D>()[0].value.clone()
}

/// Each row is a directive on one line, and its only error.
#[track_caller]
pub fn assert_errors(rows: &[(&str, &str)]) {
    for (directive, message) in rows {
        assert_one(Severity::Error, &in_block(directive), 2, message);
    }
}

/// Each row is an option of `directive`, and its only error.
#[track_caller]
pub fn assert_option_errors(directive: &str, rows: &[(&str, &str)]) {
    for (option, message) in rows {
        assert_one(
            Severity::Error,
            &in_block(&format!("{directive} {{\n{option}\n}}")),
            3,
            message,
        );
    }
}

/// `directives` begin on line 2 of a block that answers, and draw one warning.
#[track_caller]
pub fn assert_warning(directives: &str, line: u32, message: &str) {
    assert_one(Severity::Warning, &in_block(&format!("{directives}\nacl")), line, message);
}

/// The options as written, and the change that they make to the defaults.
type Row<T> = (&'static str, fn(&mut T));

pub fn check_options<T: PartialEq + Debug>(head: &str, pick: fn(&str) -> T, rows: &[Row<T>]) {
    for (options, change) in rows {
        let mut expected = pick(head);
        change(&mut expected);
        assert_eq!(pick(&format!("{head} {{\n{options}\n}}")), expected, "{options}");
    }
}

pub fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

/// Directives, and what must hold of their block's settings.
type Expectation = (&'static str, fn(BlockSettings) -> bool);

#[track_caller]
pub fn assert_settings(rows: &[Expectation]) {
    for (text, holds) in rows {
        assert!(holds(block(text)), "{text}: {:#?}", block(text));
    }
}
