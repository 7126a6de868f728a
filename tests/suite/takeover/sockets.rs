//! The serving process's sockets, capabilities and addresses.

use std::fs;

use testbed::dns;
use testbed::namespace::{add_address, isolated};
use testbed::node::CLUSTER_DNS;
use testbed::node::network::{dns_address, ip};
use testbed::process::{Process, Signal, command, run};
use testbed::sidecar::Site;
use testbed::wait::wait_until;

use super::fixture::LOCAL_IP;

const NET_ADMIN_AND_NET_RAW: u64 = 1 << 12 | 1 << 13;

#[test]
#[ignore = "needs namespaces"]
fn every_thread_gives_up_the_capability_and_a_reload_still_binds() {
    isolated(|| {
        let site = crate::site();
        site.files.write("hosts", "");
        site.write_corefile(&Site::root_block("multisocket 1\nhosts hosts"));
        let mut serve = site.serve_command();
        let server = site.start_with(serve.args(["--intercept", CLUSTER_DNS]));
        for thread in fs::read_dir(format!("/proc/{}/task", server.process.pid())).unwrap() {
            let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
            let permitted = status.lines().find_map(|line| line.strip_prefix("CapPrm:\t")).unwrap();
            let permitted = u64::from_str_radix(permitted, 16).unwrap();
            assert_eq!(permitted & NET_ADMIN_AND_NET_RAW, 0, "{status}");
        }

        // Only a transparent socket can bind an address that no interface has.
        let reload = |addresses: &str, workers: usize| {
            let more = format!(".:53 {{\nbind {addresses}\nmultisocket {workers}\nhosts hosts\n}}");
            server.site.write_corefile(&(Site::root_block("multisocket 2\nhosts hosts") + &more));
            server.process.signal(Signal::HUP);
        };
        reload(CLUSTER_DNS, 4);
        server.process.wait_for_log("reloaded the Corefile");
        add_address(CLUSTER_DNS);
        assert!(dns::is_answering(dns_address(CLUSTER_DNS)));

        reload(&format!("{CLUSTER_DNS} {LOCAL_IP}"), 64);
        server.process.wait_for_log("with --intercept, this change takes a restart");
        assert!(dns::is_answering(dns_address(CLUSTER_DNS)));
    });
}

/// The kernel closes a killed process's files from the highest down, and inotify takes milliseconds.
#[test]
#[ignore = "needs namespaces ss"]
fn its_sockets_come_after_its_other_files() {
    isolated(|| {
        let site = crate::site();
        site.files.write("hosts", "");
        site.write_corefile(&Site::root_block("multisocket 2\nhosts hosts"));
        let mut serve = site.serve_command();
        let server = site.start_with(serve.args(["--intercept", CLUSTER_DNS]));
        let listing = run(command("ss").args(["-lnptu", "src", &server.site.dns.to_string()]));
        let sockets = listing.split("fd=").skip(1).map(|rest| rest.split(')').next().unwrap());
        let mut sockets: Vec<u32> = sockets.map(|number| number.parse().unwrap()).collect();
        let files = fs::read_dir(format!("/proc/{}/fd", server.process.pid())).unwrap();
        let files = files.map(|file| file.unwrap().file_name().to_str().unwrap().parse().unwrap());
        let mut files: Vec<u32> = files.collect();
        sockets.sort_unstable();
        files.sort_unstable();
        assert_eq!(sockets, files[files.len() - 3..]);
    });
}

#[test]
#[ignore = "needs namespaces setpriv"]
fn names_the_capability_that_it_lacks() {
    isolated(|| {
        let site = crate::site();
        site.write_corefile(&Site::root_block("hosts hosts"));
        let mut setpriv = command("setpriv");
        setpriv.args(["--bounding-set=-net_admin,-net_raw", "--inh-caps=-net_admin,-net_raw"]);
        setpriv.current_dir(site.files.root()).arg(&site.binary).args(["--intercept", CLUSTER_DNS]);
        let mut server = Process::spawn(&mut setpriv);
        assert!(!server.wait_for_exit().success());
        assert!(server.log().contains("NET_RAW"), "{}", server.log());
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
        let status = || String::from_utf8(server.control(&["status"]).stdout).unwrap();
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
