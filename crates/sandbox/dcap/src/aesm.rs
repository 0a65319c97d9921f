//! Intel's quoting enclave, through its daemon `aesmd`. No test of ours has reached the real one.
//!
//! A connection carries one request and its response, each a length and a Protocol Buffers
//! message. The numbers of the fields are those of Intel's `messages.proto`.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sgx_isa::{Report, Targetinfo};

use crate::{MAX_QUOTE, QuotingEnclave};

const SOCKET: &str = "/var/run/aesmd/aesm.socket";
/// The first request may make the daemon fetch the platform's certificate.
const TIMEOUT: Duration = Duration::from_secs(30);

// A request and its response have the same field of the outer message.
const INIT_QUOTE_EX: u64 = 15;
const GET_QUOTE_SIZE_EX: u64 = 16;
const GET_QUOTE_EX: u64 = 17;
const COUNT_KEY_IDS: u64 = 21;
const GET_KEY_IDS: u64 = 22;
// Fields that all inner messages have.
const ERROR: u64 = 1;
const TIMEOUT_MS: u64 = 9;

/// The size of `sgx_att_key_id_t`, where its algorithm is, and the number of ECDSA with P-256.
const KEY_ID: usize = 256;
const ALGORITHM: usize = 154;
const ECDSA_P256: [u8; 4] = [2, 0, 0, 0];

#[derive(Clone, Copy)]
enum Value<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

use Value::{Bytes, Number};

fn put_number(to: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        to.push(number.to_le_bytes()[0] | 0x80);
        number >>= 7;
    }
    to.push(number.to_le_bytes()[0]);
}

