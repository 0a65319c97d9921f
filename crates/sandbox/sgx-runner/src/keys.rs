//! EREPORT and EGETKEY, for a CPU without SGX: their operands. What they compute is in
//! [`limen_attest::emulated`].

use limen_attest::emulated::{self, CPUSVN, OLD_CPUSVN};
use limen_protocol::enclave::leaf::{EGETKEY, EREPORT};
use limen_protocol::plan::InjectedFault;
use linux_raw_sys::general::{PROT_READ, PROT_WRITE};
use sgx_isa::{Keyrequest, Secs, Targetinfo};
use syscalls::Sysno;

use crate::inject;
use crate::runtime::call_or_exit;
use crate::signals::Context;
use crate::start::files;

/// CF, PF, AF, ZF, SF and OF. EGETKEY sets ZF if it fails, and clears the rest.
const STATUS_FLAGS: u64 = 0x8d5;
const ZERO_FLAG: u64 = 0x40;

// SAFETY: each field is an integer, for which zero is a value.
static mut SECS: Secs = unsafe { core::mem::zeroed() };

/// Reads the SECS, which the emulated EINIT has left in the enclave's first page.
pub fn init() {
    let arguments = [files()[1], &raw mut SECS as usize, size_of::<Secs>()];
    // SAFETY: any bytes are a SECS, and there is no other thread yet.
    unsafe { call_or_exit(Sysno::pread64, arguments) };
}

/// The address of an operand, if it is aligned and the enclave has that access to it.
/// An operand is no larger than its alignment, so it lies in one page.
fn operand<T>(address: u64, alignment: u64, access: u32) -> Option<*mut T> {
    assert!(size_of::<T>() as u64 <= alignment);
    let is_usable = address % alignment == 0 && crate::paging::is_accessible(address, access);
    is_usable.then_some(address as *mut T)
}

/// Does the leaf in eax. `None` if it raises a general protection fault.
pub fn execute(context: &mut Context) -> Option<()> {
    let secs = &raw const SECS;
    // SAFETY: only `init` writes it, before any thread enters the enclave.
    let secs = unsafe { &*secs };
    let is_old = inject::is(InjectedFault::OldMicrocode);
    let cpusvn = if is_old { &OLD_CPUSVN } else { &CPUSVN };
    match u64::from(context.rax as u32) {
        EREPORT => {
            let target = operand::<Targetinfo>(context.rbx, 512, PROT_READ)?;
            let data = operand::<[u8; 64]>(context.rcx, 128, PROT_READ)?;
            let to = operand::<[u8; 432]>(context.rdx, 512, PROT_WRITE)?;
            // SAFETY: `operand` checked each address, and any bytes are valid for these types.
            unsafe {
                let report = emulated::ereport(secs, cpusvn, &target.read(), &data.read());
                to.write(*AsRef::<[u8]>::as_ref(&report).first_chunk()?);
            }
        }
        EGETKEY => {
            let request = operand::<Keyrequest>(context.rbx, 512, PROT_READ)?;
            let to = operand::<[u8; 16]>(context.rcx, 16, PROT_WRITE)?;
            // SAFETY: `operand` checked the address, and any bytes are a request.
            let request = Some(unsafe { request.read() }).filter(emulated::is_well_formed)?;
            (context.rax, context.rflags) = (0, context.rflags & !STATUS_FLAGS);
            match emulated::egetkey(secs, cpusvn, &request) {
                // SAFETY: `operand` checked the address.
                Ok(key) => unsafe { to.write(key) },
                Err(error) => {
                    (context.rax, context.rflags) = (error as u64, context.rflags | ZERO_FLAG)
                }
            }
        }
        _ => return None,
    }
    Some(())
}
