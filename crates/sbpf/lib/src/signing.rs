//! Keys and signatures for the VM library. The `openssl` command does the cryptography.

use std::ffi::{OsStr, OsString};
use std::fs::{self, OpenOptions};
use std::io::{self, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Error, Kind, Result, btf, replace};

/// `struct sbpf_signature_header`: magic, and version 1.
const HEADER: &[u8] = b"SBPFSIG\0\x01\0\0\0";

/// Where the signature of `library` is.
pub fn signature_path(library: &Path) -> PathBuf {
    let mut path = OsString::from(library);
    path.push(".sig");
    path.into()
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).map_err(|error| Error::os(format!("cannot read {path:?}"), &error))
}

/// A PEM file without what editors add, which openssl does not always take.
fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let bytes = read(path)?;
    let Ok(text) = std::str::from_utf8(&bytes) else {
        return Ok(bytes);
    };
    let lines = text.trim_start_matches('\u{feff}').lines();
    Ok(lines
        .flat_map(|line| [line.trim(), "\n"])
        .collect::<String>()
        .into())
}

fn run(args: &str, more: &[&OsStr], input: &[u8]) -> io::Result<std::process::Output> {
    let mut stdin = tempfile::tempfile()?;
    stdin.write_all(input)?;
    stdin.rewind()?;
    let mut openssl = Command::new("openssl");
    openssl
        .args(args.split(' '))
        .args(more)
        .stdin(stdin)
        .output()
}

/// Returns openssl's output, or says that `what` failed.
fn openssl(what: &str, args: &str, more: &[&OsStr], input: &[u8]) -> Result<Vec<u8>> {
    let output = run(args, more, input).map_err(|error| Error::os("cannot run openssl", &error))?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let said = said.lines().next().unwrap_or_default().escape_debug();
    Err(Error::new(
        Kind::Invalid,
        format!("{what}: openssl says: {said}"),
    ))
}

/// Makes a P-256 key and its certificate, in one new PEM file that only its owner can read.
pub fn generate_key(path: &Path) -> Result<()> {
    let args = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -sha256 -nodes -days 36500 \
                -subj /CN=limen-sbpf -keyout -";
    let pem = openssl("cannot make a key", args, &[], &[])?;
    OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
        .and_then(|mut file| file.write_all(&pem))
        .map_err(|error| Error::os(format!("cannot create {path:?}"), &error))
}

/// Signs `library` with the key and certificate in the PEM file `key`, and returns the path of
/// the signature.
pub fn sign(library: &Path, key: &Path) -> Result<PathBuf> {
    let (pem, bytes) = (read_pem(key)?, read(library)?);
    let digest = openssl("cannot hash", "dgst -sha256 -binary", &[], &bytes)?;
    let signed = tempfile::NamedTempFile::new()
        .and_then(|mut file| file.write_all(&[HEADER, &digest].concat()).map(|()| file))
        .map_err(|error| Error::os("cannot make a temporary file", &error))?;
    let message = openssl(
        &format!("cannot sign with {key:?}, which must hold a key and its certificate"),
        "cms -sign -binary -noattr -nocerts -md sha256 -outform DER -signer /dev/stdin -in",
        &[signed.path().as_os_str()],
        &pem,
    )?;
    let path = signature_path(library);
    replace::write(&path, &[HEADER, &message].concat())?;
    Ok(path)
}

/// The serial number of the `.sbpf` keyring, which only root can see.
fn keyring() -> Result<i32> {
    btf::commands()?;
    let keys = read(Path::new("/proc/keys"))?;
    let serial = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        // Users can make a ring with this name, but it counts against their quota.
        [serial, flags, _, _, _, "0", _, "keyring", ".sbpf:", ..] if !flags.contains('Q') => {
            i32::from_str_radix(serial, 16).ok()
        }
        _ => None,
    };
    let found = String::from_utf8_lossy(&keys).lines().find_map(serial);
    let why = "cannot find the kernel's .sbpf keyring: this takes root, and CONFIG_SBPF";
    found.ok_or_else(|| Error::new(Kind::Os(libc::EACCES), why))
}

/// Adds the certificate in a PEM or DER file to the running kernel's `.sbpf` keyring.
pub fn trust(certificate: &Path) -> Result<()> {
    let (pem, keyring) = (read_pem(certificate)?, keyring()?);
    let what = format!("cannot find a certificate in {certificate:?}");
    let der = openssl(&what, "x509 -outform DER -in /dev/stdin", &[], &pem)?;
    let (kind, name) = (c"asymmetric".as_ptr(), c"".as_ptr());
    // SAFETY: the strings are C's, and the payload comes with its length.
    if unsafe {
        libc::syscall(
            libc::SYS_add_key,
            kind,
            name,
            der.as_ptr(),
            der.len(),
            keyring,
        )
    } < 0
    {
        return Err(Error::last_os("the kernel refuses the certificate"));
    }
    Ok(())
}
