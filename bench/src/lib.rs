//! The benchmark and the soak test. They know sidecar-dns only as a binary, and share no code with it.

pub mod figures;
mod load;
pub mod measure;
mod question;
pub mod report;
pub mod responder;
pub mod servers;
mod slice;
pub mod sys;
mod usage;
