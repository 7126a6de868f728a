//! Which replies are right, given what has been done to the server and when.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use testbed::dns::{self, Message, RData, RecordType, ResponseCode};

pub type Addresses = BTreeSet<Ipv4Addr>;
/// Every name that a source may ever hold. One without addresses is absent.
pub type Records = BTreeMap<String, Addresses>;

/// A query may join a forward that began this long before it.
pub const FORWARD_LIMIT: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Hosts,
    Corefile,
    Slices,
}

impl Source {
    pub const ALL: [Self; 3] = [Self::Hosts, Self::Corefile, Self::Slices];
}

#[derive(Clone, Debug)]
pub enum Truth {
    Local(Source),
    /// The upstreams' data never changes.
    Remote(Addresses),
}

/// The queries for which no upstream can be relied on.
#[derive(Clone, Copy, PartialEq)]
pub enum Outage {
    Whole,
    Dnssec,
}

pub struct Asked {
    pub name: String,
    pub record_type: RecordType,
    pub dnssec_ok: bool,
    pub truth: Truth,
    pub sent: Instant,
}

struct Version {
    records: Records,
    /// When it was first seen served in full.
    settled: Option<Instant>,
}

#[derive(Default)]
pub struct Model {
    histories: [Vec<Version>; 3],
    /// The latest, which has an end once it is over.
    outage: Option<Outage>,
    outage_end: Option<Instant>,
}

impl Model {
    /// Call this before making the change.
    pub fn publish(&mut self, source: Source, records: Records) {
        self.histories[source as usize].push(Version { records, settled: None });
    }

    pub fn settle(&mut self, source: Source) {
        let latest = self.histories[source as usize].last_mut().expect("a version");
        latest.settled.get_or_insert_with(Instant::now);
    }

    pub fn latest(&self, source: Source) -> &Records {
        &self.histories[source as usize].last().expect("a version").records
    }

    pub fn begin_outage(&mut self, outage: Outage) {
        (self.outage, self.outage_end) = (Some(outage), None);
    }

    pub fn end_outage(&mut self) {
        self.outage_end = Some(Instant::now());
    }

    /// Whether this query may fail, or get no reply. A local one never may.
    pub fn excuses(&self, asked: &Asked) -> bool {
        matches!(asked.truth, Truth::Remote(_))
            && self.outage.is_some_and(|outage| outage == Outage::Whole || asked.dnssec_ok)
            && self.outage_end.is_none_or(|end| asked.sent < end + FORWARD_LIMIT)
    }

    /// Call this as the reply arrives: any version published by now may have been served.
    pub fn judge(&self, asked: &Asked, reply: &Message) -> Result<(), String> {
        let question = dns::query(&asked.name, asked.record_type).queries;
        let (code, found) = (reply.metadata.response_code, addresses(reply));
        let possible: Vec<&Addresses> = match &asked.truth {
            Truth::Remote(addresses) => vec![addresses],
            Truth::Local(source) => {
                let history = &self.histories[*source as usize];
                let was_served =
                    |version: &Version| version.settled.is_some_and(|at| at < asked.sent);
                let oldest = history.iter().rposition(was_served).unwrap_or(0);
                history[oldest..].iter().map(|version| &version.records[&asked.name]).collect()
            }
        };
        let has_soa = reply.authorities.iter().any(|record| matches!(record.data, RData::SOA(_)));
        let is_right = match code {
            _ if reply.queries != question || reply.answers.len() != found.len() => false,
            ResponseCode::ServFail => found.is_empty() && self.excuses(asked),
            ResponseCode::NXDomain => {
                found.is_empty() && has_soa && possible.iter().any(|set| set.is_empty())
            }
            ResponseCode::NoError if asked.record_type != RecordType::A => {
                found.is_empty() && has_soa && possible.iter().any(|set| !set.is_empty())
            }
            ResponseCode::NoError if found.is_empty() => false,
            ResponseCode::NoError => match asked.truth {
                Truth::Local(Source::Hosts | Source::Corefile) => is_between(&found, &possible),
                _ => possible.contains(&&found),
            },
            _ => false,
        };
        if is_right {
            return Ok(());
        }
        let (Asked { name, record_type, .. }, answers) = (asked, dns::answers(reply));
        Err(format!("{name} {record_type} got {code:?} {answers:?}; the model has {possible:?}"))
    }
}

