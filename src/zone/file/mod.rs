//! Zone files (RFC 1035 section 5): their text, and the zone that is served from it.
//!
//! hickory-proto reads most record data, but its zone parser names no line, stops at the first error, puts no
//! bound on `$INCLUDE`, and misreads `@` in data, quotes within parentheses, and `\DDD`. So `words`, `record`
//! and `reader` take a file apart down to the data.

mod reader;
pub mod record;
pub mod words;
mod zone;

pub use reader::{Contents, MAX_SIZE, PlacedRecord, read};
pub use zone::FileZone;
