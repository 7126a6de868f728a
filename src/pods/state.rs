//! All that the server knows of pods, and the events that change it.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use aya::maps::{MapData, RingBuf};
use foldhash::fast::RandomState;
use zerocopy::TryFromBytes;

use super::channel::Scan;
use super::entries::{CountHits, Entries, Held};
use super::frame::Datagram;
use super::layout::{Event, EventKind, PodSerial, Shared};
use super::maps::{Maps, OwnQueries};
use super::outage::Outage;
use super::pod::{Origin, Pod, Purpose};
use super::replicas::Replicas;
use super::retry::Losses;
use super::views::Views;
use super::{Intercepted, PodCache, observe};
use crate::pipeline::Service;

/// Room for our own answers, where no block has a `cache`.
const MIN_CAPACITY: usize = 4096;

pub struct State {
    pub pods: HashMap<PodSerial, Pod, RandomState>,
    pub views: Views,
    pub entries: Entries,
    pub own_queries: OwnQueries,
    /// Absent until the folder of namespaces has been read.
    pub scan: Option<Scan>,
    /// Those that the kernel gave, as far as they have been counted.
    pub replies: u64,
    /// Whether any pod has been seen to ask a server of ours.
    pub has_seen_query: bool,
    /// When the latest query that the cluster's DNS has answered was sent.
    pub last_answered_ns: u64,
    /// The same, not counting errors.
    pub last_served_ns: u64,
    pub outage: Outage,
    pub replicas: Replicas,
    pub losses: Losses,
    pub events: RingBuf<MapData>,
    pub shared: &'static Shared,
    /// The event that is being handled.
    buffer: Vec<u8>,
}

impl State {
    pub fn new(maps: Maps, intercepted: Intercepted) -> Self {
        let Maps { shared, events, servers, names, own_queries, small_entries, large_entries } =
            maps;
        Self {
            pods: HashMap::default(),
            views: Views::new(intercepted, (servers, names), shared),
            entries: Entries::new(small_entries, large_entries, shared),
            own_queries,
            scan: None,
            replies: 0,
            has_seen_query: false,
            last_answered_ns: 0,
            last_served_ns: 0,
            outage: Outage::default(),
            replicas: Replicas::default(),
            losses: Losses::default(),
            events,
            shared,
            buffer: Vec::new(),
        }
    }

    /// Gives how many events there were, up to `limit`.
    pub fn read_events(&mut self, cache: &Arc<PodCache>, limit: usize) -> usize {
        let (mut bytes, mut count) = (std::mem::take(&mut self.buffer), 0);
        while count < limit {
            let Some(()) = self.events.next().map(|event| (*event).clone_into(&mut bytes)) else {
                break;
            };
            let (event, frame) = Event::try_read_from_prefix(&bytes).expect("the struct of maps.h");
            let read = &self.shared.pods[event.pod.slot()].bytes_read[event.kind as usize];
            read.fetch_add(bytes.len() as u32, Relaxed);
            // A bug that one packet sets off must not take the others down. The panic hook reports it.
            let _ = catch_unwind(AssertUnwindSafe(|| self.handle(cache, &event, frame)));
            count += 1;
        }
        self.buffer = bytes;
        count
    }

    fn handle(&mut self, cache: &Arc<PodCache>, event: &Event, frame: &[u8]) {
        let Some(datagram) = Datagram::parse(frame) else { return };
        let origin = Origin::of(event, &datagram);
        self.has_seen_query = true;
        if let (EventKind::HandedOver | EventKind::Passed, Some(pod)) =
            (event.kind, self.pods.get_mut(&event.pod))
        {
            pod.last_query = Some(origin);
        }
        match event.kind {
            EventKind::HandedOver => self.serve(cache, origin, datagram.payload),
            EventKind::Passed => drop(self.expect_reply(origin, datagram.payload, Purpose::Keep)),
            EventKind::Arrived => drop(self.note_reply(event, &datagram)),
            EventKind::Replayed => drop(self.note_replay(event, &datagram)),
        }
    }

    /// Runs `change`, and counts the hits that it comes upon.
    pub fn change_entries<T>(
        &mut self,
        change: impl FnOnce(&mut Entries, CountHits<'_>) -> T,
    ) -> T {
        change(&mut self.entries, &mut |held, times| {
            self.replies += times;
            observe::replayed_in_bulk(&self.views, held, times);
        })
    }

    pub fn remove_entries(&mut self, is_gone: impl Fn(&Held) -> bool) -> usize {
        self.change_entries(|entries, count| entries.remove_where(is_gone, count))
    }

    pub fn remove_ended_entries(&mut self) {
        self.change_entries(|entries, count| entries.remove_ended(count));
    }

    /// What was learned under another Corefile may not hold under this one.
    pub fn replace_service(&mut self, service: Arc<Service>) {
        self.remove_entries(|_| true);
        for pending in self.pods.values_mut().flat_map(|pod| pod.pending.values_mut()) {
            if pending.purpose == Purpose::Keep {
                pending.purpose = Purpose::Observe;
            }
        }
        let shared =
            service.caches().map(|it| it.settings.success.capacity + it.settings.denial.capacity);
        // Pods hold copies of the same answers, and one of them may fill only half.
        self.entries.capacity = MIN_CAPACITY.max(2 * shared.max().unwrap_or(0));
        self.views.replace(service);
    }

    pub fn add_pod(&mut self, serial: PodSerial, interfaces: Vec<String>, socket: OwnedFd) {
        match self.pods.get_mut(&serial) {
            Some(pod) => pod.interfaces = interfaces,
            None => drop(self.pods.insert(serial, Pod::new(interfaces, socket))),
        }
        self.shared.pods[serial.slot()].help.store(0, Relaxed);
        self.shared.pods[serial.slot()].serial.store(serial.0, Release);
    }

    /// Its socket keeps the pod's namespace alive until it is closed.
    pub fn remove_pod(&mut self, serial: PodSerial) -> Option<Pod> {
        self.shared.pods[serial.slot()].serial.store(0, Release);
        self.remove_entries(|held| held.pod == serial);
        let pod = self.pods.remove(&serial)?;
        for (flow, pending) in pod.pending.iter().filter(|(_, it)| it.purpose.is_own()) {
            self.end_own_query(&pending.origin, flow);
        }
        Some(pod)
    }
}
