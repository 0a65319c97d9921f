//! The ring, with a queue as its oracle.

use std::collections::VecDeque;
use std::thread;

use limen_sbpf::{Kind, Program, Ring, Vm};

use crate::support::{case, fails, signed, with_only};

const CAPACITY: usize = 1024;

fn take(consumer: &Program) -> Option<Vec<u8>> {
    let mut io = [0; 8 + CAPACITY];
    let taken = consumer.run_in_kernel(&mut io).unwrap();
    assert!(taken <= 1, "{}", signed(taken));
    let (len, bytes) = io.split_first_chunk().unwrap();
    (taken == 1).then(|| bytes[..usize::from_ne_bytes(*len)].to_vec())
}

pub fn follows_a_queue(vm: Vm, steps: u32) {
    let mut ring = Ring::new(vm, CAPACITY).unwrap();
    let consumer = Program::load(ring.region(), &case("take_one"), 8 + CAPACITY).unwrap();
    let (mut queue, mut random) = (VecDeque::<Vec<u8>>::new(), fastrand::Rng::with_seed(6));
    let size = |record: &Vec<u8>| 4 + record.len().next_multiple_of(4);
    let mut seen = [0; 3];

    for _ in 0..steps {
        if random.u8(..3) > 0 {
            assert_eq!(take(&consumer), queue.pop_front());
            continue;
        }
        let longest = [8, 200, CAPACITY + 8][random.usize(..3)];
        let record = |_| {
            (0..random.usize(..longest))
                .map(|_| random.u8(..))
                .collect()
        };
        let batch: Vec<Vec<u8>> = (0..=longest % 7).map(record).collect();
        let (new, used): (usize, usize) =
            (batch.iter().map(size).sum(), queue.iter().map(size).sum());
        let outcome = usize::from(new > CAPACITY) + usize::from(used + new > CAPACITY);
        let expected = [Ok(()), Err(Kind::Full), Err(Kind::TooLarge)][outcome];
        assert_eq!(
            ring.push_all(&batch).map_err(|error| error.kind()),
            expected
        );
        seen[outcome] += 1;
        if expected.is_ok() {
            queue.extend(batch);
        }
    }
    assert!(!seen.contains(&0), "{seen:?}");
}

#[test]
fn records_of_any_size_arrive_whole_and_in_order() {
    need_cap_bpf!();
    follows_a_queue(Vm::BuiltIn, 50_000);
}

#[test]
fn cap_bpf_is_enough() {
    need_cap_bpf!();
    with_only(true, || {
        follows_a_queue(Vm::BuiltIn, 1000);
        let ring = Ring::new(Vm::BuiltIn, CAPACITY).unwrap();
        Program::load(ring.region(), &case("take_in_order"), 4).unwrap();
    });
}

/// The two kernels' verifiers may differ.
#[test]
#[ignore = "needs the Limen kernel"]
fn guest_cap_bpf_is_enough() {
    cap_bpf_is_enough();
}

#[test]
fn one_record_can_fill_the_ring_from_any_place() {
    need_cap_bpf!();
    let mut ring = Ring::new(Vm::BuiltIn, CAPACITY).unwrap();
    let consumer = Program::load(ring.region(), &case("take_one"), 8 + CAPACITY).unwrap();
    for round in 0..=255 {
        let record: Vec<u8> = (0..=250).cycle().skip(round).take(CAPACITY - 4).collect();
        ring.push(&record).unwrap();
        fails(ring.push(&[]), Kind::Full, "full");
        assert_eq!(take(&consumer), Some(record));
        ring.push(&[]).unwrap();
        assert_eq!(take(&consumer), Some(vec![]));
    }
    fails(ring.push(&[0; CAPACITY - 3]), Kind::TooLarge, "1024 bytes");
}

#[test]
fn a_consumer_in_another_thread_misses_nothing() {
    need_cap_bpf!();
    const RECORDS: u32 = 50_000;
    let mut ring = Ring::new(Vm::BuiltIn, 1 << 14).unwrap();
    let consumer = Program::load(ring.region(), &case("take_in_order"), 4).unwrap();
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(120);
    let wait = || {
        assert!(std::time::Instant::now() < deadline, "the ring is stuck");
        thread::yield_now();
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..RECORDS {
                let record = number.to_ne_bytes().repeat(1 + number as usize % 3);
                while let Err(error) = ring.push(&record) {
                    assert_eq!(error.kind(), Kind::Full);
                    wait();
                }
            }
        });
        let mut next = [0; 4];
        while next != RECORDS.to_ne_bytes() {
            match signed(consumer.run_in_kernel(&mut next).unwrap()) {
                0 => wait(),
                taken => assert!((1..=32).contains(&taken), "{taken}"),
            }
        }
    });
}

#[test]
fn capacities() {
    for capacity in [0, 32, 100, 2 * Ring::MAX_CAPACITY] {
        fails(
            Ring::new(Vm::BuiltIn, capacity),
            Kind::Invalid,
            "power of two",
        );
    }
    need_cap_bpf!();
    for capacity in [Ring::MIN_CAPACITY, Ring::MAX_CAPACITY] {
        let mut ring = Ring::new(Vm::BuiltIn, capacity).unwrap();
        let consumer = Program::load(ring.region(), &case("take_in_order"), 4).unwrap();
        ring.push(&vec![0; capacity - 4]).unwrap();
        assert_eq!(consumer.run_in_kernel(&mut [0; 4]), Ok(1));
    }
}
