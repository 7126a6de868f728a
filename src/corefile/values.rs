//! The kinds of value that directives take.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use jiff::SignedDuration;

use super::{Node, Problem};
use crate::pattern::{self, Pattern, PatternError};
use crate::wire::Name;

/// Keeps all later arithmetic on durations from overflowing.
const MAX_DURATION: Duration = Duration::from_secs(366 * 24 * 3600);

/// As in CoreDNS.
const MAX_PATTERN_LENGTH: usize = 10_000;

impl Node {
    pub fn pattern(&self, text: &str) -> Result<Pattern, Problem> {
        if text.len() > MAX_PATTERN_LENGTH {
            let limit = format!("a regular expression may have {MAX_PATTERN_LENGTH} bytes at most");
            return Err(self.error(limit));
        }
        self.count_pattern_memory(0)?;
        let pattern = Pattern::new(text);
        self.count_pattern_memory(match &pattern {
            // A search takes about as much again for each group.
            Ok(pattern) => pattern.compiled_size() * pattern.group_count(),
            // Charged too, so that a Corefile cannot make the server compile oversized patterns without end.
            Err(PatternError::TooLarge) => pattern::MAX_COMPILED_SIZE,
            Err(_) => 0,
        })?;
        pattern
            .map_err(|error| self.error(format!("`{text}` is not a regular expression: {error}")))
    }

    /// The only argument, as where to serve HTTP.
    pub fn http_address(&self, default: &str) -> Result<SocketAddr, Problem> {
        listen_address(self.optional("[ADDRESS]")?.unwrap_or(default)).map_err(|it| self.error(it))
    }

    pub fn value<T: FromStr<Err: Display>>(&self, text: &str, what: &str) -> Result<T, Problem> {
        text.parse().map_err(|error| self.error(format!("`{text}` is not {what}: {error}")))
    }

    pub fn values<T: FromStr<Err: Display>>(
        &self,
        texts: &[&str],
        what: &str,
    ) -> Result<Vec<T>, Problem> {
        texts.iter().map(|text| self.value(text, what)).collect()
    }

    pub fn domain(&self, text: &str) -> Result<Name, Problem> {
        self.value(text, "a name")
    }

    pub fn number<T: FromStr + PartialOrd + Display>(
        &self,
        text: &str,
        range: RangeInclusive<T>,
    ) -> Result<T, Problem> {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| {
            self.error(format!(
                "`{text}` is not a number from {} to {}",
                range.start(),
                range.end()
            ))
        })
    }

    pub fn duration(&self, text: &str) -> Result<Duration, Problem> {
        go_duration(text).ok_or_else(|| {
            self.error(format!(
                "`{text}` is not a duration such as 500ms, 5s or 1h30m, up to a year"
            ))
        })
    }

    /// The only argument, for an option that 0 turns off.
    pub fn duration_unless_zero(&self) -> Result<Option<Duration>, Problem> {
        Ok(Some(self.duration(self.single("DURATION")?)?).filter(|duration| !duration.is_zero()))
    }

    pub fn positive_duration(&self, text: &str) -> Result<Duration, Problem> {
        let duration = self.duration(text)?;
        if duration < Duration::from_millis(1) {
            Err(self.error("the duration must be at least 1ms"))
        } else {
            Ok(duration)
        }
    }
}

/// Go's syntax, which CoreDNS uses: `1h30m`, `.5s`, `0`. jiff reads only the units, since it wants
/// them in order, a fraction only on the last, and digits on both sides of a point.
pub fn go_duration(text: &str) -> Option<Duration> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let numbers = text.split(|c| !is_numeric(c)).filter(|it| !it.is_empty());
    let mut units = text.strip_prefix(is_numeric)?.split(is_numeric).filter(|it| !it.is_empty());
    let seconds = numbers.map(|number| {
        let unit = units.next().or((text == "0").then_some("s"));
        let unit = unit.filter(|unit| unit.chars().all(|c| "hmsuµn".contains(c)))?;
        let unit: SignedDuration = format!("1{unit}").parse().ok()?;
        Some(number.parse::<f64>().ok()? * unit.as_secs_f64())
    });
    let duration = Duration::try_from_secs_f64(seconds.sum::<Option<f64>>()?).ok()?;
    Some(duration).filter(|duration| *duration <= MAX_DURATION)
}

/// Parses `IP:PORT`, `localhost:PORT`, or `:PORT` for every address. No other name is looked up, since this server may
/// be the resolver.
pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let with_port = |ip: IpAddr, port: &str| Some(SocketAddr::new(ip, port.parse().ok()?));
    let address = match text.split_once(':') {
        Some(("", port)) => with_port(Ipv6Addr::UNSPECIFIED.into(), port),
        Some(("localhost", port)) => with_port(Ipv4Addr::LOCALHOST.into(), port),
        _ => text.parse().ok(),
    };
    let address = address.filter(|address| address.port() != 0);
    address.ok_or_else(|| {
        format!("`{text}` is not an address such as 127.0.0.1:1053, [::1]:1053 or :1053")
    })
}

/// Whether sockets at the two addresses would compete for the same packets.
pub fn overlap(a: SocketAddr, b: SocketAddr) -> bool {
    a.port() == b.port() && (a.ip() == b.ip() || a.ip().is_unspecified() || b.ip().is_unspecified())
}

/// Whether a packet that is sent to `destination` is sure to come to a socket at `listener`.
pub fn reaches(destination: SocketAddr, listener: SocketAddr) -> bool {
    let (to, at) = (destination.ip(), listener.ip());
    destination.port() == listener.port() && (to == at || at.is_unspecified() && to.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_in_go() {
        for (text, microseconds) in [
            ("0", 0),
            ("1h30m", 5_400_000_000),
            ("30m1h", 5_400_000_000),
            ("1.5m1s1s", 92_000_000),
            (".5s", 500_000),
            ("5.ms", 5000),
            ("1us2µs3000ns", 6),
        ] {
            assert_eq!(go_duration(text), Some(Duration::from_micros(microseconds)), "{text}");
        }
        for text in
            ["", "s", ".s", "5", "1h30", "-1s", "1s ago", "1d", "5min", "1..5s", "9000h", "1,5s"]
        {
            assert_eq!(go_duration(text), None, "{text}");
        }
    }
}
