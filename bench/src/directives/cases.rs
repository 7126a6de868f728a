//! The Corefiles that are compared, and the queries that each one gets.

use crate::load::Mix;
use crate::servers::NAMES;

const HOSTS: &str = "hosts hosts {\nttl 30\n}";
const LOCAL: &str = r"\.internal\.demo\.k8s\.local";
const REMOTE: &str = r"\.external\.demo\.x\.example";

/// What the right replies hold.
#[derive(Clone, Copy, PartialEq)]
pub enum Answers {
    /// The three addresses that go with the name.
    OfTheName,
    /// The address 10.0.0.0, whatever the name.
    Constant,
}

pub struct Case {
    /// For `--cases`.
    pub name: &'static str,
    pub title: &'static str,
    /// The usual number of whatever the title counts with N.
    pub size: u32,
    pub plan: fn(u32) -> Plan,
}

/// One case at one size.
pub struct Plan {
    /// Those of the root zone's block. `$UDP`, `$TCP` and `$TLS` stand for the upstreams.
    pub directives: String,
    /// The zones of more blocks with the same directives.
    pub zones: Vec<String>,
    /// In the files `hosts` and `zone`.
    pub local_names: u32,
    pub upstreams: u32,
    pub mix: Mix,
    pub answers: Answers,
    pub logs_queries: bool,
}

impl Plan {
    /// `directives` stand before a hosts file that has the names.
    fn local(directives: impl AsRef<str>) -> Self {
        Self {
            directives: format!("{}\n{HOSTS}", directives.as_ref()),
            zones: Vec::new(),
            local_names: NAMES,
            upstreams: 1,
            mix: Mix::Local(NAMES),
            answers: Answers::OfTheName,
            logs_queries: false,
        }
    }

    /// The clients ask for outside names, which `rules` turn into local ones.
    fn rewritten(rules: String) -> Self {
        Self { mix: Mix::Remote(NAMES), ..Self::local(rules) }
    }

    fn only(directives: impl Into<String>, mix: Mix) -> Self {
        Self { directives: directives.into(), mix, ..Self::local("") }
    }

    fn miss(upstreams: u32, forward: &str) -> Self {
        Self { upstreams, ..Self::only(format!("cache\nforward . {forward}"), Mix::Unique) }
    }
}

fn lines(count: u32, line: impl Fn(u32) -> String) -> String {
    (0..count).map(|index| line(index) + "\n").collect()
}

/// `count` rules that differ in a label, of which only the last has the label that the queries have.
fn last_matches(count: u32, rule: impl Fn(&str) -> String) -> String {
    lines(count - 1, |index| rule(&format!("team{index}"))) + &rule("demo")
}

