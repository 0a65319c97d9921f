//! What the freestanding images that map the region have in common: how they begin and end.

use core::fmt::{self, Write};

use crate::layout::{Region, TEXT};

/// Defines `_start` for an image that the kernel loads at any address. It applies the
/// relocations, which are all relative, and calls `$start` with the first stack pointer.
#[macro_export]
macro_rules! entry_point {
    ($start:path) => {
        core::arch::global_asm!(
            ".globl _start",
            "_start:",
            "    lea rbx, [rip + __ehdr_start]",
            "    lea rdx, [rip + _DYNAMIC]",
            "    xor ecx, ecx",
            "2:  mov rax, [rdx]",
            "    cmp rax, 7", // DT_RELA
            "    cmove rsi, [rdx + 8]",
            "    cmp rax, 8", // DT_RELASZ
            "    cmove rcx, [rdx + 8]",
            "    add rdx, 16",
            "    test rax, rax",
            "    jnz 2b",
            "    add rsi, rbx",
            "3:  sub rcx, 24",
            "    jb 4f",
            "    mov rax, [rsi + rcx + 16]",
            "    add rax, rbx",
            "    mov rdx, [rsi + rcx]",
            "    mov [rbx + rdx], rax",
            "    jmp 3b",
            "4:  mov rdi, rsp",
            "    call {start}",
            start = sym $start,
        );
    };
}

/// Writes as much of `why` as fits to [`Region::exit_message`], for the delegate to print.
pub fn set_exit_message(region: Region, why: fmt::Arguments<'_>) {
    struct Text(Region, usize);
    impl Write for Text {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let text = &text.as_bytes()[..text.len().min(TEXT - 1 - self.1)];
            self.0.exit_message().write(self.1, text);
            self.1 += text.len();
            Ok(())
        }
    }
    let _ = write!(Text(region, 0), "{why}\0");
}