/// A removed hosts entry lingers, so an answer may mix versions. It may not lack what all have.
fn is_between(found: &Addresses, possible: &[&Addresses]) -> bool {
    let is_in_all = |address: &&Ipv4Addr| possible.iter().all(|set| set.contains(address));
    found.iter().all(|address| possible.iter().any(|set| set.contains(address)))
        && possible[0].iter().filter(is_in_all).all(|address| found.contains(address))
}

pub fn addresses(reply: &Message) -> Addresses {
    let address = |data: &RData| if let RData::A(address) = data { Some(address.0) } else { None };
    reply.answers.iter().filter_map(|record| address(&record.data)).collect()
}

#[cfg(test)]
mod tests {
    use ResponseCode::{NXDomain, NoError, ServFail};
    use testbed::dns::{Record, rdata};

    use super::*;

    const NAME: &str = "a.k8s.local";

    fn set(hosts: &[u8]) -> Addresses {
        hosts.iter().map(|&host| Ipv4Addr::new(192, 0, 2, host)).collect()
    }

    fn accepts(model: &Model, truth: &Truth, code: ResponseCode, hosts: &[u8]) -> bool {
        let mut reply = dns::query(NAME, RecordType::A).into_response();
        reply.metadata.response_code = code;
        let record = |data| Record::from_rdata(dns::fqdn(NAME), 30, data);
        reply.answers.extend(set(hosts).into_iter().map(|one| record(RData::A(rdata::A(one)))));
        let soa = rdata::SOA::new(dns::fqdn("ns"), dns::fqdn("admin"), 1, 1, 1, 1, 1);
        reply.authorities.push(record(RData::SOA(soa)));
        let sent = Instant::now() + Duration::from_millis(1);
        let asked = Asked {
            name: NAME.into(),
            record_type: RecordType::A,
            dnssec_ok: false,
            truth: truth.clone(),
            sent,
        };
        model.judge(&asked, &reply).is_ok()
    }

    #[test]
    fn an_old_version_is_right_only_until_the_new_one_has_been_seen() {
        for source in [Source::Hosts, Source::Slices] {
            let (mut model, truth) = (Model::default(), Truth::Local(source));
            model.publish(source, [(NAME.into(), set(&[1, 2]))].into());
            model.settle(source);
            model.publish(source, [(NAME.into(), set(&[2, 3]))].into());
            for (code, hosts, is_right) in [
                (NoError, &[1, 2][..], true),
                (NoError, &[2, 3], true),
                (NoError, &[1, 2, 3], source == Source::Hosts),
                (NoError, &[1, 3], false),
                (NoError, &[2, 4], false),
                (NoError, &[], false),
                (NXDomain, &[], false),
                (ServFail, &[], false),
            ] {
                assert_eq!(accepts(&model, &truth, code, hosts), is_right, "{code} {hosts:?}");
            }
            model.settle(source);
            assert!(!accepts(&model, &truth, NoError, &[1, 2]));
            assert!(accepts(&model, &truth, NoError, &[2, 3]));
        }
    }

    #[test]
    fn an_outage_excuses_a_failed_forward_and_nothing_else() {
        let (mut model, remote) = (Model::default(), Truth::Remote(set(&[1])));
        model.publish(Source::Hosts, [(NAME.into(), set(&[1]))].into());
        assert!(!accepts(&model, &remote, ServFail, &[]));
        model.begin_outage(Outage::Dnssec);
        assert!(!accepts(&model, &remote, ServFail, &[]));
        model.begin_outage(Outage::Whole);
        assert!(accepts(&model, &remote, ServFail, &[]));
        assert!(!accepts(&model, &remote, NXDomain, &[]));
        assert!(!accepts(&model, &remote, NoError, &[2]));
        assert!(!accepts(&model, &Truth::Local(Source::Hosts), ServFail, &[]));
    }
}
