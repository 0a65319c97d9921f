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

    /// Decodes one instruction from its eight bytes, read as a little-endian number.
    pub const fn from_bits(bits: u64) -> Self {
        let [code, regs, low, high, imm @ ..] = bits.to_le_bytes();
        Self {
            code,
            regs,
            off: i16::from_le_bytes([low, high]),
            imm: i32::from_le_bytes(imm),
        }
    }

    /// The inverse of [`Insn::from_bits`].
    pub const fn to_bits(self) -> u64 {
        let ([low, high], [a, b, c, d]) = (self.off.to_le_bytes(), self.imm.to_le_bytes());
        u64::from_le_bytes([self.code, self.regs, low, high, a, b, c, d])
    }

    /// The destination register.
    pub const fn dst(self) -> u8 {
        self.regs & 15
    }

    /// The source register.
    pub const fn src(self) -> u8 {
        self.regs >> 4
    }

    /// Replaces the source register.
    pub const fn set_src(&mut self, src: u8) {
        self.regs = (src << 4) | self.dst();
    }

    /// Whether this calls another function of the same program.
    pub const fn is_local_call(self) -> bool {
        self.code == Self::CALL && self.src() == 1
    }
}
