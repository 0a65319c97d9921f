//! A client of protocols that are lines and counted bytes: HTTP, Redis's and memcached's.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use limen_test::running::timeout;

pub struct Wire(BufReader<TcpStream>);

impl Wire {
    pub fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(timeout())).unwrap();
        stream.set_write_timeout(Some(timeout())).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    /// Adds the last line's end.
    pub fn send(&mut self, text: &str) {
        let text = format!("{text}\r\n");
        self.0.get_mut().write_all(text.as_bytes()).unwrap();
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.0.read_line(&mut line).expect("no reply");
        let line = line.strip_suffix("\r\n");
        line.expect("the server closed the connection").into()
    }

    fn bytes(&mut self, len: usize) -> String {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).expect("a short reply");
        String::from_utf8(bytes).unwrap()
    }

    /// Redis's next reply: a line, or the content of a string.
    pub fn reply(&mut self) -> String {
        let line = self.line();
        match line.strip_prefix('$').and_then(|len| len.parse().ok()) {
            Some(len) => (self.bytes(len), self.line()).0,
            None => line,
        }
    }

    pub fn ask(&mut self, command: &str) -> String {
        self.send(command);
        self.reply()
    }

    /// The status and the body of an HTTP reply.
    pub fn get(&mut self, path: &str) -> (u16, String) {
        self.send(&format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n"));
        let status = self.line().split(' ').nth(1).unwrap().parse().unwrap();
        let mut len = None;
        loop {
            match self.line().to_lowercase().split_once(": ") {
                Some(("content-length", value)) => len = value.parse().ok(),
                Some(_) => {}
                None => return (status, self.bytes(len.unwrap())),
            }
        }
    }
}

/// Text of that length, in which a byte out of place shows.
pub fn pattern(seed: usize, len: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    (0..len).map(|_| rng.alphanumeric()).collect()
}
