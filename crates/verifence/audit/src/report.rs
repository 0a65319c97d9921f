//! What an audit finds. These types are also the JSON of `limen audit --json`.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Translation;

/// Which defences a defended load gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Defences {
    /// A barrier wherever Linux 7.3 would refuse.
    #[default]
    VeriFence,
    /// Those of plain Linux 7.3, refusals included. They take a sysctl, so only a guest gives them.
    Classic,
}

/// How a load ended, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The kernel took it.
    Ok,
    /// The verifier refused it.
    Rejected,
    /// It could not be checked.
    #[default]
    Error,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Rejected => "rejected",
            Self::Error => "error",
        })
    }
}

/// What a barrier guards against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// A mispredicted branch: Spectre-PHT, or v1.
    Branch,
    /// A load that overtakes a store: Spectre-STL, or v4.
    StoreBypass,
    /// The kernel does not say.
    Unknown,
}

/// A line of source, from the object's BTF.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    /// The file, as the compiler named it.
    pub file: String,
    /// The line's number.
    pub line: u32,
    /// The line, without its indentation.
    pub text: String,
}

/// A speculation barrier in translated code.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Barrier {
    /// Its index in the translated code.
    pub position: u32,
    /// The instruction that it is for, in the program as loaded.
    pub instruction: Option<u32>,
    /// What it guards against.
    pub kind: Kind,
    /// The name of its `enum bpf_nospec_reason`, such as `pointer-alu`.
    pub reason: String,
    /// Absent if the kernel was given no line information.
    pub source: Option<Source>,
}

/// One load of one program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    /// How it ended.
    pub verdict: Verdict,
    /// The verifier's reason for a refusal, or the cause of an error.
    pub reason: Option<String>,
    /// Where the verifier stood when it refused, if the object has line information.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
    /// The cost of verification: instructions processed, on real and speculative paths.
    pub processed: u64,
    /// The length of the translated code, barriers included.
    pub instructions: u64,
    /// In order of position.
    pub barriers: Vec<Barrier>,
    /// The translated code and all that it refers to, if that was asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub translation: Option<Translation>,
}

impl Load {
    pub(crate) fn error(cause: impl fmt::Display) -> Self {
        Self {
            reason: Some(format!("{cause:#}")),
            ..Self::default()
        }
    }

    /// How many of its barriers are of this kind.
    pub fn count(&self, kind: Kind) -> u64 {
        self.barriers.iter().filter(|b| b.kind == kind).count() as u64
    }
}

/// A program, loaded both ways.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// Its function's name.
    pub name: String,
    /// Its ELF section, which gives its type and attach point.
    pub section: String,
    /// With the defences off.
    pub undefended: Load,
    /// With the defences on.
    pub defended: Load,
}

/// One BPF object. Its counts are sums over the programs that load defended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Object {
    /// The file, as it was given.
    pub file: String,
    /// Tells apart the objects that are embedded in an executable.
    pub name: Option<String>,
    /// A hash of the code, by which duplicates can be found.
    pub digest: String,
    /// The worst verdict of its programs with the defences off.
    pub undefended: Verdict,
    /// The worst verdict of its programs with the defences on.
    pub defended: Verdict,
    /// Why a verdict is [`Verdict::Error`]: the first cause, if there are several.
    pub error: Option<String>,
    /// Translated instructions, barriers included.
    pub instructions: u64,
    /// Barriers of all kinds.
    pub barriers: u64,
    /// Barriers of [`Kind::Branch`].
    pub branch_barriers: u64,
    /// Barriers of [`Kind::StoreBypass`].
    pub store_bypass_barriers: u64,
    /// What the object leaves to its loader, and what was chosen for it.
    pub assumed: Vec<String>,
    /// In the object's order.
    pub programs: Vec<Program>,
}

impl Object {
    /// Takes in the programs, and gives their verdicts and sums.
    pub(crate) fn with_programs(self, programs: Vec<Program>) -> Self {
        let defended = || programs.iter().map(|program| &program.defended);
        let undefended = || programs.iter().map(|program| &program.undefended);
        let error = (undefended().chain(defended())).find(|load| load.verdict == Verdict::Error);
        Self {
            undefended: undefended().map(|l| l.verdict).max().unwrap_or_default(),
            defended: defended().map(|l| l.verdict).max().unwrap_or_default(),
            error: error.and_then(|load| load.reason.clone()),
            instructions: defended().map(|load| load.instructions).sum(),
            barriers: defended().map(|load| load.barriers.len() as u64).sum(),
            branch_barriers: defended().map(|load| load.count(Kind::Branch)).sum(),
            store_bypass_barriers: defended().map(|l| l.count(Kind::StoreBypass)).sum(),
            programs,
            ..self
        }
    }

    /// The same object, of which nothing could be checked.
    pub(crate) fn failed(&self, cause: impl fmt::Display) -> Self {
        Self {
            file: self.file.clone(),
            name: self.name.clone(),
            digest: self.digest.clone(),
            error: Some(format!("{cause:#}")),
            ..Self::default()
        }
    }

    /// The file, and the name if it is embedded.
    pub fn label(&self) -> String {
        match &self.name {
            Some(name) => format!("{} ({name})", self.file),
            None => self.file.clone(),
        }
    }

    /// The worse of its two verdicts.
    pub fn verdict(&self) -> Verdict {
        self.undefended.max(self.defended)
    }
}

/// An audit under one kind of defences.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The release of the kernel that verified the programs. Empty if none was asked.
    pub kernel: String,
    /// Whether the audit started a guest for that kernel.
    pub guest: bool,
    /// What "defended" means in this report.
    pub defences: Defences,
    /// The capabilities of the defended loads, if they were chosen.
    pub caps: Option<String>,
    /// Set if a worker ended badly after it had answered, as it does when its guest's kernel
    /// reported a bug. The verdicts are then not to be trusted.
    pub fault: Option<String>,
    /// In the order of the inputs.
    pub objects: Vec<Object>,
}
