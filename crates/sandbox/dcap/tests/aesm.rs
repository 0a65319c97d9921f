//! The client of `aesmd`, against a stand-in whose messages are spelt out byte by byte.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;

use limen_dcap::{Aesm, QuotingEnclave};
use sgx_isa::Report;

/// A field with bytes: its key, their length, and they.
fn field(key: &[u8], bytes: &[u8]) -> Vec<u8> {
    let [low, high, ..] = bytes.len().to_le_bytes();
    match bytes.len() {
        ..128 => [key, &[low], bytes].concat(),
        _ => [key, &[low | 0x80, (high << 1) | (low >> 7)], bytes].concat(),
    }
}

#[test]
fn a_quote_takes_the_requests_of_intels_protocol() {
    let [epid, ecdsa] = [0, 2].map(|algorithm| {
        let mut id = [0; 256];
        id[154] = algorithm;
        id
    });
    let (first_id, second_id) = (field(b"\x0a", &ecdsa), field(b"\x12", &ecdsa));
    let size = (&b"\x82\x01"[..], first_id.clone());
    // The outer key, the request without its timeout, and the response.
    let steps = [
        ((&b"\xaa\x01"[..], vec![]), b"\x08\x00\x10\x02".to_vec()),
        (
            (b"\xb2\x01", b"\x08\x80\x04".to_vec()),
            [
                b"\x08\x00".to_vec(),
                field(b"\x12", &[epid, ecdsa].concat()),
            ]
            .concat(),
        ),
        (
            (b"\x7a", [&first_id[..], b"\x18\x00"].concat()),
            b"\x08\x00\x18\x20".to_vec(),
        ),
        (
            (b"\x7a", [&first_id[..], b"\x18\x01\x20\x20"].concat()),
            [b"\x08\x00".to_vec(), field(b"\x12", &[7; 512])].concat(),
        ),
        (size.clone(), b"\x08\x00\x10\x05".to_vec()),
        (
            (
                b"\x8a\x01",
                [field(b"\x0a", &[0; 432]), second_id, b"\x20\x05".to_vec()].concat(),
            ),
            b"\x08\x00\x12\x05quote".to_vec(),
        ),
        (size.clone(), b"\x08\x2c".to_vec()),
        (size, b"\x08\x00\x12\xff".to_vec()),
    ];
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("socket");
    let mut client = Aesm::at(socket.clone());
    let why = client.target().unwrap_err().to_string();
    assert!(why.contains("sgx-aesm-service"), "{why}");

    let listener = UnixListener::bind(socket).unwrap();
    let daemon = std::thread::spawn(move || {
        let framed = |it: Vec<u8>| [&it.len().to_le_bytes()[..4], &it].concat();
        for ((key, request), response) in steps {
            let expected = framed(field(key, &[&request[..], b"\x48\xb0\xea\x01"].concat()));
            let (mut stream, mut got) = (listener.accept().unwrap().0, vec![0; expected.len()]);
            stream.read_exact(&mut got).unwrap();
            assert_eq!(got, expected);
            stream.write_all(&framed(field(key, &response))).unwrap();
        }
    });
    assert_eq!(client.target().unwrap().measurement, [7; 32]);
    assert_eq!(client.quote(&Report::default()).unwrap(), b"quote");
    for why in ["error 44", "lacks the number"] {
        let error = client.quote(&Report::default()).unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
    }
    daemon.join().unwrap();
}
