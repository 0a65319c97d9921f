//! `struct limen_routine` of `<limen/anycall.h>`, for Rust.

use std::ffi::{CStr, c_char, c_int, c_long};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, ptr};

use crate::{Engine, Error, Stats};

/// Declares the [`Routine`] that a build script made of the C function `$name`.
///
/// ```text
/// let routine: &'static Routine = limen_anycall::routine!(total_size);
/// ```
#[macro_export]
macro_rules! routine {
    ($name:ident) => {{
        unsafe extern "C" {
            // `limen cc` defines this symbol as a constant `struct limen_routine`.
            #[link_name = concat!(stringify!($name), "_routine")]
            safe static ROUTINE: $crate::Routine;
        }
        &ROUTINE
    }};
}

/// A routine built by `limen-cc`: BPF and a native twin. Get one with [`routine!`].
#[repr(C)]
#[derive(Debug)]
pub struct Routine {
    size: usize,
    name: *const c_char,
    engine: unsafe extern "C" fn(*mut *const c_char) -> c_int,
    last_run: unsafe extern "C" fn(*mut Run, usize),
    call: unsafe extern "C" fn(c_int, *const c_long, *mut Run, usize) -> c_int,
    load: extern "C" fn(c_int) -> c_int,
    adopt: extern "C" fn(c_int) -> c_int,
}

// SAFETY: the structure is constant, and its functions may be called from any thread.
unsafe impl Sync for Routine {}

/// What one run of a routine did.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Run {
    /// What the routine returned.
    pub value: i64,
    /// The system calls that it made.
    pub syscalls: u64,
    /// The entries into the kernel that this took.
    pub crossings: u64,
    /// Of `syscalls`, those that were answered before any stop.
    pub completed: u64,
    why: *const c_char,
    engine: c_int,
    error: c_int,
    stopped: c_int,
    reserved: c_int,
}

// SAFETY: `why` points to text that never changes and is never freed.
unsafe impl Send for Run {}

/// # Safety
///
/// `text` must come from a routine's run-time code, whose strings last for ever.
unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the caller promises a live, terminated string.
    unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned()
}

fn engine_from(value: c_int) -> Engine {
    if value == Engine::Kernel as c_int {
        Engine::Kernel
    } else {
        Engine::Native
    }
}

impl Run {
    /// [`Engine::Kernel`] or [`Engine::Native`].
    pub fn engine(&self) -> Engine {
        engine_from(self.engine)
    }

    /// Why it ran on that engine.
    pub fn why(&self) -> String {
        // SAFETY: every `Run` was filled in by a routine's `call`.
        unsafe { text(self.why) }
    }

    /// The routine's `errno` at its end, if it set one.
    pub fn error(&self) -> Option<io::Error> {
        (self.error != 0).then(|| io::Error::from_raw_os_error(self.error))
    }

    /// Whether a signal or a tracer cut the run short.
    pub fn stopped(&self) -> bool {
        self.stopped != 0
    }

    /// The run's cost.
    pub fn stats(&self) -> Stats {
        let in_kernel = if self.engine() == Engine::Kernel {
            self.syscalls
        } else {
            0
        };
        Stats {
            syscalls: self.syscalls,
            crossings: self.crossings,
            in_kernel,
            in_uring: 0,
        }
    }
}

impl Routine {
    /// The name of the routine's C function.
    pub fn name(&self) -> String {
        // SAFETY: `name` is a string literal of the routine's object.
        unsafe { text(self.name) }
    }

    /// Loads the routine if it can. Gives the engine that [`Engine::Auto`] then stands for, and why.
    pub fn engine(&self) -> (Engine, String) {
        let mut why = ptr::null();
        // SAFETY: `engine` takes a place for a pointer, and always stores one of its strings.
        unsafe {
            let engine = (self.engine)(&raw mut why);
            (engine_from(engine), text(why))
        }
    }

