//! What loads, what is refused and why, and the calling library.

use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use limen_sbpf::{Code, Insn, Kind, Layout, MAX_SIZE, Program, Vm};

use crate::support::{OBJECT, fails, open, signed, with_only};

const EXIT: Insn = Insn::new(Insn::EXIT, 0, 0, 0, 0);
const ZERO: Insn = Insn::new(0xb7, 0, 0, 0, 0);

fn open_raw(insns: &[Insn]) -> limen_sbpf::Result<Program> {
    Program::open(Vm::BuiltIn, Layout::Bytes(8), &insns.to_vec().into(), 0)
}

#[test]
fn both_sides_run_on_one_region() {
    need_cap_bpf!();
    let program = open("count_up", 8, 0).unwrap();
    assert_eq!(program.run(&mut []), Ok(1));
    assert_eq!(program.run_in_kernel(&mut []), Ok(2));
    assert_eq!(program.run(&mut []), Ok(3));
    assert_eq!(program.region().snapshot().unwrap(), 3_u64.to_ne_bytes());
}

#[test]
fn the_verifier_holds_a_program_to_the_byte() {
    need_cap_bpf!();
    for size in [1, 100, 4096, 4097] {
        let program = open("last_bytes", size, 3).unwrap();
        assert_eq!(program.run(&mut [0, 0, 7]), Ok(7));
        assert_eq!(program.region().snapshot().unwrap()[size - 1], 7);
        fails(program.run(&mut [0; 2]), Kind::Invalid, "3 bytes of io");
        fails(
            program.run_in_kernel(&mut [0; 2]),
            Kind::Invalid,
            "3 bytes of io",
        );
        for name in ["past_the_region", "past_io"] {
            fails(
                open(name, size, 3),
                Kind::BadProgram,
                "invalid access to map value",
            );
        }
    }
    fails(
        open("past_io", 8, 0),
        Kind::BadProgram,
        "invalid mem access",
    );
    fails(
        open("unchecked_index", 8, 4),
        Kind::BadProgram,
        "memory access",
    );
    // Some kernels refuse it, and others would cut it short.
    match open("endless", 8, 0) {
        Err(why) if why.kind() == Kind::Unsupported => assert!(why.to_string().contains("bound")),
        other => drop(fails(other, Kind::BadProgram, "infinite loop")),
    }
    fails(open_raw(&[]), Kind::BadProgram, "verifier");
    fails(open_raw(&[ZERO]), Kind::BadProgram, "verifier");
}

#[test]
fn what_the_vm_lacks_is_refused_at_load() {
    need_cap_bpf!();
    let i = Insn::new;
    fails(
        Code::from_elf(OBJECT, "uses_variable"),
        Kind::Unsupported,
        "variables",
    );
    fails(open("asks_the_time", 8, 0), Kind::Unsupported, "helper 5");
    let own_map = [i(Insn::LOAD_WIDE, 1, 6, 0, 1), Insn::default(), ZERO, EXIT];
    fails(open_raw(&own_map), Kind::Unsupported, "references to maps");
    let fetch_by_r0 = [i(0xbf, 0, 1, 0, 0), i(0xdb, 0, 2, 0, 0x01), ZERO, EXIT];
    fails(
        open_raw(&fetch_by_r0),
        Kind::Unsupported,
        "address is in r0",
    );

    // Older kernels refuse these themselves.
    let chain = |frames: usize| {
        let caller = [i(Insn::CALL, 0, 1, 0, 1), EXIT];
        [&caller.repeat(frames - 1)[..], &[ZERO, EXIT]].concat()
    };
    for (insns, words) in [
        (vec![ZERO, i(0xe5, 0, 0, 0, 0), EXIT], "may_goto"),
        // Only the kernel's copy shows this one's kin, which some kernels add to a loop.
        (
            vec![ZERO, i(0xe5, 0, 0, 1, 0), i(0x05, 0, 0, -2, 0), EXIT],
            "only the kernel's may_goto would end",
        ),
        (vec![i(0xdb, 0, 1, 0, 0x100), EXIT], "load-acquire"),
        (chain(9), "8 frames"),
    ] {
        match open_raw(&insns) {
            Err(why) if why.kind() == Kind::BadProgram => limen_test::skip::part(words, why),
            other => drop(fails(other, Kind::Unsupported, words)),
        }
    }
    assert_eq!(open_raw(&chain(7)).unwrap().run(&mut []), Ok(0));
}

