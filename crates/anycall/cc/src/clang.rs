//! The compiler, and its command line for each step.

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

/// Names the compiler, in place of a search of `PATH`.
pub const VARIABLE: &str = "LIMEN_CLANG";

/// What the temporary folder is called in the compiler's output.
pub const OWN_FILES: &str = "<limen>";

/// The first release with version 4 of the BPF instruction set.
const OLDEST: u32 = 18;

/// Both forms of a routine get the same C.
const LANGUAGE: &[&str] = &[
    "-std=gnu17",
    "-D_GNU_SOURCE",
    "-U_FORTIFY_SOURCE",
    "-fno-strict-aliasing",
    "-fwrapv",
    // The verifier refuses to read a byte of stack that was never written.
    "-ftrivial-auto-var-init=zero",
];

const BPF: &[&str] = &[
    "--target=bpfel",
    "-mcpu=v4",
    "-fno-stack-protector",
    "-ffunction-sections",
    "-fno-jump-tables",
    // For the line table in .BTF.ext, with file names as the user gave them.
    "-g",
    "-fdebug-compilation-dir=.",
    // Only an inlined function can tell that an argument points to a local.
    "-mllvm",
    "-inline-threshold=100000",
    // libc's headers, as the twin sees them, apart from 128-bit floats, which BPF lacks.
    "-D__x86_64__",
    "-D__float128=long double",
    "-D__TC__=__DC__",
    "-idirafter",
    "/usr/include/x86_64-linux-gnu",
];

/// Which of a routine's forms to compile.
#[derive(Clone, Copy)]
pub enum Form<'a> {
    Bpf,
    /// The twin of the function with this name.
    Twin(&'a str),
}

/// Finds a clang that can compile routines: `$LIMEN_CLANG`, or one on `PATH`.
pub fn find_clang() -> Result<PathBuf> {
    let named = env::var_os(VARIABLE).filter(|name| !name.is_empty());
    let candidates: Vec<OsString> = match &named {
        Some(name) => vec![name.clone()],
        None => [
            "clang-19", "clang", "clang-22", "clang-21", "clang-20", "clang-18",
        ]
        .map(Into::into)
        .into(),
    };
    for candidate in candidates {
        let Ok(output) = Command::new(&candidate).arg("-dumpversion").output() else {
            continue;
        };
        let major = String::from_utf8_lossy(&output.stdout)
            .split('.')
            .next()
            .and_then(|n| n.parse().ok());
        if major.is_some_and(|major: u32| major >= OLDEST) {
            return Ok(candidate.into());
        }
    }
    match named {
        Some(name) => bail!("{VARIABLE}={name:?} is not clang {OLDEST} or later"),
        None => bail!("routines need clang {OLDEST} or later: install clang-19, or set {VARIABLE}"),
    }
}

/// Runs a tool, which explains its own failure on stderr.
pub fn run(command: &mut Command) -> Result<()> {
    let tool = Path::new(command.get_program()).display().to_string();
    let status = command
        .stdin(Stdio::null())
        .status()
        .with_context(|| format!("cannot run {tool}"))?;
    ensure!(status.success(), "{tool} failed ({status})");
    Ok(())
}

/// Runs the BPF back end. Its advice is for other kinds of program, so ours replaces it.
pub fn run_for_bpf(command: &mut Command) -> Result<()> {
    let output = command.output().context("cannot run clang")?;
    if output.status.success() {
        return Ok(());
    }
    let messages = String::from_utf8_lossy(&output.stderr);
    ensure!(
        !messages.contains("BPF stack limit is exceeded"),
        "locals have 512 bytes in all: ask for a large buffer with LIMEN_SCRATCH()"
    );
    let built_in = messages.lines().find_map(|line| {
        let (place, rest) = line.split_once(": error: A call to built-in function '")?;
        Some((place, rest.split('\'').next()?)).filter(|(_, name)| name.starts_with("mem"))
    });
    if let Some((place, name)) = built_in {
        bail!(
            "{place}: {name}() needs a small constant size, as does a loop that clang turns \
             into it: use copy_from_user(), copy_to_user() or limen_for()"
        );
    }
    // The failure is reported even if stderr takes nothing.
    _ = io::stderr().write_all(messages.as_bytes());
    bail!(
        "clang failed ({}); docs/manual/routines.md has the rules",
        output.status
    )
}

