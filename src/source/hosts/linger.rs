//! Keeps removed entries for a moment.
//!
//! kOps truncates the file and writes it again, so a read may find it empty or partial. A negative answer given then
//! would be cached by others. So new and changed entries are served at once, but a missing entry is removed only once
//! it has stayed missing for a while.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use crate::wire::NameRef;
use crate::zone::{Record, Records};

pub const LINGER: Duration = Duration::from_millis(1500);

/// When each lingering record expires. The served records are the file's, and then these, in this order.
#[derive(Default)]
pub(super) struct Lingering {
    expiries: Vec<Instant>,
}

impl Lingering {
    /// Returns the records to serve: `read`, which the file has now, and then those that linger.
    pub fn merge(&mut self, served: &Records, mut read: Records, now: Instant) -> Records {
        // Most edits touch a few lines, so only what lies between the unchanged ends needs comparing.
        let in_file = served.len() - self.expiries.len();
        let same = |old: usize, new: usize| identity(served.get(old)) == identity(read.get(new));
        let shorter = in_file.min(read.len());
        let head = (0..shorter).take_while(|&index| same(index, index)).count();
        let tail = (1..=shorter - head)
            .take_while(|&back| same(in_file - back, read.len() - back))
            .count();

        let candidates = (head..in_file - tail).chain(in_file..served.len());
        let mut absent: HashMap<_, _> =
            candidates.map(|index| (identity(served.get(index)), index)).collect();
        let mut added: HashSet<_> =
            (head..read.len() - tail).map(|index| identity(read.get(index))).collect();
        if !absent.is_empty() {
            served.iter().for_each(|record| _ = added.remove(&identity(record)));
            read.iter().for_each(|record| _ = absent.remove(&identity(record)));
        }
        // A name with a new address has changed, and its old addresses of that family go at once.
        let changed: HashSet<_> =
            added.iter().map(|(name, address)| (*name, address.is_ipv4())).collect();
        let mut kept: Vec<_> = absent
            .into_iter()
            .filter(|((name, address), _)| !changed.contains(&(*name, address.is_ipv4())))
            .map(|(_, index)| index)
            .collect();
        kept.sort_unstable();

        let expiry = |index: usize| {
            index.checked_sub(in_file).map_or(now + LINGER, |index| self.expiries[index])
        };
        self.expiries = kept.iter().map(|&index| expiry(index)).collect();
        read.extend(kept.into_iter().map(|index| served.get(index)));
        read
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.expiries.iter().copied().min()
    }

    /// `served` without the records whose time is up.
    pub fn expire(&mut self, served: &Records, now: Instant) -> Records {
        let in_file = served.len() - self.expiries.len();
        let stays = |index: &usize| {
            index.checked_sub(in_file).is_none_or(|index| self.expiries[index] > now)
        };
        let mut records = Records::default();
        records.extend((0..served.len()).filter(stays).map(|index| served.get(index)));
        self.expiries.retain(|expiry| *expiry > now);
        records
    }
}

fn identity(record: Record<'_>) -> (NameRef<'_>, std::net::IpAddr) {
    (record.name, record.address)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads each text at its time in milliseconds, and lists what is served at `end`.
    fn served_after(readings: &[(u64, &str)], end: u64) -> Vec<String> {
        let start = Instant::now();
        let mut lingering = Lingering::default();
        let mut served = Records::default();
        for (time, text) in readings {
            let read = crate::zone::hosts_file::parse(text, "hosts").unwrap().records;
            served = lingering.merge(&served, read, start + Duration::from_millis(*time));
        }
        let served = lingering.expire(&served, start + Duration::from_millis(end));
        served.iter().map(|record| format!("{} {}", record.address, record.name)).collect()
    }

    #[test]
    fn what_is_absent_lingers_and_then_goes() {
        let readings = [(0, "192.0.2.1 a b"), (100, "192.0.2.1 a"), (1000, "192.0.2.1 a c")];
        assert_eq!(served_after(&readings, 1599), ["192.0.2.1 a", "192.0.2.1 c", "192.0.2.1 b"]);
        assert_eq!(served_after(&readings, 1600), ["192.0.2.1 a", "192.0.2.1 c"]);
    }

    #[test]
    fn coming_back_starts_the_time_anew() {
        let readings = [(0, "192.0.2.1 a"), (0, ""), (1000, "192.0.2.1 a"), (1400, "")];
        assert_eq!(served_after(&readings, 2000), ["192.0.2.1 a"]);
    }

    #[test]
    fn half_a_file_keeps_the_other_addresses() {
        let whole = "192.0.2.1 a\n192.0.2.2 a\n2001:db8::1 a";
        assert_eq!(
            served_after(&[(0, whole), (0, ""), (1, "192.0.2.1 a")], 2),
            served_after(&[(0, whole)], 2)
        );
    }

    #[test]
    fn a_changed_address_replaces_its_family_at_once() {
        let readings = [(0, "192.0.2.1 a\n2001:db8::1 a"), (0, ""), (1, "192.0.2.9 a")];
        assert_eq!(served_after(&readings, 2), ["192.0.2.9 a", "2001:db8::1 a"]);
    }

    #[test]
    fn an_undone_change_is_a_change() {
        let readings = [(0, "192.0.2.1 a"), (1, "192.0.2.2 a"), (2, "192.0.2.1 a")];
        assert_eq!(served_after(&readings, 3), ["192.0.2.1 a"]);
    }
}
