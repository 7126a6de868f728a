//! Blocking rtnetlink. A socket stays in the namespace that it was made in.

use std::io;

use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_ROUTE;

pub struct Netlink(Socket);

impl Netlink {
    pub fn connect() -> io::Result<Self> {
        Socket::new(NETLINK_ROUTE).map(Self)
    }

    pub fn list(&self, request: RouteNetlinkMessage) -> io::Result<Vec<RouteNetlinkMessage>> {
        self.exchange(request, NLM_F_DUMP)
    }

    pub fn change(&self, request: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
        self.exchange(request, NLM_F_ACK | flags).map(drop)
    }

    fn exchange(
        &self,
        request: RouteNetlinkMessage,
        flags: u16,
    ) -> io::Result<Vec<RouteNetlinkMessage>> {
        let mut request = NetlinkMessage::from(request);
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;
        let mut replies = Vec::new();
        loop {
            let (bytes, _) = self.0.recv_from_full()?;
            let mut rest = &bytes[..];
            while let Some(length) = rest.first_chunk().copied().map(u32::from_ne_bytes) {
                // Messages that the crate cannot parse are of kinds that are not needed here.
                match NetlinkMessage::deserialize(rest).map(|it| it.payload) {
                    Ok(NetlinkPayload::InnerMessage(reply)) => replies.push(reply),
                    Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    Ok(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => return Ok(replies),
                    _ => {}
                }
                rest = rest.get(length.next_multiple_of(4) as usize..).unwrap_or_default();
            }
        }
    }
}
