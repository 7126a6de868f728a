//! Words, blocks, the environment, snippets and imports.

use crate::directive::BlockSettings;
use testbed::scratch::Scratch;

use super::*;
use crate::corefile::quote;

fn keys(blocks: &[BlockSettings]) -> Vec<String> {
    let keys =
        |block: &BlockSettings| block.keys.iter().map(ToString::to_string).collect::<Vec<_>>();
    blocks.iter().map(|block| keys(block).join(" ")).collect()
}

#[test]
fn block_keys() {
    for (text, expected) in [
        (".", ".:53"),
        (":1053", ".:1053"),
        ("dns://.:1053", ".:1053"),
        ("Demo.K8s.Local.", "demo.k8s.local:53"),
        ("*.k8s.local", "k8s.local:53"),
        ("bücher.example", "xn--bcher-kva.example:53"),
        ("a.example b.example:54", "a.example:53 b.example:54"),
        ("a.example,b.example", "a.example:53 b.example:53"),
        ("a.example,\nb.example", "a.example:53 b.example:53"),
        ("192.0.2.0/24:54", "2.0.192.in-addr.arpa:54"),
        ("192.0.2.0/23", "2.0.192.in-addr.arpa:53 3.0.192.in-addr.arpa:53"),
        ("2001:db8::/32", "8.b.d.0.1.0.0.2.ip6.arpa:53"),
        ("2001:db8::/32:54", "8.b.d.0.1.0.0.2.ip6.arpa:54"),
        ("internal.{$ZONE}:{$PORT}", "internal.demo.k8s.local:1053"),
        ("{%ZONE%} {$UNSET}", "demo.k8s.local:53"),
    ] {
        assert_eq!(keys(&blocks(&format!("{text} {{\nhosts\n}}"))), [expected], "{text}");
    }
}

#[test]
fn layout_does_not_change_the_meaning() {
    let meaning = |text| {
        let block = blocks(text).remove(0);
        (block.keys.clone(), Vec::from_iter(block.names()), block.forwards[0].clone())
    };
    let plain = meaning(". {\nerrors\nforward . 192.0.2.1 {\nforce_tcp\n}\n}\n");
    for text in [
        ". {\r\n\terrors\r\n\tforward\t. 192.0.2.1 {\r\n\t\tforce_tcp\r\n\t}\r\n}",
        "# {\n\n. { # }\nerrors#x\nforward . 192.0.2.1 {\n# prefer_udp\nforce_tcp\n}\n}",
        ". { errors\nforward . 192.0.2.1 { force_tcp } }",
        ".\n{\nerrors {}\nforward . 192.0.2.1\n{\nforce_tcp\n}\n}",
        "\".\" {\n\"errors\"\nforward \".\" \"192.0.2.1\" {\nforce_tcp\n}\n}",
        ".\nerrors\nforward . 192.0.2.1 {\nforce_tcp\n}",
        ". {\nforward . 192.0.2.1 {\nforce_tcp\n}\nerrors\n}",
        "(tcp) {\nforce_tcp\n}\n(all) {\nerrors\nforward . 192.0.2.1 {\nimport tcp\n}\n}\n. {\nimport all\n}",
    ] {
        assert_eq!(meaning(text), plain, "{text}");
    }
}

