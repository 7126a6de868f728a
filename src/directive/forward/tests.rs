//! The defaults, what each option changes, and each error.

use testbed::pki::Authority;
use testbed::scratch::Scratch;

use super::*;
use crate::testing::*;
use crate::upstream::{Selection, Transport};
use crate::wire::Rcode;

#[test]
fn options() {
    let pick = |text: &str| parsed::<Forward>(text).0;
    let it = pick("forward . 192.0.2.1");
    assert_eq!((it.transport, it.selection), (Transport::Follow, Selection::Random));
    assert_eq!((it.max_fails, it.max_concurrent), (2, 2048));
    assert_eq!(
        [it.health_check.interval, it.read_timeout, it.expire],
        [0.5, 2.0, 10.0].map(seconds)
    );
    for (written, target) in [
        ("192.0.2.1", "192.0.2.1:53"),
        ("dns://192.0.2.1:54", "192.0.2.1:54"),
        ("tls://192.0.2.1", "tls://192.0.2.1:853"),
        ("2001:db8::1", "[2001:db8::1]:53"),
        ("[2001:db8::1]", "[2001:db8::1]:53"),
        ("tls://[2001:db8::1]:54", "tls://[2001:db8::1]:54"),
        ("./resolv.conf", "./resolv.conf"),
        ("dns:///etc/resolv.conf", "/etc/resolv.conf"),
        ("[192.0.2.1]:54", "192.0.2.1:54"),
        ("fe80::1%7", "[fe80::1%7]:53"),
        ("[fe80::1%lo]:54", "[fe80::1%1]:54"),
        ("tls://192.0.2.1%dns.example:54", "tls://192.0.2.1:54"),
        ("tls://[2001:db8::1%dns.example]:54", "tls://[2001:db8::1]:54"),
        ("tls://2001:db8::1%dns.example", "tls://[2001:db8::1]:853"),
        ("DNS.example.", "dns.example:53"),
        ("tls://dns.example%other.example:54", "tls://dns.example:54"),
        ("__PILLAR__UPSTREAM__SERVERS__", "/etc/resolv.conf"),
    ] {
        assert_eq!(pick(&format!("forward . {written}")).targets[0].to_string(), target);
    }
    #[rustfmt::skip]
    check_options("forward . tls://192.0.2.1", pick, &[
        ("except a b\nexcept c", |it| it.except = zones(&["a", "b", "c"])),
        ("force_tcp", |it| it.transport = Transport::ForceTcp),
        ("prefer_udp", |it| it.transport = Transport::PreferUdp),
        ("force_tcp\nprefer_udp", |it| it.transport = Transport::ForceTcp),
        ("policy random", |_| {}),
        ("policy round_robin", |it| it.selection = Selection::RoundRobin),
        ("policy sequential", |it| it.selection = Selection::Sequential),
        ("health_check 1.5s", |it| it.health_check.interval = seconds(1.5)),
        ("health_check 500ms domain a no_rec", |it| (it.health_check.domain, it.health_check.recursive) = (name("a"), false)),
        ("max_fails 0", |it| it.max_fails = 0),
        ("max_concurrent 1000", |it| it.max_concurrent = 1000),
        ("max_connect_attempts 3", |it| it.max_attempts = Some(3)),
        ("max_idle_conns 4", |it| it.max_idle_connections = Some(4)),
        ("max_connect_attempts 0\nmax_idle_conns 0\nmax_age 0\ntls", |_| {}),
        ("read_timeout 250000us", |it| it.read_timeout = seconds(0.25)),
        ("expire 1h", |it| it.expire = seconds(3600.0)),
        ("max_age 30s", |it| it.max_age = Some(seconds(30.0))),
        ("tls_servername dns.example", |it| it.tls.server_name = "dns.example".try_into().ok()),
        ("next nxdomain", |it| it.next = vec![Rcode::NXDOMAIN]),
        ("failover SERVFAIL REFUSED", |it| it.failover = vec![Rcode::SERVFAIL, Rcode::REFUSED]),
        ("next_on_nodata", |it| it.next_on_nodata = true),
        ("next BADVERS notimpl", |it| it.next = vec![Rcode(16), Rcode::NOTIMP]),
        ("resolver 192.0.2.2 [::1]:54", |it| it.resolvers = ["192.0.2.2:53", "[::1]:54"].map(address).into()),
        ("source_address 192.0.2.9", |it| it.source_address = Some([192, 0, 2, 9].into())),
        ("max_concurrent 0", |it| it.max_concurrent = 1_000_000),
        ("health_check 0", |it| it.health_check.interval = seconds(0.01)),
        ("failfast_all_unhealthy_upstreams", |it| it.fail_fast = true),
    ]);
}

