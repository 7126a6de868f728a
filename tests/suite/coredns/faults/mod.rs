//! CoreDNS and we, with one Corefile, before the same faulty upstreams. Whatever it answers rightly, we must.

mod case;
mod client;
mod scripts;

use std::time::Duration;

use case::Step::{Ask, Pause, Silence, Start, Stop, Wait};
use case::{Case, Step, Transport, compare};
use scripts::{FAULTS, HEALTHY, SLOW};

const POLICIES: [&str; 3] = ["policy random", "policy round_robin", "policy sequential"];

/// The second wave meets whatever the first has made a forwarder believe.
const TWO_WAVES: &[Step] = &[Ask(5), Wait, Ask(5)];

/// What happens to the first upstream.
const OUTAGES: &[(&str, &[Step])] = &[
    ("a short restart", &[Ask(5), Wait, Stop, Ask(1), Pause(300), Start, Ask(5)]),
    ("a restart", &[Ask(5), Wait, Stop, Ask(5), Pause(500), Start, Wait, Pause(1500), Ask(5)]),
    ("a restart while idle", &[Ask(5), Wait, Stop, Start, Ask(5)]),
    ("a late start", &[Stop, Ask(5), Pause(300), Start, Wait, Pause(1500), Ask(5)]),
    (
        "a long stop",
        &[Ask(2), Wait, Stop, Ask(5), Pause(4000), Ask(5), Wait, Start, Pause(1500), Ask(5)],
    ),
    ("a short silence", &[Ask(5), Wait, Silence(1000), Ask(5), Wait, Pause(1500), Ask(5)]),
    ("a silence", &[Ask(5), Wait, Silence(3500), Ask(5), Wait, Pause(4000), Ask(5)]),
    ("a long silence", &[Silence(7000), Ask(5), Pause(8500), Wait, Ask(5)]),
];

#[test]
#[ignore = "needs coredns"]
fn a_lone_upstream_with_each_fault_on_each_transport() {
    let mut cases = Vec::new();
    for transport in Transport::ALL {
        let case =
            |script| Case { scripts: vec![script], transport, options: "", steps: TWO_WAVES };
        cases.extend(FAULTS.iter().chain([&SLOW]).copied().map(case));
    }
    // Either delay is within `read_timeout`, but their sum is not.
    let transport = Transport::Tls { handshake: Duration::from_millis(900) };
    cases.push(Case { scripts: vec![SLOW], transport, options: "", steps: TWO_WAVES });
    compare(&cases);
}

#[test]
#[ignore = "needs coredns"]
fn several_upstreams_with_each_fault_under_each_policy() {
    let mut cases = Vec::new();
    for (number, fault) in FAULTS.iter().copied().enumerate() {
        let mut transports = Transport::ALL.into_iter().cycle().skip(number);
        // If only one had the fault, chance would decide who meets it.
        let pairs = [[fault, fault], [fault, fault], [fault, HEALTHY], [fault, HEALTHY]];
        for (pair, options) in pairs.into_iter().zip(POLICIES.into_iter().chain([POLICIES[2]])) {
            let transport = transports.next().unwrap();
            cases.push(Case { scripts: pair.into(), transport, options, steps: TWO_WAVES });
        }
        // As many as a resolv.conf names.
        let (scripts, transport) = (vec![fault, fault, HEALTHY], transports.next().unwrap());
        cases.push(Case { scripts, transport, options: POLICIES[2], steps: &[Ask(5)] });
    }
    compare(&cases);
}

#[test]
#[ignore = "needs coredns"]
fn restarts_and_silences() {
    let mut cases = Vec::new();
    for (title, steps) in OUTAGES.iter().copied() {
        let first = (title, HEALTHY.1);
        for transport in Transport::ALL {
            for options in ["", "max_fails 0", "health_check 100ms\nexpire 100ms"] {
                cases.push(Case { scripts: vec![first], transport, options, steps });
            }
            for options in POLICIES {
                cases.push(Case { scripts: vec![first, HEALTHY], transport, options, steps });
            }
        }
    }
    compare(&cases);
}
