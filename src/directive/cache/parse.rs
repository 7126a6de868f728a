//! The arguments and options of `cache`.

use std::time::Duration;

use crate::cache::{CacheSettings, Prefetch, Refresh, ServeStale, StoreSettings};
use crate::corefile::{Node, Problem, Problems, Zones};
use crate::wire::MAX_TTL;

const OPTIONS: &[&str] = &[
    "success",
    "denial",
    "prefetch",
    "serve_stale",
    "serve_stale_policy",
    "servfail",
    "disable",
    "keepttl",
];
const MAX_CAPACITY: usize = 1_000_000;
/// The capacity that CoreDNS uses when it is given 0.
const ZERO_CAPACITY: usize = 1024;
/// RFC 2308 section 7.1, and RFC 8767 section 5.
const MAX_FAILURE_MEMORY: Duration = Duration::from_secs(300);
/// RFC 8767 suggests 1.8 s for clients that wait 2 s, but some resolvers in pods wait only 1 s.
const VERIFY_TIMEOUT: Duration = Duration::from_millis(900);

pub(super) fn settings(node: &Node, block_zones: &Zones, problems: &mut Problems) -> CacheSettings {
    let arguments = node.arguments();
    let is_ttl = |word: &str| {
        word.trim_start_matches('-').starts_with(|c: char| c.is_ascii_digit())
            && !word.contains(['.', '/'])
    };
    let (ttl, zones) = match arguments.split_first() {
        Some((ttl, zones)) if is_ttl(ttl) => (problems.keep(node.number(ttl, 1..=MAX_TTL)), zones),
        _ => (None, &arguments[..]),
    };
    let store = |max_ttl| StoreSettings {
        capacity: 9984,
        max_ttl: ttl.unwrap_or(max_ttl),
        min_ttl: 5,
        disabled: Zones::default(),
    };
    let mut cache = CacheSettings {
        zones: problems.keep(Zones::parse(node, zones, block_zones)).unwrap_or_default(),
        success: store(3600),
        denial: store(1800),
        prefetch: None,
        serve_stale: None,
        prefer_positive: false,
        servfail: Duration::from_secs(5),
        keep_ttl: false,
    };
    node.each_option(problems, |option| apply(&mut cache, node, option));
    let has = |name| node.children().iter().any(|option| option.name() == name);
    if cache.prefer_positive && !has("serve_stale") {
        problems.add(node.error("`serve_stale_policy` needs `serve_stale`"));
    }
    cache
}

fn apply(cache: &mut CacheSettings, node: &Node, option: &Node) -> Result<(), Problem> {
    match option.name() {
        "success" => resize(&mut cache.success, option)?,
        "denial" => resize(&mut cache.denial, option)?,
        "prefetch" => cache.prefetch = prefetch(option)?,
        "serve_stale" => cache.serve_stale = Some(serve_stale(option)?),
        "serve_stale_policy" => match option.arguments()[..] {
            [policy] if policy.eq_ignore_ascii_case("prefer_positive") => {
                cache.prefer_positive = true
            }
            _ => return Err(option.usage("prefer_positive")),
        },
        "servfail" => cache.servfail = failure_memory(option, option.single("DURATION")?)?,
        "disable" => {
            let (store, zones) = match &option.arguments()[..] {
                ["success", zones @ ..] => (&mut cache.success, zones.to_vec()),
                ["denial", zones @ ..] => (&mut cache.denial, zones.to_vec()),
                _ => return Err(option.usage("success|denial [ZONES...]")),
            };
            store.disabled.add(Zones::parse(option, &zones, &Zones::everything())?);
        }
        "keepttl" => cache.keep_ttl = option.flag()?,
        _ => return Err(node.unknown_option(option, OPTIONS)),
    }
    Ok(())
}

fn failure_memory(option: &Node, text: &str) -> Result<Duration, Problem> {
    let duration = Some(option.duration(text)?).filter(|it| *it <= MAX_FAILURE_MEMORY);
    duration.ok_or_else(|| option.error("a failure may be cached for 5m at most"))
}

fn resize(store: &mut StoreSettings, option: &Node) -> Result<(), Problem> {
    let arguments = option.arguments();
    if !(1..=3).contains(&arguments.len()) {
        return Err(option.usage("CAPACITY [MAX_TTL [MIN_TTL]]"));
    }
    store.capacity = match option.number(arguments[0], 0..=MAX_CAPACITY)? {
        0 => ZERO_CAPACITY,
        capacity => capacity,
    };
    if let Some(text) = arguments.get(1) {
        store.max_ttl = option.number(text, 1..=MAX_TTL)?;
    }
    if let Some(text) = arguments.get(2) {
        store.min_ttl = option.number(text, 0..=store.max_ttl)?;
    }
    Ok(())
}

/// Parses `prefetch`. An amount of 0 turns it off.
fn prefetch(option: &Node) -> Result<Option<Prefetch>, Problem> {
    let usage = || option.usage("AMOUNT [DURATION [PERCENT%]]");
    let (amount, gap, percent) = match option.arguments()[..] {
        [amount] => (amount, "1m", "10%"),
        [amount, gap] => (amount, gap, "10%"),
        [amount, gap, percent] => (amount, gap, percent),
        _ => return Err(usage()),
    };
    let prefetch = Prefetch {
        amount: option.number(amount, 0..=1_000_000)?,
        gap: option.duration(gap)?,
        percent: option.number(percent.strip_suffix('%').ok_or_else(usage)?, 10..=90)?,
    };
    Ok((prefetch.amount > 0).then_some(prefetch))
}

fn serve_stale(option: &Node) -> Result<ServeStale, Problem> {
    let usage =
        || option.usage("[DURATION] [immediate|verify] [TIMEOUT, with verify] [TTL [RECHECK]]");
    let words: Vec<_> = option.arguments().iter().map(|word| word.to_lowercase()).collect();
    let mut words = words.iter().map(String::as_str).peekable();
    let window = words.next_if(|word| !matches!(*word, "immediate" | "verify")).unwrap_or("1h");
    let refresh = match words.next() {
        None | Some("immediate") => Refresh::Immediate,
        Some("verify") => {
            let timeout = words.next().map_or(Ok(VERIFY_TIMEOUT), |text| option.duration(text))?;
            Refresh::Verify { timeout: (!timeout.is_zero()).then_some(timeout) }
        }
        Some(_) => return Err(usage()),
    };
    let ttl = option.duration(words.next().unwrap_or("0"))?;
    if ttl.subsec_nanos() != 0 {
        return Err(option.error("the TTL must be a whole number of seconds"));
    }
    let recheck = words.next().map(|text| failure_memory(option, text)).transpose()?;
    if words.next().is_some() {
        return Err(usage());
    }
    Ok(ServeStale { window: option.duration(window)?, refresh, ttl: ttl.as_secs() as u32, recheck })
}
