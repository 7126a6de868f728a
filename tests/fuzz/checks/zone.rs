//! A zone file: each problem has its line, or else each record is served as it was written.

use std::io;
use std::path::Path;

use sidecar_dns::internals::{
    FileZone, Flags, Name, Rcode, RecordType, ResourceRecord, Sections, read_zone,
};

/// Returns whether the file was accepted. It can include itself and one other file, and nothing else.
pub fn check(input: &[u8]) -> bool {
    let origin: Name = "zone.test".parse().unwrap();
    let contents = read_zone(Path::new("db"), &origin, &mut |path| match path.to_str() {
        Some("db") => Ok(input.to_vec()),
        Some("part") => Ok(b"$ORIGIN part\nx A 192.0.2.1\n".to_vec()),
        _ => Err(io::ErrorKind::NotFound.into()),
    });
    let lines = input.iter().filter(|byte| matches!(byte, b'\n' | b'\r')).count() + 2;
    for problem in contents.problems.iter() {
        assert!(!problem.message.is_empty() && problem.at.line as usize <= lines, "{problem}");
    }
    assert_eq!(contents.zone.is_none(), contents.problems.has_errors());
    let Some(zone) = contents.zone else { return false };
    let types: Vec<_> = zone.records().map(|(_, record)| record.record_type).collect();
    assert_eq!(types.iter().filter(|it| **it == RecordType::SOA).count(), 1);
    for record in zone.records().map(|(owner, stored)| stored.owned_by(owner)) {
        let Some((flags, rcode, sections)) = ask(&zone, &record.owner, record.record_type) else {
            continue;
        };
        // Unless a delegation or a DNAME hides it.
        let is_above =
            |it: &ResourceRecord| it.record_type == RecordType::DNAME && it.owner != record.owner;
        if flags.has(Flags::AA) && !sections.answer.first().is_some_and(is_above) {
            let is_served = sections.answer.contains(&record);
            assert!(rcode == Rcode::NOERROR && is_served, "{record:?} got {sections:?}");
        }
        if let Ok(below) = Name::from_zone_text("below", record.owner.view()) {
            for record_type in [RecordType::A, RecordType::ANY, RecordType::DS] {
                ask(&zone, &below, record_type);
            }
        }
    }
    true
}

/// Gives nothing for SERVFAIL.
fn ask(zone: &FileZone, name: &Name, record_type: RecordType) -> Option<(Flags, Rcode, Sections)> {
    zone.answer(name.view(), record_type, |it, _| {
        let sections = Sections::decode(name.view(), it).expect("well formed");
        (it.rcode != Rcode::SERVFAIL).then_some((it.flags, it.rcode, sections))
    })
}
