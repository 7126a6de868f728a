use std::net::Ipv4Addr;

use allocation_counter::measure;
use hickory_proto::op::{Message, OpCode, ResponseCode};
use hickory_proto::rr::rdata::{A, CNAME, NS, NULL, SOA};
use hickory_proto::rr::{Name, RData, Record, RecordType};

use super::*;
use crate::directive;
use crate::testing::parsed;
use crate::wire::{Form, Query, parse_reply};

fn cache(options: &str) -> Cache {
    Cache::new(parsed::<directive::Cache>(&format!("cache {{\n{options}\n}}")).0)
}

struct Reply {
    question: Question,
    message: Message,
}

impl Reply {
    fn new(name: &str, code: ResponseCode) -> Self {
        let mut message = Message::error_msg(0, OpCode::Query, code);
        message.add_query(hickory_proto::op::Query::query(
            Name::from_ascii(name).unwrap(),
            RecordType::A,
        ));
        let packet = Question::probe(name.parse().unwrap(), crate::wire::RecordType::A, true)
            .encode(0, Form::BARE);
        Self { question: Question::of(&Lookup::of(&Query::parse(&packet).unwrap())), message }
    }

    fn address(name: &str, ttl: u32) -> Self {
        Self::new(name, ResponseCode::NoError).answer(ttl, RData::A(A(Ipv4Addr::LOCALHOST)))
    }

    fn answer(mut self, ttl: u32, data: RData) -> Self {
        self.message.add_answer(Record::from_rdata(Name::root(), ttl, data));
        self
    }

    fn soa(mut self, ttl: u32, minimum: u32) -> Self {
        let soa = SOA::new(Name::root(), Name::root(), 1, 1, 1, 1, minimum);
        self.message.add_authority(Record::from_rdata(Name::root(), ttl, RData::SOA(soa)));
        self
    }

    fn referral(mut self) -> Self {
        self.message.add_authority(Record::from_rdata(
            Name::root(),
            60,
            RData::NS(NS(Name::root())),
        ));
        self
    }

    fn truncated(mut self) -> Self {
        self.message.metadata.truncation = true;
        self
    }

    fn insert(&self, cache: &Cache, now: Instant) -> Option<u32> {
        cache.insert(
            &self.question,
            &parse_reply(&self.message.to_vec().unwrap(), &self.question, false).unwrap(),
            None,
            now,
        )
    }
}

fn after(start: Instant, seconds: u64) -> Instant {
    start + Duration::from_secs(seconds)
}

#[test]
fn what_is_kept_and_for_how_long() {
    use ResponseCode::{NXDomain, NoError, Refused, ServFail};
    let empty = |code| Reply::new("a.test", code);
    let alias = || empty(NoError).answer(40, RData::CNAME(CNAME(Name::root())));
    let cases = [
        ("", Reply::address("a.test", 60), Some((Kind::Success, 60))),
        ("", Reply::address("a.test", 1), Some((Kind::Success, 5))),
        ("", Reply::address("a.test", 99_999), Some((Kind::Success, 3600))),
        ("", Reply::address("a.test", u32::MAX), Some((Kind::Success, 5))),
        ("", alias().answer(90, RData::A(A(Ipv4Addr::LOCALHOST))), Some((Kind::Success, 40))),
        ("success 10 20 0", Reply::address("a.test", 0), None),
        ("", Reply::address("a.test", 60).truncated(), None),
        ("disable success test", Reply::address("a.test", 60), None),
        (
            "disable success other\ndisable denial",
            Reply::address("a.test", 60),
            Some((Kind::Success, 60)),
        ),
        ("", empty(NXDomain).soa(300, 30), Some((Kind::Denial, 30))),
        ("", empty(NoError).soa(20, 30), Some((Kind::Denial, 20))),
        ("", empty(NXDomain).soa(9999, 9999), Some((Kind::Denial, 1800))),
        ("", alias().soa(300, 300), Some((Kind::Denial, 40))),
        ("", alias(), Some((Kind::Denial, 5))),
        ("", empty(NXDomain), Some((Kind::Denial, 5))),
        ("", empty(NoError), Some((Kind::Denial, 5))),
        ("denial 10 2 0", empty(NoError), Some((Kind::Denial, 2))),
        ("", empty(NoError).referral(), None),
        ("", empty(ServFail), Some((Kind::Denial, 5))),
        ("servfail 500ms", empty(ServFail), Some((Kind::Denial, 1))),
        ("servfail 0", empty(ServFail), None),
        ("", empty(Refused).soa(60, 60), None),
    ];
    for (index, (options, reply, expected)) in cases.into_iter().enumerate() {
        let (cache, now) = (cache(options), Instant::now());
        assert_eq!(reply.insert(&cache, now), expected.map(|(_, ttl)| ttl), "case {index}");
        assert_eq!(
            cache.lookup_question(&reply.question, now).map(|hit| (hit.kind, hit.remaining())),
            expected,
            "case {index}"
        );
    }
}

