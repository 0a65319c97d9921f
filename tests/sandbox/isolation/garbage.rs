//! Whatever the sandbox writes, the delegate keeps its contract or ends the run in order.

use std::os::unix::fs::symlink;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use limen_protocol::call::{CWD, RawRequest};
use limen_protocol::layout::{BUFFER, Counter, HANDLES, STREAMS, TEXT};
use limen_protocol::log::{REMARK, TRACE};
use limen_protocol::request::Op;
use limen_protocol::request::accept_raw;
use limen_test::place::ios;
use limen_test::running::{Running, eventually};

use crate::forger::{self, Forger};
use crate::guest::word;
use crate::site::{Site, program};

/// Each stays within the site, even if the policy should fail.
const NAMES: &[&str] = &[
    "rw",
    "rw/file",
    "rw/sub/",
    "rw/new",
    "rw/out",
    "ro/file",
    "ro",
    "secret/file",
    "file",
    "x",
];

fn start(site: &Site, seed: u64) -> (Running, Forger) {
    let io = ios()[limen_protocol::size(seed) % ios().len()];
    let flags = ["--io", io, "--ro", "ro", "--rw", "rw", "--stats", "--"];
    let running = Running::start(forger::command(site, &flags).arg(program("idle")));
    let forger = Forger::new(running.pid());
    (running, forger)
}

/// True if the delegate has found the corruption.
#[track_caller]
fn finish(mut running: Running, forger: &Forger) -> bool {
    forger.kill();
    let outcome = running.finish();
    let noticed = outcome
        .stderr
        .contains("limen run: the sandbox has corrupted shared memory");
    let is_text = !outcome
        .stderr
        .contains(|c: char| c.is_control() && c != '\n');
    let has_stats = outcome
        .stderr
        .lines()
        .last()
        .is_some_and(|line| line.starts_with('{'));
    assert!(
        is_text && has_stats && !outcome.stderr.contains("panicked"),
        "{outcome}"
    );
    assert!(
        outcome.status == Some(125) || (outcome.status == Some(137) && !noticed),
        "{outcome}"
    );
    noticed
}

/// Mostly values near a limit or a meaning.
fn number(rng: &mut Rng) -> u64 {
    let edges = [
        0,
        128,
        4096,
        BUFFER as u64,
        HANDLES.into(),
        1 << 31,
        1 << 32,
        1 << 63,
        CWD.into(),
    ];
    match rng.u8(..8) {
        0 | 1 => 0,
        2..=4 => rng.u64(..8),
        5 => 1 << rng.u8(..24),
        6 => rng
            .choice(edges)
            .unwrap()
            .wrapping_add(rng.u64(..3))
            .wrapping_sub(1),
        _ => rng.u64(..),
    }
}

/// A request that is often nearly right. `fresh` is the first of two unused handles.
fn invent(rng: &mut Rng, forger: &Forger, fresh: u64) -> RawRequest {
    // These would stop or end the run, change its user, or flush the machine's disk.
    let ops = Op::ALL.iter().filter(|op| {
        !matches!(
            op,
            Op::Cancel
                | Op::Stop
                | Op::Exit
                | Op::Kill
                | Op::SetIds
                | Op::SetGroups
                | Op::Syncfs
                | Op::SyncAll
        )
    });
    let op = *rng.choice(ops.collect::<Vec<_>>()).unwrap();
    let mut args = [(); 6].map(|()| number(rng));
    let names = [(); 2].map(|()| *rng.choice(NAMES).unwrap());
    let buffer = forger.region.slot(0);
    buffer.write(0, &[0; 512]);
    buffer.write(0, names.concat().as_bytes());
    let is_path_call = (Op::Open as u8..=Op::Chdir as u8).contains(&(op as u8));
    if is_path_call && rng.u8(..4) > 0 {
        args[0] = names[0].len() as u64;
    }
    match op {
        // A link's text must not start with the slash in the middle of a name.
        Op::Rename | Op::Link | Op::Symlink => {
            args[..3].copy_from_slice(&[names[0].len() as u64, names[1].len() as u64, CWD.into()]);
        }
        Op::Open | Op::Memfd | Op::IpcOpen => args[1] = fresh,
        Op::Pipe | Op::SocketPair => args[..2].copy_from_slice(&[fresh, fresh + 1]),
        Op::Eventfd | Op::Epoll | Op::Accept | Op::Timerfd | Op::Inotify | Op::OpenPeer => {
            args[0] = fresh
        }
        Op::OpenProcess => args[0] = fresh,
        Op::Socket => args[..3].copy_from_slice(&[fresh, rng.u64(1..3), rng.u64(1..3)]),
        Op::Fallocate => args[2] %= 1 << 16,
        _ => {}
    }
    let handle = match rng.u8(..8) {
        0 => limen_protocol::split(number(rng)).0.max(3),
        1..=4 if is_path_call => CWD,
        _ => limen_protocol::split(fresh.saturating_sub(rng.u64(..12)).max(3)).0,
    };
    RawRequest {
        op,
        slot: 0,
        handle,
        args,
    }
}

