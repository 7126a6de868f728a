//! What rules make of a name, and each error. The comparison with CoreDNS covers the replies.

use super::*;
use crate::testing::*;
use crate::wire::{Rcode, Ttl};

#[test]
fn rules_change_the_question() {
    for (rule, asked, expected) in [
        ("name A.test b.TEST.", "a.test.", Some("b.test.")),
        ("name a.test b.test", "x.a.test.", None),
        ("name bücher.test b.test", "xn--bcher-kva.test.", Some("b.test.")),
        ("STOP NAME Prefix a b.c", "a.test.", Some("b.c.test.")),
        ("name prefix a b", "ab.test.", None),
        ("name suffix est.org example", "a.test.org.", Some("a.texample.")),
        ("name suffix .test.org .", "a.test.org.", Some("a.")),
        ("name substring a b", "a.xa.test.", Some("b.xb.test.")),
        (
            r"name regex (.*)-(eu|us)\.test {2}.{1}.Example",
            "db-eu.test.org.",
            Some("eu.db.example."),
        ),
        (r"name regex ^(a)|(b) {0}x{2}.test", "a.", Some("ax.test.")),
        (
            "continue {\nname regex ^(.*)$ x.{1}\nanswer name (.*) {1}\nvalue a b\n}",
            "a.",
            Some("x.a.."),
        ),
    ] {
        let mut lookup = Rewritten {
            name: asked.into(),
            record_type: RecordType::A,
            options: None,
            edits: Vec::new(),
        };
        let has_matched =
            parsed::<Rewrite>(&format!("rewrite {rule}")).rule.apply(&mut lookup, |_, _| false);
        assert_eq!(has_matched.then_some(&*lookup.name), expected, "{rule}");
    }
}

#[test]
fn each_regex_sees_the_name_as_the_rules_before_it_left_it() {
    let rules = "rewrite name regex ^b never\nrewrite continue name regex ^a b\nrewrite type MX TXT\n\
        rewrite name regex ^a never\nrewrite name regex ^b c";
    let rewriter = Rewriter::new(block(rules).all::<Rewrite>());
    let packet = crate::wire::Question::probe("a".parse().unwrap(), RecordType::A, true)
        .encode(1, crate::wire::Form::BARE);
    let query = crate::wire::Query::parse(&packet).unwrap();
    let new = rewriter.rewrite(&Lookup::of(&query), |_, _| false, |_, _| {});
    assert_eq!(new.unwrap().name, "c.");
}

#[test]
fn rules_for_the_reply() {
    for (rule, expected) in [
        ("ttl a 30", Edit::Ttl(Ttl::Between(30, 30))),
        ("ttl regex a 10-30", Edit::Ttl(Ttl::Between(10, 30))),
        ("ttl a -30", Edit::Ttl(Ttl::Between(0, 30))),
        ("ttl a 10-", Edit::Ttl(Ttl::Between(10, i32::MAX as u32))),
        ("rcode suffix a 2 noerror", Edit::Rcode { from: Rcode::SERVFAIL, to: Rcode::NOERROR }),
    ] {
        let Rule::Reply(_, edit) = parsed::<Rewrite>(&format!("rewrite {rule}")).rule else {
            panic!("{rule}")
        };
        assert_eq!(edit, expected);
    }
}

#[test]
fn errors() {
    assert_errors(&[
        ("rewrite", "is written `rewrite [stop|continue] name|type|ttl|rcode|cname|edns0 ...`"),
        ("rewrite continue", "is written"),
        ("rewrite nmae a b", "did you mean `name`?"),
        ("rewrite class CH IN", "`class` rules are not supported"),
        ("rewrite cname a", "is written `rewrite cname [exact|"),
        ("rewrite edns0 local set 1", "is written `rewrite edns0 local|nsid|subnet"),
        ("rewrite edns0 nsid unset 1", "is written `rewrite edns0 local|nsid|subnet"),
        ("rewrite edns0 local set 0x10000 a", "is not a code"),
        ("rewrite edns0 local set 1 0xabc", "pairs of digits"),
        ("rewrite edns0 local set 1 {kubernetes/client-pod-name}", "is not one of {qname}, "),
        ("rewrite edns0 local set 10 a", "option 10 is for one hop"),
        ("rewrite edns0 subnet set 33 56", "from 0 to 32"),
        ("rewrite answer name a b", "must follow a `name` rule"),
        ("rewrite name a", "FROM TO [answer auto|"),
        ("rewrite name a b c", "`a` is not one of [exact|"),
        ("rewrite name a b..c", "`b..c` is not a name"),
        ("rewrite name suffix a b c", "FROM TO [answer"),
        ("rewrite name suffix a b answer", "FROM TO [answer"),
        ("rewrite name suffix a b answer name c", "FROM TO [answer"),
        ("rewrite name suffix a b answer auto answer name c d", "cannot go with `answer name`"),
        ("rewrite name regex ( b", "`(` is not a regular expression"),
        ("rewrite name regex (a) {2}", "`(a)` has no group for `{2}`"),
        (&format!("rewrite name regex {} b", "a".repeat(10_001)), "10000 bytes at most"),
        ("rewrite name regex ((a{999}){999}){999} b", "is not a regular expression"),
        ("rewrite type A", "is written `rewrite type FROM TO`"),
        ("rewrite type A AAA", "`AAA` is not a record type"),
        ("rewrite ttl a", "NAME SECONDS|MIN-MAX"),
        ("rewrite ttl a 30-10", "`30-10` is not a TTL"),
        ("rewrite ttl a -", "is not a TTL"),
        ("rewrite rcode a SERVFAIL", "NAME FROM TO"),
        ("rewrite rcode a 24 0", "`24` is not a response code"),
    ]);
}
