//! The launcher's side of a run: relay the streams, keep the deadlines, judge the end.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};

use crate::log::OUT_OF_MEMORY;
use crate::qemu::Qemu;
use crate::wire::{self, Message, Ports};

/// How long a failed run waits for its last output to be read.
const LAST_OUTPUT: Duration = Duration::from_secs(2);

/// How long QEMU may take to exit after it has closed its ports.
const EXITING: Duration = Duration::from_secs(30);

pub struct Limits {
    /// For the whole run.
    pub whole: Option<Duration>,
    /// For each phase that is not the command's: boot, clean-up and power-off.
    pub phase: Duration,
}

enum Event {
    Said(Message),
    /// stdout or stderr has been copied to its end.
    Drained(Result<()>),
    /// The control port closed, so QEMU is exiting.
    Gone,
}

/// Sees the guest through to its end, and returns the command's status.
pub fn supervise((qemu, ports): (Qemu, Ports), limits: &Limits) -> Result<u8> {
    let events = relay(&ports).context("cannot relay the standard streams")?;
    let outcome = follow(&events, &ports.control, limits);
    let grace = if outcome.is_ok() {
        EXITING
    } else {
        Duration::ZERO
    };
    let (exit, log) = qemu.stop(grace).context("cannot stop QEMU")?;
    // The channel closes when the relays have finished.
    while events.recv_timeout(LAST_OUTPUT).is_ok() {}

    let reason = match (outcome, log.report()) {
        (Ok(Some(status)), None) if exit.success() => return Ok(status),
        // The kernel's dump of its memory would only bury the reason.
        _ if log.ran_out_of_memory() => bail!(OUT_OF_MEMORY),
        (Ok(_), Some(report)) => format!("the kernel reported: {report}{}", log.advice()),
        (Ok(None), None) if exit.success() => "the guest stopped before the command ended".into(),
        (Ok(_), None) => format!("QEMU failed ({exit})"),
        (Err(error), _) => format!("{error:#}"),
    };
    match log.excerpt().as_str() {
        "" => bail!("{reason}"),
        excerpt => bail!("{reason}\n--- guest log ---\n{excerpt}"),
    }
}

/// Starts a thread for each port. All end with QEMU, unless their output is blocked.
fn relay(ports: &Ports) -> io::Result<Receiver<Event>> {
    let own = |fd: BorrowedFd| fd.try_clone_to_owned().map(File::from);
    let (sender, events) = mpsc::channel();
    // Errors from `Sender::send` are dropped: they mean that the run is over.
    let spawn = |work: Box<dyn FnOnce(Sender<Event>) + Send>| {
        let sender = sender.clone();
        thread::Builder::new().spawn(move || work(sender)).map(drop)
    };

    let (stdin, port) = (own(io::stdin().as_fd())?, ports.stdin.try_clone()?);
    spawn(Box::new(move |_running| {
        // This fails only when the guest has gone, which the control port shows too.
        let _ = wire::send(stdin, &port);
    }))?;
    for (name, port, sink) in [
        (
            "stdout",
            ports.stdout.try_clone()?,
            own(io::stdout().as_fd())?,
        ),
        (
            "stderr",
            ports.stderr.try_clone()?,
            own(io::stderr().as_fd())?,
        ),
    ] {
        spawn(Box::new(move |sender| {
            let outcome =
                wire::receive(&port, sink).with_context(|| format!("cannot write to {name}"));
            let _ = sender.send(Event::Drained(outcome));
        }))?;
    }
    let control = ports.control.try_clone()?;
    spawn(Box::new(move |sender| {
        while let Ok(message) = Message::read(&control) {
            let _ = sender.send(Event::Said(message));
        }
        let _ = sender.send(Event::Gone);
    }))?;
    Ok(events)
}

/// Follows the run until QEMU exits. Returns the command's status, if the agent gave one.
fn follow(events: &Receiver<Event>, control: &File, limits: &Limits) -> Result<Option<u8>> {
    let deadline = |limit: Duration, what: &str| {
        let reason = format!("{what} after {} s", limit.as_secs_f64());
        Some((Instant::now().checked_add(limit)?, reason))
    };
    let whole = limits.whole.and_then(|limit| deadline(limit, "timed out"));
    let mut phase = deadline(limits.phase, "the guest had not booted");
    let mut status = None;
    let mut open_streams = 2;
    loop {
        let event = match whole.iter().chain(&phase).min() {
            None => events.recv().unwrap_or(Event::Gone),
            Some((at, reason)) => {
                match events.recv_timeout(at.saturating_duration_since(Instant::now())) {
                    Ok(event) => event,
                    Err(RecvTimeoutError::Disconnected) => Event::Gone,
                    Err(RecvTimeoutError::Timeout) => bail!("{reason}"),
                }
            }
        };
        match event {
            Event::Said(Message::Booted) => phase = None,
            Event::Said(Message::Finishing) => {
                phase = deadline(limits.phase, "the guest had not cleaned up")
            }
            // The reader of the output may take as long as it likes.
            Event::Said(Message::Exited(code)) => (status, phase) = (Some(Ok(code)), None),
            Event::Said(Message::Failed(reason)) => {
                (status, phase) = (Some(Err(anyhow!(reason))), None)
            }
            Event::Drained(outcome) => {
                outcome?;
                open_streams -= 1;
            }
            Event::Gone if open_streams > 0 => return Ok(None),
            Event::Gone => return status.transpose(),
        }
        // Output may still be queued in QEMU when the agent has written it all,
        // so the guest stays up until it has arrived.
        if status.is_some() && open_streams == 0 {
            wire::send_stop(control).context("QEMU ended early")?;
            phase = deadline(limits.phase, "the guest had not powered off");
        }
    }
}
