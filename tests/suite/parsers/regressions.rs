//! Inputs that once broke a check.

use sidecar_dns::internals::{Config, Context, Hosts};

use super::checks::{reply, zone};
use super::hex;

/// Pointers whose names would change under the writer's hands.
#[test]
fn a_pointer_must_lead_to_a_name_that_stays_as_it_is() {
    let question = "0161047465737400 00010001";
    let opt = "00 0029 04d0 00000000 0000";
    let address = "00010001 0000003c 0004 c0000201";
    for (case, counts, records) in [
        (
            "through opaque data to a name that moves up when the OPT goes",
            "0000 0000 0004",
            format!("{opt} 016200 {address} c00c ff000001 0000003c 0002 c023 c040 {address}"),
        ),
        (
            "through opaque data to a pointer in a TTL",
            "0003 0000 0000",
            format!(
                "c00c ff000001 0000c00c 0001 00 c00c ff000001 0000003c 0002 c020 c031 {address}"
            ),
        ),
        (
            "to a label that takes in a pointer which moves",
            "0000 0000 0004",
            format!(
                "{opt} 016200 {address} c00c 00060001 0000003c 0019 0102 c023 00 {} c041 {address}",
                "00".repeat(20)
            ),
        ),
    ] {
        let packet = hex(&format!("1234 8180 0001 {counts} {question} {records}"));
        assert!(testbed::dns::Message::from_vec(&packet).is_ok(), "{case}");
        assert!(!reply::check(&packet), "{case}");
    }
}

/// The time once grew with the square of the length, to minutes for this.
#[test]
fn a_word_of_a_million_braces_is_read() {
    let word = "{".repeat(1_000_000) + "}";
    let text = format!(". {{\nhosts {word}\n}}");
    let config = Config::from_text(&text, "Corefile", &Context::of_process(53)).config.unwrap();
    assert!(config.blocks[0].all::<Hosts>()[0].file.path.as_os_str() == &*word);
}

#[test]
fn an_alias_at_the_apex_leaves_the_zone_its_soa() {
    let (soa, alias) = ("@ 60 SOA ns admin 1 1 1 1 1\n@ NS ns\n", "@ 60 CNAME example.org.\n");
    assert!(zone::check([soa, alias].concat().as_bytes()));
    assert!(zone::check([alias, soa].concat().as_bytes()));
}
