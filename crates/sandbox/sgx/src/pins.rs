//! Finding the files that a signature covers.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use limen_policy::{Manifest, quoted};
use object::{Endianness, elf::FileHeader64, read::elf::FileHeader, read::elf::ProgramHeader};

use crate::view::{Entry, View};

/// The dynamic linker sees it only if it is pinned.
const CACHE: &str = "/etc/ld.so.cache";
/// Linux's limit on scripts in a chain.
const MAX_SCRIPTS: usize = 4;

/// A file's first bytes.
pub fn head(file: &Path) -> Result<Vec<u8>> {
    let mut head = Vec::new();
    File::open(file)?.take(256).read_to_end(&mut head)?;
    Ok(head)
}

/// The ELF program behind a script, with each script's interpreter pinned.
fn behind_scripts(view: &mut View, program: &Path) -> Result<PathBuf> {
    let mut program = program.to_owned();
    for _ in 0..=MAX_SCRIPTS {
        ensure!(
            !program.is_dir(),
            "the program {} is a folder",
            quoted(&program)
        );
        program = view.pin(&program, &[])?;
        let head = head(&program)?;
        let head = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&head);
        let Some(line) = head.strip_prefix(b"#!") else {
            break;
        };
        let name = line
            .trim_ascii_start()
            .split(u8::is_ascii_whitespace)
            .next();
        program = OsStr::from_bytes(name.unwrap_or_default()).into();
        let name = quoted(&program);
        ensure!(
            program.is_absolute(),
            "the interpreter {name} has no absolute path"
        );
    }
    Ok(program)
}

fn dynamic_linker(program: &Path) -> Result<Option<PathBuf>> {
    let (bytes, little) = (fs::read(program)?, Endianness::Little);
    for segment in FileHeader64::<Endianness>::parse(&*bytes)?.program_headers(little, &*bytes)? {
        if let Some(name) = segment.interpreter(little, &*bytes)? {
            return Ok(Some(OsStr::from_bytes(name).into()));
        }
    }
    Ok(None)
}

/// What the dynamic linker would load for `file` inside the enclave.
fn libraries(linker: &Path, file: &Path, manifest: &Manifest) -> Result<Vec<PathBuf>> {
    let mut command = Command::new(linker);
    let is_glibc = linker.to_string_lossy().contains("ld-linux");
    if is_glibc
        && !manifest
            .enclave
            .pin
            .iter()
            .any(|pin| Path::new(CACHE).starts_with(pin))
    {
        command.arg("--inhibit-cache");
    }
    let variables = manifest.environment.iter();
    let variables = variables.filter_map(|(name, value)| Some((name, value.as_ref()?)));
    let output = command
        .arg("--list")
        .arg(file)
        .env_clear()
        .envs(variables)
        .output()?;
    ensure!(
        output.status.success(),
        "{}. If it lies outside the standard folders, pin {CACHE} or set LD_LIBRARY_PATH",
        limen_host::escaped(output.stderr.trim_ascii())
    );
    // A line is `NAME => PATH (ADDRESS)` or `PATH (ADDRESS)`.
    let text = String::from_utf8_lossy(&output.stdout);
    let paths = text
        .lines()
        .filter_map(|line| line.rsplit_once(" (")?.0.rsplit(" => ").next());
    Ok(paths
        .map(str::trim)
        .filter(|it| it.starts_with('/'))
        .map(Into::into)
        .collect())
}

/// Pins the libraries of an ELF program, and those of all else that is pinned.
fn pin_libraries(view: &mut View, program: &Path, manifest: &Manifest) -> Result<()> {
    let linker = dynamic_linker(program);
    let Some(linker) =
        linker.with_context(|| format!("{} is no x86-64 program", quoted(program)))?
    else {
        return Ok(());
    };
    let is_elf = |file: &&Path| head(file).is_ok_and(|head| head.starts_with(b"\x7fELF"));
    // A library that is opened later may take its symbols from the program, or be no library.
    let others = view.pinned().filter(is_elf);
    let others = others.filter_map(|file| libraries(&linker, file, manifest).ok());
    let mut needed: Vec<_> = others.flatten().collect();
    needed.extend(
        libraries(&linker, program, manifest)
            .with_context(|| format!("cannot find the libraries of {}", quoted(program)))?,
    );
    let mut needed = needed.iter().chain([&linker]);
    needed.try_for_each(|library| view.pin(library, &[]).map(drop))
}

/// The paths that a manifest grants, by the entry that each gets. A later one replaces an earlier.
pub fn grants(manifest: &Manifest) -> impl Iterator<Item = (&PathBuf, Entry)> {
    let lists = [
        (&manifest.ro, Entry::ReadOnly),
        (&manifest.rw, Entry::ReadWrite),
        (&manifest.overlay, Entry::ReadWrite),
        (&manifest.enclave.encrypted, Entry::Encrypted),
    ];
    let sockets = manifest.unix.iter().filter(|it| it.is_absolute());
    let paths = (lists.into_iter())
        .flat_map(|(paths, entry)| paths.iter().map(move |it| (it, entry.clone())));
    sockets.map(|it| (it, Entry::ReadWrite)).chain(paths)
}

/// The program, what the manifest lists, and the libraries of both. `folder` is the manifest's,
/// and `outputs` are the files that signing writes. Both are real paths.
pub fn find(
    program: &Path,
    manifest: &Manifest,
    folder: &Path,
    outputs: &[PathBuf],
) -> Result<View> {
    let mut view = View::default();
    for (path, entry) in grants(manifest) {
        let verb = if entry == Entry::Encrypted {
            "encrypt"
        } else {
            "grant"
        };
        (view.grant(path, entry)).with_context(|| format!("cannot {verb} {}", quoted(path)))?;
    }
    let program = behind_scripts(&mut view, program)?;
    let hidden = manifest.hide.iter().flat_map(|it| it.canonicalize());
    let left_out: Vec<_> = hidden.chain(outputs.iter().cloned()).collect();
    for path in &manifest.enclave.pin {
        view.pin(path, &left_out)?;
    }
    pin_libraries(&mut view, &program, manifest)?;
    view.close_python_caches();
    // A manifest that names nothing in its own folder has the same measurement wherever it lies.
    let directory = match &manifest.enclave.directory {
        Some(directory) => directory,
        None if view.entries.contains_key(folder) || view.is_hosts(folder) => folder,
        None => Path::new("/"),
    };
    let context = || format!("{} cannot be enclave.directory", quoted(directory));
    ensure!(
        directory.is_dir() || !directory.exists(),
        "{}: it is not a folder",
        context()
    );
    view.directory = view.add_way(directory).with_context(context)?;
    view.check_names().map(|()| view)
}
