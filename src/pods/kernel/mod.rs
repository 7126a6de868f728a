//! The server's side of the programs: their maps, the ring of reports, and a packet socket in each pod.

mod change;
pub mod entry;
pub mod frame;
pub mod layout;
pub mod maps;
mod tables;
mod time;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use aya::maps::MapError;
pub use change::{Change, Packet};
use entry::{EntrySize, KernelEntry};
use foldhash::HashMap;
use layout::{
    EntryHeader, EntryKey, Flow, NameKey, PodSerial, Report, ServerView, Shared, Signature,
};
use maps::Maps;
use tables::Tables;
pub use time::Time;
use zerocopy::{IntoBytes, TryFromBytes, transmute};

use crate::sys::bpf;

pub struct Kernel {
    maps: Maps,
    tables: Tables,
    sockets: HashMap<PodSerial, OwnedFd>,
    /// When the last gate that could not be added would have ended. Until then, no packet that needs a gate is sent.
    lacks_gate_until: Time,
}

impl Kernel {
    pub fn new(maps: Maps) -> Self {
        let (tables, sockets, lacks_gate_until) = Default::default();
        Self { maps, tables, sockets, lacks_gate_until }
    }

    pub fn shared(&self) -> &'static Shared {
        self.maps.shared
    }

    /// Readable when the program wants the ring read.
    pub fn ring(&self) -> BorrowedFd<'_> {
        self.maps.events.as_fd()
    }

    /// Takes the next report from the ring, and puts its packet in `frame`.
    pub fn next_report(&mut self, frame: &mut Vec<u8>) -> Option<Report> {
        let bytes = self.maps.events.next()?;
        let (report, rest) = Report::try_read_from_prefix(&bytes).expect("the struct of maps.h");
        rest.clone_into(frame);
        let read = &self.maps.shared.pods[report.pod.slot()].bytes_read[report.kind as usize];
        read.fetch_add(bytes.len() as u32, Relaxed);
        Some(report)
    }

    /// Makes the program serve the pod. Returns its count of missed replies, which continues from the slot's previous
    /// pod.
    pub fn add_pod(&mut self, serial: PodSerial, socket: OwnedFd) -> u32 {
        self.sockets.insert(serial, socket);
        let pod = &self.shared().pods[serial.slot()];
        for time in
            [&pod.entries_since_ns, &pod.outage_since_ns, &pod.answered_ns, &pod.asked_elsewhere_ns]
        {
            time.store(0, Relaxed);
        }
        pod.queries.iter().for_each(|count| count.store(0, Relaxed));
        pod.serial.store(serial.0, Release);
        pod.missed_replies.load(Relaxed)
    }

    /// The socket keeps the pod's namespace alive until it is closed.
    pub fn remove_pod(&mut self, serial: PodSerial) -> Option<OwnedFd> {
        self.shared().pods[serial.slot()].serial.store(0, Release);
        self.maps.filter.gated_until_ns[serial.slot()].store(0, Relaxed);
        self.sockets.remove(&serial)
    }

    /// Sets the addresses of the name servers that the program knows. The error says what could not be added.
    pub fn set_servers(&mut self, wanted: BTreeMap<SocketAddr, ServerView>) -> Result<(), String> {
        self.tables.set_servers(&mut self.maps, wanted)
    }

    /// Sets the zones and prefixes, each with whether its names are handed over. The error says what could not be
    /// added.
    pub fn set_names(&mut self, wanted: BTreeMap<NameKey, bool>) -> Result<(), String> {
        self.tables.set_names(&mut self.maps, wanted)
    }

    pub fn entry(&self, key: &EntryKey, size: EntrySize) -> Option<KernelEntry> {
        let key: [u8; _] = transmute!(*key);
        match size {
            EntrySize::Small => KernelEntry::read(&self.maps.small_entries.get(&key, 0).ok()?),
            EntrySize::Medium => KernelEntry::read(&self.maps.medium_entries.get(&key, 0).ok()?),
            EntrySize::Large => KernelEntry::read(&self.maps.large_entries.get(&key, 0).ok()?),
        }
    }

    pub fn apply(&mut self, change: Change) {
        // If the kernel has no memory for an entry or a denial, queries go on to the cluster's DNS.
        let _ = self.try_apply(change);
    }

    fn try_apply(&mut self, change: Change) -> Result<(), MapError> {
        let (shared, maps) = (self.shared(), &mut self.maps);
        match change {
            Change::Heartbeat { until, watched_from } => {
                shared.watched_from_ns.store(watched_from.0, SeqCst);
                shared.alive_until_ns.store(until.0, SeqCst);
            }
            Change::ServicesSince(time) => shared.services_since_ns.store(time.0, Relaxed),
            Change::EntriesSince(pod, time) => {
                shared.pods[pod.slot()].entries_since_ns.store(time.0, Relaxed);
            }
            Change::OutageSince(pod, time) => {
                shared.pods[pod.slot()].outage_since_ns.store(time.0, Relaxed);
            }
            Change::StoreEntry(key, entry) => {
                let key: [u8; _] = transmute!(*key);
                match entry.size() {
                    EntrySize::Small => maps.small_entries.insert(key, value(&entry), 0)?,
                    EntrySize::Medium => maps.medium_entries.insert(key, value(&entry), 0)?,
                    EntrySize::Large => maps.large_entries.insert(key, value(&entry), 0)?,
                }
            }
            Change::RemoveEntry(key, size) => {
                let key: [u8; _] = transmute!(*key);
                match size {
                    EntrySize::Small => maps.small_entries.remove(&key)?,
                    EntrySize::Medium => maps.medium_entries.remove(&key)?,
                    EntrySize::Large => maps.large_entries.remove(&key)?,
                }
            }
            Change::StoreDenial(view, parent, denial) => {
                let value: [u8; _] = transmute!(*denial);
                let key = tables::trie_key(&NameKey::zone(view, parent.view()));
                maps.denied_parents.insert(&key, value, 0)?;
            }
            Change::RemoveDenial(view, parent) => {
                maps.denied_parents
                    .remove(&tables::trie_key(&NameKey::zone(view, parent.view())))?;
            }
            Change::AddGate { flow, until, adds_ticket } => {
                self.add_gate(flow, until, adds_ticket)
                    .inspect_err(|_| self.lacks_gate_until = until)?;
            }
            Change::RemoveGate { flow, is_pod_s_last } => {
                if is_pod_s_last && self.sockets.contains_key(&flow.pod) {
                    maps.filter.gated_until_ns[flow.pod.slot()].store(0, Relaxed);
                }
                // The gate first, so that no reply finds it without its ticket.
                let _ = maps.gates.remove(&transmute!(flow));
                maps.gates.remove(&transmute!(flow.ticket()))?;
            }
            Change::Send(packet) => self.send(&packet),
        }
        Ok(())
    }

    fn add_gate(&mut self, flow: Flow, until: Time, adds_ticket: bool) -> Result<(), MapError> {
        self.maps.filter.gated_until_ns[flow.pod.slot()].store(until.0, SeqCst);
        // The ticket first, so that no reply finds the gate without it.
        for key in adds_ticket.then_some(flow.ticket()).into_iter().chain([flow]) {
            let key: [u8; _] = transmute!(key);
            self.maps.gates.insert(key, until.0, 0)?;
        }
        Ok(())
    }

    fn send(&self, packet: &Packet) {
        let needs_gate = packet.signature.is_some_and(|it| it != Signature::SoleReply);
        if let Some(socket) = self.sockets.get(&packet.pod)
            && !(needs_gate && Time::now() < self.lacks_gate_until)
        {
            let frame = frame::build(packet.from, packet.to, packet.signature, &packet.payload);
            // It fails if the interface is down or gone, and then the pod's own packets would fail too.
            let _ = bpf::send_frame(socket.as_fd(), packet.interface, &frame);
        }
    }
}

fn value<const SIZE: usize>(entry: &KernelEntry) -> [u8; SIZE] {
    let mut value = [0; SIZE];
    let (start, rest) = value.split_at_mut(size_of::<EntryHeader>());
    start.copy_from_slice(entry.header.as_bytes());
    rest[..entry.data.len()].copy_from_slice(&entry.data);
    value
}
