//! Loads and stores, and the objects outside the stack.

use std::collections::BTreeMap;

use crate::insn::Place;
use crate::machine::{Machine, Misprediction};
use crate::program::{Field, Input, Map, MapKind, Program};
use crate::report::{Fault, Stop};
use crate::stack::Span;
use crate::value::{Object, Tag, Value};

/// The bytes of the packet, map values and records. Only the real path changes them.
pub struct Heap {
    /// Bytes that are missing are zero.
    objects: BTreeMap<Object, Vec<u8>>,
    /// The keys of each hash map, in the order of their entries.
    pub keys: Vec<Vec<u64>>,
}

impl Heap {
    pub fn new(program: &Program, input: &Input) -> Self {
        let mut objects = BTreeMap::from([(Object::Packet, input.packet.clone())]);
        let mut keys = vec![Vec::new(); program.maps.len()];
        for (index, map) in program.maps.iter().enumerate() {
            for (position, (&key, value)) in
                input.maps.get(&map.id).into_iter().flatten().enumerate()
            {
                let entry = if map.kind == MapKind::Hash {
                    position as u32
                } else {
                    key as u32
                };
                objects.insert(
                    Object::Value {
                        map: index as u16,
                        entry,
                    },
                    value.clone(),
                );
                keys[index].push(key);
            }
        }
        Self { objects, keys }
    }

    pub fn read(&self, object: Object, start: usize, size: usize) -> u64 {
        let bytes = self
            .objects
            .get(&object)
            .and_then(|bytes| bytes.get(start..));
        bytes.map_or(0, |bytes| little_endian(&bytes[..size.min(bytes.len())]))
    }

    fn write(&mut self, object: Object, start: usize, size: usize, bits: u64) {
        let bytes = self.objects.entry(object).or_default();
        bytes.resize(bytes.len().max(start + size), 0);
        bytes[start..][..size].copy_from_slice(&bits.to_le_bytes()[..size]);
    }
}

#[inline]
pub fn little_endian(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

/// The index of the element at `offset` in an array's structure, if one starts there.
fn element(map: &Map, offset: i64, stride: u32) -> Option<u32> {
    let distance = u32::try_from(offset.checked_sub(map.header.into())?).ok()?;
    (distance % stride == 0 && distance / stride < map.allocated).then_some(distance / stride)
}

impl Machine<'_> {
    /// Makes a sum that points to an element of an array a pointer to that value alone.
    pub fn narrow(&self, sum: Value) -> Value {
        let Tag::Pointer(Object::Map(index)) = sum.tag else {
            return sum;
        };
        let map = &self.program.maps[usize::from(index)];
        if map.kind != MapKind::Array {
            return sum;
        }
        element(map, sum.offset(), map.value_size.next_multiple_of(8)).map_or(sum, |entry| {
            Value::pointer(Object::Value { map: index, entry }, 0)
        })
    }

    /// Where `size` bytes at `offset` start in an object that holds data.
    pub fn locate(&self, object: Object, offset: i64, size: u64) -> Result<usize, Fault> {
        let length = match object {
            Object::Frame(frame) => return self.stack.locate(self.cpu.frame, frame, offset, size),
            Object::Packet => self.input.packet.len() as u64,
            Object::Value { map, .. } => self.program.maps[usize::from(map)].value_size.into(),
            Object::Record { serial, size } if (self.cpu.records >> serial) & 1 == 1 => size.into(),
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
            Some((Object::Map(index), offset)) => self.map_field(index, offset, from.size)?,
            Some((object, offset)) => {
                let start = self.locate(object, offset, from.size as u64)?;
                self.read(object, start, from.size, then)?
            }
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
        let Object::Frame(frame) = object else {
            return Ok(Value::number(self.heap.read(object, start, size)));
        };
        let span = Span { frame, start, size };
        if self.may_speculate() {
            for (store, value) in self.stack.stale(span, self.bounds.stores) {
                self.speculate(Misprediction::Bypass { store }, &|machine| {
                    stale(machine, value)
                })?;
            }
        }
        Ok(self.stack.load(span))
    }

    pub fn store(&mut self, to: Place, value: Value) -> Result<(), Stop> {
        if let Some((object, offset)) = self.address(self.cpu.registers[to.base], to.off)? {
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
            _ if self.speculating() => Err(Fault::OutOfBounds.into()),
            _ => Err(self.unmodelled("this field of the context")),
        }
    }

    /// What the kernel's rewrites read of a map itself: its size, or a pointer to a per-CPU value.
    fn map_field(&self, index: u16, offset: i64, size: usize) -> Result<Value, Fault> {
        let map = &self.program.maps[usize::from(index)];
        if (offset, size) == (map.entries_at.into(), 4) {
            return Ok(Value::number(map.entries.into()));
        }
        match element(map, offset, 8).filter(|_| map.kind == MapKind::PerCpuArray && size == 8) {
            Some(entry) if entry < map.entries => {
                Ok(Value::pointer(Object::Value { map: index, entry }, 0))
            }
            // Padding holds 0, which is no user address once the CPU's offset is added.
            Some(_) => Ok(Value::number(0)),
            None => Err(Fault::OutOfBounds),
        }
    }
}
