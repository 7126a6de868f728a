//! The fuzzers' seeds, each damaged in a few places.

use std::cell::Cell;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{TestRunner, contextualize_config};

use super::checks::query::Handled;
use super::checks::{corefile, hosts, reply, rules, state, zone};
use super::queries::SERVER;
use super::{hex, seeded};

#[derive(Debug, Clone)]
enum Edit {
    Set(u8),
    Insert(u8),
    Remove(usize),
    Repeat(Index, usize),
}

fn mutated(seeds: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = || prop_oneof![any::<u8>(), select(b"\0\x01\x0c\xc0\xff\n\r \"{}#.*:09")];
    let edit = prop_oneof![
        3 => byte().prop_map(Edit::Set),
        1 => byte().prop_map(Edit::Insert),
        1 => (1..12usize).prop_map(Edit::Remove),
        1 => (any::<Index>(), 1..40usize).prop_map(|(from, length)| Edit::Repeat(from, length)),
    ];
    (select(seeds), vec((any::<Index>(), edit), 1..4)).prop_map(|(mut bytes, edits)| {
        for (at, edit) in edits {
            let at = at.index(bytes.len() + 1);
            let (removed, added) = match edit {
                Edit::Set(byte) => (1, vec![byte]),
                Edit::Insert(byte) => (0, vec![byte]),
                Edit::Remove(length) => (length, Vec::new()),
                Edit::Repeat(from, length) => {
                    let source = &bytes[from.index(bytes.len() + 1)..];
                    (0, source.iter().copied().take(length).collect())
                }
            };
            bytes.splice(at..bytes.len().min(at + removed), added);
        }
        bytes
    })
}

/// `check` says whether its input was accepted. Unless some are and some are not, little was tested.
fn survives(seeds: Vec<Vec<u8>>, check: impl Fn(&[u8]) -> bool) {
    let verdicts = [Cell::new(0), Cell::new(0)];
    let result =
        TestRunner::new(contextualize_config(seeded(2000))).run(&mutated(seeds), |input| {
            verdicts[usize::from(check(&input))].update(|count| count + 1);
            Ok(())
        });
    result.unwrap();
    assert!(verdicts.iter().all(|count| count.get() >= 20), "refused, accepted: {verdicts:?}");
}

fn packets(text: &str) -> Vec<Vec<u8>> {
    text.lines().filter(|line| !line.starts_with('#')).map(hex).collect()
}

fn paragraphs(text: &str) -> Vec<Vec<u8>> {
    text.split("\n\n").map(Vec::from).collect()
}

#[test]
fn queries() {
    let is_served = |packet: &[u8]| match SERVER.check(packet) {
        Handled::Reply(reply) => reply[3] & 0xf == 0,
        other => other == Handled::Forwarded,
    };
    survives(packets(include_str!("../../fuzz/seeds/query.hex")), is_served);
}

#[test]
fn replies() {
    let seeds = packets(include_str!("../../fuzz/seeds/reply.hex"));
    seeds.iter().for_each(|seed| assert!(reply::check(seed), "{seed:02x?}"));
    survives(seeds, reply::check);
}

#[test]
fn hosts_files() {
    survives(paragraphs(include_str!("../../fuzz/seeds/hosts.txt")), hosts::check);
}

#[test]
fn corefiles() {
    let folder = corefile::Folder::default();
    let seeds = paragraphs(include_str!("../../fuzz/seeds/corefile.txt"));
    survives(seeds, |text| folder.check(text));
}

#[test]
fn state_files() {
    survives(
        vec![include_bytes!("../../../src/source/endpoints/state-v1.json").into()],
        state::check,
    );
}

#[test]
fn a_fuzzed_corefile_cannot_name_a_file_outside_its_folder() {
    let outside = testbed::scratch::Scratch::default();
    let file = outside.write("block", "a {\nhosts\n}\n");
    let folder = corefile::Folder::default();
    assert!(folder.check(b"import block.conf"));
    let sibling = format!("{}/block", outside.root().file_name().unwrap().display());
    let paths = [file.display().to_string(), format!("{{$UNSET}}{}", file.display())];
    let ways_up = ["..", ".{$UNSET}.", ".*", "1/../..", "a://../.."];
    for path in paths.into_iter().chain(ways_up.map(|up| format!("{up}/{sibling}"))) {
        assert!(!folder.check(format!("import {path}").as_bytes()), "{path}");
    }
}

#[test]
fn zone_files() {
    let seeds = paragraphs(include_str!("../../fuzz/seeds/zone.txt"));
    assert!(seeds.iter().all(|seed| zone::check(seed)));
    survives(seeds, zone::check);
}

#[test]
fn templates_and_rewrites() {
    let seeds = paragraphs(include_str!("../../fuzz/seeds/rules.txt"));
    assert!(seeds.iter().all(|seed| rules::check(seed)));
    survives(seeds, rules::check);
}
