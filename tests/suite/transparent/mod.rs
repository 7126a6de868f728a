//! `--intercept` alone: the cache on pods' own interfaces, in front of a real CoreDNS.

mod clients;
mod failures;
pub mod fixture;
mod networks;
mod old_kernels;
mod on_call;
mod policies;
mod replies;
mod service;
mod shares;
