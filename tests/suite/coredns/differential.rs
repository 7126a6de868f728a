//! The same Corefiles and queries for CoreDNS and for us.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Instant;

use testbed::coredns::CoreDns;
use testbed::dns::{self, DNSClass, Message, OpCode, Record, RecordType, ResponseCode};
use testbed::scratch::Scratch;

use super::differences::{DIFFERENCES, OF_OLD_RELEASES};
use super::{API, HOSTS, directive_differences};
use crate::{docs, site};

struct Corefile {
    /// The zone and the directives of each.
    blocks: &'static [(&'static str, &'static str)],
    hosts_zones: &'static [&'static str],
}

const COREFILES: [Corefile; 5] = [
    Corefile { blocks: &[(".", "hosts $HOSTS")], hosts_zones: &["."] },
    Corefile {
        blocks: &[(
            ".",
            "hosts $HOSTS demo.k8s.local {\nttl 30\nfallthrough\n}\nforward . $UPSTREAM",
        )],
        hosts_zones: &["demo.k8s.local."],
    },
    Corefile {
        blocks: &[(
            ".",
            "cache 60\nloadbalance\nforward . $UPSTREAM {\nforce_tcp\n}\n\
            hosts $HOSTS k8s.local {\nno_reverse\n192.0.2.8 inline.k8s.local\n}",
        )],
        hosts_zones: &["k8s.local."],
    },
    Corefile {
        blocks: &[
            ("k8s.local", "hosts $HOSTS {\nttl 7\n}\nbufsize 512"),
            ("example", "forward . $UPSTREAM {\nexcept alias.example\npolicy sequential\n}"),
            ("192.0.2.0/24", "hosts $HOSTS k8s.local 192.0.2.0/24"),
        ],
        hosts_zones: &["k8s.local.", "2.0.192.in-addr.arpa."],
    },
    Corefile {
        blocks: &[(
            ".",
            "acl example {\nallow type A net 127.0.0.0/8\nfilter type AAAA\nblock\n}\n\
            acl k8s.local {\nblock net 192.0.2.0/24\n}\nforward . $UPSTREAM",
        )],
        hosts_zones: &[],
    },
];

const ZONE: &str = "\
$ORIGIN example.
@ 300 SOA ns hostmaster 1 3600 600 86400 300
@ 300 NS ns
ns 300 A 198.51.100.53
www 300 A 198.51.100.1
www 300 AAAA 2001:db8::1
www 300 TXT \"some text\"
www 300 MX 10 ns
alias 300 CNAME www
";

const NAMES: &[&str] = &[
    API,
    "API.Internal.demo.K8S.local",
    "kops-controller.internal.demo.k8s.local",
    "twice.demo.k8s.local",
    "many.demo.k8s.local",
    "inline.k8s.local",
    "internal.demo.k8s.local",
    "absent.demo.k8s.local",
    "k8s.local",
    "5.2.0.192.in-addr.arpa",
    "250.2.0.192.in-addr.arpa",
    "www.example",
    "WwW.eXample",
    "alias.example",
    "many.example",
    "absent.example",
    "example",
    "elsewhere.test",
];

pub struct Case<'a> {
    pub query: &'a Message,
    /// In lower case, with its final dot.
    pub name: String,
    pub record_type: RecordType,
    /// The zone of `hosts` that the name is in.
    pub zone: Option<&'a str>,
    pub corefile: &'a str,
}

