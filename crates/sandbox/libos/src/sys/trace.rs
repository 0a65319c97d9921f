//! `--trace`: a line for each call, in strace's form.
//!
//! A call's format has a letter for each argument: `d` int, `l` long, `u`
//! unsigned long, `x` hexadecimal, `o` octal, `p` pointer, `s` string, `a`
//! directory, `W` bytes written, `R` bytes read, `O` open flags, `P` protection,
//! `M` map flags, `A` `AT_*` flags, `K` access mode, `w` whence, `S` signal. A last `=` says that the result is an
//! address, and `?` that there is none.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt::Write;

use limen_protocol::log::TRACE;
use linux_raw_sys::general::*;
use syscalls::Sysno;

use super::{calls, describe};
use crate::task::thread;
use crate::{Errno, Result, link, user};

/// How many bytes of a buffer are shown.
const SHOWN: usize = 32;

macro_rules! names {
    ($($name:ident)+) => { &[$(($name, stringify!($name))),+] };
}

type Names = &'static [(u32, &'static str)];

const ACCESS: Names = names!(O_RDONLY O_WRONLY O_RDWR);
const OPEN: Names = names!(O_CREAT O_EXCL O_NOCTTY O_TRUNC O_APPEND O_NONBLOCK O_SYNC O_DSYNC O_DIRECT
    O_LARGEFILE O_NOFOLLOW O_NOATIME O_CLOEXEC O_PATH O_TMPFILE O_DIRECTORY);
const PROTECTION: Names = names!(PROT_READ PROT_WRITE PROT_EXEC);
const MAP: Names = names!(MAP_SHARED MAP_PRIVATE MAP_FIXED MAP_ANONYMOUS MAP_NORESERVE MAP_POPULATE
    MAP_DENYWRITE MAP_STACK MAP_FIXED_NOREPLACE);
const AT: Names =
    names!(AT_SYMLINK_NOFOLLOW AT_REMOVEDIR AT_SYMLINK_FOLLOW AT_NO_AUTOMOUNT AT_EMPTY_PATH);
const RIGHTS: Names = names!(R_OK W_OK X_OK);
const WHENCE: Names = names!(SEEK_SET SEEK_CUR SEEK_END SEEK_DATA SEEK_HOLE);
const SIGNALS: Names = names!(SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1
    SIGSEGV SIGUSR2 SIGPIPE SIGALRM SIGTERM SIGSTKFLT SIGCHLD SIGCONT SIGSTOP SIGTSTP SIGTTIN SIGTTOU
    SIGURG SIGXCPU SIGXFSZ SIGVTALRM SIGPROF SIGWINCH SIGIO SIGPWR SIGSYS);

fn one_of(names: Names, value: u32) -> String {
    let name = names.iter().find(|name| name.0 == value);
    name.map_or_else(|| format!("{value}"), |name| name.1.into())
}

pub fn signal_name(signal: u32) -> String {
    one_of(SIGNALS, signal)
}

fn set_of(names: Names, mut value: u32) -> String {
    let mut parts = Vec::new();
    for &(bits, name) in names {
        if value & bits == bits {
            value &= !bits;
            parts.push(name.into());
        }
    }
    if value != 0 || parts.is_empty() {
        parts.push(hexadecimal(value as usize));
    }
    parts.join("|")
}

fn hexadecimal(value: usize) -> String {
    if value == 0 {
        "0".into()
    } else {
        format!("{value:#x}")
    }
}

/// As a C string of plain ASCII.
fn quoted(bytes: &[u8], is_cut: bool) -> String {
    let mut text = String::from('"');
    for (index, &byte) in bytes.iter().enumerate() {
        let _ = match byte {
            b'"' | b'\\' => write!(text, "\\{}", byte as char),
            b'\t'..=b'\r' => write!(text, "\\{}", b"tnvfr"[usize::from(byte - b'\t')] as char),
            b' '..=b'~' => text.write_char(byte as char),
            _ if bytes.get(index + 1).is_some_and(u8::is_ascii_digit) => {
                write!(text, "\\{byte:03o}")
            }
            _ => write!(text, "\\{byte:o}"),
        };
    }
    text + if is_cut { "\"..." } else { "\"" }
}

