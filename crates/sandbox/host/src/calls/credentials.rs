//! The program's user and groups, which change in its delegate first.

use limen_protocol::reply::Ids;
use limen_protocol::request;
use rustix::io::Errno;

use super::Call;
use crate::fault::{Result, fail};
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
    pub(super) fn set_ids(&self, args: request::SetIds) -> Result<Ids> {
        let (a, b, c) = (args.real, args.effective, args.saved);
        let ([mut ru, mut eu, mut su], [mut rg, mut eg, mut sg]) = ([0; 3], [0; 3]);
        // SAFETY: these take numbers, and the last two three pointers to ids.
        unsafe {
            check(match i64::from(args.call) {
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
        Ok(Ids {
            uids: [ru, eu, su],
            gids: [rg, eg, sg],
        })
    }

    pub(super) fn set_groups(
        &self,
        request::SetGroups { count }: request::SetGroups,
    ) -> Result<()> {
        if count > MAX_GROUPS {
            return fail(Errno::INVAL);
        }
        let groups = self.copy(0, 4 * count);
        // SAFETY: there are that many ids, which only the kernel reads.
        check(unsafe { libc::setgroups(count, groups.as_ptr().cast()) })?;
        Ok(())
    }
}
