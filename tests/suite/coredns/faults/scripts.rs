//! The ways in which an upstream is slow or odd.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use testbed::dns::ResponseCode::{BADVERS, FormErr, NoError, NotImp, Refused, ServFail};
use testbed::dns::{self, Message, OpCode, RData, Record, ResponseCode, rdata};
use testbed::scripted::Exchange;

pub type Script = (&'static str, fn(&Turn));

pub const HEALTHY: Script = ("healthy", |it| it.answer(1));
/// Too close to `read_timeout` to tell whose turn it is on a busy machine, so only for a lone upstream.
pub const SLOW: Script = ("takes 1.8 s", |it| it.answer_after(1800));

pub const FAULTS: &[Script] = &[
    // Delay.
    ("takes 600 ms", |it| it.answer_after(600)),
    ("takes 1.3 s", |it| it.answer_after(1300)),
    ("takes 3 s over a first try", |it| it.answer_after(if it.tries == 0 { 3000 } else { 0 })),
    ("takes 3 s over one name", |it| it.answer_after(if it.is_for("q0.") { 3000 } else { 0 })),
    // Loss.
    ("loses a first try", |it| it.answer_unless(it.tries < 1, |_| {})),
    ("loses two tries", |it| it.answer_unless(it.tries < 2, |_| {})),
    ("ignores UDP", |it| it.answer_unless(!it.exchange.is_tcp(), |_| {})),
    ("ignores TCP", |it| it.answer_unless(it.exchange.is_tcp(), |_| {})),
    // Health checks.
    ("ignores the check and a name, and takes 600 ms", |it| {
        if !it.is_for(".") && !it.is_for("q4.") {
            it.answer_after(600);
        }
    }),
    ("ignores the check and two names, and takes 600 ms", |it| {
        if !it.is_for(".") && !it.is_for("q3.") && !it.is_for("q4.") {
            it.answer_after(600);
        }
    }),
    ("refuses the check, and takes 600 ms", |it| match it.is_for(".") {
        true => it.fail(Refused),
        false => it.answer_after(600),
    }),
    // Connections.
    ("closes after each reply", |it| {
        it.answer(1);
        it.exchange.hang_up();
    }),
    ("closes on a first try", |it| it.answer_unless(it.tries == 0, Turn::hang_up)),
    ("closes on a connection's second query", |it| it.answer_unless(it.reuses > 0, Turn::hang_up)),
    ("goes mute after a connection's first query", |it| it.answer_unless(it.reuses > 0, |_| {})),
    ("closes every connection", |it| it.answer_unless(it.exchange.is_tcp(), Turn::hang_up)),
    // EDNS and flags.
    ("drops EDNS", |it| it.answer_unless(it.has_edns(), |_| {})),
    ("drops EDNS, and takes 1 s", |it| {
        if !it.has_edns() {
            it.answer_after(1000);
        }
    }),
    ("FORMERR for EDNS, and takes 1.2 s", |it| {
        let reply = if it.has_edns() { it.exchange.reply(FormErr) } else { it.addresses(1) };
        it.exchange.send_after(Duration::from_millis(1200), reply);
    }),
    ("an empty TC for EDNS", |it| {
        let mut reply = it.exchange.reply(NoError);
        reply.metadata.truncation = true;
        it.answer_unless(it.has_edns(), |it| it.exchange.send(&reply));
    }),
    ("closes on EDNS", |it| it.answer_unless(it.has_edns(), Turn::hang_up)),
    ("FORMERR for EDNS", |it| it.answer_unless(it.has_edns(), |it| it.fail(FormErr))),
    ("SERVFAIL for EDNS", |it| it.answer_unless(it.has_edns(), |it| it.fail(ServFail))),
    ("NOTIMP for EDNS", |it| it.answer_unless(it.has_edns(), |it| it.fail(NotImp))),
    ("REFUSED for EDNS", |it| it.answer_unless(it.has_edns(), |it| it.fail(Refused))),
    ("BADVERS for EDNS", |it| it.answer_unless(it.has_edns(), |it| it.fail(BADVERS))),
    ("a bare header for EDNS", |it| {
        let header = Message::error_msg(it.exchange.query.metadata.id, OpCode::Query, ServFail);
        it.answer_unless(it.has_edns(), |it| it.exchange.send(&header));
    }),
    ("omits its OPT", |it| it.send_edited(|reply| reply.edns = None)),
    ("an OPT of version 1", |it| {
        it.send_edited(|reply| reply.edns.iter_mut().for_each(|edns| _ = edns.set_version(1)));
    }),
    ("counts an OPT that it omits", |it| {
        it.send_damaged(|packet| packet.truncate(packet.len() - 11 * usize::from(it.has_edns())));
    }),
    ("drops the AD flag", |it| it.answer_unless(it.exchange.query.metadata.authentic_data, |_| {})),
    // Size.
    ("40 addresses", |it| it.answer(40)),
    ("100 addresses", |it| it.answer(100)),
    ("255 addresses", |it| it.answer(255)),
    ("100 addresses, and closes every connection", |it| match it.exchange.is_tcp() {
        true => it.hang_up(),
        false => it.answer(100),
    }),
    ("100 addresses, and ignores TCP", |it| {
        if !it.exchange.is_tcp() {
            it.answer(100);
        }
    }),
    ("40 addresses, and loses datagrams over 512 bytes", |it| {
        if it.exchange.is_tcp() || !it.has_edns() {
            it.answer(40);
        }
    }),
    ("100 addresses, whatever the size", |it| it.exchange.send(&it.addresses(100))),
    ("truncates every datagram", |it| it.send_edited(|reply| it.truncate_datagram(reply))),
    ("cuts a datagram within a record", |it| {
        let mut packet = dns::encode(&it.addresses(100));
        if packet.len() > it.size_limit() {
            packet.truncate(it.size_limit() - 1);
            packet[2] |= 2;
        }
        it.exchange.send_bytes(&packet);
    }),
    ("fills the room with additional records", |it| {
        let mut reply = it.addresses(1);
        let extra = (it.size_limit().min(1232) - 100) / 16;
        reply.additionals = it.addresses(extra as u8).answers;
        it.exchange.send(&reply);
    }),
    // Stray and sloppy replies.
    ("replies twice", |it| (0..2).for_each(|_| it.answer(1))),
    ("a wrong ID first", |it| {
        it.send_edited(|reply| reply.metadata.id ^= 1);
        it.answer(1);
    }),
    ("changes the name's case", |it| it.send_damaged(|packet| packet[13].make_ascii_uppercase())),
    ("bytes after the last record", |it| it.send_damaged(|packet| packet.extend([0; 7]))),
    ("counts a record too many", |it| it.send_damaged(|packet| packet[11] += 1)),
];

/// One query, and what came before it.
pub struct Turn {
    exchange: Exchange,
    name: String,
    upstream: u8,
    /// Earlier queries for this name.
    tries: usize,
    /// Earlier queries on this connection.
    reuses: usize,
}

#[derive(Default)]
pub struct History {
    names: HashMap<String, usize>,
    connections: HashMap<SocketAddr, usize>,
}

impl Turn {
    pub fn new(exchange: &Exchange, upstream: u8, history: &mut History) -> Self {
        let (name, History { names, connections }) = (exchange.name(), history);
        let count = |so_far: &mut usize| std::mem::replace(so_far, *so_far + 1);
        let tries = count(names.entry(name.clone()).or_default());
        let reuses = if exchange.is_tcp() {
            count(connections.entry(exchange.peer).or_default())
        } else {
            0
        };
        Self { exchange: exchange.clone(), name, upstream, tries, reuses }
    }

    fn is_for(&self, start: &str) -> bool {
        self.name.starts_with(start)
    }

    fn has_edns(&self) -> bool {
        self.exchange.query.edns.is_some()
    }

    fn size_limit(&self) -> usize {
        if self.exchange.is_tcp() { 65_535 } else { self.exchange.query.max_payload().into() }
    }

    fn addresses(&self, count: u8) -> Message {
        let mut reply = self.exchange.reply(NoError);
        let name = reply.queries[0].name.clone();
        let data = (0..count).map(|index| RData::A(rdata::A::new(10, self.upstream, count, index)));
        reply.add_answers(data.map(|data| Record::from_rdata(name.clone(), 60, data)));
        reply
    }

    fn answer(&self, count: u8) {
        let mut reply = self.addresses(count);
        if dns::encode(&reply).len() > self.size_limit() {
            self.truncate_datagram(&mut reply);
        }
        self.exchange.send(&reply);
    }

    fn truncate_datagram(&self, reply: &mut Message) {
        if !self.exchange.is_tcp() {
            (reply.metadata.truncation, reply.answers) = (true, Vec::new());
        }
    }

    fn answer_after(&self, milliseconds: u64) {
        self.exchange.send_after(Duration::from_millis(milliseconds), self.addresses(1));
    }

    fn answer_unless(&self, is_struck: bool, fault: impl FnOnce(&Self)) {
        if is_struck { fault(self) } else { self.answer(1) }
    }

    fn fail(&self, code: ResponseCode) {
        self.exchange.send(&self.exchange.reply(code));
    }

    /// CoreDNS connects again at once, and would take the whole machine if this did not pause.
    fn hang_up(&self) {
        if self.exchange.is_tcp() {
            std::thread::sleep(Duration::from_millis(200));
        }
        self.exchange.hang_up();
    }

    fn send_edited(&self, edit: impl FnOnce(&mut Message)) {
        let mut reply = self.addresses(1);
        edit(&mut reply);
        self.exchange.send(&reply);
    }

    fn send_damaged(&self, damage: impl FnOnce(&mut Vec<u8>)) {
        let mut packet = dns::encode(&self.addresses(1));
        damage(&mut packet);
        self.exchange.send_bytes(&packet);
    }
}
