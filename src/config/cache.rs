//! The `cache` directive.

use std::time::Duration;

use super::syntax::Node;
use super::{Problem, Problems, Zones};

const OPTIONS: &[&str] =
    &["success", "denial", "prefetch", "serve_stale", "servfail", "disable", "keepttl"];
const MAX_CAPACITY: usize = 1_000_000;
const MAX_TTL: u32 = i32::MAX as u32;
/// RFC 2308 section 7.1.
const MAX_SERVFAIL: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, PartialEq)]
pub struct CacheSettings {
    pub zones: Zones,
    pub success: StoreSettings,
    pub denial: StoreSettings,
    pub prefetch: Option<Prefetch>,
    pub serve_stale: Option<ServeStale>,
    pub servfail: Duration,
    pub keep_ttl: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct StoreSettings {
    pub capacity: usize,
    pub max_ttl: u32,
    pub min_ttl: u32,
    pub disabled: Zones,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Prefetch {
    /// This many queries, with no pause as long as `gap`, make an entry popular.
    pub amount: u32,
    pub gap: Duration,
    /// The share of its TTL that is left when a popular entry is fetched again.
    pub percent: u32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ServeStale {
    pub window: Duration,
    /// Ask the upstream first, and use the stale answer only if that fails.
    pub verify: bool,
}

impl CacheSettings {
    pub(super) fn parse(
        node: &Node,
        block_zones: &Zones,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        let arguments = node.arguments();
        let is_ttl = |word: &str| {
            word.trim_start_matches('-').starts_with(|c: char| c.is_ascii_digit())
                && !word.contains(['.', '/'])
        };
        let (ttl, zones) = match arguments.split_first() {
            Some((ttl, zones)) if is_ttl(ttl) => {
                (problems.keep(node.number(ttl, 1..=MAX_TTL)), zones)
            }
            _ => (None, &arguments[..]),
        };
        let store = |max_ttl| StoreSettings {
            capacity: 9984,
            max_ttl: ttl.unwrap_or(max_ttl),
            min_ttl: 5,
            disabled: Zones::default(),
        };
        let mut cache = Self {
            zones: problems.keep(Zones::parse(node, zones, block_zones)).unwrap_or_default(),
            success: store(3600),
            denial: store(1800),
            prefetch: None,
            serve_stale: None,
            servfail: Duration::from_secs(5),
            keep_ttl: false,
        };
        node.each_option(problems, |option| cache.apply(node, option));
        Ok(cache)
    }

    fn apply(&mut self, node: &Node, option: &Node) -> Result<(), Problem> {
        match option.name() {
            "success" => self.success.resize(option)?,
            "denial" => self.denial.resize(option)?,
            "prefetch" => self.prefetch = Some(Prefetch::parse(option)?),
            "serve_stale" => self.serve_stale = Some(ServeStale::parse(option)?),
            "servfail" => {
                self.servfail = option.duration(option.single("DURATION")?)?;
                if self.servfail > MAX_SERVFAIL {
                    return Err(option.error("a failure may be cached for 5m at most"));
                }
            }
            "disable" => {
                let arguments = option.arguments();
                let store = match arguments.first() {
                    Some(&"success") => &mut self.success,
                    Some(&"denial") => &mut self.denial,
                    _ => return Err(option.usage("success|denial [ZONES...]")),
                };
                store
                    .disabled
                    .0
                    .extend(Zones::parse(option, &arguments[1..], &Zones::everything())?.0);
            }
            "keepttl" => self.keep_ttl = option.flag()?,
            _ => return Err(node.unknown_option(option, OPTIONS)),
        }
        Ok(())
    }
}

impl StoreSettings {
    fn resize(&mut self, option: &Node) -> Result<(), Problem> {
        let arguments = option.arguments();
        if !(1..=3).contains(&arguments.len()) {
            return Err(option.usage("CAPACITY [MAX_TTL [MIN_TTL]]"));
        }
        self.capacity = option.number(arguments[0], 1..=MAX_CAPACITY)?;
        if let Some(text) = arguments.get(1) {
            self.max_ttl = option.number(text, 1..=MAX_TTL)?;
        }
        if let Some(text) = arguments.get(2) {
            self.min_ttl = option.number(text, 0..=self.max_ttl)?;
        }
        Ok(())
    }
}

impl Prefetch {
    fn parse(option: &Node) -> Result<Self, Problem> {
        let usage = || option.usage("AMOUNT [DURATION [PERCENT%]]");
        let (amount, gap, percent) = match option.arguments()[..] {
            [amount] => (amount, "1m", "10%"),
            [amount, gap] => (amount, gap, "10%"),
            [amount, gap, percent] => (amount, gap, percent),
            _ => return Err(usage()),
        };
        Ok(Self {
            amount: option.number(amount, 1..=1_000_000)?,
            gap: option.positive_duration(gap)?,
            percent: option.number(percent.strip_suffix('%').ok_or_else(usage)?, 10..=90)?,
        })
    }
}

impl ServeStale {
    fn parse(option: &Node) -> Result<Self, Problem> {
        let (window, mode) = match option.arguments()[..] {
            [] => ("1h", "immediate"),
            [mode @ ("immediate" | "verify")] => ("1h", mode),
            [window] => (window, "immediate"),
            [window, mode @ ("immediate" | "verify")] => (window, mode),
            _ => return Err(option.usage("[DURATION] [immediate|verify]")),
        };
        Ok(Self { window: option.duration(window)?, verify: mode == "verify" })
    }
}
