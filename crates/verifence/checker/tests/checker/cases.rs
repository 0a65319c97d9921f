//! What users run into, and a case for each reason that a barrier can have.

use limen_checker::insn::BARRIER;
use limen_checker::{Bounds, Input};

use crate::kernel::{Kind, Loader};
use crate::subject::{Loaded, Subject, must, position};

/// `enum bpf_nospec_reason`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reason {
    Path = 0x101,
    Packet = 0x102,
    Null = 0x103,
    Masked = 0x104,
    PointerAlu = 0x105,
    Argument = 0x106,
    Array = 0x107,
    Limit = 0x108,
    Store = 0x201,
    Load = 0x202,
    Loop = 0x203,
}

/// A program that has loaded with the flag and with `CAP_BPF` and `CAP_NET_ADMIN` alone, passed
/// the checker both ways, and given the results of its undefended form.
pub struct Case {
    pub subject: Subject,
    pub inputs: Vec<Input>,
    pub defended: Vec<Loaded>,
}

/// R6 is the context, R7 points to `data`, and R8 and R9 are inputs. The label `end` returns R8.
/// Functions follow `---`.
pub fn wrap(body: &str) -> String {
    let (body, functions) = body.split_once("---").unwrap_or((body, ""));
    format!(
        "r6 = r1; r7 = value data; r8 = u64[r7+0]; r9 = u64[r7+8]\n{body}\nend: r0 = r8; exit\n{functions}"
    )
}

impl Case {
    pub fn new(body: &str) -> Self {
        Self::of(Subject::new(Kind::Xdp, &wrap(body)), 32)
    }

    /// For a real path of thousands of branches, which allows few guesses at each.
    pub fn long(body: &str) -> Self {
        let mut subject = Subject::new(Kind::Xdp, &wrap(body));
        subject.bounds = Bounds {
            depth: 1,
            window: 32,
            ..subject.bounds
        };
        Self::of(subject, 2)
    }

    pub fn of(subject: Subject, inputs: usize) -> Self {
        let inputs = subject.inputs(1, inputs);
        Self::on(subject, inputs)
    }

    fn on(subject: Subject, inputs: Vec<Input>) -> Self {
        let defended = must(subject.defend(&[Loader::Flag, Loader::Network], &inputs));
        Self {
            subject,
            inputs,
            defended,
        }
    }

    /// Linux's own defences refuse it with this message.
    #[track_caller]
    pub fn was_refused(&self, message: &str) -> &Self {
        let log = self
            .subject
            .load(Loader::Classic)
            .err()
            .expect("it loads without VeriFence");
        assert!(log.contains(message), "{log}");
        self
    }

    /// The checker fails its undefended form.
    #[track_caller]
    pub fn is_hazardous(&self) -> &Self {
        assert!(must(self.subject.load(Loader::Undefended)).fails_without(&[], &self.inputs));
        self
    }

    /// A barrier with this reason stands right before the statement, and names the instruction
    /// that it is for.
    #[track_caller]
    pub fn fences(&self, statement: &str, reason: Reason) -> &Self {
        let index = position(&self.subject.code, statement) - usize::from(reason == Reason::Store);
        for loaded in &self.defended {
            let at = position(&loaded.program.code, statement);
            let before = loaded.program.code[at - 1];
            let found = (before.code, before.off, usize::try_from(before.imm));
            assert!(
                found == (BARRIER, reason as i16, Ok(index)),
                "{}",
                loaded.blame(format!("no {reason:?} before {at}"))
            );
        }
        self
    }

    /// A real path runs the statement, and no barrier stands right before it.
    #[track_caller]
    pub fn spares(&self, statement: &str) -> &Self {
        for loaded in &self.defended {
            let at = position(&loaded.program.code, statement);
            assert!(
                loaded.program.code[at - 1].code != BARRIER,
                "{}",
                loaded.blame(format!("a barrier before {at}"))
            );
            assert!(
                loaded.reached(&self.inputs)[at],
                "no input reaches {statement}"
            );
        }
        self
    }

    #[track_caller]
    pub fn has_barriers(&self, count: usize) -> &Self {
        for loaded in &self.defended {
            assert!(
                loaded.barriers().len() == count,
                "{}",
                loaded.blame(format!("not {count} barriers"))
            );
        }
        self
    }

    /// Without `CAP_PERFMON` it has a barrier with this reason that the checker cannot do without.
    #[track_caller]
    pub fn needs(&self, reason: Reason) -> &Self {
        let loaded = &self.defended[1];
        let needed = |&(at, why): &(usize, i16)| {
            why == reason as i16 && loaded.fails_without(&[at], &self.inputs)
        };
        assert!(
            loaded.barriers().iter().any(needed),
            "{}",
            loaded.blame(format!("no needed barrier for {reason:?}"))
        );
        self
    }
}

