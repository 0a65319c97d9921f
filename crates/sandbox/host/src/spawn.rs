//! Starting the sandbox: the library OS with no privilege and few descriptors.

use std::convert::Infallible;
use std::ffi::{CString, OsString, c_char, c_int, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::ptr;

use anyhow::{Context, Result, anyhow};
use limen_policy::{packet, ruleset};
use limen_protocol::control::MAX_RIGHTS;
use limen_protocol::layout::{self, PASS_FD, REGION_FD, Region, WAKE_FD};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};
use rustix::net::sockopt::set_socket_passcred;
use rustix::process::{self, Resource, Rlimit, getrlimit, setrlimit};

use crate::containment::IMAGE_NAME;
use crate::gate;
use crate::say::cause;
use crate::sys::{self, fd, input, word};
use crate::{Limits, Sandbox};

/// What a sandbox and its delegate both hold.
pub struct Shared {
    /// The region.
    pub file: OwnedFd,
    /// The eventfd that wakes the delegate.
    pub wake: OwnedFd,
}

/// All that the first sandbox needs to start.
pub struct Launch {
    image: OwnedFd,
    /// Its end of the channel, if it starts with a delegate.
    pub channel: Option<OwnedFd>,
    /// The descriptors that it keeps under their numbers.
    pub extra: Vec<RawFd>,
    /// It starts with the caller's controlling terminal.
    pub has_terminal: bool,
    limits: Limits,
    /// It may change its user, if we may.
    keeps_setuid: bool,
    ruleset: OwnedFd,
    arguments: Vec<CString>,
    environment: Vec<CString>,
}

/// Beside the program's, a sandbox has descriptors for its delegate, and for files on their way in.
const SPARE_DESCRIPTORS: u64 = 16 + MAX_RIGHTS as u64;

/// No program may give a memory file this name, so the meter knows a region by it.
pub const REGION_NAME: &str = "limen-region";

const NO_MEMORY_FILES: &str = "cannot make the sandbox's memory files";
const SEALABLE: MemfdFlags = MemfdFlags::CLOEXEC.union(MemfdFlags::ALLOW_SEALING);
const FIXED_SIZE: SealFlags = SealFlags::GROW
    .union(SealFlags::SHRINK)
    .union(SealFlags::SEAL);

/// Linux 6.3 and later want to be told whether a memory file is executable.
fn memory_file(name: &str, execution: MemfdFlags) -> rustix::io::Result<OwnedFd> {
    match memfd_create(name, SEALABLE | execution) {
        Err(Errno::INVAL) => memfd_create(name, SEALABLE),
        result => result,
    }
}

/// An empty memory file from which the library OS can be executed.
///
/// # Errors
/// The administrator forbids such files. The text names the setting.
pub fn executable_file() -> io::Result<OwnedFd> {
    memory_file(IMAGE_NAME, MemfdFlags::EXEC).map_err(|error| match error {
        Errno::ACCESS => io::Error::other(
            "the library OS runs from a memory file, which the sysctl vm.memfd_noexec=2 forbids",
        ),
        _ => error.into(),
    })
}

/// A sealed memory file that holds the image.
pub fn image_file(image: &[u8]) -> Result<OwnedFd> {
    let made = without_size_limit(|| {
        let mut file = File::from(executable_file()?);
        file.write_all(image)?;
        fcntl_add_seals(&file, FIXED_SIZE | SealFlags::WRITE)?;
        Ok(file.into())
    });
    made.context(NO_MEMORY_FILES)
}

/// A memory file of zeroes whose size cannot change.
pub fn sized_memory_file(name: &str, size: u64) -> Result<OwnedFd> {
    without_size_limit(|| {
        let file = memory_file(name, MemfdFlags::NOEXEC_SEAL)?;
        ftruncate(&file, size)?;
        fcntl_add_seals(&file, FIXED_SIZE)?;
        Ok(file)
    })
}

/// A new [channel](limen_protocol::channel): the delegate's end, and the sandbox's.
pub fn channel() -> rustix::io::Result<(OwnedFd, OwnedFd)> {
    let (ours, theirs) = packet::pair()?;
    set_socket_passcred(&ours, true)?;
    Ok((ours, theirs))
}

