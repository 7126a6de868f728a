//! Upstreams that point back at us.

use testbed::dns::ResponseCode;
use testbed::http;
use testbed::process::Signal;
use testbed::scripted::Scripted;
use testbed::sidecar::{Sidecar, Site};
use testbed::wait::wait_until;

use super::{LOCAL, code, forward, host, serve};

fn is_looping(server: &Sidecar) -> bool {
    server.metric("sidecar_dns_upstream_looping", &[]) == 1.0
}

#[test]
fn a_loop_that_begins_later_fails_only_forwarded_queries_until_it_ends() {
    let origin = Scripted::constant(host(1));
    let middle = crate::site().start_block(&forward(&[origin.address], ""));
    let point_middle_at = |address| {
        middle.site.write_corefile(&Site::root_block(&forward(&[address], "")));
        let reloads = middle.metric("sidecar_dns_reloads_total", &[]);
        middle.process.signal(Signal::USR1);
        wait_until("the reload", || middle.metric("sidecar_dns_reloads_total", &[]) > reloads);
    };
    let server = serve(&format!("loop\n{}", forward(&[middle.site.dns], "")));
    assert_eq!(server.addresses("a.example"), ["198.51.100.1"]);
    wait_until("the probe at start", || origin.received().len() == 2);

    point_middle_at(server.site.dns);
    assert_eq!(code(&server, "b.example"), ResponseCode::ServFail);
    server.process.wait_for_log(&format!(
        "[ERROR] forwarding loop: upstream {} sends our queries back",
        middle.site.dns
    ));
    assert!(is_looping(&server));
    assert_eq!(code(&server, "c.example"), ResponseCode::ServFail);
    server.process.wait_for_log("c.example. A: every upstream sends our queries back to us");
    assert_eq!(server.addresses(LOCAL), ["192.0.2.5"]);
    assert_eq!(http::get(server.site.http, "/health").status, 200);

    point_middle_at(origin.address);
    server.wait_for_addresses("d.example", &["198.51.100.1"]);
    server.process.wait_for_log("has ended");
    assert_eq!(server.metric("sidecar_dns_loops_total", &[]), 1.0);
}

#[test]
fn an_upstream_that_is_ourselves_is_left_out_from_the_start() {
    let good = Scripted::constant(host(1));
    let server =
        serve(&format!("loop\nforward . $IP:$PORT {} {{\npolicy sequential\n}}", good.address));
    wait_until("the loop to be found", || is_looping(&server));
    assert_eq!(server.addresses("a.example"), ["198.51.100.1"]);
    assert_eq!(server.metric("coredns_dns_requests_total", &["type=\"A\""]), 1.0);
}

#[test]
fn a_loop_behind_next_is_found() {
    let denying = Scripted::start(super::fail_with(ResponseCode::NXDomain));
    let first = forward(&[denying.address], "next NXDOMAIN");
    let server = serve(&format!("loop\n{first}forward . $IP:$PORT"));
    wait_until("the loop to be found", || is_looping(&server));
}
