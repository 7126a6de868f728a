//! Clients that share a question.

use super::*;

const OTHER: Sender = Sender { host: 2, ..PLAIN };

#[tokio::test(start_paused = true)]
async fn a_follower_outlasts_a_leader_that_timed_out() {
    let peer = Peer::start(|it| if it.at < 4600 { Ignore } else { Answer(0) });
    let block = Block::new(&[&peer], "").with_cache();
    let both = join_all([0, 4550].map(|delay| block.ask_after(delay, "a", PLAIN))).await;
    assert_eq!(both, [(Failed, 50), (From(0), 4)]);
}

#[tokio::test(start_paused = true)]
async fn followers_that_run_out_of_time_do_not_starve_later_ones() {
    let peer = Peer::start(|it| if it.at < 4600 { Ignore } else { Answer(900) });
    let block = Block::new(&[&peer], "");
    let all = join_all((0..49).map(|number| block.ask_after(number * 100, "a", PLAIN))).await;
    assert!(all[10..].iter().all(|(outcome, _)| *outcome == From(0)), "{all:?}");
}

#[tokio::test(start_paused = true)]
async fn a_follower_has_only_its_own_time() {
    let block = Block::new(&[&Peer::always(Ignore)], "");
    let all = join_all([0, 10, 1000, 3000].map(|delay| block.ask_after(delay, "a", PLAIN))).await;
    assert_eq!(all, [(Failed, 50), (Failed, 49), (Failed, 50), (Failed, 50)]);
}

#[tokio::test(start_paused = true)]
async fn the_follower_of_a_displaced_query_has_only_its_own_time() {
    let peer = Peer::start(|it| if it.label == "good" { Answer(0) } else { Ignore });
    let block = Block::new(&[&peer], "max_concurrent 2");
    let third = Sender { host: 3, ..PLAIN };
    let queries = [(0, "a", PLAIN), (1, "b", PLAIN), (100, "a", OTHER), (3000, "good", third)];
    let all = join_all(queries.map(|(delay, label, by)| block.ask_after(delay, label, by))).await;
    assert_eq!([all[0], all[2], all[3]], [(Outcome::Refused, 30), (Failed, 50), (From(0), 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_is_not_kept_for_the_next_client() {
    let peer = Peer::start(|it| if it.is_tcp && it.at >= 5000 { Answer(0) } else { Ignore });
    let block = Block::new(&[&peer], "").with_cache();
    assert_eq!(block.ask("a").await, (Failed, 50));
    assert_eq!(block.ask_as("a", Sender { host: 2, ..OVER_TCP }).await, (From(0), 0));
}

#[tokio::test(start_paused = true)]
async fn a_name_that_is_lost_over_udp_is_fetched_over_tcp() {
    let peer = Peer::start(|it| if it.label == "a" && !it.is_tcp { Ignore } else { Answer(0) });
    let block = Block::new(&[&peer], "");
    let both = join_all([block.ask_after(0, "a", PLAIN), block.ask_after(300, "a", OVER_TCP)]);
    assert_eq!(both.await, [(From(0), 27), (From(0), 0)]);
}
