//! The program's tables of servers and of the names that it hands over. Only what differs is written.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use aya::maps::lpm_trie::Key;
use zerocopy::{IntoBytes, transmute};

use super::layout::{NameKey, ServerKey, ServerView};
use super::maps::{Maps, TrieKey, cause};

/// What the maps hold.
#[derive(Default)]
pub struct Tables {
    servers: BTreeMap<SocketAddr, ServerView>,
    names: BTreeMap<NameKey, bool>,
}

pub fn trie_key(key: &NameKey) -> Key<TrieKey> {
    Key::new(key.bits, *key.as_bytes().last_chunk().expect("all but the count of bits"))
}

impl Tables {
    pub fn set_servers(
        &mut self,
        maps: &mut Maps,
        wanted: BTreeMap<SocketAddr, ServerView>,
    ) -> Result<(), String> {
        let key = |address: SocketAddr| -> [u8; _] { transmute!(ServerKey::from(address)) };
        let (servers, mut result) = (&mut self.servers, Ok(()));
        for (address, _) in servers.extract_if(.., |it, _| !wanted.contains_key(it)) {
            let _ = maps.servers.remove(&key(address));
        }
        for (address, view) in wanted {
            let value: [u8; _] = transmute!(view);
            if servers.insert(address, view) != Some(view)
                && let Err(error) = maps.servers.insert(key(address), value, 0)
            {
                // So that the next call tries again, and reports it again.
                servers.remove(&address);
                result = Err(format!("cannot add {address}: {}", cause(&error)));
            }
        }
        // A bit stays set, since gates may still need the stub to look at that port.
        let mask = servers.keys().fold(0, |mask, it| mask | 1 << (it.port() % 64));
        maps.filter.port_mask.fetch_or(mask, Relaxed);
        result
    }

    pub fn set_names(
        &mut self,
        maps: &mut Maps,
        wanted: BTreeMap<NameKey, bool>,
    ) -> Result<(), String> {
        let (old, mut written, mut result) = (&self.names, wanted.clone(), Ok(()));
        // New ones first, so that no local name goes to the cluster's DNS meanwhile.
        for (key, &is_taken) in wanted.iter().filter(|&(key, it)| old.get(key) != Some(it)) {
            if let Err(error) = maps.names.insert(&trie_key(key), u8::from(is_taken), 0) {
                written.remove(key);
                result =
                    Err(format!("cannot add all of {} zones: {}", wanted.len(), cause(&error)));
            }
        }
        for key in old.keys().filter(|it| !wanted.contains_key(it)) {
            let _ = maps.names.remove(&trie_key(key));
        }
        self.names = written;
        result
    }
}
