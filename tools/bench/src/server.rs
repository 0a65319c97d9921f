//! A server on loopback with one connection to it, for counting what a request costs.

use std::io::BufReader;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};

/// It ends when this is dropped.
pub struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        // It can only have ended already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

pub fn start(command: &mut Command, address: SocketAddr) -> Result<(Server, BufReader<TcpStream>)> {
    let mut server = Server(command.stdin(Stdio::null()).stdout(Stdio::null()).spawn()?);
    // A guest's clock leaps while it waits for the host's files, so count tries instead.
    for _ in 0..100_000 {
        if let Ok(stream) = TcpStream::connect(address) {
            stream.set_nodelay(true)?;
            return Ok((server, BufReader::with_capacity(64 << 10, stream)));
        }
        if let Some(status) = server.0.try_wait()? {
            bail!("{:?} ended early ({status})", command.get_program());
        }
        thread::sleep(Duration::from_millis(5));
    }
    bail!("{:?} does not listen", command.get_program())
}
