//! `template`, `rewrite`, `dns64`, `file` and the small directives, with the same queries for CoreDNS and us.
//!
//! Each Corefile is tried alone, and again with `cache`. Every query is asked over IPv6 and then
//! IPv4, so it meets the cache too.

use std::collections::BTreeSet;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Instant;

use testbed::coredns::CoreDns;
use testbed::dns::{self, DNSClass, Message, RecordType, rdata};
use testbed::namespace::isolated;
use testbed::scratch::Scratch;

use super::differential::{align_ttls, ask};
use super::directive_differences::{Case, DIFFERENCES, is_whoami};
use crate::site;

/// What the upstream serves.
const UPSTREAM_ZONE: &str = "\
$ORIGIN example.
$TTL 40
@ SOA ns hostmaster 1 3600 600 86400 40
@ NS ns
ns A 198.51.100.53
both A 198.51.100.1
both AAAA 2001:db8::1
v4 A 198.51.100.2
v4 A 198.51.100.3
v4 MX 10 mail.v4
mail.v4 A 198.51.100.4
alias CNAME v4
text TXT \"no address\"
a-much-longer-name.than.any.client.asks.for CNAME alias
_ldap._tcp SRV 0 5 389 v4
";

/// What `file` serves.
const ZONE: &str = r#"
$TTL 1m
@ IN SOA ns hostmaster.zone.test. (
        7 ; the serial
        1h 10m 1w 30 )
    NS ns
    NS ns.example.
    MX 10 www
    A 192.0.2.1
ns 50 A 192.0.2.53
WWW IN 45 A 192.0.2.2
www AAAA 2001:db8::2
www TXT ( "a (b) ; c" "say \"\104\105\"" ) plain
top CNAME @
one CNAME two
two CNAME www.zone.test.
out CNAME v4.example.
lost CNAME absent.example.
dangling CNAME nothing
*.wild A 192.0.2.3
*.wild MX 5 ns
here.wild TXT "it exists"
deep.empty.wild A 192.0.2.4
*.alias CNAME www
sub NS ns.sub
ns.sub A 192.0.2.54
_sip._udp SRV 1 2 5060 www
_sip._udp SRV 0 0 5060 ns
_sip._udp MX 1 v4.example.
_sip._udp MX 2 ns
odd\.label A 192.0.2.5
@ CAA 0 issue "ca.example"
opaque TYPE4321 \# 3 01 0203
$ORIGIN inner
x A 192.0.2.6
$INCLUDE included part.zone.test.
y PTR x
"#;

const FORWARD: &str = "forward example $UPSTREAM";
const HOSTS: &str =
    "hosts /dev/null test {\nttl 20\n192.0.2.9 host.test\n2001:db8::9 six.test\nfallthrough\n}";

struct Scenario {
    directives: &'static [&'static str],
    names: &'static [&'static str],
}

