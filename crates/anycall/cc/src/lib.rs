//! Builds a C routine twice, as BPF and as a native twin, into one object file.
//!
//! The object defines the routine's C function, which runs the BPF form where the
//! kernel lets it and the twin elsewhere. It needs nothing but libc.
//!
//! In a build script, with `limen-anycall` to call the result:
//!
//! ```no_run
//! fn main() -> anyhow::Result<()> {
//!     limen_cc::Build::new("src/total_size.c").link_into_crate()
//! }
//! ```

mod clang;
mod generate;
mod lines;
mod link;
mod sbpf;
mod signature;
mod sources;
mod stored;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

pub use clang::find_clang;
use clang::{Clang, Form};
pub use sbpf::build_sbpf;
use signature::Signature;
pub use stored::Stored;

/// A routine's source and how to preprocess it.
#[derive(Debug, Clone)]
pub struct Build {
    source: PathBuf,
    flags: Vec<OsString>,
}

/// A compiled routine, in a temporary folder that lives as long as this does.
#[derive(Debug)]
pub struct Compiled {
    name: String,
    clang: Clang,
    dir: TempDir,
}

impl Build {
    /// Starts from a C file that defines one function that is not `static`.
    pub fn new(source: impl Into<PathBuf>) -> Self {
        Self {
            source: source.into(),
            flags: Vec::new(),
        }
    }

    /// Adds a folder to search for headers.
    pub fn include(&mut self, dir: impl AsRef<Path>) -> &mut Self {
        self.flags.extend(["-I".into(), dir.as_ref().into()]);
        self
    }

    /// Defines a macro, as `NAME` or `NAME=VALUE`.
    pub fn define(&mut self, definition: impl Into<OsString>) -> &mut Self {
        self.flags.extend(["-D".into(), definition.into()]);
        self
    }

    /// Makes the compiler's warnings errors.
    pub fn deny_warnings(&mut self) -> &mut Self {
        self.flags.push("-Werror".into());
        self
    }

    /// Compiles both forms. The compiler's messages go to stderr.
    pub fn compile(&self) -> Result<Compiled> {
        let shown = self.source.display();
        let metadata =
            fs::metadata(&self.source).with_context(|| format!("cannot read {shown}"))?;
        ensure!(metadata.is_file(), "{shown} is not a regular file");
        // clang's -include writes the path between quotes, unescaped.
        ensure!(
            !shown.to_string().contains(['"', '\n', '\r']),
            "{:?}: a routine's path cannot hold a double quote or a line break",
            self.source
        );
        let file_name = self.source.file_name().unwrap_or_default();
        ensure!(
            !file_name.as_encoded_bytes().starts_with(b"@"),
            "{shown}: clang takes a name that starts with @ for a file of options"
        );

        let dir = tempfile::tempdir().context("cannot make a temporary folder")?;
        sources::write_to(dir.path())?;
        let clang = Clang::new(dir.path())?;
        let in_dir = |name: &str| dir.path().join(name);
        let routine = |form, unit: &str, output: &str| {
            let mut command = clang.routine(form, &self.source, &in_dir(unit), &in_dir(output));
            command.args(&self.flags);
            command
        };

        // The first pass is the one whose warnings the user sees.
        let mut first = clang.inspect(&self.source, &in_dir("routine.ll"), &in_dir("inputs.d"));
        clang::run(first.args(&self.flags)).with_context(|| format!("{shown} does not compile"))?;
        let ir = fs::read(in_dir("routine.ll"))?;
        let signature =
            Signature::from_ir(&String::from_utf8_lossy(&ir)).with_context(|| shown.to_string())?;
        let name = &signature.name;

        fs::write(in_dir("entry.c"), signature.bpf_entry())?;
        clang::run_for_bpf(&mut routine(Form::Bpf, "entry.c", "bpf.o"))
            .with_context(|| format!("{shown} does not compile as BPF"))?;
        let image = link::link(&fs::read(in_dir("bpf.o"))?, &self.source)?;

        fs::write(in_dir("twin.c"), signature.twin_entry())?;
        clang::run(&mut routine(Form::Twin(name), "twin.c", "twin.o"))?;

        fs::write(
            in_dir("runtime/generated.h"),
            generate::header(&signature, &image)?,
        )?;
        clang::run(
            clang
                .runtime(name, "routine.c")
                .arg("-c")
                .arg("-o")
                .arg(in_dir("runtime.o")),
        )?;
        clang::run(&mut clang.join(
            &[in_dir("runtime.o"), in_dir("twin.o")],
            &in_dir("routine.o"),
        ))?;
        Ok(Compiled {
            name: signature.name,
            clang,
            dir,
        })
    }

    /// For build scripts: compiles the routine and has Cargo link it.
    pub fn link_into_crate(&self) -> Result<()> {
        let compiled = self.compile()?;
        link_object(
            &compiled.object(),
            &format!("limen_routine_{}", compiled.name),
        )?;
        let rule = fs::read_to_string(compiled.dir.path().join("inputs.d"))?;
        for input in clang::prerequisites(&rule) {
            if !input.starts_with(compiled.dir.path()) {
                println!("cargo:rerun-if-changed={}", input.display());
            }
        }
        Ok(())
    }
}

/// Has Cargo link an object, as the library with this name.
fn link_object(object: &Path, library: &str) -> Result<()> {
    let out_dir =
        std::env::var_os("OUT_DIR").context("OUT_DIR is not set: this is for build scripts")?;
    let out_dir = Path::new(&out_dir);
    let archive = out_dir.join(format!("lib{library}.a"));
    clang::run(Command::new("ar").arg("crs").arg(archive).arg(object))?;

    println!("cargo:rustc-link-search=native={}", out_dir.display());
    println!("cargo:rustc-link-lib=static={library}");
    println!("cargo:rerun-if-env-changed={}", clang::VARIABLE);
    Ok(())
}

/// For the build script of `limen load`: has Cargo link the loader that every routine carries.
#[doc(hidden)]
pub fn link_loader_into_crate() -> Result<()> {
    let dir = tempfile::tempdir().context("cannot make a temporary folder")?;
    sources::write_to(dir.path())?;
    let object = dir.path().join("loader.o");
    let mut compile = Clang::new(dir.path())?.common("loader.c");
    clang::run(compile.args(["-c", "-o"]).arg(&object))?;
    link_object(&object, "limen_loader")
}

impl Compiled {
    /// The name of the routine's C function.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The object file.
    pub fn object(&self) -> PathBuf {
        self.dir.path().join("routine.o")
    }

    /// Links a program that has the running kernel verify the routine.
    ///
    /// It exits with 0 if the kernel accepts it, with 1 after explaining a refusal on
    /// stderr, and with 3 if that kernel cannot be asked.
    pub fn checker(&self) -> Result<PathBuf> {
        let program = self.dir.path().join("check");
        let mut link = self.clang.runtime(&self.name, "check.c");
        clang::run(link.arg(self.object()).arg("-o").arg(&program))?;
        Ok(program)
    }
}
