//! Landlock rulesets: one that backs up the delegate's own checks, and one for the sandbox.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, bail};
use landlock::{
    ABI, Access as _, AccessFs, AccessNet, BitFlags, NetPort, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, Scope, make_bitflags,
};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};

use crate::Policy;
use crate::fault::checked;
use crate::fs::file::{Access, Meta};
use crate::fs::path_map::is_harmless;
use crate::fs::special::SpecialMounts;
use crate::fs::tree::ROOT;
use crate::say::cause;

/// The rights that we know how to grant. An older kernel enforces those that it has.
const KNOWN: ABI = ABI::V6;

/// The first version that checks `ioctl` on devices.
pub const IOCTL_ABI: u64 = 5;

/// Each port takes a rule and a system call. With more ports, only the delegate checks them.
const MAX_PORT_RULES: usize = 1024;

const READ: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ReadFile | ReadDir | IoctlDev});
const WRITE: BitFlags<AccessFs> = make_bitflags!(AccessFs::{WriteFile | Truncate | IoctlDev});
const NEVER: BitFlags<AccessFs> = make_bitflags!(AccessFs::{Execute | MakeChar | MakeBlock});

// What a sandbox has calls for.
const DIRECT_READ: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ReadFile | ReadDir});
const DIRECT_WRITE: BitFlags<AccessFs> = make_bitflags!(AccessFs::{WriteFile | Truncate});
const DIRECT_ENTRIES: BitFlags<AccessFs> =
    make_bitflags!(AccessFs::{MakeReg | MakeDir | RemoveFile | RemoveDir});

/// The version of Landlock's interface, if it is one that a sandbox can use.
///
/// # Errors
/// The kernel has no Landlock, or too old a one. The text says what to do.
pub fn landlock_abi() -> Result<u64> {
    const VERSION: u64 = 1;
    // SAFETY: with LANDLOCK_CREATE_RULESET_VERSION and a null pointer, the call reads no memory.
    match checked(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0u64, 0u64, VERSION) })
    {
        Ok(abi @ 2..) => Ok(abi.unsigned_abs()),
        Ok(_) => bail!("this kernel's Landlock is too old; the sandbox needs Linux 6.1 or later"),
        Err(error) => bail!(
            "Landlock is not available ({}); the sandbox needs Linux 6.1 or later, \
             with CONFIG_SECURITY_LANDLOCK and with landlock in the lsm= list",
            cause(error)
        ),
    }
}

fn finish(ruleset: RulesetCreated) -> Result<OwnedFd> {
    Option::from(ruleset).context("Landlock made no ruleset")
}

/// A domain that allows nothing beyond the policy, and without one nothing at all.
pub fn for_sandbox(policy: Option<&Policy>) -> Result<OwnedFd> {
    let ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(KNOWN))?
        .handle_access(AccessNet::from_all(KNOWN))?
        .scope(Scope::from_all(KNOWN))?;
    let mut ruleset = ruleset.create().context("cannot make a Landlock ruleset")?;
    let Some(policy) = policy else {
        return finish(ruleset);
    };
    let special = SpecialMounts::read().context("cannot list the mounts")?;
    for (file, access, is_folder) in policy.tree.direct_grants() {
        let mut rights = match access {
            Access::Hidden | Access::None => continue,
            Access::Read => DIRECT_READ,
            Access::Device => DIRECT_READ | DIRECT_WRITE,
            Access::Write => DIRECT_READ | DIRECT_WRITE | DIRECT_ENTRIES,
        };
        if is_folder {
            if special.are_within(&file) {
                continue;
            }
        } else if Meta::of(&*file).is_ok_and(|it| is_harmless(&it)) {
            // A memory device answers the filter's few requests with `ENOTTY`, as programs expect.
            rights = (rights | AccessFs::IoctlDev) & AccessFs::from_file(KNOWN);
        } else {
            continue;
        }
        let rule = PathBeneath::new(file.as_fd(), rights);
        ruleset = ruleset
            .add_rule(rule)
            .context("cannot add a Landlock rule")?;
    }
    finish(ruleset)
}

