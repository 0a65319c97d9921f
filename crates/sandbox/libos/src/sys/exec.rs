//! `execve`. The process stays, with its delegate and its library OS: only the program changes.

use alloc::format;
use alloc::vec::Vec;

use linux_raw_sys::general::{AT_FDCWD, SIGSEGV};

use super::paths::PathRef;
use super::{credentials, descriptors, fork, memory, processes, stack_limit};
use crate::cpu::{self, Extended, Frame};
use crate::files::{file, table};
use crate::loader::Program;
use crate::task::timer::TIMERS;
use crate::task::{robust, signal, thread};
use crate::{Errno, PAGE, Result, user};

/// Linux's limit on one argument or variable, with its NUL.
const MAX_STRING: usize = 32 * PAGE;
/// Its bounds on all of them, which may otherwise take a quarter of the stack.
const MAX_STRINGS: [u64; 2] = [128 << 10, 6 << 20];

/// Copies an array of strings that ends in NULL, out of `room`.
fn strings(array: usize, room: &mut usize) -> Result<Vec<Vec<u8>>> {
    let mut strings = Vec::new();
    while let Some(at @ 1..) = user::read_optional::<usize>(if array == 0 {
        0
    } else {
        array.wrapping_add(8 * strings.len())
    })? {
        let string = user::string(at, MAX_STRING)?;
        let left = room.checked_sub(string.len() + 1 + 8);
        *room = left
            .filter(|_| string.len() < MAX_STRING)
            .ok_or(Errno::E2BIG)?;
        strings.push(string);
    }
    Ok(strings)
}

pub fn execveat(
    frame: &mut Frame,
    dir: i32,
    path: usize,
    [arguments, environment]: [usize; 2],
    flags: u32,
) -> Result {
    let (place, path) = (PathRef::at(dir, path, flags)?, user::path(path)?);
    let path = match &path[..] {
        [b'/', ..] => path,
        _ if dir == AT_FDCWD => path,
        [] => format!("/dev/fd/{dir}").into(),
        _ => [format!("/dev/fd/{dir}/").as_bytes(), &path].concat(),
    };
    let mut room = (stack_limit() / 4).clamp(MAX_STRINGS[0], MAX_STRINGS[1]) as usize;
    let mut arguments = strings(arguments, &mut room)?;
    if arguments.is_empty() {
        arguments.push(Vec::new());
    }
    let environment = strings(environment, &mut room)?;
    let program = Program::find(&place, path, arguments, environment, &mut Vec::new())?;
    drop(place);

    thread::end_others()?;
    // From here on there is no program to return to.
    let me = thread::current();
    robust::abandon_all(me);
    me.futex.reset();
    thread::become_leader();
    crate::procfs::card::set_current(false);
    for fd in (0..table::size() as i32).filter(|&fd| table::close_on_exec(fd, None) == Ok(true)) {
        let _ = descriptors::close_range(fd as u32, fd as u32, 0);
    }
    signal::after_exec();
    TIMERS.borrow_mut().retain(|&id, _| id < 0);
    processes::note_child_action();
    credentials::after_exec();
    super::after_exec();
    super::sysv::before_exec();
    fork::release_parent();
    memory::after_exec();
    cpu::set_fs_base(0);
    Extended::initial().restore();
    if program.start(frame).is_err() {
        signal::die(SIGSEGV);
    }
    file::close_dropped();
    Ok(0)
}
