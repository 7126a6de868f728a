//! Corefile text in, model or problems out.

mod options;
mod problems;
mod syntax;

use super::*;

fn load_as(text: &str, file: &str) -> Loaded {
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

fn load(text: &str) -> Loaded {
    load_as(text, "Corefile")
}

/// A root block whose directives begin on line 2.
fn in_block(directives: &str) -> String {
    format!(". {{\n{directives}\n}}\n")
}

#[track_caller]
fn blocks(text: &str) -> Vec<Block> {
    let Loaded { config, problems } = load(text);
    config.unwrap_or_else(|| panic!("{text}\n{problems:#?}")).blocks
}

#[track_caller]
fn block(directives: &str) -> Block {
    blocks(&in_block(directives)).remove(0)
}

fn zones(names: &[&str]) -> Zones {
    Zones(names.iter().map(|name| name.parse().unwrap()).collect())
}

/// The text has exactly one problem of this severity.
#[track_caller]
fn assert_one(severity: Severity, text: &str, line: u32, message: &str) {
    let Loaded { config, problems } = load(text);
    let found: Vec<_> = problems.iter().filter(|problem| problem.severity == severity).collect();
    assert!(
        matches!(found[..], [only] if only.at.line == line && only.message.contains(message)),
        "expected {message:?} on line {line} of\n{text}\nbut found {problems:#?}"
    );
    assert_eq!(config.is_some(), severity == Severity::Warning, "{text}");
}