/// A domain that allows as little beyond the policy as Landlock can express.
pub fn for_delegate<'a>(
    policy: &Policy,
    inherited: impl Iterator<Item = &'a OwnedFd>,
) -> Result<OwnedFd> {
    landlock_abi()?;
    let mut ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(KNOWN))?
        .scope(Scope::Signal)?;
    let is_learning = policy.recorder.is_some();
    if policy.unix.abstract_names.is_empty() && !is_learning {
        ruleset = ruleset.scope(Scope::AbstractUnixSocket)?;
    }
    let network = &policy.network;
    let mut ports = Vec::new();
    for (right, rules) in [
        (AccessNet::BindTcp, &network.listen),
        (AccessNet::ConnectTcp, &network.connect),
    ] {
        // The broker makes the connections to named hosts.
        let rules = rules.iter().filter(|rule| !rule.is_named());
        let numbers = rules.flat_map(|rule| rule.ports.clone());
        if network.all || is_learning || numbers.clone().nth(MAX_PORT_RULES).is_some() {
            continue;
        }
        ruleset = ruleset.handle_access(right)?;
        let source = (right == AccessNet::BindTcp && !network.connect.is_empty()).then_some(0);
        let numbers = numbers.chain(source);
        ports.extend(numbers.map(|port| NetPort::new(port, right)));
    }
    let mut ruleset = ruleset.create().context("cannot make a Landlock ruleset")?;
    for port in ports {
        ruleset = ruleset.add_rule(port)?;
    }

    let mut allow = |file: BorrowedFd, rights| {
        (&mut ruleset)
            .add_rule(PathBeneath::new(file, rights))
            .map(drop)
    };
    let all = is_learning.then(|| (&*policy.tree.node(ROOT).file.fd, Access::Write, true));
    for (file, access, is_folder) in policy.tree.grants().into_iter().chain(all) {
        let mut rights = match access {
            Access::Hidden | Access::None | Access::Read => READ,
            Access::Device => READ | WRITE,
            Access::Write => AccessFs::from_all(KNOWN) & !NEVER,
        };
        if !is_folder {
            rights &= AccessFs::from_file(KNOWN);
        }
        allow(file.as_fd(), rights).context("cannot add a Landlock rule")?;
    }
    // A rule cannot name files that come and go. Landlock shuts other processes' private ones anyway.
    allow(
        policy.tree.proc().file.as_fd(),
        AccessFs::ReadFile | AccessFs::ReadDir,
    )?;
    for &node in policy.terminals.iter().flatten() {
        allow(
            policy.tree.node(node).file.as_fd(),
            WRITE | AccessFs::ReadFile,
        )?;
    }
    for socket in &policy.unix.named {
        allow(
            socket.folder.as_fd(),
            AccessFs::MakeSock | AccessFs::RemoveFile,
        )?;
    }
    for file in inherited {
        // For /dev/stdout and its kin. Pipes and sockets take no rule, and need none.
        if let Some(rights) = rights_held(file) {
            _ = allow(file.as_fd(), rights);
        }
    }
    finish(ruleset)
}

/// What a descriptor allows, unless it is a folder.
fn rights_held(file: &OwnedFd) -> Option<BitFlags<AccessFs>> {
    let kind = FileType::from_raw_mode(fstat(file).ok()?.st_mode);
    let flags = fcntl_getfl(file).ok()?;
    let read = AccessFs::ReadFile | AccessFs::IoctlDev;
    match flags & OFlags::ACCMODE {
        _ if kind == FileType::Directory || flags.contains(OFlags::PATH) => None,
        OFlags::WRONLY => Some(WRITE),
        OFlags::RDWR => Some(read | WRITE),
        _ => Some(read),
    }
}

/// Puts the calling thread, and all that it starts, into a domain. It takes no lock.
pub fn restrict_self(ruleset: BorrowedFd) -> rustix::io::Result<()> {
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the call takes no pointer, and the borrow keeps the descriptor open.
    checked(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })
        .map(drop)
}
