//! What the end of a thread does to futexes.

use linux_raw_sys::general::{FUTEX_OWNER_DIED, FUTEX_TID_MASK, FUTEX_WAITERS, ROBUST_LIST_LIMIT};

use super::futex::Key;
use super::thread::Thread;
use crate::{Result, user};

/// Marks the robust mutexes that an ending thread holds, and wakes a waiter of each.
fn abandon(head: usize, tid: u32) -> Result<()> {
    let [mut entry, offset, pending]: [usize; 3] = user::read(head)?;
    let release = |entry: usize| -> Result<()> {
        let word = (entry & !1).wrapping_add(offset);
        let died = |old| (old & FUTEX_WAITERS) | FUTEX_OWNER_DIED;
        let old = user::update(word, |old| {
            if old & FUTEX_TID_MASK == tid {
                died(old)
            } else {
                old
            }
        })?;
        if old == 0 || old & FUTEX_TID_MASK == tid {
            Key::new(word, false).wake(1);
        }
        Ok(())
    };
    for _ in 0..ROBUST_LIST_LIMIT {
        if entry & !1 == head {
            break;
        }
        let next = user::read(entry & !1)?;
        if entry != pending {
            release(entry)?;
        }
        entry = next;
    }
    if pending == 0 {
        Ok(())
    } else {
        release(pending)
    }
}

/// Gives up the robust mutexes that a thread holds.
pub fn abandon_all(thread: &Thread) {
    match thread.futex.robust_list.take() {
        0 => {}
        head => _ = abandon(head, thread.tid.get()),
    }
}

/// What the end of a thread does to futexes.
pub fn leave(thread: &Thread) {
    abandon_all(thread);
    let word = thread.futex.clear_tid.take();
    if word != 0 && user::write(word, 0u32).is_ok() {
        Key::new(word, false).wake(1);
    }
}
