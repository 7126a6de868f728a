//! A lone upstream that is slow, silent or gone.

use super::*;

#[tokio::test(start_paused = true)]
async fn any_reply_within_read_timeout_is_an_answer() {
    for (options, delay) in [("", 1800), ("force_tcp", 1800), ("read_timeout 8s", 7000)] {
        let forwarder = forwarder(&[&Peer::always(Answer(delay))], options);
        let staggered = (0..20).map(async |number| {
            pause(number * 300).await;
            ask(&forwarder, &format!("n{number}")).await
        });
        assert_eq!(join_all(staggered).await, [(From(0), u128::from(delay) / 100); 20]);
    }
}

#[tokio::test(start_paused = true)]
async fn ignoring_the_check_and_one_name_costs_only_that_name() {
    let peer = Peer::start(|asked| if asked.label == "good" { Answer(600) } else { Ignore });
    let forwarder = forwarder(&[&peer], "");
    for _ in 0..3 {
        assert_eq!([ask(&forwarder, "dead").await.0, ask(&forwarder, "dead").await.0], [Failed; 2]);
        assert_eq!(ask(&forwarder, "good").await, (From(0), 6));
    }
}

#[tokio::test(start_paused = true)]
async fn a_restart_delays_queries() {
    for (options, gap) in [("", 400), ("force_tcp", 400), ("", 1500), ("force_tcp", 1500)] {
        let peer = Peer::stopped(|_| Answer(0));
        let forwarder = forwarder(&[&peer], options);
        let restart = async {
            pause(gap).await;
            peer.clone().listen();
        };
        let ((outcome, tenths), ()) = tokio::join!(ask(&forwarder, "a"), restart);
        assert_eq!(outcome, From(0));
        assert!(tenths <= u128::from(gap) / 100 + 4, "{tenths} for a gap of {gap} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn a_port_that_has_refused_for_two_seconds_fails_queries_at_once() {
    for options in ["", "force_tcp"] {
        let peer = Peer::stopped(|_| Answer(0));
        let forwarder = forwarder(&[&peer], options);
        let (outcome, tenths) = ask(&forwarder, "a").await;
        assert!(outcome == Failed && (20..=24).contains(&tenths), "{outcome:?} after {tenths}");
        assert_eq!(ask(&forwarder, "b").await, (Failed, 0));
        peer.listen();
        assert_eq!(ask(&forwarder, "c").await, (From(0), 0));
    }
}

#[tokio::test(start_paused = true)]
async fn silence_of_four_seconds_delays_queries() {
    let peer = Peer::start(|asked| if asked.at < 4000 { Ignore } else { Answer(0) });
    let forwarder = forwarder(&[&peer], "");
    let staggered = (0..10).map(async |number| {
        pause(number * 400).await;
        ask(&forwarder, &format!("n{number}")).await.0
    });
    assert_eq!(join_all(staggered).await, [From(0); 10]);
}

#[tokio::test(start_paused = true)]
async fn after_five_seconds_of_silence_queries_fail_fast_until_any_reply_comes() {
    let peer = Peer::start(|asked| if asked.label == "good" { Answer(600) } else { Ignore });
    let forwarder = forwarder(&[&peer], "");
    assert_eq!(join_all([ask(&forwarder, "a"), ask(&forwarder, "b")]).await, [(Failed, 50); 2]);
    assert_eq!([ask(&forwarder, "c").await, ask(&forwarder, "good").await], [(Failed, 4); 2]);
    pause(300).await;
    assert_eq!(ask(&forwarder, "good").await, (From(0), 6));

    // Now that it is known to be slow, it is given twice its time.
    join_all([ask(&forwarder, "a"), ask(&forwarder, "b")]).await;
    assert_eq!(ask(&forwarder, "c").await, (Failed, 12));
}

#[tokio::test(start_paused = true)]
async fn a_failed_check_alone_changes_nothing() {
    let peer = Peer::start(|asked| if asked.label.is_empty() { Ignore } else { Answer(0) });
    let forwarder = forwarder(&[&peer], "failfast_all_unhealthy_upstreams");
    for _ in 0..5 {
        forwarder.probe().await;
    }
    assert_eq!(state(&forwarder, 0), HealthState::Healthy);
    assert_eq!(ask(&forwarder, "a").await, (From(0), 0));
}

#[tokio::test(start_paused = true)]
async fn dead_names_before_a_quiet_time_fail_nothing_fast() {
    let peer = Peer::start(|asked| if asked.label == "good" { Answer(600) } else { Ignore });
    let forwarder = forwarder(&[&peer], "");
    join_all([ask(&forwarder, "a"), ask(&forwarder, "b")]).await;
    pause(2000).await;
    assert_eq!(ask(&forwarder, "good").await, (From(0), 6));
}
