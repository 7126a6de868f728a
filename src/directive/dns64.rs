//! `dns64`: makes IPv6 addresses of IPv4 ones, for clients behind NAT64 (RFC 6147).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::Ipv6Net;

use super::{BlockSettings, Directive, Startup};
use crate::chain::{Driver, Handler, PerRoute, Reply, Role, Step};
use crate::corefile::{Located, Node, Problem, Problems};
use crate::metrics::{Counter, Series};
use crate::wire::{Flags, Lookup, Name, NameRef, Rcode, RecordType, ResourceRecord, Sections};

const OPTIONS: &[&str] = &["prefix", "translate_all", "allow_ipv4"];
/// RFC 6052 section 2.1.
const WELL_KNOWN_PREFIX: Ipv6Net =
    Ipv6Net::new_assert(Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0), 96);
/// The TTL cap when the negative answer for AAAA has no SOA (RFC 6147 section 5.1.7).
const DEFAULT_MAX_TTL: u32 = 600;
const TRANSLATED: &str = "coredns_dns64_requests_translated_total";

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct Dns64 {
    prefix: Option<Ipv6Net>,
    /// Whether to synthesize AAAA records even for names that have real ones.
    translate_all: bool,
    allow_ipv4: bool,
}

impl Directive for Dns64 {
    const NAME: &'static str = "dns64";
    const REPEATS: bool = true;

    fn parse(node: &Node, _: &mut BlockSettings, problems: &mut Problems) -> Result<Self, Problem> {
        let mut it = Self::default();
        node.each_option(problems, |option| {
            match option.name() {
                "prefix" => it.prefix = Some(prefix(option, option.single("PREFIX")?)?),
                "translate_all" => it.translate_all = option.flag()?,
                "allow_ipv4" => it.allow_ipv4 = option.flag()?,
                _ => return Err(node.unknown_option(option, OPTIONS)),
            }
            Ok(())
        });
        let argument = node.optional("[PREFIX]")?.map(|text| prefix(node, text)).transpose()?;
        Ok(Self { prefix: it.prefix.or(argument), ..it })
    }

    /// Several lines add up, as in CoreDNS.
    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        let counters = startup.server_counters(|server| {
            Counter::new([Series::new(TRANSLATED, &[("server", server)])])
        });
        startup.add_handler(Translator {
            prefix: all.iter().rev().find_map(|it| it.prefix).unwrap_or(WELL_KNOWN_PREFIX),
            translate_all: all.iter().any(|it| it.translate_all),
            allow_ipv4: all.iter().any(|it| it.allow_ipv4),
            counters,
        });
        Ok(())
    }
}

fn prefix(node: &Node, text: &str) -> Result<Ipv6Net, Problem> {
    let prefix: Ipv6Net = node.value(text, "an IPv6 prefix such as 64:ff9b::/96")?;
    match prefix.prefix_len() {
        length @ 32..=96 if length % 8 == 0 => Ok(prefix.trunc()),
        _ => Err(node.error("the prefix must have from 32 to 96 bits, in whole bytes")),
    }
}

/// RFC 6052 section 2.2: the address follows the prefix, but leaves out byte 8.
fn embed(prefix: Ipv6Net, address: Ipv4Addr) -> Ipv6Addr {
    let mut bytes = prefix.network().octets();
    places(prefix).zip(address.octets()).for_each(|(place, byte)| bytes[place] = byte);
    bytes.into()
}

fn places(prefix: Ipv6Net) -> impl Iterator<Item = usize> {
    (usize::from(prefix.prefix_len() / 8)..).filter(|place| *place != 8)
}

/// The IPv4 address that is embedded in the IPv6 address whose reverse name is `name`.
fn embedded(prefix: Ipv6Net, name: NameRef<'_>) -> Option<Ipv4Addr> {
    let digits: Vec<_> = name.labels().take(32).flatten().map(|&digit| char::from(digit)).collect();
    let bytes =
        u128::from_str_radix(&String::from_iter(digits.iter().rev()), 16).ok()?.to_be_bytes();
    let octets: Vec<_> = places(prefix).take(4).map(|place| bytes[place]).collect();
    let address = <[u8; 4]>::try_from(octets).ok()?.into();
    (Name::reverse(embed(prefix, address).into()).view() == name).then_some(address)
}

