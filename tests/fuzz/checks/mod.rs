//! What must hold for any input to each of our parsers. A check panics if it does not.
//!
//! The fuzz targets and the seeded tests in `tests/suite/parsers` both call these.

pub mod corefile;
pub mod hosts;
pub mod query;
pub mod reply;
pub mod rules;
pub mod state;
pub mod zone;

mod message;

use sidecar_dns::internals::{Config, Context};

fn config(text: &str) -> Config {
    let loaded = Config::from_text(text, "Corefile", &Context::of_process(1053));
    loaded.config.unwrap_or_else(|| panic!("{:?}", loaded.problems))
}
