//! The real image against a delegate that lies.
//!
//! The test stands between the two: it passes the image's requests to a true
//! delegate, and spoils some of what comes back.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use std::{ptr, thread};

use fastrand::Rng;
use limen_protocol::call::{RawReply, RawRequest};
use limen_protocol::layout::{Region, SIZE, Setting, TEXT};
use limen_protocol::log::Reader;
use limen_protocol::queue::{Consumer, Producer};
use limen_protocol::request::Op;
use limen_test::running::{Running, timeout};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use crate::forger::{self, Forger};
use crate::site::{Site, program, status};

/// Enough of a buffer for every call of `c/wary.c` but the loader's reads.
const RELAYED: usize = 4096;

fn copy(from: Region, to: Region, slot: u32, len: usize) {
    let mut bytes = vec![0; len];
    from.slot(slot).read(0, &mut bytes);
    to.slot(slot).write(0, &bytes);
}

fn spoil(rng: &mut Rng, region: Region, reply: &mut RawReply) {
    match rng.u8(..32) {
        0 => reply.result = rng.i64(..),
        1 => reply.slot = rng.u32(..8),
        2 => region.log().head.store(rng.u64(..), Relaxed),
        3 | 4 => reply.result += rng.i64(1..300),
        5 | 6 => reply.extra[rng.usize(..4)] = rng.u64(..200),
        7..=9 => reply.extra[0] = rng.u64(..6),
        10..=12 => region.stream(rng.u32(3..5))[rng.usize(..2)].store(rng.u64(..), Relaxed),
        13..=20 => reply.result = -rng.i64(1..140),
        _ => (0..8).for_each(|_| {
            region
                .slot(reply.slot)
                .write(rng.usize(..64), &[rng.u8(..)])
        }),
    }
}

/// Runs the program with one reply in `odds` spoilt. Gives its status and the image's exit message.
fn deceive(site: &Site, seed: u64, odds: u32) -> (Option<i32>, String) {
    let wary = program("wary");
    let honest = Running::start(forger::command(site, &["--rw", ".", "--"]).arg(&wary));
    let mut forger = Forger::new(honest.pid());

    let file = memfd_create("region", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, SIZE as u64).unwrap();
    let region = forger::map(&file);
    region
        .program()
        .write(0, wary.as_os_str().as_encoded_bytes());
    for (setting, value) in [
        (Setting::Vprocs, 1),
        (Setting::Delegates, 1),
        (Setting::Pid, 100),
        (Setting::SoftFiles, 64),
        (Setting::HardFiles, 64),
    ] {
        region.setting(setting).store(value, Relaxed);
    }
    let mut image = site.command(site.path("image"));
    image.arg0(&wary);
    image
        .stdin(file)
        .stderr(forger.fd_receiver.try_clone().unwrap());
    image.stdout(eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC).unwrap());
    // SAFETY: it makes one system call, as the launcher does. Without it only root gets a filter.
    unsafe { image.pre_exec(|| Ok(rustix::thread::set_no_new_privs(true)?)) };
    let mut image = Running::start(&mut image);

    let (mut requests, mut replies) = (
        Consumer::new(region.requests(0)),
        Producer::new(region.replies(0)),
    );
    let (mut log, mut rng, mut loaded) = (Reader::new(region.log()), Rng::with_seed(seed), false);
    let (began, mut idle) = (Instant::now(), Instant::now());
    loop {
        assert!(began.elapsed() < timeout(), "seed {seed}: the image hangs");
        if let Some(message) = requests.pop() {
            let request = RawRequest::decode(message).unwrap();
            log.refresh().unwrap();
            while log.pop().unwrap().is_some() {}
            log.release();
            let mut reply = RawReply {
                slot: request.slot,
                ..RawReply::default()
            };
            if request.op == Op::Stream {
                // Bytes of no meaning, and then the end of the input.
                let words = region.stream(request.handle);
                words[0].store(rng.u64(..=request.args[0].min(500)), Relaxed);
                words[1].store(1 << 32, Relaxed);
            } else {
                copy(region, forger.region, request.slot, RELAYED);
                forger.send(&request);
                reply = forger.reply().expect("the true delegate has ended");
                let read = usize::try_from(reply.result)
                    .ok()
                    .filter(|_| request.op == Op::Read);
                copy(forger.region, region, request.slot, read.unwrap_or(RELAYED));
            }
            // A delegate that never answers can keep any process from ending.
            if loaded && request.op != Op::Exit && rng.u32(..odds) == 0 {
                let succeeded = reply.result >= 0;
                spoil(&mut rng, region, &mut reply);
                // Keep the true delegate in step with a handle that the image never got.
                let new = match request.op {
                    Op::Open => &request.args[1..2],
                    Op::SocketPair => &request.args[..2],
                    _ => &[],
                };
                for &handle in new.iter().filter(|_| succeeded && reply.result < 0) {
                    forger.call(Op::Close, handle.try_into().unwrap(), &[]);
                }
            }
            loaded |= request.op == Op::Umask;
            assert!(replies.push(&reply.encode()).unwrap());
            idle = Instant::now();
        } else if status(image.pid(), "State").unwrap().starts_with('Z') {
            break;
        } else {
            // It may have been told EAGAIN, or that a ring is empty.
            for handle in 0..8 {
                region.stream(handle)[1].fetch_or(1 << 32, Relaxed);
                region.events().raise(handle);
            }
            thread::sleep(idle.elapsed() / 4);
        }
        let wakeup = region.libos_wakeup();
        if wakeup.needs_wakeup() {
            // SAFETY: the address only names the futex.
            unsafe {
                libc::syscall(
                    libc::SYS_futex,
                    ptr::from_ref(wakeup.0),
                    libc::FUTEX_WAKE,
                    i32::MAX,
                )
            };
        }
    }
    forger.kill();
    let mut words = [0; TEXT];
    region.exit_message().read(0, &mut words);
    (
        image.finish().status,
        String::from_utf8_lossy(&words)
            .trim_end_matches('\0')
            .into(),
    )
}

#[test]
fn no_lie_crashes_the_image_or_reaches_the_program() {
    let site = Site::new();
    fs::write(site.path("image"), limen_host::IMAGE).unwrap();
    fs::set_permissions(site.path("image"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(site.path("file"), [7; 4000]).unwrap();
    symlink("somewhere", site.path("link")).unwrap();
    assert_eq!(deceive(&site, 0, u32::MAX), (Some(0), String::new()));

    let (mut survived, mut refused) = (0, 0);
    for seed in 0..32 {
        match deceive(&site, seed, if seed % 2 == 0 { 4 } else { 24 }) {
            (Some(0), _) => survived += 1,
            (Some(125), words) if words.starts_with("the delegate broke the protocol") => {
                refused += 1
            }
            other => panic!("seed {seed}: {other:?}"),
        }
    }
    assert!(
        survived > 0 && refused > 0,
        "{survived} survived, {refused} refused"
    );
}
