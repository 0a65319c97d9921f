//! The host's side of the sandbox.
//!
//! The caller of [`Sandbox::run`] becomes the *supervisor*, which stands in for
//! the program: it has the program's pid and takes its signals. Its child, the
//! *keeper*, holds the run together. Each of the program's processes is a *sandbox*:
//! the library OS and the program, in a process of the host's. For what it may not do by
//! itself, it gets a *delegate* from the *zygote*, which does the host's work for it within
//! the policy. Nothing that a sandbox writes into shared memory is believed.
//!
//! Imports go one way: `supervisor`, `keeper`, `zygote`, `server`, `calls`, `delegate`, `spawn`, then the rest.

mod caller;
mod calls;
mod config;
mod containment;
mod delegate;
mod descriptors;
mod gate;
mod ipc;
mod keeper;
mod meter;
mod program;
mod registry;
mod rpc;
mod server;
mod spawn;
mod supervisor;
mod sys;
mod zygote;

use limen_policy::{fault, say};

pub use config::{Io, Sandbox};
pub use limen_policy::ruleset::landlock_abi;
pub use limen_policy::{Grants, Limits, Used, default_environment};
pub use limen_protocol::layout::{MAX_DELEGATES, MAX_VPROCS};
pub use program::{Unusable, find as find_program};
pub use say::escaped;
pub use spawn::{executable_file, without_size_limit};

/// The library OS, a static executable.
pub static IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/image"));

/// The exit status when the run itself fails, as `env` and `timeout` use it.
pub const OWN_FAILURE: u8 = 125;
