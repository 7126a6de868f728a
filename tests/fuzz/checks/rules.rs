//! `template` and `rewrite` lines, and a name: if the lines load, the name gets a well-formed reply.

use std::net::Ipv4Addr;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use sidecar_dns::internals::{
    Arrival, Config, Context, Form, Name, Outcome, Pipeline, Pool, Protocol, Question, RecordType,
    escape,
};
use tokio::runtime::{Builder, Runtime};

use super::message::Message;

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().build().unwrap());

/// The first line is a name, whose bytes are taken as they are. Returns whether the other lines loaded.
pub fn check(input: &[u8]) -> bool {
    let (name, lines) = input.split_at(input.iter().position(|byte| *byte == b'\n').unwrap_or(0));
    let text = format!(". {{\n{}\n}}", String::from_utf8_lossy(lines));
    // Nothing may reach for a file or the network.
    if ["import", "tls"].iter().any(|word| text.contains(word))
        || text.contains("{$")
        || text.contains("{%")
    {
        return false;
    }
    let context = Context { default_port: 53, environment: &|_| None };
    let Some(config) = Config::from_text(&text, "Corefile", &context).config else { return false };
    let mut directives = config.blocks.iter().flat_map(|block| block.names());
    if !directives
        .all(|name| matches!(name, "template" | "rewrite" | "dns64" | "whoami" | "loadbalance"))
    {
        return false;
    }
    let mut pool = Pool::new(Arc::new(|_| Vec::new()));
    let pipeline =
        Pipeline::start(&config, &mut pool, &Pipeline::default(), RUNTIME.handle()).unwrap();
    let name =
        Name::from_escaped(&Vec::from_iter(name.split(|byte| *byte == b'.').map(escape)).join("."))
            .unwrap_or(Name::root());
    let local = Ipv4Addr::LOCALHOST.into();
    let arrival =
        Arrival { client: (local, 1).into(), local, protocol: Protocol::Tcp, time: Instant::now() };
    // Each alias may lead to as many records again, 8 deep.
    let most_records = 9 * (text.split_whitespace().count() + 2);
    for record_type in
        [RecordType::A, RecordType::AAAA, RecordType::TXT, RecordType::MX, RecordType::ANY]
    {
        let (query, mut reply) =
            (Question::probe(name.clone(), record_type, true).encode(7, Form::BARE), Vec::new());
        // The router turns a panic into silence.
        assert!(matches!(
            pipeline.routers[0].handle(&query, &arrival, &mut reply),
            Outcome::Replied
        ));
        assert_eq!(reply[12..query.len()], query[12..], "the question");
        let message = Message::read(&reply).expect("what we send, hickory can read");
        assert!(message.trailing == 0 && message.records.len() <= most_records);
    }
    true
}
