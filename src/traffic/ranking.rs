//! Totals queries by client or by name, in bounded memory.
//!
//! This is lossy counting (Manku and Motwani). A full table keeps its best rows by each order. A row that
//! comes later is credited with what it may have lost, so a busy key wins its place whenever it begins.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;
use std::time::Duration;

use super::Event;
use crate::wire::Rcode;

const MAX_ROWS: usize = 4096;
/// The rows kept for each of the four orders, so that at least half of a full table is freed.
const KEPT_ROWS: usize = MAX_ROWS / 8;

#[derive(Default, Clone, Copy)]
pub(super) struct Totals {
    pub queries: u64,
    pub cached: u64,
    pub nxdomain: u64,
    /// Any other code than NOERROR and NXDOMAIN, or no reply.
    pub errors: u64,
    pub total_time: Duration,
    pub longest: Duration,
}

impl Totals {
    pub fn add(&mut self, event: &Event) {
        self.queries += 1;
        self.cached += u64::from(event.source.is_cache());
        self.nxdomain += u64::from(event.rcode == Some(Rcode::NXDOMAIN));
        self.errors += u64::from(!event.rcode.is_some_and(Rcode::is_conclusive));
        self.total_time += event.took;
        self.longest = self.longest.max(event.took);
    }

    /// Three of the four orders that rows are kept by. The fourth is the longest time.
    fn scores(&self) -> [u64; 3] {
        [self.queries, self.nxdomain, self.errors]
    }
}

/// A sort key for rows. The second number breaks a tie.
pub(super) type Score = fn(&Totals) -> [u64; 2];

struct Ranked {
    counts: Totals,
    /// The error bound of lossy counting: the most that each score can have lost before the row was made.
    credit: [u64; 3],
    is_kept: bool,
}

impl Ranked {
    fn rank(&self, order: usize) -> u64 {
        match self.counts.scores().get(order) {
            Some(0) => 0,
            Some(score) => score + self.credit[order],
            None => self.counts.longest.as_micros() as u64,
        }
    }
}

pub(super) struct Ranking<K> {
    rows: HashMap<K, Ranked>,
    credit: [u64; 3],
    /// The queries of the rows that were removed.
    pub untracked: u64,
}

impl<K> Default for Ranking<K> {
    fn default() -> Self {
        Self { rows: HashMap::new(), credit: [0; 3], untracked: 0 }
    }
}

impl<K: Hash + Ord> Ranking<K> {
    /// Gives whether the key is new.
    pub fn add<Q>(&mut self, key: &Q, event: &Event) -> bool
    where
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
        K: Borrow<Q>,
    {
        if let Some(row) = self.rows.get_mut(key) {
            row.counts.add(event);
            return false;
        }
        if self.rows.len() == MAX_ROWS {
            self.make_room();
        }
        let mut row = Ranked { counts: Totals::default(), credit: self.credit, is_kept: false };
        row.counts.add(event);
        self.rows.insert(key.to_owned(), row).is_none()
    }

    fn make_room(&mut self) {
        mark_best(&mut Vec::from_iter(self.rows.values_mut()), &mut self.credit);
        self.rows.retain(|_, row| {
            self.untracked += if row.is_kept { 0 } else { row.counts.queries };
            std::mem::take(&mut row.is_kept)
        });
    }

    /// The highest first. Rows that score nothing are left out.
    pub fn best(&self, count: usize, score: Score) -> Vec<(&K, &Totals)> {
        let mut best: Vec<(&K, &Totals)> = Vec::new();
        for (key, Ranked { counts, .. }) in
            self.rows.iter().filter(|(_, row)| score(&row.counts) != [0; 2])
        {
            let place =
                best.partition_point(|(other, its)| (score(its), key) > (score(counts), *other));
            best.insert(place, (key, counts));
            best.truncate(count);
        }
        best
    }
}

/// Marks the rows to keep, and raises `credit` to the best of the others.
fn mark_best(rows: &mut [&mut Ranked], credit: &mut [u64; 3]) {
    for order in 0..=credit.len() {
        let (best, first_lost, _) =
            rows.select_nth_unstable_by_key(KEPT_ROWS, |row| Reverse(row.rank(order)));
        best.iter_mut().for_each(|row| row.is_kept = true);
        if let Some(credit) = credit.get_mut(order) {
            *credit = first_lost.rank(order).max(*credit);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::super::Source;
    use super::super::event::InlineName;
    use super::*;
    use crate::wire::{NameRef, Protocol, RecordType};

    fn event(rcode: Rcode, milliseconds: u64) -> Event {
        Event {
            arrived: Instant::now(),
            client: ([192, 0, 2, 1], 1).into(),
            protocol: Protocol::Udp,
            name: InlineName::new(NameRef::ROOT),
            record_type: RecordType::A,
            rcode: Some(rcode),
            source: Source::Kernel,
            upstream: None,
            took: Duration::from_millis(milliseconds),
        }
    }

    #[test]
    fn a_flood_of_new_keys_is_bounded_and_hides_no_busy_failing_or_slow_one() {
        let (busy, failing, slow, flood) = (1, 2, 3, 100_000);
        let (mut ranking, usual) = (Ranking::<u32>::default(), event(Rcode::NXDOMAIN, 1));
        ranking.add(&failing, &event(Rcode::SERVFAIL, 0));
        ranking.add(&slow, &event(Rcode::NOERROR, 900));
        // These lead at first, by more than the busy key gains between two removals.
        (0..20_000).for_each(|index| _ = ranking.add(&(10 + index % 1000), &usual));
        for index in 0..flood {
            ranking.add(&(10_000 + index), &usual);
            if index % 500 == 499 {
                ranking.add(&busy, &event(Rcode::NOERROR, 0));
            }
            assert!(ranking.rows.len() <= MAX_ROWS);
        }
        let first = |score: Score| *ranking.best(1, score)[0].0;
        assert_eq!(first(|it| [it.queries, 0]), busy);
        assert_eq!(first(|it| [it.errors, 0]), failing);
        assert_eq!(first(|it| [it.longest.as_millis() as u64, 0]), slow);
        let tracked: u64 = ranking.rows.values().map(|row| row.counts.queries).sum();
        assert_eq!(tracked + ranking.untracked, u64::from(2 + 20_000 + flood + flood / 500));
    }
}