#[test]
fn the_ttl_counts_down_and_stale_answers_have_none() {
    let reply = Reply::address("a.test", 60);
    for (options, expected) in [
        ("", [Some(60), Some(1), None, None, None]),
        ("keepttl", [Some(60), Some(60), None, None, None]),
        ("serve_stale 40s", [Some(60), Some(1), Some(0), Some(0), None]),
    ] {
        let (cache, start) = (cache(options), Instant::now());
        reply.insert(&cache, start);
        let ttls = [0, 59, 60, 99, 100].map(|age| {
            cache.lookup_question(&reply.question, after(start, age)).map(|hit| cache.ttl(&hit))
        });
        assert_eq!(ttls, expected.map(|ttl| ttl.map(Ttl::Exactly)), "{options}");
    }
}

#[test]
fn an_error_displaces_nothing_but_any_real_answer_does() {
    let (cache, start) = (cache("serve_stale 1h"), Instant::now());
    let good = Reply::address("a.test", 10);
    let served = |age| {
        cache
            .lookup_question(&good.question, after(start, age))
            .map(|hit| hit.entry.answer.view().rcode)
    };
    good.insert(&cache, start);
    for code in [ResponseCode::ServFail, ResponseCode::Refused] {
        Reply::new("a.test", code).insert(&cache, after(start, 20));
        assert_eq!(served(20), Some(Rcode::NOERROR));
    }
    Reply::new("a.test", ResponseCode::NXDomain).soa(10, 10).insert(&cache, after(start, 20));
    assert_eq!(served(30), Some(Rcode::NXDOMAIN));
    Reply::new("a.test", ResponseCode::NoError).insert(&cache, after(start, 30));
    assert_eq!(served(40), Some(Rcode::NOERROR), "a denial without an SOA is served stale too");
    Reply::new("a.test", ResponseCode::NoError).referral().insert(&cache, after(start, 40));
    assert_eq!(served(40), None);
    Reply::new("a.test", ResponseCode::ServFail).insert(&cache, after(start, 40));
    assert_eq!(
        [served(44), served(45)],
        [Some(Rcode::SERVFAIL), None],
        "an error is never served stale"
    );
}

#[test]
fn a_flood_of_new_names_evicts_itself_and_not_what_is_in_use() {
    let (cache, now) = (cache("success 100\ndenial 50"), Instant::now());
    let popular = Reply::address("popular.test", 60);
    popular.insert(&cache, now);
    for number in 0..5000 {
        cache.lookup_question(&popular.question, now).expect("still there").entry.mark_used();
        Reply::address(&format!("a{number}.test"), 60).insert(&cache, now);
        Reply::new(&format!("n{number}.test"), ResponseCode::NXDomain)
            .soa(60, 60)
            .insert(&cache, now);
    }
    let usage = Kind::ALL.map(|kind| cache.store(kind).usage());
    assert_eq!(usage.map(|usage| (usage.entries, usage.evictions)), [(100, 4901), (50, 4950)]);
    assert_eq!(cache.flush("popular.test".parse::<crate::wire::Name>().unwrap().view()), 1);
    assert_eq!(cache.flush(NameRef::ROOT), 149);
    assert_eq!(Kind::ALL.map(|kind| cache.store(kind).usage().bytes), [0, 0]);
}

#[test]
fn nearly_the_whole_capacity_is_usable() {
    let (cache, now) = (cache("success 5000"), Instant::now());
    (0..5000)
        .for_each(|number| _ = Reply::address(&format!("a{number}.test"), 60).insert(&cache, now));
    assert!(cache.store(Kind::Success).usage().entries > 4990);
}

#[test]
fn large_answers_are_bounded_in_bytes() {
    let (cache, now) = (cache("success 1000"), Instant::now());
    for number in 0..100 {
        Reply::address(&format!("a{number}.test"), 60)
            .answer(60, RData::NULL(NULL::with(vec![0; 50_000])))
            .insert(&cache, now);
    }
    let usage = cache.store(Kind::Success).usage();
    assert!(usage.bytes <= 512_000 && usage.entries == 10, "{usage:?}");
}

#[test]
fn only_popular_entries_are_prefetched_and_only_once_a_second() {
    let (cache, start) = (cache("prefetch 3 10s 20%"), Instant::now());
    let reply = Reply::address("a.test", 100);
    let due = |ages: &[u64]| {
        reply.insert(&cache, start);
        let hits = ages
            .iter()
            .map(|age| cache.lookup_question(&reply.question, after(start, *age)).unwrap());
        let due = hits.filter(|hit| {
            hit.entry.is_due(cache.settings.prefetch.unwrap(), hit.age)
                && hit.entry.claim_refresh(hit.age)
        });
        due.map(|hit| hit.age.as_secs()).collect::<Vec<_>>()
    };
    assert_eq!(due(&[70, 75, 79, 80, 80, 81]), [80, 81]);
    assert_eq!(due(&[1, 2, 3, 85, 86, 87]), [87], "a long pause starts the count again");
}

