//! Unusual and malformed packets.

use std::io::Write;

use testbed::dns::{self, RecordType, ResponseCode};
use testbed::process::{command, run};
use testbed::sidecar::Sidecar;
use testbed::wait::PATIENCE;

use crate::parsers::hex;
use crate::site;

fn server() -> Sidecar {
    site().start_block("errors\nmultisocket 1\nhosts /dev/null test {\n192.0.2.1 a.test\n}")
}

/// What dig must show.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Shown<'a> {
    opcode: &'a str,
    status: &'a str,
    flags: &'a str,
    answers: &'a str,
    /// The EDNS version and flags.
    edns: Option<&'a str>,
}

impl<'a> Shown<'a> {
    fn read(output: &'a str) -> Self {
        let between = |start: &str, end: &str| Some(output.split_once(start)?.1.split_once(end)?.0);
        let field = |start, end| between(start, end).unwrap_or_else(|| panic!("{start}\n{output}"));
        Self {
            opcode: field("opcode: ", ","),
            status: field("status: ", ","),
            flags: field(";; flags: ", ";"),
            answers: field("ANSWER: ", ","),
            edns: between("; EDNS: ", ";"),
        }
    }
}

#[test]
#[ignore = "needs dig"]
fn the_checks_of_rfc_8906_section_8_pass() {
    let server = server();
    let crowd: String = (1..100).map(|host| format!("192.0.2.{host} test\n")).collect();
    let crowded = site().start_block(&format!("hosts /dev/null test {{\n{crowd}}}"));
    let dig = |server: &Sidecar, options: &str| {
        let address = server.site.dns;
        let common = format!("-r +noad +norec +nocookie +tries=1 +time=20 -p {}", address.port());
        let arguments = format!("@{} {common} {options}", address.ip());
        run(command("dig").args(arguments.split(' ')))
    };
    let soa =
        Shown { opcode: "QUERY", status: "NOERROR", flags: "qr aa", answers: "1", edns: None };
    let edns = Shown { edns: Some("version: 0, flags:"), ..soa };
    let badvers = Shown { status: "BADVERS", flags: "qr", answers: "0", ..edns };
    let with_do = Some("version: 0, flags: do");
    let notimp = Shown { opcode: "RESERVED15", status: "NOTIMP", edns: None, ..badvers };
    for (options, expected) in [
        ("+noedns soa test", soa),
        ("+noedns type1000 test", Shown { answers: "0", ..soa }),
        ("+noedns +cd soa test", Shown { flags: "qr aa cd", ..soa }),
        ("+noedns +ad soa test", soa),
        ("+noedns +zflag soa test", soa),
        ("+noedns +rec soa test", Shown { flags: "qr aa rd", ..soa }),
        ("+noedns +opcode=15 +header-only", notimp),
        ("+noedns +tcp soa test", soa),
        ("+edns=0 soa test", edns),
        ("+edns=1 +noednsneg soa test", badvers),
        ("+edns=0 +ednsopt=100 soa test", edns),
        ("+edns=0 +ednsflags=0x40 soa test", edns),
        ("+edns=1 +noednsneg +ednsflags=0x40 soa test", badvers),
        ("+edns=1 +noednsneg +ednsopt=100 soa test", badvers),
        ("+edns=0 +dnssec soa test", Shown { edns: with_do, ..edns }),
        ("+edns=1 +noednsneg +dnssec soa test", Shown { edns: with_do, ..badvers }),
        ("+edns=0 +cookie +nsid +expire +subnet=0.0.0.0/0 soa test", edns),
    ] {
        let output = dig(&server, options);
        assert_eq!(Shown::read(&output), expected, "{options}\n{output}");
        assert_eq!(
            output.contains("ANSWER SECTION:\ntest.\t"),
            expected.answers == "1",
            "{output}"
        );
        for echo in ["MBZ", "OPT=100", "malformed"] {
            assert!(!output.contains(echo), "{options}\n{output}");
        }
    }
    // The RFC asks for a signed zone's keys. We sign nothing, so addresses make the reply too long.
    let output = dig(&crowded, "+dnssec +bufsize=512 +ignore a test");
    let truncated = Shown { flags: "qr aa tc", answers: "29", edns: with_do, ..edns };
    assert_eq!(Shown::read(&output), truncated, "{output}");
}

const QUESTION: &str = "0161047465737400 00010001";
const OPT: &str = "00 0029 04d0 00000000 0000";

