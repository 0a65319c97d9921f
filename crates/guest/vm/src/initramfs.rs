//! The initramfs: this program, the libraries that it has loaded, and the job.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::job::{self, Job};

/// Where this program lies. It knows by this name that it is the guest's init.
pub const INIT: &str = "/limen-init";
/// Where the libraries lie.
pub const LIBRARIES: &str = "/lib64";

/// Where the module lies that is loaded as this one in turn, from 0.
pub fn module_path(index: usize) -> PathBuf {
    format!("/modules/{index}").into()
}

pub fn build(job: &Job, modules: &[PathBuf]) -> Result<File> {
    let file = File::from(memfd_create("limen-initramfs", MemfdFlags::CLOEXEC)?);
    let mut archive = Archive(BufWriter::new(&file));
    let mut copy = |from: &Path, to: &Path| {
        let bytes = fs::read(from).with_context(|| format!("cannot read {}", from.display()))?;
        anyhow::Ok(archive.add_file(to, &bytes)?)
    };
    copy("/proc/self/exe".as_ref(), INIT.as_ref())?;
    // The loader is among these, and the x86-64 ABI puts it in /lib64.
    for library in loaded_objects() {
        // The program itself has no name here, and the vDSO no folder.
        if let (Some(name), true) = (library.file_name(), library.components().count() > 1) {
            copy(&library, &Path::new(LIBRARIES).join(name))?;
        }
    }
    for (index, module) in modules.iter().enumerate() {
        copy(module, &module_path(index))?;
    }
    archive.add_file(job::PATH.as_ref(), &job.encode())?;
    archive.finish()?;
    Ok(file)
}

fn loaded_objects() -> Vec<PathBuf> {
    unsafe extern "C" fn collect(
        info: *mut libc::dl_phdr_info,
        _: usize,
        paths: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record whose name is a C string, and
        // `paths` is the vector below, which nothing else uses during the call.
        let (name, paths) = unsafe {
            (
                CStr::from_ptr((*info).dlpi_name),
                &mut *paths.cast::<Vec<PathBuf>>(),
            )
        };
        paths.push(OsStr::from_bytes(name.to_bytes()).into());
        0
    }
    let mut paths = Vec::<PathBuf>::new();
    // SAFETY: `collect` takes its last argument as the type given here, and does not keep it.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut paths).cast()) };
    paths
}

/// A cpio archive (Documentation/driver-api/early-userspace/buffer-format.rst).
struct Archive<W>(W);

impl<W: Write> Archive<W> {
    fn add_file(&mut self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        // The kernel lets a folder be named more than once.
        if let Some(dir) = path.parent().filter(|dir| dir.parent().is_some()) {
            self.add(dir, libc::S_IFDIR | 0o755, &[])?;
        }
        self.add(path, libc::S_IFREG | 0o755, bytes)
    }

    fn finish(mut self) -> io::Result<()> {
        self.add("TRAILER!!!".as_ref(), 0, &[])?;
        self.0.flush()
    }

    fn add(&mut self, path: &Path, mode: u32, bytes: &[u8]) -> io::Result<()> {
        let name = path.as_os_str().as_bytes();
        let field = |len: usize| u32::try_from(len).map_err(io::Error::other);
        let (size, name_size) = (field(bytes.len())?, field(name.len() + 1)?);
        let mut header = b"070701".to_vec();
        // Inode, mode, owner, group, links, time, size, four device numbers, name size, checksum.
        for value in [0, mode, 0, 0, 1, 0, size, 0, 0, 0, 0, name_size, 0] {
            write!(header, "{value:08x}")?;
        }
        header.extend(name);
        header.push(0);
        for part in [&header, bytes] {
            self.0.write_all(part)?;
            self.0
                .write_all(&[0; 3][..part.len().next_multiple_of(4) - part.len()])?;
        }
        Ok(())
    }
}
