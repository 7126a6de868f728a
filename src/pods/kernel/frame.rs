//! Ethernet frames that hold a UDP datagram.

use std::net::{IpAddr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use etherparse::{
    IpHeaders, Ipv4Header, Ipv6FlowLabel, Ipv6Header, LaxPacketHeaders, LinkHeader, NetHeaders,
    PacketBuilder, TransportHeader, UdpHeader, ip_number,
};

use super::layout::Signature;

const HOP_LIMIT: u8 = 64;
/// The bits of an IPv6 flow label above a signature.
const FLOW_LABEL_PREFIX: u32 = 0xd_0000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Host {
    pub hardware: [u8; 6],
    pub address: SocketAddr,
}

pub struct Datagram<'a> {
    pub from: Host,
    pub to: Host,
    /// Shorter than `size` for a first fragment, or for a frame that was too long to copy.
    pub payload: &'a [u8],
    pub size: usize,
    header: UdpHeader,
}

impl<'a> Datagram<'a> {
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let headers = LaxPacketHeaders::from_ethernet(frame).ok()?;
        let LinkHeader::Ethernet2(link) = headers.link? else { return None };
        let (from, to): (IpAddr, IpAddr) = match headers.net? {
            NetHeaders::Ipv4(ip, _) => (ip.source.into(), ip.destination.into()),
            NetHeaders::Ipv6(ip, _) => (ip.source.into(), ip.destination.into()),
            NetHeaders::Arp(_) => return None,
        };
        let (header, payload) = match headers.transport {
            Some(TransportHeader::Udp(header)) => (header, headers.payload.slice()),
            // A first fragment. The program reports no other.
            _ => UdpHeader::from_slice(headers.payload.slice()).ok()?,
        };
        let size = usize::from(header.length).checked_sub(UdpHeader::LEN)?;
        Some(Self {
            from: Host { hardware: link.source, address: (from, header.source_port).into() },
            to: Host { hardware: link.destination, address: (to, header.destination_port).into() },
            payload: payload.get(..size).unwrap_or(payload),
            size,
            header,
        })
    }

    pub fn is_whole(&self) -> bool {
        self.payload.len() == self.size
    }

    /// Whether the pod's kernel will accept the checksum. The datagram must be whole.
    pub fn has_right_checksum(&self) -> bool {
        let add = |mut sum: Sum16BitWords, host: Host| match host.address.ip() {
            IpAddr::V4(address) => sum.add_4bytes(address.octets()),
            IpAddr::V6(address) => sum.add_16bytes(address.octets()),
        };
        let mut pseudo = add(add(Sum16BitWords::new(), self.from), self.to)
            .add_2bytes([0, ip_number::UDP.0])
            .add_2bytes(self.header.length.to_be_bytes());
        match self.header.checksum {
            0 => self.from.address.is_ipv4(),
            // With checksum offload, a local sender fills in only the pseudo-header's sum.
            partial if partial == !pseudo.ones_complement().to_be() => true,
            _ => {
                pseudo.add_8bytes(self.header.to_bytes()).add_slice(self.payload).ones_complement()
                    == 0
            }
        }
    }
}

/// Builds a frame. The hosts must be of one address family, and the payload must fit in a datagram.
pub fn build(from: Host, to: Host, signature: Option<Signature>, payload: &[u8]) -> Vec<u8> {
    let ip = match (from.address.ip(), to.address.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let header = Ipv4Header {
                source: from.octets(),
                destination: to.octets(),
                time_to_live: HOP_LIMIT,
                identification: signature.map_or(0, |it| it as u16),
                ..Ipv4Header::default()
            };
            IpHeaders::Ipv4(header, Default::default())
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let label = signature.map_or(0, |it| FLOW_LABEL_PREFIX | it as u32);
            let header = Ipv6Header {
                source: from.octets(),
                destination: to.octets(),
                hop_limit: HOP_LIMIT,
                flow_label: Ipv6FlowLabel::try_new(label).expect("20 bits"),
                ..Ipv6Header::default()
            };
            IpHeaders::Ipv6(header, Default::default())
        }
        _ => unreachable!("both are from one frame"),
    };
    let link = PacketBuilder::ethernet2(from.hardware, to.hardware);
    let builder = link.ip(ip).udp(from.address.port(), to.address.port());
    let mut frame = Vec::with_capacity(builder.size(payload.len()));
    builder.write_to_vec(&mut frame, payload).expect("a DNS message fits");
    frame
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(from: &str, to: &str) -> [Host; 2] {
        [(1, from), (2, to)]
            .map(|(byte, it)| Host { hardware: [byte; 6], address: it.parse().unwrap() })
    }

    #[test]
    fn a_frame_reads_back_and_damage_shows() {
        for [from, to] in
            [hosts("10.0.0.1:53", "10.1.0.2:999"), hosts("[fd00::1]:53", "[fd01::2]:999")]
        {
            let mut frame = build(from, to, Some(Signature::Retry), b"odd");
            let datagram = Datagram::parse(&frame).unwrap();
            assert_eq!((datagram.from, datagram.to, datagram.payload), (from, to, &b"odd"[..]));
            assert!(datagram.is_whole() && datagram.has_right_checksum());
            assert!(!Datagram::parse(&frame[..frame.len() - 1]).unwrap().is_whole());
            *frame.last_mut().unwrap() ^= 1;
            assert!(!Datagram::parse(&frame).unwrap().has_right_checksum());
        }
    }

    #[test]
    fn padding_is_not_payload() {
        let [from, to] = hosts("10.0.0.1:53", "10.1.0.2:999");
        let frame = [build(from, to, None, b"short"), vec![0; 13]].concat();
        assert_eq!(Datagram::parse(&frame).unwrap().payload, b"short");
    }
}
