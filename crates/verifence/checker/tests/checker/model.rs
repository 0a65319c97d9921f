//! The checker itself, on translated code written by hand.

use limen_checker::insn::Insn;
use limen_checker::{
    Bounds, Error, Fault, Field, Helper, Input, Map, MapKind, OtherFields, Program, check,
    check_jit,
};

use crate::asm;
use crate::inputs::inputs;

/// Each map's id is its index.
const MAPS: [(&str, MapKind, u32, u32); 6] = [
    ("data", MapKind::Array, 32, 1),
    ("array", MapKind::Array, 16, 5),
    ("percpu", MapKind::PerCpuArray, 16, 3),
    ("hash", MapKind::Hash, 16, 16),
    ("ring", MapKind::RingBuffer, 0, 4096),
    ("jumps", MapKind::ProgArray, 4, 3),
];

/// R6 is the context, R7 points to `data`, and R8 and R9 are inputs. The label `end` exits.
fn program(body: &str, perfmon: bool) -> Program {
    let text = format!(
        "r6 = r1; r7 = value data; r8 = u64[r7+0]; r9 = u64[r7+8]; {body}; end: r0 = 0; exit"
    );
    let id = |name: &str| (0..).zip(MAPS).find(|(_, map)| map.0 == name).unwrap().0;
    let mut code = asm::assemble(&text, &mut { id });
    for insn in code
        .iter_mut()
        .filter(|insn| (insn.code, insn.registers) == (0x85, 0x10))
    {
        (insn.off, insn.imm) = (insn.imm.try_into().unwrap(), 1);
    }
    for at in 1..code.len() {
        if (code[at - 1].code, code[at - 1].registers >> 4) == (0x18, 4) {
            code[at].imm = 1;
        }
    }
    let maps = (0..)
        .zip(MAPS)
        .map(|(id, (_, kind, value_size, entries))| Map {
            id,
            kind,
            key_size: 4,
            value_size,
            entries,
            allocated: entries,
        });
    let helper = |&(name, imm): &(&str, i32)| match name {
        "tail_call" => Some((imm, Helper::TailCall)),
        "get_prandom_u32" => Some((imm, Helper::Random)),
        _ => Some((imm, Helper::named(&format!("bpf_{name}"))?)),
    };
    Program {
        code,
        frames: vec![32, 16],
        maps: maps.collect(),
        context: [(0, Field::Data), (8, Field::DataEnd)].into(),
        other_fields: OtherFields::None,
        helpers: asm::HELPERS.iter().filter_map(helper).collect(),
        perfmon,
    }
}

fn faults(program: &Program, bounds: Bounds) -> Vec<Fault> {
    let report = check(
        program,
        &inputs(&program.maps, 1, 64),
        Bounds {
            violations: 99,
            ..bounds
        },
    );
    let mut faults: Vec<_> = report
        .unwrap_or_else(|error| panic!("{error}"))
        .violations
        .iter()
        .map(|found| found.fault)
        .collect();
    faults.sort();
    faults.dedup();
    faults
}

/// The code must show `fault` without what stands at `@`, and pass with it.
#[track_caller]
fn cured_by(cure: &str, fault: Fault, perfmon: bool, body: &str) {
    let found = faults(&program(&body.replace('@', ""), perfmon), Bounds::default());
    assert!(found.contains(&fault), "{found:?}");
    assert_eq!(
        faults(
            &program(&body.replace('@', cure), perfmon),
            Bounds::default()
        ),
        []
    );
}

#[track_caller]
fn needs_barrier(fault: Fault, body: &str) {
    for perfmon in [false, true] {
        cured_by("barrier;", fault, perfmon, body);
    }
}

/// As `needs_barrier`, for what `CAP_PERFMON` allows.
#[track_caller]
fn needs_barrier_or_perfmon(fault: Fault, body: &str) {
    cured_by("barrier;", fault, false, body);
    assert_eq!(
        faults(&program(&body.replace('@', ""), true), Bounds::default()),
        []
    );
}

const CONFUSION: &str =
    "r9 &= 1; if r9 == 0 goto a; r8 = r7; a: if r9 == 0 goto end; @ r0 = u8[r8+0]";