impl Shared {
    pub fn new() -> Result<Self> {
        let file = sized_memory_file(REGION_NAME, layout::SIZE as u64)?;
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { file, wake })
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        let (file, wake) = (self.file.try_clone()?, self.wake.try_clone()?);
        Ok(Self { file, wake })
    }

    /// Maps the region, for this process and none of its children.
    pub fn map(&self) -> io::Result<Region> {
        let (access, len) = (ProtFlags::READ | ProtFlags::WRITE, layout::SIZE);
        // SAFETY: a new mapping that only `Pristine::reuse` removes, and that a child does not
        // use. The seals keep each page of it backed.
        unsafe {
            let start = mmap(
                ptr::null_mut(),
                len,
                access,
                MapFlags::SHARED,
                &self.file,
                0,
            )?;
            _ = madvise(start, len, Advice::LinuxDontDump);
            madvise(start, len, Advice::LinuxDontFork)?;
            Ok(Region::new(start.cast()))
        }
    }
}

/// The limit on file sizes is meant for the program's files, but covers memory files too.
pub fn without_size_limit<T>(make: impl FnOnce() -> io::Result<T>) -> Result<T> {
    let limit = getrlimit(Resource::Fsize);
    let lift = |maximum| {
        let current = maximum;
        setrlimit(Resource::Fsize, Rlimit { current, maximum })
    };
    if limit.current.is_some() {
        _ = lift(None).or_else(|_| lift(limit.maximum));
    }
    let made = make();
    if limit.current.is_some() {
        setrlimit(Resource::Fsize, limit)?;
    }
    made.map_err(|error| match sys::errno(&error) {
        Errno::FBIG => {
            anyhow!("the hard limit on file sizes is too low; set only the soft one (ulimit -Sf)")
        }
        Errno::NOMEM => anyhow!("the limit on address space (ulimit -v) or memory is too low"),
        _ => error.into(),
    })
}

fn c_strings(strings: impl Iterator<Item = OsString>) -> Result<Vec<CString>> {
    strings
        .map(|string| CString::new(string.into_vec()))
        .collect::<Result<_, _>>()
        .context("an argument or a variable holds a NUL")
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    let each = strings.iter().map(|string| string.as_ptr());
    each.chain([ptr::null()]).collect()
}

/// What the child reads, and where it leaves the step that failed.
struct Handover<'a> {
    launch: &'a Launch,
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    shared: &'a Shared,
    gate: Option<OwnedFd>,
    failure: Option<(&'static str, Errno)>,
}

impl Launch {
    pub fn new(sandbox: &Sandbox, image: OwnedFd, ruleset: OwnedFd) -> Result<(Self, Shared)> {
        let shared = Shared::new().context(NO_MEMORY_FILES)?;
        let variables = sandbox.environment.iter();
        let launch = Self {
            image,
            channel: None,
            has_terminal: false,
            extra: sandbox.extra_descriptors(),
            limits: sandbox.limits,
            keeps_setuid: sandbox.enclave.is_none() && process::geteuid().is_root(),
            ruleset,
            arguments: c_strings(sandbox.command.iter().cloned())?,
            environment: c_strings(
                variables.map(|(name, value)| [&**name, &**value].join("=".as_ref())),
            )?,
        };
        Ok((launch, shared))
    }

    /// Starts it as our parent's child. Gives its pid, and its [gate] if it has one.
    /// The calling thread must block all signals.
    pub fn start(self, shared: &Shared) -> Result<(i32, Option<OwnedFd>)> {
        extern "C" fn child(handover: *mut c_void) -> c_int {
            // SAFETY: the parent thread lent this, and sleeps until we execute or exit.
            let handover = unsafe { &mut *handover.cast::<Handover>() };
            handover.failure = handover.execute().err();
            crate::OWN_FAILURE.into()
        }

        let mut handover = Handover {
            launch: &self,
            arguments: pointers(&self.arguments),
            environment: pointers(&self.environment),
            shared,
            gate: None,
            failure: None,
        };
        let mut stack = Vec::<u128>::with_capacity(4096);
        let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::CLONE_PARENT;
        // SAFETY: as in `posix_spawn`, the child borrows our memory on a stack of its
        // own while this thread sleeps. It takes no lock and runs no signal handler.
        let pid = unsafe { libc::clone(child, top.cast(), flags, (&raw mut handover).cast()) };
        if pid < 0 {
            return Err(io::Error::last_os_error()).context("cannot start the sandbox");
        }
        match handover.failure {
            Some((step, error)) => Err(anyhow!("the sandbox cannot {step}: {}", cause(error))),
            None => Ok((pid, handover.gate)),
        }
    }
}

