//! A seccomp filter for tests of programs that inherit one.

use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};

/// Kills the process for some system calls, and allows all others.
pub struct Filter(Vec<libc::sock_filter>);

impl Filter {
    /// The filter for these calls' numbers.
    pub fn killing(calls: &[i64]) -> Self {
        let insn = |code: u32, k, jf| libc::sock_filter {
            code: code.try_into().unwrap(),
            jt: 0,
            jf,
            k,
        };
        let mut code = vec![insn(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
        for &call in calls {
            code.push(insn(BPF_JMP | BPF_JEQ, call.try_into().unwrap(), 1));
            code.push(insn(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0));
        }
        code.push(insn(BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
        Self(code)
    }

    /// Puts this thread under it. It allocates nothing, so it may run between fork and exec.
    pub fn install(&self) -> io::Result<()> {
        rustix::thread::set_no_new_privs(true)?;
        let program = libc::sock_fprog {
            len: self.0.len().try_into().unwrap(),
            filter: self.0.as_ptr().cast_mut(),
        };
        let mode = u64::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: the kernel only reads the program, which outlives the call.
        match unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
