//! Seeded property tests of our parsers and our writer, with the checks that the fuzz targets use.

#[path = "../../fuzz/checks/mod.rs"]
mod checks;
mod generate;
mod mutations;
mod queries;
mod regressions;
mod replies;

use proptest::test_runner::{Config, RngSeed};

/// The same cases in every run, unless `PROPTEST_RNG_SEED` or `PROPTEST_CASES` asks for others.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(53), failure_persistence: None, ..Config::default() }
}

/// Spaces are ignored.
pub fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).expect("hexadecimal");
    (0..digits.len()).step_by(2).map(byte).collect()
}
