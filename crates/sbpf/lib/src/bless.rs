//! `BPF_SBPF_BLESS`: the Limen kernel's way to a region.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::path::Path;

use limen_bpf::{address, bpf};

use crate::fork::{Fd, NoFork};
use crate::region::Shape;
use crate::signing::signature_path;
use crate::sys::{self, LoadAttr};
use crate::verify::{self, Fds, PROGRAM, REGION_MAP};
use crate::vm::Loaded;
use crate::{Error, Insn, Kind, Result, btf};

/// The limits of `<linux/sbpf.h>`.
const MAX_LIBRARY: u64 = 64 << 20;
const MAX_SIGNATURE: u64 = 8192;

#[repr(C)]
#[derive(Default)]
struct Attr {
    signature: u64,
    prog_attr: u64,
    fds: u64,
    signature_size: u32,
    prog_attr_size: u32,
    library_fd: RawFd,
    value_size: u32,
    max_entries: u32,
    flags: u32,
}

pub struct Blessing {
    pub vm: Loaded,
    pub handle: Fd,
    pub map: Fd,
    pub program: Fd,
}

/// Reads one byte more than `limit`, so that the kernel can refuse what is too long.
fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::os(format!("cannot read {path:?}"), &error))?;
    Ok(bytes)
}

/// A file that nobody can change between the kernel's check and the dynamic loader.
fn sealed(bytes: &[u8]) -> io::Result<File> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string.
    let fd = unsafe { libc::memfd_create(c"limen-sbpf-vm".as_ptr(), flags) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: memfd_create() succeeded, as just checked, and nothing else owns its descriptor.
    let mut file = unsafe { File::from_raw_fd(fd) };
    file.write_all(bytes)?;
    let seals = libc::F_SEAL_WRITE | libc::F_SEAL_GROW | libc::F_SEAL_SHRINK;
    // SAFETY: F_ADD_SEALS takes an integer, and `file` keeps `fd` open.
    if unsafe { libc::fcntl(fd, libc::F_ADD_SEALS, seals) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(file)
}

fn explain(error: &io::Error, library: &Path) -> Error {
    let (kind, why) = match error.raw_os_error() {
        Some(libc::EOPNOTSUPP) => return btf::no_blessing(),
        Some(libc::EKEYREJECTED) => (Kind::ChangedLibrary, "it has changed since it was signed"),
        Some(libc::ENOKEY) => (
            Kind::UnknownKey,
            "the key that signed it is not in the kernel's keyring; see `limen sbpf trust`",
        ),
        Some(libc::EBADMSG) => (
            Kind::Damaged,
            "its signature is damaged, or of another version",
        ),
        Some(libc::ENOPKG) => (
            Kind::Os(libc::ENOPKG),
            "the kernel lacks the algorithm of its signature",
        ),
        _ => return Error::bpf(&format!("cannot bless {library:?}"), error),
    };
    Error::new(kind, format!("cannot bless {library:?}: {why}"))
}

/// Has the kernel check `library` and `insns`, and only then loads the library.
pub fn bless(library: &Path, shape: Shape, insns: &[Insn], io_map: RawFd) -> Result<Blessing> {
    let command = btf::commands()?.bless;
    let bytes = read(library, MAX_LIBRARY)?;
    let signature = read(&signature_path(library), MAX_SIGNATURE)?;
    let file = sealed(&bytes).map_err(|error| Error::os("cannot seal the library", &error))?;

    let mut fds: Fds = [io_map, -1, -1];
    let shared = &raw mut fds;
    let call = |load: &mut LoadAttr| {
        let mut attr = Attr {
            signature: address(signature.as_ptr()),
            signature_size: signature.len().try_into().unwrap_or(u32::MAX),
            prog_attr: address(&raw mut *load),
            prog_attr_size: size_of::<LoadAttr>().try_into().unwrap_or(0),
            fds: address(shared.cast::<RawFd>().wrapping_add(REGION_MAP)),
            library_fd: file.as_raw_fd(),
            value_size: shape.value_size,
            max_entries: shape.entries,
            flags: shape.slots.into(),
        };
        // SAFETY: each pointer comes with its size, and two descriptors fit at `fds`.
        unsafe { sys::bpf_verifying(command, &mut attr) }
    };
    let guard = NoFork::new();
    let handle = verify::load(insns, shared, call, |errno| errno == libc::ENOEXEC)?
        .map_err(|error| explain(&error, library))?;
    let [handle, map, program] = [handle, fds[REGION_MAP], fds[PROGRAM]].map(|fd| guard.own(fd));
    drop(guard);

    Ok(Blessing {
        vm: Loaded::blessed(file, bytes)?,
        handle,
        map,
        program,
    })
}

/// Succeeds if this kernel would consider blessing for this process.
pub fn blessing_support() -> Result<()> {
    // SAFETY: it has no pointers. The kernel looks at the capability, and then refuses the size.
    match unsafe { bpf(btf::commands()?.bless, &mut Attr::default()) } {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Err(btf::no_blessing()),
        Err(error) if error.raw_os_error() != Some(libc::EINVAL) => {
            Err(Error::bpf("cannot bless", &error))
        }
        _ => Ok(()),
    }
}
