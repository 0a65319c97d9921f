//! The program's threads, and what they wait for.

pub mod attributes;
pub mod futex;
pub mod handler;
pub mod idle;
pub mod membarrier;
mod pi;
pub mod robust;
pub mod sched;
pub mod shared;
pub mod signal;
pub mod thread;
pub mod time;
pub mod timer;
pub mod wait;
