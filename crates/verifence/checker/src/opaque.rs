//! What the kernel keeps for itself on a program's stack: iterators and dynptrs.
//!
//! Their words are stored and loaded as any others, so a function that takes one can bypass the
//! store that made it.

use crate::machine::{Machine, Misprediction};
use crate::report::{Fault, Stop};
use crate::value::{Object, Tag, Value};

const E2BIG: i64 = 7;

/// Where a dynptr's memory starts, and its size.
struct Dynptr(Value, u64);

impl Machine<'_> {
    fn store_words(&mut self, register: usize, words: &[Value]) -> Result<(), Stop> {
        let Some(to) = self.buffer(register, 8 * words.len() as u64)? else {
            return Ok(());
        };
        if !matches!(to.object, Object::Frame(_)) {
            return Err(Fault::WrongArgument.into());
        }
        for (index, &word) in words.iter().enumerate() {
            self.write(to.object, to.start + 8 * index, 8, word)?;
        }
        Ok(())
    }

    /// An iterator's next number and its end. One word holds 32 bits of each.
    fn iterator(&mut self, words: usize) -> Result<(i64, i64), Stop> {
        Ok(match self.consume(1, 8 * words as u64)?[..] {
            [both] => ((both as i32).into(), ((both >> 32) as i32).into()),
            [next, end] => (next as i64, end as i64),
            _ => (0, 0),
        })
    }

    fn set_iterator(&mut self, words: usize, next: i64, end: i64) -> Result<(), Stop> {
        match words {
            1 => self.store_words(1, &[Value::signed((end << 32) | (next & 0xffff_ffff))]),
            _ => self.store_words(1, &[next, end].map(Value::signed)),
        }
    }

    pub fn new_iterator(&mut self, words: usize) -> Result<Value, Stop> {
        let (start, end) = (self.scalar(2)? as i64, self.scalar(3)? as i64);
        // Where inputs are made up, so is the signal that ends a long loop.
        let most = self.heap.unknown.as_ref().map_or(i64::MAX, |_| 3);
        self.set_iterator(words, start, end.min(start.saturating_add(most)))?;
        Ok(Value::number(0))
    }

    pub fn advance_iterator(&mut self, words: usize) -> Result<(), Stop> {
        let (next, end) = self.iterator(words)?;
        let go = |machine: &mut Self, on: bool| {
            let item = Value::pointer(Object::Item(4 * words as u8), 0);
            if on {
                machine.cpu.item = next as u64;
                machine.set_iterator(words, next.wrapping_add(1), end)?;
            }
            machine.cpu.return_with(if on { item } else { Value::NULL });
            Ok(())
        };
        self.speculate(Misprediction::InsideHelper, &|machine| {
            go(machine, next >= end)
        })?;
        go(self, next < end)
    }

    pub fn destroy_iterator(&mut self, words: usize) -> Result<Value, Stop> {
        self.buffer(1, 8 * words as u64)?;
        Ok(Value::UNSET)
    }

    pub fn dynptr_from_memory(&mut self) -> Result<Value, Stop> {
        let size = self.scalar(2)?;
        self.buffer(1, size)?;
        self.store_words(4, &[self.cpu.registers[1], Value::number(size)])?;
        Ok(Value::number(0))
    }

    pub fn dynptr_from_packet(&mut self) -> Result<Value, Stop> {
        self.context()?;
        let size = Value::number(self.input.packet.len() as u64);
        self.store_words(3, &[Value::pointer(Object::Packet, 0), size])?;
        Ok(Value::number(0))
    }

    fn dynptr(&mut self, register: usize) -> Result<Dynptr, Stop> {
        let Some(at) = self.buffer(register, 16)? else {
            return Ok(Dynptr(Value::ABSENT, 0));
        };
        // Whatever the words held before is no dynptr.
        let stale = |_: &mut Self, value: Value| {
            Err(value.usable().err().unwrap_or(Fault::WrongArgument).into())
        };
        let start = self.read(at.object, at.start, 8, &stale)?.usable()?;
        let size = self.read(at.object, at.start + 8, 8, &stale)?.usable()?;
        match start.tag {
            Tag::Pointer(_) | Tag::Null | Tag::Absent => Ok(Dynptr(start, size.bits)),
            _ => Err(Fault::WrongArgument.into()),
        }
    }

    /// The address of `size` bytes in the dynptr that a register points to, if it has them.
    fn part(&mut self, register: usize, offset: u64, size: u64) -> Result<Option<Value>, Stop> {
        let Dynptr(start, length) = self.dynptr(register)?;
        let fits = offset.checked_add(size).is_some_and(|end| end <= length);
        Ok(fits.then_some(Value {
            bits: start.bits.wrapping_add(offset),
            ..start
        }))
    }

    /// `bpf_dynptr_data`, or `bpf_dynptr_slice`, which has its size in R4.
    pub fn dynptr_data(&mut self, size: usize) -> Result<Value, Stop> {
        let (offset, size) = (self.scalar(2)?, self.scalar(size)?);
        if let Some(part) = self.part(1, offset, size)? {
            return Ok(part);
        }
        // The helper's check of the bounds is a branch.
        self.mispredict_inside(None)?;
        Ok(Value::NULL)
    }

    pub fn dynptr_read(&mut self) -> Result<Value, Stop> {
        let (size, offset) = (self.scalar(2)?, self.scalar(4)?);
        let to = self.buffer(1, size)?;
        let Some(from) = self.part(3, offset, size)? else {
            self.leave(to)?;
            return Ok(Value::signed(-E2BIG));
        };
        self.cpu.registers[5] = from;
        let pieces = self.consume(5, size)?;
        self.fill(to, |_, done| pieces.get(done / 8).copied().unwrap_or(0))?;
        Ok(Value::number(0))
    }

    pub fn dynptr_write(&mut self) -> Result<Value, Stop> {
        let (offset, size) = (self.scalar(2)?, self.scalar(4)?);
        let pieces = self.consume(3, size)?;
        let Some(to) = self.part(1, offset, size)? else {
            return Ok(Value::signed(-E2BIG));
        };
        self.cpu.registers[5] = to;
        let to = self.buffer(5, size)?;
        self.fill(to, |_, done| pieces.get(done / 8).copied().unwrap_or(0))?;
        Ok(Value::number(0))
    }
}
