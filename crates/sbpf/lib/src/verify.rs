//! Has the kernel's verifier check a program against a region.
//!
//! The kernel gets a few instructions of ours, which call the program's own, unchanged, with a
//! map value for each argument. So the verifier holds them to those two sizes.

use std::os::fd::RawFd;
use std::{io, ptr};

use crate::sys::{self, LoadAttr};
use crate::{Error, Insn, Kind, Result};

/// Places in the array of descriptors. The last two are a `struct sbpf_fds`.
pub const IO_MAP: usize = 0;
pub const REGION_MAP: usize = 1;
pub const PROGRAM: usize = 2;
pub type Fds = [RawFd; 3];

/// The words of the context.
pub const RESULT: usize = 0;
pub const ENTRY_INDEX: usize = 1;

/// The size of each frame in the VM.
const VM_STACK: i16 = 512;

const LOG_SIZE: usize = 1 << 16;
const LOG_LINES: usize = 6;

const MOV: u8 = 0xbf;
const MOV_IMM: u8 = 0xb7;
const ADD_IMM: u8 = 0x07;
const LOAD_32: u8 = 0x61;
const LOAD_64: u8 = 0x79;
const STORE_32: u8 = 0x63;
const STORE_64: u8 = 0x7b;
const STORE_64_IMM: u8 = 0x7a;
const JUMP_IF_NOT: u8 = 0x55;
const MAY_GOTO: [u8; 2] = [0xe5, 0xe6];
const MAP_BY_INDEX: u8 = 5;
const VALUE_BY_INDEX: u8 = 6;
const MAP_LOOKUP_ELEM: i32 = 1;

fn wide(dst: u8, kind: u8, index: usize) -> [Insn; 2] {
    let index = i32::from(index == REGION_MAP);
    [
        Insn::new(Insn::LOAD_WIDE, dst, kind, 0, index),
        Insn::default(),
    ]
}

/// Whether the verifier lets a chain of calls use `depth` bytes of stack.
fn allows_stack(depth: i16) -> Result<bool> {
    let exit = Insn::new(Insn::EXIT, 0, 0, 0, 0);
    let insns = [
        Insn::new(STORE_64_IMM, 10, 0, -depth, 0),
        Insn::new(Insn::CALL, 0, 1, 0, 1),
        exit,
        Insn::new(MOV_IMM, 0, 0, 0, 0),
        exit,
    ];
    // SAFETY: the instructions outlive the call, and refer to no map.
    match unsafe { LoadAttr::new(&insns, ptr::null(), &mut []).load() } {
        Ok(fd) => {
            // SAFETY: the load has just returned this descriptor, and nothing else has it.
            unsafe { libc::close(fd) };
            Ok(true)
        }
        Err(error) if error.raw_os_error() == Some(libc::EACCES) => Ok(false),
        Err(error) => Err(Error::bpf("cannot load a program", &error)),
    }
}

/// How much more stack this kernel allows than the VM has for a function.
fn spare_stack() -> Result<i16> {
    // Sizes are in the verifier's unit of 16 bytes. An offset cannot reach the upper one.
    let (mut allowed, mut refused) = (VM_STACK / 16, i16::MAX / 16 + 1);
    let mut next = allowed + 1;
    while next > allowed {
        if allows_stack(16 * next)? {
            allowed = next;
        } else {
            refused = next;
        }
        next = (2 * allowed).min((allowed + refused) / 2);
    }
    Ok(16 * allowed - VM_STACK)
}