impl Handover<'_> {
    fn execute(&mut self) -> Result<Infallible, (&'static str, Errno)> {
        let step = |name| move |error| (name, error);
        // `execve` lets the zygote go on before it renames us. Under the zygote's name we would be
        // none of the run's processes, and get no delegate.
        rustix::thread::set_name(c"limen-sandbox").map_err(step("change its name"))?;
        process::set_parent_process_death_signal(Some(process::Signal::KILL))
            .map_err(step("tie its life to the keeper's"))?;
        if let Some(count) = self.launch.limits.descriptors {
            let most = u64::from(count) + SPARE_DESCRIPTORS + self.launch.extra.len() as u64;
            lower_limit(Resource::Nofile, most).map_err(step("limit its descriptors"))?;
        }
        drop_capabilities(self.launch.keeps_setuid).map_err(step("drop its capabilities"))?;
        // A limit of 1 is too small for a file, and unlike 0 it also stops a dump to a pipe.
        lower_limit(Resource::Core, 1).map_err(step("turn core dumps off"))?;
        ruleset::restrict_self(self.launch.ruleset.as_fd())
            .map_err(step("enter its Landlock domain"))?;
        self.gate = gate::install(
            self.launch.limits.processes.is_some(),
            self.launch.has_terminal,
        )
        .map_err(step("put its new processes and groups to the keeper"))?;
        self.arrange_descriptors()
            .map_err(step("arrange its descriptors"))?;
        (1..=64).for_each(sys::reset_signal);
        sys::mask_signals(libc::SIG_SETMASK, 0);
        let args = [
            fd(&self.launch.image),
            input(c""),
            input(&self.arguments[..]),
            input(&self.environment[..]),
            word(libc::AT_EMPTY_PATH),
        ];
        // SAFETY: both lists hold C strings and end with a null pointer.
        let error = unsafe { sys::call(libc::SYS_execveat, args) }.err();
        Err(("execute the library OS", error.unwrap_or(Errno::IO)))
    }

    fn arrange_descriptors(&self) -> rustix::io::Result<()> {
        let flags = libc::CLOSE_RANGE_CLOEXEC | libc::CLOSE_RANGE_UNSHARE;
        let rest = [3, u32::MAX.into(), flags.into()];
        let (Shared { file, wake }, channel) = (self.shared, self.launch.channel.as_ref());
        // SAFETY: the first call gives the child a table of its own, and none takes a pointer.
        unsafe {
            sys::call(libc::SYS_close_range, rest)?;
            for &extra in &self.launch.extra {
                sys::call(libc::SYS_fcntl, [word(extra), word(libc::F_SETFD), 0])?;
            }
            for (from, to) in [
                (Some(file), REGION_FD),
                (channel.and(Some(wake)), WAKE_FD),
                (channel, PASS_FD),
            ] {
                match from {
                    Some(from) => sys::call(libc::SYS_dup2, [fd(from), word(to)])?,
                    None => sys::call(libc::SYS_close, [word(to)])?,
                };
            }
        }
        Ok(())
    }
}

/// Under `no_new_privs`, not even root gets them back from `execve`.
fn drop_capabilities(keeps_setuid: bool) -> rustix::io::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    /// `CAP_SETGID` and `CAP_SETUID`, without which a server could not give up root.
    const SET_IDS: u32 = (1 << 6) | (1 << 7);
    // Effective, permitted and inheritable, for the low capabilities and then for the high ones.
    let (mut header, mut sets) = ([VERSION_3, 0], [0u32; 6]);
    // SAFETY: `prctl` takes no pointer here, and the other two get a header and two triples.
    unsafe {
        sys::call(
            libc::SYS_capget,
            [sys::output(&mut header), sys::output(&mut sets)],
        )?;
        let kept = if keeps_setuid { sets[1] & SET_IDS } else { 0 };
        sets = [kept, kept, 0, 0, 0, 0];
        // This fails past the last capability, and for those who have none.
        _ = (0..64)
            .filter(|it| (u64::from(kept) >> it) & 1 == 0)
            .try_for_each(|capability| {
                sys::call(libc::SYS_prctl, [word(libc::PR_CAPBSET_DROP), capability]).map(drop)
            });
        sys::call(libc::SYS_capset, [sys::output(&mut header), input(&sets)]).map(drop)
    }
}

fn lower_limit(resource: Resource, most: u64) -> rustix::io::Result<()> {
    let maximum = Some(getrlimit(resource).maximum.unwrap_or(most).min(most));
    let current = maximum;
    setrlimit(resource, Rlimit { current, maximum })
}
