//! Helpers that run BPF code: those with a callback, and tail calls.

use crate::machine::{Machine, Misprediction};
use crate::program::MapKind;
use crate::report::{Fault, Stop};
use crate::value::{Object, Tag, Value};

/// `BPF_MAX_LOOPS`
const MOST_ROUNDS: u32 = 1 << 23;
const E2BIG: i64 = 7;
const EINVAL: i64 = 22;

/// A helper's loop over a callback.
#[derive(Debug, Clone, Copy, Hash)]
pub struct Rounds {
    start: usize,
    function: usize,
    /// The array whose elements it goes through, unless it just counts.
    array: Option<u16>,
    context: Value,
    done: u32,
    count: u32,
}

impl Machine<'_> {
    /// `bpf_loop`, or with `over_map` `bpf_for_each_map_elem`.
    pub fn start_rounds(&mut self, over_map: bool) -> Result<(), Stop> {
        let array =
            (over_map.then(|| self.map(1, &[MapKind::Array, MapKind::PerCpuArray]))).transpose()?;
        let count = match array {
            Some(map) => self.described(map).entries,
            None => self.scalar(1)? as u32,
        };
        let Some(Object::Function { start, function }) = self.handle(2)? else {
            return Err(Fault::WrongArgument.into());
        };
        let rounds = Rounds {
            start: start as usize,
            function: function.into(),
            array,
            context: self.cpu.registers[3],
            done: 0,
            count,
        };
        match self.scalar(4)? {
            0 if count <= MOST_ROUNDS => return self.next_round(rounds, false),
            0 => self.cpu.return_with(Value::signed(-E2BIG)),
            _ => self.cpu.return_with(Value::signed(-EINVAL)),
        }
        Ok(())
    }

    /// The helper's test of its loop, which may be mispredicted either way.
    pub fn next_round(&mut self, rounds: Rounds, stopped: bool) -> Result<(), Stop> {
        let goes_on = !stopped && rounds.done < rounds.count;
        let go = |machine: &mut Self, on: bool| {
            if on {
                return machine.run_callback(rounds);
            }
            machine.cpu.return_with(Value::number(rounds.done.into()));
            Ok(())
        };
        // Which element follows an array's last is a matter of the helper's inside.
        if rounds.array.is_none() || rounds.done < rounds.count {
            self.speculate(Misprediction::InsideHelper, &|machine| {
                go(machine, !goes_on)
            })?;
        }
        go(self, goes_on)
    }

    fn run_callback(&mut self, mut rounds: Rounds) -> Result<(), Stop> {
        let index = rounds.done;
        rounds.done = index.saturating_add(1);
        self.cpu.return_with(Value::UNSET);
        self.call(rounds.start, rounds.function, Some(rounds))?;
        let number = Value::number(index.into());
        let arguments = match rounds.array {
            None => [number, rounds.context, Value::UNSET, Value::UNSET],
            Some(map) => {
                self.cpu.item = index.into();
                let objects = [
                    Object::Map(map),
                    Object::Item(4),
                    Object::Value { map, entry: index },
                ];
                let [map, key, value] = objects.map(|object| Value::pointer(object, 0));
                [map, key, value, rounds.context]
            }
        };
        self.cpu.registers[1..5].copy_from_slice(&arguments);
        Ok(())
    }

    pub fn tail_call(&mut self) -> Result<(), Stop> {
        self.context()?;
        let map = &self.program.maps[usize::from(self.map(2, &[MapKind::ProgArray])?)];
        let index = self.scalar(3)? as u32;
        if index >= map.allocated {
            // The JIT compares the index with the map's size, and does not mask it.
            self.speculate(Misprediction::InsideHelper, &|_| {
                Err(Fault::TailCallIndex.into())
            })?;
        }
        let go = |machine: &mut Self, succeeds: bool| {
            let context = machine.cpu.registers[1];
            machine.cpu.return_with(Value::UNSET);
            if succeeds && context.tag != Tag::Absent {
                // The next program takes over this function's frame, and finds it unwritten.
                let caller = machine.stack.caller(machine.cpu.frame);
                machine.cpu.tail_calls += 1;
                machine.enter(0, caller)?;
                (machine.cpu.pc, machine.cpu.registers[1]) = (0, context);
            }
            Ok(())
        };
        let succeeds = index < map.entries && self.cpu.tail_calls < self.input.tail_calls;
        if succeeds {
            self.speculate(Misprediction::InsideHelper, &|machine| go(machine, false))?;
        }
        go(self, succeeds)
    }
}
