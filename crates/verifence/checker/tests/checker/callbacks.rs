//! Callbacks, iterators and dynptrs, and ways into code that the kernel has removed.

use limen_checker::insn::BARRIER;

use crate::cases::{Case, Reason, wrap};
use crate::kernel::{Kind, Loader};
use crate::subject::{Subject, must, position};

/// As a callback, `live` would take the number of the round for a pointer.
const FUNCTIONS: &str = "dead: r0 = 1; exit
    live: u8[r1+24] = 1; r0 = 1; exit";

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_a_callback_that_never_runs_leaves_a_stub() {
    // Flags that are not known to be 0 keep the loop from being inlined.
    for flags in ["r4 = 0", "r4 = r9; r4 &= 0; if r9 & 1 goto go; r4 = 1; go:"] {
        let case = Case::new(&format!(
            "
            r1 = r8; r1 &= 7; if r1 != 0 goto over; r2 = function dead; r3 = 0; {flags}; call loop
            over: r1 = r7; call live; r8 = r0
            ---
            {FUNCTIONS}"
        ));
        let classic = must(case.subject.load(Loader::Classic));
        for loaded in case.defended.iter().chain([&classic]) {
            let code = &loaded.program.code;
            let at = code
                .iter()
                .position(|insn| (insn.code, insn.registers) == (0x18, 0x42));
            let start = at.and_then(|at| (at + 1).checked_add_signed(code[at].imm as isize));
            let stub = code[start.unwrap()..].iter().map(|insn| insn.code);
            assert!(
                stub.take(2).eq([BARRIER, 0x95]),
                "{}",
                loaded.blame("no stub")
            );
        }
        case.needs(Reason::Path);
    }
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_the_last_function_may_be_a_callback_that_never_runs() {
    Case::new("r1 = 0; r2 = function dead; r3 = 0; r4 = 0; call loop --- dead: r0 = 1; exit");
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_a_misprediction_picks_a_function_that_is_no_callback() {
    for other in ["dead", "live"] {
        Case::new(&format!(
            "
            r1 = r7; call live; r8 = r0; r2 = function dead
            r9 &= 1; r2 = function {other}; if r9 == 0 goto a; r2 = function count
            a: if r9 == 0 goto end; r1 = map even; r3 = 0; r4 = 0; call for_each_map_elem; r8 += r0
            ---
            {FUNCTIONS}
            count: r0 = 0; exit"
        ))
        .is_hazardous();
    }
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_a_return_to_code_that_was_removed() {
    // This leads to the dead code in so many states that it gets a barrier of its own.
    let crowd =
        "r8 = 0; again: r7 += -8; r8 += 1; if r8 > 100 goto dead; if r8 < 20 goto again; r7 = r10";
    for before in ["r8 = 0", crowd] {
        // The second call really always throws, so what follows it is dead.
        let text = wrap(&format!(
            "
            r1 = 0; call check; if r9 & 1 goto end; r7 = r10; {before}
            r1 = 1; call check
            dead: r0 = u64[r7-8]; r8 = 77
            ---
            check: if r1 == 0 goto back; r1 = 0; kfunc bpf_throw
            back: r0 = 4242; exit"
        ));
        let loaded = match Subject::new(Kind::Xdp, &text).load(Loader::Flag) {
            Err(log) if log.contains("JIT does not support calling kfunc bpf_throw") => {
                let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
                limen_test::skip!("BPF exceptions need the ORC unwinder, on {kernel}")
            }
            result => must(result),
        };
        let after = position(&loaded.program.code, "r0 = 4242") + 1;
        let next = loaded.program.code[after].code;
        assert!(
            next == BARRIER,
            "{}",
            loaded.blame("no barrier before the return")
        );
    }
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_an_iterator_gives_an_index() {
    Case::new(
        "
        r9 &= 63; r1 = r10; r1 += -8; r2 = 0; r3 = r9; kfunc bpf_iter_num_new
        again: r1 = r10; r1 += -8; kfunc bpf_iter_num_next; if r0 == 0 goto done
        r1 = u32[r0+0]; if r1 > 3 goto done; r2 = value out; r1 <<= 3; r2 += r1; u64[r2+8] = r9
        goto again
        done: r1 = r10; r1 += -8; kfunc bpf_iter_num_destroy",
    )
    .is_hazardous()
    .spares("r1 = u32[r0+0]");
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_a_speculative_path_need_not_release_its_record() {
    Case::new(
        "
        r1 = map ring; r2 = 8; r3 = 0; call ringbuf_reserve; if r0 == 0 goto end
        r1 = r0; r2 = 0; call ringbuf_discard",
    )
    .has_barriers(0);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_a_part_of_a_dynptr() {
    let make = "r1 = value out; r2 = 40; r3 = 0; r4 = r10; r4 += -16; call dynptr_from_mem";
    for part in [
        "r3 = 8; call dynptr_data",
        "r3 = 0; r4 = 8; kfunc bpf_dynptr_slice",
    ] {
        let case = Case::new(&format!(
            "{make}; r1 = r10; r1 += -16; w2 = w8; {part}; if r0 == 0 goto end; r8 = u8[r0+7]"
        ));
        case.is_hazardous()
            .needs(Reason::Array)
            .needs(Reason::Store);
    }
}
