//! What a seed stands for: a `forward`, how its upstreams behave, and who asks what and when.

use std::ops::Range;

use fastrand::Rng;

use super::*;

/// Queries come for this many milliseconds.
const LENGTH: u64 = 16_000;

#[derive(Debug)]
pub struct Schedule {
    pub selection: Selection,
    pub transport: Transport,
    pub has_cache: bool,
    pub max_concurrent: Option<usize>,
    pub servers: Vec<Server>,
    pub asks: Vec<Ask>,
}

#[derive(Debug, Clone)]
pub struct Ask {
    pub at: u64,
    pub label: String,
    pub sender: Sender,
}

#[derive(Debug, Clone)]
pub struct Server {
    delay: u64,
    /// As in a restart or a hang.
    pub outage: Option<(Range<u64>, Action)>,
    pub quirk: Option<Quirk>,
    ignores_checks: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Quirk {
    /// It loses this many of the first datagrams for each name.
    Lossy(usize),
    OnEdns(Action),
    OnAd(Action),
    OnTcp(Action),
    OnUdp(Action),
    Always(Action),
}

impl Server {
    fn random(rng: &mut Rng) -> Self {
        let rejections = [
            Ignore,
            Garble,
            Truncate,
            Reply(Rcode::SERVFAIL),
            Reply(Rcode::REFUSED),
            ReplyAfter(1300, Rcode::FORMERR),
        ];
        let (rejection, silence) = (pick(rng, &rejections), pick(rng, &[Ignore, Refuse]));
        let quirks = [
            Quirk::Lossy(rng.usize(1..=2)),
            Quirk::OnEdns(rejection),
            Quirk::OnEdns(RejectEdns),
            Quirk::OnAd(rejection),
            Quirk::OnTcp(pick(rng, &[Ignore, Refuse, HangUp])),
            Quirk::OnUdp(silence),
            Quirk::Always(pick(rng, &[Ignore, Refuse, Reply(Rcode::REFUSED)])),
        ];
        let start = rng.u64(0..LENGTH / 2);
        let outage = (
            start..start + pick(rng, &[300, 1500, 3000, 7000, 12_000]),
            pick(rng, &[Ignore, Refuse]),
        );
        let quirk = rng.bool().then(|| pick(rng, &quirks));
        // To tell one that drops our additions from a dead one takes a health check, sent after 400 ms.
        let drops_additions = matches!(quirk, Some(Quirk::OnEdns(Ignore) | Quirk::OnAd(Ignore)));
        Self {
            delay: pick(
                rng,
                &[1, 1, 30, 300, 600, 1300, if drops_additions { 1500 } else { 1900 }],
            ),
            outage: (rng.bool() && !matches!(quirk, Some(Quirk::Always(_)))).then_some(outage),
            quirk,
            ignores_checks: rng.u8(0..4) == 0,
        }
    }

    pub fn passes_checks(&self) -> bool {
        !self.ignores_checks && !matches!(self.quirk, Some(Quirk::OnUdp(_)))
    }

    pub fn act(&self, asked: &Asked) -> Action {
        let kind = asked.label.trim_end_matches(|it: char| it.is_ascii_digit());
        match (&self.outage, self.quirk) {
            (Some((time, action)), _) if time.contains(&asked.at) => *action,
            (_, Some(Quirk::Lossy(lost))) if !asked.is_tcp && asked.repeats < lost => Ignore,
            (_, Some(Quirk::OnEdns(action))) if asked.has_edns => action,
            (_, Some(Quirk::OnAd(action))) if asked.asks_ad => action,
            (_, Some(Quirk::OnTcp(action))) if asked.is_tcp => action,
            (_, Some(Quirk::OnUdp(action))) if !asked.is_tcp => action,
            (_, Some(Quirk::Always(action))) => action,
            _ if kind == "dead" || kind.is_empty() && self.ignores_checks => Ignore,
            _ if kind == "broken" => Reply(Rcode::SERVFAIL),
            _ if kind == "tcponly" && !asked.is_tcp => Ignore,
            _ if kind == "large" && !asked.is_tcp => Truncate,
            _ if kind == "large" => AnswerAtLength,
            _ => Answer(self.delay),
        }
    }
}

impl Ask {
    /// With few names, clients often share one.
    fn random(rng: &mut Rng, names: usize) -> Self {
        let kind =
            pick(rng, &["good", "good", "good", "good", "dead", "broken", "tcponly", "large"]);
        let forms = [Form::BARE, Form { edns_size: Some(1232), asks_ad: rng.bool() }];
        let sender = Sender {
            host: rng.u8(1..4),
            protocol: pick(rng, &[Protocol::Udp, Protocol::Udp, Protocol::Tcp]),
            form: pick(rng, &forms),
            places: 1,
        };
        Self { at: rng.u64(0..LENGTH), label: format!("{kind}{}", rng.usize(0..names)), sender }
    }
}

impl Schedule {
    pub fn quiet(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let names = pick(rng, &[1, 1000]);
        let servers: Vec<_> = (0..rng.usize(1..=3)).map(|_| Server::random(rng)).collect();
        // An upstream's SERVFAIL to one client's own message is cached for all, in CoreDNS too.
        let fails_some = |it: &Server| {
            matches!(
                it.quirk,
                Some(Quirk::OnEdns(Reply(Rcode::SERVFAIL)) | Quirk::OnAd(Reply(Rcode::SERVFAIL)))
            )
        };
        Self {
            selection: pick(
                rng,
                &[Selection::Random, Selection::RoundRobin, Selection::Sequential],
            ),
            transport: pick(
                rng,
                &[Transport::Follow, Transport::Follow, Transport::PreferUdp, Transport::ForceTcp],
            ),
            has_cache: rng.bool() && !servers.iter().any(fails_some),
            max_concurrent: None,
            servers,
            asks: (0..rng.usize(1..20)).map(|_| Ask::random(rng, names)).collect(),
        }
    }

    pub fn crowded(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(!seed);
        let ask = |_| {
            let Ask { at, label, sender } = Ask::random(rng, 4);
            Ask { at: at / 3, label, sender: Sender { places: pick(rng, &[1, 1, 1, 3]), ..sender } }
        };
        Self { asks: (0..40).map(ask).collect(), max_concurrent: Some(8), ..Self::quiet(seed) }
    }

    /// One client uses up the budget with names that are never answered.
    pub fn flooded(seed: u64) -> Self {
        let (mut schedule, sender) = (Self::quiet(seed), Sender { host: 9, ..PLAIN });
        let flood = (0..1200).map(|it| Ask {
            at: it * LENGTH / 1200,
            label: format!("dead{}", 1000 + it),
            sender,
        });
        schedule.asks.extend(flood);
        schedule
    }

    pub fn options(&self) -> String {
        let selection = match self.selection {
            Selection::Random => "random",
            Selection::RoundRobin => "round_robin",
            Selection::Sequential => "sequential",
        };
        let transport = match self.transport {
            Transport::Follow => "",
            Transport::PreferUdp => "prefer_udp",
            Transport::ForceTcp => "force_tcp",
        };
        let limit =
            self.max_concurrent.map(|it| format!("max_concurrent {it}")).unwrap_or_default();
        format!("policy {selection}\n{transport}\n{limit}")
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
