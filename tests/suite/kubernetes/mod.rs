//! `endpoints` and `service://` against a real etcd and kube-apiserver.
//!
//! An API server takes seconds to start, so each test tells one story in several steps.

mod fixture;
mod kubectl;
mod load;
mod login;
mod outages;
mod peers;
mod policies;
mod protocol;
mod providers;
mod records;
mod services;
