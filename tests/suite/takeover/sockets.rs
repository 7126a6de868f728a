//! The serving process's sockets, capabilities and addresses.

use testbed::dns;
use testbed::namespace::{add_address, isolated};
use testbed::node::CLUSTER_DNS;
use testbed::node::network::{dns_address, ip};
use testbed::pods::LOCAL_IP;
use testbed::process::{command, run};
use testbed::sidecar::Site;
use testbed::wait::wait_until;

#[test]
#[ignore = "needs namespaces ss"]
fn the_intercepted_address_gets_no_socket_and_failed_reloads_cost_nothing() {
    isolated(|| {
        let site = crate::site();
        site.files.write("hosts", "");
        site.write_corefile(&Site::root_block("hosts hosts"));
        let mut serve = site.serve_command();
        let server = site.start_with(serve.args(["--intercept", CLUSTER_DNS, "--netns-dir", "."]));
        let reloads = |more: &str| {
            let block = format!(".:5300 {{\nbind {CLUSTER_DNS} {LOCAL_IP} {more}\nhosts hosts\n}}");
            server.site.write_corefile(&(Site::root_block("hosts hosts") + &block));
            server.control(&["reload"]).status.success()
        };
        add_address("192.0.2.1");
        let _in_use = std::net::UdpSocket::bind("192.0.2.1:5300").unwrap();
        assert!((0..20).all(|_| !reloads("192.0.2.1")));
        assert!(reloads(""));
        // Our own address may come later.
        add_address(LOCAL_IP);
        wait_until("an answer", || dns::is_answering((dns_address(LOCAL_IP).ip(), 5300).into()));
        assert_eq!(run(command("ss").args(["-Hlntu", "src", CLUSTER_DNS])), "");
    });
}

#[test]
#[ignore = "needs namespaces"]
fn a_lost_address_shows_in_the_log_the_status_and_the_metrics() {
    isolated(|| {
        add_address(LOCAL_IP);
        let server = crate::site().start_block(&format!("bind {LOCAL_IP}\nhosts hosts"));
        let label = format!("address=\"{LOCAL_IP}\"");
        let figures = || {
            ["sidecar_dns_address_missing", "sidecar_dns_address_losses_total"]
                .map(|name| server.metric(name, &[&label]))
        };
        let status = || server.text(&["status"]);
        let complaint = format!("no interface has {LOCAL_IP}");
        assert_eq!(figures(), [0.0, 0.0]);

        ip(&format!("address delete {LOCAL_IP}/32 dev lo"));
        server.process.wait_for_log(&complaint);
        assert!(status().contains(&complaint), "{}", status());
        assert_eq!(figures(), [1.0, 1.0]);

        add_address(LOCAL_IP);
        server.process.wait_for_log(&format!("{LOCAL_IP} is back"));
        assert!(!status().contains(&complaint));
        assert_eq!(figures(), [0.0, 1.0]);
        assert!(dns::is_answering((dns_address(LOCAL_IP).ip(), server.site.dns.port()).into()));
    });
}

#[test]
#[ignore = "needs namespaces"]
fn binds_an_interface_whose_ipv6_address_is_still_tentative() {
    isolated(|| {
        // Duplicate detection cannot begin until the other end is up.
        ip("link add near up type veth peer far");
        ip("address add 2001:db8::53/64 dev near");
        assert!(ip("address show dev near").contains("tentative"));
        let server = crate::site().start_block("bind near\nhosts hosts");
        ip("link set far up");
        let address = (dns_address("2001:db8::53").ip(), server.site.dns.port()).into();
        wait_until("the address to answer", || dns::is_answering(address));
    });
}
