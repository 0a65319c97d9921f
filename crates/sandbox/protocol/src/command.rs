//! Calls that go through the log, in order with the writes, and get no reply.

use crate::{Corrupt, join, split};

/// What a record for [`COMMAND`](crate::log::COMMAND) asks for. The delegate must check each handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogCommand {
    /// Closes a [`Kind::File`](crate::reply::Kind::File) that is open for reading alone,
    /// and does not have `OUTPUT_ENDED`.
    Close {
        /// Its handle, which a later request may install anew.
        file: u32,
    },
    /// Sets or clears `TCP_CORK`.
    Cork {
        /// One that is written behind.
        socket: u32,
        /// The option's value.
        is_on: bool,
    },
    /// As a record for the socket with those bytes of the file. If the file no longer has
    /// them all, sending fails with `EIO`.
    SendFile {
        /// One that is written behind.
        socket: u32,
        /// As for `Close`.
        file: u32,
        /// Where the bytes start.
        offset: u64,
        /// How many there are.
        len: u32,
    },
}

/// A command in a record.
pub type Encoded = [[u8; 8]; 3];

impl LogCommand {
    /// For the log.
    #[inline]
    pub fn encode(self) -> Encoded {
        match self {
            Self::Close { file } => [join(0, file), 0, 0],
            Self::Cork { socket, is_on } => [join(1, socket), is_on.into(), 0],
            Self::SendFile {
                socket,
                file,
                offset,
                len,
            } => [join(2, socket), join(file, len), offset],
        }
        .map(u64::to_le_bytes)
    }

    /// From a private copy of a record.
    #[inline]
    pub fn decode(record: Encoded) -> Result<Self, Corrupt> {
        let [value, second, offset] = record.map(u64::from_le_bytes);
        match (split(value), split(second)) {
            ((0, file), _) => Ok(Self::Close { file }),
            ((1, socket), _) => Ok(Self::Cork {
                socket,
                is_on: second != 0,
            }),
            ((2, socket), (file, len)) => Ok(Self::SendFile {
                socket,
                file,
                offset,
                len,
            }),
            _ => Err(Corrupt {
                what: "a log command",
                value,
            }),
        }
    }
}
