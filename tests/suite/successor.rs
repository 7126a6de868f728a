//! A new server with `multisocket` joins a running one only when it can answer too.

use testbed::dns::{self, ResponseCode};
use testbed::net::unique_address;
use testbed::process::{Process, Signal};
use testbed::scripted::Scripted;
use testbed::sidecar::{Sidecar, Site};
use testbed::wait::wait_until;

use crate::log_text::SERVES;

const NAME: &str = "api.internal.demo.k8s.local";

fn start_beside(old: &Sidecar, directives: &str) -> Process {
    let corefile = Site::root_block(&format!("multisocket 1\n{directives}"));
    old.site.files.write("new.conf", old.site.expand(&corefile));
    Process::spawn(old.site.command().args(["-conf", "new.conf", "--control", "new.sock"]))
}

/// The new server's hosts file does not exist yet.
fn old_and_waiting() -> (Sidecar, Process) {
    let site = crate::site();
    site.files.write("old.hosts", format!("192.0.2.1 {NAME}\n"));
    let old = site.start_block("multisocket 1\nhosts old.hosts");
    let new = start_beside(&old, "hosts new.hosts");
    new.wait_for_log("leaving the queries to the running server");
    (old, new)
}

#[test]
fn takes_no_query_until_it_has_its_records() {
    let (old, _new) = old_and_waiting();
    // Each query comes from a new port, so the kernel would share them out.
    for _ in 0..50 {
        assert_eq!(old.addresses(NAME), ["192.0.2.1"]);
    }
    old.site.files.replace("new.hosts", format!("192.0.2.2 {NAME}\n"));
    old.wait_for_addresses(NAME, &["192.0.2.2"]);
}

#[test]
fn serves_what_it_can_once_the_old_one_is_gone() {
    let (mut old, _new) = old_and_waiting();
    old.process.kill();
    wait_until("the new server to answer", || dns::is_answering(old.site.dns));
}

#[test]
fn stops_on_a_signal_while_it_waits() {
    let (_old, mut new) = old_and_waiting();
    new.terminate();
}

#[test]
fn takes_no_query_while_its_upstream_is_wrong_and_joins_once_that_is_corrected() {
    let replying = |code| Scripted::start(move |exchange| exchange.send(&exchange.reply(code)));
    let (cluster_dns, stranger) =
        (replying(ResponseCode::NoError), replying(ResponseCode::NXDomain));
    let right = format!("forward . {}", cluster_dns.address);
    let old = crate::site().start_block(&format!("multisocket 1\n{right}"));
    for (wrong, cause) in [
        (unique_address(), "has not answered"),
        (stranger.address, "does not know cluster.local"),
        (old.site.dns, "is our own address"),
    ] {
        let new = start_beside(&old, &format!("forward . {wrong}"));
        new.wait_for_log(&format!("{wrong} {cause}"));
        let status = old.site.command().args(["status", "--control", "new.sock"]).output().unwrap();
        assert!(!status.status.success());
        assert!(String::from_utf8_lossy(&status.stdout).contains(cause), "{status:?}");
        for _ in 0..50 {
            let reply = old.ask("web.default.svc.cluster.local", dns::RecordType::A);
            assert_eq!(reply.metadata.response_code, ResponseCode::NoError);
        }
        let corrected = Site::root_block(&format!("multisocket 1\n{right}"));
        old.site.files.replace("new.conf", old.site.expand(&corrected));
        new.signal(Signal::HUP);
        new.wait_for_log(SERVES);
    }
}

#[test]
fn waits_for_each_forward_even_if_it_is_down_for_the_old_one_too() {
    let (working, late) = (Scripted::constant([192, 0, 2, 1].into()), unique_address());
    let forwards = format!("forward corp.example {late}\nforward . {}", working.address);
    let old = crate::site().start_block(&format!("multisocket 1\n{forwards}"));
    let new = start_beside(&old, &forwards);
    let silent = |upstream| format!("{upstream} has not answered");
    new.wait_for_log(&format!("new.conf:7: upstream {}", silent(late)));
    assert!(!new.log().contains(&silent(working.address)), "{}", new.log());
    assert!(!new.log().contains(SERVES));
    let mut status = old.site.command();
    let status = status.args(["status", "--json", "--control", "new.sock"]).output().unwrap();
    let status: serde_json::Value = serde_json::from_slice(&status.stdout).unwrap();
    assert_eq!([0, 1].map(|index| &status["upstreams"][index]["standing"]), ["down", "healthy"]);
    let _late = Scripted::start_at(late, |it| it.send(&it.reply(ResponseCode::Refused)));
    new.wait_for_log(SERVES);
}
