//! Hosts file text to records.

use std::num::NonZeroU32;

use super::hosts_line::hosts_line;
use super::{Provenance, Record, Records};

const MAX_RECORDS: usize = 2_000_000;
const MAX_WARNINGS: usize = 10;

#[derive(Debug, Default)]
pub struct HostsFile {
    pub records: Records,
    pub skipped: usize,
    /// File, line and cause of the first few entries that were skipped.
    pub warnings: Vec<String>,
}

/// A bad entry is skipped. Only a file that passes the limit is an error.
pub fn parse(text: &str, path: &str) -> Result<HostsFile, String> {
    let mut parsed = HostsFile::default();
    // A carriage return alone also ends a line, as in files from old Macs.
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (number, line) in (1..).zip(lines) {
        let provenance = Provenance { place: path, line: NonZeroU32::new(number) };
        let content = line.split('#').next().unwrap_or_default();
        // Files joined with `cat` may have byte order marks in the middle.
        let words = content.trim_start_matches('\u{feff}').split_whitespace();
        for entry in hosts_line(words) {
            match entry {
                Ok(_) if parsed.records.len() == MAX_RECORDS => {
                    return Err(format!("has more than the limit of {MAX_RECORDS} records"));
                }
                Ok(entry) => parsed.records.push(Record {
                    name: entry.name.view(),
                    address: entry.address,
                    provenance,
                }),
                Err(cause) => {
                    parsed.skipped += 1;
                    if parsed.warnings.len() < MAX_WARNINGS {
                        parsed.warnings.push(format!("{provenance}: entry skipped: {cause}"));
                    }
                }
            }
        }
    }
    Ok(parsed)
}
