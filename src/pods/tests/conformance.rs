//! The same random changes and packets go through the model and through two real programs on a real interface.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use etherparse::PacketBuilder;
use fastrand::Rng;
use rustix::net::netdevice::name_to_index;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use socket2::{Domain, Socket, Type};
use testbed::namespace::isolated;
use testbed::node::pod::Pod;

use super::messages::{self, Content, OWN_ZONE, Spelling};
use super::program::{self, Fate, Frame, Program, Shape, VIEW};
use crate::pods::attach;
use crate::pods::kernel::entry::{KernelEntry, Life, normalize};
use crate::pods::kernel::frame::{self, Datagram, Host};
use crate::pods::kernel::layout::{
    Denial, EntryKey, Flow, NameKey, PodSerial, Report, ServerView, Signature,
};
use crate::pods::kernel::maps::Maps;
use crate::pods::kernel::{Change, Kernel, Packet, Time};
use crate::sys::bpf::{self, Direction};
use crate::testing::{address, name};
use crate::wire::{Query, Rcode, RecordType};

const POD: PodSerial = PodSerial(1024 + 7);
const STEPS: usize = 20_000;
/// No interface has it, so the kernel's own IP stack ignores these frames.
const HARDWARE: [u8; 6] = [2, 0, 0, 0, 0, 1];
const ETHERNET_HEADER: usize = 14;
const NAMES: [&str; 5] =
    ["web.shop.svc.c", "com.svc.c", "a.com.svc.c", "telecom.svc.c", "api.own.test"];

/// One end of the veth.
struct End {
    index: u32,
    sender: Socket,
    /// For IPv4 and IPv6. They get what the programs have let in.
    receivers: [Socket; 2],
}

impl End {
    fn open(interface: &str) -> Self {
        let open = |ether_type: u16| {
            let socket =
                Socket::new(Domain::PACKET, Type::RAW, Some(i32::from(ether_type.to_be()).into()));
            socket
                .inspect(|it| it.set_read_timeout(Some(testbed::wait::PATIENCE)).unwrap())
                .unwrap()
        };
        let sender = open(0);
        Self {
            index: name_to_index(&sender, interface).unwrap(),
            sender,
            receivers: [0x0800, 0x86dd].map(open),
        }
    }

    fn send(&self, bytes: &[u8], mark: u32) {
        self.sender.set_mark(mark).unwrap();
        // It fails for a frame that a program drops.
        let _ = bpf::send_frame(self.sender.as_fd(), self.index, bytes);
    }

    /// All that has come before a last frame, which `other` sends now.
    fn receive(&mut self, other: &Self) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        for (receiver, host) in self.receivers.iter_mut().zip(["192.0.2.9:9", "[2001:db8::9]:9"]) {
            let last = encode(&Frame::new(address(host), address(host), Vec::new()));
            other.send(&last, 0);
            let mut buffer = [0; 2048];
            loop {
                let length = receiver.read(&mut buffer).unwrap();
                match &buffer[..length] {
                    frame if frame == last => break,
                    frame if frame.starts_with(&HARDWARE) => frames.push(frame.into()),
                    _ => {}
                }
            }
        }
        frames
    }
}

fn host(address: SocketAddr) -> Host {
    Host { hardware: HARDWARE, address }
}

fn encode(frame: &Frame) -> Vec<u8> {
    let missing = if let Shape::FirstFragment(missing) = frame.shape { missing } else { 0 };
    let payload = [&frame.payload[..], &vec![0; missing]].concat();
    let mut bytes = frame::build(host(frame.from), host(frame.to), frame.signature, &payload);
    let (ip, link) = (ETHERNET_HEADER, PacketBuilder::ethernet2(HARDWARE, HARDWARE));
    bytes.truncate(bytes.len() - missing);
    let (mut error, length) = (Vec::new(), (bytes.len() - ip) as u16);
    match (frame.shape, frame.from, frame.to) {
        (Shape::FirstFragment(_), SocketAddr::V4(_), _) => {
            bytes[ip + 2..ip + 4].copy_from_slice(&length.to_be_bytes());
            bytes[ip + 6] = 0x20;
        }
        (Shape::FirstFragment(_), ..) => {
            bytes[ip + 4..ip + 6].copy_from_slice(&(length - 40 + 8).to_be_bytes());
            bytes[ip + 6] = 44;
            bytes.splice(ip + 40..ip + 40, [17, 0, 0, 1, 0, 0, 0, 7]);
        }
        (Shape::IcmpError, SocketAddr::V4(from), SocketAddr::V4(to)) => {
            let builder =
                link.ipv4(to.ip().octets(), from.ip().octets(), 64).icmpv4_raw(3, 3, [0; 4]);
            builder.write(&mut error, &bytes[ip..]).unwrap();
        }
        (Shape::IcmpError, SocketAddr::V6(from), SocketAddr::V6(to)) => {
            let builder =
                link.ipv6(to.ip().octets(), from.ip().octets(), 64).icmpv6_raw(1, 4, [0; 4]);
            builder.write(&mut error, &bytes[ip..]).unwrap();
        }
        _ => {}
    }
    if error.is_empty() { bytes } else { error }
}

