//! Values with their provenance, and arithmetic on them.

use std::fmt;

use crate::insn::{Alu, Condition};
use crate::report::Fault;

/// Offsets from NULL stay below this, far inside the user's half of the address space.
const NEAR_NULL: u64 = 1 << 24;
/// The address of every object. Provenance tells them apart.
const BASE: u64 = 0xffff_8881_4a5b_6000;

/// What a pointer came from. Maps go by their index in the program's list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Object {
    Frame(u32),
    Context,
    Packet,
    Map(u16),
    /// All of an array's elements, which only an inlined lookup points to.
    Elements(u16),
    /// The same for the header of a hash map's element,
    Element {
        map: u16,
        entry: u32,
    },
    /// and for where that holds the pointer to a per-CPU value.
    PerCpuSlot {
        map: u16,
        entry: u32,
    },
    Value {
        map: u16,
        entry: u32,
    },
    /// A record of a ring buffer, or user memory that a routine has mapped.
    Record {
        serial: u8,
        size: u32,
    },
    /// The number that an iterator has just given, in so many bytes.
    Item(u8),
    Function {
        start: u32,
        function: u16,
    },
    /// A variable of this CPU, which an inlined helper reads.
    PerCpuVariable,
    /// Any of the kernel's own memory.
    Kernel,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Tag {
    Number,
    /// The constant 0 plus offsets: a number that may also be a failed lookup's result.
    Null,
    /// Comes from a load through NULL. That gives no data, so nothing that needs it runs.
    Absent,
    /// A word of the kernel's own memory, which may be a number or a pointer to more of that.
    Kernel,
    /// A number computed from a pointer that the program may not see.
    Secret,
    /// May be copied between registers and the stack. Any other use is this fault.
    Poison(Fault),
    Pointer(Object),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Value {
    pub bits: u64,
    pub tag: Tag,
}

impl Value {
    pub const NULL: Self = Self::tagged(Tag::Null);
    pub const ABSENT: Self = Self::tagged(Tag::Absent);
    pub const UNSET: Self = Self::tagged(Tag::Poison(Fault::UnsetRegister));

    pub const fn tagged(tag: Tag) -> Self {
        Self { bits: 0, tag }
    }

    pub fn number(bits: u64) -> Self {
        Self {
            bits,
            tag: Tag::Number,
        }
    }

    pub fn signed(number: i64) -> Self {
        Self::number(number as u64)
    }

    pub fn pointer(object: Object, offset: i64) -> Self {
        Self {
            bits: BASE.wrapping_add_signed(offset),
            tag: Tag::Pointer(object),
        }
    }

    /// A pointer's distance from the start of its object.
    pub fn offset(self) -> i64 {
        self.bits.wrapping_sub(BASE) as i64
    }

    pub fn usable(self) -> Result<Self, Fault> {
        match self.tag {
            Tag::Poison(fault) => Err(fault),
            _ => Ok(self),
        }
    }

    /// The bits, for a use that an attacker can observe.
    pub fn observe(self, perfmon: bool) -> Result<u64, Fault> {
        match self.usable()?.tag.as_number(perfmon) {
            Tag::Secret => Err(Fault::PointerLeak),
            _ => Ok(self.bits),
        }
    }

    /// The object and offset that this plus `off` addresses, or none if it is NULL.
    pub fn address(self, off: i16) -> Result<Option<(Object, i64)>, Fault> {
        match self.tag {
            Tag::Pointer(object) => Ok(Some((object, self.offset().wrapping_add(off.into())))),
            Tag::Kernel => Ok(Some((
                Object::Kernel,
                (self.bits as i64).wrapping_add(off.into()),
            ))),
            Tag::Null | Tag::Absent => Ok(None),
            Tag::Number => Err(Fault::ScalarDereference),
            Tag::Secret => Err(Fault::PointerLeak),
            Tag::Poison(fault) => Err(fault),
        }
    }
}

impl Tag {
    /// The tag of a part of such a value, or of a number computed from it.
    pub fn as_number(self, perfmon: bool) -> Self {
        match self {
            Self::Pointer(_) if !perfmon => Self::Secret,
            Self::Pointer(_) | Self::Null | Self::Kernel => Self::Number,
            other => other,
        }
    }

    /// The tag of a number made from two.
    pub fn join(self, other: Self) -> Self {
        match (self, other) {
            (poison @ Self::Poison(_), _) | (_, poison @ Self::Poison(_)) => poison,
            (Self::Absent, _) | (_, Self::Absent) => Self::Absent,
            (Self::Secret, _) | (_, Self::Secret) => Self::Secret,
            _ => Self::Number,
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tag {
            Tag::Number => write!(f, "{:#x}", self.bits),
            Tag::Pointer(object) => write!(f, "{object:?}{:+}", self.offset()),
            tag => write!(f, "{tag:?}"),
        }
    }
}

pub fn compute(
    alu: Alu,
    wide: bool,
    left: Value,
    right: Value,
    perfmon: bool,
) -> Result<Value, Fault> {
    let left = match alu {
        Alu::Mov if wide => return Ok(right),
        Alu::Mov => Value::NULL,
        _ => left.usable()?,
    };
    let bits = arithmetic(alu, wide, left.bits, right.usable()?.bits);
    let tag = match (alu, left.tag, right.tag) {
        (Alu::Add | Alu::Sub, pointer @ Tag::Pointer(_), Tag::Number | Tag::Null | Tag::Kernel)
        | (Alu::Add, Tag::Number | Tag::Null | Tag::Kernel, pointer @ Tag::Pointer(_))
        | (Alu::Add | Alu::Sub, pointer @ Tag::Kernel, Tag::Number | Tag::Null)
        | (Alu::Add, Tag::Number | Tag::Null | Tag::Kernel, pointer @ Tag::Kernel)
            if wide =>
        {
            pointer
        }
        (Alu::Sub, Tag::Pointer(one), Tag::Pointer(other)) if one == other => Tag::Number,
        (Alu::Add | Alu::Sub, Tag::Null, Tag::Number | Tag::Null)
        | (Alu::Add, Tag::Number, Tag::Null)
            if wide && bits < NEAR_NULL =>
        {
            Tag::Null
        }
        (_, left, right) => left.as_number(perfmon).join(right.as_number(perfmon)),
    };
    if tag == Tag::Secret {
        return Err(Fault::PointerLeak);
    }
    Ok(Value { bits, tag })
}

fn arithmetic(alu: Alu, wide: bool, left: u64, right: u64) -> u64 {
    let (mask, shift) = if wide {
        (u64::MAX, right & 63)
    } else {
        (u32::MAX.into(), right & 31)
    };
    let (left, right) = (left & mask, right & mask);
    mask & match alu {
        Alu::Add => left.wrapping_add(right),
        Alu::Sub => left.wrapping_sub(right),
        Alu::Mul => left.wrapping_mul(right),
        Alu::Div => left.checked_div(right).unwrap_or(0),
        Alu::Mod => left.checked_rem(right).unwrap_or(left),
        Alu::Or => left | right,
        Alu::And => left & right,
        Alu::Xor => left ^ right,
        Alu::Lsh => left << shift,
        Alu::Rsh => left >> shift,
        Alu::Arsh => (extend(wide, left) >> shift) as u64,
        Alu::Mov => right,
        Alu::SignedDiv if right == 0 => 0,
        Alu::SignedMod if right == 0 => left,
        Alu::SignedDiv => extend(wide, left).wrapping_div(extend(wide, right)) as u64,
        Alu::SignedMod => extend(wide, left).wrapping_rem(extend(wide, right)) as u64,
    }
}

/// Extends the sign of the low `bits` bits of a value.
pub fn sign_extend(value: Value, bits: u32, perfmon: bool) -> Result<Value, Fault> {
    let by = Value::number((64 - bits).into());
    compute(
        Alu::Arsh,
        true,
        compute(Alu::Lsh, true, value, by, perfmon)?,
        by,
        perfmon,
    )
}

fn extend(wide: bool, bits: u64) -> i64 {
    if wide {
        bits as i64
    } else {
        (bits as i32).into()
    }
}

/// Whether a branch is taken.
pub fn compare(
    condition: Condition,
    wide: bool,
    left: Value,
    right: Value,
    perfmon: bool,
) -> Result<bool, Fault> {
    // These two tests tell nothing about where an object lies.
    let harmless = wide
        && match (left.usable()?.tag, right.usable()?.tag) {
            (Tag::Pointer(one), Tag::Pointer(other)) => one == other && condition != Condition::Set,
            (Tag::Pointer(_), Tag::Number | Tag::Null) => {
                right.bits == 0 && matches!(condition, Condition::Eq | Condition::Ne)
            }
            _ => false,
        };
    let left = extend(wide, left.observe(perfmon || harmless)?);
    let right = extend(wide, right.observe(perfmon || harmless)?);
    // Sign extension keeps the unsigned order too.
    let unsigned = (left as u64).cmp(&(right as u64));
    Ok(match condition {
        Condition::Eq => left == right,
        Condition::Ne => left != right,
        Condition::Set => left & right != 0,
        Condition::Gt => unsigned.is_gt(),
        Condition::Ge => unsigned.is_ge(),
        Condition::Lt => unsigned.is_lt(),
        Condition::Le => unsigned.is_le(),
        Condition::Sgt => left > right,
        Condition::Sge => left >= right,
        Condition::Slt => left < right,
        Condition::Sle => left <= right,
    })
}
