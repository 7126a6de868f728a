//! Several upstreams, under each policy.

use super::*;

const SEQUENTIAL: &str = "policy sequential";

#[tokio::test(start_paused = true)]
async fn two_silent_upstreams_cost_one_query_under_a_second_and_later_ones_nothing() {
    let [first, second, good] = [Ignore, Ignore, Answer(0)].map(Peer::always);
    let block = Block::new(&[&first, &second, &good], "policy round_robin");
    assert_eq!(block.ask("a").await, (From(2), 8));
    for label in ["b", "c", "d"] {
        assert_eq!(block.ask(label).await, (From(2), 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_port_costs_nothing() {
    for policy in [SEQUENTIAL, "policy round_robin"] {
        let peers = [&Peer::always(Refuse), &Peer::always(Answer(0))];
        assert_eq!(Block::new(&peers, policy).ask("a").await, (From(1), 0));
    }
}

#[tokio::test(start_paused = true)]
async fn sequential_waits_for_a_slow_first_upstream_every_time() {
    for delay in [600, 1300, 1900] {
        for second in [Answer(0), Reply(Rcode::NXDOMAIN)] {
            let peers = [&Peer::always(Answer(delay)), &Peer::always(second)];
            let block = Block::new(&peers, SEQUENTIAL);
            for label in ["a", "b", "c"] {
                assert_eq!(block.ask(label).await, (From(0), u128::from(delay) / 100));
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn sequential_outlasts_a_lost_packet() {
    let lossy = Peer::start(|asked| if asked.at < 100 { Ignore } else { Answer(0) });
    let block = Block::new(&[&lossy, &Peer::always(Answer(0))], SEQUENTIAL);
    assert_eq!(block.ask("a").await, (From(0), 12));
}

#[tokio::test(start_paused = true)]
async fn sequential_passes_a_silent_upstream_once_it_fails_and_returns_once_it_answers() {
    let first = Peer::start(|asked| if asked.at < 7000 { Ignore } else { Answer(0) });
    let second = Peer::always(Answer(300));
    let block = Block::new(&[&first, &second], SEQUENTIAL);
    // The second was asked early, so its own time is not added.
    assert_eq!(block.ask("a").await, (From(1), 20));
    assert_eq!(block.ask("b").await, (From(1), 20));
    pause(1100).await;
    assert_eq!(block.ask("c").await, (From(1), 3));
    assert_eq!(block.state(0), HealthState::Down);
    pause(3000).await;
    assert_eq!(block.ask("d").await, (From(0), 0));
}

#[tokio::test(start_paused = true)]
async fn sequential_keeps_a_first_upstream_that_ignores_the_check_and_one_name() {
    let first = Peer::start(|asked| if asked.label == "good" { Answer(600) } else { Ignore });
    let block = Block::new(&[&first, &Peer::always(Answer(0))], SEQUENTIAL);
    assert_eq!(block.ask("dead").await, (From(1), 20));
    pause(10_000).await;
    assert_eq!(block.ask("good").await, (From(0), 6));
}

#[tokio::test(start_paused = true)]
async fn a_large_reply_is_not_held_while_it_cannot_count() {
    let [silent, good] = [Ignore, AnswerAtLength].map(Peer::always);
    assert_eq!(Block::new(&[&silent, &good], SEQUENTIAL).ask("a").await, (From(1), 20));
    assert_eq!(good.asked_for("a").len(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_early_error_does_not_beat_a_slow_answer() {
    let peers = [&Peer::always(Answer(900)), &Peer::always(Reply(Rcode::REFUSED))];
    assert_eq!(Block::new(&peers, "policy round_robin").ask("a").await, (From(0), 9));
}

#[tokio::test(start_paused = true)]
async fn a_failover_code_moves_on_at_once_and_is_the_reply_if_all_give_it() {
    let [failing, also_failing] = [Reply(Rcode::SERVFAIL); 2].map(Peer::always);
    let options = "policy sequential\nfailover SERVFAIL";
    let with_spare = Block::new(&[&failing, &Peer::always(Answer(0))], options);
    assert_eq!(with_spare.ask("a").await, (From(1), 0));
    let without = Block::new(&[&failing, &also_failing], options);
    assert_eq!(without.ask("a").await, (Outcome::Code(Rcode::SERVFAIL), 0));
}

#[tokio::test(start_paused = true)]
async fn a_reply_after_the_client_was_answered_shows_that_its_upstream_lives() {
    let slow = Peer::start(|asked| if asked.label.is_empty() { Ignore } else { Answer(1500) });
    let block = Block::new(&[&slow, &Peer::always(Answer(0))], "policy round_robin");
    assert_eq!(block.ask("a").await, (From(1), 4));
    assert_eq!(block.state(0), HealthState::Suspect);
    pause(1200).await;
    assert_eq!(block.state(0), HealthState::Healthy);
}

#[tokio::test(start_paused = true)]
async fn an_upstream_that_ignores_the_check_comes_back_through_a_clients_query() {
    let first =
        Peer::start(
            |asked| if asked.at < 5000 || asked.label.is_empty() { Ignore } else { Answer(0) },
        );
    let block = Block::new(&[&first, &Peer::always(Answer(0))], SEQUENTIAL);
    join_all([block.ask("a"), block.ask("b")]).await;
    pause(600).await;
    assert_eq!(block.ask("c").await, (From(1), 20));
    pause(1000).await;
    assert_eq!(block.ask("c").await, (From(1), 0));
    pause(100).await;
    assert_eq!(block.ask("d").await, (From(0), 0));
}

#[tokio::test(start_paused = true)]
async fn sequential_does_not_pass_an_upstream_that_fails_only_for_what_we_add() {
    for (transport, action, tenths) in [("", Ignore, 22), ("force_tcp", HangUp, 10)] {
        let first = Peer::start(move |asked| if asked.has_edns { action } else { Answer(1000) });
        let options = format!("{SEQUENTIAL}\n{transport}");
        let block = Block::new(&[&first, &Peer::always(Answer(0))], &options);
        assert_eq!(block.ask("a").await, (From(0), tenths));
    }
}

#[tokio::test(start_paused = true)]
async fn an_upstream_is_down_for_tcp_clients_only_once_it_has_failed_one() {
    for (on_tcp, expected) in
        [(Answer(0), [(From(0), 0); 2]), (Ignore, [(From(1), 20), (From(1), 0)])]
    {
        let first = Peer::start(move |it| if it.is_tcp { on_tcp } else { Ignore });
        let block = Block::new(&[&first, &Peer::always(Answer(0))], SEQUENTIAL);
        join_all([block.ask("a"), block.ask("b")]).await;
        pause(4000).await;
        assert_eq!(block.ask("c").await, (From(1), 20));
        assert_eq!(block.ask("c").await, (From(1), 0));
        for expected in expected {
            assert_eq!(block.ask_as("d", OVER_TCP).await, expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn past_the_budget_a_query_makes_one_attempt_at_a_time() {
    let peers = [&Peer::always(Ignore), &Peer::always(Answer(0))];
    let block = Block::new(&peers, "policy round_robin");
    let all = join_all((0..2000).map(async |number| block.ask(&format!("n{number}")).await)).await;
    let count = |tenths| all.iter().filter(|it| **it == (From(1), tenths)).count();
    assert_eq!([count(0), count(4)], [1000, 512]);
    assert!(all.iter().all(|(outcome, tenths)| *outcome == From(1) && *tenths <= 20));
}

#[tokio::test(start_paused = true)]
async fn sequential_keeps_a_first_upstream_through_a_few_dead_names() {
    let first = Peer::start(|asked| if asked.label == "good" { Answer(600) } else { Ignore });
    let block = Block::new(&[&first, &Peer::always(Answer(0))], SEQUENTIAL);
    join_all([block.ask("a"), block.ask("b")]).await;
    pause(2000).await;
    assert_eq!(block.ask("good").await, (From(0), 6));
}

#[tokio::test(start_paused = true)]
async fn after_a_quiet_time_sequential_passes_only_an_upstream_that_failed_queries_for_long() {
    let first = Peer::start(|asked| if asked.label == "good" { Answer(600) } else { Ignore });
    let block = Block::new(&[&first, &Peer::always(Answer(0))], SEQUENTIAL);
    join_all([block.ask("a"), block.ask("b")]).await;
    pause(10_000).await;
    assert_eq!(block.ask("good").await, (From(0), 6));
    for (label, tenths) in [("c", 20), ("d", 20), ("e", 0)] {
        assert_eq!(block.ask(label).await, (From(1), tenths));
        pause(10_000).await;
    }
}

#[tokio::test(start_paused = true)]
async fn sequential_passes_a_silent_upstream_for_a_client_with_one_name() {
    let block = Block::new(&[&Peer::always(Ignore), &Peer::always(Answer(0))], SEQUENTIAL);
    assert_eq!(block.ask("a").await, (From(1), 20));
    assert_eq!(block.ask_after(2000, "a", PLAIN).await, (From(1), 0));
}
