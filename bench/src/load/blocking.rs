//! Clients that sleep until their reply comes, as a pod's resolver does.

use std::collections::BTreeSet;
use std::net::{IpAddr, ToSocketAddrs};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{Client, Outcome, TIMEOUT};
use crate::question::address;

impl Client {
    /// One query at a time, and at most one in each `interval`.
    pub fn blocking(&mut self, interval: Duration, is_done: impl Fn(u64) -> bool) -> Outcome {
        let socket = testbed::dns::udp_socket(self.server, TIMEOUT).expect("open a socket");
        let (mut outcome, mut query, mut reply) = (Outcome::default(), [0; _], [0; 512]);
        let start = Instant::now();
        while !is_done(outcome.sent) {
            sleep((start + interval * outcome.sent as u32) - Instant::now());
            let question = self.next_question();
            let length = question.write(self.sequence as u16, &mut query);
            let sent = Instant::now();
            outcome.sent += 1;
            let Ok(length) = socket.send(&query[..length]).and_then(|_| socket.recv(&mut reply))
            else {
                continue;
            };
            let latency = sent.elapsed();
            let verdict = match reply[..2] == query[..2] {
                true => question.check(&reply[..length], self.expected),
                false => Err("another ID".into()),
            };
            outcome.count(verdict, latency);
        }
        outcome.elapsed = start.elapsed();
        outcome
    }
}

/// The C library's whole lookup of each remote name, by /etc/resolv.conf. They are under two top-level domains.
pub fn getaddrinfo(indexes: impl Iterator<Item = u32>, is_done: impl Fn(u64) -> bool) -> Outcome {
    let mut outcome = Outcome::default();
    for index in indexes {
        if is_done(outcome.sent) {
            break;
        }
        let name = format!("api-{index:08}.example.{}", ["com", "org"][index as usize % 2]);
        let start = Instant::now();
        let found = (&*name, 0).to_socket_addrs();
        let latency = start.elapsed();
        let found: BTreeSet<_> = found.into_iter().flatten().map(|it| it.ip()).collect();
        let is_right = found == [0, 1, 2].map(|nth| IpAddr::from(address(index, nth))).into();
        outcome.sent += 1;
        outcome
            .count(if is_right { Ok(()) } else { Err(format!("{found:?} for {name}")) }, latency);
    }
    outcome
}
