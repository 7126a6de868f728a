//! One version of a zone file, served by hickory-server.
//!
//! hickory-server holds the records, and finds each set and its glue. But it lets a wildcard match names
//! that exist, and reads the whole zone to deny a name. So an index of our own first says which name the
//! answer comes from (RFC 4592 section 3.3), and `resolve` follows aliases and delegations.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use futures_util::FutureExt;
use hickory_proto::rr::{LowerName, Record, RecordSet, RrKey};
use hickory_server::store::in_memory::InMemoryZoneHandler;
use hickory_server::zone_handler::{AxfrPolicy, LookupOptions, ZoneHandler, ZoneType};

use super::PlacedRecord;
use super::record::{self, hickory_name};
use crate::cache::Memo;
use crate::wire::{
    Answer, Flags, Lookup, Name, NameRef, Rcode, RecordType, ResourceRecord, Sections,
};

const MEMO_CAPACITY: usize = 4096;
/// The longest chain of aliases, as in CoreDNS.
const MAX_ALIASES: usize = 10;

pub struct FileZone {
    pub origin: Name,
    pub records: Vec<PlacedRecord>,
    pub soa: Vec<ResourceRecord>,
    pub name_servers: Vec<ResourceRecord>,
    /// Every name that exists, even if only by having descendants.
    types: HashMap<Name, Vec<RecordType>>,
    handler: InMemoryZoneHandler,
    memo: Memo,
}

/// Where a name stands in the zone.
enum Position<'a> {
    /// The name that has its records: itself, or a wildcard.
    Present {
        source: Name,
        types: &'a [RecordType],
    },
    Delegated {
        cut: NameRef<'a>,
    },
    Absent,
}

fn from_hickory(found: &Record) -> Option<ResourceRecord> {
    let owner = Name::from_labels(found.name.iter()).ok()?;
    let (record_type, data) = (RecordType(found.record_type().into()), record::encode(&found.data));
    Some(ResourceRecord::new(owner.view(), record_type, found.ttl, data.ok()?))
}

impl FileZone {
    /// `records` are those of a reading without errors.
    pub fn new(origin: Name, records: Vec<PlacedRecord>) -> Self {
        let mut handler: InMemoryZoneHandler = InMemoryZoneHandler::empty(
            hickory_name(origin.view()),
            ZoneType::Primary,
            AxfrPolicy::Deny,
        );
        let mut types = HashMap::<Name, Vec<RecordType>>::default();
        for PlacedRecord { record, .. } in &records {
            let Ok(data) = record::to_hickory(record) else { continue };
            let (name, kind) = (hickory_name(record.owner.view()), data.record_type());
            let key = RrKey::new(LowerName::new(&name), kind);
            let set = handler.records_get_mut().entry(key).or_insert_with(|| {
                types.entry(record.owner.clone()).or_default().push(record.record_type);
                Arc::new(RecordSet::new(name.clone(), kind, 0))
            });
            Arc::make_mut(set).insert(Record::from_rdata(name, record.ttl, data), 0);
            let ancestors = record.owner.view().ancestry().skip(1);
            for ancestor in ancestors.take_while(|name| name.is_within(origin.view())) {
                types.entry(ancestor.to_name()).or_default();
            }
        }
        let all = records.iter().map(|placed| &placed.record);
        let soa = all.filter(|record| record.record_type == RecordType::SOA).cloned().collect();
        let (name_servers, memo) = (Vec::new(), Memo::new(MEMO_CAPACITY));
        let mut zone = Self { origin, records, soa, name_servers, types, handler, memo };
        zone.name_servers = zone.find(zone.origin.view(), RecordType::NS).answer;
        zone
    }

