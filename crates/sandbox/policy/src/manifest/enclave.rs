//! The section `[enclave]`, which only the SGX back ends read.

use std::path::PathBuf;

use super::document::{Item, Result, shown};

/// The signals that a host may be allowed to send. An exception's is never one.
const SIGNALS: [(&str, u32); 14] = [
    ("SIGHUP", 1),
    ("SIGINT", 2),
    ("SIGQUIT", 3),
    ("SIGUSR1", 10),
    ("SIGUSR2", 12),
    ("SIGPIPE", 13),
    ("SIGALRM", 14),
    ("SIGTERM", 15),
    ("SIGCONT", 18),
    ("SIGTSTP", 20),
    ("SIGTTIN", 21),
    ("SIGTTOU", 22),
    ("SIGURG", 23),
    ("SIGWINCH", 28),
];

/// What an enclave runs, and what it lets its host do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Enclave {
    /// The program. A manifest that names one must be signed.
    pub program: Option<PathBuf>,
    /// Its arguments.
    pub arguments: Vec<String>,
    /// Files and folders to pin, beside the program and its libraries.
    pub pin: Vec<PathBuf>,
    /// In bytes.
    pub size: Option<u64>,
    /// The most virtual processors.
    pub vprocs: Option<u32>,
    /// ISVPRODID, which tells one signer's programs apart.
    pub product: u16,
    /// ISVSVN. An enclave cannot open what one with a higher number has sealed.
    pub security_version: u16,
    /// The host's signals that reach the program; bit 0 is signal 1.
    pub signals: u64,
    /// Insecure: the host can read and trace the enclave.
    pub is_debug: bool,
    /// Insecure: the host chooses the arguments.
    pub takes_any_arguments: bool,
}

/// The names of a set of signals.
pub fn signal_names(set: u64) -> Vec<&'static str> {
    let listed = SIGNALS.iter().filter(|it| (set >> (it.1 - 1)) & 1 != 0);
    listed.map(|it| it.0).collect()
}

/// A number for a SIGSTRUCT.
pub(super) fn read_u16(item: &Item) -> Result<u16> {
    let number = item.word().ok().and_then(|word| word.trim().parse().ok());
    number.ok_or_else(|| item.invalid("expected a number from 0 to 65535"))
}

impl Enclave {
    pub(crate) fn read_signal(&mut self, item: &Item) -> Result<()> {
        let typed = item.string()?.trim().to_ascii_uppercase();
        let found = SIGNALS
            .iter()
            .find(|it| it.0 == typed || it.0[3..] == typed);
        let (_, number) = found.ok_or_else(|| {
            let all = signal_names(u64::MAX).join(", ");
            item.invalid(format_args!("'{}' is not one of {all}", shown(&typed)))
        })?;
        self.signals |= 1 << (number - 1);
        Ok(())
    }

    pub(crate) fn read_weakness(&mut self, item: &Item) -> Result<()> {
        match item.string()?.trim() {
            "debug" => self.is_debug = true,
            "arguments" => self.takes_any_arguments = true,
            _ => return Err(item.invalid("expected \"debug\" or \"arguments\"")),
        }
        Ok(())
    }

    pub(crate) fn weaknesses(&self) -> Vec<&'static str> {
        let all = [
            (self.is_debug, "debug"),
            (self.takes_any_arguments, "arguments"),
        ];
        all.iter().filter(|it| it.0).map(|it| it.1).collect()
    }
}
