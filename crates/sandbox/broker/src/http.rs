//! Passing on a client's bytes, and checking the host of each request if they are HTTP/1.
//!
//! A connection is kept alive for many requests, so we must agree with the server on where each
//! ends. Whatever servers could frame in different ways is refused (RFC 9112, 6 and 11.2).

use std::io::{self, BufRead, Read, Write};

use httparse::{EMPTY_HEADER, Request, Status};

/// The most bytes of a request's line and headers. Most servers take fewer.
const MAX_HEAD: usize = 64 << 10;
const MAX_HEADERS: usize = 256;

/// Why the bytes are not passed on as requests.
#[derive(Debug, PartialEq)]
pub enum End {
    /// The client has finished.
    Closed,
    /// They are another protocol, and what was read of them has been passed on.
    NotHttp,
    /// The first request, which has been passed on, asks to go on in another protocol.
    Upgrade,
    /// A request is for this host, which is not allowed.
    Host(Vec<u8>),
    /// A request has no host, or no certain meaning. These bytes of it are held back.
    Unnamed(Vec<u8>),
}

fn read_line(client: &mut impl BufRead, to: &mut Vec<u8>) -> io::Result<usize> {
    let room = MAX_HEAD.saturating_sub(to.len());
    client.take(room as u64).read_until(b'\n', to)
}

/// Reads the first line that is not empty, and passes on all but its end at once: a client of
/// another protocol may wait for an answer before it sends any line's end. No server acts on a
/// request's line before that. Gives the line, and whether it is whole.
fn first_line(client: &mut impl BufRead, server: &mut impl Write) -> io::Result<(Vec<u8>, bool)> {
    let mut line = Vec::new();
    while line.len() < MAX_HEAD {
        let bytes = client.fill_buf()?;
        let bytes = &bytes[..bytes.len().min(MAX_HEAD - line.len())];
        let len = match bytes.iter().position(|&byte| byte == b'\n') {
            Some(0) if !line.trim_ascii().is_empty() => return Ok((line, true)),
            Some(0) => {
                line.clear();
                1
            }
            Some(end) => end,
            None if bytes.is_empty() => break,
            None => bytes.len(),
        };
        server.write_all(&bytes[..len])?;
        line.extend(bytes[..len].iter().filter(|&&byte| byte != b'\n'));
        client.consume(len);
    }
    Ok((line, false))
}

/// Whether an unfinished line is blank or starts with a method, so that it could become a request.
fn may_start_request(line: &[u8]) -> bool {
    let mut words = line.trim_ascii_start().split(u8::is_ascii_whitespace);
    words
        .next()
        .unwrap_or_default()
        .iter()
        .all(u8::is_ascii_graphic)
}

/// The host of `host:port`.
fn without_port(authority: &[u8]) -> &[u8] {
    let digits = authority.iter().rev().take_while(|it| it.is_ascii_digit());
    let rest = &authority[..authority.len() - digits.count()];
    rest.strip_suffix(b":").unwrap_or(authority)
}

struct Head {
    /// From the header, and from a target that has one.
    hosts: Vec<Vec<u8>>,
    /// The body's length, unless it comes in chunks.
    len: Option<u64>,
    is_upgrade: bool,
}

