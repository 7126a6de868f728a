//! An upstream's reply: what goes out to the client must decode to the records that came in.

use hickory_proto::op::Query as HickoryQuery;
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};
use sidecar_dns::internals::{
    Answer, Flags, HEADER_SIZE, Lookup, Name, Protocol, Query, Question, Rcode, RecordType,
    Sections, Style, Ttl, parse_reply, read_u16, write_reply,
};

use super::message::{Message, Record, canonical};

const OPT_SIZE: usize = 11;

/// A client, and the size that its replies must keep to.
#[derive(Debug, Clone, Copy)]
pub struct Client {
    pub edns_size: Option<u16>,
    pub style: Style,
    pub limit: usize,
}

/// Returns whether the reply was accepted.
pub fn check(packet: &[u8]) -> bool {
    let transports = [
        (Protocol::Tcp, Some(512), None, 65535),
        (Protocol::Udp, None, None, 512),
        (Protocol::Udp, Some(u16::MAX), None, 4096),
        (Protocol::Udp, Some(4096), Some(600), 600),
    ];
    let ttls = [Ttl::Keep, Ttl::AtMost(30), Ttl::Exactly(5), Ttl::Between(10, 20)];
    // Every TTL mode, shuffled and not, while the transports take turns.
    let styles = ttls.into_iter().flat_map(|ttl| [(ttl, None), (ttl, Some(packet.len() as u64))]);
    let turns = transports.into_iter().cycle().skip(packet.len() % transports.len());
    let clients =
        styles.zip(turns).map(|((ttl, shuffle), (protocol, edns_size, bufsize, limit))| Client {
            edns_size,
            style: Style { protocol, bufsize, allows_partial: false, ttl, shuffle },
            limit,
        });
    relay(packet, clients).is_some()
}

/// Takes `packet` as the reply to the question that it holds, and gives what each client is sent.
pub fn relay(packet: &[u8], clients: impl IntoIterator<Item = Client>) -> Option<Vec<Vec<u8>>> {
    let question = question_in(packet);
    let query = query_for(&question, None);
    let asked = Question::of(&Lookup::of(&Query::parse(&query).expect("a plain query")));
    let stored = parse_reply(packet, &asked, packet.len().is_multiple_of(2)).ok()?;
    let answer = stored.view();
    assert_ne!(packet[2] & 0x80, 0, "a query passed for a reply");
    let came = match Message::read(packet) {
        // Of a reply that the upstream cut, the flag alone may be kept.
        _ if answer.flags.has(Flags::TC) && answer.records.is_empty() => Message {
            records: Vec::new(),
            sizes: Vec::new(),
            opt: None,
            rcode: answer.rcode.0,
            trailing: 0,
            is_short: false,
            has_forbidden_pointer: false,
        },
        came => came.expect("what we accept, hickory can read"),
    };
    let came = mended(came, &asked, answer);
    let ttls = came.records.iter().map(|record| usable(record.ttl));
    assert_eq!(answer.least_ttl(), ttls.min());
    assert!(answer.negative_ttl() <= answer.least_ttl());
    survives_another_question(&asked, answer, &came);
    let was_cut = Flags(read_u16(packet, 2)?).has(Flags::TC);
    Some(
        clients.into_iter().map(|client| send(&question, answer, &came, was_cut, client)).collect(),
    )
}

/// A reply that breaks RFC 2181 or RFC 3597 may be mended: each set then has its least TTL, and no record twice.
fn mended(mut came: Message, asked: &Question, answer: Answer<'_>) -> Message {
    let query = query_for(&[asked.name.view().wire(), &[0, 1, 0, 1]].concat(), Some(512));
    let (protocol, ttl) = (Protocol::Tcp, Ttl::Keep);
    let style = Style { protocol, bufsize: None, allows_partial: false, ttl, shuffle: None };
    let mut reply = Vec::new();
    write_reply(
        &Query::parse(&query).unwrap(),
        Answer { options: &[], ..answer },
        style,
        &mut reply,
    );
    let stored = Message::read(&reply).expect("readable");
    assert!(
        !stored.has_forbidden_pointer && stored.records.iter().all(|it| it.ttl == usable(it.ttl))
    );
    if stored.records != came.records
        && stored.records.len() <= came.records.len()
        && answer.records.len() < 65_000
    {
        let all = std::mem::take(&mut came.records);
        let set = |it: &Record| (it.section, it.owner.clone(), it.record_type, it.class);
        for mut record in all.iter().cloned() {
            let fellows = all.iter().filter(|it| set(it) == set(&record));
            record.ttl = match record.record_type == RecordType::RRSIG.0 {
                true => usable(record.ttl),
                false => fellows.map(|it| usable(it.ttl)).min().unwrap(),
            };
            if !came.records.iter().any(|it| set(it) == set(&record) && it.data == record.data) {
                came.records.push(record);
            }
        }
        came.sizes = stored.sizes;
    } else if came.has_forbidden_pointer {
        came.sizes = stored.sizes;
    }
    came
}

/// Taken apart and encoded for a name of another length, the records are still those that came.
fn survives_another_question(asked: &Question, answer: Answer<'_>, came: &Message) {
    let sections = Sections::decode(asked.name.view(), answer).expect("checked records");
    let other: Name = "another.question.test".parse().unwrap();
    let Some((counts, records)) = sections.encode(other.view()) else { return };
    let query = query_for(&[other.view().wire(), &[0, 1, 0, 1]].concat(), None);
    let ttl = Ttl::AtMost(u32::MAX);
    let style =
        Style { protocol: Protocol::Tcp, bufsize: None, allows_partial: false, ttl, shuffle: None };
    let moved = Answer { counts, records: &records, ..Answer::empty(Rcode::NOERROR) };
    let mut reply = Vec::new();
    write_reply(&Query::parse(&query).unwrap(), moved, style, &mut reply);
    same_records(&came.records, Message::read(&reply).expect("readable").records, style);
}

