//! Building an enclave, in the same steps with and without SGX, and handing it to a run.

use std::fs::File;
use std::io::Write;
use std::net::TcpListener;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use limen_dcap::{Aesm, QuotingEnclave, test_root};
use limen_host::Sandbox;
use limen_protocol::enclave::PAGE;
use limen_protocol::plan::{InjectedFault, Kind};
use rustix::fs::{MemfdFlags, memfd_create};
use sgx_isa::{Attributes, Miscselect, Secinfo, SecinfoFlags, Secs, Sigstruct};

use crate::device::Device;
use crate::emulated::Emulated;
use crate::layout::{FRAME_PAGES, Layout};
use crate::service::Service;
use crate::signature;

/// Pages in one request.
const BATCH: usize = 256;

/// A page as the driver takes it.
#[repr(C, align(4096))]
#[derive(Clone, Copy)]
pub struct Page(pub [u8; PAGE]);

/// The interface of /dev/sgx_enclave.
pub trait Driver {
    /// The state components and the extra SSA fields that an enclave can have here.
    fn features(&self) -> (u64, Miscselect);
    /// ECREATE.
    fn create(&mut self, secs: &Secs) -> Result<()>;
    /// EADD for each page, and EEXTEND if its contents are measured. Gives how many were added,
    /// which a signal can make fewer. `None` is `EBUSY`: the first page is there already.
    fn add(
        &mut self,
        offset: u64,
        pages: &[Page],
        info: &Secinfo,
        is_measured: bool,
    ) -> Result<Option<usize>>;
    /// EINIT. Gives the descriptor to map.
    fn init(self, signature: &Sigstruct) -> Result<OwnedFd>;
}

/// What runs an enclave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cpu {
    /// SGX.
    Real,
    /// The emulator, which keeps no secret from the host.
    Emulated,
}

/// What the host chooses, outside the measurement.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// What runs it.
    pub cpu: Cpu,
    /// Leave the enclave for each delegated call, and buffer nothing.
    pub exit_per_call: bool,
    /// How the runner misbehaves, for a test.
    pub inject_fault: InjectedFault,
}

pub fn build(mut driver: impl Driver, layout: &Layout, signature: &Sigstruct) -> Result<OwnedFd> {
    let ((xfrm, miscselect), flags) = (driver.features(), signature::flags(layout.is_debug));
    driver.create(&Secs {
        size: layout.size,
        baseaddr: 0,
        ssaframesize: FRAME_PAGES,
        miscselect,
        attributes: Attributes { flags, xfrm },
        ..Secs::default()
    })?;
    let mut pages = vec![Page([0; PAGE]); BATCH];
    for segment in &layout.segments {
        let info = Secinfo {
            flags: segment.flags(),
            ..Secinfo::default()
        };
        let (is_measured, mut contents) = (segment.kind != Kind::Heap, segment.bytes.chunks(PAGE));
        for done in (0..segment.len).step_by(BATCH * PAGE) {
            let pages = &mut pages[..BATCH.min((segment.len - done) / PAGE)];
            for page in pages.iter_mut().filter(|_| is_measured) {
                let bytes = contents.next().unwrap_or_default();
                page.0[..bytes.len()].copy_from_slice(bytes);
                page.0[bytes.len()..].fill(0);
            }
            let mut added = 0;
            while added < pages.len() {
                let offset = (segment.start + done + added * PAGE) as u64;
                // After a stop signal Linux starts the request over, and forgets how far it had got.
                // So step over what is there. EINIT would notice a page that is not.
                added += (driver.add(offset, &pages[added..], &info, is_measured)?).unwrap_or(1);
            }
        }
    }
    driver.init(signature)
}

pub fn memory_file(name: &str) -> Result<File> {
    let file = memfd_create(name, MemfdFlags::CLOEXEC);
    Ok(file.context("cannot make a memory file")?.into())
}

/// The file that `limen_protocol::plan` describes.
fn plan(
    layout: &Layout,
    options: Options,
    max_memory: Option<u64>,
    service: &OwnedFd,
) -> Result<OwnedFd> {
    let is_emulated = options.cpu == Cpu::Emulated;
    let header = [
        layout.size,
        is_emulated.into(),
        options.exit_per_call.into(),
        options.inject_fault as u64,
        max_memory.unwrap_or(u64::MAX),
        service.as_raw_fd().try_into()?,
    ];
    // `SecinfoFlags` has R, W and X where `PROT_*` has them.
    let access = SecinfoFlags::R | SecinfoFlags::W | SecinfoFlags::X;
    let rows = layout.segments.iter();
    let rows = rows.map(|it| {
        [
            it.start as u64,
            it.len as u64,
            (it.access & access).bits(),
            it.kind as u64,
        ]
    });
    let words = header.into_iter().chain(rows.flatten());
    let mut file = memory_file("limen-plan")?;
    file.write_all(&words.flat_map(u64::to_le_bytes).collect::<Vec<_>>())?;
    Ok(file.into())
}

/// Builds and initialises the enclave, and makes it what `sandbox` runs.
/// If the enclave has an owner, `listener` is where it waits for that.
pub fn load(
    layout: &Layout,
    signature: &Sigstruct,
    options: Options,
    listener: Option<TcpListener>,
    sandbox: &mut Sandbox,
) -> Result<()> {
    // The runner applies this limit, since RLIMIT_DATA does not count the driver's pages.
    let max_memory = sandbox.limits.memory.take();
    let quoting: Box<dyn QuotingEnclave> = match options.cpu {
        Cpu::Real => Box::new(Aesm::default()),
        Cpu::Emulated => Box::new(test_root::Emulated),
    };
    let (service, socket) = Service::new(quoting, listener).context("cannot make a socket")?;
    let service = Mutex::new(Some(service));
    sandbox.after_fork = Some(Arc::new(move || {
        let taken = service.lock().ok().and_then(|mut it| it.take());
        taken.into_iter().for_each(Service::start);
    }));
    let files = limen_host::without_size_limit(|| {
        let enclave = match options.cpu {
            Cpu::Real => Device::open().and_then(|device| build(device, layout, signature)),
            Cpu::Emulated => Emulated::new().and_then(|it| build(it, layout, signature)),
        };
        Ok(enclave
            .and_then(|enclave| Ok([plan(layout, options, max_memory, &socket)?, enclave, socket])))
    })??;
    sandbox.enclave = Some(Arc::new(files));
    sandbox.image = crate::RUNNER;
    sandbox.write_through |= options.exit_per_call;
    Ok(())
}