/// What is compared. Sections are sorted, since no order is promised.
#[derive(Debug, Clone, PartialEq)]
pub struct Reply {
    pub rcode: ResponseCode,
    pub opcode: OpCode,
    pub flags: BTreeMap<&'static str, bool>,
    pub question: Vec<String>,
    pub answers: Vec<Line>,
    pub authorities: Vec<Line>,
    pub additionals: Vec<Line>,
    pub edns_size: Option<u16>,
    pub extended_error: bool,
    pub nsid: Option<Vec<u8>>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Line {
    pub name: String,
    pub record_type: RecordType,
    pub data: String,
    pub ttl: u32,
}

pub fn ask(server: SocketAddr, query: &Message, over_tcp: bool) -> Reply {
    let reply = if over_tcp { dns::tcp(server, query) } else { dns::udp(server, query) };
    let section = |records: &[Record]| {
        let line = |record: &Record| Line {
            name: record.name.to_ascii().to_lowercase(),
            record_type: record.record_type(),
            data: record.data.to_string().to_lowercase(),
            ttl: record.ttl,
        };
        let mut lines: Vec<_> = records.iter().map(line).collect();
        lines.sort();
        lines
    };
    let (head, edns) = (&reply.metadata, reply.edns.as_ref());
    Reply {
        // By number, since 16 has two names.
        rcode: u16::from(head.response_code).into(),
        opcode: head.op_code,
        flags: BTreeMap::from([
            ("aa", head.authoritative),
            ("tc", head.truncation),
            ("rd", head.recursion_desired),
            ("ra", head.recursion_available),
            ("ad", head.authentic_data),
            ("cd", head.checking_disabled),
            ("do", edns.is_some_and(|edns| edns.flags().dnssec_ok)),
        ]),
        question: reply.queries.iter().map(|it| format!("{} {it}", it.name.to_ascii())).collect(),
        answers: section(&reply.answers),
        authorities: section(&reply.authorities),
        additionals: section(&reply.additionals),
        edns_size: edns.map(|edns| edns.max_payload()),
        extended_error: edns.is_some_and(|edns| edns.option(15.into()).is_some()),
        nsid: edns
            .and_then(|edns| edns.option(3.into())?.try_into().ok())
            .filter(|it: &Vec<_>| !it.is_empty()),
    }
}

/// Each with whether it goes over TCP.
fn queries() -> Vec<(Message, bool)> {
    use RecordType::{A, AAAA, ANY, AXFR, MX, NS, PTR, SOA, TXT};
    let mut queries = Vec::new();
    for name in NAMES {
        for record_type in [A, AAAA, PTR, TXT, MX, NS, SOA, ANY] {
            let plain = dns::query(name, record_type);
            let mut flagged = dns::with_edns(plain.clone(), 4096, true);
            flagged.metadata.recursion_desired = false;
            flagged.metadata.checking_disabled = true;
            let usual = dns::with_edns(plain.clone(), 1232, false);
            queries.extend([
                (plain.clone(), false),
                (plain, true),
                (usual, false),
                (flagged, false),
            ]);
        }
    }
    for name in [API, "www.example"] {
        let changes: [fn(&mut Message); 4] = [
            |query| _ = query.queries[0].set_query_class(DNSClass::CH),
            |query| _ = query.edns.insert(dns::Edns::new()).set_version(1),
            |query| query.metadata.op_code = OpCode::Status,
            |query| query.queries.push(query.queries[0].clone()),
        ];
        for change in changes {
            let mut query = dns::query(name, A);
            change(&mut query);
            queries.push((query, false));
        }
        queries.push((dns::query(name, AXFR), true));
    }
    queries
}

/// The two caches are filled at different moments, so their TTLs may be up to `slack` apart.
pub fn align_ttls(theirs: &mut Reply, ours: &Reply, slack: u32) {
    let own = ours.answers.iter().chain(&ours.authorities).chain(&ours.additionals);
    let lines = theirs.answers.iter_mut().chain(&mut theirs.authorities);
    for (line, own) in lines.chain(&mut theirs.additionals).zip(own) {
        if line.ttl.abs_diff(own.ttl) <= slack {
            line.ttl = own.ttl;
        }
    }
}

#[test]
#[ignore = "needs coredns"]
fn replies_agree_but_for_the_documented_differences() {
    let files = Scratch::default();
    let many = |line: fn(u8) -> String| (100..160).map(line).collect::<String>();
    let hosts = many(|host| format!("192.0.2.{host} many.demo.k8s.local\n"))
        + &"192.0.2.7 twice.demo.k8s.local\n".repeat(2);
    let hosts = files.write("hosts", hosts + HOSTS);
    let zone = files
        .write("zone", ZONE.to_owned() + &many(|host| format!("many 300 A 198.51.100.{host}\n")));
    let upstream =
        CoreDns::start(&format!("example:$PORT {{\nbind $IP\nfile {}\n}}", zone.display()));

    let queries = queries();
    let mut met = BTreeMap::<_, usize>::new();
    let mut faults = Vec::new();
    for Corefile { blocks, hosts_zones } in COREFILES {
        let block = |(zone, directives): &(&str, &str)| {
            format!("{zone}:$PORT {{\nbind $IP\n{directives}\n}}\n")
        };
        let corefile = String::from_iter(blocks.iter().map(block))
            .replace("$HOSTS", hosts.to_str().unwrap())
            .replace("$UPSTREAM", &upstream.site.dns.to_string());
        let (coredns, server) = (CoreDns::start(&corefile), site().start(&corefile));
        let started = Instant::now();
        for (query, over_tcp) in &queries {
            let mut expected = ask(coredns.site.dns, query, *over_tcp);
            let ours = ask(server.site.dns, query, *over_tcp);
            let question = &query.queries[0];
            let name = question.name.to_ascii().to_lowercase();
            let zone = hosts_zones.iter().copied().find(|zone| name.ends_with(zone));
            let case =
                Case { query, name, record_type: question.query_type, zone, corefile: &corefile };
            let mut titles = Vec::new();
            for (title, apply) in DIFFERENCES.iter().chain(OF_OLD_RELEASES) {
                let before = expected.clone();
                apply(&case, &mut expected, &ours);
                titles.extend((expected != before).then_some(*title));
            }
            if corefile.contains("cache") {
                align_ttls(&mut expected, &ours, started.elapsed().as_secs() as u32 + 1);
            }
            if corefile.contains("loadbalance") && ours.flags["tc"] {
                // Which of the shuffled addresses fit is a matter of chance.
                let pairs = expected.answers.iter_mut().zip(&ours.answers);
                pairs.for_each(|(line, own)| line.data.clone_from(&own.data));
            }
            if expected != ours {
                faults.push(format!("{blocks:?}\n{question} tcp={over_tcp} after {titles:?}\n- {expected:?}\n+ {ours:?}"));
            }
            titles.extend(titles.is_empty().then_some("none"));
            titles.into_iter().for_each(|title| *met.entry(title).or_default() += 1);
        }
    }
    println!("{} replies; differences met: {met:#?}", COREFILES.len() * queries.len());
    assert!(faults.is_empty(), "{} replies differ:\n{}", faults.len(), faults.join("\n\n"));
    for (title, _) in DIFFERENCES {
        assert!(met.contains_key(title), "no query met the difference {title:?}");
    }
}

#[test]
fn each_named_difference_is_documented() {
    let page = docs::page("coredns-differences.md");
    let titles = DIFFERENCES.iter().chain(OF_OLD_RELEASES).map(|(title, _)| title);
    for title in titles.chain(directive_differences::DIFFERENCES.iter().map(|(title, _)| title)) {
        assert!(page.contains(&format!("\n| {title} |")), "the page has no row {title:?}");
    }
}
