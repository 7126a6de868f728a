//! What CoreDNS's `forward` makes of a query.
//!
//! It sends the client's own message to one upstream after another, gives each 2 s, and relays the first reply.
//! It is run twice: knowing at once when an outage is over, and learning that as late as health checks may.

use super::schedule::Server;
use super::*;

const READ_TIMEOUT: u64 = 2000;
/// A client has given up by then.
const PATIENCE: u64 = 5000;
/// CoreDNS goes on at once after a refusal, and in a loop.
const ROUND_TRIP: u64 = 10;
/// Until a health check has been sent and answered.
const CHECK_LAG: u64 = 3000;

/// After how many milliseconds it answers at the latest, if it does in every order that its policy may choose.
pub fn time_to_answer(schedule: &Schedule, ask: &Ask) -> Option<u64> {
    let count = schedule.servers.len();
    // With all down, it picks at random.
    let is_ordered = schedule.selection == Selection::Sequential
        && !schedule.servers.iter().all(|it| is_down(it, ask.at, true));
    let orders = if is_ordered { 1 } else { 2 * count };
    (0..orders).try_fold(0, |latest, number| {
        // With up to three, these are all the orders.
        let mut order: Vec<_> = schedule.servers.iter().collect();
        order.rotate_left(number % count);
        order[1..].rotate_left((number / count).min(count - 1));
        let [early, late] =
            [false, true].map(|is_late| in_order(&order, schedule.transport, ask, is_late));
        Some(latest.max(early?).max(late?))
    })
}

fn in_order(order: &[&Server], transport: Transport, ask: &Ask, is_late: bool) -> Option<u64> {
    let is_down = |server: &Server, at| is_down(server, at, is_late);
    let (mut time, mut repeats) = (0, vec![0; order.len()]);
    for index in (0..order.len()).cycle() {
        let at = ask.at + time;
        if time >= PATIENCE {
            break;
        } else if is_down(order[index], at) && !order.iter().all(|it| is_down(it, at)) {
            continue;
        }
        match attempt(order[index], transport, ask, at, repeats[index]) {
            Answer(delay) => return Some(time + delay),
            AnswerAtLength => return Some(time),
            Reply(_) | ReplyAfter(..) | RejectEdns | Truncate => return None,
            Ignore => time += READ_TIMEOUT,
            Garble | HangUp | Refuse => time += ROUND_TRIP,
        }
        repeats[index] += 1;
    }
    None
}

pub fn is_down(server: &Server, at: u64, is_late: bool) -> bool {
    if is_late && !server.passes_checks() {
        return true;
    }
    let lag = if is_late { CHECK_LAG } else { 0 };
    server
        .outage
        .as_ref()
        .is_some_and(|(time, _)| (time.start + READ_TIMEOUT..time.end + lag).contains(&at))
}

pub fn attempt(
    server: &Server,
    transport: Transport,
    ask: &Ask,
    at: u64,
    repeats: usize,
) -> Action {
    let Sender { protocol, form, .. } = ask.sender;
    let is_tcp = transport == Transport::ForceTcp
        || transport == Transport::Follow && protocol == Protocol::Tcp;
    let (has_edns, asks_ad) = (form.edns_size.is_some(), form.asks_ad);
    let asked = Asked { label: ask.label.clone(), has_edns, asks_ad, is_tcp, repeats, at };
    match server.act(&asked) {
        Truncate if transport == Transport::PreferUdp => {
            server.act(&Asked { is_tcp: true, ..asked })
        }
        action => action,
    }
}
