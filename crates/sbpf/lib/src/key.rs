//! The protection key that regions are under.

use std::arch::asm;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

const PKEY_DISABLE_ACCESS: libc::c_ulong = 1;

/// A process has only 15 keys, so all regions share one, which is never freed. Linux starts
/// each thread and signal handler with it closed.
#[derive(Debug, Clone, Copy)]
pub struct Key {
    number: i32,
    /// The bits of PKRU that are not this key's.
    others: u32,
}

impl Key {
    /// `None` if the CPU or the kernel has no keys, or none was left.
    pub fn get() -> Option<Self> {
        const UNTRIED: i32 = 0;
        // A lock could be held at a fork, so threads race instead. This publishes no memory.
        static NUMBER: AtomicI32 = AtomicI32::new(UNTRIED);
        if NUMBER.load(Relaxed) == UNTRIED {
            // SAFETY: pkey_alloc() takes two integers, and changes only the rights of the new key.
            let ours = unsafe { libc::syscall(libc::SYS_pkey_alloc, 0, PKEY_DISABLE_ACCESS) };
            let ours = i32::try_from(ours).unwrap_or(-1);
            let race = NUMBER.compare_exchange(UNTRIED, ours, Relaxed, Relaxed);
            if race.is_err() && ours > 0 {
                // SAFETY: nothing is under this key.
                unsafe { libc::syscall(libc::SYS_pkey_free, ours) };
            }
        }
        let number = NUMBER.load(Relaxed);
        (number > 0).then(|| Self {
            number,
            others: !(3 << (2 * number)),
        })
    }

    pub fn number(self) -> i32 {
        self.number
    }

    /// Runs `work` with the key open for this thread alone.
    #[inline(always)]
    pub fn opened<T>(self, work: impl FnOnce() -> T) -> T {
        let before: u32;
        // SAFETY: we have a key, so the CPU has these instructions, and only our key's rights
        // change. The blocks count as touching memory, so no access moves across them.
        unsafe {
            asm!("rdpkru", in("ecx") 0, out("eax") before, out("edx") _, options(nostack));
            asm!("wrpkru", in("eax") before & self.others, in("ecx") 0, in("edx") 0, options(nostack));
            let result = work();
            asm!("wrpkru", in("eax") before, in("ecx") 0, in("edx") 0, options(nostack));
            result
        }
    }
}