/// Answers a PTR query with a CNAME to the IPv4 reverse name (RFC 6147 section 5.3.1). If that name has no PTR record,
/// the original lookup goes on unchanged.
fn alias_to_reverse_name(address: Ipv4Addr, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
    let target = Name::reverse(address.into());
    let step = driver.ask(&Lookup { name: target.view(), ..*lookup });
    driver.then(lookup, step, move |mut reply, lookup, driver| {
        if !reply.answer().has_type(RecordType::PTR) {
            return driver.next(lookup);
        }
        let mut answer = reply.sections(target.view()).answer;
        let (ttl, data) = (answer[0].ttl, target.view().wire().into());
        answer.insert(0, ResourceRecord::new(lookup.name, RecordType::CNAME, ttl, data));
        (reply.flags, reply.is_relayed, reply.plugin) =
            (reply.flags & Flags::TC, false, driver.plugin);
        Step::Reply(reply.with_sections(lookup.name, Sections { answer, ..Sections::default() }))
    })
}

/// An address such as `::ffff:192.0.2.1` is of no use to a client without IPv4 (RFC 6147 section 5.1.4).
fn without_mapped_addresses(mut reply: Reply, name: NameRef<'_>) -> Reply {
    let mapped_prefix = &Ipv4Addr::UNSPECIFIED.to_ipv6_mapped().octets()[..12];
    // Most replies need not be taken apart.
    if !reply.answer().records.windows(12).any(|bytes| bytes == mapped_prefix) {
        return reply;
    }
    let mut sections = reply.sections(name);
    sections
        .answer
        .retain(|it| it.record_type != RecordType::AAAA || !it.data.starts_with(mapped_prefix));
    reply.flags = reply.flags.without(Flags::AD);
    reply.with_sections(name, sections)
}

struct Translator {
    prefix: Ipv6Net,
    translate_all: bool,
    allow_ipv4: bool,
    counters: PerRoute<Counter>,
}

impl Handler for Translator {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        // A validating client would reject synthesized records as forged (RFC 6147 section 5.5).
        let validates = lookup.dnssec_ok() && lookup.flags.has(Flags::CD);
        if validates || !matches!(lookup.record_type, RecordType::AAAA | RecordType::PTR) {
            return driver.next(lookup);
        }
        if !self.allow_ipv4 && driver.arrival.client_ip().is_ipv4() {
            driver.explain(|trace| trace.note("`dns64` acts only for clients on IPv6"));
            return driver.next(lookup);
        }
        let Self { prefix, translate_all, .. } = *self;
        if lookup.record_type == RecordType::PTR {
            return match embedded(prefix, lookup.name) {
                Some(address) => alias_to_reverse_name(address, lookup, driver),
                None => driver.next(lookup),
            };
        }
        let step = driver.then(lookup, driver.next(lookup), |reply, lookup, _| {
            Step::Reply(without_mapped_addresses(reply, lookup.name))
        });
        let step = match step {
            Step::Reply(reply) if !needs_translation(&reply, translate_all) => {
                return Step::Reply(reply);
            }
            step => step,
        };
        driver.explain(|trace| {
            let unless = if translate_all { "" } else { ", if the name has no IPv6 address" };
            trace.note(format!("`dns64` puts the name's IPv4 addresses under {prefix}{unless}"));
        });
        let counter = driver.counters(&self.counters).cloned();
        driver.then(lookup, step, move |denial, lookup, driver| {
            if !needs_translation(&denial, translate_all) {
                return Step::Reply(denial);
            }
            counter.inspect(Counter::increment);
            let authority = denial.sections(lookup.name).authority;
            let soa = authority.iter().find(|record| record.record_type == RecordType::SOA);
            let max_ttl = soa.map_or(DEFAULT_MAX_TTL, |soa| soa.ttl);
            let (name, plugin) = (lookup.name.to_name(), driver.plugin);
            driver.ask(&Lookup { record_type: RecordType::A, ..*lookup }).map(move |mut reply| {
                reply.plugin = plugin;
                translate(reply, name.view(), prefix, max_ttl)
            })
        })
    }

    fn role(&self) -> Role {
        Role::Edits
    }

    fn depends_on_client(&self) -> bool {
        !self.allow_ipv4
    }
}

