//! `--kernel-cache`, as a pod behind a veth sees it. These tests need the feature `kernel-cache`.

mod changes;
mod differential;
mod fixture;
mod lifecycle;
mod packets;
mod replies;