fn parse(head: &[u8]) -> Option<Head> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut request = Request::new(&mut headers);
    let has_bare_end = head.windows(2).any(|it| it[1] == b'\n' && it[0] != b'\r');
    if has_bare_end || request.parse(head) != Ok(Status::Complete(head.len())) {
        return None;
    }
    let values = |name: &str| -> Vec<&[u8]> {
        let headers = request.headers.iter();
        let named = headers.filter(|it| it.name.eq_ignore_ascii_case(name));
        named.map(|it| it.value.trim_ascii()).collect()
    };
    // What follows is for another host, in a protocol of its own.
    if request.method? == "CONNECT" {
        return None;
    }
    let [host] = values("host")[..] else {
        return None;
    };
    let mut hosts = vec![without_port(host).to_vec()];
    let target = request.path?;
    if !target.starts_with('/') && target != "*" {
        let rest = target.split_once("://").map_or(target, |(_, rest)| rest);
        hosts.push(without_port(rest.split('/').next()?.as_bytes()).to_vec());
    }
    let len = match (
        &values("content-length")[..],
        &values("transfer-encoding")[..],
    ) {
        ([], []) => Some(0),
        ([len], []) if len.iter().all(u8::is_ascii_digit) => {
            Some(std::str::from_utf8(len).ok()?.parse().ok()?)
        }
        ([], [coding]) if coding.eq_ignore_ascii_case(b"chunked") && request.version? == 1 => None,
        _ => return None,
    };
    let is_websocket = |value: &&[u8]| value.eq_ignore_ascii_case(b"websocket");
    let is_upgrade = values("upgrade").iter().any(is_websocket) && len == Some(0);
    Some(Head {
        hosts,
        len,
        is_upgrade,
    })
}

/// Passes on a body in chunks. Gives the line at which it stops being well formed, if it does.
fn chunks(client: &mut impl BufRead, server: &mut impl Write) -> io::Result<Option<Vec<u8>>> {
    let pass_line = |client: &mut _, server: &mut dyn Write, check: &dyn Fn(&[u8]) -> bool| {
        let mut line = Vec::new();
        read_line(client, &mut line)?;
        let text = line.strip_suffix(b"\r\n").filter(|it| !it.contains(&b'\r'));
        if !text.is_some_and(check) {
            return io::Result::Ok(Err(line));
        }
        server.write_all(&line).map(|()| Ok(line))
    };
    let size = |text: &[u8]| {
        let digits = Some(text).filter(|it| it.iter().all(u8::is_ascii_hexdigit))?;
        u64::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()
    };
    loop {
        let len = match pass_line(client, server, &|text| size(text).is_some())? {
            Ok(line) => size(line.trim_ascii_end()).unwrap_or(0),
            Err(line) => return Ok(Some(line)),
        };
        io::copy(&mut client.take(len), server)?;
        // After the last chunk there may be trailers.
        let is_trailer = |text: &[u8]| {
            let name = text.split(|&byte| byte == b':').next().unwrap_or(text);
            len == 0 && name.len() < text.len() && !name.contains(&b' ')
        };
        loop {
            match pass_line(client, server, &|text| text.is_empty() || is_trailer(text))? {
                Ok(line) if line != b"\r\n" => {}
                Ok(_) if len == 0 => return Ok(None),
                Ok(_) => break,
                Err(line) => return Ok(Some(line)),
            }
        }
    }
}

