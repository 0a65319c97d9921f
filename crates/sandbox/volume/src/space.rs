//! Which blocks of the volume are in use. This is never stored: opening a volume works it out.

use alloc::vec::Vec;

/// A bit for each block.
#[derive(Default)]
pub struct Space {
    words: Vec<u64>,
    /// All words before this one are full.
    first_free: usize,
    pub used: u64,
}

impl Space {
    /// False if the block was in use already.
    pub fn take(&mut self, block: u32) -> bool {
        let (word, bit) = (block as usize / 64, 1 << (block % 64));
        if word >= self.words.len() {
            self.words.resize(word + 1, 0);
        }
        let was_free = self.words[word] & bit == 0;
        self.words[word] |= bit;
        self.used += u64::from(was_free);
        was_free
    }

    /// Takes the lowest free block, so that the volume's end tends to become free.
    pub fn take_lowest(&mut self) -> Option<u32> {
        while self.words.get(self.first_free) == Some(&u64::MAX) {
            self.first_free += 1;
        }
        let word = self.words.get(self.first_free).copied().unwrap_or(0);
        let block = u32::try_from(64 * self.first_free + word.trailing_ones() as usize).ok()?;
        self.take(block);
        Some(block)
    }

    pub fn free(&mut self, block: u32) {
        let word = block as usize / 64;
        self.words[word] &= !(1 << (block % 64));
        self.first_free = self.first_free.min(word);
        self.used -= 1;
        while self.words.last() == Some(&0) {
            self.words.pop();
        }
    }

    /// One more than the highest block in use.
    pub fn end(&self) -> u64 {
        let unused = self.words.last().map_or(0, |word| word.leading_zeros());
        64 * self.words.len() as u64 - u64::from(unused)
    }
}
