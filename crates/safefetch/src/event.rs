//! The text of the events in `include/trace/events/safefetch.h`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail};

/// A system call, by its number and the table that the number is from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    compat: bool,
    nr: i64,
}

impl Call {
    pub(crate) const WRITE: Self = Self {
        compat: false,
        nr: syscalls::Sysno::write as i64,
    };
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nr = usize::try_from(self.nr).ok();
        let name = if self.compat {
            nr.and_then(syscalls::x86::Sysno::new).map(|nr| nr.name())
        } else {
            nr.and_then(syscalls::Sysno::new).map(|nr| nr.name())
        };
        let abi = if self.compat { "compat:" } else { "" };
        match name {
            Some(name) => write!(f, "{abi}{name}"),
            None => write!(f, "{abi}#{}", self.nr),
        }
    }
}

/// Return addresses as `function+offset`, innermost first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site(Vec<String>);

/// Functions that fetch on their caller's behalf.
const HELPERS: &[&str] = &[
    "_copy_from_iter",
    "_copy_from_iter_flushcache",
    "_copy_from_iter_nocache",
    "_copy_from_user",
    "check_zeroed_user",
    "copy_folio_from_iter_atomic",
    "copy_iovec_from_user",
    "copy_page_from_iter",
    "copy_user_flushcache",
    "csum_and_copy_from_iter_full",
    "csum_and_copy_from_user",
    "iovec_from_user",
    "memdup_user",
    "memdup_user_nul",
    "strncpy_from_user",
    "strndup_user",
    "strnlen_user",
    "vmemdup_user",
];

impl Site {
    /// Takes `a+0x1/0x20,b+0x2/0x30 [module],0x0`, and leaves out sizes and missing frames.
    fn parse(text: &str) -> Self {
        let frame = |text: &str| match text.split_once('/') {
            Some((place, rest)) => {
                format!("{place}{}", rest.find(' ').map_or("", |at| &rest[at..]))
            }
            None => text.to_owned(),
        };
        Self(text.split(',').filter(|&f| f != "0x0").map(frame).collect())
    }

    /// All the frames that the kernel recorded.
    pub fn stack(&self) -> &[String] {
        &self.0
    }

    /// The innermost frame outside the kernel's copying functions.
    pub fn symbol(&self) -> &str {
        // GCC names a function's clones name.part.0 and the like.
        let is_helper =
            |frame: &str| HELPERS.contains(&frame.split(['+', '.']).next().unwrap_or(""));
        let outside = self.0.iter().find(|frame| !is_helper(frame));
        outside.or(self.0.last()).map_or("?", String::as_str)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Scope {
    pub call: Call,
    pub last: bool,
    pub fetches: u64,
    pub refetches: u64,
    pub bytes: u64,
    pub copied: u64,
    pub memory: u64,
    pub pinned: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Outcome {
    Replayed,
    /// Follows the `Replayed` of the same bytes.
    Changed,
    Refused,
}

#[derive(Debug, PartialEq)]
pub enum Event {
    Scope(Scope),
    Pair {
        outcome: Outcome,
        call: Call,
        size: u64,
        first: Site,
        second: Site,
    },
}

fn field<T: FromStr>(fields: &str, name: &str) -> Result<T> {
    fields
        .split(' ')
        .find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
        .with_context(|| format!("it has no number {name}"))
}

impl FromStr for Event {
    type Err = anyhow::Error;

    fn from_str(line: &str) -> Result<Self> {
        let (name, fields) = line.split_once(": ").context("it has no name")?;
        let call = Call {
            compat: field::<u8>(fields, "compat")? != 0,
            nr: field(fields, "nr")?,
        };
        let outcome = match name {
            "safefetch_scope" => {
                return Ok(Self::Scope(Scope {
                    call,
                    last: field::<u8>(fields, "last")? != 0,
                    fetches: field(fields, "fetches")?,
                    refetches: field(fields, "refetches")?,
                    bytes: field(fields, "bytes")?,
                    copied: field(fields, "copied")?,
                    memory: field(fields, "memory")?,
                    pinned: field(fields, "pinned")?,
                }));
            }
            "safefetch_refetch" => Outcome::Replayed,
            "safefetch_changed" => Outcome::Changed,
            "safefetch_refused" => Outcome::Refused,
            _ => bail!("it is not one of SafeFetch's"),
        };
        let (first, second) = fields
            .split_once(" first=")
            .and_then(|(_, sites)| sites.split_once(" second="))
            .context("it lacks a site")?;
        Ok(Self::Pair {
            outcome,
            call,
            size: field(fields, "size")?,
            first: Site::parse(first),
            second: Site::parse(second),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAIR: &str = "safefetch_refetch: nr=54 compat=1 addr=0x1000 size=2 \
        first=probe+0x1c/0x90 [widget],0x0,0x0,0x0 \
        second=_copy_from_user+0x5/0x60,memdup_user.part.0+0x9/0x70,probe+0x44/0x90 [widget],0x0";

    #[test]
    fn a_site_is_the_first_frame_outside_the_helpers() {
        let Ok(Event::Pair {
            call,
            first,
            second,
            ..
        }) = PAIR.parse()
        else {
            panic!("not a pair");
        };
        assert_eq!(call.to_string(), "compat:ioctl");
        assert_eq!(first.stack(), ["probe+0x1c [widget]"]);
        assert_eq!(second.symbol(), "probe+0x44 [widget]");
    }

    #[test]
    fn an_unknown_call_keeps_its_number() {
        for (nr, name) in [(16, "ioctl"), (9999, "#9999"), (-1, "#-1")] {
            assert_eq!(Call { compat: false, nr }.to_string(), name);
        }
    }

    #[test]
    fn a_cut_line_is_an_error_until_both_sites_begin() {
        let whole = PAIR.find(" second=").unwrap() + " second=".len();
        for end in 0..PAIR.len() {
            assert_eq!(PAIR[..end].parse::<Event>().is_ok(), end >= whole, "{end}");
        }
    }
}
