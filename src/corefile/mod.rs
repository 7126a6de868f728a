//! Corefile text to a tree of words, and the values that directives make of them. It knows no directive.
//!
//! Text passes through `lexer` (words), `syntax` (a tree) and `imports` (snippets and files expanded).
//! Every step reports to the same list of problems and goes on, so that one run shows them all.

mod budget;
mod imports;
mod lexer;
mod placeholders;
mod problem;
mod syntax;
mod values;
mod zones;

pub use imports::{expand, expand_foreign, read_corefile};
pub use lexer::quote;
pub use placeholders::{CLUSTER_DNS_PLACEHOLDER, Variables};
pub use problem::{Located, Location, Problem, Problems, Severity, suggestion};
pub use syntax::Node;
pub use values::{go_duration, listen_address, overlap, reaches};
pub use zones::{Zones, zone_names};
