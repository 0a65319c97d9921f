//! The type of a program whose section libbpf does not know.

use std::ffi::CString;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use libbpf_rs::btf::types::{Func, FuncProto, Ptr};
use libbpf_rs::{AsRawLibbpf, Btf, OpenProgram, OpenProgramMut, libbpf_sys as sys};
use serde::{Deserialize, Serialize};

use crate::{bpf, btf};

/// The types that are tried in turn where nothing tells a program's.
pub const CANDIDATES: [&str; 5] = ["tc", "xdp", "socket", "kprobe", "tracepoint"];

/// What loaders before libbpf 1.0 took from the start of a section's name.
const PREFIXES: [&str; 17] = [
    "action",
    "cgroup/skb",
    "cgroup/sock",
    "classifier",
    "kprobe",
    "kretprobe",
    "lwt_in",
    "lwt_out",
    "lwt_xmit",
    "perf_event",
    "raw_tracepoint",
    "sk_msg",
    "sk_skb",
    "socket",
    "sockops",
    "tc",
    "xdp",
];

/// The attach types that Linux 7.3 has and libbpf 1.7 lacks.
const MULTI: [(&str, u32); 3] = [
    ("fentry.multi", sys::BPF_TRACE_FSESSION + 1),
    ("fexit.multi", sys::BPF_TRACE_FSESSION + 2),
    ("fsession.multi", sys::BPF_TRACE_FSESSION + 3),
];
/// The sections that have a sleepable form since then.
const NEWLY_SLEEPABLE: [&str; 5] = ["tp", "tracepoint", "raw_tp", "raw_tracepoint", "tp_btf"];

/// The type of the programs in one section, written as `SECTION=TYPE`. A type is the name of a
/// section that Linux 7.3's libbpf knows, such as `xdp`, `cgroup/connect4` or `fentry/tcp_close`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SectionType {
    pub(crate) section: String,
    pub(crate) kind: String,
}

impl FromStr for SectionType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (section, kind) = text.rsplit_once('=').context("write it as SECTION=TYPE")?;
        let (section, kind) = (section.trim().to_owned(), kind.trim().to_owned());
        ensure!(!section.is_empty(), "write it as SECTION=TYPE");
        ensure!(
            Definition::named(&kind).is_some(),
            "{kind:?} is no type: give the name of a section, such as xdp, tc or cgroup/connect4"
        );
        Ok(Self { section, kind })
    }
}

impl fmt::Display for SectionType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.section, self.kind)
    }
}

/// What a section's name says about its programs.
pub struct Definition {
    kind: sys::bpf_prog_type,
    attach: sys::bpf_attach_type,
    flags: u32,
    /// A function or a tracepoint in the kernel's BTF.
    target: Option<String>,
}

fn known_to_libbpf(name: &str) -> Option<(sys::bpf_prog_type, sys::bpf_attach_type)> {
    bpf::capture_messages();
    let (name, mut kind, mut attach) = (CString::new(name).ok()?, 0, 0);
    // SAFETY: `name` is a C string, and both results go to locals.
    let result = unsafe { sys::libbpf_prog_type_by_name(name.as_ptr(), &mut kind, &mut attach) };
    (result == 0).then_some((kind, attach))
}

impl Definition {
    pub fn named(name: &str) -> Option<Self> {
        let (head, target) = name.split_once('/').unwrap_or((name, ""));
        let awake = head.strip_suffix(".s").unwrap_or(head);
        let multi = MULTI.iter().find(|(multi, _)| *multi == awake);
        let (kind, attach) = match multi {
            Some(&(_, attach)) => (sys::BPF_PROG_TYPE_TRACING, attach),
            None if NEWLY_SLEEPABLE.contains(&awake) => known_to_libbpf(awake)?,
            None => known_to_libbpf(name)?,
        };
        let by_btf = matches!(kind, sys::BPF_PROG_TYPE_TRACING | sys::BPF_PROG_TYPE_LSM);
        let sleepable = awake != head || head == "syscall";
        Some(Self {
            kind,
            attach,
            flags: (u32::from(sleepable) * sys::BPF_F_SLEEPABLE)
                | (u32::from(head == "xdp.frags") * sys::BPF_F_XDP_HAS_FRAGS),
            target: (by_btf && multi.is_none() && !target.is_empty()).then(|| target.into()),
        })
    }

    /// Fails if the kernel lacks the target.
    pub fn apply(self, program: &mut OpenProgramMut) -> Result<()> {
        program.set_prog_type(self.kind.into());
        program.set_flags(self.flags);
        let raw = program.as_libbpf_object().as_ptr();
        // SAFETY: `program` borrows the object that owns it. libbpf-rs lacks the newer values.
        unsafe { sys::bpf_program__set_expected_attach_type(raw, self.attach) };
        self.target.map_or(Ok(()), |target| {
            let found = program.set_attach_target(0, Some(target.clone())).ok();
            found.with_context(|| format!("this kernel has no attach point {target}"))
        })
    }
}

/// The type that a program's context calls for.
fn by_context(btf: &Btf, program: &OpenProgram) -> Option<&'static str> {
    let function = (btf.type_by_kind::<Func>()).find(|f| f.name() == Some(program.name()))?;
    let prototype = FuncProto::try_from(function.next_type()?).ok()?;
    let context = Ptr::try_from(btf::resolve(btf, prototype.get(0)?.ty)?).ok()?;
    let context = btf::resolve(btf, context.next_type()?.type_id())?;
    Some(match context.name()?.to_str()? {
        "xdp_md" => "xdp",
        "__sk_buff" => "tc",
        "pt_regs" => "kprobe",
        "bpf_perf_event_data" => "perf_event",
        "bpf_sock" => "cgroup/sock",
        "bpf_sock_ops" => "sockops",
        "sk_msg_md" => "sk_msg",
        _ => return None,
    })
}

fn by_prefix(section: &str) -> Option<&'static str> {
    PREFIXES.into_iter().find(|prefix| {
        let rest = section.strip_prefix(prefix);
        rest.is_some_and(|rest| !rest.starts_with(char::is_alphabetic))
    })
}

/// The type that the object itself suggests for a program, and what suggests it.
pub fn infer(btf: Option<&Btf>, program: &OpenProgram) -> Option<(&'static str, &'static str)> {
    let prefix = by_prefix(&program.section().to_string_lossy());
    match (btf.and_then(|btf| by_context(btf, program)), prefix) {
        // Many types have a `struct __sk_buff`, and XDP is none of them.
        (Some("tc"), Some(kind)) if kind != "xdp" => Some((kind, "by its name")),
        (Some(kind), _) => Some((kind, "by its context")),
        (None, prefix) => Some((prefix?, "by its name")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_that_came_with_linux_7_3_are_known() {
        let multi = MULTI.map(|(name, _)| name);
        for name in multi.iter().chain(&NEWLY_SLEEPABLE) {
            let flags = |name: String| Definition::named(&name).unwrap().flags;
            assert_eq!(flags(format!("{name}/x")), 0);
            assert_eq!(flags(format!("{name}.s/x")), sys::BPF_F_SLEEPABLE);
        }
        assert!(
            PREFIXES
                .iter()
                .all(|name| Definition::named(name).is_some())
        );
        assert!(Definition::named("xdp.s").is_none());
    }

    #[test]
    fn a_prefix_ends_where_a_word_does() {
        assert_eq!(by_prefix("xdp_fwd"), Some("xdp"));
        assert_eq!(by_prefix("socket2"), Some("socket"));
        assert_eq!(by_prefix("tc/tail"), Some("tc"));
        assert_eq!(by_prefix("tcp_probe"), None);
    }
}
