//! Loads and stores, and the objects outside the stack.

use crate::insn::Place;
use crate::machine::{Machine, Misprediction};
use crate::program::{Field, MapKind, OtherFields};
use crate::report::{Fault, Stop};
use crate::stack::Span;
use crate::value::{Object, Tag, Value};

/// The most of the kernel's memory that a helper is given to read or write.
const KERNEL_BYTES: u64 = 1 << 16;

/// The verifier lets no path read stack that it may not use. Only the kernel's own rewrites save
/// and restore registers that hold nothing.
fn readable(value: Value) -> Result<Value, Fault> {
    match value.tag {
        Tag::Poison(fault) if fault != Fault::UnsetRegister => Err(fault),
        Tag::Secret => Err(Fault::PointerLeak),
        _ => Ok(value),
    }
}

impl Machine<'_> {
    /// Where `size` bytes at `offset` start in an object that holds data.
    pub fn locate(&self, object: Object, offset: i64, size: u64) -> Result<usize, Fault> {
        let length = match object {
            Object::Frame(frame) => return self.stack.locate(self.cpu.frame, frame, offset, size),
            Object::Packet => self.input.packet.len() as u64,
            Object::Value { map, .. } => self.program.maps[usize::from(map)].value_size.into(),
            Object::Record { serial, size } if (self.cpu.records >> serial) & 1 == 1 => size.into(),
            Object::Item(size) => size.into(),
            Object::Kernel if size <= KERNEL_BYTES => return Ok(offset as u32 as usize),
            Object::Context => match self.program.other_fields {
                OtherFields::Memory(size) => size.into(),
                OtherFields::Kernel => KERNEL_BYTES,
                OtherFields::None => return Err(Fault::OutOfBounds),
            },
            _ => return Err(Fault::OutOfBounds),
        };
        match u64::try_from(offset) {
            Ok(start) if start.saturating_add(size) <= length => Ok(start as usize),
            _ => Err(Fault::OutOfBounds),
        }
    }

    /// Runs a load: `then` gets its value, and before that each stale value on a path of its own.
    pub fn load(
        &mut self,
        from: Place,
        then: &dyn Fn(&mut Self, Value) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        let value = match self.address(self.cpu.registers[from.base], from.off)? {
            None => Value::ABSENT,
            Some((Object::Context, offset)) => self.field(offset, from.size)?,
            Some((Object::Kernel, address)) => self.kernel_bytes(address, from.size),
            // The verifier knows that the number of the CPU is small.
            Some((Object::PerCpuVariable, _)) if from.size < 8 => Value::number(0),
            Some((Object::PerCpuVariable, _)) => self.kernel_word(0),
            Some((object, offset)) => match self.map_field(object, offset, from.size) {
                Some(value) => value,
                None => {
                    let start = self.locate(object, offset, from.size as u64)?;
                    self.read(object, start, from.size, then)?
                }
            },
        };
        then(self, value)
    }

    /// Reads up to 8 bytes that were located, and gives each stale value to `stale` on a
    /// speculative path.
    pub fn read(
        &mut self,
        object: Object,
        start: usize,
        size: usize,
        stale: &dyn Fn(&mut Self, Value) -> Result<(), Stop>,
    ) -> Result<Value, Stop> {
        let frame = match object {
            Object::Frame(frame) => frame,
            Object::Item(_) => {
                let bits = self.cpu.item.checked_shr(8 * start as u32).unwrap_or(0);
                return Ok(Value::number(bits & (u64::MAX >> (64 - 8 * size))));
            }
            _ => return Ok(Value::number(self.heap.read(object, start, size))),
        };
        let span = Span { frame, start, size };
        if self.may_speculate() {
            for (store, value) in self.stack.stale(span, self.bounds.stores) {
                self.speculate(Misprediction::Bypass { store }, &|machine| {
                    stale(machine, readable(value)?)
                })?;
            }
        }
        Ok(readable(self.stack.load(span))?)
    }

    pub fn store(&mut self, to: Place, value: Value) -> Result<(), Stop> {
        if let Some((object, offset)) = self.address(self.cpu.registers[to.base], to.off)? {
            if self.is_kernels(object, to.size) {
                value.observe(self.program.perfmon)?;
                return Ok(());
            }
            let start = self.locate(object, offset, to.size as u64)?;
            self.write(object, start, to.size, value)?;
        }
        Ok(())
    }

    /// Writes up to 8 bytes that were located.
    pub fn write(
        &mut self,
        object: Object,
        start: usize,
        size: usize,
        value: Value,
    ) -> Result<(), Fault> {
        if let Object::Frame(frame) = object {
            self.stack
                .store(self.at, Span { frame, start, size }, value);
            return Ok(());
        }
        // A later load could get it back as a number.
        let bits = value.observe(self.program.perfmon)?;
        if !self.speculating() {
            self.heap.write(object, start, size, bits);
            self.forget_states();
        }
        Ok(())
    }

    /// As [`Value::address`], but only a speculative path may use NULL.
    pub fn address(&self, base: Value, off: i16) -> Result<Option<(Object, i64)>, Fault> {
        match base.address(off)? {
            None if !self.speculating() => Err(Fault::ScalarDereference),
            address => Ok(address),
        }
    }

    fn field(&self, offset: i64, size: usize) -> Result<Value, Stop> {
        let length = self.input.packet.len() as i64;
        match (self.program.context.get(&offset), size) {
            (Some(Field::Data), 8) => Ok(Value::pointer(Object::Packet, 0)),
            (Some(Field::DataEnd), 8) => Ok(Value::pointer(Object::Packet, length)),
            (Some(Field::Length), 4) => Ok(Value::signed(length)),
            (Some(Field::Protocol), 2) => {
                let bytes = self.input.packet.get(12..14).unwrap_or_default();
                Ok(Value::number(crate::heap::little_endian(bytes)))
            }
            _ => match self.program.other_fields {
                OtherFields::Kernel => Ok(self.kernel_bytes(offset, size)),
                OtherFields::Memory(_) => {
                    let start = self.locate(Object::Context, offset, size as u64)?;
                    Ok(Value::number(self.heap.read(Object::Context, start, size)))
                }
                OtherFields::None if self.speculating() => Err(Fault::OutOfBounds.into()),
                OtherFields::None => Err(self.unmodelled("this field of the context")),
            },
        }
    }

    /// A word of the kernel's own memory.
    pub fn kernel_word(&self, address: i64) -> Value {
        Value {
            bits: self
                .heap
                .read(Object::Kernel, address as u32 as usize & !7, 8),
            tag: Tag::Kernel,
        }
    }

    /// Part of such a word is a number.
    fn kernel_bytes(&self, address: i64, size: usize) -> Value {
        match size {
            8 => self.kernel_word(address),
            _ => Value::number(
                self.heap
                    .read(Object::Kernel, address as u32 as usize, size),
            ),
        }
    }

    /// Whether a store there changes nothing that the checker keeps.
    fn is_kernels(&self, object: Object, size: usize) -> bool {
        match object {
            Object::Kernel => true,
            Object::Context => self.program.other_fields == OtherFields::Kernel,
            Object::Element { map, .. } => {
                size == 1 && self.described(map).kind == MapKind::LruHash
            }
            _ => false,
        }
    }
}
