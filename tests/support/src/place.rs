//! Where a program runs: on Linux, or inside with some options.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::{built, has_uring, skip};

/// Options that must make no difference to a program.
const TUNINGS: [&[&str]; 5] = [
    &[],
    &["--vprocs", "1"],
    &["--vprocs", "4"],
    &["--delegates", "2"],
    &["--write-through", "--delegate-all"],
];

/// The back end, if this is the suite `sgx`, which runs the others' cases in an enclave.
pub fn enclave() -> Option<String> {
    let suite = env::current_exe().unwrap();
    let is_sgx = suite.file_name()?.to_str()?.starts_with("sgx-");
    is_sgx.then(|| env::var("LIMEN_TEST_BACKEND").unwrap_or("sgx-emu".into()))
}

/// The values of `--io` that this machine allows.
pub fn ios() -> &'static [&'static str] {
    // The delegate is the same with every back end.
    if enclave().is_some() {
        return &["auto"];
    }
    let status = fs::read_to_string("/proc/self/status").unwrap();
    if !status.contains("Seccomp:\t0") {
        skip::part("io_uring", "the tests run under a seccomp filter");
    } else if has_uring() {
        return &["uring", "epoll"];
    }
    &["epoll"]
}

/// Where a program runs.
#[derive(Clone, Debug)]
pub enum Place {
    /// Natively.
    Linux,
    /// Under `limen run` with these options.
    Inside(Vec<String>),
}

impl Place {
    /// Each kind of delegate that buffers, with these options.
    pub fn buffering(options: &[&str]) -> Vec<Self> {
        let with = |io| Self::Inside(Vec::new()).with(&["--buffered", "--io", io]);
        ios().iter().map(|io| with(io).with(options)).collect()
    }

    /// The sandbox that makes direct calls, and those that [buffer](Self::buffering).
    pub fn delegates(options: &[&str]) -> Vec<Self> {
        let direct = Self::Inside(Vec::new()).with(options);
        let direct = enclave().is_none().then_some(direct);
        direct.into_iter().chain(Self::buffering(options)).collect()
    }

    /// Each kind of delegate with another tuning, always the same for a name.
    pub fn spread(name: &str) -> Vec<Self> {
        let first: usize = name.bytes().map(usize::from).sum();
        let tunings = TUNINGS.iter().cycle().skip(first % TUNINGS.len());
        let places = Self::delegates(&[]).into_iter().zip(tunings.step_by(2));
        places.map(|(place, tuning)| place.with(tuning)).collect()
    }

    /// Linux, and then each kind of delegate with each tuning.
    pub fn all() -> impl Iterator<Item = Self> {
        let inside = TUNINGS.into_iter().flat_map(Self::delegates);
        [Self::Linux].into_iter().chain(inside)
    }

    /// Linux, and then each kind of delegate.
    pub fn each() -> impl Iterator<Item = Self> {
        [Self::Linux].into_iter().chain(Self::delegates(&[]))
    }

    /// Whether writes and reads may be buffered here.
    pub fn buffers(&self) -> bool {
        let has =
            |name| matches!(self, Self::Inside(options) if options.iter().any(|it| it == name));
        let is_enclave = enclave().is_some() && !matches!(self, Self::Linux);
        (has("--buffered") || is_enclave) && !has("--write-through")
    }

    /// Adds options of `limen run`, which Linux does without.
    pub fn with(&self, more: &[&str]) -> Self {
        let mut place = self.clone();
        if let Self::Inside(options) = &mut place {
            options.extend(more.iter().map(ToString::to_string));
        }
        place
    }

    /// Runs in `dir`, which it may write, and in a process group of its own.
    pub fn command(&self, dir: &Path, program: impl AsRef<OsStr>, args: &[&str]) -> Command {
        // The cases count descriptors, and whoever started the tests may have left some open.
        // SAFETY: the call takes no pointer, and closes nothing in this process.
        unsafe {
            libc::syscall(
                libc::SYS_close_range,
                3,
                u32::MAX,
                libc::CLOSE_RANGE_CLOEXEC,
            )
        };
        let mut command = match self {
            Self::Linux => Command::new(program),
            Self::Inside(options) => {
                let mut limen = Command::new(built("limen"));
                limen.args(["run", "--rw", "."]).args(options);
                limen.args(enclave().map(|name| format!("--backend={name}")));
                limen.arg("--").arg(program);
                limen
            }
        };
        command
            .args(args)
            .current_dir(dir)
            .env_clear()
            .envs([("PATH", "/usr/bin:/bin"), ("LC_ALL", "C")])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        command
    }
}
