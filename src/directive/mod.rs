//! The directives: one module each, and the table that orders them.
//!
//! No directive imports another. What one must know of the others, it finds in [`BlockSettings`].

mod acl;
mod any;
mod bind;
mod block;
mod bufsize;
mod cache;
mod cancel;
mod chaos;
mod debug;
mod dns64;
mod endpoints;
mod errors;
mod file;
mod forward;
mod health;
mod hosts;
mod loadbalance;
mod log;
mod r#loop;
mod metadata;
mod multisocket;
mod nsid;
mod pprof;
mod prometheus;
mod ready;
mod reload;
mod rewrite;
mod root;
mod row;
mod search_shortcut;
mod service_watch;
mod sources;
mod startup;
mod template;
mod unsupported;
mod whoami;

pub use block::{BlockKey, BlockSettings};
#[cfg(test)]
pub(crate) use cache::Cache;
pub use debug::Debug;
pub use endpoints::Endpoints;
#[cfg(test)]
pub(crate) use forward::Forward;
pub use health::Health;
pub use hosts::Hosts;
pub use multisocket::Multisocket;
pub use prometheus::{Prometheus, collect_queries, unrouted_observer};
pub use ready::Ready;
pub use reload::Reload;
pub use row::{Methods, Row};
pub use startup::{Engines, Predecessor, Startup};
pub use unsupported::unknown_directive;

use crate::chain::{Chain, Plugin};
use crate::corefile::{Located, Node, Problem, Problems};

/// Directives are parsed and started in this order, and a query meets them in it. It is CoreDNS's order, except that
/// `cache` follows the sources, so that a cached negative answer cannot hide a new local name.
pub const TABLE: &[Row] = &[
    Row::of::<root::Root>(),
    Row::of::<metadata::Metadata>(),
    Row::of::<cancel::Cancel>(),
    Row::of::<pprof::Pprof>(),
    Row::of::<debug::Debug>(),
    Row::of::<bind::Bind>(),
    Row::of::<multisocket::Multisocket>(),
    Row::of::<reload::Reload>(),
    Row::of::<health::Health>(),
    Row::of::<ready::Ready>(),
    Row::of::<bufsize::Bufsize>(),
    Row::of::<prometheus::Prometheus>(),
    Row::of::<errors::Errors>(),
    Row::of::<log::Log>(),
    Row::of::<nsid::Nsid>(),
    Row::of::<dns64::Dns64>(),
    Row::of::<any::Any>(),
    Row::of::<chaos::Chaos>(),
    Row::of::<loadbalance::Loadbalance>(),
    Row::of::<rewrite::Rewrite>(),
    Row::of::<acl::Acl>(),
    Row::Stage(cache::cap_local_ttls),
    Row::of::<template::Template>(),
    Row::of::<endpoints::Endpoints>(),
    Row::of::<hosts::Hosts>(),
    Row::Stage(sources::serve),
    Row::of::<file::File>(),
    Row::of::<cache::Cache>(),
    Row::of::<service_watch::ServiceWatchDirective>(),
    Row::of::<search_shortcut::SearchShortcut>(),
    Row::of::<r#loop::Loop>(),
    Row::of::<forward::Forward>(),
    Row::of::<whoami::Whoami>(),
];

/// The names of all directives, in alphabetical order.
pub fn names() -> Vec<&'static str> {
    let mut names: Vec<_> = TABLE.iter().filter_map(Row::name).collect();
    names.sort_unstable();
    names
}

/// The directives that a block has, in the table's order.
pub fn used_by(block: &BlockSettings) -> impl Iterator<Item = &'static Methods> {
    TABLE.iter().filter_map(Row::directive).filter(|it| it.is_in(block))
}

/// Starts a block's directives. It goes on after one that fails, so that all the problems are found.
pub fn start_all(mut startup: Startup<'_>) -> Result<(Chain, Engines), Problems> {
    let mut problems = Problems::default();
    for row in TABLE {
        startup.plugin = row.name().map_or(Plugin::NONE, plugin_named);
        match row {
            Row::Stage(start) => start(&mut startup),
            Row::Directive(directive) if directive.is_in(startup.block) => {
                (directive.start)(&mut startup).unwrap_or_else(|found| problems.add_all(found));
            }
            Row::Directive(_) => {}
        }
    }
    if problems.has_errors() { Err(problems) } else { Ok(startup.finish()) }
}

/// Whether the block has a directive that comes after the one called `name`, and can answer.
fn has_answers_after(block: &BlockSettings, name: &str) -> bool {
    block.answering().any(|other| plugin_named(other).0 > plugin_named(name).0)
}

/// What this server calls itself, unless a directive gives another name.
fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub(crate) fn plugin_named(name: &str) -> Plugin {
    let index = TABLE.iter().position(|row| row.name() == Some(name));
    index.map_or(Plugin::NONE, |index| Plugin(index as u8 + 1))
}

/// The directive's name, or an empty string for [`Plugin::NONE`].
pub(crate) fn plugin_name(plugin: Plugin) -> &'static str {
    usize::from(plugin.0).checked_sub(1).and_then(|index| TABLE[index].name()).unwrap_or_default()
}

/// A directive's settings, as one line of a Corefile gives them. A reload compares them with the old ones.
pub trait Directive: std::fmt::Debug + PartialEq + Sized + Send + Sync + 'static {
    const NAME: &'static str;
    /// Whether it may appear more than once in a block.
    const REPEATS: bool = false;
    /// Whether a block with only this directive can answer queries.
    const ANSWERS: bool = false;

    /// Directives are parsed in the table's order, so `block` has what the earlier ones put there.
    /// Recoverable errors go to `problems`, so that one run reports them all.
    fn parse(
        node: &Node,
        block: &mut BlockSettings,
        problems: &mut Problems,
    ) -> Result<Self, Problem>;

    /// Warns of what is valid but cannot do what it seems to. It is called if the whole block has parsed.
    fn validate(_all: &[Located<Self>], _block: &BlockSettings, _problems: &mut Problems) {}

    /// For `check`: reads the files that it names, and reports what a start would find.
    fn check_files(_all: &[Located<Self>], _problems: &mut Problems) {}

    /// Adds its handler or observer to the block, if it has one. `all` is never empty.
    fn start(_all: &[Located<Self>], _startup: &mut Startup<'_>) -> Result<(), Problems> {
        Ok(())
    }
}