pub const CASES: &[Case] = &[
    Case {
        name: "hosts",
        title: "`hosts` with N names",
        size: NAMES,
        plan: |size| Plan { local_names: size, mix: Mix::Local(size), ..Plan::local("") },
    },
    Case {
        name: "file",
        title: "`file` with N names",
        size: NAMES,
        plan: |size| Plan {
            local_names: size,
            ..Plan::only("file zone k8s.local", Mix::Local(size))
        },
    },
    Case {
        name: "blocks",
        title: "N blocks, each with `cache` and `forward`",
        size: 10,
        plan: |size| Plan {
            zones: (1..size).map(|index| format!("team{index}.example")).collect(),
            ..Plan::only("cache\nforward . $UDP", Mix::Remote(NAMES))
        },
    },
    Case {
        name: "regex-unmatched",
        title: "N `rewrite name regex` rules that do not match",
        size: 20,
        plan: |size| {
            Plan::local(lines(size, |index| {
                format!(r"rewrite name regex (.*)\.team{index}\.example {{1}}.svc.cluster.local")
            }))
        },
    },
    Case {
        name: "regex-anchored",
        title: "The same, with rules that start with `^` and a fixed label",
        size: 20,
        plan: |size| {
            Plan::local(lines(size, |index| {
                format!(r"rewrite name regex ^team{index}\.(.*)\.example\.$ {{1}}.cluster.local")
            }))
        },
    },
    Case {
        name: "regex-answer",
        title: "N regex `rewrite` rules with `answer name`; the last matches",
        size: 1,
        plan: |size| {
            Plan::rewritten(last_matches(size, |label| {
                let from = REMOTE.replace("demo", label);
                format!(
                    "rewrite stop {{\nname regex (.*){from} {{1}}.internal.demo.k8s.local\n\
                    answer name (.*){LOCAL} {{1}}.external.{label}.x.example\n}}"
                )
            }))
        },
    },
    Case {
        name: "suffix",
        title: "N `rewrite name suffix` rules with `answer auto`; the last matches",
        size: 20,
        plan: |size| {
            Plan::rewritten(last_matches(size, |label| {
                format!(
                    "rewrite name suffix .external.{label}.x.example .internal.demo.k8s.local answer auto"
                )
            }))
        },
    },
    Case {
        name: "edits",
        title: "N `rewrite continue` rules each for `ttl`, `rcode`, `type` and `edns0`",
        size: 1,
        plan: |size| {
            Plan::local(lines(size, |index| {
                format!(
                    "rewrite continue ttl suffix .k8s.local {}\n\
                    rewrite continue rcode suffix .k8s.local SERVFAIL NXDOMAIN\n\
                    rewrite continue type MX TXT\nrewrite continue edns0 local set {} text",
                    10 + index,
                    65_001 + index
                )
            }))
        },
    },
    Case {
        name: "template",
        title: "N `template` directives with `match` groups; the last matches",
        size: 1,
        plan: |size| {
            let templates = last_matches(size, |label| {
                let domain = LOCAL.replace("demo", label);
                format!(
                    "template IN A {{\nmatch ^api-(?P<b>[0-9])(?P<c>[0-9])(?P<d>[0-9])[0-9]+{domain}\\.$\n\
                    answer \"{{{{ .Name }}}} 30 IN A 10.{{{{ .Group.b }}}}.{{{{ .Group.c }}}}.{{{{ .Group.d }}}}\"\n\
                    fallthrough\n}}"
                )
            });
            Plan { answers: Answers::Constant, ..Plan::only(templates, Mix::Local(NAMES)) }
        },
    },
    Case {
        name: "acl",
        title: "`acl` with N rules; the last matches",
        size: 20,
        plan: |size| {
            let rules = lines(size - 1, |index| format!("block type A net 10.{index}.0.0/16"));
            Plan::local(format!("acl {{\n{rules}allow net 127.0.0.0/8\n}}"))
        },
    },
    Case {
        name: "log",
        title: "N `log` directives; the last matches",
        size: 1,
        plan: |size| Plan {
            logs_queries: true,
            ..Plan::local(last_matches(size, |label| format!("log {label}.k8s.local")))
        },
    },
    Case {
        name: "loadbalance",
        title: "`loadbalance` that prefers N networks",
        size: 1,
        plan: |size| {
            let networks = String::from_iter((0..size).map(|index| format!(" 10.0.{index}.0/24")));
            Plan::local(format!("loadbalance round_robin {{\nprefer{networks}\n}}"))
        },
    },
    Case {
        name: "bystanders",
        title: "`any`, `bufsize`, `chaos`, `loadbalance` and `nsid` before `hosts` with N names",
        size: NAMES,
        plan: |size| Plan {
            local_names: size,
            mix: Mix::Local(size),
            ..Plan::local("any\nbufsize 1232\nchaos\nloadbalance\nnsid bench")
        },
    },
    Case {
        name: "whoami",
        title: "`whoami` for N names",
        size: NAMES,
        plan: |size| Plan::only("whoami", Mix::Absent(size)),
    },
    Case {
        name: "cache",
        title: "`cache` with `prefetch`, `serve_stale` and N names",
        size: 500,
        plan: |size| {
            Plan::only("cache {\nprefetch 10\nserve_stale\n}\nforward . $UDP", Mix::Remote(size))
        },
    },
    Case {
        name: "dns64",
        title: "`dns64` for N cached names",
        size: 500,
        plan: |size| {
            Plan::only("dns64 {\nallow_ipv4\n}\ncache\nforward . $UDP", Mix::Translated(size))
        },
    },
    Case {
        name: "forwards",
        title: "A miss with N `forward` directives; the last matches",
        size: 2,
        plan: |size| {
            let all = last_matches(size, |label| format!("forward {label}.x.example $UDP"));
            Plan::only(format!("cache\n{all}"), Mix::Unique)
        },
    },
    Case {
        name: "tcp",
        title: "A miss with `force_tcp` and N upstreams",
        size: 1,
        plan: |size| Plan::miss(size, "$TCP {\nforce_tcp\n}"),
    },
    Case {
        name: "tls",
        title: "A miss with N TLS upstreams",
        size: 1,
        // `expire` keeps one server's connections open during the other's turn.
        plan: |size| {
            Plan::miss(size, "$TLS {\ntls ca.pem\ntls_servername upstream.example\nexpire 5m\n}")
        },
    },
];
