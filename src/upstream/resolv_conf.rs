//! Upstreams from a resolv.conf.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tracing::{info, warn};

use super::set::UpstreamSet;
use super::target::interface_index;
use super::{Target, UpstreamAddress};
use crate::files::{self, FileReader, FileWatch, Files, ORPHANED};
use crate::wire::Name;

/// The `ndots` of glibc and musl, unless resolv.conf sets it.
pub const DEFAULT_NDOTS: u8 = 1;
const MAX_SIZE: usize = 1 << 20;
const MAX_NAMESERVERS: usize = 15;
const POLL: Duration = Duration::from_secs(5);

pub(super) fn watch_all(targets: &[Target], set: &Arc<UpstreamSet>) -> io::Result<Vec<FileWatch>> {
    let watches = targets.iter().enumerate().filter_map(|(index, target)| {
        let Target::ResolvConf(path) = target else { return None };
        let mut follower = ResolvConfReader { path: path.clone(), target: index, set: set.clone() };
        let mut files = Files::default();
        follower.read(&mut files);
        Some(FileWatch::start(files, POLL, follower))
    });
    watches.collect()
}

struct ResolvConfReader {
    path: PathBuf,
    target: usize,
    set: Arc<UpstreamSet>,
}

impl FileReader for ResolvConfReader {
    fn read(&mut self, files: &mut Files) {
        let path = &self.path.display().to_string();
        let addresses = match files.read(&self.path, MAX_SIZE) {
            Ok(bytes) => nameservers(&files::decode(&bytes), path),
            Err(error) => {
                return warn!("cannot read {path}: {error}; its upstreams stay as they are");
            }
        };
        if files.has_orphan() {
            warn!("{path} {ORPHANED}");
        }
        // libc would fall back to 127.0.0.1 here, which may well be this server.
        if addresses.is_empty() {
            return warn!("{path} names no nameserver; its upstreams stay as they are");
        }
        let before = self.set.set_target(self.target, addresses.clone());
        if !before.is_empty() && before != addresses {
            let names: Vec<_> = addresses.iter().map(ToString::to_string).collect();
            info!("{path} changed; forwarding to {}", names.join(", "));
        }
    }
}

/// The names to try for `name`, in the order of glibc and Go. musl skips the search list for a name that has `ndots`
/// dots.
pub fn search_order(name: &Name, domains: &[Name], ndots: u8) -> Vec<Name> {
    let mut names: Vec<_> = domains.iter().filter_map(|it| name.under(it.view()).ok()).collect();
    let has_ndots = name.view().labels().count() > ndots.into();
    names.insert(if has_ndots { 0 } else { names.len() }, name.clone());
    names
}

/// Like libc, takes the address from each `nameserver` line and lets nothing else in the file matter.
/// resolv-conf would skip an address with a port, or with an interface such as `br-0`.
pub(super) fn nameservers(text: &str, path: &str) -> Vec<UpstreamAddress> {
    let addresses = (1..).zip(text.lines()).filter_map(|(number, line)| {
        let mut words = line.split(['#', ';']).next()?.split_whitespace();
        let word = words.next().filter(|keyword| *keyword == "nameserver").and(words.next())?;
        let socket = nameserver(word);
        if socket.is_none() {
            warn!("{path}:{number}: nameserver skipped: `{word}` is not an IP address");
        }
        Some(UpstreamAddress::plain(socket?))
    });
    addresses.take(MAX_NAMESERVERS).collect()
}

/// The domains of the last `search` or `domain` line.
pub(super) fn search_domains(text: &str) -> Vec<Name> {
    let (config, _) = resolv_conf::Config::parse_with_errors(text.as_bytes());
    config.get_last_search_or_domain().map_while(|domain| domain.parse().ok()).collect()
}

fn nameserver(word: &str) -> Option<SocketAddr> {
    let Some((address, interface)) = word.split_once('%') else {
        return word
            .parse()
            .map(|ip: IpAddr| SocketAddr::new(ip, 53))
            .or_else(|_| word.parse())
            .ok();
    };
    let scope = interface_index(interface).unwrap_or(0);
    Some(SocketAddrV6::new(address.parse().ok()?, 53, 0, scope).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_nameserver_lines_matter() {
        let text = "; comment\r\noptions what:ever\nsearch .\nnameserver 192.0.2.1 # first\r\nnameserver\n\
                    nameserver bogus\n#nameserver 192.0.2.9\nnonsense\nnameserver\t2001:db8::1 extra\nnameserver fe80::1%7";
        let found: Vec<_> =
            nameservers(text, "resolv.conf").iter().map(ToString::to_string).collect();
        assert_eq!(found, ["192.0.2.1:53", "[2001:db8::1]:53", "[fe80::1%7]:53"]);
    }

    #[test]
    fn a_nameserver_may_have_a_port_or_any_interface_name() {
        let text = "nameserver 192.0.2.1:5353\nnameserver fe80::1%br-0.5\nnameserver 192.0.2.2";
        let found: Vec<_> = nameservers(text, "").iter().map(ToString::to_string).collect();
        assert_eq!(found, ["192.0.2.1:5353", "[fe80::1]:53", "192.0.2.2:53"]);
    }

    #[test]
    fn the_last_search_or_domain_line_counts() {
        for (text, expected) in [
            ("domain a.test\nnonsense\nsearch b.test c.test # d.test", &["b.test", "c.test"][..]),
            ("search b.test\r\ndomain a.test\r\noptions what:ever\r\n", &["a.test"]),
            ("nameserver 192.0.2.1", &[]),
        ] {
            let expected: Vec<Name> = expected.iter().map(|name| name.parse().unwrap()).collect();
            assert_eq!(search_domains(text), expected, "{text:?}");
        }
    }
}
