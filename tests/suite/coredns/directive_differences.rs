//! The differences that the comparison of single directives meets. A title is the first cell of a row in
//! docs/coredns-differences.md.

use testbed::dns::{RecordType, ResponseCode};

use super::differences::only;
use super::differential::{Line, Reply};

pub struct Case<'a> {
    /// In lower case, with its final dot.
    pub name: String,
    pub record_type: RecordType,
    /// As the client wrote it.
    pub question: String,
    pub corefile: &'a str,
    pub is_ipv6: bool,
}

/// Changes CoreDNS's reply into what ours must be. Ours only lends what cannot be foretold.
type Difference = (&'static str, fn(&Case<'_>, &mut Reply, &Reply));

pub const DIFFERENCES: &[Difference] = &[
    ("RA flag", |_, reply, ours| {
        // The main comparison holds it to its rule.
        if ours.flags["ra"] {
            reply.flags.insert("ra", true);
        }
    }),
    ("ANY", |case, reply, ours| {
        if is_in_hosts(case) && case.record_type == RecordType::ANY && reply.answers.is_empty() {
            reply.answers = only(&ours.answers, &case.name, RecordType::HINFO);
        }
    }),
    ("SOA in negative answers", |case, reply, ours| {
        if is_in_hosts(case) && reply.answers.is_empty() && case.record_type != RecordType::PTR {
            reply.authorities = only(&ours.authorities, &case.name, RecordType::SOA);
        }
    }),
    ("TTL from dns64 for `hosts`", |case, reply, _| {
        if is_translated(case) && case.name == "host.test." {
            reply.answers[0].ttl = 5;
        }
    }),
    ("TTL of a denial from a zone file", |case, reply, _| {
        let is_its_soa =
            |line: &&mut Line| line.name == "zone.test." && line.record_type == RecordType::SOA;
        reply
            .authorities
            .iter_mut()
            .filter(is_its_soa)
            .for_each(|line| line.ttl = line.ttl.min(30));
        if is_translated(case) && case.name == "ns.zone.test." {
            reply.answers[0].ttl = reply.answers[0].ttl.min(30);
        }
    }),
    ("Answers of another type", |case, reply, _| {
        let is_mail = |line: &Line| line.record_type == RecordType::MX;
        if case.record_type == RecordType::TXT && reply.answers.iter().any(is_mail) {
            reply.answers.retain(|line| !is_mail(line));
            (reply.authorities, reply.additionals) = Default::default();
        }
    }),
    ("ANY in a zone file", |case, reply, ours| {
        let is_one_set = ours.answers.chunk_by(|a, b| a.record_type == b.record_type).count() == 1;
        if is_in_file(case) && case.record_type == RecordType::ANY && is_one_set {
            reply.rcode = ResponseCode::NoError;
            reply.take_sections(ours);
        }
    }),
    ("An alias that ends in no records", |case, reply, ours| {
        let is_local = is_in_file(case)
            || case.name == "local.apps.test." && case.record_type == RecordType::AAAA;
        let is_retyped = case.name == "out.file.test." && case.record_type == RecordType::TXT;
        if is_local && ends_in_alias(case, reply) && !is_apex_behind_alias(case) && !is_retyped {
            let zone = match &*case.name {
                "lost.zone.test." | "out.zone.test." | "out.file.test." => "example.",
                "local.apps.test." => "host.test.",
                "one.file.test." => "www.file.test.",
                _ => "zone.test.",
            };
            reply.authorities = only(&ours.authorities, zone, RecordType::SOA);
        }
    }),
    ("TTL of what is not cached", |case, reply, _| {
        let is_forwarded = reply.authorities.iter().any(|line| line.name == "example.");
        let is_rewritten = case.name.ends_with(".twice.test.");
        if case.corefile.contains("cache")
            && !is_in_file(case)
            && is_forwarded
            && !is_rewritten
            && ends_in_alias(case, reply)
        {
            reply.lines().for_each(|line| line.ttl = 40);
        }
    }),
    ("TTLs of a zone file with `cache`", |case, reply, _| {
        if case.corefile.contains("cache") && is_in_file(case) {
            reply.lines().filter(|line| line.ttl <= 5).for_each(|line| line.ttl = 18);
        }
    }),
    ("Local answers with `cache`", |case, reply, ours| {
        if !case.corefile.contains("cache") {
            return;
        }
        if case.name.ends_with("sub.zone.test.") {
            reply.flags.insert("aa", false);
        }
        // CoreDNS gives each client what it made for the first.
        let is_for_ipv6 = |line: &Line| line.data.starts_with("2001:db8:64:");
        if !case.is_ipv6 && case.name == "out.zone.test." && reply.answers.iter().any(is_for_ipv6) {
            reply.answers.retain(|line| !is_for_ipv6(line));
            reply.authorities = only(&ours.authorities, "example.", RecordType::SOA);
        }
        let client = if case.is_ipv6 { "::1" } else { "127.0.0.1" };
        let shows_client = |line: &Line| line.data.starts_with("in ::1");
        for line in reply.lines().filter(|line| shows_client(line)) {
            line.data = line.data.replace("::1", client);
        }
        if is_whoami(reply) && ours.additionals.iter().any(|line| line.data == client) {
            reply.additionals.clone_from(&ours.additionals);
        }
    }),
    ("DO bit with `nsid`", |_, reply, _| {
        if reply.nsid.is_some() {
            reply.flags.insert("do", false);
        }
    }),
    ("OPT record from dns64", |case, reply, _| {
        if is_translated(case) && matches!(reply.edns_size, Some(512 | 65535)) {
            reply.edns_size = None;
        }
    }),
    ("dns64 for a rewritten name", |case, reply, _| {
        if is_translated(case) && case.name == "short.test." {
            reply.rename(|name| name.replace("alias.example.", "short.test."));
        }
    }),
    ("Question after a rewrite", |case, reply, _| {
        if case.corefile.contains("rewrite") {
            reply.question = vec![case.question.clone()];
        }
    }),
    ("Order of reply rules", |case, reply, _| {
        if case.name.ends_with(".twice.test.") {
            reply.rename(|name| name.replace(".once.test.", ".twice.test."));
        }
    }),
    ("A denial after a rewrite", |case, reply, _| {
        let is_unrelated = |line: &&mut Line| {
            line.record_type == RecordType::SOA && !case.name.ends_with(&line.name)
        };
        if case.corefile.contains("rewrite") && reply.answers.is_empty() {
            reply
                .authorities
                .iter_mut()
                .filter(is_unrelated)
                .for_each(|line| line.name.clone_from(&case.name));
        }
    }),
    ("Additional addresses behind a wildcard or an alias", |case, reply, ours| {
        let is_indirect = case.name.ends_with(".wild.zone.test.") || case.name == "top.zone.test.";
        let target = reply.answers.iter().find(|line| line.record_type == RecordType::MX);
        if let Some(target) = target.filter(|_| is_indirect).map(|line| line.data.clone()) {
            reply.additionals.clone_from(&ours.additionals);
            reply.additionals.retain(|line| target.ends_with(&line.name));
        }
    }),
    ("SOA and NS behind an alias", |case, reply, ours| {
        if is_apex_behind_alias(case)
            && ours.answers.iter().any(|it| it.record_type == case.record_type)
        {
            reply.take_sections(ours);
        }
    }),
    ("A wildcard beside an empty name", |case, reply, ours| {
        if case.name == "empty.wild.zone.test." {
            reply.empty(ResponseCode::NoError, true);
            reply.authorities = only(&ours.authorities, "zone.test.", RecordType::SOA);
        }
    }),
];

