//! `acl`: refuses, filters or drops queries by their client and type.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{BlockSettings, Directive, Startup};
use crate::chain::{Driver, Handler, PerRoute, Resolution, Role, Step};
use crate::corefile::{Located, Node, Problem, Problems, Zones};
use crate::metrics::{Counter, RouteLabels, Series};
use crate::wire::{Answer, Lookup, Rcode, RecordType};

// Extended errors (RFC 8914), as encoded EDNS options.
const BLOCKED: &[u8] = &[0, 15, 0, 2, 0, 15];
const FILTERED: &[u8] = &[0, 15, 0, 2, 0, 17];

#[derive(Debug, Clone, PartialEq)]
pub struct Acl {
    zones: Zones,
    policies: Vec<Policy>,
}

#[derive(Debug, Clone, PartialEq)]
struct Policy {
    action: Action,
    /// Absent for every type.
    types: Option<Vec<RecordType>>,
    /// Absent for every client.
    networks: Option<Vec<IpNet>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Action {
    Allow,
    Block,
    Filter,
    Drop,
}

impl Directive for Acl {
    const NAME: &'static str = "acl";
    const REPEATS: bool = true;
    const ANSWERS: bool = true;

    fn parse(
        node: &Node,
        block: &mut BlockSettings,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        let mut policies = Vec::new();
        node.each_option(problems, |option| {
            policies.push(Policy::parse(node, option)?);
            Ok(())
        });
        Ok(Self { zones: Zones::parse(node, &node.arguments(), &block.zones)?, policies })
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        let acls = all.iter().map(|acl| acl.value.clone()).collect();
        startup.add_handler(AccessControl { acls, counters: startup.counters(counters) });
        Ok(())
    }
}

impl Policy {
    fn matches(&self, record_type: RecordType, client: IpAddr) -> bool {
        self.types.as_ref().is_none_or(|types| types.contains(&record_type))
            && self
                .networks
                .as_ref()
                .is_none_or(|networks| networks.iter().any(|network| network.contains(&client)))
    }

    fn parse(node: &Node, option: &Node) -> Result<Self, Problem> {
        let action = match &*option.name().to_ascii_lowercase() {
            "allow" => Action::Allow,
            "block" => Action::Block,
            "filter" => Action::Filter,
            "drop" => Action::Drop,
            _ => return Err(node.unknown_option(option, &["allow", "block", "filter", "drop"])),
        };
        let mut policy = Self { action, types: None, networks: None };
        let keyword = |word| ["type", "net"].into_iter().find(|it| it.eq_ignore_ascii_case(word));
        let words: Vec<_> =
            option.arguments().into_iter().map(|it| keyword(it).unwrap_or(it)).collect();
        let (mut has_any_type, mut has_any_network) = (false, false);
        for section in words.chunk_by(|_, next| !matches!(*next, "type" | "net")) {
            match section {
                ["type", types @ ..] if types.contains(&"*") => has_any_type = true,
                ["net", networks @ ..] if networks.contains(&"*") => has_any_network = true,
                ["type", types @ ..] if !types.is_empty() => {
                    policy
                        .types
                        .get_or_insert_default()
                        .extend(option.values::<RecordType>(types, "a record type")?);
                }
                ["net", networks @ ..] if !networks.is_empty() => {
                    for text in networks {
                        let single = text.parse::<IpAddr>().map(IpNet::from);
                        let network =
                            single.or_else(|_| option.value(text, "an address or a CIDR"))?;
                        policy.networks.get_or_insert_default().push(network);
                    }
                }
                _ => return Err(option.usage("[type TYPE...] [net CIDR...]")),
            }
        }
        policy.types.take_if(|_| has_any_type);
        policy.networks.take_if(|_| has_any_network);
        Ok(policy)
    }
}

struct AccessControl {
    acls: Vec<Acl>,
    counters: PerRoute<[Counter; 4]>,
}

impl Handler for AccessControl {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        let client = driver.arrival.client_ip();
        let acls = self.acls.iter().filter(|acl| acl.zones.contains(lookup.name));
        let mut policies = acls.flat_map(|acl| &acl.policies);
        let policy = policies.find(|policy| policy.matches(lookup.record_type, client));
        let action = policy.map_or(Action::Allow, |policy| policy.action);
        if let Some(counters) = driver.counters(&self.counters) {
            counters[action as usize].increment();
        }
        let deny = |rcode, options| driver.reply(Answer { options, ..Answer::empty(rcode) });
        let (verb, step) = match action {
            Action::Allow => return driver.next(lookup),
            Action::Block => ("blocks", deny(Rcode::REFUSED, BLOCKED)),
            Action::Filter => ("filters", deny(Rcode::NOERROR, FILTERED)),
            Action::Drop => ("drops", Step::Drop),
        };
        driver.explain(|trace| {
            trace.conclude(Resolution::Refused, format!("`acl` {verb} this query from {client}"));
        });
        step
    }