const KEY: &str = "u32[r10-4] = r8; barrier; r2 = r10; r2 += -4";

#[test]
fn type_confusion() {
    needs_barrier(Fault::ScalarDereference, CONFUSION);
}

#[test]
fn a_bounds_check_is_cured_by_a_barrier_or_by_the_right_mask() {
    let body = "if r8 > 31 goto end; @ r7 += r8; r0 = u8[r7+0]";
    needs_barrier(Fault::OutOfBounds, body);
    let mask =
        |limit| format!("w12 = {limit}; r12 -= r8; r12 |= r8; r12 *= -1; r12 s>>= 63; r8 &= r12;");
    cured_by(&mask(31), Fault::OutOfBounds, false, body);
    let loose = program(&body.replace('@', &mask(40)), false);
    assert_eq!(faults(&loose, Bounds::default()), [Fault::OutOfBounds]);
}

#[test]
fn each_kind_of_object_has_bounds() {
    for body in [
        "if r8 > 31 goto end; @ r2 = r10; r2 += -32; r2 += r8; u8[r2+0] = 0",
        "if r8 > 31 goto end; @ r2 = r10; r2 += -1; r8 *= -1; r2 += r8; u8[r2+0] = 0",
        "r2 = u64[r6+0]; r3 = u64[r6+8]; r2 += 20; if r2 > r3 goto end; @ r0 = u8[r2-1]",
        "r2 = r6; r9 &= 1; if r9 == 0 goto a; r2 = r7; a: if r9 == 0 goto end; @ r0 = u8[r2+17]",
        "r1 = map ring; r2 = 8; r3 = 0; call ringbuf_reserve; if r0 == 0 goto end
         if r8 > 7 goto end; @ r0 += r8; u8[r0+0] = 1",
    ] {
        needs_barrier(Fault::OutOfBounds, body);
    }
}