/// `program` behind its caller. With `slots`, the context chooses the region's entry.
pub fn with_caller(program: &[Insn], slots: bool, has_io: bool) -> Result<Vec<Insn>> {
    let exit = Insn::new(Insn::EXIT, 0, 0, 0, 0);
    let mut all = vec![Insn::new(MOV, 6, 1, 0, 0)];
    // The limit is on a chain of calls, so what the caller takes, the program cannot have.
    if let spare @ 1.. = spare_stack()? {
        all.push(Insn::new(STORE_64_IMM, 10, 0, -spare, 0));
    }
    if slots {
        all.extend([
            Insn::new(LOAD_32, 2, 6, 8, 0),
            Insn::new(STORE_32, 10, 2, -4, 0),
            Insn::new(MOV, 2, 10, 0, 0),
            Insn::new(ADD_IMM, 2, 0, 0, -4),
        ]);
        all.extend(wide(1, MAP_BY_INDEX, REGION_MAP));
        all.extend([
            Insn::new(Insn::CALL, 0, 0, 0, MAP_LOOKUP_ELEM),
            Insn::new(JUMP_IF_NOT, 0, 0, 1, 0),
            exit,
            Insn::new(MOV, 1, 0, 0, 0),
        ]);
    } else {
        all.extend(wide(1, VALUE_BY_INDEX, REGION_MAP));
    }
    if has_io {
        all.extend(wide(2, VALUE_BY_INDEX, IO_MAP));
    } else {
        // The verifier will rely on this value, so the VM must pass it too.
        all.push(Insn::new(MOV_IMM, 2, 0, 0, 0));
    }
    all.extend([
        Insn::new(Insn::CALL, 0, 1, 0, 3),
        Insn::new(STORE_64, 6, 0, 0, 0),
        Insn::new(MOV_IMM, 0, 0, 0, 0),
        exit,
    ]);
    all.extend(program);
    Ok(all)
}

/// Calls `load` with the attributes for `insns`. A log slows the verifier down, so there is
/// one only in a second attempt, after `is_refusal`.
pub fn load<T>(
    insns: &[Insn],
    fds: *const Fds,
    mut load: impl FnMut(&mut LoadAttr) -> io::Result<T>,
    is_refusal: impl Fn(i32) -> bool,
) -> Result<io::Result<T>> {
    let refused = |error: &io::Error| error.raw_os_error().is_some_and(&is_refusal);
    let first = match load(&mut LoadAttr::new(insns, fds.cast(), &mut [])) {
        Err(error) if refused(&error) => error,
        other => return Ok(other),
    };
    let mut log = vec![0; LOG_SIZE];
    match load(&mut LoadAttr::new(insns, fds.cast(), &mut log)) {
        Err(error) if refused(&error) => {}
        other => return Ok(other),
    }
    let text = log.split(|&byte| byte == 0).next().unwrap_or_default();
    let text = String::from_utf8_lossy(text);
    let lines: Vec<_> = text
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with("processed "))
        .collect();
    // Newer kernels follow the verdict with an explanation.
    let explained = lines
        .iter()
        .position(|line| line.starts_with("Verification failed"));
    let start = explained.unwrap_or(lines.len()).saturating_sub(LOG_LINES);
    let reason = match lines[start..].join("\n") {
        reason if reason.is_empty() => first.to_string(),
        reason => reason,
    };
    Err(Error::new(
        Kind::BadProgram,
        format!("the kernel's verifier refuses the program:\n{reason}"),
    ))
}

/// Whether an errno of `BPF_PROG_LOAD` is a verdict on the program.
pub fn is_refusal(errno: i32) -> bool {
    use libc::{EAGAIN, EFAULT, EMFILE, ENFILE, ENOMEM, ENOSYS, EPERM};
    !matches!(
        errno,
        EAGAIN | EFAULT | EMFILE | ENFILE | ENOMEM | ENOSYS | EPERM
    )
}

/// Some kernels accept a loop that they cannot show to end, and add a `may_goto` that cuts it
/// short. The VM has only the original, in which such a loop could go on for ever.
pub fn check_loops(program: RawFd) -> Result<()> {
    let insns = sys::rewritten(program)
        .map_err(|error| Error::bpf("cannot inspect the program", &error))?;
    // Expanded, it starts by loading its count from the stack into the kernel's own register.
    let is_expanded = |insn: &Insn| insn.code == LOAD_64 && insn.src() == 10 && insn.dst() > 10;
    let is_may_goto = |insn: &Insn| MAY_GOTO.contains(&insn.code) || is_expanded(insn);
    if insns.iter().any(is_may_goto) {
        return Err(Error::new(
            Kind::Unsupported,
            "the program has a loop that only the kernel's may_goto would end, and the VM lacks \
             that: give each loop a constant bound",
        ));
    }
    Ok(())
}
