//! Copying to and from shared memory in whole aligned words, as an enclave must.
//!
//! On some CPUs a narrower or unaligned access to the host's memory leaks stale bytes
//! of the enclave (CVE-2022-21233, CVE-2022-21166).

use core::sync::atomic::Ordering::Relaxed;

use crate::Word;

/// How many of `len` bytes from `at` on come before the first whole word.
fn head(at: usize, len: usize) -> usize {
    (at.wrapping_neg() % 8).min(len)
}

/// Fills `to` from byte `at` of `words`. Panics past the end.
#[inline]
pub fn read<W: Word>(words: &[W], at: usize, to: &mut [u8]) {
    let part = |at: usize, to: &mut [u8]| {
        if !to.is_empty() {
            let bytes = words[at / 8].load(Relaxed).to_le_bytes();
            to.copy_from_slice(&bytes[at % 8..][..to.len()]);
        }
    };
    let (first, rest) = to.split_at_mut(head(at, to.len()));
    part(at, first);
    let (at, whole) = (at + first.len(), rest.len() / 8);
    let (middle, last) = rest.split_at_mut(8 * whole);
    for (to, word) in middle.chunks_exact_mut(8).zip(&words[at / 8..][..whole]) {
        to.copy_from_slice(&word.load(Relaxed).to_le_bytes());
    }
    part(at + 8 * whole, last);
}

/// Copies `from` to byte `at` of `words`. Panics past the end.
/// The other side must not be writing the rest of the first or the last word.
#[inline]
pub fn write<W: Word>(words: &[W], at: usize, from: &[u8]) {
    let part = |at: usize, from: &[u8]| {
        if !from.is_empty() {
            let mut bytes = words[at / 8].load(Relaxed).to_le_bytes();
            bytes[at % 8..][..from.len()].copy_from_slice(from);
            words[at / 8].store(u64::from_le_bytes(bytes), Relaxed);
        }
    };
    let (first, rest) = from.split_at(head(at, from.len()));
    part(at, first);
    let (at, whole) = (at + first.len(), rest.len() / 8);
    let (middle, last) = rest.split_at(8 * whole);
    for (from, word) in middle.chunks_exact(8).zip(&words[at / 8..][..whole]) {
        let mut bytes = [0; 8];
        bytes.copy_from_slice(from);
        word.store(u64::from_le_bytes(bytes), Relaxed);
    }
    part(at + 8 * whole, last);
}

#[cfg(test)]
mod tests {
    use core::sync::atomic::AtomicU64;

    #[test]
    fn every_range_is_copied_as_a_byte_copy_would() {
        let (mut rng, mut model) = (fastrand::Rng::with_seed(8), [0u8; 48]);
        let words: [AtomicU64; 6] = Default::default();
        for (at, end) in (0..=48).flat_map(|at| (at..=48).map(move |end| (at, end))) {
            rng.fill(&mut model[at..end]);
            super::write(&words, at, &model[at..end]);
            let mut seen = [0; 48];
            super::read(&words, at, &mut seen[at..end]);
            assert_eq!(seen[at..end], model[at..end]);
            super::read(&words, 0, &mut seen);
            assert_eq!(seen, model);
        }
    }
}
