//! Clients that share a question, and the failure that the cache holds for them.

use super::*;
use crate::cache::CacheSettings;

struct Block {
    resolver: Resolver,
    cache: Arc<Cache>,
}

fn question(label: &str) -> Arc<Question> {
    Arc::new(Question::probe(format!("{label}.test").parse().unwrap(), RecordType::A, true))
}

impl Block {
    fn new(peer: &Arc<Peer>) -> Self {
        let value = Arc::new(forwarder(&[peer], ""));
        let forwarders = vec![Located { value, at: Location::whole_file("test") }];
        let settings: CacheSettings = parsed::<crate::directive::Cache>("cache").0;
        let resolver = Resolver::new(forwarders, Box::new(|_, _| {}));
        Self { resolver, cache: Arc::new(Cache::new(settings)) }
    }

    /// Whether a query sent after `delay` is answered, and after how many tenths of a second.
    async fn ask(&self, delay: u64, label: &str, protocol: Protocol) -> (bool, u128) {
        pause(delay).await;
        let request = UpstreamRequest {
            question: question(label),
            client: [192, 0, 2, 1].into(),
            protocol,
            form: Form::BARE,
            places: 1,
            cache: Some(self.cache.clone()),
            since: std::time::Instant::now(),
        };
        let (start, admitted) = (Instant::now(), self.resolver.admit(&request).unwrap());
        let result = self.resolver.resolve(&request, admitted).await;
        let is_answered = result.is_ok_and(|it| it.response.answer.view().rcode == Rcode::NOERROR);
        (is_answered, start.elapsed().as_millis() / 100)
    }

    fn holds_failure(&self, label: &str) -> bool {
        let hit = self.cache.lookup_question(&question(label), std::time::Instant::now());
        hit.is_some_and(|hit| hit.entry.answer.view().is_failure())
    }
}

#[tokio::test(start_paused = true)]
async fn a_follower_outlasts_a_leader_that_timed_out() {
    let block = Block::new(&Peer::start(|it| if it.at < 4350 { Ignore } else { Answer(0) }));
    let both = join_all([0, 4550].map(|delay| block.ask(delay, "a", Protocol::Udp))).await;
    assert_eq!(both, [(false, 50), (true, 4)]);
    assert!(!block.holds_failure("a"));
}

#[tokio::test(start_paused = true)]
async fn a_follower_has_only_its_own_time_and_the_last_timeout_is_held() {
    let block = Block::new(&Peer::start(|it| if it.label == "a" { Ignore } else { Answer(0) }));
    let all = join_all([0, 10, 1000, 3000].map(|delay| block.ask(delay, "a", Protocol::Udp))).await;
    assert_eq!(all, [(false, 50), (false, 49), (false, 50), (false, 50)]);
    assert!(block.holds_failure("a"));
}

#[tokio::test(start_paused = true)]
async fn a_name_that_is_lost_over_udp_is_fetched_over_tcp() {
    let is_lost = |it: &peer::Asked| it.label == "a" && it.connection.is_none();
    let block = Block::new(&Peer::start(move |it| if is_lost(it) { Ignore } else { Answer(0) }));
    let both = join_all([block.ask(0, "a", Protocol::Udp), block.ask(300, "a", Protocol::Tcp)]);
    assert_eq!(both.await, [(true, 27), (true, 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_query_that_failed_fast_is_not_held() {
    let block =
        Block::new(&Peer::start(|it| if it.label == "good" { Answer(600) } else { Ignore }));
    join_all(["a", "b"].map(|label| block.ask(0, label, Protocol::Udp))).await;
    assert_eq!(block.ask(0, "good", Protocol::Udp).await, (false, 4));
    assert!(!block.holds_failure("good"));
}
