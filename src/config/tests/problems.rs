//! Errors and warnings that take more than one directive, with their lines.

use super::*;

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
        "forward . tls://dns..example { tls_servername dns.example }",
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
        "a {\ncache 0 {\nx\n}\nforward . b.. c.. {\ny\n}\nhosts f a..b {\nz\n}\n}\nb {\ncache\n}";
    let lines: Vec<_> = load(text).problems.iter().map(|problem| problem.at.line).collect();
    assert_eq!(lines, [2, 3, 5, 5, 6, 8, 9, 12]);
}
