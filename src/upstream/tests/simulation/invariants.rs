//! What holds in every schedule.

use super::schedule::Quirk::{OnAd, OnEdns, OnTcp};
use super::schedule::Server;
use super::*;

/// For one query and one upstream. Those that meet a closed port cost it nothing, and do not count.
const MAX_MESSAGES: usize = 30;

pub fn check(run: &Run) -> Result<(), String> {
    ensure(run.left_in_flight == 0, "a query never gave its place back")?;
    for (ask, ending) in run.schedule.asks.iter().zip(&run.endings) {
        let checks = [ends_in_time, answers_what_coredns_answers, keeps_the_order];
        checks
            .iter()
            .try_for_each(|check| check(run, ask, *ending))
            .map_err(|fault| format!("{fault}: {ask:?}"))?;
    }
    sends_are_bounded(run)
}

fn ensure(holds: bool, fault: &str) -> Result<(), String> {
    holds.then_some(()).ok_or_else(|| fault.into())
}

fn ends_in_time(_: &Run, ask: &Ask, ending: Ending) -> Result<(), String> {
    ensure(ending.at - ask.at <= 5000, "it ended after its deadline")
}

/// The model shares nothing between clients, so this also shows that one's failure is not another's.
fn answers_what_coredns_answers(run: &Run, ask: &Ask, ending: Ending) -> Result<(), String> {
    let is_answered = match ending.outcome {
        From(_) | Outcome::Cached => true,
        // CoreDNS would refuse it too.
        Outcome::Refused => run.schedule.max_concurrent.is_some(),
        // The client asks again, over TCP.
        Outcome::Truncated => {
            ask.sender.protocol == Protocol::Udp
                && run.schedule.servers.iter().any(|it| matches!(it.quirk, Some(OnTcp(_))))
        }
        _ => false,
    };
    // Which message gets through before an outage begins is luck.
    let begins_meanwhile = |it: &Server| {
        it.outage.as_ref().is_some_and(|(time, _)| (ask.at..ending.at).contains(&time.start))
    };
    if is_answered || run.schedule.servers.iter().any(begins_meanwhile) {
        return Ok(());
    }
    let rejects_slowly =
        |it: &Server| matches!(it.quirk, Some(OnEdns(ReplyAfter(..)) | OnAd(ReplyAfter(..))));
    let patience = match is_shared(run, ask) {
        // It may wait behind several clients whose own messages fail.
        true if run.schedule.servers.iter().any(rejects_slowly) => return Ok(()),
        // Another's flight sends at other moments, so the model's last attempt may be luckier.
        true => 4000,
        false => 4500,
    };
    match model::time_to_answer(&run.schedule, ask) {
        Some(time) if time < patience => Err(format!("CoreDNS answers in {time} ms")),
        _ => Ok(()),
    }
}

fn is_shared(run: &Run, ask: &Ask) -> bool {
    let mut all = run.schedule.asks.iter().zip(&run.endings);
    all.any(|(other, ending)| {
        other.label == ask.label
            && other.at <= ask.at
            && ending.at >= ask.at
            && !std::ptr::eq(other, ask)
    })
}

fn keeps_the_order(run: &Run, ask: &Ask, ending: Ending) -> Result<(), String> {
    let Schedule { selection: Selection::Sequential, servers, transport, .. } = &run.schedule
    else {
        return Ok(());
    };
    let From(chosen) = ending.outcome else { return Ok(()) };
    let is_owed_the_query = |server: &Server| {
        let fails_meanwhile = server
            .outage
            .as_ref()
            .is_some_and(|(time, _)| time.start <= ending.at && ask.at < time.end);
        !fails_meanwhile
            && !model::is_down(server, ask.at, true)
            && matches!(
                model::attempt(server, *transport, ask, ask.at, 0),
                Answer(_) | AnswerAtLength
            )
    };
    ensure(
        is_shared(run, ask) || !servers[..chosen].iter().any(is_owed_the_query),
        "an earlier upstream would have answered",
    )
}

fn sends_are_bounded(run: &Run) -> Result<(), String> {
    let Schedule { servers, asks, .. } = &run.schedule;
    let mut unanswered = 0;
    for (peer, server) in run.peers.iter().zip(servers) {
        for ask in asks.iter().take(40) {
            let queries = asks.iter().take(40).filter(|it| it.label == ask.label).count();
            let messages = peer
                .asked_for(&ask.label)
                .into_iter()
                .filter(|it| !matches!(server.act(it), Refuse | HangUp));
            ensure(messages.count() <= queries * MAX_MESSAGES, "a query was sent too often")?;
        }
        unanswered += peer
            .all_asked()
            .iter()
            .filter(|it| !it.label.is_empty() && server.act(it) == Ignore)
            .count();
    }
    // CoreDNS makes three attempts. The rest is the budgets: a burst, 21 s of refill and trials, and a share of the queries.
    let allowed = 3 * asks.len() + servers.len() * (512 + 22 * 21 + asks.len() / 5);
    ensure(
        unanswered <= allowed,
        &format!("{unanswered} messages went unanswered, of {allowed} allowed"),
    )
}
