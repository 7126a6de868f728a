//! Runs many cases at once, each in a zone and a block of its own.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use testbed::coredns::CoreDns;
use testbed::net::unique_address;
use testbed::pki::{Authority, Identity};
use testbed::scripted::Scripted;
use testbed::tls_front;

use super::client::{Client, Right};
use super::scripts::{History, Script, Turn};

const BETWEEN_CASES: Duration = Duration::from_millis(40);
const STALL: Duration = Duration::from_millis(250);
const BETWEEN_QUERIES: Duration = Duration::from_millis(60);

#[derive(Debug, Clone, Copy)]
pub enum Transport {
    Follow,
    PreferUdp,
    ForceTcp,
    Tls { handshake: Duration },
}

impl Transport {
    pub const ALL: [Self; 4] =
        [Self::Follow, Self::ForceTcp, Self::PreferUdp, Self::Tls { handshake: Duration::ZERO }];
}

/// Times are in milliseconds. Outages strike the first upstream.
#[derive(Clone, Copy)]
pub enum Step {
    /// Sends this many queries to each server, and does not wait for the replies.
    Ask(usize),
    Wait,
    Pause(u64),
    Stop,
    Start,
    Silence(u64),
}

pub struct Case {
    /// One for each upstream.
    pub scripts: Vec<Script>,
    pub transport: Transport,
    pub options: &'static str,
    pub steps: &'static [Step],
}

struct Upstream {
    address: SocketAddr,
    number: u8,
    script: Script,
    silent_until: Arc<Mutex<Instant>>,
    running: Option<Scripted>,
}

impl Upstream {
    fn new(number: u8, script: Script) -> Self {
        let (address, silent_until) = (unique_address(), Arc::new(Mutex::new(Instant::now())));
        let mut upstream = Self { address, number, script, silent_until, running: None };
        upstream.start();
        upstream
    }

    fn start(&mut self) {
        let (number, (_, script), silent_until) =
            (self.number, self.script, self.silent_until.clone());
        let history = Mutex::new(History::default());
        self.running = Some(Scripted::start_at(self.address, move |exchange| {
            if Instant::now() >= *silent_until.lock().unwrap() {
                let turn = Turn::new(exchange, number, &mut history.lock().unwrap());
                script(&turn);
            }
        }));
    }
}

struct Comparison {
    query: usize,
    client: Client,
    /// Then a few milliseconds decide which upstream answers.
    meets_outage: bool,
    theirs: Result<Right, String>,
    ours: Result<Right, String>,
}

impl Case {
    fn block(
        &self,
        zone: &str,
        upstreams: &[Upstream],
        identity: &Identity,
        roots: &str,
    ) -> String {
        let target = |upstream: &Upstream| match self.transport {
            Transport::Tls { handshake } => {
                format!("tls://{}", tls_front::start(upstream.address, identity, handshake))
            }
            _ => upstream.address.to_string(),
        };
        let targets = upstreams.iter().map(target).collect::<Vec<_>>().join(" ");
        let transport = match self.transport {
            Transport::Follow => String::new(),
            Transport::PreferUdp => "prefer_udp".into(),
            Transport::ForceTcp => "force_tcp".into(),
            Transport::Tls { .. } => format!("tls {roots}\ntls_servername dns.test"),
        };
        let options = self.options;
        format!(
            "{zone}:$PORT {{\nbind $IP\nforward . {targets} {{\n{transport}\n{options}\n}}\n}}\n"
        )
    }

    fn run(&self, zone: &str, first: &mut Upstream, servers: [SocketAddr; 2]) -> Vec<Comparison> {
        let (mut done, mut clients) = (Vec::new(), Client::TURNS.into_iter().cycle().enumerate());
        for steps in self.steps.split(|step| matches!(step, Step::Wait)) {
            let meets_outage =
                steps.iter().any(|step| matches!(step, Step::Stop | Step::Silence(_)));
            scope(|scope| {
                let mut asked = Vec::new();
                for step in steps {
                    match *step {
                        Step::Ask(count) => {
                            clients.by_ref().take(count).for_each(|(query, client)| {
                                // The names differ, so that a script treats each server as if it were alone.
                                let replies = [0, 1].map(|side| {
                                    let name = format!("q{query}.s{side}.{zone}");
                                    scope.spawn(move || client.ask(servers[side], &name))
                                });
                                asked.push((query, client, replies));
                                sleep(BETWEEN_QUERIES);
                            })
                        }
                        Step::Pause(time) => sleep(Duration::from_millis(time)),
                        Step::Stop => first.running = None,
                        Step::Start => first.start(),
                        Step::Silence(time) => {
                            *first.silent_until.lock().unwrap() =
                                Instant::now() + Duration::from_millis(time);
                        }
                        Step::Wait => unreachable!("the steps are split there"),
                    }
                }
                done.extend(asked.into_iter().map(|(query, client, replies)| {
                    let [theirs, ours] = replies.map(|reply| reply.join().unwrap());
                    Comparison { query, client, meets_outage, theirs, ours }
                }));
            });
        }
        done
    }

