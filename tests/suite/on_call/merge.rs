//! One report of several servers, as the kubectl plugin has it made.

use std::fs::File;
use std::process::Output;

use serde_json::json;

use super::*;

fn merge(server: &Sidecar, arguments: &[&str], lines: &[String]) -> Output {
    let input = File::open(server.site.files.write("input", lines.join("\n"))).unwrap();
    server.site.command().arg("merge").args(arguments).stdin(input).output().unwrap()
}

#[test]
fn rankings_are_added_up_and_a_node_that_fails_is_named() {
    let (server, _upstream) = start();
    let report = |names: &[(&str, usize)]| {
        let all = names.iter().flat_map(|&(name, times)| std::iter::repeat_n(name, times));
        top_of(&server, || all.clone().for_each(|name| drop(server.ask(name, RecordType::A))))
    };
    let mut lines = vec![
        format!("one a {}", report(&[("a.test", 4), ("both.test", 3), ("broken.test", 1)])),
        format!("two b {}", report(&[("b.test", 5), ("both.test", 3)])),
    ];
    let output = merge(&server, &["top", "--json"], &lines);
    let top: Value = serde_json::from_slice(&output.stdout).unwrap();
    let names =
        top["names"].as_array().unwrap().iter().map(|it| json!([it["name"], it["queries"]]));
    assert_eq!(
        Value::from_iter(names),
        json!([["both.test", 6], ["b.test", 5], ["a.test", 4], ["broken.test", 1]])
    );
    let figures =
        [&top["total"]["queries"], &top["failing"][0]["errors"], &top["untracked_by_name"]];
    assert_eq!((json!(figures), output.status.code()), (json!([16, 1, 0]), Some(0)));

    lines.push("three c no route \x1b[2J".into());
    let output = merge(&server, &["top"], &lines);
    let (text, errors) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(text.starts_with("16 queries") && output.status.code() == Some(1), "{output:?}");
    assert!(
        errors.contains("three (c) is left out: no route") && !errors.contains('\x1b'),
        "{errors}"
    );
}

#[test]
fn status_has_a_line_a_node_with_trouble_last() {
    let (server, _upstream) = start();
    let (good, mut bad) = (json(&server, "status"), json(&server, "status"));
    (bad["ready"], bad["unready"]) = (false.into(), json!(["no \x1b[2J data"]));
    let lines = [format!("a pod-a {bad}"), "b pod-b {\"ready\":".into(), format!("c pod-c {good}")];
    let output = merge(&server, &["status"], &lines);
    let text = String::from_utf8(output.stdout).unwrap();
    let rows = Vec::from_iter(
        text.lines().skip(1).map(|it| Vec::from_iter(it.split_whitespace()).join(" ")),
    );
    assert!(rows[0].starts_with("c pod-c yes") && rows[0].ends_with(" ok"), "{text}");
    assert!(rows[1].starts_with("a pod-a NO") && rows[1].ends_with("[2J data"), "{text}");
    assert!(rows[2].starts_with("b pod-b ?") && rows[2].contains("cannot be read"), "{text}");
    assert_eq!(
        (&rows[4][..], output.status.code()),
        ("3 servers: 1 ready, 2 with trouble", Some(1))
    );
    assert!(!text.contains('\x1b') && merge(&server, &["status"], &lines[2..]).status.success());
}

#[test]
fn status_names_the_troubles_of_a_server_that_an_upgrade_has_not_reached() {
    let (server, upstream) = start();
    let mut old = json(&server, "status");
    old.as_object_mut().unwrap().remove("search_shortcut");
    old["upstreams"][0]["standing"] = "down".into();
    old["kernel_cache"] = json!({
        "interfaces": [], "pods": 3, "skipped_pods": 0, "entries": 4, "replies": 5, "retries": 0,
        "saved": 0, "outage": true, "trouble": "no room",
    });
    let output = merge(&server, &["status"], &[format!("a pod-a {old}")]);
    let text = String::from_utf8(output.stdout).unwrap();
    let row = Vec::from_iter(text.lines().nth(1).unwrap().split_whitespace()).join(" ");
    let troubles = "the cluster's DNS answers no pod; kernel cache: no room";
    assert!(
        row.ends_with(&format!(" 3 4 5 - - {troubles}; {} is down", upstream.address)),
        "{text}"
    );
}

#[test]
fn rows_that_do_not_fit_are_counted_and_a_common_name_keeps_its_sum() {
    let (server, _upstream) = start();
    let mut report = top_of(&server, || drop(server.ask("common.test", RecordType::A)));
    let common = report["names"][0].clone();
    report["total"]["queries"] = 100.into();
    let lines = Vec::from_iter((0..100).map(|node| {
        let own = (1..100).map(|number| {
            let mut row = common.clone();
            row["name"] = format!("n{number}.node{node}.test").into();
            row
        });
        report["names"] = own.chain([common.clone()]).collect();
        format!("node{node} pod {report}")
    }));
    let top: Value =
        serde_json::from_slice(&merge(&server, &["top", "--json"], &lines).stdout).unwrap();
    let first = &top["names"][0];
    assert_eq!(json!([first["name"], first["queries"]]), json!(["common.test", 100]));
    assert!((5000..9900).contains(&top["untracked_by_name"].as_u64().unwrap()), "{top}");
}