/// The verifier gives up at any pending signal, such as a profiler's.
#[test]
fn signals_do_not_fail_a_load() {
    static HANDLED: AtomicU32 = AtomicU32::new(0);
    extern "C" fn count(_: libc::c_int) {
        HANDLED.fetch_add(1, Ordering::Relaxed);
    }
    need_cap_bpf!();
    // SAFETY: the handler only counts, and no other test uses this signal.
    unsafe { libc::signal(libc::SIGURG, count as *const () as usize) };

    // The verifier has to follow each of these jumps.
    let step = [Insn::new(0x07, 0, 0, 0, 1), Insn::new(0x15, 0, 0, 0, 0)];
    let long = [&[ZERO], &step.repeat(1000)[..], &[EXIT]].concat();
    let loader = thread::spawn(move || {
        while HANDLED.load(Ordering::Relaxed) < 50 {
            assert_eq!(open_raw(&long).unwrap().run(&mut []), Ok(1000));
        }
    });
    while !loader.is_finished() {
        // SAFETY: the thread has not been joined.
        unsafe { libc::pthread_kill(loader.as_pthread_t(), libc::SIGURG) };
        thread::sleep(Duration::from_micros(100));
    }
    loader.join().unwrap();
}

#[test]
fn a_call_leaves_a_large_frame_alone() {
    need_cap_bpf!();
    let program = open("large_frame", 8, 8).unwrap();
    assert_eq!(program.run(&mut 3_u64.to_ne_bytes()), Ok(150));
    assert_eq!(program.run_in_kernel(&mut 3_u64.to_ne_bytes()), Ok(150));
}

/// Some kernels would allow more.
#[test]
fn the_stack_ends_where_the_vms_does() {
    need_cap_bpf!();
    let store_at = |depth: i16| open_raw(&[Insn::new(0x7a, 10, 0, -depth, 0), ZERO, EXIT]);
    assert_eq!(store_at(512).unwrap().run(&mut []), Ok(0));
    for depth in [520, 2000, 8000] {
        fails(store_at(depth), Kind::BadProgram, "stack");
    }
}

#[test]
fn the_calling_library_agrees_with_the_kernels() {
    need_cap_bpf!();
    let too_big = -i64::from(libc::E2BIG);
    for (size, offset, expected) in [
        (20, 0, 0),
        (20, 12, 0),
        (20, 13, too_big),
        (20, 21, too_big),
        (20, u64::from(u32::MAX), too_big),
        (1 << 24, 0, too_big),
    ] {
        let outcome = [Program::run, Program::run_in_kernel].map(|run| {
            let program = open("vectors", size, 24).unwrap();
            let mut io = [&offset.to_ne_bytes()[..], b"abcdefgh", &[0; 8]].concat();
            assert_eq!(signed(run(&program, &mut io).unwrap()), expected);
            assert_eq!(&io[16..] == b"abcdefgh", expected == 0);
            program.region().snapshot().unwrap()
        });
        assert!(outcome[0] == outcome[1]);
    }
}

#[test]
fn bad_sizes_and_no_capability_have_their_errors() {
    fails(open("count_up", 0, 0), Kind::Invalid, "not 0");
    fails(open("count_up", MAX_SIZE + 1, 0), Kind::Invalid, "bytes");
    fails(
        open("count_up", 8, usize::MAX),
        Kind::Invalid,
        "io has at most",
    );
    let refused = with_only(false, || open("count_up", 8, 0));
    fails(refused, Kind::MissingCapability, "CAP_BPF");
}

#[test]
fn a_damaged_object_is_an_error() {
    fails(
        Code::from_elf(b"", "f"),
        Kind::BadProgram,
        "not a BPF object",
    );
    fails(
        Code::from_elf(OBJECT, "f\n"),
        Kind::BadProgram,
        r#"no function "f\n""#,
    );
    let mut random = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for _ in 0..5000 {
        let mut object = OBJECT.to_vec();
        for _ in 0..20 {
            object[random.usize(..OBJECT.len())] = random.u8(..);
        }
        refused += u32::from(Code::from_elf(&object, "large_frame").is_err());
    }
    assert!((1..5000).contains(&refused), "{refused}");
}
