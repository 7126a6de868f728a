//! Upstreams that cannot cope with EDNS or the AD flag.

use super::*;

#[tokio::test(start_paused = true)]
async fn what_we_add_is_taken_off_however_it_fails_and_then_left_off() {
    let additions: [fn(&Asked) -> bool; 2] = [|it| it.has_edns, |it| it.asks_ad];
    for is_added in additions {
        for (options, action, tenths) in [
            ("", Ignore, 12),
            ("force_tcp", Ignore, 12),
            ("force_tcp", HangUp, 0),
            ("", Garble, 0),
            ("", Truncate, 0),
            ("", RejectEdns, 0),
            ("", Reply(Rcode::FORMERR), 0),
            ("", Reply(Rcode::SERVFAIL), 0),
            ("", Reply(Rcode::NOTIMP), 0),
            ("", Reply(Rcode::REFUSED), 0),
            ("", Reply(Rcode(16)), 0),
        ] {
            let peer = Peer::start(move |asked| if is_added(asked) { action } else { Answer(0) });
            let block = Block::new(&[&peer], options);
            assert_eq!(block.ask("a").await, (From(0), tenths), "{action:?} {options}");
            assert_eq!(block.ask("b").await, (From(0), 0), "{action:?} {options}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn they_are_tried_again_on_a_copy_that_no_client_waits_for() {
    let peer = Peer::start(|it| if it.has_edns && it.at < 9000 { Ignore } else { Answer(0) });
    let block = Block::new(&[&peer], "");
    assert_eq!(block.ask("first").await, (From(0), 12));
    for number in 0..30 {
        assert_eq!(block.ask_after(1000, &format!("n{number}"), PLAIN).await, (From(0), 0));
    }
    assert_eq!(peer.all_asked().iter().filter(|it| it.has_edns && it.at < 9000).count(), 4);
    assert!(peer.asked_for("n29")[0].has_edns);
}

#[tokio::test(start_paused = true)]
async fn one_lost_packet_does_not_turn_them_off() {
    let peer =
        Peer::start(|it| if it.label == "lost" && it.repeats == 0 { Ignore } else { Answer(0) });
    let block = Block::new(&[&peer], "");
    for label in ["a", "lost", "b"] {
        assert_eq!(block.ask_after(10, label, PLAIN).await.0, From(0));
    }
    assert!(peer.asked_for("b")[0].has_edns);
}

#[tokio::test(start_paused = true)]
async fn they_are_left_off_even_if_another_upstream_always_steps_in() {
    let dropping = Peer::start(|asked| if asked.has_edns { Ignore } else { Answer(0) });
    let block = Block::new(&[&dropping, &Peer::always(Answer(10))], "policy round_robin");
    for expected in [(From(1), 4), (From(1), 0), (From(0), 0)] {
        assert_eq!(block.ask_after(1000, "a", PLAIN).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_clients_own_edns_goes_last() {
    let sender = Sender { form: Form { edns_size: Some(4096), asks_ad: true }, ..PLAIN };
    for (action, tenths) in [(Ignore, 27), (Garble, 0)] {
        let peer = Peer::start(move |asked| if asked.has_edns { action } else { Answer(0) });
        assert_eq!(Block::new(&[&peer], "").ask_as("a", sender).await, (From(0), tenths));
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_silence_at_the_start_is_not_blamed_on_them() {
    for has_spare in [false, true] {
        let peer = Peer::start(|asked| if asked.at < 300 { Ignore } else { Answer(0) });
        let peers = [&peer, &Peer::always(Answer(0))];
        let block = Block::new(&peers[..1 + usize::from(has_spare)], "policy round_robin");
        for label in ["a", "b", "b"] {
            block.ask(label).await;
            pause(100).await;
        }
        let asked = &peer.asked_for("b")[0];
        assert!(asked.has_edns && asked.asks_ad, "{has_spare}");
    }
}

#[tokio::test(start_paused = true)]
async fn errors_about_a_name_are_seldom_asked_twice() {
    for code in [Rcode::SERVFAIL, Rcode::REFUSED] {
        for (first, queries) in [("good", 21), ("other", 20)] {
            let peer =
                Peer::start(move |it| if it.label == "good" { Answer(0) } else { Reply(code) });
            let block = Block::new(&[&peer], "");
            block.ask(first).await;
            for _ in 0..20 {
                block.ask("bad").await;
            }
            assert_eq!(peer.asked_for("bad").len(), queries, "{code} after {first}");
            block.ask("good").await;
            block.ask_after(10, "good", PLAIN).await;
            assert!(peer.asked_for("good").last().unwrap().has_edns);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_upstream_that_begins_to_reject_them_is_noticed() {
    let rejects = |it: &Asked| it.has_edns && it.label != "a";
    let peer = Peer::start(move |it| if rejects(it) { Reply(Rcode::SERVFAIL) } else { Answer(0) });
    let block = Block::new(&[&peer], "");
    for label in ["a", "b", "c", "d"] {
        assert_eq!(block.ask(label).await, (From(0), 0));
    }
}