/// Passes on requests for as long as they are for hosts that are allowed. After
/// [`End::Upgrade`], call it again with `is_first` false if the server has declined.
pub fn pass_requests(
    client: &mut impl BufRead,
    server: &mut impl Write,
    mut is_first: bool,
    allows: impl Fn(&[u8]) -> bool,
) -> io::Result<End> {
    loop {
        let mut head = Vec::new();
        if is_first {
            let (line, is_whole) = first_line(client, server)?;
            if line.len() >= MAX_HEAD && may_start_request(&line) {
                return Ok(End::Unnamed(Vec::new()));
            }
            let is_version = |word: &[u8]| word.eq_ignore_ascii_case(b"HTTP/");
            if !is_whole || !line.windows(5).any(is_version) {
                return Ok(if line.is_empty() {
                    End::Closed
                } else {
                    End::NotHttp
                });
            }
            head = line;
        }
        let sent = head.len();
        while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
            match read_line(client, &mut head)? {
                0 if head.len() < MAX_HEAD && head.trim_ascii().is_empty() => {
                    return Ok(End::Closed);
                }
                0 => break,
                _ => {}
            }
        }
        let Some(parsed) = parse(&head) else {
            return Ok(End::Unnamed(head.split_off(sent)));
        };
        if let Some(host) = parsed.hosts.into_iter().find(|host| !allows(host)) {
            return Ok(End::Host(host));
        }
        server.write_all(&head[sent..])?;
        if let Some(len) = parsed.len {
            io::copy(&mut client.take(len), server)?;
        } else if let Some(line) = chunks(client, server)? {
            return Ok(if line.is_empty() {
                End::Closed
            } else {
                End::Unnamed(line)
            });
        }
        if std::mem::take(&mut is_first) && parsed.is_upgrade {
            return Ok(End::Upgrade);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = "GET / HTTP/1.1\r\nHost: a.test:80\r\n\r\n";
    const OTHER: &str = "GET / HTTP/1.1\r\nhOst:  b.test \r\n\r\n";

    /// How it ends, and what the server gets. Neither depends on how the bytes arrive.
    fn pass(sent: &str) -> (End, String) {
        let outcomes = [1, 7, 4096].map(|size| {
            let mut client = io::BufReader::with_capacity(size, sent.as_bytes());
            let mut server = Vec::new();
            let end = pass_requests(&mut client, &mut server, true, |host| host == b"a.test");
            (end.unwrap(), String::from_utf8(server).unwrap())
        });
        let [first, second, third] = outcomes;
        assert!(first == second && first == third, "{sent}");
        first
    }

    fn post(rest: &str) -> String {
        format!("POST / HTTP/1.1\r\nHost: a.test\r\n{rest}")
    }

    #[test]
    fn each_request_of_a_connection_is_checked_and_no_body_is() {
        let len = OTHER.len();
        let sized = post(&format!("Content-Length: {len}\r\n\r\n{OTHER}"));
        let chunks = format!("{len:x}\r\n{OTHER}\r\n0\r\nSum: 1\r\n\r\n");
        let chunked = post(&format!("Transfer-Encoding: chunked\r\n\r\n{chunks}"));
        let allowed = format!("\r\n{GOOD}{sized}{chunked}{GOOD}");
        assert_eq!(pass(&allowed), (End::Closed, allowed.clone()));
        let refused = End::Host(b"b.test".into());
        assert_eq!(pass(&format!("{allowed}{OTHER}")), (refused, allowed));
    }

    #[test]
    fn a_refused_first_request_never_reaches_the_end_of_its_line() {
        for sent in [OTHER, "GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n"] {
            let (end, passed) = pass(sent);
            assert_eq!(end, End::Host(b"b.test".into()));
            assert!(!passed.contains('\n'));
        }
    }

    #[test]
    fn what_has_no_certain_host_or_length_is_refused() {
        for sent in [
            "GET / HTTP/1.0\r\n\r\n".into(),
            "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(),
            "CONNECT a.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n".into(),
            post("Host: b.test\r\n\r\n"),
            post("Content-Length: 1\r\nContent-Length: 2\r\n\r\n"),
            post("Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n"),
            post("Transfer-Encoding: chunked\r\n\r\n+1\r\nx\r\n0\r\n\r\n"),
            post("Transfer-Encoding: chunked\r\n\r\n1\r\nxy\r\n0\r\n\r\n"),
            post("A: b\n\r\n"),
            format!("{GOOD}{}{OTHER}", " ".repeat(MAX_HEAD)),
            format!("{}{OTHER}", " ".repeat(2 * MAX_HEAD)),
            format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(2 * MAX_HEAD)),
        ] {
            assert!(matches!(pass(&sent).0, End::Unnamed(_)), "{sent:.99}");
        }
    }

    #[test]
    fn other_protocols_are_told_apart() {
        assert_eq!(pass("ping"), (End::NotHttp, "ping".into()));
        assert_eq!(pass("GET key\r\n"), (End::NotHttp, "GET key\r".into()));
        let upgrade = "GET / HTTP/1.1\r\nHost: a.test\r\nUpgrade: websocket\r\n\r\n";
        assert_eq!(pass(&format!("{upgrade}x")), (End::Upgrade, upgrade.into()));
    }
}
