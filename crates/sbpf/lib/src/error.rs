//! The crate's one error type.

use std::{fmt, io};

/// What went wrong, for code that acts on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// The caller lacks `CAP_BPF`. `EPERM`.
    MissingCapability,
    /// This is not the Limen kernel, or its sysctl `kernel.sbpf_disabled` is set. `ENOSYS`.
    NoBlessing,
    /// The library is not the one that was signed. `EKEYREJECTED`.
    ChangedLibrary,
    /// The kernel does not trust the key that signed the library. `ENOKEY`.
    UnknownKey,
    /// The kernel's verifier refuses the program, or it is no program. `ENOEXEC`.
    BadProgram,
    /// The program is safe, but uses something that the VM lacks. `EOPNOTSUPP`.
    Unsupported,
    /// A signature, a model or a ring is damaged, or of another version. `EBADMSG`.
    Damaged,
    /// The ring has no room now. Nothing was pushed. `EAGAIN`.
    Full,
    /// The ring will never have room for this. `EMSGSIZE`.
    TooLarge,
    /// Other threads hold all the slots. `EUSERS`.
    NoSlots,
    /// The region belongs to the process that forked this one. `ECHILD`.
    Forked,
    /// The model was opened only for reading. `EBADF`.
    ReadOnly,
    /// An argument is out of range. `EINVAL`.
    Invalid,
    /// A system call failed with this errno.
    Os(i32),
}

/// A kind, and its cause in words.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error(Box<(Kind, String)>);

/// A result of this crate.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    #[cold]
    pub(crate) fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self(Box::new((kind, message.into())))
    }

    #[cold]
    pub(crate) fn os(what: impl fmt::Display, error: &io::Error) -> Self {
        let errno = error.raw_os_error().unwrap_or(libc::EIO);
        Self::new(Kind::Os(errno), format!("{what}: {error}"))
    }

    #[cold]
    pub(crate) fn last_os(what: &str) -> Self {
        Self::os(what, &io::Error::last_os_error())
    }

    /// For a failure of bpf(2).
    pub(crate) fn bpf(what: &str, error: &io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EPERM) => Self::new(
                Kind::MissingCapability,
                format!("{what}: this needs CAP_BPF"),
            ),
            _ => Self::os(what, error),
        }
    }

    /// What went wrong.
    pub fn kind(&self) -> Kind {
        self.0.0
    }

    /// What the C API returns, negated.
    pub fn errno(&self) -> i32 {
        match self.kind() {
            Kind::MissingCapability => libc::EPERM,
            Kind::NoBlessing => libc::ENOSYS,
            Kind::ChangedLibrary => libc::EKEYREJECTED,
            Kind::UnknownKey => libc::ENOKEY,
            Kind::BadProgram => libc::ENOEXEC,
            Kind::Unsupported => libc::EOPNOTSUPP,
            Kind::Damaged => libc::EBADMSG,
            Kind::Full => libc::EAGAIN,
            Kind::TooLarge => libc::EMSGSIZE,
            Kind::NoSlots => libc::EUSERS,
            Kind::Forked => libc::ECHILD,
            Kind::ReadOnly => libc::EBADF,
            Kind::Invalid => libc::EINVAL,
            Kind::Os(errno) => errno,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl std::error::Error for Error {}
