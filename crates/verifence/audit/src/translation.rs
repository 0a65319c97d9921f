//! Reads back all that the kernel made of a program.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::OnceLock;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use libbpf_rs::libbpf_sys::{self as sys, bpf_line_info, bpf_prog_info};
use libbpf_rs::{Btf, MapCore, MapFlags, MapHandle};
use limen_bpf::{Insn, address};
use serde::{Deserialize, Serialize};

use crate::{Source, btf};

/// The immediate of a tail call, which is an instruction and has no address.
const TAIL_CALL: i32 = 12;

/// A loaded program's code, and what it takes to understand it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Translation {
    /// The translated instructions.
    pub code: Vec<u64>,
    /// The lines of source, by the position at which each starts.
    pub lines: BTreeMap<u32, Source>,
    /// The kernel's functions, by the immediates of their calls.
    pub calls: BTreeMap<i32, String>,
    /// `__bpf_call_base`, from which those immediates count.
    pub call_base: u64,
    /// The maps that the program uses.
    pub maps: Vec<Map>,
    /// What the JIT made of each function.
    pub functions: Vec<Function>,
    /// The size of each function's stack frame, if the verifier's log was at hand.
    pub frames: Vec<u32>,
}

/// A map, as `struct bpf_map_info` describes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "these are the kernel's names")]
pub struct Map {
    pub id: u32,
    pub name: String,
    pub map_type: u32,
    pub key_size: u32,
    pub value_size: u32,
    pub max_entries: u32,
    /// The first value of an array that programs cannot write. The verifier may rely on it.
    pub constants: Option<Vec<u8>>,
}

/// A function's machine code.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Function {
    /// Where it is in the kernel.
    pub address: u64,
    /// Its bytes.
    pub code: Vec<u8>,
}

/// # Safety
///
/// Each pointer in `info` is to a writable buffer of the length that `info` gives for it.
unsafe fn query(fd: BorrowedFd, mut info: bpf_prog_info) -> Result<bpf_prog_info> {
    let mut size = size_of_val(&info).try_into()?;
    // SAFETY: the kernel writes `size` bytes of `info`, and our contract covers its buffers.
    let result = unsafe { sys::bpf_prog_get_info_by_fd(fd.as_raw_fd(), &mut info, &mut size) };
    ensure!(
        result == 0,
        "cannot read the translated code: {}",
        io::Error::from_raw_os_error(-result)
    );
    Ok(info)
}

/// `__bpf_call_base`, and the kernel's symbols by their distances from it. Reading takes a while.
pub fn symbols() -> &'static (u64, HashMap<i32, String>) {
    static SYMBOLS: OnceLock<(u64, HashMap<i32, String>)> = OnceLock::new();
    SYMBOLS.get_or_init(|| {
        let text = fs::read_to_string("/proc/kallsyms").unwrap_or_default();
        let symbols = text.lines().filter_map(|line| {
            let (address, name) = (line.get(..16)?, line.get(19..)?.split('\t').next()?);
            Some((i128::from_str_radix(address, 16).ok()?, name))
        });
        let base = symbols.clone().find(|&(_, name)| name == "__bpf_call_base");
        let base = base.map(|(address, _)| address).filter(|&base| base != 0);
        let relative = |(address, name): (i128, &str)| {
            Some(((address - base?).try_into().ok()?, name.to_owned()))
        };
        let tail_call = (TAIL_CALL, "bpf_tail_call".to_owned());
        let names = symbols.filter_map(relative).chain([tail_call]).collect();
        (
            base.and_then(|base| base.try_into().ok()).unwrap_or(0),
            names,
        )
    })
}

fn describe_map(id: u32) -> Result<Map> {
    let map = MapHandle::from_map_id(id)?;
    let info = map.info()?.info;
    let is_constant =
        info.type_ == sys::BPF_MAP_TYPE_ARRAY && info.map_flags & sys::BPF_F_RDONLY_PROG != 0;
    let constants = is_constant.then(|| map.lookup(&[0; 4], MapFlags::ANY));
    Ok(Map {
        id,
        name: map.name().to_string_lossy().into(),
        map_type: info.type_,
        key_size: info.key_size,
        value_size: info.value_size,
        max_entries: info.max_entries,
        constants: constants.transpose()?.flatten(),
    })
}

