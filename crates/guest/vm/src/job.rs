//! What the guest is to do, as the launcher hands it to the agent.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Where the job lies in the initramfs.
pub const PATH: &str = "/job";

#[derive(Debug, Default, PartialEq)]
pub struct Job {
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub cwd: PathBuf,
    /// Host files that must stay in reach where the guest's own mounts hide them.
    pub programs: Vec<PathBuf>,
    /// Writable folders, in the order of their 9p tags.
    pub rw: Vec<PathBuf>,
    pub scan_for_leaks: bool,
}

impl Job {
    /// Each record is a letter, a value and a NUL, the one byte that no value holds.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut put = |letter, value: &OsStr| {
            bytes.push(letter);
            bytes.extend(value.as_bytes());
            bytes.push(0);
        };
        self.argv.iter().for_each(|arg| put(b'a', arg));
        for (name, value) in &self.env {
            put(b'n', name);
            put(b'v', value);
        }
        put(b'c', self.cwd.as_ref());
        self.programs
            .iter()
            .for_each(|file| put(b'p', file.as_ref()));
        self.rw.iter().for_each(|dir| put(b'w', dir.as_ref()));
        if self.scan_for_leaks {
            put(b'l', "".as_ref());
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut job = Self::default();
        for record in bytes.strip_suffix(&[0])?.split(|&byte| byte == 0) {
            let (letter, value) = record.split_first()?;
            let value = OsStr::from_bytes(value).to_owned();
            match letter {
                b'a' => job.argv.push(value),
                b'n' => job.env.push((value, OsString::new())),
                b'v' => job.env.last_mut()?.1 = value,
                b'c' => job.cwd = value.into(),
                b'p' => job.programs.push(value.into()),
                b'w' => job.rw.push(value.into()),
                b'l' => job.scan_for_leaks = true,
                _ => return None,
            }
        }
        (!job.argv.is_empty()).then_some(job)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_and_odd_values_survive() {
        let odd = OsStr::from_bytes(b"a=\n\xff,");
        let job = Job {
            argv: vec![odd.into(), "".into()],
            env: vec![("EMPTY".into(), "".into()), ("ODD".into(), odd.into())],
            cwd: odd.into(),
            programs: vec!["/p".into()],
            rw: vec!["/a".into(), "/b".into()],
            scan_for_leaks: true,
        };
        let bytes = job.encode();
        assert_eq!(Job::decode(&bytes[..bytes.len() - 1]), None);
        assert_eq!(Job::decode(&bytes), Some(job));
    }
}
