//! The parts of a rule, each as the kernel expressions that `nft` would make of it.

use std::net::IpAddr;

use netlink_packet_netfilter::nftables::{
    Bitwise, ChecksumFlags, ChecksumType, Cmp, DataAttribute, ExpressionAttribute, Expressions,
    Immediate, ListAttribute, Lookup, Meta, MetaKey, Operator, Payload, Register, Verdict,
    VerdictAttribute,
};
use rtnetlink::packet_core::DefaultNla;

use super::{Key, Set};
use crate::node::Family;
use crate::wire::Protocol;

/// A match or an action.
pub type Statement = Vec<Expressions>;

/// Where a value is loaded, to be compared or stored. It is the first of the 32-bit registers too.
const REGISTER: Register = Register::Reg1;

// From linux/netfilter/nf_tables.h, for the expressions that the crate has no types for.
const NFTA_CT_DREG: u16 = 1;
const NFTA_CT_KEY: u16 = 2;
const NFTA_CT_DIRECTION: u16 = 3;
const NFTA_CT_SREG: u16 = 4;
const NFT_CT_ZONE: u32 = 17;
const IP_CT_DIR_ORIGINAL: u8 = 0;
const NFTA_DYNSET_SET_NAME: u16 = 1;
const NFTA_DYNSET_OP: u16 = 3;
const NFTA_DYNSET_SREG_KEY: u16 = 4;
const NFT_DYNSET_OP_UPDATE: u32 = 1;
const NFT_DYNSET_OP_DELETE: u32 = 2;
const NFTA_FIB_DREG: u16 = 1;
const NFTA_FIB_RESULT: u16 = 2;
const NFTA_FIB_FLAGS: u16 = 3;
const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
const NFTA_FIB_F_DADDR: u32 = 2;
const NFTA_SOCKET_KEY: u16 = 1;
const NFTA_SOCKET_DREG: u16 = 2;
const NFT_SOCKET_TRANSPARENT: u32 = 0;

const LOOPBACK_INDEX: u32 = 1;
const IPV4_CHECKSUM_OFFSET: u32 = 10;
const TCP_FLAGS_OFFSET: u32 = 13;
const UDP_LENGTH_OFFSET: u32 = 4;
const UDP_HEADER_SIZE: u16 = 8;
const TCP_SYN: u8 = 0x02;

#[derive(Clone, Copy)]
pub enum Side {
    Source,
    Destination,
}

/// `ip saddr ADDRESS`, or `daddr`.
pub fn address(side: Side, address: IpAddr) -> Statement {
    vec![load(address_field(Family::of(address), side), REGISTER), equals(&octets(address))]
}

/// Reads back the [`address`] that a listed rule begins with.
pub(super) fn leading_address(rule: &[ListAttribute<ExpressionAttribute>]) -> Option<IpAddr> {
    let ListAttribute::Element(parts) = rule.get(1)? else { return None };
    let ExpressionAttribute::Data(Expressions::Cmp(comparison)) = parts.last()? else {
        return None;
    };
    let Cmp::Data(DataAttribute::Value(bytes)) = comparison.last()? else { return None };
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()
}

/// `ip saddr set ADDRESS`, or `daddr`. It corrects the checksums.
pub fn set_address(side: Side, address: IpAddr) -> Statement {
    let mut store = address_field(Family::of(address), side);
    store.push(Payload::SourceRegister(REGISTER));
    store.push(Payload::CsumFlags(ChecksumFlags::L4PseudoHeader));
    if address.is_ipv4() {
        store.push(Payload::CsumType(ChecksumType::Inet));
        store.push(Payload::CsumOffset(IPV4_CHECKSUM_OFFSET));
    }
    vec![immediate(REGISTER, value(&octets(address))), Expressions::Payload(store)]
}

/// `meta l4proto PROTOCOL`
pub fn protocol(protocol: Protocol) -> Statement {
    let number = match protocol {
        Protocol::Udp => libc::IPPROTO_UDP,
        Protocol::Tcp => libc::IPPROTO_TCP,
    };
    vec![load_meta(MetaKey::L4Proto), equals(&[number as u8])]
}

