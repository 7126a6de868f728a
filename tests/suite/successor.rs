//! A new server with `multisocket` joins a running one only when it can answer too.

use testbed::dns;
use testbed::process::{Process, Signal};
use testbed::sidecar::{Sidecar, Site};
use testbed::wait::wait_until;

const NAME: &str = "api.internal.demo.k8s.local";

/// The new server's hosts file does not exist yet.
fn old_and_waiting() -> (Sidecar, Process) {
    let site = crate::site();
    site.files.write("old.hosts", format!("192.0.2.1 {NAME}\n"));
    let old = site.start_block("multisocket 1\nhosts old.hosts");
    let corefile = old.site.expand(&Site::root_block("multisocket 1\nhosts new.hosts"));
    old.site.files.write("new.conf", corefile);
    let new =
        Process::spawn(old.site.command().args(["-conf", "new.conf", "--control", "new.sock"]));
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
    new.signal(Signal::TERM);
    assert!(new.wait_for_exit().success());
}
