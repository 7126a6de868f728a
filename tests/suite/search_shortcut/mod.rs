//! `search_shortcut` in front of a real CoreDNS and API server, for our own sockets and for pods.

mod corefiles;
mod fixture;
mod parents;
mod pods;
mod services;
