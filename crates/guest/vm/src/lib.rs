//! Runs a host command under the Limen kernel, in QEMU.
//!
//! The guest has no disk image. Its root is the host's, over 9p, and its init is
//! a copy of the calling program, which must begin with [`serve_if_init`]:
//!
//! ```no_run
//! fn main() -> anyhow::Result<()> {
//!     limen_vm::serve_if_init();
//!     let status = limen_vm::Guest::new().icount(true).run(["uname", "-r"])?;
//!     std::process::exit(status)
//! }
//! ```
//!
//! The launcher installs no signal handler and makes no file: QEMU's inputs are
//! memfds and socket pairs, and the host's kernel kills QEMU when its parent dies.

mod agent;
mod guest;
mod host;
mod initramfs;
mod job;
mod log;
mod qemu;
mod supervise;
mod wire;

pub use agent::serve_if_init;
pub use guest::{Guest, MAX_CPUS, MIN_MEMORY_MIB};
pub use host::{find_kernel, find_qemu, kvm_usable};
