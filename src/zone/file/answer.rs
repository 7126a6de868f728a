//! What a zone says to a question (RFC 1034 section 4.3.2), with wildcards (RFC 4592) and DNAME (RFC 6672).

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::BTreeSet;

use super::store::{FileZone, NameRecords, Stored};
use crate::wire::{
    Answer, Flags, MAX_NAME, Name, NameRef, Rcode, RecordType, Section, ZoneWriter, first_name,
};

/// Far more than any resolver follows. A longer chain is taken for a loop.
const MAX_ALIASES: usize = 256;

thread_local! {
    /// Kept, so that an answer need not allocate.
    static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Found,
    Delegated,
    NoSuchType,
    OnlyDescendants,
    NoSuchName,
    /// The last alias leads to a name that the zone does not have.
    LeadsOut,
    /// A DNAME would make a name that is too long.
    NameTooLong,
    Loop,
}

/// Where a name stands in the zone.
enum Position<'a, 'n> {
    /// With its own records, or those of a wildcard.
    Present(NameRecords<'a>),
    Delegated {
        cut: NameRef<'n>,
        node: NameRecords<'a>,
    },
    Redirected {
        owner: NameRef<'n>,
        dname: Stored<'a>,
    },
    Absent(Ending),
}

impl FileZone {
    /// Shows `take` the answer for a name in the zone. It is SERVFAIL for a loop, or if no message could hold it.
    #[inline]
    pub fn answer<T>(
        &self,
        name: NameRef<'_>,
        asked: RecordType,
        take: impl FnOnce(Answer<'_>, Ending) -> T,
    ) -> T {
        let mut buffer = BUFFER.take();
        let mut writer = ZoneWriter::new(name, self.origin.view(), &mut buffer);
        let ending = self.resolve(name, asked, &mut writer);
        let rcode = match ending {
            Ending::NoSuchName => Rcode::NXDOMAIN,
            Ending::NameTooLong => Rcode::YXDOMAIN,
            _ => Rcode::NOERROR,
        };
        let answer = writer.finish().filter(|_| ending != Ending::Loop);
        let answer = answer.map_or(Answer::empty(Rcode::SERVFAIL), |answer| {
            let is_referral = ending == Ending::Delegated && answer.counts.answer == 0;
            Answer { rcode, flags: if is_referral { Flags::NONE } else { Flags::AA }, ..answer }
        });
        let result = take(answer, ending);
        BUFFER.set(buffer);
        result
    }

    fn resolve(
        &self,
        question: NameRef<'_>,
        asked: RecordType,
        out: &mut ZoneWriter<'_>,
    ) -> Ending {
        let (mut buffer, mut used_dnames) = ([0; MAX_NAME], BTreeSet::new());
        let mut name = question;
        for aliases in 0..=MAX_ALIASES {
            let position = match name.is_within(self.origin.view()) {
                true => self.locate(name, asked),
                false => Position::Absent(Ending::NoSuchName),
            };
            let next = match position {
                Position::Absent(Ending::NoSuchName) if aliases > 0 => {
                    self.add_name_servers(out);
                    return Ending::LeadsOut;
                }
                Position::Absent(ending) => return self.deny(ending, out),
                Position::Delegated { cut, node } => {
                    add(out, Section::Authority, cut, node.set(RecordType::NS));
                    self.add_addresses(node.set(RecordType::NS), out);
                    return Ending::Delegated;
                }
                Position::Redirected { owner, dname } => {
                    let is_new = used_dnames.insert(owner.to_name());
                    add(out, Section::Answer, owner, is_new.then_some(dname));
                    let below = &name.wire()[..name.wire().len() - owner.wire().len()];
                    let (record_type, data) = (RecordType::CNAME, [below, dname.data].concat());
                    if data.len() > MAX_NAME {
                        return Ending::NameTooLong;
                    }
                    add(out, Section::Answer, name, [Stored { record_type, data: &data, ..dname }]);
                    if asked == RecordType::CNAME {
                        return Ending::Found;
                    }
                    Cow::Owned(data)
                }
                Position::Present(node) => {
                    // ANY gets one set of records (RFC 8482 section 4.1).
                    let wanted =
                        node.all().find(|it| it.record_type == asked || asked == RecordType::ANY);
                    if let Some(Stored { record_type, .. }) = wanted {
                        add(out, Section::Answer, name, node.set(record_type));
                        if record_type != RecordType::NS || name != self.origin.view() {
                            self.add_name_servers(out);
                        }
                        if matches!(record_type, RecordType::MX | RecordType::NS | RecordType::SRV)
                        {
                            self.add_addresses(node.set(record_type), out);
                        }
                        return Ending::Found;
                    }
                    let Some(alias) = node.first(RecordType::CNAME) else {
                        return self.deny(Ending::NoSuchType, out);
                    };
                    add(out, Section::Answer, name, [alias]);
                    Cow::Borrowed(alias.data)
                }
            };
            let target = &mut buffer[..next.len()];
            target.copy_from_slice(&next);
            target.make_ascii_lowercase();
            name = NameRef::from_canonical(target);
        }
        Ending::Loop
    }

    #[inline]
    fn locate<'n>(&self, name: NameRef<'n>, asked: RecordType) -> Position<'_, 'n> {
        let origin = self.origin.view();
        let in_zone = name.ancestry().take_while(|it| it.wire().len() >= origin.wire().len());
        let cut = |owner: NameRef<'n>| {
            let node = self.node(owner)?;
            // A delegation's DS record is on the parent's side of the zone cut.
            let is_ours = owner == origin || owner == name && asked == RecordType::DS;
            if !is_ours && node.first(RecordType::NS).is_some() {
                return Some(Position::Delegated { cut: owner, node });
            }
            let dname = node.first(RecordType::DNAME).filter(|_| owner != name)?;
            Some(Position::Redirected { owner, dname })
        };
        // The highest zone cut or DNAME hides everything below it.
        if let Some(cut) = in_zone.filter(|it| self.may_be_cut(*it)).filter_map(cut).last() {
            return cut;
        }
        let own = |name: NameRef<'_>| match self.node(name) {
            Some(node) => Some(Position::Present(node)),
            None => self.has_descendants(name).then_some(Position::Absent(Ending::OnlyDescendants)),
        };
        let by_wildcard = || {
            let encloser = name.ancestry().skip(1).find(|ancestor| own(*ancestor).is_some())?;
            own(encloser.wildcard(&mut [0; MAX_NAME])?)
        };
        own(name).or_else(by_wildcard).unwrap_or(Position::Absent(Ending::NoSuchName))
    }

    fn deny(&self, ending: Ending, out: &mut ZoneWriter<'_>) -> Ending {
        // RFC 2308 section 3.
        let with_least_ttl = self.authority().set(RecordType::SOA).map(|soa| {
            let minimum = soa.data.last_chunk().copied().map_or(0, u32::from_be_bytes);
            Stored { ttl: soa.ttl.min(minimum), ..soa }
        });
        add(out, Section::Authority, self.origin.view(), with_least_ttl);
        ending
    }

    #[inline]
    fn add_name_servers(&self, out: &mut ZoneWriter<'_>) {
        add(out, Section::Authority, self.origin.view(), self.authority().set(RecordType::NS));
    }

    fn add_addresses<'a>(&self, set: impl Iterator<Item = Stored<'a>>, out: &mut ZoneWriter<'_>) {
        let hosts: BTreeSet<_> = set.filter_map(|it| first_name(it.record_type, it.data)).collect();
        let is_hidden =
            |host| matches!(self.locate(host, RecordType::A), Position::Redirected { .. });
        let hosts = hosts.iter().map(Name::view).filter(|host| !is_hidden(*host));
        for (host, node) in hosts.filter_map(|host| Some((host, self.node(host)?))) {
            let addresses = node.set(RecordType::A).chain(node.set(RecordType::AAAA));
            add(out, Section::Additional, host, addresses);
        }
    }
}

#[inline]
fn add<'a>(
    out: &mut ZoneWriter<'_>,
    section: Section,
    owner: NameRef<'_>,
    records: impl IntoIterator<Item = Stored<'a>>,
) {
    records.into_iter().for_each(|it| out.add(section, owner, it.record_type, it.ttl, it.data));
}
