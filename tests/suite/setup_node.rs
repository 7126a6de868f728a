//! `setup-node`, in a network namespace.

use std::net::UdpSocket;

use testbed::namespace::isolated;
use testbed::process::{command, run};

use crate::site;

const V4: &str = "169.254.20.11";
const V6: &str = "fd00:90de:d95::2";

fn setup_node(arguments: &[&str]) -> String {
    run(site().command().arg("setup-node").args(arguments))
}

fn ip(arguments: &str) -> String {
    run(command("ip").arg("-oneline").args(arguments.split(' ')))
}

#[test]
#[ignore = "needs namespaces"]
fn adds_addresses_that_can_be_bound_at_once_and_undoes_it() {
    isolated(|| {
        let has_dummies = command("ip").args(["link", "add", "probe", "type", "dummy"]).output();
        let interface = if has_dummies.unwrap().status.success() { "sidecar-dns" } else { "lo" };
        let before = [ip("link"), ip("address")];

        assert!(setup_node(&[V4, V6]).contains(&format!("added {V4} to {interface}\n")));
        for address in [V4, V6] {
            UdpSocket::bind((address, 53)).unwrap();
        }
        let added = ip(&format!("address show dev {interface}"));
        assert!(added.contains(&format!("{V4}/32 scope link")), "{added}");
        assert!(added.contains(&format!("{V6}/128")), "{added}");

        assert!(setup_node(&[V4, V6]).contains("already"));
        assert_eq!(ip(&format!("address show dev {interface}")), added);

        for expected in ["removed", "neither"] {
            assert!(setup_node(&["--undo", V4, V6]).contains(expected));
            assert_eq!([ip("link"), ip("address")], before);
        }
    });
}

#[test]
#[ignore = "needs namespaces"]
fn deletes_its_interface_with_the_last_address_and_touches_no_other() {
    isolated(|| {
        // Bridges stand in for dummies, which some kernels lack.
        ip("link add sidecar-dns type bridge");
        ip("link add nodelocaldns type bridge");
        ip(&format!("address add {V4} dev nodelocaldns"));

        setup_node(&[V4, V6]);
        assert!(ip("address show up dev sidecar-dns").contains(V4));
        setup_node(&["--undo", V6]);
        assert!(ip("address show dev sidecar-dns").contains(V4));
        setup_node(&["--undo", V4]);
        assert!(!ip("link").contains("sidecar-dns"));
        assert!(ip("address show dev nodelocaldns").contains(V4));
    });
}

#[test]
#[ignore = "needs namespaces setpriv"]
fn names_the_capability_that_it_lacks() {
    isolated(|| {
        let mut setpriv = command("setpriv");
        setpriv.args(["--bounding-set=-net_admin", "--inh-caps=-net_admin"]).arg(site().binary);
        let output = setpriv.args(["setup-node", V4]).output().unwrap();
        assert!(!output.status.success());
        assert!(String::from_utf8_lossy(&output.stderr).contains("NET_ADMIN"), "{output:?}");
    });
}

#[test]
#[ignore = "needs namespaces"]
fn refuses_a_bad_address_before_it_adds_any() {
    isolated(|| {
        let before = ip("address");
        for bad in ["169.254.20.11/32", "dns", "0.0.0.0", "127.0.0.1", "224.0.0.1", "fe80::1"] {
            let output = site().command().args(["setup-node", V4, bad]).output().unwrap();
            assert!(!output.status.success(), "{bad}");
            assert!(String::from_utf8_lossy(&output.stderr).contains(bad), "{output:?}");
        }
        assert_eq!(ip("address"), before);
    });
}
