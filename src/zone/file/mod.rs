//! Zone files (RFC 1035 section 5): their text, and the zone that is served from it.
//!
//! hickory-proto reads the data of the usual types, but its zone parser names no line, stops at the first error,
//! puts no bound on `$INCLUDE`, and misreads `@` in data, quotes within parentheses, and `\DDD`. So `words`,
//! `reader` and `record` take a file apart down to the data, and `fields` reads the types that it lacks.

mod answer;
mod data;
mod fields;
mod generate;
mod reader;
pub mod record;
mod store;
pub mod words;

pub use answer::Ending;
pub use data::{data_text, record_text};
pub use reader::{Contents, MAX_SIZE, read};
pub use store::FileZone;
