//! Every error and warning about a directive, with its line.

use super::*;

#[test]
fn bad_directives() {
    let sixteen = format!("forward .{}", " 192.0.2.1".repeat(16));
    for (directive, message) in [
        ("forwrad . 192.0.2.1", "unknown directive `forwrad`; did you mean `forward`?"),
        ("Cache", "did you mean `cache`?"),
        ("zzz", "`sidecar-dns -plugins` lists the directives"),
        ("multi{", "`{` needs a space before it"),
        ("cache{", "`{` needs a space before it"),
        ("kubernetes cluster.local", "leave the cluster domain to CoreDNS"),
        ("file db.example", "put addresses in a `hosts` file"),
        ("rewrite name a b", "for fixed addresses use `hosts`"),
        ("proxy . 192.0.2.1", "use `forward`"),
        ("alternate NXDOMAIN . 192.0.2.1", "`next` or `failover`"),
        ("dnssec", "DNSSEC records pass through"),
        ("tls a b", "we listen on plain UDP and TCP"),
        ("pprof", "`sidecar-dns explain NAME`"),
        ("view a", "use `acl`"),
        ("minimal", "remove it"),
        ("root /etc", "write full paths"),
        ("whoami", "`whoami` is a CoreDNS plugin that sidecar-dns does not have"),
        ("acl a..b", "`a..b` is not a zone"),
        ("bind", "is written `bind ADDRESS|INTERFACE...`"),
        ("bind nosuch0", "`nosuch0` is not an IP address, or an interface"),
        ("bind ::1 { except ::1 }", "`except` leaves no address"),
        ("bufsize 511", "`511` is not a number from 512 to 4096"),
        ("bufsize 4097", "from 512 to 4096"),
        ("bufsize 512 513", "is written `bufsize [SIZE]`"),
        ("cache 0", "`0` is not a number from 1"),
        ("cache -1", "`-1` is not a number"),
        ("cache 30s", "`30s` is not a number"),
        ("debug on", "`debug` takes no arguments"),
        ("endpoints *.*", "not a prefix pattern such as api.internal.*"),
        ("errors stderr", "`errors` takes no arguments"),
        ("forward", "is written `forward FROM TO...`"),
        ("forward 192.0.2.1", "is written `forward FROM TO...`"),
        (&sixteen, "16 upstreams are more than the limit of 15"),
        ("forward . dns.example", "`dns.example` is not an IP address"),
        ("forward . 192.0.2.300", "is not an IP address"),
        ("forward . 192.0.2.1:0", "is not an IP address"),
        ("forward . tls://a/b", "is not an IP address"),
        ("forward . https://192.0.2.1", "https:// is not supported"),
        ("forward api.internal.* 192.0.2.1", "only `hosts` and `endpoints` take"),
        ("health 8080", "`8080` is not an address such as"),
        ("health :1 :2", "is written `health [ADDRESS]`"),
        ("hosts file a..b.*", "is not a prefix pattern"),
        ("loadbalance weighted", "is written `loadbalance [round_robin]`"),
        ("log {nmae}", "`{nmae}` is not a placeholder; did you mean `{name}`?"),
        ("log {/forward/upstream}", "is not a placeholder"),
        ("loop 1", "`loop` takes no arguments"),
        ("multisocket 0", "from 1 to 64"),
        ("prometheus metrics.example:9153", "is not an address"),
        ("ready :0", "is not an address"),
        ("reload 30", "`30` is not a duration"),
        ("reload 0", "at least 1ms"),
        ("reload 9000h", "up to a year"),
        ("reload 1s 1s 1s", "is written `reload [INTERVAL [JITTER]]`"),
    ] {
        assert_one(Severity::Error, &in_block(directive), 2, message);
    }
}

