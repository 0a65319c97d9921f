//! What the checker finds.

use std::fmt;

/// Something that no path may do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Fault {
    /// An access, or a helper's size, leaves the object that the pointer came from.
    OutOfBounds,
    /// Without `CAP_PERFMON`, a pointer moves further from its object than the verifier lets any.
    WildPointer,
    /// A number is used as an address.
    ScalarDereference,
    /// A helper gets a map, context or record that is none, or of the wrong type.
    WrongArgument,
    /// A tail call's index lies outside its map.
    TailCallIndex,
    /// Without `CAP_PERFMON`, a pointer is computed with, compared, or given away as a number.
    PointerLeak,
    /// Without `CAP_PERFMON`, stack is read that the path has not written.
    UnwrittenStack,
    /// A load bypassed the first store to some stack.
    StaleUnwritten,
    /// A load bypassed a store over a pointer.
    StalePointer,
    /// A register is used that holds whatever the kernel left there.
    UnsetRegister,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OutOfBounds => "an access outside its object",
            Self::WildPointer => "a pointer far outside its object",
            Self::ScalarDereference => "a number used as an address",
            Self::WrongArgument => "an argument of the wrong type",
            Self::TailCallIndex => "a tail call's index outside its map",
            Self::PointerLeak => "a pointer used as a number",
            Self::UnwrittenStack => "a read of unwritten stack",
            Self::StaleUnwritten => "a read of what the stack held before it was written",
            Self::StalePointer => "a read of an overwritten pointer",
            Self::UnsetRegister => "a use of an unset register",
        })
    }
}

/// A fault, and how to get there.
#[derive(Debug, Clone)]
pub struct Violation {
    /// What happens.
    pub fault: Fault,
    /// The position in the translated code.
    pub at: usize,
    /// The index of the input.
    pub input: usize,
    /// The end of the real path, then the speculative path, then the registers.
    pub witness: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            fault,
            at,
            input,
            witness,
        } = self;
        write!(f, "{fault} at {at}, on input {input}:\n{witness}")
    }
}

/// The result of a check. The code has passed if there is no violation.
#[derive(Debug, Clone, Default)]
pub struct Report {
    /// One for each position and fault.
    pub violations: Vec<Violation>,
    /// What the real path returned for each input that was run, if that was a number.
    pub returned: Vec<Option<u32>>,
    /// Whether a real path ran each instruction. Code behind a barrier is checked only if one did.
    pub reached: Vec<bool>,
    /// Whether a speculative path ran each instruction.
    pub reached_speculatively: Vec<bool>,
    /// How many instructions ran speculatively.
    pub speculated: u64,
}

/// Why code could not be checked.
#[derive(Debug, Clone)]
pub enum Error {
    /// The checker has no model for something.
    Unmodelled {
        /// The position in the translated code.
        at: usize,
        /// What it is.
        what: &'static str,
    },
    /// A real path is at fault, so the code is unsafe or its description is wrong.
    Architectural(Violation),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unmodelled { at, what } => write!(f, "no model for {what} at {at}"),
            Self::Architectural(violation) => write!(f, "without speculation, {violation}"),
        }
    }
}

impl std::error::Error for Error {}

/// Why a path cannot go on.
pub(crate) enum Stop {
    Fault(Fault),
    Error(Box<Error>),
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}