    /// Runs the routine once with up to five arguments, pointers among them as addresses.
    ///
    /// # Errors
    ///
    /// It did not start. With [`Engine::Auto`] or [`Engine::Native`] that happens only if there
    /// is no memory for its scratch buffer.
    ///
    /// # Safety
    ///
    /// As for calling the C function: the arguments must be what it expects, and it must
    /// close no descriptor and write no memory that something else owns.
    pub unsafe fn call<const N: usize>(
        &self,
        engine: Engine,
        args: [i64; N],
    ) -> Result<Run, Error> {
        const { assert!(N <= 5, "a routine has at most five arguments") };
        let mut all = [0; 5];
        all[..N].copy_from_slice(&args);
        let mut run = std::mem::MaybeUninit::<Run>::uninit();
        // SAFETY: by this function's contract the routine expects `args`. `call` fills in all of
        // `run`,
        // whatever it returns.
        let (status, run) = unsafe {
            let status = (self.call)(
                engine as c_int,
                all.as_ptr(),
                run.as_mut_ptr(),
                size_of::<Run>(),
            );
            (status, run.assume_init())
        };
        if status < 0 {
            Err(Error::new(-status, run.why()))
        } else {
            Ok(run)
        }
    }

    /// Loads the routine now, with a BPF token if there is one, and lends its descriptor.
    ///
    /// Another process can [`adopt`](Self::adopt) that, and needs no privilege.
    ///
    /// # Errors
    ///
    /// `ENOSYS` without AnyCall, `EPERM` without `limen load`, `CAP_BPF` or a token, and
    /// `ENOEXEC` if the verifier refuses, with the source line and what to change.
    pub fn load(&'static self, token: Option<BorrowedFd>) -> Result<BorrowedFd<'static>, Error> {
        match (self.load)(token.map_or(-1, |token| token.as_raw_fd())) {
            // SAFETY: the routine keeps its descriptor open until the process ends.
            fd @ 0.. => Ok(unsafe { BorrowedFd::borrow_raw(fd) }),
            error => Err(Error::new(-error, self.engine().1)),
        }
    }

    /// Runs the routine through a copy of `fd` from now on, unless it is loaded already.
    ///
    /// # Errors
    ///
    /// `EINVAL` if `fd` is not this build of this routine.
    pub fn adopt(&self, fd: BorrowedFd) -> Result<(), Error> {
        match (self.adopt)(fd.as_raw_fd()) {
            0 => Ok(()),
            error => Err(Error::from_io(
                &format!("cannot use the descriptor as {}()", self.name()),
                &io::Error::from_raw_os_error(-error),
            )),
        }
    }
}

/// Follows a routine that returns early and is called again, and decides when to give up.
#[derive(Debug)]
pub(crate) struct Resumer {
    pub engine: Engine,
    stalls: u32,
}

impl Resumer {
    /// Far more signals in a row than chance brings. A seccomp filter can bring them.
    const MAX_STALLS: u32 = 100_000;
    /// Signals can come faster than a run starts. They do not stop the twin.
    const KERNEL_STALLS: u32 = 32;

    pub fn new(engine: Engine) -> Self {
        Self { engine, stalls: 0 }
    }

    /// The routine could not map its memory, and so did nothing.
    pub fn unmapped(&mut self) -> Result<(), Error> {
        if self.engine != Engine::Auto {
            let advice =
                "the routine cannot pin its memory; raise RLIMIT_MEMLOCK (ulimit -l) to 1 MiB";
            return Err(Error::new(libc::ENOMEM, advice));
        }
        self.engine = Engine::Native;
        Ok(())
    }

    /// The routine has returned, with or without getting anywhere.
    pub fn returned(&mut self, progress: bool) -> Result<(), Error> {
        self.stalls = if progress { 0 } else { self.stalls + 1 };
        if self.engine == Engine::Auto && self.stalls > Self::KERNEL_STALLS {
            self.engine = Engine::Native;
        } else if self.stalls > Self::MAX_STALLS {
            return Err(Error::new(
                libc::EINTR,
                "one system call is interrupted every time it is tried",
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_auto_leaves_a_kernel_that_gets_nowhere() {
        for (engine, then) in [
            (Engine::Auto, Engine::Native),
            (Engine::Kernel, Engine::Kernel),
        ] {
            let mut resumer = Resumer::new(engine);
            for progress in [false, true].repeat(100) {
                resumer.returned(progress).unwrap();
            }
            assert_eq!(resumer.engine, engine);

            let error = std::iter::repeat_with(|| resumer.returned(false)).find_map(Result::err);
            assert_eq!(
                (resumer.engine, error.unwrap().errno()),
                (then, libc::EINTR)
            );
        }
    }
}