/// In upper case, since a client's spelling replaces the upstream's.
fn question_in(packet: &[u8]) -> Vec<u8> {
    let mut decoder = BinDecoder::new(packet);
    let question = decoder.read_slice(HEADER_SIZE).and_then(|_| HickoryQuery::read(&mut decoder));
    let question = question.unwrap_or_default();
    let record_type = u16::from(question.query_type).to_be_bytes();
    [&canonical(&question.name).to_ascii_uppercase()[..], &record_type, &[0, 1]].concat()
}

fn query_for(question: &[u8], edns_size: Option<u16>) -> Vec<u8> {
    let header = [0xab, 0xcd, 1, 0, 0, 1, 0, 0, 0, 0, 0, edns_size.is_some().into()];
    let mut query = [&header, question].concat();
    if let Some([high, low]) = edns_size.map(u16::to_be_bytes) {
        query.extend([0, 0, 41, high, low, 0, 0, 0, 0, 0, 0]);
    }
    query
}

fn send(
    question: &[u8],
    answer: Answer<'_>,
    came: &Message,
    was_cut: bool,
    client: Client,
) -> Vec<u8> {
    let query = query_for(question, client.edns_size);
    let mut out = b"earlier".to_vec();
    let written = write_reply(&Query::parse(&query).unwrap(), answer, client.style, &mut out);
    let reply = out.strip_prefix(b"earlier").expect("earlier replies are left alone");
    assert_eq!(written.size, reply.len());
    assert!(reply.len() <= client.limit, "{} bytes for {client:?}", reply.len());
    assert_eq!(reply[..2], query[..2]);
    assert!(reply[HEADER_SIZE..].starts_with(question));

    let went = Message::read(reply).expect("what we send, hickory can read");
    assert_eq!((went.trailing, went.is_short), (0, false));
    assert_eq!(went.opt.is_some(), client.edns_size.is_some());
    if came.rcode > 0xf && client.edns_size.is_none() {
        assert_eq!((went.rcode, went.records.len()), (Rcode::SERVFAIL.0, 0));
        return reply.to_vec();
    }
    assert_eq!(went.rcode, came.rcode);

    let opt_size = went.opt.as_ref().map_or(0, |opt| OPT_SIZE + opt.data.len());
    let mut size = HEADER_SIZE + question.len() + opt_size;
    let fits = |record: &&usize| {
        size += **record;
        size <= client.limit
    };
    let fitting = came.sizes.iter().take_while(fits).count();
    // More may fit than did as they came, since a reply without compression gets it from us.
    let kept = went.records.len();
    let needed = needed_records(&came.records);
    let least = if fitting == came.records.len() { fitting } else { fitting.min(needed) };
    assert!(kept >= least, "{kept} records where {fitting} fit, for {client:?}");
    let is_cut = Flags(read_u16(reply, 2).unwrap()).has(Flags::TC);
    assert_eq!(is_cut, was_cut || kept < needed, "TC for {client:?}");
    if let Some([last, next]) = came.records.get(kept.max(1) - 1..=kept).filter(|_| !is_cut) {
        assert_ne!(last.section, next.section, "part of a section without TC, for {client:?}");
    }
    if client.style.shuffle.is_some() && is_cut {
        // Any of the addresses may be among those that fit.
        let came_as = |it: &Record| {
            came.records.iter().any(|old| (&old.owner, &old.data) == (&it.owner, &it.data))
        };
        assert!(went.records.iter().all(came_as));
    } else {
        same_records(&came.records[..kept], went.records, client.style);
    }
    reply.to_vec()
}

/// How many of the records a client cannot do without (RFC 2181 section 9, RFC 9471).
fn needed_records(records: &[Record]) -> usize {
    let section = |number| records.iter().filter(move |record| record.section == number);
    let (answers, authorities) = (section(0).count(), section(1).count());
    match section(1).all(|record| record.record_type == RecordType::NS.0) {
        true if answers == 0 && authorities > 0 => records.len(),
        true => answers,
        false => answers + authorities,
    }
}

fn same_records(came: &[Record], mut went: Vec<Record>, style: Style) {
    let mut expected = came.to_vec();
    for record in &mut expected {
        record.ttl = match style.ttl {
            Ttl::Keep => record.ttl,
            Ttl::AtMost(most) => usable(record.ttl).min(most),
            Ttl::Exactly(ttl) => ttl,
            Ttl::Between(least, most) => usable(record.ttl).clamp(least, most),
        };
    }
    if style.shuffle.is_some() {
        sort_addresses(&mut expected);
        sort_addresses(&mut went);
    }
    assert_eq!(went, expected, "{style:?}");
}

/// Sorts the data of each run of addresses in the answer section, and moves nothing else.
fn sort_addresses(records: &mut [Record]) {
    let is_address = |record: &Record| {
        matches!(RecordType(record.record_type), RecordType::A | RecordType::AAAA)
            && (record.section, record.class) == (0, 1)
    };
    let is_run = |a: &Record, b: &Record| {
        is_address(a) && is_address(b) && a.owner == b.owner && a.record_type == b.record_type
    };
    for run in records.chunk_by_mut(is_run) {
        let mut data: Vec<_> = run.iter().map(|record| record.data.clone()).collect();
        data.sort();
        run.iter_mut().zip(data).for_each(|(record, data)| record.data = data);
    }
}

/// RFC 2181 section 8.
fn usable(ttl: u32) -> u32 {
    if ttl >> 31 == 0 { ttl } else { 0 }
}
