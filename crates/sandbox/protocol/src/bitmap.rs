//! A tree bitmap of virtual interrupt lines. Anyone raises, one side takes.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::Word;

/// Three levels of 64 bits: a set bit says that the word below may have one.
pub struct Bitmap<'a, W = AtomicU64> {
    /// The root, the middle level, then the leaves.
    words: &'a [W],
    middle: usize,
    lines: u32,
}

/// How many words a bitmap of `lines` lines takes.
pub const fn words(lines: u32) -> usize {
    (1 + lines.div_ceil(64 * 64) + lines.div_ceil(64)) as usize
}

/// The numbers of the set bits, lowest first.
pub fn ones(mut word: u64) -> impl Iterator<Item = u32> {
    core::iter::from_fn(move || {
        let bit = word.trailing_zeros();
        word &= word.wrapping_sub(1);
        (bit < 64).then_some(bit)
    })
}

impl<'a, W: Word> Bitmap<'a, W> {
    /// A bitmap over [`words`]`(lines)` words, for at most 64³ lines.
    pub fn new(memory: &'a [W], lines: u32) -> Self {
        assert!(lines <= 1 << 18 && memory.len() == words(lines));
        Self {
            words: memory,
            middle: lines.div_ceil(64 * 64) as usize,
            lines,
        }
    }

    /// Raises a line. Whoever takes it sees what was written before.
    #[inline]
    pub fn raise(&self, line: u32) {
        assert!(line < self.lines);
        let line = line as usize;
        // From leaf to root, each a release: a taker that sees a bit also
        // sees the bit below it, and in the end the raiser's data.
        self.words[1 + self.middle + line / 64].fetch_or(1 << (line % 64), Release);
        self.words[1 + line / 4096].fetch_or(1 << (line / 64 % 64), Release);
        self.words[0].fetch_or(1 << (line / 4096), Release);
    }

    /// Whether [`take`](Self::take) has anything to do.
    #[inline]
    pub fn is_raised(&self) -> bool {
        self.words[0].load(Relaxed) != 0
    }

    /// Lowers the raised lines and passes each on, at most once.
    #[inline]
    pub fn take(&self, mut each: impl FnMut(u32)) {
        if !self.is_raised() {
            return;
        }
        // Acquire pairs with the releases in `raise`.
        let clear = |index: usize| ones(self.words[index].swap(0, Acquire));
        for top in clear(0).filter(|top| top * 4096 < self.lines) {
            let leaves = clear(1 + top as usize).map(|bit| top * 64 + bit);
            for leaf in leaves.filter(|leaf| leaf * 64 < self.lines) {
                clear(1 + self.middle + leaf as usize)
                    .map(|bit| leaf * 64 + bit)
                    .filter(|&line| line < self.lines)
                    .for_each(&mut each);
            }
        }
    }
}
