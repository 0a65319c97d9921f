//! The corpus: where its files come from, and which of their programs count.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use limen_audit::{Load, Object, Verdict};

const SCRIPT: &str = "kernel/verifence/objects.sh";

/// The selftests that were taken from programs in production.
const APPLICATIONS: [&str; 3] = ["pyperf", "strobemeta", "test_cls_redirect"];

pub fn is_application(path: &str) -> bool {
    match path.split_once('/') {
        Some(("selftests", name)) => APPLICATIONS.iter().any(|stem| name.starts_with(stem)),
        Some(("samples", _)) => false,
        _ => true,
    }
}

/// The files, before any is loaded.
pub struct Sources {
    pub folder: PathBuf,
    /// Relative to the folder. Each starts with its project.
    pub paths: Vec<String>,
    /// Where the results of their loads are kept.
    pub records: PathBuf,
}

/// Adds the paths of the `.o` files below `folder`, each after `prefix`. Links to folders are left out.
fn find_objects(folder: &Path, prefix: &str, paths: &mut Vec<String>) -> Result<()> {
    for entry in
        fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?
    {
        let entry = entry?;
        let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.file_type()?.is_dir() {
            find_objects(&entry.path(), &format!("{path}/"), paths)?;
        } else if path.ends_with(".o") {
            paths.push(path);
        }
    }
    Ok(())
}

impl Sources {
    /// Fetches and compiles what the cache lacks of the files whose paths contain `filter`.
    pub fn prepare(limen: &Path, filter: &str) -> Result<Self> {
        let mut scripts = limen.ancestors().map(|dir| dir.join(SCRIPT));
        let script = scripts.find(|script| script.is_file()).with_context(|| {
            format!("the corpus needs {SCRIPT}: run the `limen` that a checkout built")
        })?;
        let output = Command::new(&script)
            .args(["corpus", filter])
            .env("LIMEN", limen)
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot run {}", script.display()))?;
        ensure!(output.status.success(), "cannot make the corpus");
        let folder = PathBuf::from(String::from_utf8(output.stdout)?.trim_end());
        let list = fs::read_to_string(folder.join("corpus"))?;
        let paths = list.lines().filter(|path| path.contains(filter));
        let paths: Vec<_> = paths.map(String::from).collect();
        ensure!(!paths.is_empty(), "no path of the corpus contains {filter}");
        Ok(Self {
            records: folder.join("results"),
            folder,
            paths,
        })
    }

    /// A user's own objects. Nothing is written among them: their results stay beside `kernel`.
    pub fn below(folder: &Path, kernel: &Path, filter: &str) -> Result<Self> {
        let mut paths = Vec::new();
        find_objects(folder, "", &mut paths)?;
        ensure!(!paths.is_empty(), "{} has no .o file", folder.display());
        paths.retain(|path| path.contains(filter));
        ensure!(!paths.is_empty(), "no object's path contains {filter}");
        paths.sort();
        Ok(Self {
            folder: folder.into(),
            paths,
            records: kernel.with_file_name("verifence-results"),
        })
    }
}

/// A program that loads undefended.
pub struct Program {
    pub name: String,
    pub section: String,
    pub undefended: Load,
    /// With 7.3's defences.
    pub classic: Load,
    pub verifence: Load,
}

/// An object with at least one such program.
pub struct File {
    pub path: String,
    /// Whether all its programs load undefended. A tool often has some for other kernels.
    pub whole: bool,
    pub programs: Vec<Program>,
}

/// One of a program's loads.
pub type Side = fn(&Program) -> &Load;
pub const CLASSIC: Side = |program| &program.classic;
pub const VERIFENCE: Side = |program| &program.verifence;

impl File {
    pub fn project(&self) -> &str {
        self.path
            .split_once('/')
            .map_or(".", |(project, _)| project)
    }

    pub fn is_application(&self) -> bool {
        is_application(&self.path)
    }

    /// The programs that the defences keep from loading. A timeout or a crash counts.
    pub fn refused(&self, side: Side) -> impl Iterator<Item = &Program> {
        let programs = self.programs.iter();
        programs.filter(move |program| side(program).verdict != Verdict::Ok)
    }

    pub fn loads(&self, side: Side) -> bool {
        self.refused(side).next().is_none()
    }
}

/// What is measured. Only content and undefended loads decide what is in it.
#[derive(Default)]
pub struct Corpus {
    pub files: Vec<File>,
    /// The paths of the rest, by the reason.
    pub left_out: BTreeMap<&'static str, Vec<String>>,
    /// How many objects there are, repeated ones included.
    pub objects: usize,
    /// Those of them with a program that does not load undefended, each with the first cause.
    pub not_loaded: BTreeMap<String, String>,
    digests: HashSet<String>,
}

impl Corpus {
    pub fn leave_out(&mut self, path: &str, reason: &'static str) {
        self.left_out.entry(reason).or_default().push(path.into());
    }

    /// Takes one object's audits with 7.3's defences and with ours.
    pub fn add(&mut self, path: &str, classic: Object, verifence: Object) {
        let path = match &classic.name {
            Some(name) => format!("{path}:{name}"),
            None => path.to_owned(),
        };
        self.objects += 1;
        let failed = classic.programs.iter().find_map(|program| {
            let reason = program.undefended.reason.as_ref()?;
            Some(format!("{}: {reason}", program.name))
        });
        if let Some(cause) = failed.or(classic
            .error
            .clone()
            .filter(|_| classic.programs.is_empty()))
        {
            self.not_loaded.insert(path.clone(), cause);
        }
        let count = classic.programs.len();
        let mut programs = Vec::new();
        let mut ours = verifence.programs.into_iter();
        for program in classic.programs {
            let defended = ours.next().filter(|other| other.name == program.name);
            if program.undefended.verdict == Verdict::Ok {
                let unchecked = || Load {
                    reason: verifence.error.clone(),
                    ..Load::default()
                };
                programs.push(Program {
                    name: program.name,
                    section: program.section,
                    undefended: program.undefended,
                    classic: program.defended,
                    verifence: defended.map_or_else(unchecked, |other| other.defended),
                });
            }
        }
        if count == 0 {
            self.leave_out(&path, "cannot be opened, or have no program");
        } else if programs.is_empty() {
            self.leave_out(&path, "do not load undefended");
        } else if !self.digests.insert(classic.digest) {
            self.leave_out(&path, "repeat another's code");
        } else {
            self.files.push(File {
                path,
                whole: programs.len() == count,
                programs,
            });
        }
    }
}