    fn role(&self) -> Role {
        Role::Decides(self.acls.iter().flat_map(|acl| acl.zones.iter()).cloned().collect())
    }

    fn depends_on_client(&self) -> bool {
        self.acls.iter().flat_map(|acl| &acl.policies).any(|policy| policy.networks.is_some())
    }

    fn sees_unusual_lookups(&self) -> bool {
        true
    }
}

/// In the order of [`Action`].
fn counters(route: &RouteLabels) -> [Counter; 4] {
    [
        Series::new(
            "coredns_acl_allowed_requests_total",
            &[("server", &route.server), ("view", "")],
        ),
        Series::new("coredns_acl_blocked_requests_total", &route.all()),
        Series::new("coredns_acl_filtered_requests_total", &route.all()),
        Series::new("coredns_acl_dropped_requests_total", &route.all()),
    ]
    .map(|series| Counter::new([series]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn a_star_in_any_section_matches_everything() {
        let block = block("acl {\nblock type A type * net * net 192.0.2.1\n}");
        assert!(
            block.all::<Acl>()[0].policies[0].matches(RecordType::AAAA, "::1".parse().unwrap())
        );
    }

    #[test]
    fn options() {
        let a = |it: &str| it.parse::<std::net::IpAddr>().unwrap();
        let block = block(
            "acl a {\nallow net 192.0.2.1 2001:db8::/32 type a MX\nBLOCK Type * NET *\nfilter\ndrop\n}\nacl",
        );
        let acls = block.all::<Acl>();
        assert_eq!([&acls[0].zones, &acls[1].zones], [&zones(&["a"]), &Zones::everything()]);
        let actions: Vec<_> = acls[0].policies.iter().map(|policy| policy.action).collect();
        assert_eq!(actions, [Action::Allow, Action::Block, Action::Filter, Action::Drop]);
        for (policy, record_type, client, matches) in [
            (0, RecordType::A, "192.0.2.1", true),
            (0, RecordType(15), "2001:db8::9", true),
            (0, RecordType::A, "192.0.2.2", false),
            (0, RecordType::AAAA, "192.0.2.1", false),
            (1, RecordType::AAAA, "::1", true),
        ] {
            assert_eq!(
                acls[0].policies[policy].matches(record_type, a(client)),
                matches,
                "{client}"
            );
        }
    }

    #[test]
    fn errors() {
        assert_errors(&[("acl a..b", "`a..b` is not a zone")]);
        assert_option_errors(
            "acl",
            &[
                ("deny", "`acl` has no option `deny`; it has allow, block, filter, drop"),
                ("block A", "is written `block [type TYPE...] [net CIDR...]`"),
                ("block type", "is written"),
                ("block type AAA", "`AAA` is not a record type"),
                ("block net 192.0.2.0/33", "is not an address or a CIDR"),
            ],
        );
    }
}