fn encode(fields: &[(u64, Value<'_>)]) -> Vec<u8> {
    let mut message = Vec::new();
    for &(field, value) in fields {
        let (wire_type, number, bytes) = match value {
            Number(number) => (0, number, &[][..]),
            Bytes(bytes) => (2, bytes.len() as u64, bytes),
        };
        put_number(&mut message, (field << 3) | wire_type);
        put_number(&mut message, number);
        message.extend(bytes);
    }
    message
}

fn take_number(from: &mut &[u8]) -> Option<u64> {
    let len = 1 + from.iter().take(10).position(|&byte| byte < 0x80)?;
    let digits;
    (digits, *from) = from.split_at(len);
    let add = |number, digit: &u8| (number << 7) | u64::from(digit & 0x7f);
    Some(digits.iter().rev().fold(0, add))
}

fn find(mut message: &[u8], wanted: u64) -> Option<Value<'_>> {
    loop {
        let (key, number) = (take_number(&mut message)?, take_number(&mut message)?);
        let value = match key & 7 {
            0 => Number(number),
            2 => {
                let bytes;
                (bytes, message) = message.split_at_checked(number.try_into().ok()?)?;
                Bytes(bytes)
            }
            _ => return None,
        };
        if key >> 3 == wanted {
            return Some(value);
        }
    }
}

/// A message from the daemon.
struct Response(Vec<u8>);

impl Response {
    /// The successful response of that kind in an outer message.
    fn within(outer: &[u8], kind: u64) -> Result<Self> {
        let response = Self(Self(outer.into()).bytes(kind)?.into());
        let error = response.number(ERROR)?;
        ensure!(
            error == 0,
            "aesmd fails with error {error}; see its log, and whether /etc/sgx_default_qcnl.conf leads to this platform's certificate"
        );
        Ok(response)
    }

    fn number(&self, field: u64) -> Result<u64> {
        match find(&self.0, field) {
            Some(Number(number)) => Ok(number),
            _ => anyhow::bail!("aesmd's answer lacks the number in field {field}"),
        }
    }

    fn bytes(&self, field: u64) -> Result<&[u8]> {
        match find(&self.0, field) {
            Some(Bytes(bytes)) => Ok(bytes),
            _ => anyhow::bail!("aesmd's answer lacks the bytes in field {field}"),
        }
    }
}

/// The quote in the daemon's answer to a request for one.
pub fn quote_in_response(message: &[u8]) -> Result<Vec<u8>> {
    Ok(Response::within(message, GET_QUOTE_EX)?.bytes(2)?.into())
}

/// A client of `aesmd`.
pub struct Aesm {
    socket: PathBuf,
    /// Names the attestation key, once the daemon has been asked.
    key_id: Option<Vec<u8>>,
}

impl Default for Aesm {
    fn default() -> Self {
        Self::at(SOCKET.into())
    }
}

impl Aesm {
    /// For a daemon that listens elsewhere than usual.
    pub fn at(socket: PathBuf) -> Self {
        let key_id = None;
        Self { socket, key_id }
    }

    fn transact(&self, kind: u64, fields: &[(u64, Value<'_>)]) -> Result<Vec<u8>> {
        let mut stream = UnixStream::connect(&self.socket).with_context(|| {
            let socket = self.socket.display();
            format!("cannot reach aesmd at {socket} (Intel's packages sgx-aesm-service, libsgx-aesm-ecdsa-plugin and libsgx-aesm-quote-ex-plugin)")
        })?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        let timeout = (TIMEOUT_MS, Number(TIMEOUT.as_secs() * 1000));
        let inner = encode(&[fields, &[timeout]].concat());
        let request = encode(&[(kind, Bytes(&inner))]);
        let (len, mut answer_len) = (u32::try_from(request.len())?, [0; 4]);
        let sent = stream.write_all(&[&len.to_le_bytes()[..], &request].concat());
        let answered = sent.and_then(|()| stream.read_exact(&mut answer_len));
        answered.context("aesmd does not answer")?;
        let len = u32::from_le_bytes(answer_len) as usize;
        ensure!(len <= 2 * MAX_QUOTE, "aesmd's answer has {len} bytes");
        let mut outer = vec![0; len];
        (stream.read_exact(&mut outer)).context("aesmd's answer is cut short")?;
        Ok(outer)
    }

    fn ask(&self, kind: u64, fields: &[(u64, Value<'_>)]) -> Result<Response> {
        Response::within(&self.transact(kind, fields)?, kind)
    }

    fn key_id(&mut self) -> Result<Vec<u8>> {
        if let Some(id) = &self.key_id {
            return Ok(id.clone());
        }
        let count = self.ask(COUNT_KEY_IDS, &[])?.number(2)?;
        let size = Number(count.saturating_mul(KEY_ID as u64));
        let response = self.ask(GET_KEY_IDS, &[(1, size)])?;
        let mut ids = response.bytes(2)?.chunks_exact(KEY_ID);
        let id = ids.find(|id| id[ALGORITHM..].starts_with(&ECDSA_P256));
        let id = id.context("aesmd has no ECDSA key; it needs libsgx-aesm-ecdsa-plugin")?;
        Ok(self.key_id.insert(id.to_vec()).clone())
    }
}

impl QuotingEnclave for Aesm {
    fn target(&mut self) -> Result<Targetinfo> {
        let id = self.key_id()?;
        let id = (1, Bytes(&id));
        // The first form only gives a size. The second makes the key, if there is none yet.
        let size = self.ask(INIT_QUOTE_EX, &[id, (3, Number(0))])?.number(3)?;
        let response = self.ask(INIT_QUOTE_EX, &[id, (3, Number(1)), (4, Number(size))])?;
        Targetinfo::try_copy_from(response.bytes(2)?).context("aesmd's TARGETINFO is malformed")
    }

    fn quote(&mut self, report: &Report) -> Result<Vec<u8>> {
        let id = self.key_id()?;
        let size = self.ask(GET_QUOTE_SIZE_EX, &[(1, Bytes(&id))])?.number(2)?;
        let fields = [
            (1, Bytes(report.as_ref())),
            (2, Bytes(&id)),
            (4, Number(size)),
        ];
        quote_in_response(&self.transact(GET_QUOTE_EX, &fields)?)
    }
}