fn ends_in_alias(case: &Case<'_>, reply: &Reply) -> bool {
    let has_only_aliases = reply.answers.iter().all(|line| line.record_type == RecordType::CNAME);
    let is_asked_for = matches!(case.record_type, RecordType::CNAME | RecordType::ANY);
    has_only_aliases && !reply.answers.is_empty() && !is_asked_for
}

fn is_in_hosts(case: &Case<'_>) -> bool {
    ["host.test.", "six.test.", "local.test."].contains(&&*case.name)
}

fn is_in_file(case: &Case<'_>) -> bool {
    case.name.ends_with("zone.test.") || case.name.ends_with(".file.test.")
}

fn is_translated(case: &Case<'_>) -> bool {
    case.corefile.contains("dns64") && case.is_ipv6 && case.record_type == RecordType::AAAA
}

fn is_apex_behind_alias(case: &Case<'_>) -> bool {
    case.name == "top.zone.test." && matches!(case.record_type, RecordType::SOA | RecordType::NS)
}

pub fn is_whoami(reply: &Reply) -> bool {
    reply.additionals.first().is_some_and(|line| line.record_type == RecordType::SRV)
}

impl Reply {
    fn lines(&mut self) -> impl Iterator<Item = &mut Line> {
        self.answers.iter_mut().chain(&mut self.authorities).chain(&mut self.additionals)
    }

    fn rename(&mut self, rename: impl Fn(&str) -> String) {
        self.lines()
            .for_each(|line| (line.name, line.data) = (rename(&line.name), rename(&line.data)));
        self.answers.sort();
    }

    fn take_sections(&mut self, other: &Self) {
        let Self { answers, authorities, additionals, .. } = other.clone();
        (self.answers, self.authorities, self.additionals) = (answers, authorities, additionals);
    }
}
