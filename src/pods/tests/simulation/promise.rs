//! The promise of `docs/node-caches.md`. Its sixth point is that the other five hold in schedules where our own server
//! is paused, starved, killed or doubled.

use super::cluster::{Name, OWN_ADDRESS, PARENT_SERVICE};
use super::history::{History, Origin, Reply};
use super::schedule::{Event, Focus, Ms, Schedule};
use super::world::{self, WATCH_DELAY};
use crate::wire::Rcode;

/// The first of the promise's two limits. For this long after our server stops running, the program still trusts it.
const HEARTBEAT: Ms = 200;
const OUTAGE_EVIDENCE: Ms = 2000;
/// For each server that starts: its probes, and what the node's full bucket allows.
const BURST: usize = 100;
/// The retries that a pod may make without the node's tokens.
const BURST_FOR_POD: usize = 4;
/// Two ticks of a server that has nothing else to do.
const TICKS: Ms = 100;

type Verdict = Result<(), String>;

fn require(holds: bool, fault: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(fault()) }
}

pub fn check(schedule: &Schedule, with: &History, without: &History) -> Verdict {
    let point = |name: &str, verdict: Verdict| verdict.map_err(|fault| format!("{name}: {fault}"));
    point("answers", with.replies.iter().try_for_each(|it| answer(schedule, with, it)))?;
    point("replies", require(with.stray_packets.is_empty(), || with.stray_packets[0].clone()))?;
    point("reach", reach(schedule, with, without))?;
    point("load", load(schedule, with, without))?;
    point("neighbours", neighbours(schedule, with))
}

fn answer(schedule: &Schedule, history: &History, reply: &Reply) -> Verdict {
    let fault = |what: &str| format!("{what}: {reply:?}");
    if reply.origin == Origin::Network {
        return Ok(());
    } else if reply.name == Name::Own && reply.content.address == Some(OWN_ADDRESS) {
        // The second of the promise's two limits: no policy bears on these.
        return Ok(());
    }
    // What was learned before a Service's or a policy's change has ended once we could know of it.
    let outdates = |event: &Event| match *event {
        Event::Service(index) => reply.name.service() == Some(index),
        Event::Policy(pod, _) => pod == reply.pod,
        _ => false,
    };
    let known = schedule
        .events
        .iter()
        .filter(|(at, event)| at + WATCH_DELAY + HEARTBEAT < reply.at && outdates(event));
    let valid_from =
        known.map(|it| it.0).max().filter(|_| reply.origin == Origin::Kernel).unwrap_or(0);
    let to_pod = || {
        history
            .from_cluster
            .iter()
            .filter(|it| it.pod == reply.pod && (valid_from..=reply.at).contains(&it.at))
    };
    let given = to_pod().filter(|it| {
        (it.name, it.record_type, it.content) == (reply.name, reply.record_type, reply.content)
    });
    let given = given.map(|it| it.at).max();
    if reply.origin == Origin::Retry {
        return require(given.is_some(), || fault("the cluster's DNS never said this to the pod"));
    }
    let is_shortcut = reply.name.is_in_search_list()
        && reply.content.rcode == Rcode::NXDOMAIN
        && history.from_cluster.iter().any(|it| it.pod == reply.pod && it.at <= reply.at)
        && was_parent_absent(schedule, reply.at)
        && !is_denied(history, reply);
    require(given.is_some() || is_shortcut, || {
        fault("the cluster's DNS has not said this to the pod since the last change")
    })?;
    if reply.ttl > 0 {
        let is_within_ttl = given.is_some_and(|at| {
            reply.at + Ms::from(reply.ttl) * 1000 <= at + Ms::from(schedule.ttl) * 1000
        });
        return require(is_within_ttl || is_shortcut, || fault("it outlasts its TTL"));
    }
    require(is_outage(history, reply.at), || {
        fault("a TTL of 0, or an expired answer, outside an outage")
    })?;
    let has_other_server =
        history.asked_second_server.iter().any(|&(at, pod)| pod == reply.pod && at < reply.at);
    let is_outside_denial = reply.content.rcode == Rcode::NXDOMAIN && !reply.name.is_in_cluster();
    require(!has_other_server && !is_outside_denial, || {
        fault("it may hide another name server's answer")
    })
}

