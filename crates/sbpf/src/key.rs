//! The protection key that regions are under.

use std::arch::asm;
use std::sync::OnceLock;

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
        static KEY: OnceLock<Option<Key>> = OnceLock::new();
        *KEY.get_or_init(|| {
            // SAFETY: this takes no memory.
            let number = unsafe { libc::syscall(libc::SYS_pkey_alloc, 0, PKEY_DISABLE_ACCESS) };
            let number = i32::try_from(number).ok().filter(|&number| number > 0)?;
            let others = !(3 << (2 * number));
            Some(Self { number, others })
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
