//! Gives a replica of CoreDNS a fixed capacity, as a CPU limit would, without using up the machine.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use testbed::dns;
use testbed::node::pod::Pod;
use testbed::process::{command, run};

use crate::question::HEADER;

/// Queries a second.
pub const CAPACITY: u32 = 100;
/// About what a socket's default buffer holds. Further queries are dropped.
const LENGTH: usize = 256;
const PORT: u16 = 5300;
const POLL: Duration = Duration::from_millis(200);

/// Takes the replica's UDP queries, and hands them on at [`CAPACITY`].
pub struct Queue(Arc<Shared>);

struct Shared {
    front: UdpSocket,
    coredns: UdpSocket,
    /// By the ID that CoreDNS sees.
    askers: Mutex<HashMap<[u8; 2], Asker>>,
    arrivals: AtomicU64,
    is_closed: AtomicBool,
}

struct Asker {
    address: SocketAddr,
    id: [u8; 2],
}

impl Queue {
    pub fn before(replica: &Pod) -> Self {
        let shared = Arc::new(replica.run(|| {
            let front = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, PORT)).expect("bind a socket");
            front.set_read_timeout(Some(POLL)).expect("set a timeout");
            let coredns = dns::udp_socket((Ipv4Addr::LOCALHOST, 53).into(), POLL);
            let rule = format!("priority -100; udp dport 53 redirect to {PORT};");
            run(command("nft").arg(format!(
                "table ip limit_rate {{ chain arrivals {{ type nat hook prerouting {rule} }}; }}"
            )));
            Shared {
                front,
                coredns: coredns.expect("open a socket"),
                askers: Mutex::default(),
                arrivals: 0.into(),
                is_closed: false.into(),
            }
        }));
        let (waiting, queue) = mpsc::sync_channel(LENGTH);
        let [first, second, third] = [(); 3].map(|()| shared.clone());
        spawn(move || first.admit(&waiting));
        spawn(move || second.release(&queue));
        spawn(move || third.pass_replies());
        Self(shared)
    }

    /// With those that it dropped.
    pub fn arrivals(&self) -> f64 {
        self.0.arrivals.load(Relaxed) as f64
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.0.is_closed.store(true, Relaxed);
    }
}

// A packet that cannot be sent shows as loss at the client.
impl Shared {
    fn admit(&self, queue: &mpsc::SyncSender<(Vec<u8>, SocketAddr)>) {
        let mut packet = [0; 1500];
        while !self.is_closed.load(Relaxed) {
            if let Ok((length @ HEADER.., client)) = self.front.recv_from(&mut packet) {
                self.arrivals.fetch_add(1, Relaxed);
                let _ = queue.try_send((packet[..length].to_vec(), client));
            }
        }
    }

    fn release(&self, queue: &mpsc::Receiver<(Vec<u8>, SocketAddr)>) {
        let mut done = Instant::now();
        for id in (0..=u16::MAX).cycle().map(u16::to_be_bytes) {
            // While queries wait, a late wake-up must not lower the capacity.
            let idle = |_| queue.recv().inspect(|_| done = Instant::now());
            let Ok((mut query, address)) = queue.try_recv().or_else(idle) else { return };
            done += Duration::from_secs(1) / CAPACITY;
            sleep(done - Instant::now());
            let asker = Asker { address, id: [query[0], query[1]] };
            self.askers.lock().expect("a sound lock").insert(id, asker);
            query[..2].copy_from_slice(&id);
            let _ = self.coredns.send(&query);
        }
    }

    fn pass_replies(&self) {
        let mut packet = [0; 1500];
        while !self.is_closed.load(Relaxed) {
            let Ok(length @ HEADER..) = self.coredns.recv(&mut packet) else { continue };
            let asker = self.askers.lock().expect("a sound lock").remove(&packet[..2]);
            if let Some(Asker { address, id }) = asker {
                packet[..2].copy_from_slice(&id);
                let _ = self.front.send_to(&packet[..length], address);
            }
        }
    }
}
