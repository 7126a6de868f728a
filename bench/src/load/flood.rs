//! A second client that only sends. It has no thread, which would take turns with the one that measures.

use std::net::{SocketAddr, UdpSocket};
use std::time::Instant;

use super::{Mix, NOISY, TIMEOUT};
use crate::sys::{BATCH, Batch};

pub struct Flood {
    socket: UdpSocket,
    batch: Box<Batch>,
    rate: u32,
    start: Instant,
    sent: u32,
}

impl Flood {
    /// `rate` new dead names a second.
    pub fn start(server: SocketAddr, rate: u32) -> Self {
        let socket = testbed::dns::udp_socket_from(NOISY.into(), server, TIMEOUT);
        let socket = socket.expect("open a socket");
        Self { socket, batch: Batch::new(), rate, start: Instant::now(), sent: 0 }
    }

    pub fn send_due(&mut self) {
        let due = (self.start.elapsed().as_secs_f64() * f64::from(self.rate)) as u32;
        self.batch.fill(BATCH.min((due - self.sent) as usize), |buffer| {
            self.sent += 1;
            Mix::Dead.question(self.sent).write(self.sent as u16, buffer)
        });
        self.batch.send(&self.socket).expect("send to a server that is there");
    }
}