fn buffer(start: usize, len: usize) -> Option<String> {
    Some(quoted(
        &user::read_all(start, len.min(SHOWN)).ok()?,
        len > SHOWN,
    ))
}

fn argument(letter: u8, value: usize, next: usize) -> String {
    let low = value as u32;
    let shown = match letter {
        b'a' if low as i32 == AT_FDCWD => Some("AT_FDCWD".into()),
        b'a' | b'd' => Some(format!("{}", low as i32)),
        b'l' => Some(format!("{}", value as i64)),
        b'u' => Some(format!("{value}")),
        b'o' => Some(format!("0{low:02o}")),
        b'x' => Some(hexadecimal(value)),
        b's' => user::path(value).ok().map(|path| quoted(&path, false)),
        b'W' => buffer(value, next),
        b'O' if low & !O_ACCMODE == 0 => Some(one_of(ACCESS, low)),
        b'O' => Some(one_of(ACCESS, low & O_ACCMODE) + "|" + &set_of(OPEN, low & !O_ACCMODE)),
        b'P' if low == 0 => Some("PROT_NONE".into()),
        b'P' => Some(set_of(PROTECTION, low)),
        b'M' => Some(set_of(MAP, low)),
        b'A' => Some(set_of(AT, low)),
        b'K' if low == 0 => Some("F_OK".into()),
        b'K' => Some(set_of(RIGHTS, low)),
        b'w' => Some(one_of(WHENCE, low)),
        b'S' => Some(signal_name(low)),
        _ => None,
    };
    shown.unwrap_or_else(|| {
        if value == 0 {
            "NULL".into()
        } else {
            hexadecimal(value)
        }
    })
}

/// A call whose result is yet to come.
pub struct Line {
    name: String,
    format: &'static str,
    values: [usize; 6],
    shown: Vec<String>,
}

/// Takes down the arguments before the call can change what they point to.
#[cold]
pub fn begin(number: usize, values: [usize; 6]) -> Line {
    let call = Sysno::new(number);
    let mut format = call.and_then(calls::format).unwrap_or("xxxxxx");
    // The mode of `open` counts only if a file may be made.
    if let Some(flags) = format
        .find('O')
        .filter(|&at| values[at] as u32 & (O_CREAT | __O_TMPFILE) == 0)
    {
        format = &format[..=flags];
    }
    let letters = format.bytes().filter(u8::is_ascii_alphabetic).enumerate();
    let show =
        |(at, letter)| argument(letter, values[at], values.get(at + 1).copied().unwrap_or(0));
    let line = Line {
        name: call.map_or_else(|| format!("syscall_{number:#x}"), |call| call.name().into()),
        format,
        values,
        shown: letters.map(show).collect(),
    };
    if format.ends_with('?') {
        line.print("?");
    }
    line
}

impl Line {
    fn print(&self, result: &str) {
        let call = format!("{}({})", self.name, self.shown.join(", "));
        let who = match thread::count() {
            1 if super::is_first() => String::new(),
            _ => format!("[pid {:5}] ", thread::current().tid.get()),
        };
        link::say(TRACE, format_args!("{:39} = {result}", who + &call));
    }

    #[cold]
    pub fn end(mut self, result: Result) {
        if let (Some(at), Ok(len)) = (self.format.find('R'), result) {
            let read = buffer(self.values[at], len.min(self.values[at + 1]));
            read.into_iter().for_each(|read| self.shown[at] = read);
        }
        self.print(&match result {
            Ok(address) if self.format.ends_with('=') => hexadecimal(address),
            Ok(value) => format!("{}", value as i64),
            Err(Errno::ERESTARTSYS) => {
                "? ERESTARTSYS (To be restarted if SA_RESTART is set)".into()
            }
            Err(errno) => format!("-1 {} ({})", errno.name().unwrap_or("E?"), describe(errno)),
        });
    }
}