/// What is compared of a frame. The program may leave a checksum to the network card.
fn essence(bytes: &[u8]) -> String {
    match Datagram::parse(bytes)
        .filter(|it| [it.from, it.to].iter().any(|it| it.address.port() == 53))
    {
        Some(Datagram { from, to, payload, size, .. }) => {
            let signature =
                &bytes[ETHERNET_HEADER + if from.address.is_ipv4() { 4 } else { 2 }..][..2];
            format!("{} > {} {signature:x?} {size} {payload:x?}", from.address, to.address)
        }
        None => format!("{bytes:x?}"),
    }
}

#[derive(Debug, Default, PartialEq)]
struct Outcome {
    left: Vec<String>,
    arrived: Vec<String>,
    /// For each program.
    reports: Vec<Vec<(Report, String)>>,
}

#[derive(Clone)]
enum Step {
    Change(usize, Change),
    NewGeneration(usize),
    Leave(Frame),
    Arrive(Frame),
}

fn run_model(programs: &mut [Program], step: Step, now: Time) -> Outcome {
    let fate = match step {
        Step::Change(server, change) => programs[server]
            .apply(change)
            .map(|(pod, frame)| program::leave(programs, pod, frame, now)),
        Step::NewGeneration(server) => {
            programs[server].generation += 1;
            None
        }
        Step::Leave(frame) => Some(program::leave(programs, POD, frame, now)),
        Step::Arrive(frame) => Some(program::arrive(programs, POD, frame, now)),
    };
    let mut outcome = Outcome::default();
    match fate {
        Some(Fate::Left(frame)) => outcome.left.push(essence(&encode(&frame))),
        Some(Fate::Arrived(frame)) => outcome.arrived.push(essence(&encode(&frame))),
        _ => {}
    }
    for program in programs {
        let reports = program.ring.drain(..);
        outcome
            .reports
            .push(reports.map(|(it, frame)| (timeless(it), essence(&encode(&frame)))).collect());
    }
    outcome
}

fn timeless(report: Report) -> Report {
    Report { time: Time(0), interface: 0, ..report }
}

struct Real {
    pod: End,
    node: End,
    kernels: Vec<Kernel>,
    programs: Vec<attach::Program>,
}

impl Real {
    fn start(servers: &[SocketAddr]) -> Self {
        let namespace = Pod::behind_veth("veth0", 2);
        let (pod, node) = (namespace.run(|| End::open("eth0")), End::open("veth0"));
        let mut real = Self { pod, node, kernels: Vec::new(), programs: Vec::new() };
        for _ in 0..2 {
            let program = attach::Program::load().unwrap();
            let maps = program.maps().map(|it| it.try_clone_to_owned().unwrap());
            let mut kernel = Kernel::new(Maps::open(maps.into()).unwrap());
            kernel.shared().mark.store(program.mark(), Relaxed);
            kernel.shared().generation.store(1, Relaxed);
            let view = ServerView { id: VIEW, is_intercepted: true };
            kernel.set_servers(servers.iter().map(|&it| (it, view)).collect()).unwrap();
            kernel
                .set_names(BTreeMap::from([(NameKey::zone(VIEW, name(OWN_ZONE).view()), true)]))
                .unwrap();
            let (stub, index) = (program.stub(POD).unwrap(), real.pod.index);
            let socket = namespace.run(|| {
                for direction in [Direction::Ingress, Direction::Egress] {
                    bpf::attach_tcx(stub.as_fd(), index, direction).expect("a kernel with TCX");
                }
                Socket::new(Domain::PACKET, Type::RAW, None).unwrap()
            });
            socket.set_mark(program.mark()).unwrap();
            kernel.add_pod(POD, socket.into());
            // The later one runs first.
            real.kernels.insert(0, kernel);
            real.programs.insert(0, program);
        }
        real
    }

