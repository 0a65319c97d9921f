//! The places where Linux refuses a valid program for fear of Spectre, and VeriFence does not.
//!
//! The `slow_` tests need a guest too, which `full_limits_of_the_verifier` boots for them.

use crate::cases::{Case, Reason, wrap};
use crate::kernel::{Kind, Loader};
use crate::subject::{Subject, must};
use crate::sys;

const BUFFER: &str = "u64[r10-16] = r8; u64[r10-8] = r9; u8[r10-15] = r8; u8[r10-7] = r9";

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_offset_of_either_sign() {
    let case =
        Case::new("if r8 s< -8 goto end; if r8 s> 8 goto end; r7 += 8; r7 += r8; r8 = u8[r7+0]");
    case.was_refused("unknown scalar with mixed signed bounds")
        .is_hazardous();
    case.fences("r7 += r8", Reason::PointerAlu)
        .needs(Reason::PointerAlu);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_offset_into_a_record() {
    let case = Case::new(
        "
        r1 = map ring; r2 = 16; r3 = 0; call ringbuf_reserve; if r0 == 0 goto end
        if r8 > 15 goto done; r2 = r0; r2 += r8; u8[r2+0] = 1
        done: r1 = r0; r2 = 0; call ringbuf_submit",
    );
    case.was_refused("pointer with unsupported alu operation")
        .is_hazardous();
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_one_addition_of_numbers_and_of_pointers() {
    let case = Case::new(
        "
        r8 &= 63; r9 &= 1; r2 = 5; if r9 == 0 goto add; r2 = r7
        add: r2 += r8; if r9 == 0 goto number; r2 = u8[r2+0]
        number: r8 = r2",
    );
    case.was_refused("from different maps, paths or scalars")
        .is_hazardous();
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_addition_at_the_bottom_of_the_stack() {
    let case = Case::new(
        "r2 = r10; r2 += -512; r3 = 8; r2 += r3; u64[r2+0] = r9; r8 = u64[r10-504]; r8 += 1",
    );
    case.was_refused("beyond pointer bounds").is_hazardous();
}

#[test]
#[ignore = "needs the Limen kernel"]
fn slow_more_masks_than_paths_can_be_kept() {
    let additions = "r2 = r7; r2 += r9; r2 = u8[r2+0]; r8 += r2;".repeat(8);
    Case::long(&format!(
        "r9 &= 63; r1 = 0; again: {additions} r1 += 1; if r1 < 920 goto again"
    ))
    .was_refused("could not be pushed for speculative verification");
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_store_at_a_variable_stack_offset() {
    let case = Case::new(&format!(
        "{BUFFER}; if r8 > 15 goto end; r2 = r10; r2 += -16; r2 += r8; u8[r2+0] = 1; r8 = u64[r10-16]"
    ));
    case.was_refused("variable stack access prohibited")
        .is_hazardous();
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_stack_pointer_out_of_range() {
    let case = Case::new("r2 = r10; r2 += 8; u64[r2-16] = r9; r8 = u64[r10-8]; r8 += 1");
    case.was_refused("stack pointer arithmetic goes out of range")
        .is_hazardous();
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_pointer_past_the_end_of_a_value() {
    let case = Case::new("r7 += 256; r8 = u64[r7-8]");
    case.was_refused("pointer arithmetic of map value goes out of range")
        .has_barriers(0);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_helper_at_a_variable_stack_offset() {
    let case = Case::new(&format!(
        "
        {BUFFER}; if r8 > 8 goto end
        r1 = map ring; r2 = r10; r2 += -16; r2 += r8; r3 = 8; r4 = 0; call ringbuf_output"
    ));
    // Linux refuses the addition before it comes to refuse the call.
    case.was_refused("variable stack access prohibited")
        .is_hazardous();
}

#[test]
#[ignore = "needs the Limen kernel"]
fn slow_more_branches_than_paths_can_be_kept() {
    Case::long("r1 = 0; again: r8 += r1; r1 += 1; if r1 < 8300 goto again")
        .was_refused("jumps is too complex");
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_loop_that_is_endless_only_speculatively() {
    Case::new("r9 &= 1; again: r8 *= r8; if r9 > 1 goto again")
        .was_refused("infinite loop detected");
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_frame_that_only_a_speculative_path_needs() {
    let case = Case::new(
        "
        r2 = r10; r2 += -8; r1 = 1; if r9 & 1 goto join; r2 += -496; r1 = 0
        join: if r1 == 0 goto over; u64[r2+0] = r8
        over: call deep; r8 += r0
        ---
        deep: u64[r10-64] = 1; r0 = u64[r10-64]; exit",
    );
    case.was_refused("combined stack size").is_hazardous();
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_jump_that_barriers_make_too_long() {
    let spills = "u64[r10-8] = r7; r2 = u64[r10-8]; r2 = u8[r2+0]; u64[r10-8] = r2;".repeat(4);
    let case = Case::long(&format!(
        "if r9 == 0 goto end; {spills} {}",
        "r8 += 1;".repeat(32767 - 16)
    ));
    case.was_refused("cannot be patched due to 16-bit range")
        .needs(Reason::Load);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_tail_call_with_two_maps() {
    let text = wrap(
        "r2 = map jumps; if r9 & 1 goto go; r2 = map leaps; go: r1 = r6; r3 = r8; call tail_call; r8 = 9",
    );
    let by_root = Case::of(Subject::new(Kind::Xdp, &text), 32);
    assert!(must(by_root.subject.load(Loader::Classic)).fails_without(&[], &by_root.inputs));

    // Linux refuses it for maps that were made without CAP_PERFMON, whoever loads it.
    let subject = Subject::with_maps_by(Loader::Network, Kind::Xdp, &text);
    let log = subject.load(Loader::Classic).err().unwrap();
    assert!(log.contains("tail_call abusing map_ptr"), "{log}");
    let (loaded, inputs) = (must(subject.load(Loader::Network)), subject.inputs(1, 32));
    must(loaded.pass(&inputs));

    let target = must(Subject::new(Kind::Xdp, "r0 = 77; exit").load(Loader::Network));
    for (map, key) in [("jumps", 0), ("jumps", 2), ("leaps", 0), ("leaps", 4)] {
        subject
            .map(map)
            .set(key, &sys::number(&target.fd).to_le_bytes()[..4]);
    }
    for (index, odd, expected) in [
        (0, 1, 77),
        (1, 1, 9),
        (2, 1, 77),
        (3, 1, 9),
        (4, 1, 9),
        (2, 0, 9),
        (4, 0, 77),
        (5, 0, 9),
        (8, 0, 9),
    ] {
        let mut input = inputs[0].clone();
        let data = input
            .maps
            .values_mut()
            .find_map(|contents| contents.get_mut(&0))
            .unwrap();
        (data[0], data[8]) = (index, odd);
        assert_eq!(
            subject.run(&loaded, &input).returned,
            expected,
            "{index} {odd}"
        );
    }
}

#[test]
#[ignore = "needs the Limen kernel"]
fn slow_speculative_paths_over_the_instruction_limit() {
    // A mispredicted last round takes the counter past its end.
    Case::new("r1 = 0; again: r8 += r9; r1 += 1; if r1 != 10 goto again")
        .was_refused("BPF program is too large");
}

#[test]
#[ignore = "takes a minute"]
fn full_limits_of_the_verifier() {
    crate::random::in_guest(&[], "sites::slow_");
}
