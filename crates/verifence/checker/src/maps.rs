//! Maps: the helpers that reach into them, and the code that the kernel puts in their place.

use std::hash::{Hash, Hasher};

use crate::machine::{Machine, Misprediction};
use crate::program::{Map, MapKind};
use crate::report::{Fault, Stop};
use crate::stack::Fingerprint;
use crate::value::{Object, Tag, Value};

const E2BIG: i64 = 7;
const KEYED: [MapKind; 6] = [
    MapKind::Array,
    MapKind::PerCpuArray,
    MapKind::SocketArray,
    MapKind::Hash,
    MapKind::LruHash,
    MapKind::PerCpuHash,
];

impl Map {
    pub(crate) fn is_array(&self) -> bool {
        matches!(
            self.kind,
            MapKind::Array | MapKind::PerCpuArray | MapKind::SocketArray
        )
    }

    /// The index of the element that starts `offset` bytes into an array's elements.
    fn element(&self, offset: i64, stride: u32) -> Option<u32> {
        let distance = u32::try_from(offset).ok()?;
        (distance % stride == 0 && distance / stride < self.allocated).then_some(distance / stride)
    }

    /// The element that a helper reaches if it mispredicts its bounds check, or none if that is
    /// not the array's. The helper masks the index with a power of two, whatever the array's size.
    fn masked(&self, key: u64) -> Option<u32> {
        let entry = key as u32 & (self.entries.next_power_of_two() - 1);
        let is_padding = self.kind == MapKind::Array && entry < self.allocated;
        (entry < self.entries || is_padding).then_some(entry)
    }
}

/// One number for a key of any size.
fn fold(pieces: &[u64]) -> u64 {
    if let [key] = pieces {
        return *key;
    }
    let mut state = Fingerprint::default();
    pieces.hash(&mut state);
    state.finish()
}