    fn run(&mut self, step: Step) -> Outcome {
        match step {
            Step::Change(server, change) => self.kernels[server].apply(change),
            Step::NewGeneration(server) => {
                _ = self.kernels[server].shared().generation.fetch_add(1, Relaxed)
            }
            Step::Leave(frame) => self.pod.send(&encode(&frame), frame.mark),
            Step::Arrive(frame) => self.node.send(&encode(&frame), 0),
        }
        let essences = |frames: Vec<Vec<u8>>| frames.iter().map(|it| essence(it)).collect();
        let (left, arrived) =
            (essences(self.node.receive(&self.pod)), essences(self.pod.receive(&self.node)));
        let reports = self.kernels.iter_mut().map(|kernel| {
            let mut frame = Vec::new();
            Vec::from_iter(std::iter::from_fn(|| {
                Some((timeless(kernel.next_report(&mut frame)?), essence(&frame)))
            }))
        });
        Outcome { left, arrived, reports: reports.collect() }
    }
}

/// From few enough choices that entries, gates and packets often meet.
fn random_step(
    random: &mut Rng,
    living: usize,
    interface: u32,
    is_late: bool,
    serial: u64,
) -> Step {
    let ms = Duration::from_millis;
    let family = [
        ["192.0.2.2", "198.51.100.10", "198.51.100.99"],
        ["[2001:db8::2]", "[2001:db8:5::a]", "[2001:db8:5::b]"],
    ];
    let [client, server, other] = family[usize::from(random.u8(..4) == 0)];
    let client = address(&format!("{client}:{}", [40000, 40000, 61001][random.usize(..3)]));
    let server =
        address(&format!("{}:53", if is_late && random.u8(..20) == 0 { other } else { server }));
    let asked = name(NAMES[random.usize(..NAMES.len())]);
    let record_type =
        [RecordType::A, RecordType::A, RecordType::AAAA, RecordType::MX][random.usize(..4)];
    let cookie =
        [None, None, Some((8, random.u8(..))), Some((24, random.u8(..)))][random.usize(..4)];
    let spelling = Spelling { capitals: if random.bool() { 0 } else { random.u32(..) }, cookie };
    let packet = messages::query(&asked, record_type, 7, spelling);
    let query = Query::parse(&packet).unwrap();
    let content = [
        Content::of(Ipv4Addr::LOCALHOST),
        Content::empty(Rcode::NXDOMAIN),
        Content::empty(Rcode::REFUSED),
    ];
    let (content, ttl) = (content[random.usize(..3)], random.u32(2..6));
    let reply = messages::reply(&query, content, ttl, [1, 1, 30, 80][random.usize(..4)]);
    let (now, which) = (Time::now(), random.usize(..living));
    let (past, future) = (Time(now.0 - random.u64(1..3000) * 1_000_000), now + ms(600_000));
    let rarely_future = if random.u8(..8) == 0 { future } else { Time(0) };
    let flow = Flow::new(POD, client, server, &packet);
    let flow = if random.usize(..4) == 0 { flow.without_server() } else { flow };
    let (question, answer) =
        (Frame::new(client, server, packet.clone()), Frame::new(server, client, reply.clone()));
    let send = |Frame { from, to, payload, .. }, signature| {
        Change::Send(Packet {
            pod: POD,
            interface,
            from: host(from),
            to: host(to),
            signature,
            payload,
        })
    };
    let change = match random.u8(..50) {
        0..12 => return Step::Leave(Frame { mark: random.u32(..2), ..question }),
        12..17 => return Step::Arrive(answer),
        17 => return Step::Arrive(Frame { shape: Shape::FirstFragment(800), ..answer }),
        18 => {
            let signature = [None, Some(Signature::Retry)][random.usize(..2)];
            return Step::Arrive(Frame { shape: Shape::IcmpError, signature, ..question });
        }
        19 => {
            let signature =
                [None, Some(Signature::SoleReply), Some(Signature::RacingReply)][random.usize(..3)];
            let answer = Frame::new(server, client, messages::reply(&query, content, ttl, 1));
            return Step::Leave(Frame { shape: Shape::IcmpError, signature, ..answer });
        }
        20 if random.u8(..20) == 0 => return Step::NewGeneration(which),
        20..23 => {
            let until = if random.u8(..4) == 0 { past } else { future };
            Change::Heartbeat { until, watched_from: rarely_future }
        }
        23 => Change::ServicesSince(past),
        24 => Change::EntriesSince(POD, if random.bool() { past } else { rarely_future }),
        25 | 26 => Change::OutageSince(POD, [now, now, past, Time(0)][random.usize(..4)]),
        27..35 if content.rcode.is_conclusive() => {
            let life = Life { lasts: ms(ttl as u64 * 1000), ttl: Some(ttl), rotates: false };
            let mut entry = KernelEntry::new(&query, &reply, past, life).unwrap();
            (entry.header.serial, entry.header.slot) = (serial, random.u16(..));
            entry.header.generation = [0, 0, random.u32(1..12)][random.usize(..3)];
            (entry.header.dependencies, entry.header.may_be_stale) =
                (random.u8(..4), random.bool());
            Change::StoreEntry(
                EntryKey::new(POD, client.ip(), VIEW, &normalize(&query)).unwrap().into(),
                entry,
            )
        }
        35 | 36 => {
            let denied = messages::reply(&query, Content::empty(Rcode::NXDOMAIN), ttl, 1);
            let denial =
                Denial::new(asked.view(), messages::parse(&query, &denied).view(), past, ttl)
                    .unwrap();
            Change::StoreDenial(VIEW, name("com.svc.c"), Denial { generation: 0, ..denial }.into())
        }
        37..40 => Change::AddGate { flow, until: future, adds_ticket: random.bool() },
        40..43 => Change::RemoveGate { flow, is_pod_s_last: false },
        43 | 44 => {
            send(answer, Some([Signature::SoleReply, Signature::RacingReply][random.usize(..2)]))
        }
        _ => send(
            question,
            [None, Some(Signature::Retry), Some(Signature::AskExpired)][random.usize(..3)],
        ),
    };
    Step::Change(which, change)
}

