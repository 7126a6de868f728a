//! `top`.

use serde_json::json;
use testbed::process::{command, run};

use super::*;

fn column(rows: &Value, key: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

#[test]
fn ranks_clients_and_names() {
    let (server, _upstream) = start();
    let (noisy, quiet) = (client(&server, 7), client(&server, 8));
    let top = top_of(&server, || {
        json(&server, "flush");
        (0..300).for_each(|_| drop(ask(&noisy, "www.example")));
        (0..20).for_each(|_| drop(ask(&quiet, "no.k8s.local")));
        (0..3).for_each(|_| drop(ask(&quiet, "broken.example")));
        ask(&quiet, "slow.example");
    });
    let counts = |it: &Value| json!([it["queries"], it["cached"], it["nxdomain"], it["errors"]]);
    assert_eq!(counts(&top["total"]), json!([324, 301, 20, 3]), "{top}");
    assert_eq!(column(&top["clients"], "client"), json!(["127.0.0.7", "127.0.0.8"]));
    assert_eq!(counts(&top["clients"][0]), json!([300, 299, 0, 0]));
    assert_eq!(column(&top["names"], "queries"), json!([300, 20, 3, 1]));
    assert_eq!(top["names"][0]["name"], "www.example");
    assert_eq!(column(&top["failing"], "name"), json!(["broken.example", "no.k8s.local"]));
    let number = |value: &Value| value.as_f64().unwrap();
    let slowest = &top["slowest"][0];
    assert!(slowest["name"] == "slow.example" && number(&slowest["mean_ms"]) >= 900.0, "{top}");
    assert!((number(&top["total"]["per_second"]) * number(&top["seconds"]) - 324.0).abs() < 1.0);
    assert_eq!(json!([top["dropped"], top["untracked_by_name"]]), json!([0, 0]));
}

#[test]
fn a_flood_of_new_names_hides_no_busy_one_and_is_owned_up_to() {
    let (server, _upstream) = start();
    let socket = client(&server, 7);
    let top = top_of(&server, || {
        for index in 0..6000 {
            ask(&socket, &format!("n{}.k8s.local", if index % 100 == 0 { 0 } else { index }));
        }
    });
    let count = |value: &Value| value.as_u64().unwrap();
    assert_eq!(count(&top["total"]["queries"]) + count(&top["dropped"]), 6000);
    assert_eq!(top["names"][0]["name"], "n0.k8s.local");
    assert!(count(&top["untracked_by_name"]) >= 2048, "{top}");
}

#[test]
fn names_reach_the_terminal_as_text() {
    let (server, _upstream) = start();
    assert!(run(&mut subcommand(&server, "top --for 0.1")).starts_with("no queries in "));
    let mut top = Process::spawn(&mut subcommand(&server, "top --for 2"));
    wait_until("top to end", || {
        dns::udp(server.site.dns, &hostile_query());
        top.exit_status().is_some()
    });
    assert_shows_hostile_name_as_text(&top.log());
}

#[test]
#[ignore = "needs script stty"]
fn refreshes_on_a_terminal_and_fits_it() {
    let (server, _upstream) = start();
    let line = r#"stty rows 24; exec "$BINARY" top --control control.sock"#;
    let mut script = command("script");
    script.args(["--quiet", "--command", line, "/dev/null"]).current_dir(server.site.files.root());
    let terminal =
        Process::spawn(script.env("BINARY", &server.site.binary).env("SHELL", "/bin/sh"));
    let sockets: Vec<_> = (1..=12).map(|host| client(&server, host)).collect();
    let screens = wait_for("two whole screens", PATIENCE, || {
        for (index, socket) in sockets.iter().enumerate() {
            ask(socket, &format!("n{index}.k8s.local"));
        }
        let screens: Vec<_> = terminal.log().split("\x1b[2J").map(str::to_owned).collect();
        (screens.len() > 4).then_some(screens)
    });
    for screen in &screens[2..4] {
        assert!(screen.contains("CLIENT") && screen.contains("SLOWEST NAME"), "{screen}");
        assert!((18..=24).contains(&screen.lines().count()), "{screen}");
    }
}