const SCENARIOS: &[Scenario] = &[
    Scenario {
        directives: &["file $ZONE zone.test", FORWARD],
        names: &[
            "zone.test",
            "Www.Zone.test",
            "ns.zone.test",
            "top.zone.test",
            "one.zone.test",
            "out.zone.test",
            "lost.zone.test",
            "dangling.zone.test",
            "a.wild.zone.test",
            "a.b.wild.zone.test",
            "here.wild.zone.test",
            "x.here.wild.zone.test",
            "empty.wild.zone.test",
            "wild.zone.test",
            "a.alias.zone.test",
            "sub.zone.test",
            "a.sub.zone.test",
            "_sip._udp.zone.test",
            r"odd\.label.zone.test",
            "opaque.zone.test",
            "x.inner.zone.test",
            "y.inner.zone.test",
            "z.part.zone.test",
            "absent.zone.test",
            "v4.example",
        ],
    },
    Scenario {
        directives: &[
            r#"template IN A apps.test {
                match ^ip-(?P<a>[0-9]+)-([0-9]+)[.] ^hex-(?P<a>[0-9]+)-([0-9]+)[.]
                answer "{{ .Name }} 60 in {{ .Type }} 192.0.{{ .Group.a }}.{{ index .Match 2 }}"
                additional "{{ .Zone }} 30 IN TXT \"{{ .Class }} {{ .Remote }}\" {{ .Type }}"
                authority "{{ .Zone }} 30 IN NS ns.{{ .Zone }}"
                fallthrough
            }
            template IN ANY apps.test {
                match ^alias
                answer "{{ .Name }} 60 IN CNAME alias.example"
                fallthrough
            }
            template IN ANY apps.test {
                match ^local
                answer "{{ .Name }} 60 IN CNAME host.test."
                fallthrough
            }
            template IN A apps.test {
                answer "{{ .Name }} 60 IN A 192.0.2.1" "{{ .Name }} 60 IN A 192.0.2.2"
            }
            template IN AAAA apps.test {
                match ^empty
                fallthrough
            }
            template ANY ANY denied.test host.test {
                match denied
                rcode NXDOMAIN
                authority "{{ .Zone }} 30 IN SOA ns.{{ .Zone }} admin.{{ .Zone }} (1 60 60 60 30)"
                fallthrough
            }
            template ANY ANY broken.test {
                rcode SERVFAIL
            }"#,
            HOSTS,
            FORWARD,
        ],
        names: &[
            "ip-2-7.apps.test",
            "HEX-3-9.x.apps.test",
            "ip-2-777.apps.test",
            "alias.apps.test",
            "local.apps.test",
            "Plain.apps.test",
            "empty.apps.test",
            "a.denied.test",
            "broken.test",
            "host.test",
            "v4.example",
        ],
    },
    Scenario {
        directives: &[
            r"rewrite name s.test a-much-longer-name.than.any.client.asks.for.example
            rewrite name exact a-name.that.is.much.longer.than.what.it.becomes.test v4.example
            rewrite name local.test host.test
            rewrite name suffix .plain.test .example
            rewrite name suffix .auto.test .example answer auto
            rewrite name prefix pre v4
            rewrite name substring sub alias answer auto
            rewrite stop {
                name regex (.*)-(.*)\.regex\.test {2}.{1}.example
                answer name (.*)\.(.*)\.example {2}-{1}.regex.test
                answer value (.*)\.example {1}.value.test
            }
            rewrite continue ttl suffix .twice.test 7
            rewrite continue name suffix .twice.test .once.test answer auto
            rewrite name suffix .once.test .example answer auto
            rewrite name suffix .file.test .zone.test answer auto
            rewrite ttl regex ^both 9
            rewrite type TXT MX",
            HOSTS,
            "file $ZONE zone.test",
            FORWARD,
        ],
        names: &[
            "S.test",
            "a-name.that.is.much.longer.than.what.it.becomes.test",
            "local.test",
            "v4.plain.test",
            "alias.plain.test",
            "V4.auto.test",
            "alias.auto.test",
            "absent.auto.test",
            "_ldap._tcp.auto.test",
            "pre.example",
            "sub.example",
            "v4-mail.regex.test",
            "alias.twice.test",
            "one.file.test",
            "out.file.test",
            "both.example",
            "v4.example",
        ],
    },
    Scenario {
        directives: &[
            "dns64 2001:db8:64::/64",
            "rewrite name short.test alias.example",
            HOSTS,
            "file $ZONE zone.test",
            FORWARD,
        ],
        names: &[
            "v4.example",
            "both.example",
            "alias.example",
            "text.example",
            "absent.example",
            "short.test",
            "host.test",
            "six.test",
            "ns.zone.test",
            "www.zone.test",
            "out.zone.test",
        ],
    },
    Scenario {
        directives: &["dns64 {\ntranslate_all\n}", FORWARD],
        names: &["both.example", "v4.example"],
    },
    Scenario {
        directives: &["nsid two words\nchaos v1 b a\nany\nloadbalance\nwhoami", HOSTS, FORWARD],
        names: &[
            "version.bind",
            "Version.Server",
            "hostname.bind",
            "id.server",
            "authors.bind",
            "who.test",
            "host.test",
            "alias.example",
        ],
    },
];