#[test]
fn words() {
    for (written, word) in [
        (r#""two words""#, "two words"),
        (r##""# { }""##, "# { }"),
        (r#""say \"x\"""#, r#"say "x""#),
        (r#""a\.b""#, r"a\.b"),
        ("\"two\nlines\"", "two\nlines"),
        ("/etc/{$ZONE}/{$UNSET}hosts", "/etc/demo.k8s.local/hosts"),
        (r#""{$ZONE} x""#, "demo.k8s.local x"),
        ("{$AWKWARD}", "a b\n} # \"{$ZONE}"),
        ("a{b}{$}{$c", "a{b}{$}{$c"),
    ] {
        let path = block(&format!("hosts {written}")).all::<Hosts>()[0].file.path.clone();
        assert_eq!(path, Path::new(word), "{written}");
    }
}

#[test]
fn quoting_reads_back_or_is_refused() {
    for text in ["plain", "two words", "#", "{", "}", r#"a"b"#, r"a\b"] {
        let word = quote(text).unwrap();
        assert_eq!(block(&format!("hosts {word}")).all::<Hosts>()[0].file.path, Path::new(text));
    }
    for text in ["two\nlines", "{$HOME}", "ends in \\"] {
        assert_eq!(quote(text), None, "{text}");
    }
}

#[test]
fn syntax_errors() {
    for (text, line, message) in [
        ("", 0, "there is no server block"),
        ("# nothing\n(unused) {\nerrors\n}", 0, "there is no server block"),
        (". {\nhosts\n", 1, "this `{` is never closed"),
        (". {\nhosts\n}\n}", 4, "this `}` closes nothing"),
        ("{\nhosts\n}", 1, "this `{` has no zone"),
        (&"a {\n".repeat(9), 8, "nested too deeply"),
        ("\n\"open", 2, "this quote is never closed"),
        (". {\nlog \"{name}\n{type}\"\nhosst\n}", 4, "unknown directive `hosst`"),
        (". {\nhosts\n}\nerrors", 4, "`errors` stands outside a server block"),
        ("forward . 192.0.2.1", 1, "`forward` stands outside a server block"),
        (", {\nhosts\n}", 1, "has no zone"),
        (".:53{\nhosts", 1, "`{` needs a space before it"),
        (".:0 {\nhosts\n}", 1, "`0` is not a port"),
        (".:65536 {\nhosts\n}", 1, "`65536` is not a port"),
        ("tls://. {\nhosts\n}", 1, "cannot listen on tls://"),
        ("127.0.0.1:53 {\nhosts\n}", 1, "put `bind 127.0.0.1` in the block"),
        ("a..b {\nhosts\n}", 1, "`a..b` is not a zone"),
        ("* {\nhosts\n}", 1, "the root zone is `.`"),
        ("192.0.2.0/33 {\nhosts\n}", 1, "not a zone or a CIDR"),
        ("api.internal.* {\nhosts\n}", 1, "is a prefix pattern"),
        (". {\nhosts\n}\n.:53 {\nhosts\n}", 4, "already served by the block at Corefile:1"),
        ("(a) {\n}\n(a) {\n}\n. {\nhosts\n}", 3, "defined twice"),
        ("(common) {\n}\n. {\nimport comon\n}", 4, "did you mean `common`?"),
        ("(a) {\nimport a\n}\n. {\nimport a\n}", 2, "does one import itself?"),
        (". {\nimport\n}", 2, "is written `import SNIPPET|FILE|GLOB`"),
        (". {\nimport a {\nb\n}\n}", 3, "`import` has no options"),
        (". {\nimport */*\n}", 2, "only one wildcard"),
        ("(bad) {\nhosst\n}\na {\nimport bad\n}\nb {\nimport bad\n}", 2, "unknown directive"),
    ] {
        assert_one(Severity::Error, text, line, message);
    }
}

#[test]
fn one_zone_may_be_served_on_several_ports_and_addresses() {
    let text = ". {\nbind ::1\nhosts\n}\n. {\nbind 127.0.0.1\nhosts\n}\n.:54 {\nhosts\n}";
    assert_eq!(keys(&blocks(text)), [".:53", ".:53", ".:54"]);
}

#[test]
fn snippets_cannot_multiply_without_bound() {
    let mut text = "(s0) {\nlog\n}\n".to_owned();
    for level in 1..9 {
        text += &format!("(s{level}) {{\n{}}}\n", format!("import s{}\n", level - 1).repeat(10));
    }
    let problems = load(&(text + ". {\nimport s8\n}")).problems;
    assert!(problems.iter().any(|problem| problem.message.contains("more than 30000 words")));
}

#[test]
fn imports_are_relative_to_the_importing_file() {
    let files = Scratch::default();
    files.write("custom/b.server", "b.example {\nimport shared\nimport parts/hosts\n}");
    files.write("custom/a.server", "\u{feff}a.example {\nimport parts/hosts\n}");
    files.write("custom/.hidden.server", "nonsense");
    files.write("custom/parts/hosts", "hosts");
    let text = "(shared) {\nerrors\n}\nimport custom/*.server\nimport absent/*.server";
    let loaded = load_as(text, files.path("Corefile").to_str().unwrap());
    let blocks = loaded.config.unwrap_or_else(|| panic!("{:?}", loaded.problems)).blocks;
    assert_eq!(keys(&blocks), ["a.example:53", "b.example:53"]);
    assert_eq!(Vec::from_iter(blocks[1].names()), ["errors", "hosts"]);
}

#[test]
fn a_problem_in_an_imported_file_names_that_file() {
    let files = Scratch::default();
    let part = files.write("part", "hosts\n  cahce 30\n");
    let corefile = files.path("Corefile");
    let problems = load_as(". {\nimport part\nimport gone\n}", corefile.to_str().unwrap()).problems;
    let places: Vec<_> = problems.iter().map(|problem| problem.at.to_string()).collect();
    assert_eq!(places, [format!("{}:3", corefile.display()), format!("{}:2", part.display())]);
    assert!(problems[0].message.contains("gone cannot be read"));
    assert_eq!(&*problems[1].at.text, "  cahce 30");
}

#[test]
fn an_unreadable_corefile_is_one_error() {
    let files = Scratch::default();
    let huge = files.write("huge", "#".repeat((1 << 20) + 1));
    for path in [files.path("absent"), files.root().into(), huge] {
        let problems = Config::from_file(&path, &Context::of_process(53)).problems;
        let head = format!("{}: cannot read the Corefile: ", path.display());
        assert!(matches!(&problems[..], [only] if only.to_string().starts_with(&head)));
    }
}
