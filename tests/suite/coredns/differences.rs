//! Each known difference, as the change that it makes to CoreDNS's reply. A title is the first cell of a
//! row in docs/coredns-differences.md.

use testbed::dns::{DNSClass, OpCode, RecordType, ResponseCode};

use super::differential::{Case, Line, Reply};

/// Takes the query, CoreDNS's reply and ours. Ours only lends what cannot be foretold, such as a TTL.
type Difference = (&'static str, fn(&Case<'_>, &mut Reply, &Reply));

/// The names that have records or descendants, if their zone is served.
const EXISTING: [&str; 7] = [
    "api.internal.demo.k8s.local.",
    "kops-controller.internal.demo.k8s.local.",
    "twice.demo.k8s.local.",
    "many.demo.k8s.local.",
    "5.2.0.192.in-addr.arpa.",
    "internal.demo.k8s.local.",
    "k8s.local.",
];

pub const DIFFERENCES: &[Difference] = &[
    ("Classes other than IN", |case, reply, _| {
        if case.query.queries[0].query_class != DNSClass::IN {
            reply.empty(ResponseCode::Refused, false);
        }
    }),
    ("Zone transfers", |case, reply, _| {
        if case.record_type == RecordType::AXFR {
            reply.empty(ResponseCode::Refused, false);
        }
    }),
    ("Question in an error", |case, reply, _| {
        if is_rejected(case) && case.query.queries.len() == 1 {
            let question = &case.query.queries[0];
            reply.question = vec![format!("{} {question}", question.name.to_ascii())];
        }
    }),
    ("PTR query for a host name", |case, reply, _| {
        if case.record_type == RecordType::PTR && owns(case) && !is_reverse(case) {
            if has_addresses(case) {
                reply.empty(ResponseCode::NoError, true);
            } else {
                reply.empty(ResponseCode::ServFail, false);
            }
        }
    }),
    ("Names without addresses", |case, reply, _| {
        if reply.rcode == ResponseCode::ServFail && owns(case) && EXISTING.contains(&&*case.name) {
            reply.empty(ResponseCode::NoError, true);
        }
    }),
    ("Unknown names", |case, reply, _| {
        if reply.rcode == ResponseCode::ServFail && owns(case) {
            reply.empty(ResponseCode::NXDomain, true);
        }
    }),
    ("SOA and NS of a zone", |case, reply, ours| {
        if case.zone == Some(&case.name)
            && matches!(case.record_type, RecordType::SOA | RecordType::NS)
        {
            reply.answers = only(&ours.answers, &case.name, case.record_type);
        }
    }),
    ("ANY", |case, reply, ours| {
        let has_records = has_addresses(case) || case.zone == Some(&case.name) || is_reverse(case);
        if case.record_type == RecordType::ANY
            && has_records
            && is_local(case, reply)
            && reply.rcode == ResponseCode::NoError
        {
            reply.answers = only(&ours.answers, &case.name, RecordType::HINFO);
        }
    }),
    ("SOA in negative answers", |case, reply, ours| {
        if let Some(zone) = case.zone.filter(|_| is_local(case, reply) && reply.answers.is_empty())
        {
            let is_ours = owns(case) && zone != ".";
            let zone = if has_addresses(case) && !is_ours { &case.name } else { zone };
            reply.authorities = only(&ours.authorities, zone, RecordType::SOA);
            reply.authorities[0].ttl = 5;
        }
    }),
    ("Repeated addresses", |_, reply, _| reply.answers.dedup()),
    ("RA flag", |case, reply, _| {
        if case.corefile.contains("forward") && !is_relayed(case, reply) && !is_rejected(case) {
            reply.flags.insert("ra", true);
        }
    }),
    ("Advertised EDNS size", |case, reply, _| {
        let has_bufsize = case.corefile.contains("bufsize 512") && case.zone == Some("k8s.local.");
        let size = if has_bufsize && !is_rejected(case) { 512 } else { 1232 };
        reply.edns_size = reply.edns_size.map(|_| size);
    }),
    ("TTL of what is not cached", |case, reply, _| {
        let has = |lines: &[Line], kind| lines.iter().any(|line| line.record_type == kind);
        if case.corefile.contains("cache")
            && case.name.ends_with("example.")
            && !has(&reply.answers, case.record_type)
            && !has(&reply.authorities, RecordType::SOA)
            && case.record_type != RecordType::ANY
        {
            reply.answers.iter_mut().chain(&mut reply.authorities).for_each(|line| line.ttl = 300);
        }
    }),
];

/// Later releases agree with us here.
pub const OF_OLD_RELEASES: &[Difference] = &[
    ("Extended errors from acl", |case, reply, _| {
        if is_denied_by_acl(case) && case.query.edns.is_some() {
            reply.extended_error = true;
        }
    }),
    ("OPT record from bufsize", |case, reply, _| {
        reply.edns_size = reply.edns_size.filter(|_| case.query.edns.is_some());
    }),
];

fn is_rejected(case: &Case<'_>) -> bool {
    let query = case.query;
    query.metadata.op_code != OpCode::Query || query.version() > 0 || query.queries.len() != 1
}

fn is_reverse(case: &Case<'_>) -> bool {
    case.name.ends_with(".arpa.")
}

fn has_addresses(case: &Case<'_>) -> bool {
    EXISTING[..4].contains(&&*case.name)
        || case.name == "inline.k8s.local." && case.corefile.contains("inline")
}

/// Whether `hosts` keeps the query from going on. A PTR miss goes on unless its zone is a reverse zone.
fn owns(case: &Case<'_>) -> bool {
    let is_foreign =
        case.record_type == RecordType::PTR && is_reverse(case) && case.zone == Some(".");
    case.zone.is_some() && !case.corefile.contains("fallthrough") && !is_foreign
}

/// The upstream is authoritative too, but for none of the zones of `hosts`.
fn is_local(case: &Case<'_>, reply: &Reply) -> bool {
    case.zone.is_some() && reply.flags["aa"]
}

/// The upstream sets no RA, answers for `example` with authority, and refuses the rest.
fn is_relayed(case: &Case<'_>, reply: &Reply) -> bool {
    let is_forwardable =
        case.query.queries[0].query_class == DNSClass::IN && case.record_type != RecordType::AXFR;
    let has_root_block = case.corefile.starts_with(".:");
    match case.name.ends_with("example.") {
        true => reply.flags["aa"] && !is_denied_by_acl(case),
        false => is_forwardable && has_root_block && reply.rcode == ResponseCode::Refused,
    }
}

fn is_denied_by_acl(case: &Case<'_>) -> bool {
    case.corefile.contains("acl")
        && case.name.ends_with("example.")
        && case.record_type != RecordType::A
}

/// One record of this name and type, with the data and TTL that ours has.
pub fn only(ours: &[Line], name: &str, record_type: RecordType) -> Vec<Line> {
    let (data, ttl) = ours.first().map(|line| (line.data.clone(), line.ttl)).unwrap_or_default();
    vec![Line { name: name.into(), record_type, data, ttl }]
}

impl Reply {
    pub fn empty(&mut self, rcode: ResponseCode, authoritative: bool) {
        self.rcode = rcode;
        self.flags.insert("aa", authoritative);
        (self.answers, self.authorities, self.additionals) = Default::default();
    }
}
