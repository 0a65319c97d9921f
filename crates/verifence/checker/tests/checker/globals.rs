//! Global functions, which see a buffer on their caller's stack as plain memory.

use crate::cases::{Case, Reason, wrap};
use crate::kernel::{Kind, Loader};
use crate::subject::{Subject, must, position};

/// Each fills the buffer in R6.
const STORES: [&str; 2] = [
    "u64[r6+0] = 5",
    "r1 = value data; r2 = 40; r3 = 0; r4 = r10; r4 += -16; call dynptr_from_mem
    r1 = r6; r2 = 8; r3 = r10; r3 += -16; r4 = 0; r5 = 0; call dynptr_read",
];
const LOAD: &str = "r0 = u64[r6+0]";

/// `fill` stores to its argument, and loads that back.
fn program(caller: &str, store: &str) -> String {
    format!(
        "{caller}
        fill: global; r0 = 0; if r1 == 0 goto back; r6 = r1; {store}; {LOAD}; r0 &= 1
        back: exit"
    )
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_a_global_function_does_not_see_what_its_buffer_held() {
    // CAP_PERFMON lets a program pass on unwritten stack, or a pointer.
    let callers = [
        "r1 = r10; r1 += -8; call fill; r8 = r0 ---",
        "u64[r10-8] = r7; r1 = r10; r1 += -8; call fill; r8 = r0 ---",
        "r1 = r10; r1 += -8; call relay; r8 = r0 --- relay: call fill; exit",
        "r1 = r10; r1 += -8; call relay; r8 = r0 --- relay: global; call fill; exit",
    ];
    for (caller, store) in callers
        .iter()
        .flat_map(|it| STORES.map(|store| (it, store)))
    {
        let subject = Subject::new(Kind::Xdp, &wrap(&program(caller, store)));
        let inputs = subject.inputs(1, 8);
        let loaded = must(subject.defend(&[Loader::Flag], &inputs)).remove(0);
        let barrier = position(&loaded.program.code, LOAD) - 1;
        assert!(
            loaded.barriers().contains(&(barrier, Reason::Store as i16))
                && loaded.fails_without(&[barrier], &inputs),
            "{}",
            loaded.blame("no needed barrier before the load")
        );
    }
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_a_buffer_of_numbers_needs_no_barrier_in_a_global_function() {
    let caller = "u64[r10-8] = r9; r1 = r10; r1 += -8; call fill; r8 = r0 ---";
    for store in STORES {
        Case::new(&program(caller, store)).spares(LOAD);
    }
}
