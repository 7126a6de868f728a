//! The benchmark and the soak test. They know sidecar-dns only as a binary, and share no code with it.

mod cluster;
pub mod directives;
pub mod faults;
pub mod figures;
mod load;
pub mod measure;
mod question;
pub mod report;
pub mod requests;
pub mod responder;
mod samples;
pub mod servers;
pub mod services;
mod slice;
pub mod soak;
pub mod sys;
pub mod transparent;
mod usage;
pub mod workload;

/// The testbed panics on failure. This gives the message instead.
fn catch<T>(step: impl FnOnce() -> T) -> Result<T, String> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(step)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic").to_owned()
    })
}