/// Each with whether it goes over TCP.
fn queries(name: &str) -> Vec<(Message, bool)> {
    use RecordType::{A, AAAA, ANY, CAA, CNAME, MX, NS, PTR, SOA, SRV, TXT, Unknown};
    let mut queries = Vec::new();
    for record_type in [A, AAAA, CNAME, TXT, MX, SRV, NS, SOA, PTR, CAA, Unknown(4321), ANY] {
        let mut plain = dns::query(name, record_type);
        if name.to_lowercase().ends_with(".bind") || name.to_lowercase().ends_with(".server") {
            plain.queries[0].set_query_class(if record_type == TXT {
                DNSClass::CH
            } else {
                DNSClass::IN
            });
        }
        let mut with_nsid = dns::with_edns(plain.clone(), 1232, false);
        let request = rdata::opt::EdnsOption::Unknown(3, Vec::new());
        with_nsid.edns.as_mut().unwrap().options_mut().insert(request);
        queries.extend([(plain.clone(), false), (plain, true), (with_nsid, false)]);
    }
    queries
}

#[test]
#[ignore = "needs namespaces coredns"]
fn replies_of_each_directive_agree_but_for_the_documented_differences() {
    isolated(|| {
        let files = Scratch::default();
        let (zone, _) = (files.write("zone", ZONE), files.write("included", "z 5m A 192.0.2.7\n"));
        let served = files.write("example", UPSTREAM_ZONE);
        let upstream =
            CoreDns::start(&format!("example:$PORT {{\nbind $IP\nfile {}\n}}", served.display()));
        let mut comparison = Comparison::default();
        for scenario in SCENARIOS {
            for cache in ["", "cache 18"] {
                let directives = scenario.directives.join("\n");
                let corefile = format!(".:$PORT {{\nbind $IP ::1\n{cache}\n{directives}\n}}\n")
                    .replace("$ZONE", zone.to_str().unwrap())
                    .replace("$UPSTREAM", &upstream.site.dns.to_string());
                comparison.run(&corefile, scenario.names);
            }
        }
        let Comparison { faults, met, count } = comparison;
        assert!(
            faults.is_empty(),
            "{} of {count} replies differ:\n{}",
            faults.len(),
            faults.join("\n\n")
        );
        for (title, _) in DIFFERENCES {
            assert!(met.contains(title), "no query met the difference {title:?}");
        }
    });
}

#[derive(Default)]
struct Comparison {
    faults: Vec<String>,
    met: BTreeSet<&'static str>,
    count: usize,
}

impl Comparison {
    fn run(&mut self, corefile: &str, names: &[&str]) {
        let (coredns, server) = (CoreDns::start(corefile), site().start(corefile));
        // By then it listens on both addresses.
        server.process.wait_for_log("serves on");
        let started = Instant::now();
        let on_ipv6 = |address: SocketAddr| SocketAddr::from((Ipv6Addr::LOCALHOST, address.port()));
        let on_ipv4 = [coredns.site.dns, server.site.dns];
        for (query, over_tcp) in names.iter().flat_map(|name| queries(name)) {
            for [theirs, ours] in [on_ipv4.map(on_ipv6), on_ipv4] {
                let (mut expected, reply) =
                    (ask(theirs, &query, over_tcp), ask(ours, &query, over_tcp));
                let question = &query.queries[0];
                let name = question.name.to_ascii().to_lowercase();
                let case = Case {
                    name,
                    question: format!("{} {question}", question.name.to_ascii()),
                    record_type: question.query_type,
                    corefile,
                    is_ipv6: ours.is_ipv6(),
                };
                if is_whoami(&expected) && is_whoami(&reply) {
                    // Each query comes from another port.
                    expected.additionals[0].data.clone_from(&reply.additionals[0].data);
                }
                for (title, apply) in DIFFERENCES {
                    let before = expected.clone();
                    apply(&case, &mut expected, &reply);
                    self.met.extend((expected != before).then_some(*title));
                }
                if corefile.contains("cache") {
                    align_ttls(&mut expected, &reply, started.elapsed().as_secs() as u32 + 1);
                }
                self.count += 1;
                if expected != reply {
                    let head: String = corefile.lines().skip(2).take(2).collect();
                    self.faults
                        .push(format!("{head}: {question} at {ours}\n- {expected:?}\n+ {reply:?}"));
                }
            }
        }
    }
}
