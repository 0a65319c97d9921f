//! What is measured beside the image.

use anyhow::{Result, ensure};
use limen_host::MAX_VPROCS;
use limen_policy::Size;
use limen_protocol::enclave::{Config, MAX_SIZE, Term};
use limen_protocol::view::Entry;

const DEFAULT_SIZE: u64 = 1 << 30;
const LEAST_SIZE: u64 = 32 << 20;

/// An enclave's shape, and what it lets its host do.
#[derive(Clone, Debug)]
pub struct Terms {
    pub(crate) size: u64,
    pub(crate) threads: usize,
    pub(crate) signals: u64,
    pub(crate) insecure: u64,
    pub(crate) records: Vec<u8>,
    /// ISVPRODID and ISVSVN, which are signed beside the measurement.
    pub(crate) product: u16,
    pub(crate) security_version: u16,
}

impl Terms {
    /// They allow nothing, and name no program yet.
    pub(crate) fn new(size: Option<u64>, threads: usize) -> Result<Self> {
        let size = size.unwrap_or(DEFAULT_SIZE);
        ensure!(
            size.is_power_of_two() && (LEAST_SIZE..=MAX_SIZE).contains(&size),
            "an enclave's size (--enclave-size, enclave.size) is a power of two from {} to {}, not {}",
            Size(LEAST_SIZE),
            Size(MAX_SIZE),
            Size(size)
        );
        ensure!(
            (1..=MAX_VPROCS).contains(&threads),
            "an enclave has 1 to {MAX_VPROCS} virtual processors (enclave.vprocs), not {threads}"
        );
        Ok(Self {
            size,
            threads,
            signals: 0,
            insecure: 0,
            records: Vec::new(),
            product: 0,
            security_version: 0,
        })
    }

    /// For a run without a signed manifest: the host chooses everything.
    pub fn debug(size: Option<u64>, threads: usize) -> Result<Self> {
        Ok(Self {
            signals: u64::MAX,
            insecure: Config::DEBUG | Config::ARGUMENTS | Config::UNPINNED,
            ..Self::new(size, threads)?
        })
    }

    pub(crate) fn add(&mut self, kind: Term, parts: &[&[u8]]) {
        let bytes = parts.concat();
        self.records.push(kind as u8);
        self.records
            .extend(limen_protocol::split(bytes.len() as u64).0.to_le_bytes());
        self.records.extend(bytes);
    }

    /// Whether a debugger can read the enclave, and `--trace` works.
    pub fn is_debug(&self) -> bool {
        self.insecure & Config::DEBUG != 0
    }

    /// The most virtual processors.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// A line for each thing that weakens the enclave.
    pub fn weaknesses(&self) -> Vec<String> {
        if self.insecure & Config::UNPINNED != 0 {
            return vec![
                "without a signed manifest the enclave has a throwaway debug signature, \
                 so the host can read it and chooses all that it runs"
                    .into(),
            ];
        }
        let flags = [
            (
                Config::DEBUG,
                "the host can read and trace a debug enclave (enclave.insecure)",
            ),
            (
                Config::ARGUMENTS,
                "the host chooses the arguments (enclave.insecure)",
            ),
        ];
        let flags = flags.into_iter().filter(|it| self.insecure & it.0 != 0);
        let mut lines: Vec<_> = flags.map(|it| it.1.to_owned()).collect();
        let entries = Term::Entry.find(&self.records).filter_map(Entry::decode);
        lines.extend(entries.filter_map(|(path, entry)| {
            let (power, key) = match entry {
                Entry::ReadOnly => ("chooses what is in it", "paths.ro"),
                Entry::ReadWrite => ("reads and chooses what is in it", "paths.rw, network.unix"),
                _ => return None,
            };
            let path = limen_host::escaped(path);
            Some(format!("'{path}' is untrusted: the host {power} ({key})"))
        }));
        lines.extend(Term::Passed.find(&self.records).map(|name| {
            let name = limen_host::escaped(name);
            format!("the host chooses the variable {name} (environment.pass)")
        }));
        let names = limen_policy::signal_names(self.signals).join(", ");
        lines.extend(
            (self.signals != 0)
                .then(|| format!("the host can send {names} at any moment (enclave.signals)")),
        );
        lines
    }
}
