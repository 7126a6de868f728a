//! `reload`.

use std::net::TcpListener;

use serde_json::json;
use testbed::net::unique_address;
use testbed::process::Signal;
use testbed::sidecar::Site;

use super::*;

fn hosts(address: &str) -> String {
    format!("hosts /dev/null {{\nreload 0\n{address} a.test\n}}")
}

/// The exit code, and all that was printed.
fn reload(server: &Sidecar) -> (Option<i32>, String) {
    let output = subcommand(server, "reload").output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn waits_for_the_result_and_prints_every_problem() {
    let server = crate::site().start_block(&hosts("192.0.2.1"));
    let write = |directives: &str| server.site.write_corefile(&Site::root_block(directives));
    write(&hosts("192.0.2.2"));
    assert_eq!(reload(&server), (Some(0), "reloaded\n".into()));
    assert_eq!(server.addresses("a.test"), ["192.0.2.2"]);
    assert_eq!(reload(&server), (Some(0), "reloaded, but the Corefile had not changed\n".into()));

    write(&(0..30).map(|index| format!("wrong{index}\x1b\n")).collect::<String>());
    // The second time too, though a poll would not repeat itself.
    for _ in 0..2 {
        let (code, text) = reload(&server);
        assert_eq!((code, text.matches(": error: ").count()), (Some(1), 30), "{text}");
        assert!(text.contains("Corefile:35: error") && !text.contains('\x1b'), "{text}");
        assert!(text.ends_with("not reloaded; the old configuration stays in service\n"));
    }
    let result = json(&server, "reload");
    assert_eq!(json!([result["reloaded"], result["problems"][29]["line"]]), json!([false, 35]));
    assert_eq!(server.metric("coredns_reload_failed_total", &[]), 3.0);

    let rejected = || server.metric("sidecar_dns_reload_rejected", &[]);
    assert_eq!((&json(&server, "status")["reload_error"]["line"], rejected()), (&json!(6), 1.0));
    let status = subcommand(&server, "status").output().unwrap();
    let text = String::from_utf8(status.stdout).unwrap();
    assert!(status.status.success() && !text.contains('\x1b'), "{text}");
    assert!(text.contains("not reloaded: Corefile:6: unknown directive"), "{text}");

    // No check of the file could find this.
    let taken = TcpListener::bind(unique_address()).unwrap();
    let port = taken.local_addr().unwrap().port();
    server.site.write_corefile(&format!(".:{port} {{\nbind $IP\nwhoami\n}}"));
    let (code, text) = reload(&server);
    assert!(code == Some(1) && text.contains("in use"), "{text}");
    assert_eq!(server.addresses("a.test"), ["192.0.2.2"]);

    write(&format!("{}\nsearch_shortcut test", hosts("192.0.2.3")));
    let (code, text) = reload(&server);
    assert!(code == Some(0) && text.contains(": warning: "), "{text}");
    assert_eq!((&json(&server, "status")["reload_error"], rejected()), (&Value::Null, 0.0));
}

#[test]
fn fails_without_a_corefile_and_during_a_stop() {
    let site = crate::site();
    let (mut serve, upstream) = (site.command(), unique_address());
    let flags = format!("--listen $IP:$PORT --upstream {upstream} --control control.sock");
    serve.args(site.expand(&flags).split(' '));
    let server = site.start_with(&mut serve);
    let (code, text) = reload(&server);
    assert!(code == Some(1) && text.starts_with("error: nothing to reload"), "{text}");

    let server =
        crate::site().start(".:$PORT {\nbind $IP\nwhoami\nhealth $HTTP {\nlameduck 60s\n}\n}");
    server.process.signal(Signal::TERM);
    server.process.wait_for_log("lameduck");
    assert_eq!(reload(&server), (Some(1), "error: the server is shutting down\n".into()));
}
