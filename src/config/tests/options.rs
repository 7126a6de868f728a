//! Each directive's defaults, and that each option changes what it should and nothing else.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::time::Duration;

use testbed::pki::Authority;
use testbed::scratch::Scratch;

use super::*;
use crate::wire::{Name, Rcode, RecordType};

/// The options as written, and the change that they make to the defaults.
type Row<T> = (&'static str, fn(&mut T));

fn check_options<T: PartialEq + Debug>(head: &str, pick: fn(Block) -> T, rows: &[Row<T>]) {
    for (options, change) in rows {
        let mut expected = pick(block(head));
        change(&mut expected);
        assert_eq!(pick(block(&format!("{head} {{\n{options}\n}}"))), expected, "{options}");
    }
}

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

#[test]
fn hosts() {
    let pick = |mut block: Block| block.hosts.remove(0).value;
    let Hosts { file, scope, loopback, .. } = pick(block("hosts"));
    assert_eq!(file, HostsFile { path: "/etc/hosts".into(), reload: Some(seconds(5.0)) });
    assert_eq!((scope.ttl, scope.reverse, loopback), (3600, true, Loopback::Keep));
    assert_eq!(scope.patterns, [ZonePattern::Zone(Name::root())]);
    assert_eq!(
        pick(block("hosts file *.k8s.local api.internal.*")).scope.patterns,
        [ZonePattern::Zone(name("k8s.local")), ZonePattern::Prefix(name("api.internal"))]
    );
    #[rustfmt::skip]
    check_options("hosts", pick, &[
        ("ttl 30", |it| it.scope.ttl = 30),
        ("reload 1m30s", |it| it.file.reload = Some(seconds(90.0))),
        ("reload 0", |it| it.file.reload = None),
        ("no_reverse", |it| it.scope.reverse = false),
        ("fallthrough", |it| it.scope.fallthrough = Zones::everything()),
        ("fallthrough a b", |it| it.scope.fallthrough = zones(&["a", "b"])),
        ("fallthrough_unsupported", |it| it.scope.fallthrough_unsupported = true),
        ("loopback keep", |_| {}),
        ("loopback drop", |it| it.loopback = Loopback::Replace { with: None, always: false }),
        ("loopback 192.0.2.1 always", |it| it.loopback = Loopback::Replace { with: Some([192, 0, 2, 1].into()), always: true }),
    ]);
    let inline = pick(block("hosts {\n192.0.2.1 a B.\nfe80::1%eth0 c\n}")).inline;
    let show = |it: &Located<HostsEntry>| format!("{} {} {}", it.at, it.address, it.name);
    assert_eq!(
        inline.iter().map(show).collect::<Vec<_>>(),
        ["Corefile:3 192.0.2.1 a", "Corefile:3 192.0.2.1 b", "Corefile:4 fe80::1 c"]
    );
}

#[test]
fn endpoints() {
    let pick = |block: Block| block.endpoints.unwrap().value;
    let Endpoints { watch, scope } = pick(block("endpoints"));
    assert_eq!((scope.ttl, watch.namespaces), (30, vec!["kube-system".to_owned()]));
    #[rustfmt::skip]
    check_options("endpoints", pick, &[
        ("cluster {$ZONE}", |it| it.watch.cluster = Some(name("demo.k8s.local"))),
        ("apiserver a b", |it| it.watch.apiserver = vec![name("a"), name("b")]),
        ("service n/s a", |it| it.watch.services = vec![ServiceNames { namespace: "n".into(), service: "s".into(), names: vec![name("a")] }]),
        ("namespaces a\nnamespaces b", |it| it.watch.namespaces = vec!["a".into(), "b".into()]),
        ("kubeconfig f", |it| it.watch.kubeconfig = Some(Kubeconfig { path: "f".into(), context: None })),
        ("kubeconfig f c", |it| it.watch.kubeconfig = Some(Kubeconfig { path: "f".into(), context: Some("c".into()) })),
        ("state f", |it| it.watch.state = Some("f".into())),
        ("ttl 5", |it| it.scope.ttl = 5),
        ("fallthrough", |it| it.scope.fallthrough = Zones::everything()),
    ]);
}

#[test]
fn forward() {
    let pick = |mut block: Block| block.forwards.remove(0).value;
    let it = pick(block("forward . 192.0.2.1"));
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
    ] {
        assert_eq!(pick(block(&format!("forward . {written}"))).targets[0].to_string(), target);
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
        let tls = block(&option(names)).forwards.remove(0).value.tls;
        assert_eq!((tls.identity.is_some(), tls.roots.is_some()), (has_identity, has_roots));
    }
    assert_one(Severity::Error, &in_block(&option(&["key"])), 3, "holds no certificate");
    assert_one(Severity::Error, &in_block(&option(&["cert", "ca"])), 3, "holds no private key");
}

