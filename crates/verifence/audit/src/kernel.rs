//! What the running kernel offers an audit, and the sysctls that a guest lets us change.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{io, ptr};

use anyhow::{Context, Result, anyhow, bail, ensure};
use libbpf_rs::btf::types::Enum;
use libbpf_rs::{Btf, libbpf_sys as sys};
use rustix::fs::{FlockOperation, flock};

use crate::{Caps, Defences, bpf, btf};

const VERIFENCE: &str = "bpf_verifence";
const FORCE: &str = "bpf_spec_force";
const UNPRIVILEGED_OFF: &str = "unprivileged_bpf_disabled";

const LACKING: &str = "this kernel lacks VeriFence";

fn path(sysctl: &str) -> PathBuf {
    Path::new("/proc/sys/kernel").join(sysctl)
}

fn value(sysctl: &str) -> Option<String> {
    Some(fs::read_to_string(path(sysctl)).ok()?.trim().into())
}

fn is(sysctl: &str, expected: &str) -> bool {
    value(sysctl).is_some_and(|value| value == expected)
}

/// Whether loaders with CAP_BPF get VeriFence. With 2, all others do too.
fn is_on() -> bool {
    is(VERIFENCE, "1") || is(VERIFENCE, "2")
}

pub fn release() -> String {
    rustix::system::uname().release().to_string_lossy().into()
}

/// Whether this is a guest of `limen vm`, whose settings end with it.
pub fn in_guest() -> bool {
    std::env::var_os("LIMEN_VM").is_some()
        && fs::read("/proc/1/comm").is_ok_and(|name| name == b"limen-init\n")
}

/// Holds sysctls at a value, and puts them back when it is dropped.
#[derive(Default)]
#[must_use]
pub struct Sysctls {
    changed: Vec<(&'static str, String)>,
    /// Keeps other audits in this kernel from changing what "defended" means meanwhile.
    _lock: Option<File>,
}

impl Sysctls {
    fn require(&mut self, sysctl: &'static str, wanted: &str) -> Result<()> {
        let now = value(sysctl).context(LACKING)?;
        if now != wanted {
            ensure!(in_guest(), "kernel.{sysctl} is {now}");
            fs::write(path(sysctl), wanted)
                .with_context(|| format!("cannot set kernel.{sysctl}"))?;
            self.changed.push((sysctl, now));
        }
        Ok(())
    }

    /// Those under which a load with the flag and these capabilities gets these defences.
    pub fn defended(defences: Defences, caps: Option<Caps>) -> Result<Self> {
        let lock = File::open(path(VERIFENCE)).context(LACKING)?;
        if in_guest() {
            flock(&lock, FlockOperation::LockExclusive)?;
        }
        let mut sysctls = Self {
            changed: Vec::new(),
            _lock: Some(lock),
        };
        if defences == Defences::Classic {
            sysctls.require(VERIFENCE, "0")?;
        } else if !is_on() {
            sysctls.require(VERIFENCE, "1")?;
        }
        if caps.is_some_and(Caps::are_unprivileged) {
            sysctls.require(UNPRIVILEGED_OFF, "0")?;
        }
        Ok(sysctls)
    }
}

impl Drop for Sysctls {
    fn drop(&mut self) {
        for (sysctl, before) in &self.changed {
            // It was writable a moment ago, and the guest is ours.
            let _ = fs::write(path(sysctl), before);
        }
    }
}

/// Loads a program that does nothing, of a type that takes CAP_BPF and CAP_PERFMON.
fn try_load(flags: u32) -> io::Result<()> {
    let code = [0xb7_u64, 0x95];
    let mut options = sys::bpf_prog_load_opts {
        sz: size_of::<sys::bpf_prog_load_opts>() as u64,
        prog_flags: flags,
        ..Default::default()
    };
    let (kind, licence) = (sys::BPF_PROG_TYPE_RAW_TRACEPOINT, c"GPL".as_ptr());
    // SAFETY: `code` is two instructions, and all pointers outlive the call.
    let fd = unsafe {
        sys::bpf_prog_load(
            kind,
            ptr::null(),
            licence,
            code.as_ptr().cast(),
            2,
            &mut options,
        )
    };
    if fd < 0 {
        return Err(io::Error::from_raw_os_error(-fd));
    }
    // SAFETY: the descriptor is new, and nothing else has it.
    unsafe { libc::close(fd) };
    Ok(())
}

fn find_flag() -> Result<u32> {
    ensure!(value(VERIFENCE).is_some(), LACKING);
    bpf::capture_messages();
    let vmlinux = Btf::from_vmlinux().ok().context("this kernel has no BTF")?;
    let flags = vmlinux.type_by_name::<Enum>("bpf_verifence_flags");
    let flag = flags.and_then(|flags| btf::enumerator(*flags, "BPF_F_VERIFENCE"));
    let flag = flag.context("this kernel's BTF lacks BPF_F_VERIFENCE")?;
    let flag = flag.try_into()?;
    match try_load(flag) {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            bail!("this kernel was booted with mitigations=off, so it defends no program")
        }
        _ => Ok(flag),
    }
}

/// The program flag that turns the defences on.
pub fn flag() -> Result<u32> {
    static FLAG: OnceLock<Result<u32, String>> = OnceLock::new();
    let flag = FLAG.get_or_init(|| find_flag().map_err(|error| format!("{error:#}")));
    flag.clone().map_err(|cause| anyhow!(cause))
}

pub fn check_undefended() -> Result<()> {
    ensure!(
        !is(FORCE, "1"),
        "kernel.{FORCE} is 1, so nothing loads undefended"
    );
    Ok(())
}

pub fn check_capabilities(chosen: Option<Caps>) -> Result<()> {
    let needed = chosen.map_or_else(Caps::for_all_programs, Caps::undefended);
    if let Some(missing) = needed.without(Caps::effective()?) {
        bail!("this process lacks the capabilities {missing}");
    }
    // In a user namespace, or under seccomp or an LSM, having them is not enough.
    try_load(0).context("this process may not load BPF")
}

/// Whether an audit needs no guest, or is in one already.
pub fn serves(caps: Option<Caps>, defences: &[Defences]) -> bool {
    in_guest()
        || (is_on()
            && !defences.contains(&Defences::Classic)
            && (!caps.is_some_and(Caps::are_unprivileged) || is(UNPRIVILEGED_OFF, "0"))
            && check_undefended().is_ok()
            && check_capabilities(caps).is_ok())
}

/// Says which programs VeriFence defends in this kernel, or why it defends none.
pub fn support() -> Result<String> {
    flag()?;
    ensure!(
        is_on(),
        "kernel.{VERIFENCE} is 0, so programs get Linux 7.3's defences"
    );
    // Without privilege, the trial load cannot tell.
    let parameters = fs::read_to_string("/proc/cmdline").unwrap_or_default();
    let mut modes = (parameters.split_whitespace()).filter_map(|p| p.strip_prefix("mitigations="));
    ensure!(
        modes.next_back() != Some("off"),
        "booted with mitigations=off"
    );
    Ok(if is(FORCE, "1") {
        "all programs are defended".into()
    } else {
        "programs are defended if they ask, or lack CAP_PERFMON".into()
    })
}