#[test]
fn any_request_gets_a_reply_within_the_contract() {
    for seed in 0..4 {
        let (site, mut rng) = (Site::new(), Rng::with_seed(seed));
        symlink(site.path("secret/file"), site.path("rw/out")).unwrap();
        let before = site.fingerprint();
        let (running, mut forger) = start(&site, seed);
        let (mut fresh, mut successes) = (3, 0);
        for _ in 0..2500 {
            let request = invent(&mut rng, &forger, fresh);
            forger.send(&request);
            // It may be waiting for a lock or a FIFO.
            forger.ask(0, Op::Cancel, 0, &[]);
            let reply = forger
                .reply()
                .unwrap_or_else(|| panic!("seed {seed}: {request:?} ends the run"));
            let checked = accept_raw(&request, true, &reply);
            assert!(checked.is_ok(), "seed {seed}: {request:?} gives {reply:?}");
            successes += u32::from(reply.result >= 0);
            match request.op {
                _ if reply.result < 0 => {}
                Op::Pipe | Op::SocketPair => fresh += 2,
                Op::Open | Op::Memfd | Op::Eventfd | Op::Socket | Op::Accept => fresh += 1,
                Op::IpcOpen | Op::OpenProcess => fresh += 1,
                Op::Epoll | Op::Timerfd | Op::Inotify | Op::OpenPeer => fresh += 1,
                _ => {}
            }
        }
        assert!(
            successes > 250,
            "seed {seed}: the requests are too wild to reach far"
        );
        assert!(!finish(running, &forger));
        assert_eq!(site.fingerprint(), before);
        assert!(site.is_cleaned_up());
    }
}

#[test]
fn garbage_in_the_region_ends_the_run_in_order() {
    let mut noticed = 0;
    for seed in 0..24 {
        let (site, mut rng) = (Site::new(), Rng::with_seed(seed));
        let before = site.fingerprint();
        let (running, mut forger) = start(&site, seed);
        let region = forger.region;
        for (handle, path, flags) in [(3, "rw/file", libc::O_RDWR), (4, "ro/file", libc::O_RDONLY)]
        {
            region.slot(0).write(0, path.as_bytes());
            assert_eq!(
                forger.call(Op::Open, CWD, &[7, handle.into(), word(flags)]),
                0
            );
            assert_eq!(forger.call(Op::Stream, handle, &[4]), 0);
        }
        let mut text = [0; TEXT];
        rng.fill(&mut text);
        region.exit_message().write(0, &text);
        let log = region.log();
        for _ in 0..rng.u8(1..8) {
            forger.append(
                rng.choice([3, 4, TRACE, REMARK]).unwrap(),
                &text[..rng.usize(..TEXT)],
            );
        }
        let one = std::slice::from_ref::<AtomicU64>;
        let targets = [
            &region.requests(0)[..80],
            &region.replies(0)[..80],
            &log.ring[..4],
            one(log.tail),
            one(log.head),
            region.stream(3),
            region.stream(4),
            one(region.libos_wakeup().0),
            one(region.delegate_wakeup(0).0),
            one(region.counter(0, Counter::Traps)),
        ];
        for _ in 0..rng.u8(1..100) {
            let target = rng.choice(targets).unwrap();
            rng.choice(target).unwrap().store(number(&mut rng), Relaxed);
            region.room().raise(if rng.bool() {
                rng.u32(3..5)
            } else {
                rng.u32(..STREAMS)
            });
            forger.wake();
        }
        // Let the delegate see all of it.
        let wakeup = region.delegate_wakeup(0);
        wakeup.finish_wait();
        forger.wake();
        eventually(|| (forger.has_ended() || wakeup.0.load(Relaxed) != 0).then_some(())).unwrap();
        noticed += u32::from(finish(running, &forger));
        assert_eq!(site.fingerprint(), before, "seed {seed}");
        assert!(site.is_cleaned_up());
    }
    assert!(noticed > 0);
}

#[test]
fn a_broken_rule_is_named() {
    type Breach = fn(&mut Forger);
    let breaches: [(Breach, &str); 4] = [
        (
            |forger| forger.ask(0, Op::Eventfd, 0, &[1]),
            "0x1 cannot be a new handle",
        ),
        (
            |forger| forger.ask(0, Op::Eventfd, 0, &[1 << 40]),
            "cannot be a new handle",
        ),
        (
            |forger| forger.ask(1 << 20, Op::Sync, 0, &[]),
            "cannot be a request",
        ),
        (
            |forger| forger.append(9, b"for nobody"),
            "0x9 cannot be a buffered handle",
        ),
    ];
    for (breach, message) in breaches {
        let site = Site::new();
        let (mut running, mut forger) = start(&site, 0);
        breach(&mut forger);
        forger.wake();
        running.finish().exits(125).complains(&[message]);
    }
}
