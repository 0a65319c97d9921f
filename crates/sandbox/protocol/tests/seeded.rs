//! Each structure against a simple model, and then with garbage in its shared words.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use limen_protocol::bitmap::{self, Bitmap};
use limen_protocol::bytes::Bytes;
use limen_protocol::call::{ADDRESS, RawReply, RawRequest};
use limen_protocol::contract::check_dirents;
use limen_protocol::layout::SLOTS;
use limen_protocol::log::{Log, Reader, Writer};
use limen_protocol::queue::{self, Consumer, Producer};
use limen_protocol::reply::{Description, Reply};
use limen_protocol::request::{Op, accept_raw};
use limen_protocol::stream::{self, Drainer, Filler};

const STEPS: usize = 2000;

fn each_seed(test: impl Fn(&mut Rng)) {
    for seed in 0..100 {
        println!("seed {seed}");
        test(&mut Rng::with_seed(seed));
    }
}

fn zeroed(len: usize) -> Vec<AtomicU64> {
    (0..len).map(|_| AtomicU64::new(0)).collect()
}

fn log(words: &[AtomicU64]) -> Log<'_> {
    let (tail, head, ring) = (&words[0], &words[1], &words[2..]);
    Log { tail, head, ring }
}

fn random_bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    (0..len).map(|_| rng.u8(..)).collect()
}

fn read(memory: Bytes, range: std::ops::Range<usize>) -> Vec<u8> {
    let mut bytes = vec![0; range.len()];
    memory.read(range.start, &mut bytes);
    bytes
}

/// A value that is often close to a true one.
fn garbage(rng: &mut Rng, old: u64) -> u64 {
    match rng.u8(..5) {
        0 => rng.u64(..),
        1 => rng.u64(..300),
        2 => u64::MAX - rng.u64(..300),
        3 => old ^ (1 << rng.u8(..64)),
        _ => old.wrapping_add(rng.u64(..64)).wrapping_sub(32),
    }
}

fn scribble(rng: &mut Rng, words: &[AtomicU64]) {
    let word = &words[rng.usize(..words.len())];
    word.store(garbage(rng, word.load(Relaxed)), Relaxed);
}

#[test]
fn bytes_are_copied_exactly_at_every_size_and_offset() {
    let (words, mut rng) = (zeroed(80), Rng::with_seed(0));
    let (memory, mut model) = (Bytes::new(&words), vec![0; 640]);
    for len in 0..600 {
        let (at, bytes) = (rng.usize(..=640 - len), random_bytes(&mut rng, len));
        memory.write(at, &bytes);
        model[at..at + len].copy_from_slice(&bytes);
        assert_eq!(read(memory, at..at + len), bytes);
        assert_eq!(read(memory, 0..640), model);
    }
}

#[test]
fn a_queue_is_a_bounded_deque() {
    each_seed(|rng| {
        let capacity = 1 << rng.u8(..4);
        let (words, mut model) = (zeroed(queue::words(capacity)), VecDeque::new());
        let (mut producer, mut consumer) = (Producer::new(&words), Consumer::new(&words));
        for _ in 0..STEPS {
            if rng.bool() {
                let (message, fits) = ([(); 7].map(|()| rng.u64(..)), model.len() < capacity);
                assert_eq!(producer.push(&message), Ok(fits));
                model.extend(fits.then_some(message));
            } else {
                assert_eq!(consumer.pop(), model.pop_front());
            }
        }
    });
}

#[test]
fn the_log_is_a_deque_of_records() {
    each_seed(|rng| {
        let (words, mut model) = (zeroed(2 + 64), VecDeque::new());
        let memory = Bytes::new(log(&words).ring);
        let (mut writer, mut reader) = (Writer::new(log(&words)), Reader::new(log(&words)));
        for handle in 0..STEPS.try_into().unwrap() {
            if rng.bool() {
                let len = rng.usize(..=memory.len() / 4);
                let Some(place) = writer.reserve(len).unwrap() else {
                    assert!(!model.is_empty(), "an empty log has room");
                    continue;
                };
                let used = rng.usize(..=len);
                let bytes = random_bytes(rng, used);
                memory.write(place.start, &bytes);
                writer.commit(handle, used);
                model.push_back((handle, bytes));
            } else {
                reader.refresh().unwrap();
                let record = reader.pop().unwrap();
                assert_eq!(
                    record.map(|record| (record.handle, read(memory, record.bytes))),
                    model.pop_front()
                );
                reader.release();
            }
        }
    });
}

