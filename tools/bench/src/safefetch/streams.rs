//! Pairs of connected descriptors, and a thread at the far end.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread;

use anyhow::{Result, anyhow};

pub const LOOPBACK: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);

/// One end of a connection.
pub struct End {
    pub input: File,
    pub output: File,
}

pub type Connect = fn() -> Result<[End; 2]>;

fn socket(fd: impl Into<OwnedFd>) -> Result<End> {
    let input = File::from(fd.into());
    let output = input.try_clone()?;
    Ok(End { input, output })
}

pub fn pipes() -> Result<[End; 2]> {
    let (there, back) = (rustix::pipe::pipe()?, rustix::pipe::pipe()?);
    let end = |input: OwnedFd, output: OwnedFd| End {
        input: input.into(),
        output: output.into(),
    };
    Ok([end(back.0, there.1), end(there.0, back.1)])
}

pub fn unix() -> Result<[End; 2]> {
    let (a, b) = UnixStream::pair()?;
    Ok([socket(a)?, socket(b)?])
}

pub fn tcp() -> Result<[End; 2]> {
    let listener = TcpListener::bind(LOOPBACK)?;
    let a = TcpStream::connect(listener.local_addr()?)?;
    let b = listener.accept()?.0;
    a.set_nodelay(true)?;
    b.set_nodelay(true)?;
    Ok([socket(a)?, socket(b)?])
}

pub fn udp() -> Result<[End; 2]> {
    let (a, b) = (UdpSocket::bind(LOOPBACK)?, UdpSocket::bind(LOOPBACK)?);
    a.connect(b.local_addr()?)?;
    b.connect(a.local_addr()?)?;
    Ok([socket(a)?, socket(b)?])
}

/// Runs `work` at one end. The other reads, in blocks of `size`, until one starts with 0,
/// and sends each back if `echo`.
pub fn with_peer(
    [mut near, mut far]: [End; 2],
    size: usize,
    echo: bool,
    work: impl FnOnce(&mut End) -> Result<()>,
) -> Result<()> {
    let peer = thread::spawn(move || {
        let mut block = vec![0; size];
        loop {
            let length = far.input.read(&mut block)?;
            if length == 0 || block[0] == 0 {
                return io::Result::Ok(());
            }
            if echo {
                far.output.write_all(&block[..length])?;
            }
        }
    });
    let result = work(&mut near);
    // A stream's peer also ends when we close, but a datagram socket's would not notice.
    let stop = near.output.write_all(&[0]);
    drop(near);
    peer.join().map_err(|_| anyhow!("the peer panicked"))??;
    result.and(stop.map_err(Into::into))
}
