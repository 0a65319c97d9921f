//! Payload bytes in shared memory, to which no Rust reference may point.

use core::arch::asm;
use core::marker::PhantomData;
use core::ops::Range;
use core::sync::atomic::AtomicU64;

/// A range of shared bytes. They can change at any time, so copy before checking.
#[derive(Clone, Copy)]
pub struct Bytes<'a> {
    start: *mut u8,
    len: usize,
    memory: PhantomData<&'a [AtomicU64]>,
}

// SAFETY: it stands for a shared slice of atomics.
unsafe impl Send for Bytes<'_> {}
// SAFETY: all access is by `copy` or by atomic words, so sharing it races on no Rust object.
unsafe impl Sync for Bytes<'_> {}

/// Copies in assembly: the compiler can neither repeat a read nor assume that
/// nobody else writes.
///
/// # Safety
/// `from` must be readable and `to` writable for `len` bytes.
#[cfg(not(feature = "enclave"))]
#[inline]
unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: it touches only `len` bytes at `from` and `to`, which the contract makes valid.
    unsafe {
        asm!(
            // `rep movsb` is slow to start, and slower on another core's lines.
            "cmp rcx, 16",
            "jb 3f",
            "cmp rcx, 512",
            "ja 3f",
            "2: movups {block}, [rsi + rcx - 16]",
            "movups [rdi + rcx - 16], {block}",
            "sub rcx, 16",
            "cmp rcx, 16",
            "ja 2b",
            "movups {block}, [rsi]",
            "movups [rdi], {block}",
            "jmp 4f",
            "3: rep movsb",
            "4:",
            block = out(xmm_reg) _,
            inout("rdi") to => _, inout("rsi") from => _, inout("rcx") len => _,
            options(nostack),
        );
    }
}

impl<'a> Bytes<'a> {
    /// The bytes of these words.
    #[inline]
    pub fn new(words: &'a [AtomicU64]) -> Self {
        Self {
            start: words.as_ptr().cast_mut().cast(),
            len: size_of_val(words),
            memory: PhantomData,
        }
    }

    /// A part of them. Panics if it is not one.
    #[inline]
    #[must_use]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self {
            start: self.start.wrapping_add(range.start),
            len: range.len(),
            memory: PhantomData,
        }
    }

    /// Their address, for the kernel to read or write.
    #[cfg(not(feature = "enclave"))]
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// How many there are.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Starts fetching their cache lines, to write them or else to read them.
    #[inline]
    pub fn prefetch(self, to_write: bool) {
        for line in (0..self.len)
            .step_by(64)
            .map(|at| self.start.wrapping_add(at))
        {
            // SAFETY: a prefetch changes nothing and never faults.
            unsafe {
                if to_write {
                    asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags));
                } else {
                    asm!("prefetcht0 [{}]", in(reg) line, options(nostack, preserves_flags));
                }
            }
        }
    }

    /// The words that they lie in, and their offset in the first.
    #[cfg(feature = "enclave")]
    #[inline]
    fn words(self) -> (&'a [AtomicU64], usize) {
        let at = self.start.addr() % 8;
        let (first, count) = (self.start.wrapping_sub(at), (at + self.len).div_ceil(8));
        // SAFETY: these are among the words that `new` was given.
        let words = unsafe { core::slice::from_raw_parts(first.cast(), count) };
        (words, at)
    }

    /// Fills `to` from offset `at`. Panics past the end.
    #[inline]
    pub fn read(self, at: usize, to: &mut [u8]) {
        let from = self.slice(at..at + to.len());
        #[cfg(feature = "enclave")]
        crate::words::read(from.words().0, from.words().1, to);
        #[cfg(not(feature = "enclave"))]
        // SAFETY: `slice` checked the shared range, and `to` is a slice.
        unsafe {
            copy(to.as_mut_ptr(), from.start, to.len())
        }
    }

    /// Copies `from` to offset `at`. Panics past the end.
    #[inline]
    pub fn write(self, at: usize, from: &[u8]) {
        let to = self.slice(at..at + from.len());
        #[cfg(feature = "enclave")]
        crate::words::write(to.words().0, to.words().1, from);
        #[cfg(not(feature = "enclave"))]
        // SAFETY: `slice` checked the shared range, and `from` is a slice.
        unsafe {
            copy(to.start, from.as_ptr(), from.len())
        }
    }
}