/// The source of a line of an object's BTF. Code that the compiler made up has none.
pub fn source(btf: &Btf, line: &bpf_line_info) -> Option<Source> {
    let text = |offset| btf::string(btf, offset).trim().into();
    (line.line_col >> 10 != 0).then(|| Source {
        file: text(line.file_name_off),
        line: line.line_col >> 10,
        text: text(line.line_off),
    })
}

impl Translation {
    /// Reads a loaded program. It takes CAP_SYS_ADMIN.
    pub fn of(program: BorrowedFd) -> Result<Self> {
        Ok(Self::read(program, None, true)?.0)
    }

    /// Reads the code and its lines, and with `whole` the rest. Also gives the verifier's work.
    pub(crate) fn read(fd: BorrowedFd, btf: Option<&Btf>, whole: bool) -> Result<(Self, u32)> {
        // SAFETY: it has no pointers.
        let sizes = unsafe { query(fd, bpf_prog_info::default()) }?;
        let wanted = |count: u32| if whole { count } else { 0 };
        let (bytes, functions) = (wanted(sizes.jited_prog_len), wanted(sizes.nr_jited_ksyms));
        let mut code = vec![0_u64; sizes.xlated_prog_len as usize / 8];
        let mut lines = vec![bpf_line_info::default(); sizes.nr_line_info as usize];
        let mut ids = vec![0_u32; wanted(sizes.nr_map_ids) as usize];
        let mut machine_code = vec![0_u8; bytes as usize];
        let mut starts = vec![0_u64; functions as usize];
        let mut lengths = vec![0_u32; functions as usize];
        let info = bpf_prog_info {
            xlated_prog_insns: address(code.as_mut_ptr()),
            xlated_prog_len: size_of_val(&code[..]).try_into()?,
            line_info: address(lines.as_mut_ptr()),
            nr_line_info: sizes.nr_line_info,
            line_info_rec_size: size_of::<bpf_line_info>().try_into()?,
            map_ids: address(ids.as_mut_ptr()),
            nr_map_ids: wanted(sizes.nr_map_ids),
            jited_prog_insns: address(machine_code.as_mut_ptr()),
            jited_prog_len: bytes,
            jited_ksyms: address(starts.as_mut_ptr()),
            nr_jited_ksyms: functions,
            jited_func_lens: address(lengths.as_mut_ptr()),
            nr_jited_func_lens: functions,
            ..Default::default()
        };
        // SAFETY: each buffer was just made with the length that `info` gives for it.
        let info = unsafe { query(fd, info) }?;
        ensure!(
            info.xlated_prog_insns != 0 && !code.is_empty(),
            "the kernel hides the translated code: see net.core.bpf_jit_harden and kernel.kptr_restrict"
        );

        let located = |line: &bpf_line_info| Some((line.insn_off, source(btf?, line)?));
        let mut translation = Self {
            lines: lines.iter().filter_map(located).collect(),
            // Without CAP_SYS_ADMIN a map cannot be opened by its ID, and goes unnamed.
            maps: (ids.into_iter().filter_map(|id| describe_map(id).ok())).collect(),
            ..Self::default()
        };
        let mut rest = &machine_code[..];
        for (address, length) in starts.into_iter().zip(lengths) {
            let (code, after) = (rest.split_at_checked(length as usize))
                .context("the machine code is shorter than its functions")?;
            rest = after;
            let code = code.into();
            translation.functions.push(Function { address, code });
        }
        let calls = code.iter().map(|&bits| Insn::from_bits(bits));
        let calls = calls.filter(|insn| whole && insn.code == Insn::CALL && !insn.is_local_call());
        let named = |call: Insn| Some((call.imm, symbols().1.get(&call.imm)?.clone()));
        translation.calls = calls.filter_map(named).collect();
        translation.call_base = if whole { symbols().0 } else { 0 };
        translation.code = code;
        Ok((translation, sizes.verified_insns))
    }
}
