//! `hosts`: answers from a watched hosts file, and from entries in the Corefile.

use std::num::NonZeroU32;
use std::time::Duration;

use super::{BlockSettings, Directive, Startup, sources};
use crate::corefile::{Located, Node, Problem, Problems, Zones};
use crate::source::hosts;
use crate::source::{Binding, WatchedFile};
use crate::zone::hosts_line::{HostsEntry, hosts_line};
use crate::zone::{Loopback, Provenance, Record, Records, Scope};

const OPTIONS: &[&str] =
    &["ttl", "reload", "no_reverse", "fallthrough", "fallthrough_unsupported", "loopback"];

#[derive(Debug, Clone, PartialEq)]
pub struct Hosts {
    pub file: WatchedFile,
    pub scope: Scope,
    inline: Vec<Located<HostsEntry>>,
    loopback: Loopback,
}

impl Directive for Hosts {
    const NAME: &'static str = "hosts";
    const REPEATS: bool = true;
    const ANSWERS: bool = true;

    fn parse(
        node: &Node,
        block: &mut BlockSettings,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        let arguments = node.arguments();
        let (path, zones) = arguments.split_first().unwrap_or((&"/etc/hosts", &[]));
        let mut hosts = Self {
            file: WatchedFile { path: block.root.join(path), reload: Some(Duration::from_secs(5)) },
            scope: sources::parse_scope(node, zones, block, 3600, problems),
            inline: Vec::new(),
            loopback: Loopback::Keep,
        };
        node.each_option(problems, |option| hosts.apply(node, option));
        block.owned_zones.push(node.locate(sources::owned_zones(&hosts.scope)));
        Ok(hosts)
    }

    fn validate(all: &[Located<Self>], block: &BlockSettings, problems: &mut Problems) {
        for Located { value: Self { file, scope, inline, .. }, at } in all {
            sources::validate(scope, at, block, problems);
            if inline.is_empty() && !file.path.exists() {
                problems.add(at.warning(format!("{} does not exist yet", file.path.display())));
            }
            for entry in inline {
                sources::warn_if_unserved(&entry.name, scope, &entry.at, problems);
            }
        }
    }

    fn check_files(all: &[Located<Self>], problems: &mut Problems) {
        for directive in all.iter().filter(|hosts| hosts.file.path.exists()) {
            for warning in hosts::warnings(&directive.file.path) {
                problems.add(directive.at.warning(warning));
            }
        }
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        for hosts in all {
            let mut inline = Records::default();
            inline.extend(hosts.inline.iter().map(|entry| Record {
                name: entry.name.view(),
                address: entry.address,
                provenance: Provenance {
                    place: &entry.at.file,
                    line: NonZeroU32::new(entry.at.line),
                },
            }));
            let scope = hosts.scope.clone();
            let binding =
                Binding::for_hosts(&hosts.file, scope, hosts.loopback, inline, startup.pool)
                    .map_err(|error| hosts.at.error(format!("cannot start a watcher: {error}")))?;
            startup.bindings.push(binding);
        }
        Ok(())
    }
}

impl Hosts {
    fn apply(&mut self, node: &Node, option: &Node) -> Result<(), Problem> {
        match option.name() {
            "ttl" => self.scope.ttl = sources::parse_ttl(option)?,
            "fallthrough" => self.scope.fallthrough = Zones::of_option(option)?,
            "fallthrough_unsupported" => self.scope.fallthrough_unsupported = option.flag()?,
            "no_reverse" => self.scope.reverse = !option.flag()?,
            "reload" => self.file.reload = option.duration_unless_zero()?,
            "loopback" => self.loopback = parse_loopback(option)?,
            name if name.contains(['.', ':']) => {
                for entry in hosts_line(option.words.iter().map(String::as_str)) {
                    let bad = |cause| option.at.error(format!("bad inline entry: {cause}"));
                    self.inline.push(option.locate(entry.map_err(bad)?));
                }
            }
            _ => return Err(node.unknown_option(option, OPTIONS)),
        }
        Ok(())
    }
}

fn parse_loopback(option: &Node) -> Result<Loopback, Problem> {
    let (choice, always) = match option.arguments()[..] {
        ["keep"] => return Ok(Loopback::Keep),
        [choice] => (choice, false),
        [choice, "always"] if choice != "keep" => (choice, true),
        _ => return Err(option.usage("keep|drop|ADDRESS [always]")),
    };
    let with =
        (choice != "drop").then(|| option.value(choice, "keep, drop or an address")).transpose()?;
    Ok(Loopback::Replace { with, always })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;
    use crate::zone::ZonePattern;

    #[test]
    fn options() {
        let pick = parsed::<Hosts>;
        let Hosts { file, scope, loopback, .. } = pick("hosts");
        assert_eq!(file, WatchedFile { path: "/etc/hosts".into(), reload: Some(seconds(5.0)) });
        assert_eq!((scope.ttl, scope.reverse, loopback), (3600, true, Loopback::Keep));
        assert_eq!(scope.zones, Zones::everything());
        assert_eq!(
            Vec::from_iter(pick("hosts file *.k8s.local api.internal.*").scope.patterns()),
            [ZonePattern::Zone(name("k8s.local")), ZonePattern::Prefix(name("api.internal"))]
        );
        #[rustfmt::skip]
    check_options("hosts", pick, &[
            ("ttl 30", |it| it.scope.ttl = 30),
            ("reload 1m30s", |it| it.file.reload = Some(seconds(90.0))),
            ("reload 0", |it| it.file.reload = None),
            ("no_reverse", |it| it.scope.reverse = false),
            ("fallthrough", |it| it.scope.fallthrough = Zones::everything()),
            ("fallthrough a b", |it| it.scope.fallthrough = zones(&["a", "b"])),
            ("fallthrough_unsupported", |it| it.scope.fallthrough_unsupported = true),
            ("loopback keep", |_| {}),
            ("loopback drop", |it| it.loopback = Loopback::Replace { with: None, always: false }),
            ("loopback 192.0.2.1 always", |it| it.loopback = Loopback::Replace { with: Some([192, 0, 2, 1].into()), always: true }),
        ]);
        let inline = pick("hosts {\n192.0.2.1 a B.\nfe80::1%eth0 c\n}").inline;
        let show = |it: &Located<HostsEntry>| format!("{} {} {}", it.at, it.address, it.name);
        assert_eq!(
            inline.iter().map(show).collect::<Vec<_>>(),
            ["Corefile:3 192.0.2.1 a", "Corefile:3 192.0.2.1 b", "Corefile:4 fe80::1 c"]
        );
    }

    #[test]
    fn errors() {
        assert_errors(&[("hosts file a..b.*", "is not a prefix pattern")]);
        assert_option_errors(
            "hosts",
            &[
                ("falthrough", "did you mean `fallthrough`?"),
                ("ttl 0", "from 1 to 65535"),
                ("ttl 65536", "from 1 to 65535"),
                ("loopback", "keep|drop|ADDRESS [always]"),
                ("loopback keep always", "keep|drop|ADDRESS [always]"),
                ("loopback node", "`node` is not keep, drop or an address"),
                ("192.0.2.1", "bad inline entry: `192.0.2.1` has no name after it"),
                ("192.0.2.300 a", "is not an IP address"),
                ("192.0.2.010 a", "has a leading zero"),
                ("a.example 192.0.2.1", "stands before the address"),
                ("192.0.2.1 192.0.2.2", "a line has only one"),
                ("192.0.2.1 a..b", "`a..b` is not a name"),
            ],
        );
    }
}
