//! Each structure under every interleaving and reordering that loom can find.
//!
//! Payload is relaxed words here, so a missing barrier shows as a stale value.

use core::sync::atomic::Ordering::{self, Relaxed};

use limen_protocol::Word;
use limen_protocol::bitmap::{self, Bitmap};
use limen_protocol::log::{Log, Reader, Writer};
use limen_protocol::queue::{self, Consumer, Producer};
use limen_protocol::stream::{self, Drainer, Filler, INPUT_ENDED, Status};
use limen_protocol::wakeup::WakeupFlag;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicU64, fence};
use loom::thread::{spawn, yield_now};

struct Modelled(AtomicU64);

impl Word for Modelled {
    fn load(&self, order: Ordering) -> u64 {
        self.0.load(order)
    }
    fn store(&self, value: u64, order: Ordering) {
        self.0.store(value, order);
    }
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.0.swap(value, order)
    }
    fn fetch_or(&self, value: u64, order: Ordering) -> u64 {
        self.0.fetch_or(value, order)
    }
    fn fence() {
        fence(Ordering::SeqCst);
    }
}

/// Runs two sides over `len` zeroed words, and then `check`s both results.
fn model<T: 'static>(
    len: usize,
    one: fn(&[Modelled]) -> T,
    other: fn(&[Modelled]) -> T,
    check: fn(&[Modelled], T, T),
) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        let words = Arc::new(Vec::from_iter(
            (0..len).map(|_| Modelled(AtomicU64::new(0))),
        ));
        let shared = Arc::clone(&words);
        let thread = spawn(move || one(&shared));
        let second = other(&words);
        check(&words, thread.join().unwrap(), second);
    });
}

fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => yield_now(),
        }
    }
}

#[test]
fn a_queue_passes_whole_messages_in_order_through_a_reused_entry() {
    model(
        queue::words(1),
        |words| {
            let mut producer = Producer::new(words);
            for number in 1..=3 {
                until(|| producer.push(&[number; 7]).unwrap().then_some(()));
            }
        },
        |words| {
            let mut consumer = Consumer::new(words);
            for number in 1..=3 {
                assert_eq!(until(|| consumer.pop()), [number; 7]);
            }
        },
        |_, (), ()| (),
    );
}

#[test]
fn the_log_passes_whole_records_in_order_round_its_end() {
    /// The third record needs a filler, and the first one's room.
    const WORDS: [usize; 3] = [2, 2, 2];
    fn log(words: &[Modelled]) -> Log<'_, Modelled> {
        let (tail, head, ring) = (&words[0], &words[1], &words[2..]);
        Log { tail, head, ring }
    }
    model(
        2 + 8,
        |words| {
            let mut writer = Writer::new(log(words));
            for (handle, len) in (1..).zip(WORDS) {
                let place = until(|| writer.reserve(len * 8).unwrap());
                for word in &log(words).ring[place.start / 8..place.end / 8] {
                    word.store(handle.into(), Relaxed);
                }
                writer.commit(handle, len * 8);
            }
        },
        |words| {
            let mut reader = Reader::new(log(words));
            for (handle, len) in (1..).zip(WORDS) {
                let record = until(|| {
                    reader.refresh().unwrap();
                    reader.pop().unwrap()
                });
                assert_eq!((record.handle, record.bytes.len()), (handle, len * 8));
                for word in &log(words).ring[record.bytes.start / 8..record.bytes.end / 8] {
                    assert_eq!(word.load(Relaxed), handle.into());
                }
                reader.release();
            }
        },
        |_, (), ()| (),
    );
}

#[test]
fn a_stream_shows_all_its_bytes_before_its_end() {
    /// More than the ring holds. A word stands for each byte.
    const BYTES: u64 = 6;
    model(
        stream::WORDS + 4,
        |words| {
            let (mut filler, mut next) = (Filler::new(words, 4), 1);
            while next <= BYTES {
                let room = until(|| Some(filler.room().unwrap()).filter(|room| !room.is_empty()));
                let mut len = 0;
                for (index, byte) in room.take(3).zip(next..=BYTES) {
                    words[stream::WORDS + index].store(byte, Relaxed);
                    len += 1;
                }
                filler.commit(len);
                next += u64::from(len);
            }
            let (retired, flags) = (0, INPUT_ENDED);
            Status { retired, flags }.store(words);
        },
        |words| {
            let (mut drainer, mut read) = (Drainer::new(words, 4), Vec::new());
            until(|| {
                let has_ended = Status::load(words).flags == INPUT_ENDED;
                let unread = drainer.unread().unwrap().into_iter().flatten();
                let before = read.len();
                read.extend(unread.map(|index| words[stream::WORDS + index].load(Relaxed)));
                if read.len() > before {
                    _ = drainer.consume((read.len() - before).try_into().unwrap());
                }
                has_ended.then_some(())
            });
            assert_eq!(read, Vec::from_iter(1..=BYTES));
        },
        |_, (), ()| (),
    );
}

#[test]
fn a_bitmap_loses_no_line_and_shows_what_came_before_it() {
    const LINES: u32 = 128;
    const DATA: usize = bitmap::words(LINES);
    /// Two share a leaf.
    const RAISED: [u32; 3] = [1, 2, 64];
    fn take(words: &[Modelled]) -> Vec<u32> {
        let mut taken = Vec::new();
        Bitmap::new(&words[..DATA], LINES).take(|line| {
            assert!(words[DATA].load(Relaxed) >= line.into());
            taken.push(line);
        });
        taken
    }
    model(
        DATA + 1,
        |words| {
            for line in RAISED {
                words[DATA].store(line.into(), Relaxed);
                Bitmap::new(&words[..DATA], LINES).raise(line);
            }
            Vec::new()
        },
        take,
        |words, _, early| {
            let mut taken = [early, take(words)].concat();
            taken.sort_unstable();
            assert_eq!(taken, RAISED);
        },
    );
}

#[test]
fn a_wakeup_flag_wakes_whoever_missed_the_work() {
    model(
        2,
        |words| {
            words[1].store(1, Relaxed);
            WakeupFlag(&words[0]).needs_wakeup()
        },
        |words| {
            WakeupFlag(&words[0]).prepare_to_wait();
            words[1].load(Relaxed) == 1
        },
        |words, woke, saw_work| {
            assert!(woke || saw_work);
            // A futex wait that comes after the wake-up must not sleep.
            assert!(!woke || words[0].load(Relaxed) == 0);
        },
    );
}
