//! What Rust needs and no C library provides here: a heap, `memcpy` and its
//! kin, and a way to die.

use core::alloc::{GlobalAlloc, Layout};
use core::arch::global_asm;
use core::fmt;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use limen_protocol::image::set_exit_message;
use talc::{OomHandler, Span, Talc};

use crate::lock::Locked;
use crate::{PAGE, platform};

/// The status for a failure of the library OS itself.
pub const OWN_FAILURE: i32 = 125;

/// Ends the run, and leaves the reason for the delegate to print.
pub fn fatal(status: i32, why: fmt::Arguments<'_>) -> ! {
    static SAID: AtomicBool = AtomicBool::new(false);
    if !SAID.swap(true, Relaxed) && (platform::is_connected() || platform::connect(None).is_ok()) {
        set_exit_message(platform::region(), why);
    }
    platform::exit(status)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    fatal(OWN_FAILURE, format_args!("the library OS {info}"))
}

struct Grow;

impl OomHandler for Grow {
    fn handle_oom(talc: &mut Talc<Self>, layout: Layout) -> Result<(), ()> {
        let len = (layout.size() + layout.align() + PAGE).next_multiple_of(1 << 20);
        let Ok(start) = platform::map_private(len) else {
            let why = "the library OS is out of memory: see --max-memory, ulimit -v and the cgroup's limit";
            let why = platform::shortage().unwrap_or(why);
            fatal(OWN_FAILURE, format_args!("{why}"));
        };
        // SAFETY: the mapping is new, and is never removed.
        unsafe { talc.claim(Span::from_base_size(start as *mut u8, len)) }.map(drop)
    }
}

#[global_allocator]
static HEAP: Locked<Talc<Grow>> = Locked::new(Talc::new(Grow));

// SAFETY: talc keeps the contract, and `Locked` lets only the lock's holder reach it.
unsafe impl GlobalAlloc for Locked<Talc<Grow>> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc` promises a layout that is not empty.
        unsafe { self.borrow_mut().malloc(layout) }.map_or(ptr::null_mut(), NonNull::as_ptr)
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: `GlobalAlloc` promises a block from `alloc`, with this layout.
        unsafe {
            self.borrow_mut()
                .free(NonNull::new_unchecked(start), layout)
        }
    }
}

// None of these touches a register beyond SSE2's, which are all that an entry saves.
// `memcpy` is also how the program's memory is reached: see `user`.
global_asm!(
    ".globl memcpy, memmove, memset, memcmp, bcmp, strlen",
    ".globl limen_copy, limen_exchange, limen_access, limen_access_end",
    "limen_access:",
    "memcpy:",
    "limen_copy:",
    "    mov rax, rdi",
    "    cmp rdx, 16",
    "    jb 3f",
    "    cmp rdx, 512",
    "    ja 6f",
    "    xor ecx, ecx",
    "    sub rdx, 16",
    "2:  movups xmm0, [rsi + rcx]",
    "    movups [rdi + rcx], xmm0",
    "    add rcx, 16",
    "    cmp rcx, rdx",
    "    jb 2b",
    "    movups xmm0, [rsi + rdx]",
    "    movups [rdi + rdx], xmm0",
    "    ret",
    "3:  cmp edx, 8",
    "    jb 4f",
    "    mov rcx, [rsi]",
    "    mov rsi, [rsi + rdx - 8]",
    "    mov [rdi], rcx",
    "    mov [rdi + rdx - 8], rsi",
    "    ret",
    "4:  cmp edx, 4",
    "    jb 5f",
    "    mov ecx, [rsi]",
    "    mov esi, [rsi + rdx - 4]",
    "    mov [rdi], ecx",
    "    mov [rdi + rdx - 4], esi",
    "    ret",
    "5:  sub edx, 1",
    "    jb 7f",
    "    mov cl, [rsi + rdx]",
    "    mov [rdi + rdx], cl",
    "    jmp 5b",
    "6:  mov rcx, rdx",
    "    rep movsb",
    "7:  ret",
    // (word, expected, new): the old value, with bit 32 set to tell it from a fault.
    "limen_exchange:",
    "    mov eax, esi",
    "    lock cmpxchg [rdi], edx",
    "    bts rax, 32",
    "    ret",
    // A fault between limen_access and here goes on here.
    "limen_access_end:",
    "    xor eax, eax",
    "    ret",
    "memmove:",
    "    mov rax, rdi",
    "    mov rcx, rdi",
    "    sub rcx, rsi",
    "    cmp rcx, rdx",
    "    jae 6b",
    "2:  cmp rdx, 8",
    "    jb 5b",
    "    sub rdx, 8",
    "    mov rcx, [rsi + rdx]",
    "    mov [rdi + rdx], rcx",
    "    jmp 2b",
    "memset:",
    "    mov r8, rdi",
    "    mov eax, esi",
    "    mov rcx, rdx",
    "    rep stosb",
    "    mov rax, r8",
    "    ret",
    "memcmp:",
    "bcmp:",
    "    xor eax, eax",
    "    xor ecx, ecx",
    "2:  cmp rcx, rdx",
    "    je 3f",
    "    movzx eax, byte ptr [rdi + rcx]",
    "    movzx r8d, byte ptr [rsi + rcx]",
    "    inc rcx",
    "    sub eax, r8d",
    "    jz 2b",
    "3:  ret",
    "strlen:",
    "    or rax, -1",
    "2:  inc rax",
    "    cmp byte ptr [rdi + rax], 0",
    "    jne 2b",
    "    ret",
    // The precompiled `alloc` names these, but nothing unwinds.
    ".globl _Unwind_Resume, rust_eh_personality",
    "_Unwind_Resume:",
    "rust_eh_personality:",
    "    ud2",
);