fn is_denied(history: &History, reply: &Reply) -> bool {
    let known = history
        .denied
        .iter()
        .filter(|it| it.1 == reply.pod && it.0 + WATCH_DELAY + HEARTBEAT < reply.at);
    known.max_by_key(|it| it.0).is_some_and(|it| it.2)
}

/// Now, or so lately that we could not know better.
fn was_parent_absent(schedule: &Schedule, at: Ms) -> bool {
    let changes = |until: Ms| {
        schedule
            .events
            .iter()
            .filter(|it| it.0 <= until && it.1 == Event::Service(PARENT_SERVICE))
            .count()
    };
    (changes(at.saturating_sub(WATCH_DELAY + HEARTBEAT))..=changes(at))
        .any(|it| it.is_multiple_of(3))
}

/// The cluster's DNS is in real trouble, pods have asked for two seconds, and nobody has been answered.
fn is_outage(history: &History, at: Ms) -> bool {
    let to_pods = history.from_cluster.iter().map(|it| it.at).filter(|&it| it < at);
    let to_node = history.node_answered.iter().copied().filter(|&it| it + HEARTBEAT < at);
    let last_answer = to_pods.chain(to_node).max().unwrap_or(0);
    let before = history.trouble.iter().rfind(|it| it.0 <= last_answer);
    let since = history.trouble.iter().filter(|it| (last_answer..=at).contains(&it.0));
    before.into_iter().chain(since).any(|it| it.1)
        && history.queries_left.iter().any(|&it| it >= last_answer && it + OUTAGE_EVIDENCE <= at)
}

fn reach(schedule: &Schedule, with: &History, without: &History) -> Verdict {
    require(with.misrouted_packets.is_empty(), || with.misrouted_packets[0].clone())?;
    let both = with.outcomes.iter().zip(&without.outcomes);
    if schedule.is_overloaded() {
        // Any other packet changes who gets a place in a queue, so only the totals say something.
        let count =
            |history: &History| history.outcomes.iter().filter(|it| it.answer.is_some()).count();
        let extra = with.load.troubled.saturating_sub(without.load.troubled);
        let (with, without) = (count(with), count(without));
        return require(with + extra >= without, || {
            format!("{with} answered with us, and {without} without")
        });
    }
    both.filter(|(ours, _)| !ours.met_stalled_server).try_for_each(|(ours, theirs)| {
        let is_no_worse =
            theirs.answer.is_none_or(|(limit, _)| ours.answer.is_some_and(|(at, _)| at <= limit));
        require(is_no_worse, || format!("{ours:?} with us, and {theirs:?} without"))
    })
}

/// What one replica drops, another that has room may get.
fn load(schedule: &Schedule, with: &History, without: &History) -> Verdict {
    let (with, without) = (with.load, without.load);
    let starts = schedule.events.iter().filter(|it| it.1 == Event::Start).count();
    let burst = starts * (BURST + BURST_FOR_POD * schedule.clients.len());
    let most = |without: usize| without + without / 10 + burst;
    let is_bounded =
        with.troubled <= most(without.troubled) && with.all <= most(without.all) + without.dropped;
    require(schedule.focus != Focus::Load || is_bounded, || {
        format!("{with:?} with us, and {without:?} without")
    })
}

fn neighbours(schedule: &Schedule, crowded: &History) -> Verdict {
    if schedule.focus != Focus::Neighbours {
        return Ok(());
    }
    let alone = world::run(&schedule.without_neighbours(), true);
    crowded.outcomes.iter().zip(&alone.outcomes).try_for_each(|(crowded, alone)| {
        // Or there would be no help for the neighbours to spoil.
        let is_patient = schedule.clients[0].patience() > 400 + TICKS;
        require(alone.answer.is_some() || !is_patient, || {
            format!("no retry has rescued {alone:?}")
        })?;
        let is_same = alone.answer.is_none_or(|(limit, content)| {
            // An entry that was made a tick earlier also ends earlier, so a lost query may need its retry.
            let wait = if alone.lookup.name.is_in_cluster() { 100 } else { 400 };
            let limit = limit.max(alone.lookup.at + if alone.lookup.is_lost { wait } else { 0 });
            crowded.answer.is_some_and(|(at, it)| at <= limit + TICKS && it.rcode == content.rcode)
        });
        require(is_same, || format!("{crowded:?} beside its neighbours, and {alone:?} alone"))
    })
}
