//! A hosts file: each record is in the file, can be written back, and is served.

use std::net::IpAddr;
use std::sync::LazyLock;

use sidecar_dns::internals::{
    Authority, Hosts, Input, Layer, Loopback, Name, NameRef, Record, RecordType, Records, Scope,
    SourceKind, decode, parse_hosts,
};

static SCOPE: LazyLock<Scope> =
    LazyLock::new(|| super::config(". {\nhosts\n}").blocks[0].all::<Hosts>()[0].scope.clone());

/// Returns whether the file has any record.
pub fn check(input: &[u8]) -> bool {
    let text = decode(input);
    let parsed = parse_hosts(&text, "hosts").expect("only a huge file is refused");
    assert_eq!(parsed.warnings.len(), parsed.skipped.min(10));
    for warning in &parsed.warnings {
        assert!(warning.starts_with("hosts:") && warning.len() < 300, "{warning}");
    }
    let text = text.replace("\r\n", "\n");
    let lines: Vec<_> = text.split(['\n', '\r']).collect();
    for record in parsed.records.iter() {
        stands_in(record, lines[record.provenance.line.unwrap().get() as usize - 1]);
    }
    can_be_written_back(&parsed.records);
    are_served(&parsed.records);
    !parsed.records.is_empty()
}

fn stands_in(record: Record<'_>, line: &str) {
    let content = line.split('#').next().unwrap().trim_start_matches('\u{feff}');
    let mut words = content.split_whitespace();
    let address: IpAddr = words.next().unwrap().split('%').next().unwrap().parse().unwrap();
    assert_eq!(record.address, address.to_canonical());
    assert!(words.any(|word| word.parse::<Name>().is_ok_and(|name| name.view() == record.name)));
}

fn can_be_written_back(records: &Records) {
    fn entries(records: &Records) -> Vec<(NameRef<'_>, IpAddr)> {
        records.iter().map(|record| (record.name, record.address)).collect()
    }
    let line = |record: Record<'_>| format!("{} {}\n", record.address, record.name.fqdn());
    let again = parse_hosts(&records.iter().map(line).collect::<String>(), "hosts").unwrap();
    assert_eq!(entries(&again.records), entries(records));
}

fn are_served(records: &Records) {
    let layer = Layer::build(&[Input { records, scope: &SCOPE, loopback: Loopback::Keep }], None);
    let authority = Authority::new([(SourceKind::Hosts, &*SCOPE)]);
    for record in records.iter() {
        let (record_type, octets) = match record.address {
            IpAddr::V4(address) => (RecordType::A, address.octets().to_vec()),
            IpAddr::V6(address) => (RecordType::AAAA, address.octets().to_vec()),
        };
        let layers = [(SourceKind::Hosts, &layer)].into_iter();
        let answer = authority.find(layers, record.name, record_type, true).unwrap().answer;
        let mut served = answer.records.chunks(12 + octets.len());
        assert!(served.any(|served| served.ends_with(&octets)), "{record:?} got {answer:?}");
    }
}
