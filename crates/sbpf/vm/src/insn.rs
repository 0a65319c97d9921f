//! One BPF instruction, as RFC 9669 encodes it for a little-endian machine.

/// Eight bytes of a program. A 64-bit immediate takes two.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Insn {
    /// The opcode.
    pub code: u8,
    /// The source register in the upper four bits, and the destination in the lower.
    pub regs: u8,
    /// The offset.
    pub off: i16,
    /// The immediate.
    pub imm: i32,
}

impl Insn {
    /// The opcode of a call.
    pub const CALL: u8 = 0x85;
    /// The opcode of a return.
    pub const EXIT: u8 = 0x95;
    /// The opcode of a 64-bit immediate.
    pub const LOAD_WIDE: u8 = 0x18;

    /// Makes an instruction from its fields.
    pub const fn new(code: u8, dst: u8, src: u8, off: i16, imm: i32) -> Self {
        Self {
            code,
            regs: (src << 4) | dst,
            off,
            imm,
        }
    }

    /// Decodes whole instructions, or returns `None` if bytes are left over.
    pub fn decode(bytes: &[u8]) -> Option<Vec<Self>> {
        let chunks = bytes.chunks_exact(8);
        let whole = chunks.remainder().is_empty();
        let insn = |b: &[u8]| Self {
            code: b[0],
            regs: b[1],
            off: i16::from_le_bytes([b[2], b[3]]),
            imm: i32::from_le_bytes([b[4], b[5], b[6], b[7]]),
        };
        whole.then(|| chunks.map(insn).collect())
    }

    /// The destination register.
    pub const fn dst(self) -> u8 {
        self.regs & 15
    }

    /// The source register.
    pub const fn src(self) -> u8 {
        self.regs >> 4
    }

    /// Whether this calls another function of the same program.
    pub const fn is_local_call(self) -> bool {
        self.code == Self::CALL && self.src() == 1
    }
}
