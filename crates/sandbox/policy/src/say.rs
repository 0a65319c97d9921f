//! Messages for the user.

use std::ffi::CStr;
use std::fmt::Display;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// Whether a character changes the order or the lines in which text is shown.
fn reorders(c: char) -> bool {
    matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A name as text that a terminal shows and does not obey.
pub fn escaped(name: &[u8]) -> String {
    let mut text = String::new();
    for chunk in name.utf8_chunks() {
        for c in chunk.valid().chars() {
            if c.is_control() || reorders(c) {
                text.extend(c.escape_default());
            } else {
                text.push(c);
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// A path in quotes, [`escaped`].
pub fn quoted(path: impl AsRef<Path>) -> String {
    format!("'{}'", escaped(path.as_ref().as_os_str().as_bytes()))
}

/// A name as one word for a shell, [`escaped`].
pub fn shell_word(name: &[u8]) -> String {
    let text = escaped(name);
    if text
        .chars()
        .all(|c| c.is_alphanumeric() || "/._-+@:,=".contains(c))
    {
        return text;
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// An error's text, without its number.
pub fn cause(error: impl Into<io::Error>) -> String {
    let text = error.into().to_string();
    text.split(" (os error").next().unwrap_or_default().into()
}

pub fn signal_name(signal: i32) -> String {
    // SAFETY: strsignal never gives null, and its string lasts until this thread's next call,
    // by which time it has been copied.
    let name = unsafe { CStr::from_ptr(libc::strsignal(signal)) };
    format!("signal {signal} ({})", name.to_string_lossy())
}

/// Writes to stderr, which may be non-blocking. With stderr gone, the exit status still tells.
pub fn write(mut text: &[u8]) {
    let stderr = rustix::stdio::stderr();
    while !text.is_empty() {
        match rustix::io::write(stderr, text) {
            Ok(len @ 1..) => text = &text[len..],
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], None),
            Err(Errno::INTR) => {}
            Ok(0) | Err(_) => return,
        }
    }
}

/// Writes one line in the command's name.
pub fn say(message: impl Display) {
    write(format!("limen run: {message}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_hint_can_be_pasted() {
        assert_eq!(super::shell_word(b"/srv/a-1.db"), "/srv/a-1.db");
        assert_eq!(super::shell_word(b"it's $(x)"), r"'it'\''s $(x)'");
    }

    #[test]
    fn names_cannot_drive_a_terminal() {
        assert_eq!(
            super::escaped(b"\x1b[2J\n\xff\xc2\x9b\xc3\xa9"),
            "\\u{1b}[2J\\n\\xff\\u{9b}é"
        );
    }
}
