//! `--http-ip`, which leaves an HTTP port free on the node's other addresses.

use std::net::TcpListener;

use testbed::http::get;
use testbed::namespace::{add_address, isolated};
use testbed::process::Process;

/// Where kubespray's node cache serves its health check.
const THEIRS: &str = "169.254.25.10:9254";

#[test]
#[ignore = "needs namespaces"]
fn a_node_cache_has_the_same_port_on_its_own_address_whichever_starts_first() {
    isolated(|| {
        ["169.254.25.10", "192.0.2.10", "2001:db8::10"].into_iter().for_each(add_address);
        let site = crate::site();
        site.write_corefile(".:$PORT {\nbind $IP\nwhoami\nhealth :9254\nprometheus $HTTP\n}");
        let start = |ips: &[&str]| {
            let flags = ips.iter().flat_map(|ip| ["--http-ip", ip]);
            let server = Process::spawn(site.serve_command().args(flags));
            server.wait_for_log(" serves ");
            server
        };

        let everywhere = start(&[]);
        assert!(TcpListener::bind(THEIRS).is_err());
        drop(everywhere);

        // No interface has the last one.
        let ips = ["192.0.2.10", "2001:db8::10", "127.0.0.1", "192.0.2.99"];
        let first = start(&ips);
        let _theirs = TcpListener::bind(THEIRS).unwrap();
        drop(first);
        let _second = start(&ips);
        for address in ["192.0.2.10:9254", "[2001:db8::10]:9254", "127.0.0.1:9254"] {
            assert_eq!(get(address.parse().unwrap(), "/health").status, 200);
        }
        assert_eq!(get(site.http, "/metrics").status, 200);
    });
}
