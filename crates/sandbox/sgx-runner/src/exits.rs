//! What the enclave asks of this process, and the clock that it is shown.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::enclave::Exit;
use limen_protocol::layout::WAKE_FD;
use limen_protocol::plan::InjectedFault;
use limen_protocol::service::MAILBOX;
use limen_protocol::wakeup::ASLEEP;
use linux_raw_sys::general::*;
use syscalls::Sysno;

use crate::runtime::{call, exit, fatal};
use crate::start::HOST;
use crate::{forbidden, inject, mappings};

/// Where the socket of the attestation service is kept.
pub const SERVICE_FD: usize = 2;

const SECOND: u64 = 1_000_000_000;
/// Nanoseconds between readings of the clocks that keep step with the monotonic one.
const OFFSETS_PERIOD: u64 = SECOND / 10;
/// How often an awaited reply is polled for before each yield, and how many yields it gets.
const POLLS: u32 = 64;
const YIELDS: u32 = 64;

/// Not through the vDSO: that reads the time stamp counter, which the emulator forbids.
fn clock(id: u32) -> u64 {
    let mut time = [0u64; 2];
    // SAFETY: it writes `time` alone.
    let _ = unsafe { call(Sysno::clock_gettime, [id as usize, &raw mut time as usize]) };
    time[0] * SECOND + time[1]
}

pub fn publish_time() {
    HOST.now
        .store(inject::skew(clock(CLOCK_MONOTONIC)), Relaxed);
}

pub fn publish_offsets() {
    static DUE: AtomicU64 = AtomicU64::new(0);
    if HOST.now.load(Relaxed) < DUE.load(Relaxed) {
        return;
    }
    for id in [
        CLOCK_REALTIME,
        CLOCK_MONOTONIC_RAW,
        CLOCK_BOOTTIME,
        CLOCK_TAI,
    ] {
        // In this order a delay makes the clock late, and so it need not stand still afterwards.
        let offset = clock(id).wrapping_sub(clock(CLOCK_MONOTONIC));
        HOST.offsets[id as usize].store(offset, Relaxed);
    }
    DUE.store(HOST.now.load(Relaxed) + OFFSETS_PERIOD, Relaxed);
}

fn yield_now() {
    // SAFETY: it touches no memory.
    let _ = unsafe { call(Sysno::sched_yield, []) };
}

fn futex(word: u64, operation: u32, deadline: u64) {
    let time = [deadline / SECOND, deadline % SECOND];
    let time = (deadline != u64::MAX).then_some(time.as_ptr() as usize);
    let [operation, value, any] = [operation, ASLEEP, u32::MAX].map(|it| it as usize);
    let arguments = [word as usize, operation, value, time.unwrap_or(0), 0, any];
    // SAFETY: it only reads the word and the time.
    let _ = unsafe { call(Sysno::futex, arguments) };
}

/// Gives the length of the answer, or 0 if there is none.
fn ask(len: usize) -> u64 {
    let transfer = |number, len| loop {
        // SAFETY: it reads or writes the mailbox, which is atomics, and at most all of it.
        match unsafe { call(number, [SERVICE_FD, HOST.mailbox.as_ptr() as usize, len]) } {
            Err(syscalls::Errno::EINTR) => {}
            outcome => break outcome,
        }
    };
    let sent = transfer(Sysno::write, len.clamp(1, MAILBOX));
    sent.and_then(|_| transfer(Sysno::read, MAILBOX))
        .unwrap_or(0) as u64
}

pub fn wake(word: u64) {
    futex(word, FUTEX_WAKE_BITSET, u64::MAX);
}

fn await_reply(word: &AtomicU64, value: u64) {
    for _ in 0..YIELDS {
        for _ in 0..POLLS {
            if word.load(Relaxed) == value {
                return inject::corrupt_reply(word);
            }
            core::hint::spin_loop();
        }
        yield_now();
    }
}

/// Does what an exit asks, and gives the results.
pub fn serve([number, first, second, third]: [u64; 4]) -> [u64; 2] {
    match Exit::ALL.get(number as usize) {
        Some(Exit::End)
            if inject::is(InjectedFault::LateEntry) || inject::is(InjectedFault::Storm) => {}
        Some(Exit::End) => exit(first as usize),
        // A tick, or another thread, got in between the end and the exit that tells of it.
        Some(Exit::Refused) if first != 0 && !inject::is(InjectedFault::LateEntry) => {
            exit(first as usize - 1)
        }
        Some(Exit::Refused) => fatal(format_args!("the enclave refused to be entered")),
        Some(Exit::Yield) => {
            let [start, before] = [(); 2].map(|()| clock(CLOCK_MONOTONIC));
            yield_now();
            // Without what reading the clock takes.
            let took = (clock(CLOCK_MONOTONIC) - before).saturating_sub(before - start);
            return [took, 0];
        }
        Some(Exit::Sleep) => {
            futex(first, FUTEX_WAIT_BITSET, second);
            publish_offsets();
        }
        Some(Exit::Wake) => wake(first),
        Some(Exit::WakeDelegate) => {
            let one = 1u64;
            // SAFETY: it reads `one`.
            let _ = unsafe { call(Sysno::write, [WAKE_FD as usize, &raw const one as usize, 8]) };
        }
        Some(Exit::Protect) => {
            forbidden::patch(first, second, third);
            return [mappings::protect(first, second, third) as u64, 0];
        }
        Some(Exit::Time) => {}
        Some(Exit::CpuTime) => return [clock(CLOCK_PROCESS_CPUTIME_ID), 0],
        Some(Exit::Cpuid) => return forbidden::cpuid(first as u32, second as u32),
        // SAFETY: the address is not checked, as the enclave can write all our memory anyway.
        // Such a write is contained by the filter, and a bad address ends the run in `on_signal`.
        Some(Exit::Await) => await_reply(unsafe { &*(first as *const AtomicU64) }, second),
        Some(Exit::Ask) => return [ask(first as usize), 0],
        Some(Exit::Handled) | None => fatal(format_args!("the enclave left for no known reason")),
    }
    [0; 2]
}
