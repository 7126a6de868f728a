//! The syntax of an entry, which hosts files and the Corefile's inline entries share.

use std::net::IpAddr;

use crate::files::excerpt;
use crate::wire::Name;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostsEntry {
    pub name: Name,
    pub address: IpAddr,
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
