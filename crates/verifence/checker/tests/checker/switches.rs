//! The flag and the sysctls.

use limen_checker::insn::listing;

use crate::cases::wrap;
use crate::kernel::{Kind, Loader};
use crate::subject::{Subject, must};

const HAZARDS: &str = "
    u64[r10-8] = r7; r2 = u64[r10-8]; if r8 > 255 goto end; r2 += r8; r8 = u8[r2+0]
    u32[r10-12] = r9; r2 = r10; r2 += -12; r1 = map array; call map_lookup_elem
    if r0 == 0 goto end; r0 = u64[r0+0]; r8 += r0";

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_root_is_defended_by_the_flag_or_the_sysctl_only() {
    let subject = Subject::new(Kind::SocketFilter, &wrap(HAZARDS));
    let inputs = subject.inputs(1, 32);
    let defended = must(subject.defend(&[Loader::Flag, Loader::Forced, Loader::Nobody], &inputs));
    assert_eq!(
        listing(&defended[0].program.code),
        listing(&defended[1].program.code)
    );

    let undefended = must(subject.load(Loader::Undefended));
    assert_eq!(undefended.barriers(), []);
    assert!(undefended.fails_without(&[], &inputs));
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_the_flag_takes_no_right_from_root() {
    let subject = Subject::new(Kind::Xdp, &wrap("u64[r7+16] = r10; r8 = u64[r10-8]"));
    let inputs = subject.inputs(1, 4);
    for loader in [Loader::Flag, Loader::Forced] {
        must(must(subject.load(loader)).pass(&inputs));
    }
    assert!(subject.load(Loader::Network).is_err());
}
