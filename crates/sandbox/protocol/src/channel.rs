//! The socket between a sandbox and its delegate, on which descriptors travel. Each message is
//! a list of 32-bit words.
//!
//! A process needs no delegate until its first request. It then takes a channel from the socket
//! that all sandboxes share with the zygote, and sends one word on it. The kernel names the sender,
//! and the zygote forks a delegate, whose first message is [`WELCOME`].
//!
//! After that, the delegate sends `[handle, is_terminal]` with one descriptor, before the reply to
//! the request that it is for. For a new handle, that makes the file *local*: the sandbox has it,
//! and the delegate does not. The sandbox sends `[slot, handle...]` with a descriptor for each
//! handle, to lend the local files that the slot's next request names.

/// In place of a handle: the region and the eventfd that wakes the delegate. A sandbox that makes
/// direct calls also gets an eventfd that wakes itself, and an epoll set that holds it.
pub const WELCOME: u32 = u32::MAX;
/// In place of a handle: the channel of the next child.
pub const CHILD: u32 = u32::MAX - 1;
/// What that epoll set gives for the eventfd. For a local file it gives the handle.
pub const WOKEN: u64 = u64::MAX;
/// The most descriptors in one message, as in Linux.
pub const MAX_DESCRIPTORS: usize = crate::control::MAX_RIGHTS;

/// A delegate can send a signal only with the code `SI_QUEUE`. It puts this, less the code that the
/// program gave, in `si_errno`.
pub const RELAYED: i32 = 0x4c49_0000;
