//! `--intercept` alone: the cache on pods' own interfaces, in front of a real CoreDNS.

mod clients;
mod failures;
pub mod fixture;
mod freshness;
mod networks;
mod old_kernels;
mod on_call;
mod outages;
mod policies;
mod replicas;
mod replies;
mod service;
mod shares;
