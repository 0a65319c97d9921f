//! What the CPU tells the enclave about itself, and the keys that it derives for it.

use core::arch::asm;
use core::ptr::{from_mut, from_ref};

pub use limen_attest::Versions;
use limen_protocol::enclave::leaf::{EGETKEY, EREPORT};
use sgx_isa::{ErrorCode, Keyname, Keypolicy, Keyrequest, Report, Targetinfo};

/// The attributes that a sealing key depends on: all flags, DEBUG among them, and none of the
/// state components, which the host chooses and which change with its kernel's settings.
const SEALED_ATTRIBUTES: [u64; 2] = [u64::MAX, 0];

/// As aligned as EREPORT's data and EGETKEY's key must be.
#[repr(C, align(128))]
struct Aligned<T>(T);

/// Why the CPU withholds a sealing key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It belongs to a higher security version of the enclave.
    NewerEnclave,
    /// It belongs to later microcode, or to another kind of CPU.
    NewerCpu,
}

/// Gives eax.
///
/// # Safety
/// The leaf must return, and its operands must be aligned and valid for what it does with them.
#[inline(never)]
unsafe fn enclu(leaf: u64, rbx: *const u8, rcx: *mut u8, rdx: *mut u8) -> u32 {
    let status: u64;
    // SAFETY: the caller vouches for the operands. LLVM keeps rbx for itself, so it is put back.
    unsafe {
        asm!(
            "xchg rbx, rsi", "enclu", "mov rbx, rsi",
            inout("rax") leaf => status, inout("rsi") rbx => _, in("rcx") rcx, in("rdx") rdx,
            options(nostack),
        );
    }
    status as u32
}

/// EREPORT: who this enclave is, with `data`, under a MAC that `target` can check.
pub fn report(target: &Targetinfo, data: &[u8; 64]) -> Report {
    let (mut data, mut report) = (Aligned(*data), Report::default());
    let (data, to) = (from_mut(&mut data).cast(), from_mut(&mut report).cast());
    // SAFETY: each operand has the type, and so the size and alignment, that EREPORT takes.
    unsafe { enclu(EREPORT, from_ref(target).cast(), data, to) };
    report
}

/// A report that is for nobody.
pub fn identity() -> Report {
    report(&Targetinfo::default(), &[0; 64])
}

/// The security versions of this enclave and its CPU.
pub fn versions() -> Versions {
    let own = identity();
    Versions {
        cpu: own.cpusvn,
        enclave: own.isvsvn,
    }
}

/// EGETKEY: a key that this CPU gives to each enclave of the same signer and product, if it has
/// these security versions or later ones. Debug enclaves get other keys than the rest.
pub fn sealing_key(versions: Versions, key_id: &[u8; 32]) -> Result<[u8; 16], Refusal> {
    let request = Keyrequest {
        keyname: Keyname::Seal as u16,
        keypolicy: Keypolicy::MRSIGNER,
        isvsvn: versions.enclave,
        cpusvn: versions.cpu,
        attributemask: SEALED_ATTRIBUTES,
        keyid: *key_id,
        ..Keyrequest::default()
    };
    let mut key = Aligned([0; 16]);
    let (request, to) = (from_ref(&request).cast(), from_mut(&mut key).cast());
    // SAFETY: each operand has the size and alignment that EGETKEY takes, and no reserved bit is set.
    match unsafe { enclu(EGETKEY, request, to, core::ptr::null_mut()) } {
        0 => Ok(key.0),
        error if error == ErrorCode::InvalidIsvsvn as u32 => Err(Refusal::NewerEnclave),
        error if error == ErrorCode::InvalidCpusvn as u32 => Err(Refusal::NewerCpu),
        error => panic!("got the error {error} from EGETKEY"),
    }
}
