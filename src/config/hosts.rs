//! The `hosts` directive, and the syntax of an entry, which inline entries share with hosts files.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::syntax::Node;
use super::{Located, Problem, Problems, Scope, Zones};
use crate::wire::Name;

const OPTIONS: &[&str] =
    &["ttl", "reload", "no_reverse", "fallthrough", "fallthrough_unsupported", "loopback"];

#[derive(Debug, Clone, PartialEq)]
pub struct Hosts {
    pub file: HostsFile,
    pub scope: Scope,
    pub inline: Vec<Located<HostsEntry>>,
    pub loopback: Loopback,
}

/// What to watch. Directives with equal settings share one watcher, and a reload keeps it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostsFile {
    pub path: PathBuf,
    /// The time between polls. Without it the file is read once.
    pub reload: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostsEntry {
    pub name: Name,
    pub address: IpAddr,
}

/// What a client gets in place of a loopback address.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Loopback {
    #[default]
    Keep,
    Replace {
        /// Nothing, to drop the address.
        with: Option<IpAddr>,
        /// Also for clients that are on loopback themselves.
        always: bool,
    },
}

impl Hosts {
    pub(super) fn parse(
        node: &Node,
        block_zones: &Zones,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        let arguments = node.arguments();
        let (path, zones) = arguments.split_first().unwrap_or((&"/etc/hosts", &[]));
        let mut hosts = Self {
            file: HostsFile { path: path.into(), reload: Some(Duration::from_secs(5)) },
            scope: Scope::parse(node, zones, block_zones, 3600, problems),
            inline: Vec::new(),
            loopback: Loopback::Keep,
        };
        node.each_option(problems, |option| {
            match option.name() {
                "ttl" => hosts.scope.set_ttl(option)?,
                "fallthrough" => hosts.scope.add_fallthrough(option)?,
                "fallthrough_unsupported" => hosts.scope.fallthrough_unsupported = option.flag()?,
                "no_reverse" => hosts.scope.reverse = !option.flag()?,
                "reload" => {
                    let interval = option.duration(option.single("DURATION")?)?;
                    hosts.file.reload = Some(interval).filter(|interval| !interval.is_zero());
                }
                "loopback" => hosts.loopback = Loopback::parse(option)?,
                name if name.contains(['.', ':']) => {
                    for entry in hosts_line(option.words.iter().map(String::as_str)) {
                        let value = entry.map_err(|cause| {
                            option.at.error(format!("bad inline entry: {cause}"))
                        })?;
                        hosts.inline.push(Located { value, at: option.at.clone() });
                    }
                }
                _ => return Err(node.unknown_option(option, OPTIONS)),
            }
            Ok(())
        });
        Ok(hosts)
    }
}

impl Loopback {
    fn parse(option: &Node) -> Result<Self, Problem> {
        let (choice, always) = match option.arguments()[..] {
            ["keep"] => return Ok(Self::Keep),
            [choice] => (choice, false),
            [choice, "always"] if choice != "keep" => (choice, true),
            _ => return Err(option.usage("keep|drop|ADDRESS [always]")),
        };
        let with = (choice != "drop")
            .then(|| option.value(choice, "keep, drop or an address"))
            .transpose()?;
        Ok(Self::Replace { with, always })
    }
}

/// One entry, or the reason why not, for each name of a line. A bad address gives one reason for all.
pub fn hosts_line<'a>(
    mut words: impl Iterator<Item = &'a str>,
) -> impl Iterator<Item = Result<HostsEntry, String>> {
    let first = words.next();
    let mut names = words.peekable();
    let address = first.map(|text| line_address(text, names.peek().copied())).transpose();
    let (address, fault) =
        address.map_or_else(|fault| (None, Some(Err(fault))), |address| (address, None));
    fault.into_iter().chain(names.map_while(move |text| {
        let address = address?;
        Some(match text.parse::<Name>() {
            Ok(_) if text.parse::<IpAddr>().is_ok() => {
                Err(format!("`{text}` is an address, and a line has only one"))
            }
            Ok(name) => Ok(HostsEntry { name, address }),
            Err(error) => Err(format!("`{}` is not a name: {error}", excerpt(text))),
        })
    }))
}

fn line_address(text: &str, next: Option<&str>) -> Result<IpAddr, String> {
    let parse = |text: &str| text.split('%').next()?.parse::<IpAddr>().ok();
    let is_padded = |part: &str| part.len() > 1 && part.starts_with('0');
    let cause = match (parse(text), next) {
        (Some(address), Some(_)) => return Ok(address.to_canonical()),
        (Some(_), None) => "has no name after it",
        (None, Some(next)) if parse(next).is_some() => {
            "stands before the address, which must come first"
        }
        (None, _) if text.split('.').any(is_padded) && text.contains('.') => {
            "has a leading zero, which some programs read as octal"
        }
        (None, _) => "is not an IP address",
    };
    Err(format!("`{}` {cause}", excerpt(text)))
}

fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(100)]
}