    fn is_worse(&self, Comparison { theirs, ours, meets_outage, .. }: &Comparison) -> bool {
        match (theirs, ours) {
            (Err(_), _) => false,
            (Ok(_), Err(_)) => true,
            (Ok(theirs), Ok(ours)) => {
                ours.records == theirs.records && ours.was_truncated && !theirs.was_truncated
                    || self.options.contains("sequential")
                        && !meets_outage
                        && ours.upstream > theirs.upstream
            }
        }
    }
}

pub fn compare(cases: &[Case]) {
    let cases: Vec<_> = cases.iter().collect();
    let (mut results, slowest) = run_all(&cases);
    // A stalled machine delays the two servers unequally, so only then a case gets a second run.
    if slowest > STALL {
        for (case, result) in cases.iter().zip(&mut results) {
            if result.iter().any(|it| case.is_worse(it)) {
                println!("after a stall of {slowest:?}, {:?} runs again", case.scripts[0].0);
                *result = run_all(&[case]).0.remove(0);
            }
        }
    }
    judge(&cases, &results);
}

/// Also gives the longest time that an instant upstream's answers took.
fn run_all(cases: &[&Case]) -> (Vec<Vec<Comparison>>, Duration) {
    testbed::process::raise_descriptor_limit();
    let (site, authority) = (crate::site(), Authority::default());
    let roots = site.files.write("ca.pem", authority.certificate()).display().to_string();
    let identity = authority.server(&["dns.test"]);
    let instant = Scripted::constant([10, 0, 1, 0].into());
    let mut corefile = format!("pace.test:$PORT {{\nbind $IP\nforward . {}\n}}\n", instant.address);
    let mut prepared = Vec::new();
    for (number, case) in cases.iter().enumerate() {
        let upstreams = (0..).zip(&case.scripts).map(|(number, it)| Upstream::new(number, *it));
        let (zone, upstreams) = (format!("c{number}.test"), upstreams.collect::<Vec<_>>());
        corefile += &case.block(&zone, &upstreams, &identity, &roots);
        prepared.push((case, zone, upstreams));
    }
    let (coredns, ours) = (CoreDns::start(&corefile), site.start(&corefile));
    let servers = [coredns.site.dns, ours.site.dns];
    let mut slowest = Duration::ZERO;
    let results = scope(|scope| {
        let start = prepared.iter_mut().map(|(case, zone, upstreams)| {
            slowest = slowest.max(pace(servers));
            scope.spawn(|| case.run(zone, &mut upstreams[0], servers))
        });
        start.collect::<Vec<_>>().into_iter().map(|run| run.join().unwrap()).collect()
    });
    (results, slowest)
}

/// Starts cases no faster than the machine can run them, or else both servers would time out.
fn pace(servers: [SocketAddr; 2]) -> Duration {
    let start = Instant::now();
    servers.into_iter().for_each(|server| _ = Client::Plain.ask(server, "pace.test"));
    let took = start.elapsed();
    sleep(BETWEEN_CASES + (10 * took).min(Duration::from_secs(1)));
    took
}

fn judge(cases: &[&Case], results: &[Vec<Comparison>]) {
    let mut worse = Vec::new();
    let mut untested: BTreeSet<_> = cases.iter().map(|case| case.scripts[0].0).collect();
    for (case, comparisons) in cases.iter().zip(results) {
        let (title, Case { transport, options, .. }) = (case.scripts[0].0, case);
        if comparisons.iter().any(|it| it.theirs.is_ok()) {
            untested.remove(title);
        }
        worse.extend(comparisons.iter().filter(|it| case.is_worse(it)).map(|it| {
            let Comparison { query, client, theirs, ours, .. } = it;
            let setting = format!("{} upstreams, {transport:?}, {options:?}", case.scripts.len());
            format!("{title} ({setting}), query {query}, {client:?}: {ours:?}, not {theirs:?}")
        }));
    }
    let count = |test: fn(&&Comparison) -> bool| results.iter().flatten().filter(test).count();
    let (all, theirs, ours) =
        (count(|_| true), count(|it| it.theirs.is_ok()), count(|it| it.ours.is_ok()));
    println!(
        "{} cases, {all} queries: CoreDNS answered {theirs} rightly, and we {ours}",
        cases.len()
    );
    assert!(worse.is_empty(), "worse than CoreDNS:\n{}", worse.join("\n"));
    assert!(untested.is_empty(), "CoreDNS answered nothing, so these show nothing: {untested:?}");
}
