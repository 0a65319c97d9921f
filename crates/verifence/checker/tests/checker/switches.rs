//! The flag and the sysctls.

use limen_checker::insn::{BARRIER, listing};

use crate::cases::wrap;
use crate::kernel::{BPF_F_NO_VERIFENCE, BPF_F_VERIFENCE, Kind, Loader};
use crate::subject::{Subject, must};
use crate::sys;

const HAZARDS: &str = "
    u64[r10-8] = r7; r2 = u64[r10-8]; if r8 > 255 goto end; r2 += r8; r8 = u8[r2+0]
    u32[r10-12] = r9; r2 = r10; r2 += -12; r1 = map array; call map_lookup_elem
    if r0 == 0 goto end; r0 = u64[r0+0]; r8 += r0";

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_root_is_defended_by_the_flag_or_the_sysctl_only() {
    let subject = Subject::new(Kind::SocketFilter, &wrap(HAZARDS));
    let inputs = subject.inputs(1, 32);
    let defended = must(subject.defend(
        &[Loader::Flag, Loader::Forced, Loader::NobodyAllowed],
        &inputs,
    ));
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

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_a_loader_without_capabilities_gets_what_linux_gives_it() {
    let subject = Subject::new(Kind::SocketFilter, &wrap(HAZARDS));
    let code = |loader| listing(&must(subject.load(loader)).program.code);
    assert_eq!(code(Loader::Nobody), code(Loader::NobodyClassic));

    let index = "u64[r10-8] = r9; r8 &= 7; r2 = r10; r2 += -8; r2 += r8; r8 = u8[r2+0]";
    let subject = Subject::new(Kind::SocketFilter, &wrap(index));
    for flags in [0, BPF_F_VERIFENCE] {
        let (_, log) = Loader::Nobody.load_with(flags, Kind::SocketFilter, &subject.code);
        assert!(log.contains("variable stack access prohibited"), "{log}");
    }
    must(subject.defend(&[Loader::NobodyAllowed], &subject.inputs(1, 8)));
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_only_an_administrator_exempts_a_program() {
    let subject = Subject::new(Kind::SocketFilter, &wrap(HAZARDS));
    let load = |loader: Loader, flags| {
        let (program, _) = loader.load_with(flags, Kind::SocketFilter, &subject.code);
        let code = program.map(|program| sys::translated(&program).0);
        let defended = code.map(|code| code.iter().any(|insn| insn.code == BARRIER));
        defended.map_err(|error| error.raw_os_error().unwrap())
    };
    assert_eq!(load(Loader::Forced, 0), Ok(true));
    assert_eq!(load(Loader::Forced, BPF_F_NO_VERIFENCE), Ok(false));
    assert_eq!(load(Loader::Network, BPF_F_NO_VERIFENCE), Err(libc::EPERM));
    assert_eq!(load(Loader::Nobody, BPF_F_NO_VERIFENCE), Err(libc::EPERM));
    let both = BPF_F_NO_VERIFENCE | BPF_F_VERIFENCE;
    assert_eq!(load(Loader::Forced, both), Err(libc::EINVAL));
}
