//! The defaults, what each option changes, and each error.

use super::Cache;
use crate::cache::{Prefetch, Refresh, ServeStale, StoreSettings};
use crate::corefile::Zones;
use crate::testing::*;

fn stale(window: f64, refresh: Refresh) -> ServeStale {
    ServeStale { window: seconds(window), refresh, ttl: 0, recheck: None }
}

fn verify(timeout: f64) -> Refresh {
    Refresh::Verify { timeout: Some(seconds(timeout)) }
}

#[test]
fn options() {
    let pick = |text: &str| parsed::<Cache>(text).0;
    let limits = |it: StoreSettings| (it.capacity, it.max_ttl, it.min_ttl);
    for (text, cached, success, denial) in [
        ("cache", &["."][..], 3600, 1800),
        ("cache 30", &["."], 30, 30),
        ("cache 30 a b", &["a", "b"], 30, 30),
        ("cache 10.in-addr.arpa", &["10.in-addr.arpa"], 3600, 1800),
    ] {
        let it = pick(text);
        assert_eq!((it.zones, it.servfail), (zones(cached), seconds(5.0)), "{text}");
        assert_eq!([it.success, it.denial].map(limits), [(9984, success, 5), (9984, denial, 5)]);
    }
    #[rustfmt::skip]
    check_options("cache", pick, &[
        ("success 100", |it| it.success.capacity = 100),
        ("denial 9984 5", |it| it.denial.max_ttl = 5),
        ("success 9984 60 0", |it| (it.success.max_ttl, it.success.min_ttl) = (60, 0)),
        ("prefetch 2", |it| it.prefetch = Some(Prefetch { amount: 2, gap: seconds(60.0), percent: 10 })),
        ("prefetch 2 5s 50%", |it| it.prefetch = Some(Prefetch { amount: 2, gap: seconds(5.0), percent: 50 })),
        ("serve_stale", |it| it.serve_stale = Some(stale(3600.0, Refresh::Immediate))),
        ("serve_stale verify", |it| it.serve_stale = Some(stale(3600.0, verify(0.9)))),
        ("serve_stale 9s immediate", |it| it.serve_stale = Some(stale(9.0, Refresh::Immediate))),
        ("serve_stale 9s VERIFY 0", |it| it.serve_stale = Some(stale(9.0, Refresh::Verify { timeout: None }))),
        ("serve_stale 9s Immediate 30s", |it| it.serve_stale = Some(ServeStale { ttl: 30, ..stale(9.0, Refresh::Immediate) })),
        ("serve_stale 9s verify 100ms 5s 1m", |it| it.serve_stale = Some(ServeStale { ttl: 5, recheck: Some(seconds(60.0)), ..stale(9.0, verify(0.1)) })),
        ("serve_stale 9s\nserve_stale_policy PREFER_POSITIVE", |it| (it.serve_stale, it.prefer_positive) = (Some(stale(9.0, Refresh::Immediate)), true)),
        ("denial 0", |it| it.denial.capacity = 1024),
        ("prefetch 0", |_| {}),
        ("servfail 0", |it| it.servfail = Duration::ZERO),
        ("disable success", |it| it.success.disabled = Zones::everything()),
        ("disable denial a", |it| it.denial.disabled = zones(&["a"])),
        ("keepttl", |it| it.keep_ttl = true),
    ]);
}

#[test]
fn errors() {
    assert_errors(&[
        ("cache{", "`{` needs a space before it"),
        ("cache 0", "`0` is not a number from 1"),
        ("cache -1", "`-1` is not a number"),
        ("cache 30s", "`30s` is not a number"),
        ("cache { serve_stale_policy prefer_positive }", "needs `serve_stale`"),
    ]);
    assert_option_errors(
        "cache",
        &[
            ("sucess 1", "did you mean `success`?"),
            ("success", "is written `success CAPACITY [MAX_TTL [MIN_TTL]]`"),
            ("denial 10 0", "`0` is not a number from 1"),
            ("denial 10 5 6", "`6` is not a number from 0 to 5"),
            ("prefetch", "is written `prefetch AMOUNT"),
            ("prefetch 1 1m 10", "is written `prefetch AMOUNT"),
            ("prefetch 1 1m 91%", "from 10 to 90"),
            ("serve_stale 1h soon", "[immediate|verify]"),
            ("serve_stale -1h", "is not a duration"),
            ("servfail 6m", "5m at most"),
            ("disable all", "is written `disable success|denial [ZONES...]`"),
            ("keepttl yes", "takes no arguments"),
            ("keepttl { x }", "`keepttl` has no options"),
            ("success -1", "from 0 to 1000000"),
            ("serve_stale 1h immediate 1.5s", "a whole number of seconds"),
            ("serve_stale 1h immediate 1s 6m", "5m at most"),
            ("serve_stale 1h immediate 1s 1s 1s", "is written `serve_stale"),
            ("serve_stale_policy newest", "is written `serve_stale_policy prefer_positive`"),
        ],
    );
}
