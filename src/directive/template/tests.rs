//! What is refused at load, and what expressions give. The comparison with CoreDNS covers the replies.

use super::*;
use crate::testing::*;

#[test]
fn options() {
    #[rustfmt::skip]
    check_options("template IN A", parsed::<Template>, &[
        ("rcode NXDOMAIN", |it| it.rcode = Rcode::NXDOMAIN),
        ("ederror 21", |it| it.extended_error = Some(vec![0, 21])),
        ("ederror 15 no", |it| it.extended_error = Some(b"\0\x0fno".into())),
        ("fallthrough a", |it| it.fallthrough = zones(&["a"])),
        ("upstream", |_| {}),
    ]);
}

#[test]
fn parse_int_is_gos() {
    for (expression, group, expected) in [
        ("parseInt .Group.x 16 8", "ff", Some("255")),
        ("parseInt .Group.x 16 8", "100", None),
        ("parseInt (index .Match 1) 10 0", "18446744073709551615", Some("18446744073709551615")),
        ("parseInt (parseInt .Group.x 2 8) 16 16", "1010", Some("16")),
        ("parseInt .Group.x 0 8", "0x1f", Some("31")),
        ("parseInt .Group.x 0 8", "017", Some("15")),
        ("parseInt .Group.x 10 8", "-1", None),
        ("parseInt .Group.x 10 8", "", None),
    ] {
        let value = Expression::parse(expression).unwrap().evaluate(&|_| Ok(group.into()));
        assert_eq!(value.ok().as_deref(), expected, "{expression} of {group}");
    }
}

#[test]
fn errors() {
    assert_errors(&[
        ("template IN", "is written `template CLASS TYPE [ZONES...]`"),
        ("template XX A", "`XX` is not a class"),
        ("template IN AAA", "`AAA` is not a record type"),
    ]);
    assert_option_errors(
        "template IN A",
        &[
            ("match", "is written `match REGEX...`"),
            ("match (", "`(` is not a regular expression"),
            ("rcode NXDOMIAN", "is not a response code"),
            ("ederror 65536", "from 0 to 65535"),
            ("expr true", "expressions are not supported"),
            ("anwser x", "did you mean `answer`?"),
            (r#"answer "{{ .Name 60 IN A 192.0.2.1""#, "a `{{` is never closed"),
            (r#"answer "{{ .Message.Id }} A 192.0.2.1""#, "`.Message.Id` is not supported"),
            (r#"answer "{{ .Name | printf }} A 192.0.2.1""#, "`|` is not supported"),
            (r#"answer "{{ if .Name }}a{{ end }} A 192.0.2.1""#, "`if` is not supported"),
            (r#"answer "{{ index .Match }} A 192.0.2.1""#, "is not complete"),
            (
                r#"answer "{{ .Name }} A 192.0.2.{{ .Group.host }}""#,
                "no `match` has a group called `host`",
            ),
            (r#"answer "{{ .Name }} A 192.0.2.{{ index .Match 1 }}""#, "no `match` has a group 1"),
            (r#"answer "{{ .Name }} 60 IN A 192.0.2.300""#, "bad A data"),
            (r#"answer "{{ .Name }} 60 IN {{ .Type }} 2001:db8::1""#, "bad A data"),
            (r#"answer "{{ .Name }} 60 IN AA {{ .Remote }}""#, "`AA` is not a record type"),
            (r#"answer "{{ .Name }} 60 IN A 192.0.2.1 192.0.2.2""#, "has 1 words, and this has 2"),
            (r#"authority "a..b NS c""#, "`a..b` is not a name"),
            (r#"additional "a TXT \"open""#, "this quote is never closed"),
            ("answer \"a A 192.0.2.1\nb A 192.0.2.2\"", "more than one record"),
        ],
    );
}

#[test]
fn what_no_group_can_mend_is_found_at_load() {
    for (record, error) in [
        ("{{ .Name }} A {{ .Group.a }} extra", "A data has 1 words"),
        ("{{ .Name }} MX {{ .Group.a }}", "MX data has 2 words"),
        ("{{ .Name }} HIP {{ .Group.a }}", "can only be written as"),
        ("{{ .Remote }} 60 IN", "has no type"),
    ] {
        let directive = format!("template IN A {{\nmatch (?P<a>x)\nanswer \"{record}\"\n}}");
        assert_one(Severity::Error, &in_block(&directive), 4, error);
    }
}

#[test]
fn each_bad_argument_of_a_line_is_reported() {
    let directive = "template IN A {\nmatch ( [\nanswer \"{{ .Nme }}\" \"{{ .Foo }}\"\n}";
    assert_eq!(load(&in_block(directive)).problems.iter().count(), 4);
}