#[test]
#[ignore = "needs root namespaces clang"]
fn the_model_does_what_the_programs_do() {
    isolated(|| {
        let servers = ["198.51.100.10:53", "[2001:db8:5::a]:53"].map(address);
        let mut real = Real::start(&servers);
        let model = |it: &attach::Program| Program::new(it.mark(), servers.into(), 100);
        let mut programs = Vec::from_iter(real.programs.iter().map(model));
        // Frames keep their order only on one CPU.
        let mut cpus = CpuSet::new();
        cpus.set(sched_getcpu());
        sched_setaffinity(None, &cpus).unwrap();
        let (mut random, mut seen) = (Rng::with_seed(53), BTreeMap::<_, usize>::new());
        let mut sizes = foldhash::HashMap::default();
        for count in 0..STEPS {
            if count == STEPS * 3 / 4 {
                real.programs.pop().unwrap().unload();
                programs[1].is_loaded = false;
            }
            let is_late = count > STEPS * 9 / 10;
            let mut step = random_step(
                &mut random,
                real.programs.len(),
                real.pod.index,
                is_late,
                count as u64 + 1,
            );
            match &mut step {
                // As the core does, since an entry of another size would stay in its own map.
                Step::Change(server, Change::StoreEntry(key, entry)) => {
                    if let Some(size) = sizes.insert((*server, **key), entry.size()) {
                        real.kernels[*server].apply(Change::RemoveEntry(key.clone(), size));
                    }
                }
                Step::Change(server, Change::StoreDenial(_, _, denial)) => {
                    denial.generation = programs[*server].generation
                }
                _ => {}
            }
            let (before, outcome, after) = (Time::now(), real.run(step.clone()), Time::now());
            // A second may have ended between the two times.
            let (spare, mut modelled) =
                (programs.clone(), run_model(&mut programs, step.clone(), before));
            if modelled != outcome {
                programs = spare;
                modelled = run_model(&mut programs, step, after);
            }
            assert_eq!(outcome, modelled, "the real programs and the model, at step {count}");
            for (report, _) in outcome.reports.iter().flatten() {
                let Report { kind, is_stale, is_claimed, is_asked_by_server, .. } = report;
                *seen
                    .entry((*kind as u8, *is_stale, *is_claimed, *is_asked_by_server))
                    .or_default() += 1;
            }
        }
        assert!(seen.len() >= 10, "too few kinds of report were compared: {seen:?}");
    });
}
