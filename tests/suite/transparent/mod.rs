//! `--intercept` alone: the cache on pods' own interfaces, in front of a real CoreDNS.

mod choice;
mod cilium;
mod clients;
mod failures;
mod fragments;
mod freshness;
mod given_up;
mod gvisor;
mod interruptions;
mod late_policies;
mod load;
mod networks;
mod observing;
mod on_call;
mod one_pod;
mod outages;
mod policies;
mod repeats;
mod replicas;
mod replies;
mod reports;
mod retries;
mod routing;
mod service;
mod shares;
