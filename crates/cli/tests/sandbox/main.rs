//! The sandbox holds: against a program that makes raw calls, against one that
//! has taken over the trusted half, and when any of its processes dies.
//!
//! Every file, listener, terminal and process that is aimed at is the test's own.

mod buffering;
mod children;
#[path = "../../src/enclave.rs"]
mod enclave;
mod files;
mod forger;
mod garbage;
mod gate;
mod guest;
mod liar;
mod network;
mod processes;
#[path = "../../src/run.rs"]
#[expect(dead_code, reason = "the forger's launcher needs only the flags")]
mod run;
#[path = "../libos/running.rs"]
#[allow(dead_code, reason = "it is shared with another suite")]
mod running;
mod site;
mod terminal;