/// Each has the ID 1, and the code that it gets, if it gets any.
fn odd_packets() -> Vec<(&'static str, Vec<u8>, Option<ResponseCode>)> {
    use ResponseCode::{FormErr, NoError, NotImp, Refused};
    let packet = |flags: &str, [questions, answers, additionals]: [u16; 3], body: &str| {
        hex(&format!("0001 {flags} {questions:04x} {answers:04x} 0000 {additionals:04x} {body}"))
    };
    let query = |counts, body: &str| packet("0000", counts, body);
    let long_label = format!("40{}00 00010001", "61".repeat(64));
    let long_name = format!("{}00 00010001", "0161".repeat(128));
    let signed = format!("{QUESTION} 016b00 00fa00ff 00000000 0013 016800 {}", "00".repeat(16));
    let named_opt = format!("{QUESTION} 0161{OPT}");
    vec![
        ("empty", Vec::new(), None),
        ("less than a header", vec![0; 11], None),
        ("a response", packet("8000", [1, 0, 0], QUESTION), None),
        ("a broken response", packet("8001", [9, 9, 9], "ff"), None),
        ("a response to a NOTIFY", packet("a000", [1, 0, 0], QUESTION), None),
        ("no question", query([0, 0, 0], ""), Some(FormErr)),
        ("a missing question", query([1, 0, 0], ""), Some(FormErr)),
        ("two questions", query([2, 0, 0], &QUESTION.repeat(2)), Some(FormErr)),
        ("no class", query([1, 0, 0], "016100 0001"), Some(FormErr)),
        ("a pointer to itself", query([1, 0, 0], "c00c 00010001"), Some(FormErr)),
        ("a pointer past the end", query([1, 0, 0], "ffff 00010001"), Some(FormErr)),
        ("a label of 64 bytes", query([1, 0, 0], &long_label), Some(FormErr)),
        ("a name of 257 bytes", query([1, 0, 0], &long_name), Some(FormErr)),
        ("counts that lie", query([1, 65535, 65535], QUESTION), Some(FormErr)),
        ("two OPTs", query([1, 0, 2], &[QUESTION, OPT, OPT].concat()), Some(FormErr)),
        ("an OPT as an answer", query([1, 1, 0], &[QUESTION, OPT].concat()), Some(FormErr)),
        ("an OPT with a name", query([1, 0, 1], &named_opt), Some(FormErr)),
        ("NOTIFY", packet("2000", [1, 0, 0], QUESTION), Some(NotImp)),
        ("a broken UPDATE", packet("2800", [1, 1, 1], "ff"), Some(NotImp)),
        ("a signature", query([1, 0, 1], &signed), Some(Refused)),
        ("class CH", query([1, 0, 0], "0161047465737400 00010003"), Some(Refused)),
        ("AXFR", query([1, 0, 0], "047465737400 00fc0001"), Some(Refused)),
        ("bytes after the question", query([1, 0, 0], &[QUESTION, "ffff"].concat()), Some(NoError)),
    ]
}

/// Sends a good query after each odd packet. They are answered in order, so silence shows without a wait.
fn try_each(mut exchange: impl FnMut(&[&[u8]]) -> Vec<u8>) {
    let mut good = dns::query("a.test", RecordType::A);
    good.metadata.id = 2;
    for (case, packet, code) in odd_packets() {
        let mut reply = dns::decode(&exchange(&[&packet, &dns::encode(&good)]));
        if let Some(code) = code {
            assert_eq!((reply.metadata.id, reply.metadata.response_code), (1, code), "{case}");
            reply = dns::decode(&exchange(&[]));
        }
        assert_eq!(reply.metadata.id, 2, "{case}");
        assert_eq!(dns::answers(&reply), ["192.0.2.1"], "after {case}");
    }
}

#[test]
fn odd_packets_get_their_errors_and_leave_no_log() {
    let mut server = server();
    let socket = dns::udp_socket(server.site.dns, PATIENCE).unwrap();
    let mut stream = dns::connect(server.site.dns);
    stream.set_nodelay(true).unwrap();
    let rounds = 20;
    for _ in 0..rounds {
        try_each(|packets| {
            packets
                .iter()
                .for_each(|packet| assert_eq!(socket.send(packet).unwrap(), packet.len()));
            dns::receive(&socket).unwrap()
        });
        try_each(|packets| {
            packets.iter().for_each(|packet| stream.write_all(&dns::frame(packet)).unwrap());
            dns::read_frame(&mut stream).unwrap()
        });
    }
    let dropped = |reason| server.metric("sidecar_dns_dropped_packets_total", &[reason]);
    assert_eq!(dropped("too_short"), f64::from(rounds * 2 * 2));
    assert_eq!(dropped("response"), f64::from(rounds * 2 * 3));
    assert_eq!(server.metric("coredns_panics_total", &[]), 0.0);

    // Only at the exit is the log sure to be complete.
    drop(stream);
    server.process.signal(testbed::process::Signal::TERM);
    assert!(server.process.wait_for_exit().success());
    let log = server.process.log();
    assert!(log.lines().count() < 5 && log.lines().all(|line| line.starts_with("[INFO]")), "{log}");
}
