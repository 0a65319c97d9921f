//! The guest's kernel: the ways to load a program, and what its translated code means.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::{fs, io};

use limen_checker::insn::Insn;
use limen_checker::{Field, Helper, MapKind};

use crate::{asm, sys};

const BPF_F_VERIFENCE: u32 = 1 << 8;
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
    /// As `Flag`, while `kernel.bpf_verifence` is 0.
    Classic,
}

impl Loader {
    pub fn perfmon(self) -> bool {
        !matches!(self, Self::Network | Self::Nobody)
    }

    pub fn act<T>(self, job: impl FnOnce() -> T) -> T {
        match self {
            Self::Network => sys::with_capabilities(CAP_BPF | CAP_NET_ADMIN, job),
            Self::Nobody => sys::with_capabilities(0, job),
            _ => job(),
        }
    }

    /// Gives the verifier's log too.
    pub fn load(self, kind: Kind, code: &[Insn]) -> (io::Result<OwnedFd>, String) {
        static BTF: LazyLock<OwnedFd> = LazyLock::new(sys::function_type);
        static SYSCTLS: Mutex<()> = Mutex::new(());

        let flags = if matches!(self, Self::Flag | Self::Classic) {
            BPF_F_VERIFENCE
        } else {
            0
        };
        let btf = &*BTF;
        let _alone = SYSCTLS.lock().unwrap_or_else(PoisonError::into_inner);
        let _sysctl = match self {
            Self::Forced => Some(Sysctl::set("bpf_spec_force", "1")),
            Self::Classic => Some(Sysctl::set("bpf_verifence", "0")),
            Self::Nobody => Some(Sysctl::set("unprivileged_bpf_disabled", "0")),
            _ => None,
        };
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
        let command_line = fs::read_to_string("/proc/cmdline").unwrap();
        assert!(
            command_line.contains("hostname=limen"),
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

/// The helpers by their distances from `__bpf_call_base`.
pub fn helpers() -> BTreeMap<i32, Helper> {
    static HELPERS: LazyLock<BTreeMap<i32, Helper>> = LazyLock::new(|| {
        let text = fs::read_to_string("/proc/kallsyms").unwrap();
        let symbols = text.lines().map(|line| (&line[..16], &line[19..]));
        let address = |hex| u64::from_str_radix(hex, 16).map(i128::from).unwrap();
        let base = address(
            symbols
                .clone()
                .find(|symbol| symbol.1 == "__bpf_call_base")
                .unwrap()
                .0,
        );
        symbols
            .filter_map(|(hex, name)| {
                Helper::named(name)
                    .map(|helper| ((address(hex) - base).try_into().unwrap(), helper))
            })
            .chain([(Helper::TAIL_CALL, Helper::TailCall)])
            .collect()
    });
    HELPERS.clone()
}

fn translate(kind: Kind, text: &str, map: i32) -> Vec<Insn> {
    let (program, log) = Loader::Undefended.load(kind, &asm::assemble(text, &mut |_| map));
    sys::translated(&program.expect(&log))
}

/// Learns where the context's fields really are from programs that read one each.
pub fn context(kind: Kind) -> BTreeMap<i64, Field> {
    fn learn(kind: Kind, fields: &[(u32, Field)]) -> BTreeMap<i64, Field> {
        let real =
            |offset| translate(kind, &format!("r2 = u32[r1+{offset}]; r0 = 0; exit"), 0)[0].off;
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

/// Learns `Map::header` from the constant that an inlined lookup adds.
pub fn header(kind: MapKind) -> u32 {
    fn learn(kind: u32) -> u32 {
        let map = sys::Map::create(kind, 8, 1, 0);
        let text =
            "u32[r10-4] = 0; r2 = r10; r2 += -4; r1 = map it; call map_lookup_elem; r0 = 0; exit";
        let code = translate(Kind::Xdp, text, map.fd.as_raw_fd());
        code.iter()
            .rfind(|insn| insn.code == 0x07)
            .unwrap()
            .imm
            .try_into()
            .unwrap()
    }
    static HEADERS: LazyLock<[u32; 2]> = LazyLock::new(|| [learn(1), learn(2)]);
    HEADERS[usize::from(kind != MapKind::Hash)]
}

/// Learns `Map::entries_at` from programs that read a map's own structure, as root may.
pub fn entries_at() -> u32 {
    static OFFSET: LazyLock<u32> = LazyLock::new(|| {
        let map = sys::Map::create(2, 8, 1234, 0);
        let holds_it = |offset: &u32| {
            let text = format!("r1 = map it; r0 = u32[r1+{offset}]; exit");
            let code = asm::assemble(&text, &mut |_| map.fd.as_raw_fd());
            let (program, _) = Loader::Undefended.load(Kind::Xdp, &code);
            program.is_ok_and(|program| sys::test_run(&program, &[0; 14]).0 == 1234)
        };
        (0..256).step_by(4).find(holds_it).unwrap()
    });
    *OFFSET
}