#[test]
fn bad_options() {
    const FORWARD: &str = "forward . tls://192.0.2.1";
    for (directive, option, message) in [
        ("acl", "deny", "`acl` has no option `deny`; it has allow, block, filter, drop"),
        ("acl", "block A", "is written `block [type TYPE...] [net CIDR...]`"),
        ("acl", "block type", "is written"),
        ("acl", "block type AAA", "`AAA` is not a record type"),
        ("acl", "block net 192.0.2.0/33", "is not an address or a CIDR"),
        ("bind ::1", "exept ::2", "did you mean `except`?"),
        ("bufsize", "x", "`bufsize` has no options"),
        ("cache", "sucess 1", "did you mean `success`?"),
        ("cache", "success", "is written `success CAPACITY [MAX_TTL [MIN_TTL]]`"),
        ("cache", "success 0", "from 1 to 1000000"),
        ("cache", "denial 10 0", "`0` is not a number from 1"),
        ("cache", "denial 10 5 6", "`6` is not a number from 0 to 5"),
        ("cache", "prefetch", "is written `prefetch AMOUNT"),
        ("cache", "prefetch 1 1m 10", "is written `prefetch AMOUNT"),
        ("cache", "prefetch 1 1m 91%", "from 10 to 90"),
        ("cache", "serve_stale 1h soon", "[immediate|verify]"),
        ("cache", "serve_stale -1h", "is not a duration"),
        ("cache", "servfail 6m", "5m at most"),
        ("cache", "disable all", "is written `disable success|denial [ZONES...]`"),
        ("cache", "keepttl yes", "takes no arguments"),
        ("cache", "keepttl { x }", "`keepttl` has no options"),
        ("endpoints", "clutser a", "did you mean `cluster`?"),
        ("endpoints", "cluster .", "is not a cluster's name"),
        ("endpoints", "apiserver a..b", "`a..b` is not a name"),
        ("endpoints", "service s a", "is written `service NAMESPACE/NAME NAME...`"),
        ("endpoints", "service n/s", "is written"),
        ("endpoints", "service n/s,x a", "`s,x` is not a Kubernetes name"),
        ("endpoints", "namespaces Default", "is not a Kubernetes name"),
        ("endpoints", "kubeconfig", "is written `kubeconfig FILE [CONTEXT]`"),
        ("endpoints", "state a b", "is written `state FILE`"),
        ("errors", "stacktrace", "it has consolidate"),
        ("errors", "consolidate 1s", "DURATION REGEXP [error|warning|info|debug]"),
        ("errors", "consolidate 1s (", "`(` is not a regular expression"),
        (FORWARD, "forcetcp", "did you mean `force_tcp`?"),
        (FORWARD, "force_tcp 1", "takes no arguments"),
        (FORWARD, "except", "is written `except ZONE...`"),
        (FORWARD, "policy fastest", "random|round_robin|sequential"),
        (FORWARD, "health_check 1s domain", "DURATION [no_rec] [domain NAME]"),
        (FORWARD, "health_check 1s norec", "DURATION [no_rec] [domain NAME]"),
        (FORWARD, "max_fails -1", "from 0 to"),
        (FORWARD, "max_concurrent 0", "from 1 to"),
        (FORWARD, "read_timeout 0s", "at least 1ms"),
        (FORWARD, "expire 1d", "is not a duration"),
        (FORWARD, "next NXDOMIAN", "is not a response code"),
        (FORWARD, "failover NOERROR", "NOERROR is not a failure"),
        (FORWARD, "tls a b c d", "is written `tls [CERT KEY] [CA]`"),
        (FORWARD, "tls /absent/ca.pem", "cannot read /absent/ca.pem"),
        (FORWARD, "tls_servername a/b", "is not a host name"),
        ("health", "lameduk 1s", "did you mean `lameduck`?"),
        ("health", "lameduck", "is written `lameduck DURATION`"),
        ("hosts", "falthrough", "did you mean `fallthrough`?"),
        ("hosts", "ttl 0", "from 1 to 65535"),
        ("hosts", "ttl 65536", "from 1 to 65535"),
        ("hosts", "loopback", "keep|drop|ADDRESS [always]"),
        ("hosts", "loopback keep always", "keep|drop|ADDRESS [always]"),
        ("hosts", "loopback node", "`node` is not keep, drop or an address"),
        ("hosts", "192.0.2.1", "bad inline entry: `192.0.2.1` has no name after it"),
        ("hosts", "192.0.2.300 a", "is not an IP address"),
        ("hosts", "192.0.2.010 a", "has a leading zero"),
        ("hosts", "a.example 192.0.2.1", "stands before the address"),
        ("hosts", "192.0.2.1 192.0.2.2", "a line has only one"),
        ("hosts", "192.0.2.1 a..b", "`a..b` is not a name"),
        ("log", "classes all", "did you mean `class`?"),
        ("log", "class failure", "all|success|denial|error"),
        ("prometheus", "x", "has no options"),
        ("ready", "monitor always", "until-ready|continuously"),
        ("ready", "x", "it has monitor"),
    ] {
        assert_one(
            Severity::Error,
            &in_block(&format!("{directive} {{\n{option}\n}}")),
            3,
            message,
        );
    }
}

