//! The driver's paging, for a CPU without SGX.
//!
//! The driver enters a page into the page tables when it is first touched, and may page it out
//! later. Each such fault is an asynchronous exit that no signal tells of. Here a page of the heap
//! that is not [`PRESENT`] is really inaccessible, whatever its protection.

use core::ops::Range;

use limen_protocol::enclave::PAGE;
use limen_protocol::plan::Kind;
use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};

use crate::mappings::{self, Mappings, PRESENT, PROTECTION, mprotect};
use crate::runtime::fatal;
use crate::start::segments;

/// An emulated exit is dear. So once this many pages have been touched in a row, as when a large
/// mapping is zeroed, they come [`STRIDE`] at a time.
const SWEEP: usize = 16;
const STRIDE: usize = 64;

/// Bits of a page fault's error code.
const ON_WRITE: u64 = 1 << 1;
const ON_FETCH: u64 = 1 << 4;
const ON_KEY: u64 = 1 << 5;

/// Gives those pages of a range their new protection that are present.
pub fn protect(mappings: &mut Mappings, range: Range<usize>, protection: u8) -> bool {
    mappings.sweep = 0..0;
    let mut start = range.start;
    let mut runs = mappings.pages[range].chunk_by(|one, next| (one ^ next) & PRESENT == 0);
    runs.all(|run| {
        start += run.len();
        run[0] & PRESENT == 0 || mprotect(start - run.len()..start, protection)
    })
}

/// Whether an address in the heap allows an access. If so, its page is now present.
fn page_in(address: u64, access: u32) -> bool {
    let page = address as usize / PAGE;
    mappings::with(|mappings| {
        let state = mappings.pages.get(page).copied().unwrap_or(0);
        if u32::from(state) & access == 0 || state & PRESENT != 0 {
            return u32::from(state) & access != 0;
        }
        if mappings.sweep.end != page {
            mappings.sweep.start = page;
        }
        let most = if page - mappings.sweep.start < SWEEP {
            1
        } else {
            STRIDE
        };
        let is_alike = |next: &&u8| (**next ^ state) & (PRESENT | PROTECTION) == 0;
        let count = mappings.pages[page..]
            .iter()
            .take(most)
            .take_while(is_alike)
            .count();
        mappings.sweep.end = page + count;
        if !mprotect(page..page + count, state & PROTECTION) {
            fatal(format_args!(
                "the emulator cannot map a page: see ulimit -d and vm.max_map_count"
            ));
        }
        mappings.pages[page..page + count]
            .iter_mut()
            .for_each(|it| *it |= PRESENT);
        true
    })
}

/// Whether the driver would have resolved a page fault with this error code. If so, it is resolved.
pub fn resolves(address: u64, error: u64) -> bool {
    let access = match error {
        _ if error & ON_FETCH != 0 => PROT_EXEC,
        _ if error & ON_WRITE != 0 => PROT_WRITE,
        _ => PROT_READ,
    };
    error & ON_KEY == 0 && page_in(address, access)
}

/// Whether the enclave has that access to an address of its own. If so, this process now has too.
pub fn is_accessible(address: u64, access: u32) -> bool {
    let mut measured = segments(Kind::Measured).filter(|it| it.protection as u32 & access != 0);
    measured.any(|it| address.wrapping_sub(it.start) < it.len) || page_in(address, access)
}

/// Pages out the page of an address, if that is in the heap. Not code, which the emulator reads.
pub fn page_out(address: u64) {
    let page = address as usize / PAGE;
    mappings::with(|mappings| {
        let is_data =
            |state: &&mut u8| **state & PRESENT != 0 && u32::from(**state) & PROT_EXEC == 0;
        let state = mappings.pages.get_mut(page).filter(is_data);
        if let Some(state) = state.filter(|_| mprotect(page..page + 1, 0)) {
            *state &= !PRESENT;
        }
    });
}
