//! The library OS's messages, and its rings while the other half writes what it likes.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use limen_protocol::call::{RawReply, RawRequest};
use limen_protocol::log::{Log, Reader, Writer};
use limen_protocol::request::{Op, accept_raw};
use limen_protocol::stream::{self, Drainer, Filler};
use limen_protocol::{Corrupt, contract, control, layout, queue, split};

use crate::input::Input;

/// The bytes of each ring.
const CAPACITY: u32 = 128;

fn call(mut input: Input) -> Result<(), Corrupt> {
    let message = [(); 7].map(|()| input.word());
    let request = RawRequest::decode(message)?;
    assert!(request.encode() == message && request.slot < layout::SLOTS);
    let reply = RawReply::decode([(); 7].map(|()| input.word()));
    assert_eq!(RawReply::decode(reply.encode()), reply);
    match accept_raw(&request, input.byte() & 1 == 1, &reply)? {
        Err(errno) => assert!(reply.result < 0 && (1..128).contains(&errno)),
        Ok(count) => {
            assert_eq!(i64::try_from(count), Ok(reply.result));
            let is_transfer = matches!(request.op, Op::Read | Op::Write | Op::Send | Op::Receive);
            assert!(!is_transfer || count <= request.args[0]);
        }
    }
    Ok(())
}

/// Walks accepted records as libc's `readdir` would.
fn dirents(mut records: &[u8]) -> Result<(), Corrupt> {
    contract::check_dirents(records)?;
    while !records.is_empty() {
        let (record, rest) =
            records.split_at(u16::from_le_bytes([records[16], records[17]]).into());
        let name = std::ffi::CStr::from_bytes_until_nul(&record[19..]).unwrap();
        assert!(!name.is_empty() && !name.to_bytes().contains(&b'/'));
        records = rest;
    }
    Ok(())
}

fn control_messages(bytes: &[u8]) -> bool {
    let mut seen = 0;
    let walked = control::for_each(&mut bytes.to_vec(), (), |_, data| {
        assert_eq!(data.len() / 4, control::numbers(data).count());
        seen += control::HEADER + data.len();
        Ok(())
    });
    assert!(seen <= bytes.len());
    walked.is_ok()
}

fn inside(range: &Range<usize>) -> u32 {
    assert!(range.start <= range.end && range.end <= CAPACITY as usize);
    split(range.len() as u64).0
}

/// Each step is a move of one end of one structure, or a store to any shared word.
fn rings(mut input: Input) -> Result<(), Corrupt> {
    let memory = [const { AtomicU64::new(0) }; 18 + stream::WORDS + queue::words(2)];
    let (log, rest) = memory.split_at(18);
    let (stream, queue) = rest.split_at(stream::WORDS);
    let log = || Log {
        tail: &log[0],
        head: &log[1],
        ring: &log[2..],
    };
    let (mut writer, mut reader) = (Writer::new(log()), Reader::new(log()));
    let (mut filler, mut drainer) = (
        Filler::new(stream, CAPACITY),
        Drainer::new(stream, CAPACITY),
    );
    let (mut producer, mut consumer) = (queue::Producer::new(queue), queue::Consumer::new(queue));
    while !input.is_empty() {
        let [step, number] = input.take();
        match step % 8 {
            0 => memory[usize::from(number) % memory.len()].store(input.word(), Relaxed),
            1 => {
                if let Some(room) = writer.reserve(usize::from(number) % 33)? {
                    writer.commit(inside(&room), room.len());
                }
            }
            2 => {
                reader.refresh()?;
                while let Some(record) = reader.pop()? {
                    inside(&record.bytes);
                }
                reader.release();
            }
            3 => {
                let room = inside(&filler.room()?);
                filler.commit(room.min(number.into()));
            }
            4 => assert!(filler.leftovers()?.iter().map(inside).sum::<u32>() <= CAPACITY),
            5 => {
                let unread: u32 = drainer.unread()?.iter().map(inside).sum();
                assert!(unread <= CAPACITY);
                _ = drainer.consume(unread.min(number.into()));
            }
            6 => _ = producer.push(&[number.into(); 7])?,
            _ => _ = consumer.pop(),
        }
    }
    Ok(())
}

/// The first byte says what the rest is.
pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    match input.byte() % 4 {
        0 => call(input).is_ok(),
        1 => dirents(input.0).is_ok(),
        2 => control_messages(input.0),
        _ => rings(input).is_ok(),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |kind: u8, words: &[u64]| {
        let bytes = words.iter().flat_map(|word| word.to_le_bytes());
        [kind].into_iter().chain(bytes).collect::<Vec<_>>()
    };
    let call = |&op: &Op| seed(0, &[op as u64, 64, 64, 64, 64, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
    let mut seeds: Vec<_> = Op::ALL.iter().map(call).collect();
    seeds.push(seed(1, &[1, 1, 24 | (u64::from(b'a') << 24)]));
    seeds.push(seed(2, &[20, 1 | (1 << 32), 3]));
    let steps = (1..8).cycle().take(70).flat_map(|step| [step, 30]);
    seeds.push([3].into_iter().chain(steps).collect());
    seeds
}
