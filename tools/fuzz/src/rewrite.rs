//! Call-site rewriting: each instruction in a trampoline must mean what it did in the program,
//! to Intel's processors and to AMD's.

use iced_x86::{Decoder, DecoderOptions, Instruction, OpKind};

use crate::input::Input;
use crate::trampoline::{AFTER, JUMP_LEN, SLOT, assemble, movable};

const ENTRY: usize = 0x7000_1234_5678;

/// The instruction at `address`, in code that starts at `base`.
fn decode(code: &[u8], base: usize, address: usize, vendor: u32) -> Instruction {
    Decoder::with_ip(64, &code[address - base..], address as u64, vendor).decode()
}

fn assert_same(old: &Instruction, new: &Instruction) {
    if old.op0_kind() == OpKind::NearBranch64 {
        assert_eq!(old.mnemonic(), new.mnemonic());
        assert_eq!(old.near_branch_target(), new.near_branch_target());
    } else {
        // The decoder has made an address from rip absolute, and equality ignores the position.
        assert_eq!(old, new);
    }
}

/// The input is a site's address, its distance from the trampoline, and the code behind it.
pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let site = (limen_protocol::size(input.word()) % (1 << 47)).max(4096);
    let Some(base) = site.checked_add_signed(i32::from_le_bytes(input.take()) as isize) else {
        return false;
    };
    let (base, following) = (
        base & !(SLOT - 1),
        &input.0[..input.0.len().min(JUMP_LEN + 13)],
    );
    let moved = movable(site, following);
    let Some((code, places)) = assemble(site, &moved, base, ENTRY) else {
        return false;
    };
    assert!(code.len() == SLOT && code.ends_with(&ENTRY.to_le_bytes()));
    assert_eq!(places.len(), moved.len() + 1);

    for vendor in [DecoderOptions::NONE, DecoderOptions::AMD] {
        let (mut from, mut to) = (site + 2, base + AFTER);
        for &place in &places[..moved.len()] {
            assert_eq!(place, (from, to));
            let old = decode(following, site + 2, from, vendor);
            let new = decode(&code, base, to, vendor);
            assert_same(&old, &new);
            (from, to) = (from + old.len(), to + new.len());
        }
        assert_eq!(places.last(), Some(&(from, to)));
        let back = decode(&code, base, to, vendor);
        assert!(back.is_jmp_near() && back.near_branch_target() == from as u64);
    }
    !moved.is_empty()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let codes: [&[u8]; 5] = [
        b"\x48\x3d\x00\xf0\xff\xff",                 // cmp rax, -4096
        b"\xc3\x66\x90",                             // ret; nop
        b"\x85\xc0\x78\x10",                         // test eax, eax; js
        b"\xc7\x05\x10\x00\x00\x00\x01\x00\x00\x00", // mov [rip + 16], 1
        b"\x5b\xe9\x00\x10\x00\x00",                 // pop rbx; jmp
    ];
    let (site, distance) = (0x7f00_0000_1000_u64, 0x1006_0000_i32);
    let seed = |code| [&site.to_le_bytes()[..], &distance.to_le_bytes(), code].concat();
    codes.map(seed).into()
}