impl Machine<'_> {
    pub fn described(&self, map: u16) -> &Map {
        &self.program.maps[usize::from(map)]
    }

    /// Follows an inlined lookup as it adds a constant: from a map to its elements, or from a hash
    /// map's element to its value.
    pub fn enter_structure(&self, sum: Value) -> Value {
        let object = match sum.tag {
            Tag::Pointer(Object::Map(map)) if self.described(map).is_array() => {
                Object::Elements(map)
            }
            Tag::Pointer(Object::Element { map, entry }) => match self.described(map).kind {
                MapKind::PerCpuHash => Object::PerCpuSlot { map, entry },
                _ => Object::Value { map, entry },
            },
            _ => return sum,
        };
        Value::pointer(object, 0)
    }

    /// Makes a sum that points to an element of an array a pointer to that value alone.
    pub fn narrow(&self, sum: Value) -> Value {
        let Tag::Pointer(Object::Elements(index)) = sum.tag else {
            return sum;
        };
        let map = self.described(index);
        let entry = map.element(sum.offset(), map.value_size.next_multiple_of(8));
        let entry = entry.filter(|_| map.kind == MapKind::Array);
        entry.map_or(sum, |entry| {
            Value::pointer(Object::Value { map: index, entry }, 0)
        })
    }

    /// What the kernel's rewrites read of a map's own structures, if this is such a read.
    pub fn map_field(&self, object: Object, offset: i64, size: usize) -> Option<Value> {
        match (object, size) {
            (Object::Map(map), 4) if self.described(map).kind == MapKind::ProgArray => {
                Some(Value::number(self.described(map).entries.into()))
            }
            (Object::Elements(index), 8) => {
                let map = self.described(index);
                let entry = map.element(offset, 8)?;
                match map.kind {
                    MapKind::PerCpuArray if entry < map.entries => {
                        Some(Value::pointer(Object::Value { map: index, entry }, 0))
                    }
                    // Padding holds 0, which is no user address once the CPU's offset is added.
                    MapKind::PerCpuArray => Some(Value::number(0)),
                    MapKind::SocketArray => Some(self.kernel_word(entry.into())),
                    _ => None,
                }
            }
            (Object::PerCpuSlot { map, entry }, 8) if offset == 0 => {
                Some(Value::pointer(Object::Value { map, entry }, 0))
            }
            // The mark of an element that was used lately.
            (Object::Element { map, .. }, 1) if self.described(map).kind == MapKind::LruHash => {
                Some(Value::number(1))
            }
            _ => None,
        }
    }

    /// The map in R1, for a function that serves `kind` or any.
    fn keyed_map(&self, kind: Option<MapKind>) -> Result<u16, Fault> {
        kind.map_or_else(|| self.map(1, &KEYED), |kind| self.map(1, &[kind]))
    }

    pub fn lookup(&mut self, kind: Option<MapKind>, element: bool) -> Result<(), Stop> {
        let map = match element {
            true => self.map(1, &[MapKind::Hash, MapKind::LruHash, MapKind::PerCpuHash])?,
            false => self.keyed_map(kind)?,
        };
        let size = self.described(map).key_size.into();
        let Some(key) = self.buffer(2, size)? else {
            self.cpu.return_with(Value::ABSENT);
            return Ok(());
        };
        let find = |machine: &mut Self, key| machine.find(map, key, element);
        let key = match size {
            ..=8 => self.read(key.object, key.start, key.size, &find)?,
            _ => Value::number(fold(&self.consume(2, size)?)),
        };
        find(self, key)
    }

    /// Follows a helper that mispredicts its own check, and then returns `result`. With none, it
    /// has reached outside its object, and only a barrier may come next.
    pub fn mispredict_inside(&mut self, result: Option<Value>) -> Result<(), Stop> {
        self.speculate(Misprediction::InsideHelper, &|machine| {
            machine.cpu.return_with(result.unwrap_or(Value::UNSET));
            machine.cpu.out_of_bounds = result.is_none();
            Ok(())
        })
    }

    fn find(&mut self, index: u16, key: Value, element: bool) -> Result<(), Stop> {
        let key = key.observe(self.program.perfmon)?;
        let (map, entry) = (self.described(index), self.entry(index, key));
        let value = |entry| Value::pointer(Object::Value { map: index, entry }, 0);
        let header = |entry| Value::pointer(Object::Element { map: index, entry }, 0);
        match entry {
            None if map.is_array() => self.mispredict_inside(map.masked(key).map(value))?,
            // The helper skips from the element to its value only if it found one.
            Some(entry) if !map.is_array() && !element => {
                self.mispredict_inside(Some(header(entry)))?
            }
            _ => {}
        }
        let result = entry.map(|entry| if element { header(entry) } else { value(entry) });
        self.cpu.return_with(result.unwrap_or(Value::NULL));
        Ok(())
    }

    fn entry(&self, index: u16, key: u64) -> Option<u32> {
        let map = self.described(index);
        if map.is_array() {
            return (key < map.entries.into()).then_some(key as u32);
        }
        let known = self.heap.keys[usize::from(index)]
            .iter()
            .position(|&known| known == key);
        known.map(|entry| entry as u32).or_else(|| {
            // Three keys in four are there, apart from those that were given or added.
            let draw = self.heap.unknown.as_ref()?.hash((index, key));
            (draw % 4 != 0).then_some((draw >> 32) as u32 | (1 << 31))
        })
    }

    pub fn update(&mut self, kind: Option<MapKind>) -> Result<Value, Stop> {
        // One function serves both kinds of array.
        let index = match kind {
            Some(MapKind::Array) => self.map(1, &[MapKind::Array, MapKind::PerCpuArray])?,
            _ => self.keyed_map(kind)?,
        };
        let map = &self.program.maps[usize::from(index)];
        let key = self.consume(2, map.key_size.into())?;
        let pieces = self.consume(3, map.value_size.into())?;
        let flags = self.scalar(4)?;
        if key.is_empty() {
            return Ok(Value::ABSENT);
        }
        let key = fold(&key);
        if map.is_array() && map.masked(key).is_none() {
            self.mispredict_inside(None)?;
        }
        if self.speculating() {
            return Ok(Value::number(0));
        }
        if flags != 0 && self.heap.unknown.is_none() {
            return Err(self.unmodelled("an update with flags"));
        }
        let count = self.heap.keys[usize::from(index)].len() as u32;
        let entry = match self.entry(index, key) {
            Some(entry) => entry,
            None if !map.is_array() && count < map.entries => {
                self.heap.keys[usize::from(index)].push(key);
                count
            }
            None => return Ok(Value::signed(-E2BIG)),
        };
        for (piece, bits) in pieces.into_iter().enumerate() {
            let value = Object::Value { map: index, entry };
            self.write(value, 8 * piece, 8, Value::number(bits))?;
        }
        Ok(Value::number(0))
    }
}