/// The filler is left to wait for its line, as the delegate does.
#[test]
fn a_stream_is_a_deque_of_bytes_that_never_stalls() {
    each_seed(|rng| {
        let capacity = 4u32 << rng.u8(..6);
        let (words, mut ring) = (zeroed(stream::WORDS), vec![0; capacity as usize]);
        let (mut drainer, mut filler) = (
            Drainer::new(&words, capacity),
            Filler::new(&words, capacity),
        );
        let (mut model, mut waits) = (VecDeque::<u8>::new(), false);
        for _ in 0..STEPS {
            if rng.bool() && !waits {
                let room = filler.room().unwrap();
                waits = room.is_empty();
                assert_eq!(waits, model.len() == ring.len());
                let len = rng.usize(..=room.len());
                rng.fill(&mut ring[room.start..][..len]);
                model.extend(&ring[room.start..][..len]);
                filler.commit(len.try_into().unwrap());
            } else {
                let unread = drainer.unread().unwrap().into_iter().flatten();
                assert_eq!(model, Vec::from_iter(unread.map(|index| ring[index])));
                let len = rng.usize(..=model.len());
                model.drain(..len);
                waits &= !drainer.consume(len.try_into().unwrap());
                assert!(!(waits && model.is_empty()), "both sides wait");
            }
        }
    });
}

#[test]
fn a_streams_counts_wrap() {
    const CAPACITY: u32 = 1 << 30;
    let words = zeroed(stream::WORDS);
    let (mut drainer, mut filler) = (
        Drainer::new(&words, CAPACITY),
        Filler::new(&words, CAPACITY),
    );
    for _ in 0..10 {
        assert_eq!(filler.room(), Ok(0..CAPACITY as usize));
        filler.commit(CAPACITY - 1);
        assert_eq!(drainer.unread(), Ok([0..CAPACITY as usize - 1, 0..0]));
        assert!(drainer.consume(CAPACITY - 1));
    }
}

#[test]
fn a_bitmap_is_a_set() {
    each_seed(|rng| {
        let lines = rng.choice([1, 64, 65, 4096, 5000, 1 << 18]).unwrap();
        let words = zeroed(bitmap::words(lines));
        let bitmap = Bitmap::new(&words, lines);
        for _ in 0..20 {
            let raised = Vec::from_iter((0..rng.u8(..40)).map(|_| rng.u32(..lines)));
            raised.iter().for_each(|&line| bitmap.raise(line));
            assert_eq!(bitmap.is_raised(), !raised.is_empty());
            let mut taken = Vec::new();
            bitmap.take(|line| taken.push(line));
            assert_eq!(taken, Vec::from_iter(BTreeSet::from_iter(raised)));
        }
    });
}

#[test]
fn garbage_in_a_queue_gives_only_valid_requests() {
    each_seed(|rng| {
        let words = zeroed(queue::words(4));
        let (mut producer, mut consumer) = (Producer::new(&words), Consumer::new(&words));
        for _ in 0..STEPS {
            scribble(rng, &words);
            if let Err(corrupt) = producer.push(&[0; 7]) {
                assert_eq!(corrupt.value, words[0].load(Relaxed));
            }
            if let Some(Ok(request)) = consumer.pop().map(RawRequest::decode) {
                assert!(request.slot < SLOTS);
                assert_eq!(RawRequest::decode(request.encode()), Ok(request));
            }
        }
    });
}

#[test]
fn garbage_in_the_log_gives_only_ranges_within_it() {
    each_seed(|rng| {
        for _ in 0..50 {
            let words = zeroed(2 + 16);
            let (mut writer, mut reader) = (Writer::new(log(&words)), Reader::new(log(&words)));
            for _ in 0..40 {
                let len = rng.usize(..=32);
                if let Ok(Some(place)) = writer.reserve(len) {
                    assert!(place.len() == len && place.end <= 128);
                    writer.commit(0, len);
                }
                if rng.u8(..4) == 0 {
                    scribble(rng, &words);
                }
                _ = reader.refresh();
                let records = Vec::from_iter(std::iter::from_fn(|| reader.pop().ok()?).take(17));
                assert!(records.len() <= 16, "it goes round and round");
                assert!(records.iter().all(|record| record.bytes.end <= 128));
                reader.release();
            }
        }
    });
}

#[test]
fn garbage_in_a_stream_gives_only_ranges_within_it() {
    each_seed(|rng| {
        let words = zeroed(stream::WORDS);
        let (mut drainer, mut filler) = (Drainer::new(&words, 64), Filler::new(&words, 64));
        for _ in 0..STEPS {
            if let Ok(room) = filler.room() {
                assert!(room.start <= room.end && room.end <= 64);
                filler.commit(rng.usize(..=room.len()).try_into().unwrap());
            }
            scribble(rng, &words);
            if let Ok([first, second]) = drainer.unread() {
                let len = first.len() + second.len();
                assert!(first.end <= 64 && second.end <= 64 && len <= 64);
                _ = drainer.consume(rng.usize(..=len).try_into().unwrap());
            }
            scribble(rng, &words);
        }
    });
}