/// An upstream's error counts as no AAAA records (RFC 6147 section 5.1.2). But if no upstream replied at all, an A
/// query would fail too.
fn needs_translation(reply: &Reply, translate_all: bool) -> bool {
    let answer = reply.answer();
    let is_own_error = !reply.is_relayed && answer.rcode == Rcode::SERVFAIL;
    let is_final = answer.rcode == Rcode::NXDOMAIN || is_own_error || answer.is_cut();
    !is_final && (translate_all || !answer.has_type(RecordType::AAAA))
}

/// Turns the reply for A into one for AAAA. Errors stay errors (RFC 6147 section 5.1.6).
fn translate(mut reply: Reply, name: NameRef<'_>, prefix: Ipv6Net, max_ttl: u32) -> Reply {
    let mut sections = reply.sections(name);
    // The signatures would no longer match the records.
    sections.answer.retain(|record| record.record_type != RecordType::RRSIG);
    for record in &mut sections.answer {
        if let Some(IpAddr::V4(address)) = record.address() {
            let (ttl, address) = (record.ttl.min(max_ttl), embed(prefix, address).into());
            *record = ResourceRecord::for_address(record.owner.view(), ttl, address);
        }
    }
    // The AAAA query did not get NXDOMAIN, and clients may apply an NXDOMAIN to every type.
    if reply.rcode == Rcode::NXDOMAIN {
        reply.rcode = Rcode::NOERROR;
    }
    (reply.flags, reply.is_relayed) = (reply.flags & Flags::TC, false);
    reply.with_sections(name, sections)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    /// The table of RFC 6052 section 2.4.
    #[test]
    fn addresses_follow_the_prefix_around_byte_8() {
        for (prefix, expected) in [
            ("2001:db8::/32", "2001:db8:c000:221::"),
            ("2001:db8:100::/40", "2001:db8:1c0:2:21::"),
            ("2001:db8:122::/48", "2001:db8:122:c000:2:2100::"),
            ("2001:db8:122:300::/56", "2001:db8:122:3c0:0:221::"),
            ("2001:db8:122:344::/64", "2001:db8:122:344:c0:2:2100:0"),
            ("2001:db8:122:344::/96", "2001:db8:122:344::c000:221"),
        ] {
            let prefix = parsed::<Dns64>(&format!("dns64 {prefix}")).prefix.unwrap();
            assert_eq!(embed(prefix, [192, 0, 2, 33].into()).to_string(), expected);
        }
    }

    #[test]
    fn options() {
        #[rustfmt::skip]
        check_options("dns64", parsed::<Dns64>, &[
            ("prefix 2001:db8::1/96", |it| it.prefix = "2001:db8::/96".parse().ok()),
            ("translate_all", |it| it.translate_all = true),
            ("allow_ipv4", |it| it.allow_ipv4 = true),
        ]);
    }

    #[test]
    fn errors() {
        assert_errors(&[
            ("dns64 192.0.2.0/32", "is not an IPv6 prefix"),
            ("dns64 64:ff9b::/95", "from 32 to 96 bits, in whole bytes"),
            ("dns64 64:ff9b::/104", "from 32 to 96 bits"),
            ("dns64 a b", "is written `dns64 [PREFIX]`"),
        ]);
        assert_option_errors(
            "dns64",
            &[("prefix", "`prefix PREFIX`"), ("allow_ip4", "did you mean `allow_ipv4`?")],
        );
    }
}
