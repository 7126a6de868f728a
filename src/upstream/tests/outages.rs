//! A lone upstream that is slow, silent or gone.

use super::*;
use crate::upstream::policy::HasStanding;

#[tokio::test(start_paused = true)]
async fn any_reply_within_read_timeout_is_an_answer() {
    for (options, delay) in [("", 1800), ("force_tcp", 1800), ("read_timeout 8s", 7000)] {
        let block = Block::new(&[&Peer::always(Answer(delay))], options);
        let staggered = (0..20).map(async |number| {
            pause(number * 300).await;
            block.ask(&format!("n{number}")).await
        });
        assert_eq!(join_all(staggered).await, [(From(0), u128::from(delay) / 100); 20]);
    }
}

#[tokio::test(start_paused = true)]
async fn ignoring_the_check_and_one_name_costs_only_that_name() {
    let peer = Peer::start(|asked| if asked.label == "good" { Answer(600) } else { Ignore });
    let block = Block::new(&[&peer], "");
    for _ in 0..3 {
        assert_eq!([block.ask("dead").await.0, block.ask("dead").await.0], [Failed; 2]);
        assert_eq!(block.ask("good").await, (From(0), 6));
    }
}

#[tokio::test(start_paused = true)]
async fn a_restart_delays_queries() {
    for (options, gap) in [("", 400), ("force_tcp", 400), ("", 1500), ("force_tcp", 1500)] {
        let peer = Peer::start(move |asked| if asked.at < gap { Refuse } else { Answer(0) });
        let (outcome, tenths) = Block::new(&[&peer], options).ask("a").await;
        assert_eq!(outcome, From(0));
        assert!(tenths <= u128::from(gap) / 100 + 4, "{tenths} for a gap of {gap} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_corefile_makes_queries_fail_fast() {
    for outage in [Refuse, Ignore] {
        for (options, tenths) in
            [("", 50), ("force_tcp", 50), ("failfast_all_unhealthy_upstreams", 0)]
        {
            let peer = Peer::start(move |it| if it.at < 12_000 { outage } else { Answer(0) });
            let block = Block::new(&[&peer], options);
            assert_eq!(block.ask("a").await, (Failed, 50));
            assert_eq!(block.ask("b").await, (Failed, tenths), "{outage:?} {options}");
            assert_eq!(block.ask_after(9000, "c", PLAIN).await, (From(0), 0));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn silence_of_four_seconds_delays_queries() {
    let peer = Peer::start(|asked| if asked.at < 4000 { Ignore } else { Answer(0) });
    let block = Block::new(&[&peer], "");
    let staggered = (0..10).map(async |number| {
        pause(number * 400).await;
        block.ask(&format!("n{number}")).await.0
    });
    assert_eq!(join_all(staggered).await, [From(0); 10]);
}

#[tokio::test(start_paused = true)]
async fn every_query_after_a_long_outage_waits_for_a_slow_answer() {
    let block =
        Block::new(&[&Peer::start(|it| if it.at < 7000 { Ignore } else { Answer(600) })], "");
    let all = (0..270)
        .map(async |number| block.ask_after(number * 100, &format!("n{number}"), PLAIN).await);
    assert_eq!(join_all(all).await[70..], [(From(0), 6); 200]);
}

#[tokio::test(start_paused = true)]
async fn failed_checks_alone_change_nothing() {
    let peer = Peer::start(|asked| if asked.label.is_empty() { Ignore } else { Answer(600) });
    let block = Block::new(&[&peer], "failfast_all_unhealthy_upstreams");
    for label in ["a", "b", "c"] {
        assert_eq!(block.ask_after(5000, label, PLAIN).await, (From(0), 6));
    }
    assert_eq!((block.state(0), peer.asked_for("").len()), (HealthState::Healthy, 3));
}

#[tokio::test(start_paused = true)]
async fn an_upstream_that_fell_silent_during_a_loop_is_checked_once_the_loop_ends() {
    let peer = Peer::start(|asked| if asked.at < 10_000 { Ignore } else { Answer(0) });
    let block = Block::new(&[&peer], "");
    let upstream = block.forwarder().upstreams()[0].clone();
    let find_loop = async {
        pause(100).await;
        upstream.standing(|it| it.health.is_looping = true);
    };
    assert_eq!(tokio::join!(block.ask("a"), find_loop).0.0, Failed);
    assert!(peer.asked_for("").is_empty());

    upstream.standing(|it| it.health.is_looping = false);
    assert_eq!(block.state(0), HealthState::Suspect);
    pause(15_000).await;
    assert_eq!(block.state(0), HealthState::Healthy);
}

#[tokio::test(start_paused = true)]
async fn dead_names_before_a_quiet_time_cost_no_other_name() {
    let peer = Peer::start(|asked| if asked.label == "good" { Answer(600) } else { Ignore });
    let block = Block::new(&[&peer], "");
    join_all([block.ask("a"), block.ask("b")]).await;
    pause(2000).await;
    assert_eq!(block.ask("good").await, (From(0), 6));
}

#[tokio::test(start_paused = true)]
async fn with_tcp_mute_a_tcp_client_is_answered_by_udp() {
    let peer = Peer::start(|asked| if asked.is_tcp { Ignore } else { Answer(0) });
    assert_eq!(Block::new(&[&peer], "").ask_as("a", OVER_TCP).await, (From(0), 12));
}

#[tokio::test(start_paused = true)]
async fn with_tcp_mute_a_truncated_reply_is_relayed_after_one_timeout() {
    let peer = Peer::start(|asked| if asked.is_tcp { Ignore } else { Truncate });
    assert_eq!(Block::new(&[&peer], "").ask("a").await, (Outcome::Truncated, 20));
}

#[tokio::test(start_paused = true)]
async fn resends_do_not_depend_on_read_timeout() {
    for options in ["read_timeout 250ms", "read_timeout 10s"] {
        let peer = Peer::start(|asked| if asked.is_tcp { Answer(0) } else { Ignore });
        assert_eq!(Block::new(&[&peer], options).ask("a").await, (From(0), 27), "{options}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_time_between_checks_does_not_keep_an_upstream_up() {
    let block =
        Block::new(&[&Peer::always(Refuse)], "health_check 30s\nfailfast_all_unhealthy_upstreams");
    assert_eq!(block.ask("a").await, (Failed, 50));
    assert_eq!(block.ask("b").await, (Failed, 0));
}

#[tokio::test(start_paused = true)]
async fn a_query_whose_upstreams_are_all_replaced_also_asks_the_new_ones() {
    // The old upstream is in no place of the list any more, so its answer looks cached.
    for (old, new, expected, tenths) in [
        (Ignore, Answer(0), From(0), 0..=6),
        (Refuse, Answer(0), From(0), 0..=6),
        (Answer(900), Ignore, Outcome::Cached, 9..=9),
        (Ignore, Ignore, Failed, 50..=50),
    ] {
        let block = Block::new(&[&Peer::always(old), &Peer::always(new)], "");
        let set = &block.forwarder().set;
        let successor = set.set_target(1, Vec::new());
        let replace = async {
            pause(100).await;
            set.set_target(0, successor);
        };
        let ((outcome, time), ()) = tokio::join!(block.ask("a"), replace);
        assert!(outcome == expected && tenths.contains(&time), "{old:?}: {outcome:?} at {time}");
    }
}
