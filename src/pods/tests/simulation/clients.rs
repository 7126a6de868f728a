//! Pods' resolvers, with their odd habits.

use std::net::{Ipv4Addr, SocketAddr};

use super::cluster::Name;
use super::schedule::{Ms, PodIndex};
use crate::pods::kernel::layout::FIRST_OWN_PORT;
use crate::pods::tests::messages::{self, Spelling};
use crate::wire::RecordType;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Client {
    TriesOnce,
    /// It sends the same packet again after a second.
    Retransmits,
    /// It asks for A and AAAA at once, with one socket and one ID.
    SharesId,
    /// It has one socket and one ID for all its queries.
    ReusesSocket,
    /// Its ports are among those that we retry from, and it has other sockets on all the rest.
    HasHighPorts,
    /// It closes its socket early.
    Impatient,
    /// It varies the letter case and the cookie, and its socket has a mark.
    Disguises,
    HasSecondServer,
}

#[derive(Debug, Clone, Copy)]
pub struct Lookup {
    pub at: Ms,
    pub pod: PodIndex,
    pub name: Name,
    /// The network drops the pod's first packet of it.
    pub is_lost: bool,
}

impl Client {
    pub const ALL: [Self; 8] = [
        Self::TriesOnce,
        Self::Retransmits,
        Self::SharesId,
        Self::ReusesSocket,
        Self::HasHighPorts,
        Self::Impatient,
        Self::Disguises,
        Self::HasSecondServer,
    ];

    pub fn attempts(self) -> u8 {
        if matches!(self, Self::Retransmits | Self::HasSecondServer) { 2 } else { 1 }
    }

    /// For each attempt.
    pub fn patience(self) -> Ms {
        match self {
            Self::Impatient => 90,
            _ if self.attempts() > 1 => 1000,
            _ => 4000,
        }
    }

    pub fn types(self) -> &'static [RecordType] {
        if self == Self::SharesId { &[RecordType::A, RecordType::AAAA] } else { &[RecordType::A] }
    }

    pub fn mark(self) -> u32 {
        if self == Self::Disguises { 1337 } else { 0 }
    }

    /// For the lookup with this index.
    pub fn socket(self, pod: PodIndex, index: usize) -> SocketAddr {
        let port = match self {
            Self::ReusesSocket => 30000,
            Self::HasHighPorts => FIRST_OWN_PORT + index as u16,
            _ => 40000 + index as u16,
        };
        (Ipv4Addr::new(203, 0, 113, 2 + pod as u8), port).into()
    }

    /// Whether a socket is open at this port while no lookup uses it.
    pub fn listens_at(self, port: u16) -> bool {
        self == Self::ReusesSocket && port == 30000
            || self == Self::HasHighPorts && port >= FIRST_OWN_PORT
    }

    pub fn query(self, name: Name, record_type: RecordType, index: usize) -> Vec<u8> {
        let id = if self == Self::ReusesSocket { 7 } else { index as u16 };
        let spelling = match self {
            Self::Disguises => {
                Spelling { capitals: index as u32 * 37, cookie: Some((24, index as u8)) }
            }
            _ => Spelling::default(),
        };
        messages::query(&name.to_wire(), record_type, id, spelling)
    }
}
