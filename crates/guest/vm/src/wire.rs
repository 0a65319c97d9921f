//! What crosses the virtio serial ports. Launcher and agent both use this file.
//!
//! Each standard stream has a port of its own, so a slow reader holds up only
//! its own stream. QEMU may drop what is in flight when a port closes, so none
//! does: bytes travel in frames, and an empty frame ends the stream. A byte sent
//! the other way says that the reader has gone.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;

/// With its length, a frame fits the 32 KiB that the guest's driver takes in one write.
const MAX_PAYLOAD: usize = 32 * 1024 - size_of::<u16>();

/// One side's ends of the ports, which are numbered from 1 in this order.
pub struct Ports {
    pub control: File,
    pub stdin: File,
    pub stdout: File,
    pub stderr: File,
}

impl Ports {
    pub fn open<E>(mut open: impl FnMut(u32) -> Result<File, E>) -> Result<Self, E> {
        Ok(Self {
            control: open(1)?,
            stdin: open(2)?,
            stdout: open(3)?,
            stderr: open(4)?,
        })
    }
}

/// What the agent says on the control port.
#[derive(Debug, PartialEq)]
pub enum Message {
    /// The guest is set up and the command comes next.
    Booted,
    /// The command has ended; the clean-up and the checks come next.
    Finishing,
    /// The last message of a sound run, with the command's status.
    Exited(u8),
    /// The last message of any other run, with the reason.
    Failed(String),
}

impl Message {
    pub fn write(&self, port: &File) -> io::Result<()> {
        let mut payload = match self {
            Self::Booted => vec![b'B'],
            Self::Finishing => vec![b'C'],
            Self::Exited(status) => vec![b'E', *status],
            Self::Failed(reason) => [b"F", reason.as_bytes()].concat(),
        };
        payload.truncate(MAX_PAYLOAD);
        write_frame(port, &payload)
    }

    pub fn read(port: &File) -> io::Result<Self> {
        match read_frame(port)?.as_slice() {
            [b'B'] => Ok(Self::Booted),
            [b'C'] => Ok(Self::Finishing),
            [b'E', status] => Ok(Self::Exited(*status)),
            [b'F', reason @ ..] => Ok(Self::Failed(String::from_utf8_lossy(reason).into())),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }
}

/// Tells the other side to stop: a sender to end its stream, the agent to power off.
pub fn send_stop(mut port: &File) -> io::Result<()> {
    port.write_all(&[0])
}

/// Sends `source` until it ends or the other side wants no more.
///
/// A source that cannot be read, like the stdin that `nohup` leaves, counts as ended.
pub fn send(mut source: File, port: &File) -> io::Result<()> {
    let mut buffer = vec![0; MAX_PAYLOAD];
    loop {
        let mut fds = [
            PollFd::new(port, PollFlags::IN),
            PollFd::new(&source, PollFlags::IN),
        ];
        retry_on_intr(|| poll(&mut fds, None))?;
        if !fds[0].revents().is_empty() {
            break;
        }
        // Reading the terminal from the background would stop the whole process.
        if tcgetpgrp(&source).is_ok_and(|foreground| foreground != getpgrp()) {
            let pause = Timespec {
                tv_sec: 0,
                tv_nsec: 100_000_000,
            };
            retry_on_intr(|| poll(&mut fds[..1], Some(&pause)))?;
            continue;
        }
        match source.read(&mut buffer) {
            Err(error)
                if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
            Ok(0) | Err(_) => break,
            Ok(len) => write_frame(port, &buffer[..len])?,
        }
    }
    drop(source);
    write_frame(port, &[])
}

/// Copies a stream to `sink` until the stream or the port ends.
///
/// Fails only if the sink does, and not because its reader has gone.
pub fn receive(port: &File, sink: File) -> io::Result<()> {
    let mut outcome = Ok(());
    while let Some(payload) = read_frame(port).ok().filter(|payload| !payload.is_empty()) {
        if outcome.is_ok() {
            outcome = write_blocking(&sink, &payload);
            if outcome.is_err() && send_stop(port).is_err() {
                break;
            }
        }
    }
    outcome.or_else(|error| match error.kind() {
        ErrorKind::BrokenPipe => Ok(()),
        _ => Err(error),
    })
}

/// `write_all` for a descriptor that another process may have made non-blocking.
fn write_blocking(mut sink: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match sink.write(bytes) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(len) => bytes = &bytes[len..],
            Err(error)
                if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) =>
            {
                retry_on_intr(|| poll(&mut [PollFd::new(sink, PollFlags::OUT)], None))?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn write_frame(mut port: &File, payload: &[u8]) -> io::Result<()> {
    let len = u16::try_from(payload.len()).map_err(io::Error::other)?;
    port.write_all(&[&len.to_le_bytes(), payload].concat())
}

fn read_frame(mut port: &File) -> io::Result<Vec<u8>> {
    let mut len = [0; 2];
    port.read_exact(&mut len)?;
    let mut payload = vec![0; u16::from_le_bytes(len).into()];
    port.read_exact(&mut payload)?;
    Ok(payload)
}
