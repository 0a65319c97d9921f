//! What helpers demand of their arguments, and what they give back.

use crate::machine::{Machine, Misprediction};
use crate::program::{Helper, MapKind};
use crate::report::{Fault, Stop};
use crate::value::{Object, Tag, Value};

const E2BIG: i64 = 7;
const EAGAIN: i64 = 11;
const EFAULT: i64 = 14;
const EINVAL: i64 = 22;

/// A helper's memory argument, located.
#[derive(Clone, Copy)]
struct Buffer {
    object: Object,
    start: usize,
    size: usize,
}

impl Buffer {
    /// Its pieces of up to 8 bytes, each as a distance from the start and a size.
    fn pieces(self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.size)
            .step_by(8)
            .map(move |done| (done, (self.size - done).min(8)))
    }
}

impl Machine<'_> {
    pub fn call_helper(&mut self, imm: i32) -> Result<(), Stop> {
        let helper = self.program.helpers.get(&imm);
        let result = match *helper.ok_or_else(|| self.unmodelled("this helper"))? {
            Helper::Lookup(kind) => return self.lookup(kind, false),
            Helper::LookupElement => return self.lookup(Some(MapKind::Hash), true),
            Helper::Update(kind) => self.update(kind)?,
            Helper::TailCall => self.tail_call()?,
            Helper::Reserve => self.reserve()?,
            Helper::Release => self.release()?,
            Helper::Output => self.output()?,
            Helper::LoadSkbBytes => self.load_bytes(true)?,
            Helper::LoadXdpBytes => self.load_bytes(false)?,
            Helper::Random => Value::number(self.input.random.into()),
        };
        self.cpu.return_with(result);
        Ok(())
    }

    fn scalar(&self, register: usize) -> Result<u64, Fault> {
        self.cpu.registers[register].observe(self.program.perfmon)
    }

    /// The object that an argument points to the start of, or none if it is NULL.
    fn handle(&self, register: usize) -> Result<Option<Object>, Fault> {
        match self.address(self.cpu.registers[register], 0)? {
            Some((_, offset)) if offset != 0 => Err(Fault::WrongArgument),
            address => Ok(address.map(|(object, _)| object)),
        }
    }

    fn context(&self) -> Result<(), Fault> {
        match self.handle(1)? {
            None | Some(Object::Context) => Ok(()),
            Some(_) => Err(Fault::WrongArgument),
        }
    }

    fn map(&self, register: usize, kinds: &[MapKind]) -> Result<u16, Fault> {
        match self.handle(register)? {
            Some(Object::Map(map)) if kinds.contains(&self.program.maps[usize::from(map)].kind) => {
                Ok(map)
            }
            _ => Err(Fault::WrongArgument),
        }
    }

    /// The map in R1, for a function that serves `kind` or any.
    fn keyed_map(&self, kind: Option<MapKind>) -> Result<u16, Fault> {
        match kind {
            Some(kind) => self.map(1, &[kind]),
            None => self.map(1, &[MapKind::Array, MapKind::PerCpuArray, MapKind::Hash]),
        }
    }

    fn buffer(&self, register: usize, size: u64) -> Result<Option<Buffer>, Fault> {
        let Some((object, offset)) = self.address(self.cpu.registers[register], 0)? else {
            return Ok(None);
        };
        let start = self.locate(object, offset, size)?;
        Ok(Some(Buffer {
            object,
            start,
            size: size as usize,
        }))
    }

    /// Reads an argument's memory in pieces. The helper may branch on any, stale ones too.
    fn consume(&mut self, register: usize, size: u64) -> Result<Vec<u64>, Stop> {
        let Some(buffer) = self.buffer(register, size)? else {
            return Ok(Vec::new());
        };
        let perfmon = self.program.perfmon;
        let stale = |machine: &mut Self, value: Value| {
            value.observe(perfmon)?;
            // Other numbers change nothing but the helper's result, which no path trusts.
            machine.end_path();
            Ok(())
        };
        let read = |(done, size)| {
            Ok(self
                .read(buffer.object, buffer.start + done, size, &stale)?
                .observe(perfmon)?)
        };
        buffer.pieces().map(read).collect()
    }

    fn lookup(&mut self, kind: Option<MapKind>, element: bool) -> Result<(), Stop> {
        let map = self.keyed_map(kind)?;
        let Some(key) = self.buffer(2, self.program.maps[usize::from(map)].key_size.into())? else {
            self.cpu.return_with(Value::ABSENT);
            return Ok(());
        };
        let find = |machine: &mut Self, key| machine.find(map, key, element);
        let key = self.read(key.object, key.start, key.size, &find)?;
        find(self, key)
    }

    fn find(&mut self, index: u16, key: Value, element: bool) -> Result<(), Stop> {
        let key = key.observe(self.program.perfmon)?;
        let map = &self.program.maps[usize::from(index)];
        let offset = if element { -i64::from(map.header) } else { 0 };
        let value = |entry| Value::pointer(Object::Value { map: index, entry }, offset);
        if map.kind != MapKind::Hash && key >= map.entries.into() {
            // The function masks the index with a power of two, whatever the array's size.
            let entry = key as u32 & (map.entries.next_power_of_two() - 1);
            let result = match map.kind {
                _ if entry < map.entries => value(entry),
                MapKind::Array if entry < map.allocated => value(entry),
                _ => Value::pointer(Object::Map(index), -1),
            };
            self.speculate(Misprediction::InsideHelper, &|machine| {
                machine.cpu.return_with(result);
                Ok(())
            })?;
        }
        self.cpu
            .return_with(self.entry(index, key).map_or(Value::NULL, value));
        Ok(())
    }

    fn entry(&self, map: u16, key: u64) -> Option<u32> {
        let index = usize::from(map);
        match &self.program.maps[index] {
            map if map.kind == MapKind::Hash => self.heap.keys[index]
                .iter()
                .position(|&known| known == key)
                .map(|entry| entry as u32),
            map => (key < map.entries.into()).then_some(key as u32),
        }
    }

    fn update(&mut self, kind: Option<MapKind>) -> Result<Value, Stop> {
        // One function serves both kinds of array.
        let index = match kind {
            Some(MapKind::Array) => self.map(1, &[MapKind::Array, MapKind::PerCpuArray])?,
            _ => self.keyed_map(kind)?,
        };
        let map = &self.program.maps[usize::from(index)];
        let key = self.consume(2, map.key_size.into())?;
        let pieces = self.consume(3, map.value_size.into())?;
        let flags = self.scalar(4)?;
        let (false, Some(&key)) = (self.speculating(), key.first()) else {
            return Ok(Value::number(0));
        };
        if flags != 0 {
            return Err(self.unmodelled("an update with flags"));
        }
        let count = self.heap.keys[usize::from(index)].len() as u32;
        let entry = match self.entry(index, key) {
            Some(entry) => entry,
            None if map.kind == MapKind::Hash && count < map.entries => {
                self.heap.keys[usize::from(index)].push(key);
                count
            }
            None => return Ok(Value::signed(-E2BIG)),
        };
        for (piece, bits) in pieces.into_iter().enumerate() {
            self.write(
                Object::Value { map: index, entry },
                8 * piece,
                8,
                Value::number(bits),
            )?;
        }
        Ok(Value::number(0))
    }

    fn tail_call(&mut self) -> Result<Value, Stop> {
        self.context()?;
        let map = &self.program.maps[usize::from(self.map(2, &[MapKind::ProgArray])?)];
        if self.scalar(3)? as u32 >= map.allocated {
            // The JIT compares the index with the map's size, and does not mask it.
            self.speculate(Misprediction::InsideHelper, &|_| {
                Err(Fault::TailCallIndex.into())
            })?;
        }
        Ok(Value::UNSET)
    }

    fn reserve(&mut self) -> Result<Value, Stop> {
        let map = &self.program.maps[usize::from(self.map(1, &[MapKind::RingBuffer])?)];
        let (size, flags) = (self.scalar(2)?, self.scalar(3)?);
        if self.input.full || flags != 0 || size >= map.entries.into() {
            return Ok(Value::NULL);
        }
        let serial = self.cpu.reserved;
        if u32::from(serial) == u64::BITS {
            return Err(self.unmodelled("more than 64 records"));
        }
        self.cpu.reserved += 1;
        self.cpu.records |= 1 << serial;
        Ok(Value::pointer(
            Object::Record {
                serial,
                size: size as u32,
            },
            0,
        ))
    }

    fn release(&mut self) -> Result<Value, Stop> {
        self.scalar(2)?;
        match self.handle(1)? {
            None => {}
            Some(Object::Record { serial, .. }) if (self.cpu.records >> serial) & 1 == 1 => {
                self.cpu.records &= !(1 << serial);
            }
            Some(_) => return Err(Fault::WrongArgument.into()),
        }
        Ok(Value::UNSET)
    }

    fn output(&mut self) -> Result<Value, Stop> {
        self.map(1, &[MapKind::RingBuffer])?;
        self.consume(2, self.scalar(3)?)?;
        Ok(Value::signed(match self.scalar(4)? {
            4.. => -EINVAL,
            _ if self.input.full => -EAGAIN,
            _ => 0,
        }))
    }

    fn load_bytes(&mut self, clears: bool) -> Result<Value, Stop> {
        self.context()?;
        let (from, size) = (self.scalar(2)? as u32, self.scalar(4)? as u32);
        if self.cpu.registers[4].tag == Tag::Absent {
            return Ok(Value::ABSENT);
        }
        let Some(to) = self.buffer(3, size.into())? else {
            return Ok(Value::ABSENT);
        };
        let source = self.locate(Object::Packet, from.into(), size.into()).ok();
        if source.is_none() && !clears {
            return Ok(Value::signed(-EINVAL));
        }
        for (done, size) in to.pieces() {
            let bits = source.map_or(0, |start| {
                self.heap.read(Object::Packet, start + done, size)
            });
            self.write(to.object, to.start + done, size, Value::number(bits))?;
        }
        Ok(Value::signed(if source.is_some() { 0 } else { -EFAULT }))
    }
}
