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
    /// Folders whose names and contents the host cannot read or change.
    pub encrypted: Vec<PathBuf>,
    /// The working directory.
    pub directory: Option<PathBuf>,
    /// In bytes.
    pub size: Option<u64>,
    /// The most virtual processors.
    pub vprocs: Option<u32>,
    /// ISVPRODID, which tells one signer's programs apart.
    pub product: u16,
    /// ISVSVN. An enclave cannot open what one with a higher number has sealed.
    pub security_version: u16,
    /// The only signer whose key may sign it.
    pub mrsigner: Option<[u8; 32]>,
    /// The public key of the owner, for whose secrets the program's start waits.
    pub owner: Option<[u8; 32]>,
    /// The variables that the owner delivers.
    pub secrets: Vec<String>,
    /// Where the host listens for the owner.
    pub attest: Option<super::Endpoint>,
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

pub(super) fn read_signer(item: &Item) -> Result<[u8; 32]> {
    let hash = hex::FromHex::from_hex(item.string()?.trim());
    hash.map_err(|_| item.invalid("expected the 64 digits that `limen sign` prints as MRSIGNER"))
}

pub(super) fn read_owner(item: &Item) -> Result<[u8; 32]> {
    let key = hex::FromHex::from_hex(item.string()?.trim()).ok();
    // With zeroes, which may have been left as a placeholder, anyone would pass for the owner.
    key.filter(|key| *key != [0; 32]).ok_or_else(|| {
        item.invalid("expected the 64 digits that `limen attest --key FILE --print-owner` prints")
    })
}

pub(super) fn read_secret(item: &Item) -> Result<String> {
    let name = Some(item.string()?.trim()).filter(|it| !it.is_empty() && !it.contains(['=', '\0']));
    let why = "expected a variable's name; its value comes from `limen attest --secret`";
    name.map(Into::into).ok_or_else(|| item.invalid(why))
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
