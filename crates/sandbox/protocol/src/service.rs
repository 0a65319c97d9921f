//! What an enclave asks of its host's attestation service, by [`Exit::Ask`](crate::enclave::Exit).
//!
//! A request is an [`Ask`] and its bytes. The answer is [`DONE`] and its bytes, or [`FAILED`] and
//! the reason as text. Both pass through the runner's mailbox, and neither holds a secret.

/// The size of the mailbox. The largest message of an owner's fits, with what goes before it.
pub const MAILBOX: usize = (64 << 10) + 8;
/// How many connections of owners are served at a time.
pub const CONNECTIONS: u8 = 16;

/// The first byte of an answer that gives what was asked for.
pub const DONE: u8 = 0;
/// The first byte of an answer that says why not.
pub const FAILED: u8 = 1;

/// A request's first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ask {
    /// Gives the quoting enclave's TARGETINFO.
    Target,
    /// Takes a REPORT for that target, and gives its quote.
    Quote,
    /// Waits a little for an owner's message. Gives nothing, or the number of its connection,
    /// its [`Stage`] and its bytes.
    Receive,
    /// Takes the answer to that message. Without one, the connection is closed.
    Answer,
    /// Stops listening for owners.
    Close,
}

impl Ask {
    /// Each of them, at its number.
    pub const ALL: [Self; 5] = [
        Self::Target,
        Self::Quote,
        Self::Receive,
        Self::Answer,
        Self::Close,
    ];
}

/// Which of its two messages an owner has sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Its answer is [`DONE`], the quote's length in two bytes, the low one first, the quote and
    /// the offer; or else [`FAILED`] and the reason, which nothing vouches for.
    Greeting,
    /// Its answer is the receipt.
    Delivery,
}
