//! What helpers demand of their arguments, and what they give back.

use crate::machine::Machine;
use crate::program::MapKind;
use crate::report::{Fault, Stop};
use crate::signatures::Helper;
use crate::stack::Span;
use crate::value::{Object, Tag, Value};

const EAGAIN: i64 = 11;
const EFAULT: i64 = 14;
const EINVAL: i64 = 22;
/// `sizeof(struct bpf_spin_lock)`
const LOCK_BYTES: u64 = 4;

/// A helper's memory argument, located.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub object: Object,
    pub start: usize,
    pub size: usize,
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
        self.cpu.calls += u32::from(self.heap.unknown.is_some());
        let helper = self.program.helpers.get(&imm);
        let result = match *helper.ok_or_else(|| self.unmodelled("this helper"))? {
            Helper::Lookup(kind) => return self.lookup(kind, false),
            Helper::LookupElement => return self.lookup(None, true),
            Helper::Update(kind) => self.update(kind)?,
            Helper::TailCall => return self.tail_call(),
            Helper::Loop => return self.start_rounds(false),
            Helper::ForEach => return self.start_rounds(true),
            Helper::IteratorNew(words) => self.new_iterator(words)?,
            Helper::IteratorNext(words) => return self.advance_iterator(words),
            Helper::IteratorDestroy(words) => self.destroy_iterator(words)?,
            Helper::DynptrFromMemory => self.dynptr_from_memory()?,
            Helper::DynptrFromPacket => self.dynptr_from_packet()?,
            Helper::DynptrRead => self.dynptr_read()?,
            Helper::DynptrWrite => self.dynptr_write()?,
            Helper::DynptrData => self.dynptr_data(3)?,
            Helper::DynptrSlice => self.dynptr_data(4)?,
            Helper::Plain(signature) => self.plain(signature)?,
            Helper::MapUser => self.map_user()?,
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

    pub fn scalar(&self, register: usize) -> Result<u64, Fault> {
        self.cpu.registers[register].observe(self.program.perfmon)
    }

    /// The object that an argument points to the start of, or none if it is NULL.
    pub fn handle(&self, register: usize) -> Result<Option<Object>, Fault> {
        match self.address(self.cpu.registers[register], 0)? {
            Some((object, offset)) if offset != 0 && object != Object::Kernel => {
                Err(Fault::WrongArgument)
            }
            address => Ok(address.map(|(object, _)| object)),
        }
    }

    pub fn context(&self) -> Result<(), Fault> {
        match self.handle(1)? {
            None | Some(Object::Context | Object::Kernel) => Ok(()),
            Some(_) => Err(Fault::WrongArgument),
        }
    }

    /// The map in a register, which must be of one of `kinds`, unless there are none.
    pub fn map(&self, register: usize, kinds: &[MapKind]) -> Result<u16, Fault> {
        match self.handle(register)? {
            Some(Object::Map(map))
                if kinds.is_empty() || kinds.contains(&self.described(map).kind) =>
            {
                Ok(map)
            }
            _ => Err(Fault::WrongArgument),
        }
    }

    pub fn buffer(&self, register: usize, size: u64) -> Result<Option<Buffer>, Fault> {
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
    pub fn consume(&mut self, register: usize, size: u64) -> Result<Vec<u64>, Stop> {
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

    /// Writes a located argument in pieces, each from its distance from the start.
    pub fn fill(
        &mut self,
        to: Option<Buffer>,
        bits: impl Fn(&Self, usize) -> u64,
    ) -> Result<(), Stop> {
        let Some(to) = to else {
            return Ok(());
        };
        for (done, size) in to.pieces() {
            self.write(
                to.object,
                to.start + done,
                size,
                Value::number(bits(self, done)),
            )?;
        }
        Ok(())
    }

    /// A helper that fails may leave its buffer as it is. The verifier counts it as written all
    /// the same, so what it holds are numbers from here on.
    pub fn leave(&mut self, buffer: Option<Buffer>) -> Result<(), Stop> {
        let Some(Buffer {
            object: Object::Frame(frame),
            start,
            size,
        }) = buffer
        else {
            return Ok(());
        };
        self.fill(buffer, |machine, done| {
            let (start, size) = (start + done, (size - done).min(8));
            machine.stack.load(Span { frame, start, size }).bits
        })
    }

    /// Something that a helper makes up, which differs from call to call.
    fn made_up(&self, which: usize) -> u64 {
        let unknown = self.heap.unknown.as_ref();
        unknown.map_or(0, |unknown| unknown.word((self.at, self.cpu.calls, which)))
    }

    /// See [`Helper::Plain`].
    fn plain(&mut self, signature: &str) -> Result<Value, Stop> {
        let (arguments, result) = signature.split_once('>').unwrap_or((signature, ""));
        let (mut map, mut size) = (0, 0);
        for (register, kind) in (1..).zip(arguments.chars()) {
            match kind {
                'c' => self.context()?,
                'm' => map = self.map(register, &[])?,
                'k' => drop(self.consume(register, self.described(map).key_size.into())?),
                'i' | 'o' if self.cpu.registers[register + 1].tag == Tag::Absent => {
                    return Ok(Value::ABSENT);
                }
                // With no bytes, the pointer may be NULL.
                'i' if self.scalar(register + 1)? == 0 => {}
                'l' => drop(self.buffer(register, LOCK_BYTES)?),
                'i' => drop(self.consume(register, u64::from(self.scalar(register + 1)? as u32))?),
                'o' => {
                    size = u64::from(self.scalar(register + 1)? as u32);
                    self.fill(self.buffer(register, size)?, |machine, done| {
                        machine.made_up(done + 1)
                    })?;
                }
                _ => drop(self.scalar(register)?),
            }
        }
        let draw = self.made_up(0);
        let fails = draw % 8 == 7;
        Ok(match result {
            "s" | "l" if fails => Value::signed(-EFAULT),
            "s" => Value::number(0),
            "l" => Value::number(draw % (size + 1)),
            "q" if draw % 2 == 1 => Value::NULL,
            "p" | "q" => Value {
                bits: draw | 8,
                tag: Tag::Kernel,
            },
            "c" => Value::pointer(Object::Context, 0),
            _ => Value::number(draw),
        })
    }

    fn reserve(&mut self) -> Result<Value, Stop> {
        let map = &self.program.maps[usize::from(self.map(1, &[MapKind::RingBuffer])?)];
        let (size, flags) = (self.scalar(2)?, self.scalar(3)?);
        if self.input.full || flags != 0 || size >= map.entries.into() {
            return Ok(Value::NULL);
        }
        self.new_record(size)
    }

    fn map_user(&mut self) -> Result<Value, Stop> {
        let (_, size) = (self.scalar(1)?, self.scalar(2)?);
        if self.input.full {
            return Ok(Value::NULL);
        }
        self.new_record(size)
    }

    fn new_record(&mut self, size: u64) -> Result<Value, Stop> {
        let serial = self.cpu.reserved;
        // The kernel too may run out of room.
        if u32::from(serial) == u64::BITS {
            return Ok(Value::NULL);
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
            self.leave(Some(to))?;
            return Ok(Value::signed(-EINVAL));
        }
        self.fill(Some(to), |machine, done| {
            source.map_or(0, |start| {
                machine.heap.read(Object::Packet, start + done, 8)
            })
        })?;
        Ok(Value::signed(if source.is_some() { 0 } else { -EFAULT }))
    }
}