#[test]
fn whoever_drops_a_large_cache_does_not_pay_for_its_entries() {
    let (now, answer) = (Instant::now(), Answer::empty(Rcode::SERVFAIL));
    let [flushed, dropped] = [(); 2].map(|()| cache("denial 50000"));
    for number in 0..50_000 {
        let name: crate::wire::Name = format!("a{number}.test").parse().unwrap();
        let packet = Question::probe(name, crate::wire::RecordType::A, true).encode(0, Form::BARE);
        let question = Question::of(&Lookup::of(&Query::parse(&packet).unwrap()));
        flushed.insert(&question, &StoredAnswer::new(answer), None, now);
        dropped.insert(&question, &StoredAnswer::new(answer), None, now);
    }
    let by_flush = -measure(|| assert!(flushed.flush(NameRef::ROOT) > 49_000)).count_current;
    let by_drop = -measure(|| drop(dropped)).count_current;
    assert!(by_flush > 49_000 && by_drop < 100, "freed {by_flush} and {by_drop}");
}

fn watched_cache() -> (Cache, std::sync::Arc<Changes>) {
    let (cache, changes) =
        (cache("success 100 60\ndenial 100 4 1"), std::sync::Arc::<Changes>::default());
    let zones = crate::corefile::Zones::from_iter([crate::testing::name("c.local")]);
    cache.freshness.get_or_init(|| Freshness { zones, changes: changes.clone() });
    changes.set_watched(true);
    (cache, changes)
}

#[test]
fn a_denial_that_the_watch_can_end_keeps_its_ttl_until_the_watch_is_lost() {
    use ResponseCode::{NXDomain, NoError, ServFail};
    let denial = |name, code| Reply::new(name, code).soa(30, 30);
    let alias = RData::CNAME(CNAME(Name::from_ascii("outside.test.").unwrap()));
    let cases = [
        (denial("web.shop.svc.c.local", NXDomain), 30),
        (denial("www.example.com.shop.svc.c.local", NXDomain), 30),
        (denial("www.example.com.c.local", NXDomain), 30),
        (denial("shop.svc.c.local", NoError), 30),
        (Reply::new("com.svc.c.local", NXDomain).soa(300, 300), 60),
        (denial("192-0-2-1.shop.pod.c.local", NXDomain), 4),
        (denial("www.example.com", NXDomain), 4),
        (denial("c.local", NoError), 4),
        (denial("dangling.shop.svc.c.local", NoError), 4),
        (denial("alias.shop.svc.c.local", NXDomain).answer(30, alias), 4),
        (denial("web.shop.svc.c.local", ServFail), 5),
    ];
    for (reply, ttl) in cases {
        let ((cache, changes), now) = (watched_cache(), Instant::now());
        let (cache, name) = (std::sync::Arc::new(cache), &reply.question.name);
        changes.add_holder(std::sync::Arc::downgrade(&cache) as _);
        assert_eq!(reply.insert(&cache, now), Some(ttl), "{name}");
        changes.set_watched(false);
        assert!(cache.lookup_question(&reply.question, after(now, 5)).is_none(), "{name}");
        assert!(reply.insert(&cache, now).is_some_and(|ttl| ttl <= 5), "{name}");
    }
}

#[test]
fn a_new_service_ends_the_denials_that_may_lead_to_it() {
    let ((cache, _changes), now) = (watched_cache(), Instant::now());
    let changed = [
        Subject::new(b"shop", Some(b"web")),
        Subject::new(b"shop", None),
        Subject::namesakes(b"web"),
    ];
    for (name, ends) in [
        ("web.shop.svc.c.local", true),
        ("first.web.shop.svc.c.local", true),
        ("shop.svc.c.local", true),
        ("web.rewritten.c.local", true),
        ("pay.shop.svc.c.local", false),
        ("www.example.com.c.local", false),
    ] {
        let reply = Reply::new(name, ResponseCode::NXDomain).soa(30, 30);
        reply.insert(&cache, now);
        cache.forget(&Outdated::These(changed.into_iter().collect()));
        assert_eq!(cache.lookup_question(&reply.question, now).is_none(), ends, "{name}");
    }
}

#[test]
fn a_pod_keeps_an_empty_aaaa_answer_as_long_as_an_address_and_other_denials_briefly() {
    use crate::wire::RecordType as Type;
    let cache = cache("success 100 20\ndenial 100 4 1");
    for (code, record_type, ttl) in [
        (ResponseCode::NoError, Type::AAAA, 20),
        (ResponseCode::NoError, Type::A, 4),
        (ResponseCode::NXDomain, Type::AAAA, 4),
    ] {
        let reply = Reply::new("www.example.com", code).soa(30, 30);
        let answer = parse_reply(&reply.message.to_vec().unwrap(), &reply.question, false).unwrap();
        let question = Question::probe(reply.question.name, record_type, true);
        assert_eq!(cache.lifetime_of_copy(&question, answer.view()).unwrap().ttl, ttl, "{code}");
        assert_eq!(cache.insert(&question, &answer, None, Instant::now()), Some(4), "{code}");
    }
}
