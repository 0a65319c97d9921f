//! Queries about network interfaces: their sizes, and the framing of netlink messages.

/// The size of a `struct ifreq`.
pub const IFREQ: usize = 40;
/// The size of a `struct nlmsghdr`.
pub const HEADER: usize = 16;
/// The most bytes of netlink messages in one query.
pub const MAX_QUERY: usize = 4096;
/// The most bytes in its answer. They fit a socket's buffer: about 60 links, or 1,000 addresses.
pub const MAX_ANSWER: usize = 96 << 10;
/// Linux fills no larger datagram until a reader has shown that it has more room.
const DATAGRAM: usize = 3776;

/// The whole netlink messages that `bytes` starts with, each with its padding.
pub fn messages(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    core::iter::from_fn(move || {
        let len = u32::from_ne_bytes(*bytes.first_chunk()?) as usize;
        let message;
        (HEADER..=bytes.len()).contains(&len).then_some(())?;
        (message, bytes) = bytes.split_at(len.next_multiple_of(4).min(bytes.len()));
        Some(message)
    })
}

/// Splits an answer into datagrams of whole messages.
pub fn datagrams(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    core::iter::from_fn(move || {
        let mut sizes = messages(bytes).map(<[u8]>::len);
        let (mut len, datagram) = (sizes.next()?, bytes);
        while let Some(more) = sizes.next().filter(|more| len + more <= DATAGRAM) {
            len += more;
        }
        bytes = &datagram[len..];
        Some(&datagram[..len])
    })
}