    /// Shows `take` the answer for a name in the zone. See [`Self::ends_in_alias`].
    #[inline]
    pub fn answer<T>(&self, lookup: &Lookup<'_>, take: impl FnOnce(Answer<'_>) -> T) -> T {
        if let Some(entry) = self.memo.get(lookup) {
            return take(entry.answer.view());
        }
        let (rcode, sections) = self.resolve(lookup.name, lookup.record_type);
        let only_answers = || Sections { answer: sections.answer.clone(), ..Sections::default() };
        let encoded = sections.encode(lookup.name).or_else(|| only_answers().encode(lookup.name));
        let Some((counts, records)) = encoded else {
            return take(Answer::empty(Rcode::SERVFAIL));
        };
        let is_referral = sections.answer.is_empty() && sections.authority != self.soa;
        let flags = if is_referral { Flags::NONE } else { Flags::AA };
        let answer = Answer { rcode, flags, counts, records: &records, options: &[] };
        self.memo.insert(lookup, answer);
        take(answer)
    }

    /// Whether an answer stops at an alias whose target the zone does not have.
    #[inline]
    pub fn ends_in_alias(answer: Answer<'_>, asked: RecordType) -> bool {
        answer.counts.authority == 0 && answer.counts.answer > 0 && !answer.has_type(asked)
    }

    fn has(&self, name: NameRef<'_>, record_type: RecordType) -> bool {
        self.types.get(&name.to_name()).is_some_and(|types| types.contains(&record_type))
    }

    fn locate<'a>(&'a self, name: NameRef<'a>, record_type: RecordType) -> Position<'a> {
        let below_origin = name.ancestry().take_while(|it| *it != self.origin.view());
        // A delegation's DS record is on this side of the cut.
        let cuts = below_origin.skip(usize::from(record_type == RecordType::DS));
        if let Some(cut) = cuts.filter(|name| self.has(*name, RecordType::NS)).last() {
            return Position::Delegated { cut };
        }
        let source = match name.ancestry().find(|it| self.types.contains_key(&it.to_name())) {
            Some(encloser) if encloser == name => Some(name.to_name()),
            encloser => encloser.and_then(|encloser| Name::from_zone_text("*", encloser).ok()),
        };
        let found = source.and_then(|source| Some((self.types.get(&source)?, source)));
        found.map_or(Position::Absent, |(types, source)| Position::Present { source, types })
    }

    /// hickory-server's answer, if `name` has records of the type.
    fn find(&self, name: NameRef<'_>, record_type: RecordType) -> Sections {
        // An alias at the zone's own name would hide it.
        if record_type == RecordType::SOA {
            return Sections { answer: self.soa.clone(), ..Sections::default() };
        }
        let lower = LowerName::new(&hickory_name(name));
        let lookup =
            self.handler.lookup(&lower, record_type.0.into(), None, LookupOptions::default());
        // Nobody writes, so its lock is free, and only tokio's budget for a task could make it wait.
        let found =
            tokio::task::unconstrained(lookup).now_or_never().and_then(|it| it.map_result());
        let Some(Ok(found)) = found else { return Sections::default() };
        let is_real = |record: &ResourceRecord| self.has(record.owner.view(), record.record_type);
        let additional = found.additionals().into_iter().flatten().filter_map(from_hickory);
        let answer = found.iter().filter_map(from_hickory);
        Sections {
            answer: answer.filter(|it| it.record_type == record_type && is_real(it)).collect(),
            authority: Vec::new(),
            additional: additional.filter(|it| it.address().is_some() && is_real(it)).collect(),
        }
    }

    fn resolve(&self, name: NameRef<'_>, asked: RecordType) -> (Rcode, Sections) {
        let (mut name, mut sections) = (name.to_name(), Sections::default());
        for _ in 0..=MAX_ALIASES {
            let (source, types) = match self.locate(name.view(), asked) {
                Position::Present { source, types } => (source, types),
                Position::Delegated { cut } => {
                    let Sections { answer: authority, additional, .. } =
                        self.find(cut, RecordType::NS);
                    return (Rcode::NOERROR, Sections { authority, additional, ..sections });
                }
                Position::Absent if !sections.answer.is_empty() => {
                    return (Rcode::NOERROR, sections);
                }
                Position::Absent => return (Rcode::NXDOMAIN, self.denial(sections)),
            };
            // ANY gets one set of records (RFC 8482 section 4.1).
            let wanted = types.iter().find(|it| **it == asked || asked == RecordType::ANY);
            let alias = types.iter().find(|it| **it == RecordType::CNAME);
            let Some(&record_type) = wanted.or(alias) else {
                return (Rcode::NOERROR, self.denial(sections));
            };
            let mut answer = self.find(source.view(), record_type).answer;
            answer.iter_mut().for_each(|record| record.owner = name.clone());
            let target = answer.first().and_then(ResourceRecord::target);
            sections.answer.append(&mut answer);
            match target.filter(|_| wanted.is_none()) {
                Some(target) if target.view().is_within(self.origin.view()) => name = target,
                Some(_) => return (Rcode::NOERROR, sections),
                None => {
                    let has_servers = record_type == RecordType::NS && name == self.origin;
                    let authority =
                        if has_servers { Vec::new() } else { self.name_servers.clone() };
                    let additional = self.addresses_of_targets(&sections.answer);
                    return (Rcode::NOERROR, Sections { authority, additional, ..sections });
                }
            }
        }
        (Rcode::SERVFAIL, Sections::default())
    }

    /// hickory-server adds those of the first record only.
    fn addresses_of_targets(&self, answer: &[ResourceRecord]) -> Vec<ResourceRecord> {
        let leads_to_host = |record: &&ResourceRecord| {
            matches!(record.record_type, RecordType::MX | RecordType::NS | RecordType::SRV)
        };
        let targets: BTreeSet<_> =
            answer.iter().filter(leads_to_host).filter_map(ResourceRecord::target).collect();
        let sets = targets
            .iter()
            .flat_map(|it| [(it.view(), RecordType::A), (it.view(), RecordType::AAAA)]);
        sets.filter(|&(name, kind)| self.has(name, kind))
            .flat_map(|(name, kind)| self.find(name, kind).answer)
            .collect()
    }

    fn denial(&self, sections: Sections) -> Sections {
        Sections { authority: self.soa.clone(), ..sections }
    }
}
