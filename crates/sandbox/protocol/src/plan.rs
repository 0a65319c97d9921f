//! How the runner is to map an enclave that has been built, and to run it.
//!
//! Beside the sandbox's usual descriptors it gets two more. The first is a file with the plan:
//! a [`Header`] and then each [`Segment`]. The second is the initialised enclave, or for the
//! emulator a file with the SECS at its start and the measured pages at their addresses.

/// The most segments.
pub const MAX_SEGMENTS: usize = 1023;

/// What the host has chosen.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// The enclave's size.
    pub size: u64,
    /// Not zero: emulate ENCLU.
    pub emulated: u64,
    /// Not zero: ask for an exit at each delegated call.
    pub exit_per_call: u64,
    /// An [`InjectedFault`].
    pub inject_fault: u64,
    /// The most bytes of the heap that may be writable.
    pub max_memory: u64,
    /// A third descriptor: the socket of the attestation [`service`](crate::service).
    pub service: u64,
}

/// Pages that are alike.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    /// The first address.
    pub start: u64,
    /// The size in bytes.
    pub len: u64,
    /// `PROT_*`, for measured pages.
    pub protection: u64,
    /// A [`Kind`].
    pub kind: u64,
}

/// What a segment holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Measured contents.
    Measured,
    /// Any contents. It starts inaccessible, and the enclave asks for what it needs.
    Heap,
    /// One thread control structure.
    Tcs,
}

/// A way for the runner to misbehave, with which tests try an enclave's defences.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum InjectedFault {
    /// It behaves.
    #[default]
    None,
    /// Enters with hostile flags and registers, and fills the heap with garbage.
    /// The emulator also checks that exits leave nothing in registers.
    DirtyState,
    /// Interrupts often, at any instruction, and makes each nested entry three times.
    Storm,
    /// Calls a tick an exception.
    ForgedFault,
    /// Enters again after the end.
    LateEntry,
    /// Says that the shared region lies in the enclave.
    RegionInside,
    /// Turns the clock back at every other entry.
    ClockBack,
    /// Takes the heap's pages away at a tick.
    StolenPages,
    /// Makes a reply's result larger than was asked for.
    FalseReply,
    /// Runs all threads on the first TCS.
    SharedTcs,
    /// Has the emulated CPU lack its last microcode update.
    OldMicrocode,
    /// Says that the effective user is not the real one.
    TwoUsers,
}