/// The files after the colon of a make rule that clang wrote.
pub fn prerequisites(rule: &str) -> Vec<PathBuf> {
    let joined = rule.replace("\\\n", " ").replace("\\ ", "\0");
    let files = joined.split_whitespace().skip(1);
    files
        .map(|file| {
            file.replace('\0', " ")
                .replace("\\#", "#")
                .replace("$$", "$")
                .into()
        })
        .collect()
}

/// A path that clang cannot take for an option.
fn operand(path: &Path) -> PathBuf {
    if path.as_os_str().as_encoded_bytes().starts_with(b"-") {
        Path::new(".").join(path)
    } else {
        path.into()
    }
}

/// A compiler, and the folder that holds what `sources` wrote.
#[derive(Debug)]
pub struct Clang {
    program: PathBuf,
    dir: PathBuf,
}

impl Clang {
    pub fn new(dir: &Path) -> Result<Self> {
        Ok(Self {
            program: find_clang()?,
            dir: dir.into(),
        })
    }

    fn base(&self) -> Command {
        let mut command = Command::new(&self.program);
        command
            .args(LANGUAGE)
            .arg("-I")
            .arg(self.dir.join("include"));
        // The same input gives the same object, wherever the temporary folder is.
        let mut map = OsString::from("-ffile-prefix-map=");
        map.extend([self.dir.as_os_str(), "=".as_ref(), OWN_FILES.as_ref()]);
        command.arg(map);
        command
    }

    /// Writes unoptimised LLVM IR, which shows the signature, and a list of inputs.
    pub fn inspect(&self, source: &Path, ir: &Path, inputs: &Path) -> Command {
        let mut command = self.base();
        command.args([
            "-DLIMEN_TWIN_CALLS=limen_twin_calls",
            "-DLIMEN_TWIN_SCRATCH=limen_twin_scratch",
            "-Wall",
            "-Werror=return-type",
            "-S",
            "-emit-llvm",
        ]);
        command.args(["-MMD", "-MT", "routine", "-MF"]).arg(inputs);
        command
            .args(["-x", "c"])
            .arg(operand(source))
            .arg("-o")
            .arg(ir);
        command
    }

    /// Compiles `source` followed by `unit`.
    pub fn routine(&self, form: Form, source: &Path, unit: &Path, output: &Path) -> Command {
        let mut command = self.base();
        match form {
            Form::Bpf => command.args(BPF),
            Form::Twin(name) => command
                .args(["-fPIC", "-fvisibility=hidden"])
                .arg(format!("-D{name}=limen_twin_{name}"))
                .arg(format!("-DLIMEN_TWIN_CALLS=limen_calls_{name}"))
                .arg(format!("-DLIMEN_TWIN_SCRATCH=limen_scratch_of_{name}")),
        };
        command
            .args(["-O2", "-w", "-c", "-include"])
            .arg(operand(source));
        command.arg(unit).arg("-o").arg(output);
        command
    }

    /// Compiles a file of the run-time code that is the same for every routine.
    pub fn common(&self, file: &str) -> Command {
        let mut command = self.base();
        command.args([
            "-O2",
            "-fPIC",
            "-Wall",
            "-Wextra",
            "-ftrivial-auto-var-init=uninitialized",
        ]);
        command.arg(self.dir.join("runtime").join(file));
        command
    }

    /// Compiles a file of the run-time code for the routine `name`.
    pub fn runtime(&self, name: &str, file: &str) -> Command {
        let mut command = self.common(file);
        command.args([
            format!("-DLIMEN_FUNCTION=limen_function_{name}"),
            format!("-DLIMEN_DESCRIPTOR={name}_routine"),
            format!("-DLIMEN_TWIN=limen_enter_{name}"),
            format!("-DLIMEN_TWIN_CALLS=limen_calls_{name}"),
            format!("-DLIMEN_TWIN_SCRATCH=limen_scratch_of_{name}"),
        ]);
        command
    }

    /// Joins objects into one.
    pub fn join(&self, objects: &[PathBuf], output: &Path) -> Command {
        let mut command = Command::new(&self.program);
        command
            .args(["-r", "-nostdlib"])
            .args(objects)
            .arg("-o")
            .arg(output);
        command
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prerequisites_undo_makes_escapes() {
        let files = prerequisites("routine: a.c my\\ dir/b.h \\\n  c$$\\#.h\n");
        assert_eq!(files, ["a.c", "my dir/b.h", "c$#.h"].map(PathBuf::from));
    }
}
