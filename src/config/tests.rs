//! What concerns a whole Corefile. Each directive has its own tests.

mod problems;
mod syntax;

use super::*;
use crate::directive::Hosts;
use crate::testing::*;

#[test]
fn blocks_settle_what_concerns_the_process() {
    let text = "a {\nreload 9s\nhealth {\nlameduck 1s\n}\n}\nb {\nreload 4s\nmultisocket\nhealth {\nlameduck 3s\n}\n}";
    let config = Config { blocks: blocks(text) };
    assert_eq!(
        (config.reload().unwrap().interval, config.lameduck()),
        (seconds(4.0), seconds(3.0))
    );
    assert!(config.shares_ports());
}

#[test]
fn a_service_adds_its_addresses_to_bind_once() {
    let text =
        "a {\nbind 192.0.2.10 service://n/dns\n}\nb {\nbind service://n/dns service://n/new\n}";
    let config = Config { blocks: blocks(text) };
    let services = config.blocks[1].bind_services.iter().map(|it| &it.name);
    assert_eq!(Vec::from_iter(services), ["dns", "new"]);
    let bound = |config: &Config, block: usize| {
        Vec::from_iter(config.blocks[block].all_addresses().map(|it| it.value))
    };
    assert_eq!(config.with_service_addresses(&[]), config);
    assert_eq!(bound(&config, 1), []);

    let both = ["192.0.2.10:53", "[2001:db8::a]:53"].map(address);
    let config = config.with_service_addresses(&both.map(|address| address.ip()));
    assert_eq!([bound(&config, 0), bound(&config, 1)], [both, both]);
}

#[test]
fn two_blocks_cannot_serve_one_zone_at_a_service() {
    let context = Context { default_port: 53, environment: &|_| None };
    let loads = |second| {
        let text = format!("a {{\nbind service://n/dns\n}}\na {{\nbind service://n/{second}\n}}");
        Config::from_text(&text, "Corefile", &context).config.is_some()
    };
    assert!(loads("other") && !loads("dns"));
}