#[test]
fn conflicts() {
    assert_one(Severity::Error, &in_block("bind ::1\nready :53"), 3, "DNS has that port");
    assert_one(Severity::Error, &in_block("cache\ncache"), 3, "only once in a server block");
    let text = "a {\nendpoints { state s }\n}\nb {\nendpoints {\nstate s\ncluster b\n}\n}";
    assert_one(Severity::Error, text, 5, "at Corefile:2 watches something else");
}

#[test]
fn warnings() {
    for (text, line, message) in [
        (". {\ncache\n}", 1, "every query gets SERVFAIL"),
        (". {\nhosts\nloop\n}", 1, "`loop` has no `forward`"),
        ("a {\nhosts /etc/hosts b\n}", 2, "`b` is outside this block's zones"),
        (". {\nhosts { fallthrough }\n}", 2, "`fallthrough` has no `forward`"),
        (". {\nhosts /absent/hosts\n}", 2, "/absent/hosts does not exist yet"),
        ("a {\nhosts {\n192.0.2.1 b\n}\n}", 3, "`b` is outside this directive's zones"),
        ("a {\nendpoints { service n/s b }\n}", 2, "`b` is outside this directive's zones"),
        ("a {\nforward b 192.0.2.1\n}", 2, "its zone is outside the block's zones"),
        (". {\nhosts\nforward . 192.0.2.1\n}", 3, "the source at Corefile:2 owns all its names"),
        (". {\nforward . 192.0.2.1\nforward a ::1:1\n}", 3, "at Corefile:2 takes all its names"),
        (". {\nforward . /absent/resolv.conf\n}", 2, "does not exist yet"),
        (". {\nforward . 127.0.0.1\n}", 2, "this block's own address"),
        (". {\nforward . 192.0.2.1 { tls }\n}", 2, "go out unencrypted"),
    ] {
        assert_one(Severity::Warning, text, line, message);
    }
}

#[test]
fn sound_blocks_draw_no_warning() {
    for directives in [
        "hosts { fallthrough }\nforward . 192.0.2.1",
        "hosts /etc/hosts k8s.local api.internal.*\nforward . 192.0.2.1\nloop",
        "hosts /absent { 192.0.2.1 a }",
        "forward a 192.0.2.1\nforward . 192.0.2.2",
        "forward . 192.0.2.1 { except a }\nforward a 192.0.2.2",
        "forward . 192.0.2.1 { next NXDOMAIN }\nforward . 192.0.2.2",
        "bind 127.0.0.1\nforward . 127.0.0.2 127.0.0.1:54",
        "acl { block }",
    ] {
        assert_eq!(load(&in_block(directives)).problems[..], [], "{directives}");
    }
    assert_eq!(load("192.0.2.0/24 {\nhosts /etc/hosts a 192.0.2.0/24\n}").problems[..], []);
}

#[test]
fn an_error_sets_off_no_false_warning() {
    for directives in [
        "forwrad . 192.0.2.1\nloop",
        "hosts { falthrough }\nforward . 192.0.2.1",
        "hosts { fallthrough }\nproxy . 192.0.2.1",
        "forward . tls://dns.example { tls_servername dns.example }",
    ] {
        let problems = load(&in_block(directives)).problems;
        assert!(
            matches!(&problems[..], [only] if only.severity == Severity::Error),
            "{problems:#?}"
        );
    }
}

#[test]
fn all_problems_come_at_once_in_the_order_of_their_lines() {
    let text =
        "a {\ncache 0 {\nx\n}\nforward . b c {\ny\n}\nhosts f a..b {\nz\n}\n}\nb {\ncache\n}";
    let lines: Vec<_> = load(text).problems.iter().map(|problem| problem.at.line).collect();
    assert_eq!(lines, [2, 3, 5, 5, 6, 8, 9, 12]);
}