#[test]
fn cache() {
    let pick = |block: Block| block.cache.unwrap().value;
    let limits = |it: StoreSettings| (it.capacity, it.max_ttl, it.min_ttl);
    for (text, cached, success, denial) in [
        ("cache", &["."][..], 3600, 1800),
        ("cache 30", &["."], 30, 30),
        ("cache 30 a b", &["a", "b"], 30, 30),
        ("cache 10.in-addr.arpa", &["10.in-addr.arpa"], 3600, 1800),
    ] {
        let it = pick(block(text));
        assert_eq!((it.zones, it.servfail), (zones(cached), seconds(5.0)), "{text}");
        assert_eq!([it.success, it.denial].map(limits), [(9984, success, 5), (9984, denial, 5)]);
    }
    #[rustfmt::skip]
    check_options("cache", pick, &[
        ("success 100", |it| it.success.capacity = 100),
        ("denial 9984 5", |it| it.denial.max_ttl = 5),
        ("success 9984 60 0", |it| (it.success.max_ttl, it.success.min_ttl) = (60, 0)),
        ("prefetch 2", |it| it.prefetch = Some(Prefetch { amount: 2, gap: seconds(60.0), percent: 10 })),
        ("prefetch 2 5s 50%", |it| it.prefetch = Some(Prefetch { amount: 2, gap: seconds(5.0), percent: 50 })),
        ("serve_stale", |it| it.serve_stale = Some(ServeStale { window: seconds(3600.0), verify: false })),
        ("serve_stale verify", |it| it.serve_stale = Some(ServeStale { window: seconds(3600.0), verify: true })),
        ("serve_stale 9s immediate", |it| it.serve_stale = Some(ServeStale { window: seconds(9.0), verify: false })),
        ("servfail 0", |it| it.servfail = Duration::ZERO),
        ("disable success", |it| it.success.disabled = Zones::everything()),
        ("disable denial a", |it| it.denial.disabled = zones(&["a"])),
        ("keepttl", |it| it.keep_ttl = true),
    ]);
}

#[test]
fn acl() {
    let a = |it: &str| it.parse::<std::net::IpAddr>().unwrap();
    let acls = block("acl a {\nallow net 192.0.2.1 2001:db8::/32 type a MX\nblock type * net *\nfilter\ndrop\n}\nacl").acls;
    assert_eq!([&acls[0].zones, &acls[1].zones], [&zones(&["a"]), &Zones::everything()]);
    let actions: Vec<_> = acls[0].policies.iter().map(|policy| policy.action).collect();
    assert_eq!(actions, [Action::Allow, Action::Block, Action::Filter, Action::Drop]);
    for (policy, record_type, client, matches) in [
        (0, RecordType::A, "192.0.2.1", true),
        (0, RecordType(15), "2001:db8::9", true),
        (0, RecordType::A, "192.0.2.2", false),
        (0, RecordType::AAAA, "192.0.2.1", false),
        (1, RecordType::AAAA, "::1", true),
    ] {
        assert_eq!(acls[0].policies[policy].matches(record_type, a(client)), matches, "{client}");
    }
}

