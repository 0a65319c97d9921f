//! Control messages, laid out as for `sendmsg`. A handle stands for each descriptor.

use crate::layout::BUFFER;
use crate::size;

/// The most bytes of control messages for one call.
pub const CONTROL: usize = 4096;
/// Where they are in a slot's buffer.
pub const CONTROL_AT: usize = BUFFER - CONTROL;
/// Linux's limit on the descriptors in one message.
pub const MAX_RIGHTS: usize = 253;
/// The size of a `struct cmsghdr`.
pub const HEADER: usize = 16;

/// The level and type of `SCM_RIGHTS`.
pub const RIGHTS: [i32; 2] = [1, 1];

/// Passes each message's level, type and data to `each`, or gives `malformed`.
pub fn for_each<E>(
    mut bytes: &mut [u8],
    malformed: E,
    mut each: impl FnMut([i32; 2], &mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    while let Some(&[len @ .., a, b, c, d, e, f, g, h]) = bytes.first_chunk::<HEADER>() {
        let len = size(u64::from_ne_bytes(len));
        let Some(data) = bytes.get_mut(HEADER..len) else {
            return Err(malformed);
        };
        each([[a, b, c, d], [e, f, g, h]].map(i32::from_ne_bytes), data)?;
        let next = len.next_multiple_of(8).min(bytes.len());
        bytes = &mut bytes[next..];
    }
    Ok(())
}

/// The numbers in the data of `SCM_RIGHTS`.
pub fn numbers(data: &mut [u8]) -> impl Iterator<Item = &mut [u8; 4]> {
    data.chunks_mut(4)
        .filter_map(|chunk| chunk.first_chunk_mut())
}
