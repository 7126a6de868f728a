//! A zone file: each problem has its line, or else each record is served as it was written.

use std::io;
use std::path::Path;

use sidecar_dns::wire::{Class, Flags, Lookup, Name, Rcode, RecordType, Sections};
use sidecar_dns::zone::file::{FileZone, read};

/// Returns whether the file was accepted. It can include itself and one other file, and nothing else.
pub fn check(input: &[u8]) -> bool {
    let origin: Name = "zone.test".parse().unwrap();
    let contents = read(Path::new("db"), &origin, &mut |path| match path.to_str() {
        Some("db") => Ok(input.to_vec()),
        Some("part") => Ok(b"$ORIGIN part\nx A 192.0.2.1\n".to_vec()),
        _ => Err(io::ErrorKind::NotFound.into()),
    });
    let lines = input.iter().filter(|byte| matches!(byte, b'\n' | b'\r')).count() + 2;
    for problem in contents.problems.iter() {
        assert!(!problem.message.is_empty() && problem.at.line as usize <= lines, "{problem}");
    }
    if contents.problems.has_errors() {
        return false;
    }
    let zone = FileZone::new(origin, contents.records.clone());
    assert_eq!(zone.soa.len(), 1);
    for record in contents.records.iter().map(|placed| &placed.record) {
        let Some((flags, rcode, sections)) = ask(&zone, &record.owner, record.record_type) else {
            continue;
        };
        // Unless it lies in a delegated zone.
        if flags.has(Flags::AA) {
            let is_served = sections
                .answer
                .iter()
                .any(|it| it.owner == record.owner && it.record_type == record.record_type);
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

/// The second answer is the stored one. Gives nothing for SERVFAIL.
fn ask(zone: &FileZone, name: &Name, record_type: RecordType) -> Option<(Flags, Rcode, Sections)> {
    let lookup =
        Lookup { name: name.view(), record_type, class: Class::IN, flags: Flags::NONE, edns: None };
    let [first, second] = [(); 2].map(|()| {
        zone.answer(&lookup, |it| {
            (it.flags, it.rcode, Sections::decode(lookup.name, it).expect("well formed"))
        })
    });
    assert_eq!(first, second);
    Some(first).filter(|(_, rcode, _)| *rcode != Rcode::SERVFAIL)
}