#[test]
fn log_and_errors() {
    let log = |text| block(text).logs.remove(0);
    assert_eq!(log("log"), log("log . {common}"));
    assert_eq!(log("log {combined}"), log(r#"log "{common} \"{>opcode}\"""#));
    let it = log("log a b \"{\\\"q\\\": {name}}\" {\nclass denial\nclass error\n}");
    assert_eq!(
        (it.names, it.classes),
        (zones(&["a", "b"]), vec![LogClass::Denial, LogClass::Error])
    );
    let text = |text: &str| LogPart::Text(text.into());
    assert_eq!(it.format, [text("{\"q\": "), LogPart::Field(LogField::Name), text("}")]);
    assert_eq!(log("log {\nclass all\n}").classes.len(), 3);

    let errors =
        block("errors {\nconsolidate 5m \".* timeout$\" warning\nconsolidate 1s x\n}").errors;
    let show = |it: &Consolidate| format!("{:?} {} {}", it.period, it.pattern, it.level);
    let rules: Vec<_> = errors.unwrap().consolidate.iter().map(show).collect();
    assert_eq!(rules, ["300s .* timeout$ WARN", "1s x ERROR"]);
}

#[test]
fn the_small_directives() {
    fn bound(block: &Block) -> Vec<SocketAddr> {
        block.addresses(&block.keys[0]).iter().map(|address| address.value).collect()
    }
    type Holds = fn(Block) -> bool;
    #[rustfmt::skip]
    let rows: &[(&str, Holds)] = &[
        ("health", |it| it.health.unwrap().value == Health { address: address("[::]:8080"), lameduck: Duration::ZERO }),
        ("health [::1]:81 {\nlameduck 5s\n}", |it| it.health.unwrap().value == Health { address: address("[::1]:81"), lameduck: seconds(5.0) }),
        ("ready", |it| it.ready.unwrap().value == Ready { address: address("[::]:8181"), continuously: false }),
        ("ready {\nmonitor continuously\n}", |it| it.ready.unwrap().continuously),
        ("ready {\nmonitor until-ready\n}", |it| !it.ready.unwrap().continuously),
        ("prometheus", |it| it.prometheus.unwrap().value == address("127.0.0.1:9153")),
        ("prometheus :9253", |it| it.prometheus.unwrap().value == address("[::]:9253")),
        ("reload", |it| it.reload == Some(Reload { interval: seconds(30.0), jitter: seconds(15.0) })),
        ("reload 10s", |it| it.reload == Some(Reload { interval: seconds(10.0), jitter: seconds(5.0) })),
        ("reload 10s 1s", |it| it.reload == Some(Reload { interval: seconds(10.0), jitter: seconds(1.0) })),
        ("bufsize", |it| it.bufsize == Some(1232)),
        ("bufsize 512", |it| it.bufsize == Some(512)),
        ("multisocket", |it| it.multisocket == Some(None)),
        ("multisocket 3", |it| it.multisocket == Some(Some(3))),
        ("loadbalance", |it| it.loadbalance),
        ("loadbalance round_robin", |it| it.loadbalance),
        ("loop", |it| it.detect_loops && !it.debug && !it.loadbalance),
        ("debug", |it| it.debug && !it.detect_loops),
        ("hosts", |it| bound(&it) == [address("[::]:53")]),
        ("bind 192.0.2.1 ::1\nbind ::1", |it| bound(&it) == ["192.0.2.1:53", "[::1]:53"].map(address)),
        ("bind 192.0.2.1 ::1 {\nexcept ::1\n}", |it| bound(&it) == [address("192.0.2.1:53")]),
        ("bind lo", |it| bound(&it).contains(&address("127.0.0.1:53"))),
    ];
    for (text, holds) in rows {
        assert!(holds(block(text)), "{text}: {:#?}", block(text));
    }
}

#[test]
fn blocks_settle_what_concerns_the_process() {
    let text = "a {\nreload 9s\nhealth {\nlameduck 1s\n}\n}\nb {\nreload 4s\nmultisocket\nhealth {\nlameduck 3s\n}\n}";
    let config = Config { blocks: blocks(text) };
    assert_eq!(
        (config.reload().unwrap().interval, config.lameduck()),
        (seconds(4.0), seconds(3.0))
    );
    assert!(config.shares_ports());
}
