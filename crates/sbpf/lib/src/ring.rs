//! A ring from user space to BPF in the kernel. `<limen/sbpf/ring.h>` has its layout.

use std::sync::Arc;

use crate::{Code, Error, Kind, Layout, Program, Region, Result, Vm};

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/ring.bpf.o"));

/// The size of `struct sbpf_ring`, before its data.
const CONTROL: usize = 128;
/// The size of the word in front of a batch, and of that in front of a record.
const BATCH_HEADER: usize = 8;
const RECORD_HEADER: usize = 4;

/// The one producer of a ring. The consumer is any BPF that calls `sbpf_ring_drain()`.
pub struct Ring {
    push: Program,
    /// The program's `io`: the size of a batch, and then its records.
    batch: Box<[u8]>,
}

impl Ring {
    /// The least capacity.
    pub const MIN_CAPACITY: usize = 64;
    /// The greatest capacity.
    pub const MAX_CAPACITY: usize = 4 << 20;

    /// Makes a ring of `capacity` bytes, a power of two. A record takes four bytes more than
    /// its length, rounded up to a multiple of four.
    pub fn new(vm: Vm, capacity: usize) -> Result<Self> {
        let (least, most) = (Self::MIN_CAPACITY, Self::MAX_CAPACITY);
        if !capacity.is_power_of_two() || !(least..=most).contains(&capacity) {
            return Err(Error::new(
                Kind::Invalid,
                format!(
                    "a ring's capacity is a power of two from {least} to {most}, not {capacity}"
                ),
            ));
        }
        let (layout, io_size) = (
            Layout::Bytes(CONTROL + 2 * capacity),
            BATCH_HEADER + capacity,
        );
        Ok(Self {
            push: Program::open(vm, layout, &Code::from_elf(OBJECT, "push")?, io_size)?,
            batch: vec![0; io_size].into(),
        })
    }

    /// The region, to load a consumer against.
    pub fn region(&self) -> &Arc<Region> {
        self.push.region()
    }

    /// Pushes one record.
    #[inline]
    pub fn push(&mut self, record: &[u8]) -> Result<()> {
        self.push_all([record])
    }

    /// Pushes all of `records` or none, with one entry into the VM. After [`Kind::Full`], drain
    /// and try again.
    #[inline]
    pub fn push_all(&mut self, records: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<()> {
        let (header, space) = self.batch.split_at_mut(BATCH_HEADER);
        let mut size = 0;
        for record in records {
            let record = record.as_ref();
            let end = size + RECORD_HEADER + record.len().next_multiple_of(4);
            let (Some(place), Ok(len)) = (space.get_mut(size..end), u32::try_from(record.len()))
            else {
                return Err(too_large(space.len()));
            };
            place[..RECORD_HEADER].copy_from_slice(&len.to_ne_bytes());
            place[RECORD_HEADER..][..record.len()].copy_from_slice(record);
            size = end;
        }
        header.copy_from_slice(&size.to_ne_bytes());

        match i32::try_from(self.push.run(&mut self.batch)?.wrapping_neg()) {
            Ok(0) => Ok(()),
            Ok(libc::EAGAIN) => Err(Error::new(Kind::Full, "the ring is full")),
            _ => Err(Error::new(
                Kind::Damaged,
                "something has overwritten the ring's head or tail",
            )),
        }
    }
}

#[cold]
fn too_large(capacity: usize) -> Error {
    let message = format!("these records take more than the ring's {capacity} bytes");
    Error::new(Kind::TooLarge, message)
}
