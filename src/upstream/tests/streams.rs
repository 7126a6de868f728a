//! Connections to an upstream that answers each one's queries in turn.

use super::*;

#[tokio::test(start_paused = true)]
async fn no_query_waits_behind_a_slow_or_dead_one() {
    let peer = Peer::start(|asked| match asked.label.as_bytes() {
        [b's', ..] => Answer(300),
        [b'd', ..] => Answer(60_000),
        _ => Answer(0),
    });
    let forwarder = forwarder(&[&peer], "force_tcp");
    let staggered = (0..90).map(async |number| {
        pause(number * 20).await;
        let kind = ["slow", "dead", "instant"][number as usize % 3];
        ask(&forwarder, &format!("{kind}{number}")).await
    });
    assert_eq!(join_all(staggered).await, [(From(0), 3), (Failed, 50), (From(0), 0)].repeat(30));
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_has_gone_mute_costs_one_resend() {
    let peer =
        Peer::start(|it| if it.at > 500 && it.connection < Some(8) { Ignore } else { Answer(9) });
    let forwarder = forwarder(&[&peer], "force_tcp");
    join_all((0..8).map(|_| ask(&forwarder, "warm"))).await;
    pause(1000).await;
    assert_eq!(ask(&forwarder, "a").await, (From(0), 12));
    assert_eq!(ask(&forwarder, "b").await, (From(0), 0));
}

#[tokio::test(start_paused = true)]
async fn with_tcp_mute_a_tcp_client_is_answered_by_udp() {
    let peer = Peer::start(|asked| if asked.connection.is_some() { Ignore } else { Answer(0) });
    let over_tcp = Delivery { protocol: Protocol::Tcp, ..PLAIN };
    assert_eq!(ask_as(&forwarder(&[&peer], ""), "a", over_tcp).await, (From(0), 12));
}

#[tokio::test(start_paused = true)]
async fn with_tcp_mute_a_truncated_reply_is_relayed_after_one_timeout() {
    let peer = Peer::start(|asked| if asked.connection.is_some() { Ignore } else { Truncate });
    assert_eq!(ask(&forwarder(&[&peer], ""), "a").await, (Outcome::Truncated, 20));
}

#[tokio::test(start_paused = true)]
async fn a_busy_clients_dead_name_takes_one_connection_at_a_time() {
    let script = |it: &peer::Asked| if it.label == "dead" { Ignore } else { Answer(0) };
    let peers = [&Peer::start(script), &Peer::start(script)];
    let forwarder = forwarder(&peers, "force_tcp\npolicy round_robin");
    let others = async {
        for _ in 0..50 {
            assert_eq!(ask(&forwarder, "good").await.1, 0);
            pause(100).await;
        }
    };
    let busy = Delivery { client_load: HEAVY_LOAD, ..PLAIN };
    assert_eq!(tokio::join!(ask_as(&forwarder, "dead", busy), others).0, (Failed, 50));
    assert_eq!(peers.iter().map(|peer| peer.asked_for("dead").len()).sum::<usize>(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_busy_client_still_passes_a_silent_upstream_early() {
    let peers = [&Peer::always(Ignore), &Peer::always(Answer(0))];
    let forwarder = forwarder(&peers, "force_tcp\npolicy round_robin");
    let busy = Delivery { client_load: HEAVY_LOAD, ..PLAIN };
    assert_eq!(ask_as(&forwarder, "a", busy).await, (From(1), 4));
}
