//! The guest's kernel: the ways to load a program, and what its translated code means.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::{fs, io};

use limen_checker::insn::Insn;
use limen_checker::{Field, Helper};

use crate::{asm, sys};

pub const BPF_F_VERIFENCE: u32 = 1 << 8;
pub const BPF_F_NO_VERIFENCE: u32 = 1 << 9;
const CAP_NET_ADMIN: u64 = 1 << 12;
const CAP_BPF: u64 = 1 << 39;

/// The types of program, by their numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    SocketFilter = 1,
    Tc = 3,
    Xdp = 6,
}

/// Who loads a program, and so which defences it gets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Loader {
    /// Root, with no defences.
    Undefended,
    /// Root, with `BPF_F_VERIFENCE`.
    Flag,
    /// Root, while `kernel.bpf_spec_force` is 1.
    Forced,
    /// `CAP_BPF` and `CAP_NET_ADMIN` alone.
    Network,
    /// No capability.
    Nobody,
    /// The same, while `kernel.bpf_verifence` is 2.
    NobodyAllowed,
    /// The same, while it is 0.
    NobodyClassic,
    /// As `Flag`, while `kernel.bpf_verifence` is 0.
    Classic,
}

impl Loader {
    pub fn perfmon(self) -> bool {
        matches!(
            self,
            Self::Undefended | Self::Flag | Self::Forced | Self::Classic
        )
    }

    pub fn act<T>(self, job: impl FnOnce() -> T) -> T {
        match self {
            Self::Network => sys::with_capabilities(CAP_BPF | CAP_NET_ADMIN, job),
            _ if self.perfmon() => job(),
            _ => sys::with_capabilities(0, job),
        }
    }

    /// Gives the verifier's log too.
    pub fn load(self, kind: Kind, code: &[Insn]) -> (io::Result<OwnedFd>, String) {
        let asks = matches!(self, Self::Flag | Self::Classic);
        self.load_with(u32::from(asks) * BPF_F_VERIFENCE, kind, code)
    }

    pub fn load_with(self, flags: u32, kind: Kind, code: &[Insn]) -> (io::Result<OwnedFd>, String) {
        static BTF: LazyLock<OwnedFd> = LazyLock::new(sys::function_type);
        static SYSCTLS: Mutex<()> = Mutex::new(());

        let btf = &*BTF;
        let _alone = SYSCTLS.lock().unwrap_or_else(PoisonError::into_inner);
        let _sysctl = match self {
            Self::Forced => Some(Sysctl::set("bpf_spec_force", "1")),
            Self::Classic | Self::NobodyClassic => Some(Sysctl::set("bpf_verifence", "0")),
            Self::NobodyAllowed => Some(Sysctl::set("bpf_verifence", "2")),
            _ => None,
        };
        let _unprivileged =
            (!self.perfmon()).then(|| Sysctl::set("unprivileged_bpf_disabled", "0"));
        self.act(|| sys::load(kind as u32, code, flags, btf))
    }
}

/// A changed setting, which gets its old value back on drop.
struct Sysctl {
    path: String,
    old: String,
}

impl Sysctl {
    fn set(name: &str, value: &str) -> Self {
        assert!(
            std::env::var_os("LIMEN_VM").is_some(),
            "this test sets sysctls: run it in `limen vm`"
        );
        let path = format!("/proc/sys/kernel/{name}");
        let old = fs::read_to_string(&path).expect(&path);
        fs::write(&path, value).unwrap();
        Self { path, old }
    }
}

impl Drop for Sysctl {
    fn drop(&mut self) {
        fs::write(&self.path, &self.old).unwrap();
    }
}

/// `__bpf_call_base`, and the helpers by their distances from it.
pub static HELPERS: LazyLock<(u64, BTreeMap<i32, Helper>)> = LazyLock::new(|| {
    let text = fs::read_to_string("/proc/kallsyms").unwrap();
    let symbols = text.lines().map(|line| (&line[..16], &line[19..]));
    let address = |hex| u64::from_str_radix(hex, 16).unwrap();
    let base = symbols.clone().find(|symbol| symbol.1 == "__bpf_call_base");
    let base = address(base.unwrap().0);
    let helpers = symbols
        .filter(|(_, name)| name.starts_with("bpf_") || name.ends_with("_elem"))
        .filter_map(|(hex, name)| {
            let distance = i128::from(address(hex)) - i128::from(base);
            Some((distance.try_into().ok()?, Helper::named(name)?))
        });
    (
        base,
        helpers
            .chain([(Helper::TAIL_CALL, Helper::TailCall)])
            .collect(),
    )
});

fn translate(kind: Kind, text: &str) -> Vec<Insn> {
    let (program, log) = Loader::Undefended.load(kind, &asm::assemble(text, &mut |_| 0));
    sys::translated(&program.expect(&log)).0
}

/// Learns where the context's fields really are from programs that read one each.
pub fn context(kind: Kind) -> BTreeMap<i64, Field> {
    fn learn(kind: Kind, fields: &[(u32, Field)]) -> BTreeMap<i64, Field> {
        let real = |offset| translate(kind, &format!("r2 = u32[r1+{offset}]; r0 = 0; exit"))[0].off;
        fields
            .iter()
            .map(|&(offset, field)| (real(offset).into(), field))
            .collect()
    }
    static XDP: LazyLock<BTreeMap<i64, Field>> =
        LazyLock::new(|| learn(Kind::Xdp, &[(0, Field::Data), (4, Field::DataEnd)]));
    static SKB: LazyLock<BTreeMap<i64, Field>> = LazyLock::new(|| {
        learn(
            Kind::Tc,
            &[(0, Field::Length), (76, Field::Data), (80, Field::DataEnd)],
        )
    });

    let mut fields = if kind == Kind::Xdp {
        XDP.clone()
    } else {
        SKB.clone()
    };
    fields.retain(|_, field| kind != Kind::SocketFilter || *field == Field::Length);
    fields
}

/// The ID of a function in the kernel's BTF.
pub fn kfunc(name: &str) -> i32 {
    static BTF: LazyLock<Vec<u8>> = LazyLock::new(|| fs::read("/sys/kernel/btf/vmlinux").unwrap());
    let word = |at: usize| u32::from_le_bytes(BTF[at..at + 4].try_into().unwrap()) as usize;
    let (mut at, strings) = (word(4) + word(8), word(4) + word(16));
    let wanted = format!("{name}\0");
    for id in 1.. {
        let (kind, count) = ((word(at + 4) >> 24) & 31, word(at + 4) & 0xffff);
        if kind == 12 && BTF[strings + word(at)..].starts_with(wanted.as_bytes()) {
            return id;
        }
        at += match kind {
            1 | 14 | 17 => 16,
            3 => 24,
            6 | 13 => 12 + 8 * count,
            4 | 5 | 15 | 19 => 12 + 12 * count,
            _ => 12,
        };
        assert!(at < word(4) + word(8) + word(12), "no kfunc {name}");
    }
    unreachable!()
}
