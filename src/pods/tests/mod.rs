//! A model of the programs, the test that holds it to the real ones, and the simulator that is built on it.

mod conformance;
mod messages;
mod program;
mod simulation;