fn packet_at_a_variable_offset(kind: Kind, data: u32) {
    let body = format!(
        "
        r2 = u32[r6+{data}]; r3 = u32[r6+{}]; r8 = 2
        r4 = r2; r4 += 15; if r4 > r3 goto end
        r5 = u8[r2+14]; r5 &= 15; r5 <<= 2; r2 += r5    # past the IP header
        r4 = r2; r4 += 18; if r4 > r3 goto end
        r1 = u8[r2+17]; if r1 & 1 goto end
        r8 = 1",
        data + 4
    );
    let case = Case::of(Subject::new(kind, &wrap(&body)), 32);
    case.was_refused("pointer with unsupported alu operation")
        .is_hazardous();
    case.fences("r1 = u8[r2+17]", Reason::Packet)
        .spares("r8 = 1")
        .needs(Reason::Packet);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_figure_2_has_a_barrier_in_block_b_and_none_in_block_c() {
    let case = Case::new(
        "
        r9 &= 1; r2 = r8; if r9 == 0 goto a; r2 = r7    # I: reg = is_ptr ? public_ptr : scalar
        a: if r9 == 0 goto c
        r3 = u8[r2+16]; r7 += r3; r8 = u8[r7+0]; goto end    # B: covert_channel[*reg]
        c: r8 = 12345",
    );
    case.is_hazardous()
        .fences("r3 = u8[r2+16]", Reason::Path)
        .spares("r8 = 12345");
    case.has_barriers(1).needs(Reason::Path);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_xdp_filter_with_a_variable_offset() {
    packet_at_a_variable_offset(Kind::Xdp, 0);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_tc_filter_with_a_variable_offset() {
    packet_at_a_variable_offset(Kind::Tc, 76);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_walk_over_tcp_options() {
    let subject = Subject::new(
        Kind::Xdp,
        &wrap(
            "
        r2 = u32[r6+0]; r3 = u32[r6+4]; r2 += 14; r8 = 0; r9 = 0
        next: r4 = r2; r4 += 4; if r4 > r3 goto end
        r1 = u8[r2+0]; if r1 == 0 goto end    # the end of the list
        r5 = 1; if r1 == 1 goto skip          # padding
        if r1 == 2 goto size
        r5 = u8[r2+1]; if r5 < 2 goto end; if r5 > 40 goto end
        skip: r2 += r5; r9 += 1; if r9 < 6 goto next
        goto end
        size: r8 = u16[r2+2]",
        ),
    );
    let mut inputs = subject.inputs(1, 24);
    let options = [1, 1, 4, 2, 8, 10, 0, 0, 0, 0, 0, 0, 0, 0, 2, 4, 0xb4, 0x05];
    inputs[0].packet.splice(14.., options);
    let case = Case::on(subject, inputs);
    case.was_refused("pointer with unsupported alu operation")
        .is_hazardous();
    for loaded in &case.defended {
        let before = position(&loaded.program.code, "r1 = u8[r2+0]") - 1;
        assert_eq!(loaded.program.code[before].code, BARRIER);
        assert!(loaded.fails_without(&[before], &case.inputs));
    }
    assert_eq!(
        case.subject
            .run(&case.defended[1], &case.inputs[0])
            .returned,
        1460
    );
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_byte_loop_over_a_stack_array() {
    let case = Case::new(
        "
        r1 = 0
        again: r2 = r10; r2 += -16; r2 += r1; u8[r2+0] = 0; r1 += 1; if r1 < 16 goto again
        r8 = u64[r10-8]",
    );
    case.was_refused("from different maps, paths or scalars")
        .is_hazardous();
    case.spares("r1 += 1");
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_histogram_slot_with_different_bounds() {
    let case = Case::new(
        "
        r2 = value out
        if r9 & 1 goto wide
        if r8 > 1 goto end; goto count
        wide: if r8 > 4 goto end
        count: r8 <<= 3; r2 += r8; r1 = u64[r2+0]; r1 += 1; u64[r2+0] = r1",
    );
    case.was_refused("from different maps, paths or scalars")
        .is_hazardous();
    case.spares("r1 = u64[r2+0]").has_barriers(0);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_header_length_indexes_a_stack_buffer() {
    let case = Case::new(
        "
        u64[r10-32] = r8; u64[r10-24] = r9; u64[r10-16] = r8; u64[r10-8] = r9
        r1 = r6; r2 = 0; r3 = r10; r3 += -32; r4 = 14; call xdp_load_bytes
        r1 = u8[r10-32]; r1 &= 15; r1 <<= 2; if r1 > 28 goto end
        r2 = r10; r2 += -32; r2 += r1; r8 = u8[r2+3]",
    );
    case.was_refused("variable stack access prohibited")
        .is_hazardous();
    case.spares("r8 = u8[r2+3]");
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_branch_heavy_profiler() {
    // No real path has a branch that the verifier must come back to.
    let tests = (0..16)
        .map(|bit| {
            format!(
                "if r1 & {} goto l{bit}; r8 += {bit}; l{bit}:\n",
                1 << (bit % 10)
            )
        })
        .collect::<Vec<_>>()
        .concat();
    let body = format!("r1 = 0; frame: {tests} r1 += 1; if r1 < 520 goto frame");
    Case::long(&body).was_refused("jumps is too complex");
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_barrier_of_an_inlined_loop_stands_before_it() {
    // After a misprediction, the callback would get a number for its pointer.
    let case = Case::new(
        "
        r9 &= 1; r3 = r8; u64[r10-8] = r8; r8 = u64[r10-8]; if r9 == 0 goto a; r3 = r10; r3 += -8
        a: r1 = 3; r2 = function step; r4 = 0; if r9 == 0 goto end
        call loop; r0 = u64[r10-8]; r8 += r0
        ---
        step: r0 = u64[r2+0]; r0 += r1; u64[r2+0] = r0; r0 = 0; exit",
    );
    // The loop keeps R6 to R8 on the stack, and that takes a barrier too.
    case.is_hazardous().needs(Reason::Store);
    for loaded in &case.defended {
        let code = &loaded.program.code;
        let start = code
            .iter()
            .position(|insn| (insn.code, insn.imm) == (0xb5, 1 << 23))
            .unwrap();
        assert!(
            code[start - 1].code == BARRIER,
            "{}",
            loaded.blame("no barrier before the loop")
        );
    }
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_loop_callback_runs_once_too_often() {
    // The one real pass leaves a number where a second would look for its pointer.
    let case = Case::new(
        "
        u64[r10-8] = r7; u64[r10-16] = r9; r1 = 1; r2 = function step; r3 = r10; r3 += -16; r4 = 0
        call loop; r8 = r0
        ---
        step: r3 = u64[r2+8]; r3 = u64[r3+16]; u64[r2+8] = r3; r0 = 0; exit",
    );
    case.is_hazardous().fences("r3 = u64[r3+16]", Reason::Path);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_speculation_goes_on_into_a_function_that_stores_for_its_caller() {
    let case = Case::new(
        "
        r9 &= 1; r2 = r8; if r9 == 0 goto a; r2 = r7
        a: if r9 == 0 goto end; r1 = r10; r1 += -8; call put; r2 = u64[r10-8]; r8 = u64[r2+24]
        ---
        put: r0 = u64[r2+16]; u64[r1+0] = r2; exit",
    );
    case.is_hazardous()
        .fences("r0 = u64[r2+16]", Reason::Path)
        .needs(Reason::Path);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_failed_speculative_path_leaves_no_mark() {
    // Linux follows the wrong side of `r1 == 0` first. It uses the context, and then fails.
    let case = Case::new(
        "
        r2 = r7; r1 = 1; if r9 & 1 goto join; r2 = r6; r1 = 0
        join: if r1 == 0 goto end
        r3 = u32[r2+12]; r8 = u64[r2+200]; r8 += r3",
    );
    case.was_refused("same insn cannot be used with different pointers")
        .is_hazardous();
    case.fences("r3 = u32[r2+12]", Reason::Path).has_barriers(1);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_one_barrier_serves_a_run_of_stores() {
    let case = Case::new(
        "
        u64[r10-8] = r7; u64[r10-16] = r8; u64[r10-24] = r9; u64[r10-32] = 0; u64[r10-40] = r6
        r2 = u64[r10-8]; r8 = u64[r2+16]; r3 = u64[r10-24]; r8 += r3",
    );
    case.is_hazardous()
        .fences("r2 = u64[r10-8]", Reason::Load)
        .has_barriers(1)
        .needs(Reason::Load);
    assert_eq!(must(case.subject.load(Loader::Classic)).barriers().len(), 5);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_stores_are_settled_before_a_loop() {
    let case = Case::new(
        "
        u64[r10-8] = r7; r1 = 0
        again: r2 = u64[r10-8]; r2 = u64[r2+16]; r8 += r2; r1 += 1; if r1 < 4 goto again",
    );
    case.is_hazardous()
        .has_barriers(1)
        .spares("r2 = u64[r10-8]")
        .needs(Reason::Loop);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_store_into_the_callers_frame() {
    let case = Case::new(
        "
        r1 = r10; r1 += -8; r2 = r7; call put; r2 = u64[r10-8]; r8 = u64[r2+16]
        ---
        put: u64[r1+0] = r2; r0 = 77; exit",
    );
    case.is_hazardous().fences("r0 = 77", Reason::Store);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_pointer_mispredicted_to_be_null() {
    let case = Case::new(
        "
        u32[r10-4] = r8; r2 = r10; r2 += -4; r1 = map even; call map_lookup_elem
        if r0 != 0 goto end; u64[r7+16] = r0",
    );
    case.needs(Reason::Null);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_mask_lets_through_an_offset_of_no_real_path() {
    let case = Case::new("if r8 < 4 goto end; if r8 > 20 goto end; r7 += r8; r8 = u8[r7-4]");
    case.is_hazardous()
        .fences("r8 = u8[r7-4]", Reason::Masked)
        .needs(Reason::Masked);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_size_of_a_helpers_buffer() {
    let case = Case::new(
        "if r8 > 40 goto end; r1 = map ring; r2 = value out; r3 = r8; r4 = 0; call ringbuf_output",
    );
    case.is_hazardous().has_barriers(1).needs(Reason::Argument);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_arrays_that_root_made() {
    for (map, barriers) in [("array", 1), ("percpu", 1), ("called", 2)] {
        // One barrier settles the store of the key.
        let case = Case::new(&format!(
            "
            u32[r10-4] = r8; r2 = r10; r2 += -4; r1 = map {map}; call map_lookup_elem
            if r0 == 0 goto end; r8 = u64[r0+16]"
        ));
        case.has_barriers(barriers);
        assert!(
            must(case.subject.load(Loader::Classic)).fails_without(&[], &case.inputs),
            "{map}"
        );
        if map == "called" {
            case.needs(Reason::Array);
        }
    }
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_arrays_that_the_loader_made() {
    for map in ["array", "percpu", "called"] {
        let text = wrap(&format!(
            "
            u32[r10-4] = r8; r2 = r10; r2 += -4; r1 = map {map}; call map_lookup_elem
            if r0 == 0 goto end; r8 = u64[r0+16]"
        ));
        Case::of(Subject::with_maps_by(Loader::Network, Kind::Xdp, &text), 32).is_hazardous();
    }
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_hash_lookup() {
    let case = Case::new(
        "
        u32[r10-4] = r8; r2 = r10; r2 += -4; r1 = map hash; call map_lookup_elem
        if r0 == 0 goto end; r8 = u64[r0+0]",
    );
    case.is_hazardous().spares("r8 = u64[r0+0]");
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_hash_lookup_that_is_not_inlined() {
    let case = Case::new(
        "
        u32[r10-4] = r8; r2 = r10; r2 += -4; r1 = map hash; if r9 & 1 goto a; r1 = map even
        a: call map_lookup_elem; if r0 == 0 goto end; r8 = u64[r0+0]",
    );
    for loaded in &case.defended {
        let code = &loaded.program.code;
        let after = code[code.iter().position(|insn| insn.code == 0x85).unwrap() + 1];
        assert_eq!((after.code, after.off), (BARRIER, Reason::Array as i16));
    }
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_more_speculative_paths_than_the_budget_allows() {
    // R0 leaves `out` if either of the first branches is mispredicted, and is used much later.
    // The branches between mix the types of four registers, so that few paths are alike.
    let mix = |n| {
        let register = 2 + n % 4;
        format!("r{register} = r7; if r9 == 0 goto l{n}; r{register} = r6; l{n}:\n")
    };
    let case = Case::new(&format!(
        "
        r9 &= 1; r0 = r7; if r9 == 0 goto a; r0 = value out
        a: if r9 != 0 goto b; r0 += 200
        b: {}
        r8 = u8[r0+0]; u64[r10-8] = r2; u64[r10-16] = r3; u64[r10-24] = r4; u64[r10-32] = r5",
        (0..12).map(mix).collect::<String>()
    ));
    case.is_hazardous();
    let loaded = &case.defended[1];
    let limits = loaded
        .barriers()
        .into_iter()
        .filter(|barrier| barrier.1 == Reason::Limit as i16);
    let limits: Vec<_> = limits.map(|barrier| barrier.0).collect();
    assert!(
        loaded.fails_without(&limits, &case.inputs),
        "{}",
        loaded.blame("no needed barrier for Limit")
    );
}
