//! Finding and hashing the files that a signature covers.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use limen_policy::{Manifest, quoted};
use object::{Endianness, elf::FileHeader64, read::elf::FileHeader, read::elf::ProgramHeader};
use sha2::{Digest, Sha256};

use crate::Hash;

/// The dynamic linker sees it only if it is pinned.
const CACHE: &str = "/etc/ld.so.cache";
/// Linux's limit on scripts in a chain.
const MAX_SCRIPTS: usize = 4;
/// Deeper than that, links to folders have made a loop.
const MAX_DEPTH: usize = 32;

/// By path, a file's hash; or nothing, for a folder.
pub type Pins = BTreeMap<PathBuf, Option<Hash>>;

/// A path as the enclave compares it.
fn normal(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut path, part| {
        match part {
            Component::ParentDir => _ = path.pop(),
            _ => path.push(part),
        }
        path
    })
}

fn head(file: &Path) -> Result<Vec<u8>> {
    let mut head = Vec::new();
    File::open(file)?.take(256).read_to_end(&mut head)?;
    Ok(head)
}

/// Pins a file, or a folder with all below it.
fn add(pins: &mut Pins, path: &Path, depth: usize) -> Result<()> {
    let mut pin = || {
        let is_plain = !path
            .as_os_str()
            .as_bytes()
            .iter()
            .any(|byte| b"\r\n".contains(byte));
        ensure!(is_plain, "its name has a line break");
        ensure!(
            depth < MAX_DEPTH,
            "it lies more than {MAX_DEPTH} folders deep"
        );
        let kind = fs::metadata(path)?.file_type();
        if kind.is_dir() {
            pins.extend((depth == 0).then(|| (normal(path), None)));
            return Ok(fs::read_dir(path)?.collect::<Result<_, _>>()?);
        }
        ensure!(kind.is_file(), "it is not a regular file");
        let mut hash = Sha256::new();
        io::copy(&mut File::open(path)?, &mut hash)?;
        pins.insert(normal(path), Some(hash.finalize().into()));
        Ok(Vec::<fs::DirEntry>::new())
    };
    let entries = pin().with_context(|| format!("cannot pin {}", quoted(path)))?;
    let entries = entries.iter().map(fs::DirEntry::path);
    // A dangling link or a socket stays out, and so does not exist for the program.
    let mut entries = entries.filter(|it| it.is_file() || it.is_dir());
    entries.try_for_each(|entry| add(pins, &entry, depth + 1))
}

/// The ELF program behind a script, with each script's interpreter pinned.
fn behind_scripts(pins: &mut Pins, program: &Path) -> Result<PathBuf> {
    let mut program = program.to_owned();
    for _ in 0..=MAX_SCRIPTS {
        ensure!(
            !program.is_dir(),
            "the program {} is a folder",
            quoted(&program)
        );
        add(pins, &program, 0)?;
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

/// The program, what the manifest lists, and the libraries of both.
pub fn find(program: &Path, manifest: &Manifest) -> Result<Pins> {
    let mut pins = Pins::new();
    let program = behind_scripts(&mut pins, program)?;
    for path in &manifest.enclave.pin {
        add(&mut pins, path, 0)?;
    }
    let linker = dynamic_linker(&program);
    let Some(linker) =
        linker.with_context(|| format!("{} is no x86-64 program", quoted(&program)))?
    else {
        return Ok(pins);
    };
    let is_elf = |file: &&PathBuf| head(file).is_ok_and(|head| head.starts_with(b"\x7fELF"));
    // A library that is opened later may take its symbols from the program, or be no library.
    let others = pins.keys().filter(is_elf);
    let others = others.filter_map(|file| libraries(&linker, file, manifest).ok());
    let mut needed: Vec<_> = others.flatten().collect();
    needed.extend(
        libraries(&linker, &program, manifest)
            .with_context(|| format!("cannot find the libraries of {}", quoted(&program)))?,
    );
    for library in needed.iter().chain([&linker]) {
        if !pins.contains_key(&normal(library)) {
            add(&mut pins, library, 0)?;
        }
    }
    Ok(pins)
}
