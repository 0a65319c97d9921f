//! The server name in a TLS ClientHello (RFC 8446, 4.1.2 and 5.1; RFC 6066, 3).

use std::io::{self, Read};

/// The first byte of a record that holds a part of the handshake.
pub const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: [u8; 2] = [0, 0];
/// The most bytes of records that are read for one ClientHello. Real ones take under 3 KiB.
const MAX_HELLO: usize = 128 << 10;

/// Takes a field that starts with its length in `width` bytes.
fn vector<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let (len, rest) = bytes.split_at_checked(width)?;
    let len = len
        .iter()
        .fold(0, |sum, &byte| (sum << 8) | usize::from(byte));
    let field;
    (field, *bytes) = rest.split_at_checked(len)?;
    Some(field)
}

/// The name, if there is just one. With two, we and the server might take different ones.
fn server_name(hello: &[u8]) -> Option<&[u8]> {
    // After the version and the random bytes: the session, the ciphers and the compressions.
    let mut rest = hello.get(34..)?;
    for width in [1, 2, 1] {
        vector(&mut rest, width)?;
    }
    let (mut extensions, mut lists) = (vector(&mut rest, 2)?, Vec::new());
    while let Some((&kind, rest)) = extensions.split_first_chunk() {
        extensions = rest;
        let data = vector(&mut extensions, 2)?;
        lists.extend((kind == SERVER_NAME).then_some(data));
    }
    let [mut data] = lists[..] else { return None };
    let mut list = vector(&mut data, 2)?.strip_prefix(&[0])?;
    vector(&mut list, 2).filter(|_| list.is_empty() && data.is_empty())
}

/// Reads the records of a ClientHello, however it is split. Gives them, and its server name.
pub fn read_hello(client: &mut impl Read) -> io::Result<(Vec<u8>, Option<Vec<u8>>)> {
    let (mut records, mut message) = (Vec::new(), Vec::new());
    while records.len() < MAX_HELLO {
        let mut header = [0; 5];
        client.read_exact(&mut header)?;
        records.extend(header);
        if header[0] != HANDSHAKE {
            break;
        }
        let mut fragment = vec![0; u16::from_be_bytes([header[3], header[4]]).into()];
        client.read_exact(&mut fragment)?;
        records.extend(&fragment);
        message.extend(fragment);
        match message.split_first() {
            Some((&CLIENT_HELLO, mut rest)) => {
                if let Some(hello) = vector(&mut rest, 3) {
                    let name = server_name(hello).filter(|_| rest.is_empty());
                    return Ok((records, name.map(Vec::from)));
                }
            }
            Some(_) => break,
            None => {}
        }
    }
    Ok((records, None))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_length(width: usize, bytes: &[u8]) -> Vec<u8> {
        [&bytes.len().to_be_bytes()[8 - width..], bytes].concat()
    }

    fn hello(names: &[&str]) -> Vec<u8> {
        let mut extensions = vec![0, 43, 0, 3, 2, 3, 4];
        for name in names {
            let entry = [vec![0], with_length(2, name.as_bytes())].concat();
            extensions.extend(SERVER_NAME);
            extensions.extend(with_length(2, &with_length(2, &entry)));
        }
        let fixed = [&[3; 34][..], &[0], &[0, 2, 19, 1], &[1, 0]].concat();
        let body = [fixed, with_length(2, &extensions)].concat();
        [vec![CLIENT_HELLO], with_length(3, &body)].concat()
    }

    fn records(message: &[u8], size: usize) -> Vec<u8> {
        let record = |part| [vec![HANDSHAKE, 3, 1], with_length(2, part)].concat();
        message.chunks(size).flat_map(record).collect()
    }

    #[test]
    fn the_name_is_found_however_the_hello_is_split() {
        for size in 1..100 {
            let sent = records(&hello(&["a.test"]), size);
            let read = read_hello(&mut &*[&sent[..], b"more"].concat()).unwrap();
            assert_eq!(read, (sent, Some(b"a.test".to_vec())));
        }
    }

    #[test]
    fn no_name_and_two_names_give_none() {
        for names in [&[][..], &["a.test", "b.test"]] {
            let sent = records(&hello(names), 1000);
            assert_eq!(read_hello(&mut &*sent).unwrap().1, None);
        }
    }

    #[test]
    fn a_changed_hello_is_passed_on_as_it_came() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut sent = records(&hello(&["a.test"]), random.usize(1..100));
            let at = random.usize(..sent.len());
            sent[at] = random.u8(..);
            if let Ok((read, _)) = read_hello(&mut &*sent) {
                assert!(sent.starts_with(&read));
            }
        }
    }
}