#[test]
fn a_record_ends_when_it_is_submitted() {
    needs_barrier(Fault::OutOfBounds, "r1 = map ring; r2 = 8; r3 = 0; call ringbuf_reserve; r8 = r0; r9 &= 1
        if r9 == 0 goto a; r1 = r8; r2 = 0; call ringbuf_submit; a: if r9 != 0 goto end; @ u8[r8+0] = 1");
}

#[test]
fn array_lookups() {
    let inlined = "r1 = map array; r1 += 100; w0 = w8; if r0 >= 5 goto end; @ r0 <<= 4; r0 += r1; r0 = u64[r0+8]";
    cured_by(
        "r12 = r0; r12 -= 5; r12 s>>= 63; r0 &= r12;",
        Fault::OutOfBounds,
        true,
        inlined,
    );
    let rounded_up = program(&inlined.replace('@', "r0 &= 7;"), true);
    assert_eq!(faults(&rounded_up, Bounds::default()), [Fault::OutOfBounds]);
    needs_barrier(
        Fault::OutOfBounds,
        "r1 = map percpu; r1 += 100; w0 = w8; if r0 >= 3 goto end; @
        r0 <<= 3; r0 += r1; r0 = u64[r0+0]; r0 = percpu r0; r0 = u64[r0+8]",
    );
    needs_barrier(
        Fault::OutOfBounds,
        &format!(
            "{KEY}; r1 = map array; call map_lookup_elem; @ if r0 == 0 goto end; r0 = u8[r0+0]"
        ),
    );
}

#[test]
fn a_value_does_not_reach_its_neighbour() {
    needs_barrier(
        Fault::OutOfBounds,
        "r1 = map array; r1 += 100; r0 = 16; r0 += r1; r8 &= 31
        if r8 > 15 goto end; @ r0 += r8; r0 = u8[r0+0]",
    );
}

#[test]
fn null_may_be_read_but_a_pointer_is_not_null() {
    let lookup = format!("{KEY}; r1 = map hash; call map_lookup_elem; barrier");
    let read =
        format!("{lookup}; if r0 == 0 goto end; r0 = u64[r0+8]; r0 &= 7; r7 += r0; r0 = u8[r7+0]");
    assert_eq!(faults(&program(&read, false), Bounds::default()), []);
    needs_barrier_or_perfmon(
        Fault::PointerLeak,
        &format!("{lookup}; if r0 != 0 goto end; @ r0 &= 7; r7 += r0; r0 = u8[r7+0]"),
    );
}

#[test]
fn a_tail_call_needs_its_index_masked() {
    cured_by(
        "r3 &= 1;",
        Fault::TailCallIndex,
        true,
        "r1 = r6; r2 = map jumps; r3 = r8; @ call tail_call",
    );
}

#[test]
fn helpers_check_their_arguments() {
    needs_barrier(
        Fault::OutOfBounds,
        "if r8 > 32 goto end; r1 = r6; r2 = 0; r3 = r7; r4 = r8; @ call skb_load_bytes",
    );
    needs_barrier(
        Fault::OutOfBounds,
        "if r8 > 32 goto end; r1 = map ring; r2 = r7; r3 = r8; r4 = 0; @ call ringbuf_output",
    );
    needs_barrier(
        Fault::WrongArgument,
        "r9 &= 1; r1 = map array; if r9 == 0 goto a; r1 = map ring
        a: if r9 == 0 goto end; r2 = r7; r3 = 8; r4 = 0; @ call ringbuf_output",
    );
}

#[test]
fn bypassed_stores() {
    needs_barrier(
        Fault::ScalarDereference,
        "u64[r10-8] = r8; barrier; u64[r10-8] = r7; @ r2 = u64[r10-8]; r0 = u8[r2+0]",
    );
    needs_barrier(
        Fault::StalePointer,
        "u64[r10-8] = r7; barrier; u64[r10-8] = r8; @ r2 = u8[r10-8]; r2 += 1",
    );
    needs_barrier(
        Fault::StaleUnwritten,
        "u32[r10-8] = 1; barrier; u32[r10-4] = 2; @ r2 = u64[r10-8]; r2 += 1",
    );
    // The value from before the last store is harmless, and the one before that is not.
    needs_barrier(
        Fault::StaleUnwritten,
        "u64[r10-8] = r8; @ u64[r10-8] = r9; r2 = u64[r10-8]; r2 += 1",
    );
}

#[test]
fn a_stale_number_matters_only_where_it_leads() {
    let stores = "u64[r10-8] = r8; barrier; u64[r10-8] = 3; @ r2 = u64[r10-8]";
    let sum = program(&format!("{stores}; u64[r7+0] = r2").replace('@', ""), false);
    assert_eq!(faults(&sum, Bounds::default()), []);
    needs_barrier(
        Fault::OutOfBounds,
        &format!("{stores}; r7 += r2; r0 = u8[r7+0]"),
    );
}

#[test]
fn helpers_and_functions_bypass_stores_too() {
    needs_barrier(
        Fault::StaleUnwritten,
        "u32[r10-4] = 1; r1 = map hash; r2 = r10; r2 += -4; @ call map_lookup_elem; barrier",
    );
    needs_barrier(
        Fault::StaleUnwritten,
        "u64[r10-8] = 1; r1 = map ring; r2 = r10; r2 += -8; r3 = 8; r4 = 0; @ call ringbuf_output",
    );
    needs_barrier(
        Fault::StaleUnwritten,
        "r1 = r6; r2 = 0; r3 = r10; r3 += -8; r4 = 8; call skb_load_bytes; @ r2 = u8[r10-8]; r2 += 1",
    );
    needs_barrier(
        Fault::StaleUnwritten,
        "r1 = r10; call f; r2 = u64[r10-8]; r2 += 1; goto end; f: u64[r1-8] = 1; @ r0 = 0; exit",
    );
}

#[test]
fn a_register_may_be_cleared_with_itself() {
    let cleared = program("r2 ^= r2; r7 += r2; r2 = u64[r7+0]", false);
    assert_eq!(faults(&cleared, Bounds::default()), []);
}

#[test]
fn a_call_is_followed_when_the_dump_has_no_distance() {
    // The last function, with the label `end`, uses a register that it has not set.
    let mut far = program(
        "call last; if r9 == 0 goto late; exit; early: exit; late: goto early; last: r8 += 1",
        false,
    );
    let run = |program: &Program| check(program, &[Input::default()], Bounds::default());
    let near = run(&far).unwrap_err().to_string();
    let call = far.code.iter_mut().find(|insn| insn.code == 0x85).unwrap();
    call.off = 0;
    assert_eq!(run(&far).unwrap_err().to_string(), near);
    // It does not guess, if it cannot find every function.
    far.frames.push(0);
    assert!(matches!(run(&far), Err(Error::Unmodelled { .. })));
}

#[test]
fn a_skipped_store_or_assignment() {
    needs_barrier_or_perfmon(
        Fault::UnwrittenStack,
        "if r9 == 0 goto a; u64[r10-8] = 1; barrier; a: if r9 == 0 goto end; @ r2 = u64[r10-8]; r2 += 1",
    );
    needs_barrier(
        Fault::UnsetRegister,
        "if r9 == 0 goto a; r2 = 1; a: if r9 == 0 goto end; @ r2 += 1",
    );
}

#[test]
fn a_helper_may_run_its_callback_once_more() {
    let call =
        |count| format!("r1 = {count}; r2 = function f; r3 = r7; r4 = 0; call loop; goto end");
    needs_barrier(
        Fault::OutOfBounds,
        &format!("{}; f: @ r0 = u8[r2+32]; r0 = 0; exit", call(0)),
    );
    needs_barrier(
        Fault::OutOfBounds,
        &format!("{}; f: @ r2 += r1; r0 = u8[r2+28]; r0 = 0; exit", call(4)),
    );
}

#[test]
fn a_dynptr_is_stored_and_its_bounds_are_a_branch() {
    let make = "r1 = r7; r2 = 32; r3 = 0; r4 = r10; r4 += -16; call dynptr_from_mem";
    let data = "r1 = r10; r1 += -16; r2 = r8; r3 = 8; call dynptr_data";
    needs_barrier(Fault::StaleUnwritten, &format!("{make}; @ {data}; barrier"));
    needs_barrier(
        Fault::OutOfBounds,
        &format!("{make}; barrier; {data}; @ r0 = 0"),
    );
}

#[test]
fn a_helper_that_fails_counts_as_writing_its_buffer() {
    let dynptr = "r1 = r7; r2 = 32; r3 = 0; r4 = r10; r4 += -32; call dynptr_from_mem; barrier
        r1 = r10; r1 += -8; r2 = 8; r3 = r10; r3 += -32; r4 = 99; r5 = 0; call dynptr_read";
    let packet = "r1 = r6; r2 = 9999; r3 = r10; r3 += -8; r4 = 8; call xdp_load_bytes";
    for fail in [dynptr, packet] {
        needs_barrier(
            Fault::StaleUnwritten,
            &format!("{fail}; @ r2 = u64[r10-8]; r2 += 1"),
        );
        let kept = format!("u64[r10-8] = 7; {fail}; barrier; r0 = u64[r10-8]; exit");
        let report = check(
            &program(&kept, false),
            &[Input::default()],
            Bounds::default(),
        );
        assert_eq!(report.unwrap().returned, [Some(7)]);
    }
}

#[test]
fn speculation_goes_on_through_a_tail_call() {
    // Only the second run finds the mark that the first leaves.
    let body = "r2 = u64[r7+16]; if r2 == 0 goto first; barrier; r0 = 9; exit
        first: u64[r7+16] = 1; r1 = r6; r2 = map jumps; r3 = 0; call tail_call";
    let inputs = [0, 1].map(|tail_calls| Input {
        tail_calls,
        ..Input::default()
    });
    let report = check(&program(body, false), &inputs, Bounds::default()).unwrap();
    assert_eq!(report.returned, [Some(0), Some(9)]);
}

#[test]
fn a_barrier_must_keep_its_place_in_machine_code() {
    let code = asm::assemble("barrier; call map_lookup_elem; barrier; exit", &mut |_| 0);
    let (lfence, call) = (&[0x0f, 0xae, 0xe8][..], |at: i32| {
        [&[0xe8][..], &(-4 - at).to_le_bytes()].concat()
    });
    let verdict = |parts: &[&[u8]]| check_jit(&code, &[(4096, &parts.concat())], 4096);
    assert_eq!(verdict(&[lfence, &call(3), lfence]), Ok(()));
    assert_eq!(verdict(&[lfence, &call(3)]), Err(2));
    assert_eq!(verdict(&[lfence, lfence, &call(6)]), Err(1));
}

#[test]
fn the_bounds_hold() {
    let gate = "r1 = 0; if r1 == 0 goto end;";
    let twice = program(&format!("{gate} {gate} r0 = u8[r8+0]"), true);
    assert_eq!(
        faults(
            &twice,
            Bounds {
                depth: 1,
                ..Bounds::default()
            }
        ),
        []
    );
    assert_eq!(
        faults(
            &twice,
            Bounds {
                depth: 2,
                ..Bounds::default()
            }
        ),
        [Fault::ScalarDereference]
    );
    let spent = Bounds {
        budget: 0,
        ..Bounds::default()
    };
    assert_eq!(faults(&twice, spent), []);
    let once = program(&format!("{gate} r0 = u8[r8+0]"), true);
    assert_eq!(faults(&once, spent), [Fault::ScalarDereference]);
    let far = program(
        &format!("{gate} {} r0 = u8[r8+0]", "r1 += 1;".repeat(9)),
        true,
    );
    assert_eq!(
        faults(
            &far,
            Bounds {
                window: 9,
                ..Bounds::default()
            }
        ),
        []
    );
    assert_eq!(
        faults(
            &far,
            Bounds {
                window: 10,
                ..Bounds::default()
            }
        ),
        [Fault::ScalarDereference]
    );
    let endless = program(&format!("{gate} a: r1 += 1; if r1 != 0 goto a"), true);
    assert_eq!(faults(&endless, Bounds::default()), []);
}

#[test]
fn speculation_leaves_no_trace_in_the_result() {
    let body = "u64[r10-8] = 5; barrier; u64[r7+0] = 2; r1 = 0; if r1 == 0 goto a; u64[r10-8] = 9; u64[r7+0] = 9
        a: r0 = u64[r10-8]; r1 = u64[r7+0]; r0 *= r1; exit";
    let report = check(
        &program(body, false),
        &[Input::default()],
        Bounds::default(),
    )
    .unwrap();
    assert_eq!(report.returned, [Some(10)]);
    assert!(report.speculated > 0);
}

#[test]
fn a_witness_shows_the_way() {
    let program = program(&CONFUSION.replace('@', ""), true);
    let report = check(&program, &[Input::default()], Bounds::default()).unwrap();
    let witness = report.violations[0].to_string();
    assert!(
        witness.starts_with("a number used as an address at 9, on input 0"),
        "{witness}"
    );
    assert!(
        witness.contains("8: if r9 == 0 goto 10\n       is mispredicted\n    9: r0 = u8[r8+0]\n"),
        "{witness}"
    );
}

#[test]
fn what_has_no_model_is_an_error() {
    let error = |program: &Program, inputs: &[Input]| {
        check(program, inputs, Bounds::default()).unwrap_err()
    };
    let mut unknown = program("goto end; r0 = 0", true);
    unknown.code[6] = Insn::new(0xe5, 0, 0, 0, 0);
    let speculative_call = program("r1 = 0; if r1 == 0 goto end; kfunc data", true);
    for program in [
        unknown,
        speculative_call,
        program("r0 = u32[r6+20]", true),
        program("a: goto a", true),
    ] {
        assert!(matches!(
            error(&program, &[Input::default()]),
            Error::Unmodelled { .. }
        ));
    }
    assert!(matches!(
        error(&program("", true), &[]),
        Error::Unmodelled { .. }
    ));
    for body in ["r0 = u8[r7+32]", "r1 = 0; r0 = u8[r1+0]"] {
        assert!(matches!(
            error(&program(body, true), &[Input::default()]),
            Error::Architectural(_)
        ));
    }
}
