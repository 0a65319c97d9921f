//! What a sandboxed program may reach, and the manifest that states it.
//!
//! A [`Manifest`] comes from a file or from flags, and gives [`Grants`]. From those a run builds
//! its [`Policy`] once, and each delegate resolves paths through a [`view::View`] of it.
//!
//! | Folder | Holds | Uses |
//! |---|---|---|
//! | `manifest/` | The TOML format: reading, writing and learning it | |
//! | `overlay/` | Overlays: their store, their layers during a run, and applying them | |
//! | `fs/` | The granted files, held open, and the private folders | `overlay/` |
//! | `view/` | Path resolution and /proc, for one process | `fs/`, `overlay/` |

// Most of this crate is public only so that limen-host can reach it.
#![allow(missing_docs)]

mod breadth;
pub mod broker;
pub mod budget;
mod config;
mod configuration;
mod defaults;
pub mod denial;
mod dirs;
pub mod endpoint;
pub mod fault;
pub mod fs;
pub mod ids;
pub mod learn;
mod manifest;
pub mod net;
pub mod overlay;
pub mod packet;
mod policy;
pub mod registry;
pub mod ruleset;
pub mod say;
pub mod view;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use config::{Grants, Limits, Used, default_environment};
pub use endpoint::Endpoint;
pub use manifest::{
    Draft, Enclave, EnclaveRun, Learnt, Manifest, Mistake, NameServer, Profile, Seconds, Size,
    VERSION, signal_names,
};
pub use policy::Policy;
pub use say::quoted;

/// Locks a mutex. A panic ends the delegate, so nobody meets a poisoned one.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
