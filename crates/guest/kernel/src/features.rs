//! Which feature a patch or a file belongs to, and which features a series has.

use anyhow::{Context, Result};

/// One of the kernel's features. Its name is in its files' paths and its patches' subjects.
#[derive(Debug, PartialEq)]
pub struct Feature {
    pub title: &'static str,
    /// What the subject of the patch with its code starts with.
    pub subsystem: &'static str,
    pub purpose: &'static str,
}

const ANYCALL: Feature = Feature {
    title: "AnyCall",
    subsystem: "bpf",
    purpose: "AnyCall lets a verified BPF program make many system calls for one entry\n\
              into the kernel.",
};
const VERIFENCE: Feature = Feature {
    title: "VeriFence",
    subsystem: "bpf",
    purpose: "VeriFence has the verifier insert a speculation barrier where it would\n\
              otherwise refuse a program.",
};
const SBPF: Feature = Feature {
    title: "SBPF",
    subsystem: "bpf",
    purpose: "SBPF gives a process memory that it shares with the kernel and reaches\n\
              through verified BPF.",
};
const SAFEFETCH: Feature = Feature {
    title: "SafeFetch",
    subsystem: "security",
    purpose: "SafeFetch makes user memory read the same throughout a system call.",
};

/// Where a text names two of them, the first one counts: it is the one that needs the other.
const FEATURES: [&Feature; 4] = [&ANYCALL, &VERIFENCE, &SBPF, &SAFEFETCH];

fn named_in(text: &str) -> Option<&'static Feature> {
    let text = text.to_lowercase();
    let is_named = |feature: &&Feature| text.contains(&feature.title.to_lowercase());
    FEATURES.into_iter().find(is_named)
}

impl Feature {
    pub fn of_file(path: &str) -> Result<&'static Self> {
        named_in(path).with_context(|| format!("the path kernel/overlay/{path} names no feature"))
    }

    /// A change to BPF that names no feature is one to the verifier's defences.
    pub fn of_patch(subject: &str) -> Result<&'static Self> {
        named_in(subject)
            .or(subject.starts_with("bpf").then_some(&VERIFENCE))
            .with_context(|| format!("the subject {subject:?} names no feature"))
    }
}

/// Patches that apply to Linux by themselves.
#[derive(Debug)]
pub struct Series {
    /// The name of its folder.
    pub name: &'static str,
    pub(crate) features: &'static [&'static Feature],
    /// Headers of other features, which are empty while those are not configured.
    pub(crate) borrowed: &'static [&'static str],
}

impl Series {
    /// One for each feature, and one for all together.
    pub const ALL: [Self; 5] = [
        Self::of("verifence", &[&VERIFENCE]),
        Self {
            borrowed: &[
                "include/linux/safefetch.h",
                "include/linux/safefetch_hooks.h",
            ],
            ..Self::of("anycall", &[&VERIFENCE, &ANYCALL])
        },
        Self::of("sbpf", &[&SBPF]),
        Self::of("safefetch", &[&SAFEFETCH]),
        Self::of("all", &[&SAFEFETCH, &VERIFENCE, &ANYCALL, &SBPF]),
    ];

    const fn of(name: &'static str, features: &'static [&'static Feature]) -> Self {
        Self {
            name,
            features,
            borrowed: &[],
        }
    }
}
