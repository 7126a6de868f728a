//! Turns a recorded reply into what the program needs to repeat it.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use zerocopy::FromZeros;

use super::program::{Entry, MAX_RECORDS, MAX_REPLY};
use crate::chain::{MAX_REPLAY, NoReplay};
use crate::pipeline::Recording;
use crate::wire::Layout;

/// The entry, without its serial and generation, and when it ends.
pub fn prepare(recording: &Recording, now: Instant) -> Result<(Entry, Instant), NoReplay> {
    let Recording { message, is_shuffled, limits, .. } = recording;
    let layout = Layout::of(message);
    if message.len() > MAX_REPLY || layout.ttl_offsets.len() > MAX_RECORDS {
        return Err(NoReplay::TooLarge);
    }
    let mut entry = Entry::new_zeroed();
    entry.reply[..message.len()].copy_from_slice(message);
    entry.size = message.len() as u16;

    match &layout.address_runs[..] {
        [run] if *is_shuffled => {
            (entry.first_address, entry.address_size) =
                (run.first.start as u16, run.first.len() as u16);
            (entry.address_stride, entry.address_count) = (run.stride as u16, run.count as u16);
        }
        [_, _, ..] if *is_shuffled => return Err(NoReplay::Reordered),
        _ => {}
    }

    let starts = limits.counts_down_from.unwrap_or(now);
    let mut ends = limits.until.map_or(now + MAX_REPLAY, |until| until.min(now + MAX_REPLAY));
    if limits.counts_down_from.is_some() {
        // One TTL for all records, and the entry ends before that would fall below zero.
        entry.ttl = layout.least_ttl;
        ends = ends.min(starts + Duration::from_secs(entry.ttl.max(1).into()));
        entry.ttl_count = layout.ttl_offsets.len() as u16;
        for (slot, offset) in entry.ttl_offsets.iter_mut().zip(layout.ttl_offsets) {
            *slot = offset as u16;
        }
    }
    entry.starts_ns = monotonic_ns(starts);
    entry.lasts_ns = (ends - starts).as_nanos() as u64;
    Ok((entry, ends))
}

/// A past time on the program's clock. It errs early, so a TTL errs low.
pub fn monotonic_ns(time: Instant) -> u64 {
    let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    now.saturating_sub(time.elapsed()).as_nanos() as u64
}
