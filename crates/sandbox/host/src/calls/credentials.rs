//! The program's user and groups, which are its delegate's.

use limen_protocol::{join, size};
use rustix::io::Errno;

use super::{Answer, Call, done};
use crate::fault::{Result, fail};
use crate::keeper::link::{self, Verb};
use crate::sys::errno;

/// Linux's `NGROUPS_MAX`.
const MAX_GROUPS: usize = 65536;

fn check(result: i32) -> Result<()> {
    match result {
        0 => Ok(()),
        _ => fail(errno(&std::io::Error::last_os_error())),
    }
}

// The C library's functions, unlike the system calls, change every thread.
impl Call<'_> {
    pub(super) fn set_ids(&self, call: u64, [a, b, c]: [u32; 3]) -> Result<Answer> {
        let ([mut ru, mut eu, mut su], [mut rg, mut eg, mut sg]) = ([0; 3], [0; 3]);
        // SAFETY: these take numbers, and the last two three pointers to ids.
        unsafe {
            check(match call as i64 {
                libc::SYS_setuid => libc::setuid(a),
                libc::SYS_setgid => libc::setgid(a),
                libc::SYS_setreuid => libc::setreuid(a, b),
                libc::SYS_setregid => libc::setregid(a, b),
                libc::SYS_setresuid => libc::setresuid(a, b, c),
                libc::SYS_setresgid => libc::setresgid(a, b, c),
                _ => return fail(Errno::INVAL),
            })?;
            libc::getresuid(&mut ru, &mut eu, &mut su);
            libc::getresgid(&mut rg, &mut eg, &mut sg);
        }
        link::ask(Verb::Users, &[ru.into(), su.into()])?;
        let extra = [join(ru, rg), join(eu, eg), join(su, sg), 0];
        Ok(Answer { value: 0, extra })
    }

    pub(super) fn set_groups(&self, count: u64) -> Result<Answer> {
        if size(count) > MAX_GROUPS {
            return fail(Errno::INVAL);
        }
        let groups = self.copy(0, 4 * size(count));
        // SAFETY: there are that many ids, which only the kernel reads.
        check(unsafe { libc::setgroups(size(count), groups.as_ptr().cast()) })?;
        done()
    }
}
