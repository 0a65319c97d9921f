//! The kernel's SGX driver. This is the one file that no test of ours has run past its `open`.
//!
//! The `sgxs-loaders` crate would choose the enclave's base and keep its descriptor. We need
//! base 0, and another process to map it.

use std::arch::x86_64::{__cpuid_count, _xgetbv};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;

use anyhow::{Context, Result, anyhow, ensure};
use limen_protocol::enclave::{PAGE, XFRM};
use rustix::fs::{StatVfsMountFlags, fstatvfs};
use sgx_isa::{Miscselect, Secinfo, Secs, Sigstruct};

use crate::load::{Driver, Page};

/// Linux has it since 5.11.
pub const DEVICE: &str = "/dev/sgx_enclave";

const CREATE: u64 = 0x4008_a400;
const ADD_PAGES: u64 = 0xc030_a401;
const INIT: u64 = 0x4008_a402;
const SGX_LEAF: u32 = 0x12;

/// `struct sgx_enclave_add_pages`.
#[repr(C)]
struct AddPages {
    src: *const Page,
    offset: u64,
    length: u64,
    secinfo: *const Secinfo,
    flags: u64,
    count: u64,
}

/// Opens [`DEVICE`], or says why that cannot be done.
pub fn open_device() -> Result<File> {
    let opened = File::options().read(true).write(true).open(DEVICE);
    let device = opened.map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            anyhow!("there is no {DEVICE}: the CPU, the firmware or the kernel has no SGX")
        }
        ErrorKind::PermissionDenied => anyhow!("{DEVICE} is not ours to open: join its group"),
        _ => anyhow!("cannot open {DEVICE}: {error}"),
    })?;
    check_executable(&device).map(|()| device)
}

/// The enclave's code is a mapping of the device.
fn check_executable(device: &File) -> Result<()> {
    ensure!(
        !fstatvfs(device)?.f_flag.contains(StatVfsMountFlags::NOEXEC),
        "{DEVICE} is on a file system that is mounted noexec, so no enclave can run: mount -o remount,exec /dev"
    );
    Ok(())
}

/// The state components that the kernel has enabled, of those that an enclave may have.
pub fn enabled_components() -> u64 {
    if !is_x86_feature_detected!("xsave") {
        return 3;
    }
    // SAFETY: the check above found XSAVE enabled.
    unsafe { _xgetbv(0) & u64::from(XFRM) }
}

pub struct Device(File);

impl Device {
    pub fn open() -> Result<Self> {
        open_device().map(Self)
    }

    /// # Safety
    /// `argument` must be the request's structure, with valid addresses in it.
    unsafe fn ioctl_once<T>(&self, request: u64, argument: &mut T) -> io::Result<()> {
        // SAFETY: the caller vouches that `argument` is this request's structure.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request, ptr::from_mut(argument)) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// For a request that has done nothing when a signal interrupts it.
    ///
    /// # Safety
    /// As for [`Self::ioctl_once`].
    unsafe fn ioctl<T>(&self, request: u64, argument: &mut T) -> io::Result<()> {
        loop {
            // SAFETY: the caller vouches that `argument` is this request's structure.
            match unsafe { self.ioctl_once(request, argument) } {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                outcome => return outcome,
            }
        }
    }
}

impl Driver for Device {
    #[allow(unused_unsafe, reason = "newer compilers know that it is safe")]
    fn features(&self) -> (u64, Miscselect) {
        // SAFETY: every x86-64 CPU has the instruction.
        let [basic, attributes] = [0, 1].map(|subleaf| unsafe { __cpuid_count(SGX_LEAF, subleaf) });
        let extra = Miscselect::from_bits_truncate(basic.ebx) & Miscselect::EXINFO;
        (enabled_components() & u64::from(attributes.ecx), extra)
    }

    fn create(&mut self, secs: &Secs) -> Result<()> {
        // SAFETY: the structure is the address of a SECS.
        unsafe { self.ioctl(CREATE, &mut ptr::from_ref(secs)) }
            .context("ECREATE failed; the CPU may not take so large an enclave")
    }

    fn add(
        &mut self,
        offset: u64,
        pages: &[Page],
        info: &Secinfo,
        is_measured: bool,
    ) -> Result<Option<usize>> {
        let mut request = AddPages {
            src: pages.as_ptr(),
            offset,
            length: size_of_val(pages) as u64,
            secinfo: info,
            flags: is_measured.into(),
            count: 0,
        };
        // SAFETY: it names the pages and the SECINFO, both borrowed here.
        match unsafe { self.ioctl_once(ADD_PAGES, &mut request) } {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(None),
            Err(error) if error.kind() != ErrorKind::Interrupted => {
                Err(error).context("EADD failed")
            }
            _ => Ok(Some(limen_protocol::size(request.count) / PAGE)),
        }
    }

    fn init(self, signature: &Sigstruct) -> Result<OwnedFd> {
        // SAFETY: the structure is the address of a SIGSTRUCT.
        unsafe { self.ioctl(INIT, &mut ptr::from_ref(signature)) }
            .context("EINIT failed; --backend sgx-emu says what is wrong with a signature")?;
        Ok(self.0.into())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_mount_that_forbids_execution_is_named() {
        check_executable(&File::open("/proc/self/exe").unwrap()).unwrap();
        let mounts = std::fs::read_to_string("/proc/self/mounts").unwrap();
        let rows: Vec<Vec<_>> = mounts.lines().map(|it| it.split(' ').collect()).collect();
        let is_only = |path| rows.iter().filter(|row| row[1] == path).count() == 1;
        let mut noexec = rows
            .iter()
            .filter(|row| row[3].contains("noexec") && is_only(row[1]));
        let Some(folder) = noexec.find_map(|row| File::open(row[1]).ok()) else {
            limen_test::skip!("nothing is mounted noexec");
        };
        let why = check_executable(&folder).unwrap_err().to_string();
        assert!(why.contains("remount,exec"), "{why}");
    }

    #[test]
    fn the_requests_are_those_of_the_kernels_header() {
        let mut facts = vec![
            format!("SGX_IOC_ENCLAVE_CREATE == {CREATE}"),
            format!("SGX_IOC_ENCLAVE_ADD_PAGES == {ADD_PAGES}"),
            format!("SGX_IOC_ENCLAVE_INIT == {INIT}"),
            format!(
                "sizeof(struct sgx_enclave_add_pages) == {}",
                size_of::<AddPages>()
            ),
            "SGX_PAGE_MEASURE == 1".into(),
        ];
        macro_rules! fields {
            ($($name:ident)+) => { [$((stringify!($name), offset_of!(AddPages, $name))),+] };
        }
        facts.extend(
            fields!(src offset length secinfo flags count).map(|(name, at)| {
                format!("__builtin_offsetof(struct sgx_enclave_add_pages, {name}) == {at}")
            }),
        );
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-include", "asm/sgx.h", "-xc", "-"]);
        let mut compiler = compiler.stdin(Stdio::piped()).spawn().unwrap();
        for fact in facts {
            let input = compiler.stdin.as_mut().unwrap();
            writeln!(input, "_Static_assert({fact}, \"{fact}\");").unwrap();
        }
        assert!(compiler.wait().unwrap().success());
    }
}
