//! What was released keeps working. `surface.txt` lists it, as this test read it from the released binary.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::Value;
use testbed::http::get;
use testbed::namespace::isolated;
use testbed::net::unique_address;
use testbed::process::run;
use testbed::sidecar::Sidecar;

use crate::directives::exercised;
use crate::site;

#[test]
fn every_released_flag_field_route_and_metric_is_still_there() {
    let (server, _upstream) = exercised();
    let parts =
        [command_line(), exit_codes(&server), routes_and_metrics(&server), json_fields(&server)];
    let today: BTreeSet<_> = parts.into_iter().flatten().collect();
    // A release copies this over surface.txt.
    let listing: String = today.iter().map(|line| format!("{line}\n")).collect();
    fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join("surface.txt"), listing).unwrap();

    let released = include_str!("surface.txt").lines();
    let lost: Vec<_> = released.filter(|line| !today.contains(*line)).collect();
    assert!(lost.is_empty(), "{lost:#?}");
}

/// In namespaces, since the server dials the stored addresses.
#[test]
#[ignore = "needs namespaces"]
fn a_version_1_state_file_is_served_whole() {
    isolated(serve_the_state_file);
}

fn serve_the_state_file() {
    let state = include_str!("../../../src/source/endpoints/state-v1.json");
    let site = site();
    site.files.write("state", state);
    let (nowhere, user) = (unique_address(), "users: [{ name: u, user: { token: t } }]");
    site.files.write(
        "kubeconfig",
        format!(
            "clusters: [{{ name: c, cluster: {{ server: 'http://{nowhere}' }} }}]\n{user}\n\
             contexts: [{{ name: x, context: {{ cluster: c, user: u }} }}]\ncurrent-context: x\n"
        ),
    );
    let server = site.start_block("endpoints {\nkubeconfig kubeconfig\nstate state\nservice default/registry registry.k8s.local\n}");
    let records = String::from_utf8(server.control(&["records"]).stdout).unwrap();
    let stored = state.split('"').filter(|text| text.parse::<std::net::IpAddr>().is_ok());
    let stored: Vec<_> = stored.collect();
    assert!(
        stored.len() == 4 && stored.iter().all(|address| records.contains(address)),
        "{stored:?}\n{records}"
    );
}

fn command_line() -> Vec<String> {
    let site = site();
    let help = |command: &[&str]| run(site.command().args(command).arg("--help"));
    let section = |text: &str, title: &str| -> Vec<String> {
        let lines = text.lines().skip_while(|line| *line != title).skip(1);
        let lines = lines.take_while(|line| !line.is_empty());
        // Where the flags are long, each description has a line of its own, indented further.
        let lines = lines.filter(|line| !line.starts_with("        "));
        lines.filter_map(|line| Some(line.trim().split("  ").next()?.to_owned())).collect()
    };
    let main = help(&[]);
    let mut surface: Vec<_> =
        section(&main, "Options:").iter().map(|it| format!("flag {it}")).collect();
    for name in section(&main, "Commands:").iter().filter(|name| *name != "help") {
        surface.push(format!("subcommand {name}"));
        surface.extend(
            section(&help(&[name]), "Options:").iter().map(|it| format!("flag {name} {it}")),
        );
    }
    surface.extend(run(site.command().arg("-plugins")).lines().map(|it| format!("directive {it}")));
    surface
}

fn exit_codes(server: &Sidecar) -> Vec<String> {
    server.site.files.write("bad", ". {\nunknown\n}");
    let commands = [
        "-version",
        "--unknown",
        "-conf bad",
        "check",
        "check -conf bad",
        "check -conf absent",
        "status --control control.sock",
        "status --control absent",
        "explain a..b --control control.sock",
        "stub",
    ];
    let code =
        |line: &str| server.site.command().args(line.split(' ')).output().unwrap().status.code();
    commands.map(|line| format!("exit {} of {line}", code(line).unwrap())).into()
}

fn json_fields(server: &Sidecar) -> Vec<String> {
    let mut outputs = Vec::new();
    for command in ["status", "records", "explain a.k8s.local", "explain www.example", "flush"] {
        let arguments: Vec<_> = command.split(' ').chain(["--json"]).collect();
        outputs.push((arguments[0], server.control(&arguments)));
    }
    outputs.push((
        "check",
        server.site.command().args(["check", "-conf", "bad", "--json"]).output().unwrap(),
    ));
    let fields = |(name, output): (&str, std::process::Output)| {
        leaves(format!("json {name} "), &serde_json::from_slice(&output.stdout).unwrap())
    };
    outputs.into_iter().flat_map(fields).collect()
}

/// The path and type of each plain value.
fn leaves(path: String, value: &Value) -> Vec<String> {
    let kind = match value {
        Value::Array(items) => {
            return items.iter().flat_map(|it| leaves(format!("{path}[]"), it)).collect();
        }
        Value::Object(fields) => {
            return fields
                .iter()
                .flat_map(|(name, it)| leaves(format!("{path}.{name}"), it))
                .collect();
        }
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
    };
    vec![format!("{path} {kind}")]
}

fn routes_and_metrics(server: &Sidecar) -> Vec<String> {
    let status = |path| format!("route {path} {}", get(server.site.http, path).status);
    let label = regex::Regex::new(r#"[{,](\w+)=""#).unwrap();
    let page = get(server.site.http, "/metrics").body;
    let metrics = page.lines().filter(|line| !line.starts_with("# HELP")).map(|line| {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            return format!("metric {name_and_type}");
        }
        let labels: BTreeSet<_> =
            label.captures_iter(line).map(|found| found[1].to_owned()).collect();
        format!(
            "metric {} {{{}}}",
            line.split(['{', ' ']).next().unwrap(),
            Vec::from_iter(labels).join(",")
        )
    });
    ["/health", "/ready", "/metrics"].map(status).into_iter().chain(metrics).collect()
}