#[test]
fn garbage_in_a_bitmap_gives_each_line_once_at_most() {
    each_seed(|rng| {
        let lines = rng.u32(1..10_000);
        let words = zeroed(bitmap::words(lines));
        words
            .iter()
            .for_each(|word| word.store(rng.u64(..), Relaxed));
        let mut taken = BTreeSet::new();
        Bitmap::new(&words, lines).take(|line| assert!(line < lines && taken.insert(line)));
    });
}

#[test]
fn no_reply_outside_the_contract_passes() {
    each_seed(|rng| {
        for _ in 0..STEPS {
            let (op, cancelled) = (*rng.choice(Op::ALL).unwrap(), rng.bool());
            let args = [(); 6].map(|()| rng.u64(..200));
            let request = RawRequest {
                op,
                slot: 0,
                handle: 0,
                args,
            };
            let reply = RawReply::decode([(); 7].map(|()| garbage(rng, 0)));
            match accept_raw(&request, cancelled, &reply) {
                Err(_) => {}
                Ok(Err(errno)) => assert!(
                    reply.result < 0 && (1..134).contains(&errno) && (errno != 4 || cancelled)
                ),
                Ok(Ok(value)) => {
                    let [first, _, third, _] = reply.extra;
                    assert!(
                        match op {
                            Op::Read | Op::Write | Op::Send | Op::Dirents | Op::PathOf =>
                                value <= args[0],
                            Op::Receive =>
                                value <= args[0] && value <= third && first <= ADDRESS as u64,
                            Op::Readlink => value <= args[1],
                            Op::GetOption => value <= args[2],
                            Op::Name => value <= ADDRESS as u64,
                            Op::Accept =>
                                value <= ADDRESS as u64
                                    && Description::decode(0, reply.extra).is_ok(),
                            Op::Splice => value <= args[3],
                            Op::AddWatch => i32::try_from(value).is_ok(),
                            Op::Flags => u32::try_from(value).is_ok(),
                            Op::QueryProcess => value < u64::from(limen_protocol::call::PID_LIMIT),
                            Op::Open
                            | Op::Epoll
                            | Op::Socket
                            | Op::Pipe
                            | Op::Timerfd
                            | Op::Inotify
                            | Op::OpenProcess
                            | Op::OpenPeer =>
                                value == 0 && Description::decode(0, reply.extra).is_ok(),
                            Op::Getcwd => value < 4096,
                            Op::Credit | Op::SetForeground | Op::SharesFiles => value <= 1,
                            Op::Members => value <= limen_protocol::layout::BUFFER as u64,
                            Op::CpuTime => i64::try_from(value) == Ok(reply.result),
                            Op::CoreFile => value <= 1,
                            Op::CopyMemory => value <= args[2],
                            Op::Particulars => value <= limen_protocol::layout::BUFFER as u64,
                            Op::ProcessOf => value < 1 << 22,
                            Op::NameToHandle => value <= 140,
                            Op::GetXattr | Op::ListXattrs => value <= 64 << 10,
                            Op::QueryRoutes | Op::QueryInterface => value <= 96 << 10,
                            Op::MappedPath | Op::HeldFile => value <= 4096,
                            Op::Ipc | Op::ReadCard => value <= 256 << 10,
                            Op::IpcOpen => value <= 8,
                            Op::Umask => value <= 0o777,
                            Op::Seek | Op::Fcntl => i64::try_from(value) == Ok(reply.result),
                            _ => value == 0,
                        },
                        "{request:?} {reply:?}"
                    );
                }
            }
        }
    });
}

#[test]
fn directory_entries_that_pass_can_be_walked() {
    each_seed(|rng| {
        let mut records = Vec::new();
        for _ in 0..4 {
            let name = Vec::from_iter((0..rng.u8(1..20)).map(|_| rng.u8(b'a'..=b'z')));
            let (start, len) = (records.len(), (20 + name.len()).next_multiple_of(8));
            records.extend([&[1; 16][..], &[len.try_into().unwrap(), 0, 8], &name].concat());
            records.resize(start + len, 0);
        }
        assert_eq!(check_dirents(&records), Ok(()));
        for _ in 0..STEPS {
            let mut spoilt = records[..records.len() - rng.usize(..2)].to_vec();
            let (index, any) = (rng.usize(..spoilt.len()), rng.u8(..));
            spoilt[index] = rng.choice([0, b'/', 8, 24, any]).unwrap();
            let mut rest = if check_dirents(&spoilt).is_ok() {
                &spoilt[..]
            } else {
                &[]
            };
            while !rest.is_empty() {
                let (record, after) =
                    rest.split_at(u16::from_le_bytes([rest[16], rest[17]]).into());
                let name = std::ffi::CStr::from_bytes_until_nul(&record[19..]).unwrap();
                assert!(!name.is_empty() && !name.to_bytes().contains(&b'/'));
                rest = after;
            }
        }
    });
}
