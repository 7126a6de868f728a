//! Finds the client with the most cache misses.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const WINDOW: Duration = Duration::from_secs(5);
/// The size of the Misra-Gries summary. A client with more than 1/`ROWS` of the queries is always found.
const ROWS: usize = 16;
/// In queries a second. Below it, no client is named, so that series stay few.
const MIN_RATE: f64 = 50.0;

pub static FLOODS: Floods =
    Floods(Mutex::new(Windows { start: None, counts: Vec::new(), last: None }));

pub struct Floods(Mutex<Windows>);

struct Windows {
    start: Option<Instant>,
    counts: Vec<(IpAddr, u32)>,
    /// The busiest of the window before.
    last: Option<(IpAddr, u32)>,
}

impl Floods {
    pub fn note(&self, client: IpAddr, now: Instant) {
        let mut windows = self.0.lock();
        windows.advance(now);
        let counts = &mut windows.counts;
        match counts.iter().position(|(known, _)| *known == client) {
            Some(row) => counts[row].1 += 1,
            None if counts.len() < ROWS => counts.push((client, 1)),
            None => counts.retain_mut(|(_, count)| {
                *count -= 1;
                *count > 0
            }),
        }
    }

    /// The busiest client of the last window, with its queries a second.
    pub fn busiest(&self, now: Instant) -> Option<(IpAddr, f64)> {
        let mut windows = self.0.lock();
        windows.advance(now);
        let rate = |count| f64::from(count) / WINDOW.as_secs_f64();
        windows
            .last
            .map(|(client, count)| (client, rate(count)))
            .filter(|(_, rate)| *rate >= MIN_RATE)
    }
}

impl Windows {
    fn advance(&mut self, now: Instant) {
        let age = now.saturating_duration_since(*self.start.get_or_insert(now));
        if age >= WINDOW {
            self.last =
                self.counts.drain(..).max_by_key(|(_, count)| *count).filter(|_| age < 2 * WINDOW);
            self.start = Some(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_client_is_found_among_many_and_forgotten_when_it_stops() {
        let floods = Floods(Mutex::new(Windows { start: None, counts: Vec::new(), last: None }));
        let (start, busy) = (Instant::now(), IpAddr::from([192, 0, 2, 1]));
        for number in 0..4000_u32 {
            floods.note(number.to_be_bytes().into(), start);
            floods.note(busy, start);
        }
        let (client, rate) = floods.busiest(start + WINDOW).unwrap();
        assert!(client == busy && (740.0..=800.0).contains(&rate), "{rate}");
        assert_eq!(floods.busiest(start + 2 * WINDOW), None);
    }
}
