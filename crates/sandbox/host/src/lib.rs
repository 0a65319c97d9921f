//! The host's side of the sandbox.
//!
//! The caller of [`Sandbox::run`] becomes the *supervisor*, which stands in for
//! the program: it has the program's pid and takes its signals. Its child, the
//! *keeper*, holds the run together. Each of the program's processes is two of
//! the host's: a *sandbox*, which is the library OS and the program, and a
//! *delegate*, which does the host's work for it within the policy. Nothing
//! that a sandbox writes into shared memory is believed.
//!
//! Imports go one way: `supervisor`, `keeper`, `server`, `calls`, `delegate`, `spawn`, then the rest.

mod caller;
mod calls;
mod config;
mod containment;
mod delegate;
mod ipc;
mod keeper;
mod program;
mod registry;
mod rpc;
mod server;
mod spawn;
mod supervisor;
mod sys;

use limen_policy::{fault, say};

pub use config::{Io, Sandbox};
pub use limen_policy::ruleset::landlock_abi;
pub use limen_policy::{Grants, Limits, Used, default_environment};
pub use limen_protocol::layout::{MAX_DELEGATES, MAX_VPROCS};
pub use say::escaped;
pub use spawn::without_size_limit;

/// The library OS, a static executable.
pub static IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/image"));

/// The exit status when the run itself fails, as `env` and `timeout` use it.
pub const OWN_FAILURE: u8 = 125;
