//! `--kernel-cache`, as a pod behind a veth sees it. These tests need the feature `kernel-cache`.

mod changes;
mod differential;
pub mod fixture;
mod lifecycle;
mod packets;
mod replies;
mod watching;
