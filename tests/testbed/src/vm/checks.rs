//! Several checks in one boot.

use std::panic::catch_unwind;
use std::time::Instant;

use crate::namespace::{self, current_test, isolated_self};

/// Chooses the checks whose names contain its value.
pub(super) const FILTER: &str = "VM_CHECK";
/// Names the one check that this process was started for.
const APART: &str = "TESTBED_CHECK";

#[derive(Clone, Copy)]
pub enum Check {
    /// Another test of this program, by its full name. It cannot reach an API server.
    Test(&'static str),
    /// A function in namespaces of its own. It cannot reach an API server either.
    Apart(&'static str, fn()),
    /// A function in the guest's own namespaces, which it may leave changed.
    Last(&'static str, fn()),
}

impl Check {
    fn name(self) -> &'static str {
        let (Self::Test(name) | Self::Apart(name, _) | Self::Last(name, _)) = self;
        name
    }

    fn run(self) {
        match self {
            Self::Test(name) => namespace::run_test(name),
            Self::Apart(name, _) => {
                let mut again = isolated_self();
                again.args([&current_test(), "--exact", "--include-ignored", "--nocapture"]);
                assert!(again.env(APART, name).status().expect("run a check").success());
            }
            Self::Last(_, check) => check(),
        }
    }
}

pub(super) fn is_apart() -> bool {
    std::env::var_os(APART).is_some()
}

/// Call in a guest, as the whole of its body. One check's failure does not keep the others from running.
pub fn check_all(checks: &[Check]) {
    if let Ok(name) = std::env::var(APART) {
        let Some(Check::Apart(_, check)) = checks.iter().find(|it| it.name() == name) else {
            panic!("no check {name}");
        };
        namespace::prepare();
        return check();
    }
    let filter = std::env::var(FILTER).unwrap_or_default();
    let chosen = checks.iter().filter(|it| filter.split(',').any(|part| it.name().contains(part)));
    let mut results = Vec::new();
    for check in chosen {
        let start = Instant::now();
        let passed = catch_unwind(|| check.run()).is_ok();
        let verdict = if passed { "passed" } else { "failed" };
        println!("The check {} {verdict} after {:.1?}.", check.name(), start.elapsed());
        results.push((check.name(), passed));
    }
    assert!(!results.is_empty(), "{FILTER} matches no check");
    results.retain(|(_, passed)| !passed);
    assert!(results.is_empty(), "failed: {:?}", Vec::from_iter(results.iter().map(|it| it.0)));
}
