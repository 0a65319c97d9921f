//! Saying why a program may have failed, since what lies outside the view just seems missing.
//! The host reads these lines, so they name no file but one of the system's programs.

use alloc::collections::BTreeSet;
use alloc::string::String;

use crate::lock::Locked;
use crate::sys::warn;

/// A miss is worth a line if the program fails within so many system calls.
const RECENT: u32 = 256;
const MAX_PROGRAMS: usize = 16;
/// The C library looks for paths with these in them as a matter of routine.
const ROUTINE: [&str; 6] = [".so", "/locale", "/gconv", "/proc/", "/sys/", "/selinux"];
const PROGRAM_FOLDERS: [&[u8]; 4] = [b"/bin", b"/sbin", b"/usr/bin", b"/usr/sbin"];

/// For how many more calls the last miss counts as recent.
static CALLS_LEFT: Locked<u32> = Locked::new(0);
/// Those that `execve` has not found since it last succeeded. A search of `PATH` tries several.
static PROGRAMS: Locked<BTreeSet<String>> = Locked::new(BTreeSet::new());

#[inline]
pub fn note_call() {
    CALLS_LEFT.replace_with(|left| left.saturating_sub(1));
}

pub fn note_miss(path: &[u8]) {
    let path = String::from_utf8_lossy(path);
    if !ROUTINE.iter().any(|part| path.contains(part)) {
        CALLS_LEFT.replace(RECENT);
    }
}

pub fn note_missing_program(path: &[u8]) {
    if !PROGRAM_FOLDERS.contains(&super::table::parent(path)) {
        return note_miss(path);
    }
    let mut programs = PROGRAMS.borrow_mut();
    if programs.len() < MAX_PROGRAMS {
        programs.insert(String::from_utf8_lossy(path).into());
    }
}

pub fn note_exec() {
    PROGRAMS.take();
}

pub fn print(status: i32) {
    if status == 0 {
        return;
    }
    for path in PROGRAMS.take() {
        warn(format_args!(
            "the program tried to run {path}, which is not pinned; add it to enclave.pin and sign again"
        ));
    }
    if CALLS_LEFT.take() > 0 {
        warn(format_args!(
            "the program looked for a file that the manifest does not pin, encrypt or grant; if that is why it failed, --learn finds the file"
        ));
    }
}
