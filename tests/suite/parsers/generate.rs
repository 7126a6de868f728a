//! Valid messages, for hickory to encode.

use hickory_proto::rr::rdata::opt::EdnsOption;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use testbed::dns::rdata::{A, AAAA, CNAME, MX, NS, NULL, SOA, SRV, TXT};
use testbed::dns::{self, Edns, Message, Name, Query, RData, Record, RecordType, ResponseCode};

/// Mostly from a few labels, so that names share suffixes and some are the test server's.
pub fn name() -> impl Strategy<Value = Name> {
    let known = ["a.test", "A.tEsT", "many.test", "q.w.test", "z.test", "test", "x.a", "x.b", "."];
    let label = prop_oneof![
        3 => select(&["a", "B", "test", "*"]).prop_map(|label| label.as_bytes().to_vec()),
        1 => vec(any::<u8>(), 1..=63),
    ];
    let longest = Name::from_labels([&[b'x'; 63][..], &[b'Y'; 63], &[b'z'; 63], &[0xc0; 61]]);
    prop_oneof![
        10 => select(known.to_vec()).prop_map(dns::fqdn),
        10 => vec(label, 1..4).prop_map(|labels| Name::from_labels(labels).unwrap()),
        1 => Just(longest.unwrap()),
    ]
}

fn edns() -> impl Strategy<Value = Edns> {
    let option = (select(&[10, 11, 12, 15, 100, 65001]), vec(any::<u8>(), 0..20));
    let size = prop_oneof![select(&[512, 1232, 4096]), any::<u16>()];
    (size, any::<bool>(), vec(option, 0..3)).prop_map(|(size, dnssec_ok, options)| {
        let mut edns = Edns::new();
        edns.set_max_payload(size).set_dnssec_ok(dnssec_ok);
        for (code, data) in options {
            edns.options_mut().insert(EdnsOption::Unknown(code, data));
        }
        edns
    })
}

pub fn query() -> impl Strategy<Value = Message> {
    let record_type = prop_oneof![3 => select(&[1, 2, 6, 12, 28, 252, 255]), 1 => any::<u16>()];
    let class = prop_oneof![9 => Just(1), 1 => any::<u16>()];
    let header = any::<(u16, [bool; 3])>();
    (header, name(), record_type, class, proptest::option::of(edns())).prop_map(
        |((id, [rd, ad, cd]), name, record_type, class, edns)| {
            let mut message = Message::query();
            message.metadata.id = id;
            message.metadata.recursion_desired = rd;
            message.metadata.authentic_data = ad;
            message.metadata.checking_disabled = cd;
            message.add_query(Query::query(name, record_type.into()));
            message.queries[0].set_query_class(class.into());
            message.edns = edns;
            message
        },
    )
}

fn ttl() -> impl Strategy<Value = u32> {
    prop_oneof![9 => 0..100u32, 1 => any::<u32>()]
}

fn record() -> impl Strategy<Value = Record> {
    let data = prop_oneof![
        any::<[u8; 16]>().prop_map(|octets| RData::AAAA(AAAA(octets.into()))),
        name().prop_map(|name| RData::NS(NS(name))),
        name().prop_map(|name| RData::MX(MX::new(10, name))),
        name().prop_map(|name| RData::SRV(SRV::new(1, 2, 443, name))),
        (name(), name(), ttl()).prop_map(|(a, b, ttl)| RData::SOA(SOA::new(a, b, 1, 2, 3, 4, ttl))),
        (1..200usize).prop_map(|size| RData::TXT(TXT::try_from("t".repeat(size)).unwrap())),
        // Data that looks like pointers must be left alone.
        (65310..65535u16, vec(select(&[0xc0, 0x0c, 0x40, 0, 1]), 1..20))
            .prop_map(|(code, data)| RData::Unknown { code: code.into(), rdata: NULL::with(data) }),
    ];
    (name(), ttl(), data).prop_map(|(name, ttl, data)| Record::from_rdata(name, ttl, data))
}

/// A chain of aliases that ends in addresses, then other records, with any OPT somewhere among the last.
pub fn reply(addresses: std::ops::Range<usize>) -> impl Strategy<Value = Message> {
    let answers = (vec(name(), 1..4), vec(any::<[u8; 4]>(), addresses), ttl());
    let others = [vec(record(), 0..3), vec(record(), 0..3), vec(record(), 0..5)];
    let opt = proptest::option::weighted(0.8, (edns(), any::<Index>()));
    let code = select(&[ResponseCode::NoError, ResponseCode::NXDomain, ResponseCode::ServFail]);
    (answers, others, opt, code).prop_map(|((chain, addresses, ttl), others, opt, code)| {
        let mut reply = Message::query().into_response();
        reply.metadata.id = 1;
        reply.metadata.response_code = code;
        reply.add_query(Query::query(chain[0].clone(), RecordType::A));
        for link in chain.windows(2) {
            let alias = RData::CNAME(CNAME(link[1].clone()));
            reply.add_answer(Record::from_rdata(link[0].clone(), ttl, alias));
        }
        for octets in addresses {
            let owner = chain[chain.len() - 1].clone();
            reply.add_answer(Record::from_rdata(owner, ttl, RData::A(A(octets.into()))));
        }
        let [answers, authorities, additionals] = others;
        reply.add_answers(answers).add_authorities(authorities).add_additionals(additionals);
        if let Some((edns, place)) = opt {
            reply.additionals.insert(place.index(reply.additionals.len() + 1), (&edns).into());
        }
        reply
    })
}
