//! Our own definitions of SGX's structures, against others'.

use std::mem::offset_of;

use limen_protocol::enclave::{Ssa, leaf, tcs};
use sgx_isa::{Enclu, Tcs};

#[test]
fn leaves_and_the_tcs_are_as_sgx_isa_has_them() {
    let theirs = [Enclu::EEnter, Enclu::EResume, Enclu::EExit].map(|it| it as u64);
    assert_eq!([leaf::EENTER, leaf::ERESUME, leaf::EEXIT], theirs);
    let theirs = [Enclu::EReport, Enclu::EGetkey].map(|it| it as u64);
    assert_eq!([leaf::EREPORT, leaf::EGETKEY], theirs);
    assert_eq!(8 * tcs::OSSA, offset_of!(Tcs, ossa));
    assert_eq!(8 * tcs::NSSA + 4, offset_of!(Tcs, nssa));
    assert_eq!(8 * tcs::OENTRY, offset_of!(Tcs, oentry));
    assert_eq!(8 * tcs::OFSBASE, offset_of!(Tcs, ofsbasgx));
    assert_eq!(8 * tcs::OGSBASE, offset_of!(Tcs, ogsbasgx));
}

/// The numbers are those that Enarx's crate `sgx` 0.6 has for a frame of one page.
#[test]
fn an_ssa_frame_is_as_enarx_has_it() {
    const MISC: usize = 3896;
    const GPR: usize = 3912;
    macro_rules! check {
        ($($field:ident $offset:expr),+) => { $(assert_eq!(offset_of!(Ssa, $field), $offset);)+ };
    }
    check!(extended 0, address MISC, error MISC + 8);
    check!(rax GPR, rcx GPR + 8, rdx GPR + 16, rbx GPR + 24, rsp GPR + 32, rbp GPR + 40);
    check!(rsi GPR + 48, rdi GPR + 56, r8_to_r15 GPR + 64, rflags GPR + 128, rip GPR + 136);
    check!(host_rsp GPR + 144, host_rbp GPR + 152, exit_info GPR + 160);
    check!(fs_base GPR + 168, gs_base GPR + 176);
    assert_eq!(size_of::<Ssa>(), 4096);
}
