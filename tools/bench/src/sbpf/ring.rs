//! Push some ints in user space, then add them up in the kernel with one system call.

use std::hint::black_box;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use limen_sbpf::{Code, Program, Ring, Vm};

use super::user_ringbuf::{Mapped, UserRingbuf, Wakeups};
use super::{NATIVE_ROUNDS, compare, each};
use crate::Report;

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sum.bpf.o"));
const CAPACITY: usize = 1 << 16;
const BATCHES: u32 = 20;

const VARIANTS: [&str; 6] = [
    "limen",
    "user-ringbuf",
    "limen-per-int",
    "user-ringbuf-no-wakeup",
    "user-ringbuf-one-record",
    "mapped-queue",
];

/// The same ring, filled by native code through a mapping that has no key.
fn push_directly(ring: &Mapped, value: u32) -> Result<()> {
    const TAIL: usize = 64;
    const DATA: usize = 128;
    let word = |offset| -> &AtomicU64 { ring.at(offset) };
    let head = word(0).load(Ordering::Relaxed);
    // The consumer has read whatever is before the tail.
    let used = head - word(TAIL).load(Ordering::Acquire);
    ensure!(used + 8 <= CAPACITY as u64, "the queue is full");
    // All records have 8 bytes, so none wraps around.
    let record = word(DATA + usize::try_from(head)? % CAPACITY);
    record.store(4 | (u64::from(value) << 32), Ordering::Relaxed);
    // The consumer sees the record before the head that covers it.
    word(0).store(head + 8, Ordering::Release);
    Ok(())
}

pub fn run(report: &mut Report) -> Result<()> {
    let mut ring = Ring::new(Vm::BuiltIn, CAPACITY)?;
    let drain = Program::load(ring.region(), &Code::from_elf(OBJECT, "sum")?, 0)?;
    let (map, size) = (ring.region().map()?.as_raw_fd(), ring.region().size());
    let direct = Mapped::new(map, 0, size, true)?;
    let waking = UserRingbuf::new(CAPACITY, 1, Wakeups::Default)?;
    let quiet = UserRingbuf::new(CAPACITY, 1, Wakeups::None)?;

    for count in [32, 64, 128, 256] {
        let whole = UserRingbuf::new(CAPACITY, count, Wakeups::None)?;
        let ints: Vec<u32> = (1..=count.into()).collect();
        let expected = u64::from(ints.iter().sum::<u32>());
        let mut batch = |variant: &str| -> Result<f64> {
            let ints = black_box(&ints[..]);
            let check = |sum: u64| {
                ensure!(sum == expected, "{variant} drained {sum}, not {expected}");
                Ok(())
            };
            let one_by_one = |ringbuf: &UserRingbuf| {
                ints.iter().try_for_each(|&int| ringbuf.push(&[int]))?;
                check(ringbuf.drain()?)
            };
            let drained = || check(drain.run_in_kernel(&mut [])?);
            match variant {
                "limen" => each(BATCHES, || {
                    ring.push_all(ints.iter().map(|int| int.to_ne_bytes()))?;
                    drained()
                }),
                "limen-per-int" => each(BATCHES, || {
                    ints.iter()
                        .try_for_each(|int| ring.push(&int.to_ne_bytes()))?;
                    drained()
                }),
                "mapped-queue" => each(BATCHES, || {
                    ints.iter()
                        .try_for_each(|&int| push_directly(&direct, int))?;
                    drained()
                }),
                "user-ringbuf" => each(BATCHES, || one_by_one(&waking)),
                "user-ringbuf-no-wakeup" => each(BATCHES, || one_by_one(&quiet)),
                _ => each(BATCHES, || {
                    whole.push(ints)?;
                    check(whole.drain()?)
                }),
            }
        };
        let name = format!("ring-{count}");
        let samples = compare(
            report,
            (&name, "ns a batch"),
            NATIVE_ROUNDS,
            VARIANTS,
            &mut batch,
        )?;
        let variant = |index: usize| (VARIANTS[index], &samples[index][..]);
        for (of, to) in [(1, 0), (3, 0), (4, 0), (5, 0), (1, 2)] {
            report.add_ratio(&name, variant(of), variant(to), "ns");
        }
    }
    Ok(())
}