#[test]
fn tls_files() {
    let (files, authority) = (Scratch::default(), Authority::default());
    let client = authority.client("client");
    files.write("ca", authority.certificate());
    files.write("cert", client.certificate);
    files.write("key", client.key);
    let option = |names: &[&str]| {
        let paths: Vec<_> = names.iter().map(|it| files.path(it).display().to_string()).collect();
        format!("forward . tls://192.0.2.1 {{\ntls {}\n}}", paths.join(" "))
    };
    for (names, has_identity, has_roots) in [
        (&["ca"][..], false, true),
        (&["cert", "key"], true, false),
        (&["cert", "key", "ca"], true, true),
    ] {
        let tls = parsed::<Forward>(&option(names)).0.tls;
        assert_eq!((tls.identity.is_some(), tls.roots.is_some()), (has_identity, has_roots));
    }
    assert_one(Severity::Error, &in_block(&option(&["key"])), 3, "holds no certificate");
    assert_one(Severity::Error, &in_block(&option(&["cert", "ca"])), 3, "holds no private key");
}

#[test]
fn warnings() {
    assert_warning(
        "forward . __PILLAR__CLUSTER__DNS__",
        2,
        "set $KUBE_DNS_UPSTREAM_SERVICE_HOST or $CLUSTER_DNS",
    );
    assert_warning(
        "forward . dns.example {\nresolver 127.0.0.1\n}",
        2,
        "own address, so it is not asked",
    );
}

#[test]
fn errors() {
    let sixteen = format!("forward .{}", " 192.0.2.1".repeat(16));
    assert_errors(&[
        ("forward", "is written `forward FROM TO...`"),
        ("forward 192.0.2.1", "is written `forward FROM TO...`"),
        (&sixteen, "16 upstreams are more than the limit of 15"),
        ("forward . 192.0.2.300", "is not an IP address"),
        ("forward . 192.0.2.1:0", "is not an IP address"),
        ("forward . tls://a/b", "is not an IP address"),
        ("forward . https://192.0.2.1", "https:// is not supported"),
        ("forward api.internal.* 192.0.2.1", "only `hosts` and `endpoints` take"),
        ("forward . a..b", "is not an IP address or a host name"),
        ("forward . [::1]53", "is not an IP address"),
        ("forward . fe80::1%nosuch0", "is not an IP address"),
        ("forward . tls://192.0.2.1%a { tls_servername b }", "has a server name of its own"),
        ("forward . ::1 { source_address 192.0.2.1 }", "cannot be reached from"),
    ]);
    assert_option_errors(
        "forward . tls://192.0.2.1",
        &[
            ("forcetcp", "did you mean `force_tcp`?"),
            ("force_tcp 1", "takes no arguments"),
            ("except", "is written `except ZONE...`"),
            ("policy fastest", "random|round_robin|sequential"),
            ("health_check 1s domain", "DURATION [no_rec] [domain NAME]"),
            ("health_check 1s norec", "DURATION [no_rec] [domain NAME]"),
            ("max_fails -1", "from 0 to"),
            ("read_timeout 0s", "at least 1ms"),
            ("expire 1d", "is not a duration"),
            ("next NXDOMIAN", "is not a response code"),
            ("failover NOERROR", "NOERROR is not a failure"),
            ("tls a b c d", "is written `tls [CERT KEY] [CA]`"),
            ("tls /absent/ca.pem", "cannot read /absent/ca.pem"),
            ("tls_servername a/b", "is not a host name"),
            ("max_concurrent -1", "from 0 to"),
            ("resolver dns.example", "`dns.example` is not an IP address"),
            ("source_address eth0", "is not an IP address"),
        ],
    );
}