/// `udp sport PORT`, or `tcp`, or `dport`.
pub fn port(transport: Protocol, side: Side, port: u16) -> Statement {
    let port = vec![load(port_field(side), REGISTER), equals(&port.to_be_bytes())];
    [protocol(transport), port].concat()
}

/// `tcp flags & syn == syn`, or `== 0`.
pub fn tcp_syn(is_set: bool) -> Statement {
    let flags = field(libc::NFT_PAYLOAD_TRANSPORT_HEADER, TCP_FLAGS_OFFSET, 1);
    let expected = if is_set { TCP_SYN } else { 0 };
    let syn = vec![load(flags, REGISTER), and_xor(&[TCP_SYN], &[0]), equals(&[expected])];
    [protocol(Protocol::Tcp), syn].concat()
}

/// `iif lo`
pub fn from_this_node() -> Statement {
    vec![load_meta(MetaKey::Iif), equals(&LOOPBACK_INDEX.to_ne_bytes())]
}

/// `fib daddr type local`: whether an interface has the destination.
pub fn destination_is_local() -> Statement {
    let lookup = [
        number(NFTA_FIB_DREG, REGISTER),
        number(NFTA_FIB_RESULT, NFT_FIB_RESULT_ADDRTYPE),
        number(NFTA_FIB_FLAGS, NFTA_FIB_F_DADDR),
    ];
    vec![other("fib", lookup), compare(Operator::Equal, &u32::from(libc::RTN_LOCAL).to_ne_bytes())]
}

/// `socket transparent <= 1`: whether any socket would take the packet.
pub fn has_socket() -> Statement {
    let key = number(NFTA_SOCKET_KEY, NFT_SOCKET_TRANSPARENT);
    let lookup = other("socket", [key, number(NFTA_SOCKET_DREG, REGISTER)]);
    vec![lookup, compare(Operator::LessThanEqual, &[1])]
}

/// `udp length LENGTH`, which counts the header too. The packet must be known to be UDP.
pub fn udp_payload_size(size: u16) -> Statement {
    let length = field(libc::NFT_PAYLOAD_TRANSPORT_HEADER, UDP_LENGTH_OFFSET, 2);
    vec![load(length, REGISTER), equals(&(UDP_HEADER_SIZE + size).to_be_bytes())]
}

pub fn masquerade() -> Statement {
    vec![other("masq", [])]
}

pub fn notrack() -> Statement {
    vec![other("notrack", [])]
}

/// `ct original zone ZONE`
pub fn original_zone(zone: u16) -> Statement {
    let load = other("ct", [number(NFTA_CT_DREG, REGISTER), zone_key(), original_direction()]);
    vec![load, equals(&zone.to_ne_bytes())]
}

/// `ct original zone set ZONE`
pub fn set_original_zone(zone: u16) -> Statement {
    let store = other("ct", [number(NFTA_CT_SREG, REGISTER), zone_key(), original_direction()]);
    vec![immediate(REGISTER, value(&zone.to_ne_bytes())), store]
}

/// `ct zone set 0`. That is the default zone, but once a packet has one, a later `notrack` is ignored.
pub fn track() -> Statement {
    let store = other("ct", [number(NFTA_CT_SREG, REGISTER), zone_key()]);
    vec![immediate(REGISTER, value(&0u16.to_ne_bytes())), store]
}

pub fn accept() -> Statement {
    verdict(Verdict::Other(libc::NF_ACCEPT as u32), None)
}

pub fn drop() -> Statement {
    verdict(Verdict::Other(libc::NF_DROP as u32), None)
}

pub fn return_to_caller() -> Statement {
    verdict(Verdict::Return, None)
}

pub fn jump(chain: &str) -> Statement {
    verdict(Verdict::Jump, Some(chain))
}

impl Set {
    /// `KEY @SET`
    pub fn contains(self) -> Statement {
        let lookup = vec![Lookup::Set(self.name.into()), Lookup::SourceRegister(REGISTER)];
        self.with_key(Expressions::Lookup(lookup))
    }

    /// `update @SET { KEY }`: adds the key, or starts its timeout again.
    pub fn update(self) -> Statement {
        self.change(NFT_DYNSET_OP_UPDATE)
    }

