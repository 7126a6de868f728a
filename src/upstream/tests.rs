//! Whose reply counts and how soon. All of the forwarder but its sockets runs here, on a paused clock.

mod additions;
mod flights;
mod order;
mod outages;
mod peer;
mod simulation;
mod streams;

use Outcome::{Failed, From};
use futures_util::future::join_all;
use peer::Action::*;
use peer::{Action, Asked, Peer};
use tokio::time::{Instant, sleep};

use super::*;
use crate::corefile::Location;
use crate::directive::{self, Forward};
use crate::testing::parsed;
use crate::wire::{Flags, Form, Protocol, Query, Question, Rcode, RecordType};

/// Who asks, and how.
#[derive(Debug, Clone, Copy)]
struct Sender {
    host: u8,
    protocol: Protocol,
    form: Form,
    places: usize,
}

/// As glibc asks.
const PLAIN: Sender = Sender { host: 1, protocol: Protocol::Udp, form: Form::BARE, places: 1 };
const OVER_TCP: Sender = Sender { protocol: Protocol::Tcp, ..PLAIN };

#[derive(Debug, Clone, Copy, PartialEq)]
enum Outcome {
    /// An answer, from the upstream with this index.
    From(usize),
    Cached,
    Code(Rcode),
    Truncated,
    Refused,
    Failed,
}

/// A server block with one `forward`.
struct Block {
    resolver: Arc<Resolver>,
    cache: Option<Arc<Cache>>,
}

impl Block {
    fn new(peers: &[&Arc<Peer>], options: &str) -> Self {
        let addresses: Vec<_> =
            (0..peers.len()).map(|it| format!("192.0.2.1:{}", it + 1)).collect();
        let peers: Vec<_> = peers.iter().copied().cloned().collect();
        let dial: Dial =
            Box::new(move |to, _, _| Box::new(peers[usize::from(to.socket.port()) - 1].clone()));
        Self::dialing(&addresses.join(" "), options, dial)
    }

    fn dialing(addresses: &str, options: &str, dial: Dial) -> Self {
        let settings = parsed::<Forward>(&format!("forward . {addresses} {{\n{options}\n}}")).0;
        let value = Plan { settings, edns_size: 1232, loop_zones: None, own_addresses: Vec::new() };
        let (at, mut pool) =
            (Location::whole_file("test"), Clusters::new(Arc::new(|_| Vec::new())));
        let forwarder = Forwarder::start_with(
            Located { value, at: at.clone() },
            dial,
            &mut pool,
            &Handle::current(),
        );
        let forwarders = vec![Located { value: Arc::new(forwarder.unwrap()), at }];
        Self { resolver: Arc::new(Resolver::new(forwarders, Box::new(|_, _| {}))), cache: None }
    }

    fn with_cache(self) -> Self {
        let settings = parsed::<directive::Cache>("cache {\nsuccess 64\ndenial 64\n}").0;
        Self { cache: Some(Arc::new(Cache::new(settings))), ..self }
    }

    fn forwarder(&self) -> &Forwarder {
        &self.resolver.forwarders[0]
    }

    fn state(&self, upstream: usize) -> HealthState {
        self.forwarder().upstreams()[upstream].state()
    }

    async fn outcome(&self, label: &str, sender: Sender) -> Outcome {
        let name = format!("{label}.test").parse().unwrap();
        let packet = Question::probe(name, RecordType::A, true).encode(0, Form::BARE);
        let request = UpstreamRequest {
            question: Arc::new(Question::of(&Lookup::of(&Query::parse(&packet).unwrap()))),
            client: [192, 0, 2, sender.host].into(),
            protocol: sender.protocol,
            form: sender.form,
            places: sender.places,
            cache: self.cache.clone(),
            since: Instant::now().into_std(),
        };
        if let Some(hit) =
            self.cache.as_ref().and_then(|it| it.lookup_question(&request.question, request.since))
        {
            return self.outcome_of(Response { answer: hit.entry.answer.clone(), from: None });
        }
        let before = self.forwarder().in_flight();
        let Some(admitted) = self.resolver.admit(&request) else {
            assert_eq!(self.forwarder().in_flight(), before, "a refused query displaced another");
            return Outcome::Refused;
        };
        match self.resolver.resolve(&request, admitted).await {
            Ok(resolved) => self.outcome_of(resolved.response),
            Err(ForwardError::Refused) => Outcome::Refused,
            Err(_) => Failed,
        }
    }

    fn outcome_of(&self, Response { answer, from }: Response) -> Outcome {
        let is_sender =
            |it: &Arc<Upstream>| from.as_ref().is_some_and(|from| Arc::ptr_eq(it, from));
        match answer.view() {
            answer if answer.flags.has(Flags::TC) => Outcome::Truncated,
            answer if answer.rcode != Rcode::NOERROR => Outcome::Code(answer.rcode),
            _ => self
                .forwarder()
                .upstreams()
                .iter()
                .position(is_sender)
                .map_or(Outcome::Cached, From),
        }
    }

    /// What comes of a query, and after how many tenths of a second.
    async fn ask_as(&self, label: &str, sender: Sender) -> (Outcome, u128) {
        let start = Instant::now();
        (self.outcome(label, sender).await, start.elapsed().as_millis() / 100)
    }

    async fn ask(&self, label: &str) -> (Outcome, u128) {
        self.ask_as(label, PLAIN).await
    }

    async fn ask_after(&self, delay: u64, label: &str, sender: Sender) -> (Outcome, u128) {
        pause(delay).await;
        self.ask_as(label, sender).await
    }
}

async fn pause(milliseconds: u64) {
    sleep(Duration::from_millis(milliseconds)).await;
}
