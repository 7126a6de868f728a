//! Flags and subcommands.

mod control_socket;
mod offline;
mod remote;
mod serving;

use std::process::Output;

use serde_json::Value;
use testbed::sidecar::Site;

/// Runs the binary in the site's folder. `line` is split at spaces, after `$IP` and the like are filled in.
fn invoke(site: &Site, line: &str) -> Output {
    site.command().args(site.expand(line).split(' ')).output().unwrap()
}

/// Standard output, of a run that ended with this code.
#[track_caller]
fn printed(output: Output, code: i32) -> String {
    assert_eq!(output.status.code(), Some(code), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn parsed(output: Output, code: i32) -> Value {
    serde_json::from_str(&printed(output, code)).unwrap()
}

#[track_caller]
fn assert_fails(output: Output, code: i32, message: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(stderr.contains(message), "expected {message:?} in {stderr:?}");
    assert_eq!(printed(output, code), "");
}