    /// `delete @SET { KEY }`
    pub fn delete(self) -> Statement {
        self.change(NFT_DYNSET_OP_DELETE)
    }

    fn change(self, operation: u32) -> Statement {
        let name = DefaultNla::new(NFTA_DYNSET_SET_NAME, format!("{}\0", self.name).into());
        let key = number(NFTA_DYNSET_SREG_KEY, REGISTER);
        self.with_key(other("dynset", [name, number(NFTA_DYNSET_OP, operation), key]))
    }

    fn with_key(self, user: Expressions) -> Statement {
        if self.key == Key::Destination {
            return vec![load(address_field(self.family, Side::Destination), REGISTER), user];
        }
        let words = u32::from(self.family.address_bytes()) / 4;
        let register = |part: u32| Register::from(u32::from(Register::Reg32_00) + part * words);
        let key = vec![
            load(address_field(self.family, Side::Source), register(0)),
            load(address_field(self.family, Side::Destination), register(1)),
            load(port_field(Side::Source), register(2)),
            user,
        ];
        [protocol(Protocol::Tcp), key].concat()
    }
}

fn address_field(family: Family, side: Side) -> Vec<Payload> {
    let offset = match (family, side) {
        (Family::V4, Side::Source) => 12,
        (Family::V4, Side::Destination) => 16,
        (Family::V6, Side::Source) => 8,
        (Family::V6, Side::Destination) => 24,
    };
    field(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, family.address_bytes())
}

fn port_field(side: Side) -> Vec<Payload> {
    let offset = match side {
        Side::Source => 0,
        Side::Destination => 2,
    };
    field(libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, 2)
}

fn field(header: libc::c_int, offset: u32, length: u8) -> Vec<Payload> {
    vec![Payload::Base(header as u32), Payload::Offset(offset), Payload::Len(length.into())]
}

fn load(mut field: Vec<Payload>, register: Register) -> Expressions {
    field.push(Payload::DestinationRegister(register));
    Expressions::Payload(field)
}

fn load_meta(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(REGISTER)])
}

fn equals(bytes: &[u8]) -> Expressions {
    compare(Operator::Equal, bytes)
}

fn compare(operator: Operator, bytes: &[u8]) -> Expressions {
    let data = Cmp::Data(value(bytes));
    Expressions::Cmp(vec![Cmp::SourceRegister(REGISTER), Cmp::Op(operator), data])
}

fn and_xor(mask: &[u8], xor: &[u8]) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(REGISTER),
        Bitwise::DestinationRegister(REGISTER),
        Bitwise::Length(mask.len() as u32),
        Bitwise::Mask(value(mask)),
        Bitwise::Xor(value(xor)),
    ])
}

fn verdict(code: Verdict, chain: Option<&str>) -> Statement {
    let mut verdict = vec![VerdictAttribute::Code(code)];
    verdict.extend(chain.map(|chain| VerdictAttribute::Chain(chain.into())));
    vec![immediate(Register::Verdict, DataAttribute::Verdict(verdict))]
}

fn immediate(register: Register, data: DataAttribute) -> Expressions {
    Expressions::Immediate(vec![Immediate::DestinationRegister(register), Immediate::Data(data)])
}

fn zone_key() -> DefaultNla {
    number(NFTA_CT_KEY, NFT_CT_ZONE)
}

fn original_direction() -> DefaultNla {
    DefaultNla::new(NFTA_CT_DIRECTION, vec![IP_CT_DIR_ORIGINAL])
}

pub(super) fn other<const N: usize>(name: &str, attributes: [DefaultNla; N]) -> Expressions {
    Expressions::Other { expression_type: name.into(), attributes: attributes.into() }
}

fn number(kind: u16, number: impl Into<u32>) -> DefaultNla {
    DefaultNla::new(kind, number.into().to_be_bytes().into())
}

fn value(bytes: &[u8]) -> DataAttribute {
    DataAttribute::Value(bytes.into())
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(v4) => v4.octets().into(),
        IpAddr::V6(v6) => v6.octets().into(),
    }
}
