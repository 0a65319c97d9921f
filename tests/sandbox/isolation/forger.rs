//! The test in the library OS's place.
//!
//! The run has an image that does nothing. The test takes that process's three
//! descriptors, and so has all that a program has once it controls its trusted half.

use std::os::fd::OwnedFd;
use std::process::Command;
use std::time::Instant;
use std::{env, fs, ptr, thread};

use clap::Parser;
use limen_protocol::call::{RawReply, RawRequest};
use limen_protocol::layout::{PASS_FD, REGION_FD, Region, SIZE, WAKE_FD};
use limen_protocol::log::Writer;
use limen_protocol::queue::{Consumer, Producer};
use limen_protocol::request::Op;
use limen_test::running::timeout;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::net::{RecvFlags, recv};
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open, pidfd_send_signal,
};

use crate::site::{Site, family, program};

const IMAGE: &str = "LIMEN_TEST_IMAGE";
const LIMIT: &str = "LIMEN_TEST_LIMIT";

#[derive(Parser)]
struct Launcher {
    #[command(flatten)]
    run: limen_cli::run::Args,
}

/// With [`IMAGE`] set, this executable is `limen run` with that image. The harness never starts.
#[used]
// SAFETY: the section holds pointers to C functions, and std's own entry comes first.
#[unsafe(link_section = ".init_array")]
static LAUNCH: extern "C" fn() = {
    extern "C" fn launch() {
        if let Some(image) = env::var_os(IMAGE) {
            let mut sandbox = limen_cli::run::prepare(&Launcher::parse().run).unwrap().0;
            let (limit, limits) = (env::var(LIMIT).unwrap_or_default(), &mut sandbox.limits);
            match limit.split_once('=') {
                Some(("processes", value)) => limits.processes = value.parse().ok(),
                Some((_, value)) => limits.descriptors = value.parse().ok(),
                None => sandbox.image = fs::read(image).unwrap().leak(),
            }
            // SAFETY: no thread starts before `main`.
            std::process::exit(unsafe { sandbox.run() }.into());
        }
    }
    launch
};

fn launcher(site: &Site) -> Command {
    let mut command = site.command(env::current_exe().unwrap());
    command.env(IMAGE, program("idle"));
    command
}

/// A run with these flags, for a [`Forger`] to take over. It has its delegate from the start.
pub fn command(site: &Site, flags: &[&str]) -> Command {
    let mut command = launcher(site);
    command.arg("--buffered").args(flags);
    command
}

/// A run of the real image under one limit, such as `processes=2`. The program comes next.
pub fn limited(site: &Site, limit: &str) -> Command {
    let mut command = launcher(site);
    command.env(LIMIT, limit).arg("--");
    command
}

pub fn map(file: &OwnedFd) -> Region {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping of the whole region, which is never removed.
    unsafe {
        Region::new(
            mmap(ptr::null_mut(), SIZE, access, MapFlags::SHARED, file, 0)
                .unwrap()
                .cast(),
        )
    }
}

pub struct Forger {
    pub region: Region,
    pub fd_receiver: OwnedFd,
    wake: OwnedFd,
    sandbox: OwnedFd,
    requests: Producer<'static>,
    replies: Consumer<'static>,
    log: Writer<'static>,
}

impl Forger {
    pub fn new(supervisor: Pid) -> Self {
        let sandbox = pidfd_open(family(supervisor).1, PidfdFlags::empty()).unwrap();
        let take = |fd| pidfd_getfd(&sandbox, fd, PidfdGetfdFlags::empty()).unwrap();
        let region = map(&take(REGION_FD));
        Self {
            region,
            fd_receiver: take(PASS_FD),
            wake: take(WAKE_FD),
            sandbox,
            requests: Producer::new(region.requests(0)),
            replies: Consumer::new(region.replies(0)),
            log: Writer::new(region.log()),
        }
    }

    pub fn wake(&self) {
        rustix::io::write(&self.wake, &1u64.to_ne_bytes()).unwrap();
    }

    pub fn send(&mut self, request: &RawRequest) {
        assert!(self.requests.push(&request.encode()).unwrap());
        if self.region.delegate_wakeup(0).needs_wakeup() {
            self.wake();
        }
    }

    pub fn has_ended(&self) -> bool {
        let mut ended = [PollFd::new(&self.sandbox, PollFlags::IN)];
        poll(&mut ended, Some(&Timespec::default())).unwrap() == 1
    }

    /// The next reply, unless the delegate ends the run instead.
    pub fn reply(&mut self) -> Option<RawReply> {
        let start = Instant::now();
        loop {
            if let Some(message) = self.replies.pop() {
                return Some(RawReply::decode(message));
            }
            if self.has_ended() {
                return None;
            }
            assert!(start.elapsed() < timeout(), "the delegate does not answer");
            thread::sleep(start.elapsed() / 4);
        }
    }

    /// Asks through a slot, without waiting.
    pub fn ask(&mut self, slot: u32, op: Op, handle: u32, args: &[u64]) {
        let args = std::array::from_fn(|index| args.get(index).copied().unwrap_or(0));
        self.send(&RawRequest {
            op,
            slot,
            handle,
            args,
        });
    }

    /// Makes a call through slot 0, and gives its result.
    #[track_caller]
    pub fn call(&mut self, op: Op, handle: u32, args: &[u64]) -> i64 {
        self.ask(0, op, handle, args);
        let reply = self.reply().expect("the run has ended");
        assert_eq!(reply.slot, 0);
        reply.result
    }

    /// Adds a record to the log, and wakes nobody.
    pub fn append(&mut self, handle: u32, bytes: &[u8]) {
        let place = self.log.reserve(bytes.len()).unwrap().unwrap();
        self.region.log_bytes().write(place.start, bytes);
        self.log.commit(handle, bytes.len());
    }

    /// The run's status is then 137, unless it has failed.
    pub fn kill(&self) {
        _ = pidfd_send_signal(&self.sandbox, Signal::KILL);
        // A child's delegate waits for as long as its channel is here.
        while matches!(
            recv(&self.fd_receiver, &mut [0; 8], RecvFlags::DONTWAIT),
            Ok((1.., _))
        ) {}
    }
}
