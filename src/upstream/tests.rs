//! Whose reply counts and how soon, on a paused clock and real sockets.

mod additions;
mod flights;
mod order;
mod outages;
mod peer;
mod streams;

use Outcome::{Failed, From};
use peer::Action::*;
use peer::Peer;
use testbed::dns::ResponseCode;
use tokio::time::{Instant, sleep};

use super::*;
use crate::corefile::Location;
use crate::directive::Forward;
use crate::directive::testing::parsed;
use crate::wire::{Flags, Form, Protocol, Question, Rcode, RecordType};

/// As glibc asks.
const PLAIN: Delivery =
    Delivery { protocol: Protocol::Udp, form: Form::BARE, client_load: 0, is_retry: false };

#[derive(Debug, Clone, Copy, PartialEq)]
enum Outcome {
    /// An answer, from the upstream with this index.
    From(usize),
    Code(Rcode),
    Truncated,
    Failed,
}

fn forwarder(peers: &[&Arc<Peer>], options: &str) -> Forwarder {
    // tokio moves a paused clock to the next timer whenever it polls for I/O. This keeps each such step small.
    tokio::spawn(async {
        loop {
            pause(1).await;
        }
    });
    let addresses: Vec<_> = peers.iter().map(|peer| peer.address.to_string()).collect();
    let settings =
        parsed::<Forward>(&format!("forward . {} {{\n{options}\n}}", addresses.join(" "))).0;
    let plan = Plan { settings, edns_size: 1232, loop_zones: None, own_addresses: Vec::new() };
    let plan = Located { value: plan, at: Location::whole_file("test") };
    Forwarder::start(plan, &mut Pool::new(Arc::new(|_| Vec::new())), &Handle::current()).unwrap()
}

async fn pause(milliseconds: u64) {
    sleep(Duration::from_millis(milliseconds)).await;
}

/// What comes of a query, and after how many tenths of a second.
async fn ask_as(forwarder: &Forwarder, label: &str, delivery: Delivery) -> (Outcome, u128) {
    let name = format!("{label}.test").parse().unwrap();
    let (question, start) = (Arc::new(Question::probe(name, RecordType::A, true)), Instant::now());
    let outcome = match forwarder.ask(&question, delivery, Duration::ZERO).await {
        Ok(Response { answer, .. }) if answer.view().flags.has(Flags::TC) => Outcome::Truncated,
        Ok(Response { answer, .. }) if answer.view().rcode != Rcode::NOERROR => {
            Outcome::Code(answer.view().rcode)
        }
        Ok(Response { from, .. }) => {
            let from = from.unwrap();
            From(forwarder.upstreams().iter().position(|it| Arc::ptr_eq(it, &from)).unwrap())
        }
        Err(_) => Failed,
    };
    (outcome, start.elapsed().as_millis() / 100)
}

async fn ask(forwarder: &Forwarder, label: &str) -> (Outcome, u128) {
    ask_as(forwarder, label, PLAIN).await
}

fn state(forwarder: &Forwarder, index: usize) -> HealthState {
    forwarder.upstreams()[index].state()
}
