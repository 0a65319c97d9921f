//! The library OS's loader: `#!` lines and ELF headers, with the `object` crate as the oracle.

use linux_raw_sys::elf::PT_LOAD;
use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, ProgramHeader};

use crate::elf::{self, Layout, Malformed, Source};

const LIMIT: usize = (1 << 47) - 4096;

impl Source for &[u8] {
    type Error = Malformed;

    fn size(&self) -> usize {
        self.len()
    }

    fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>, Malformed> {
        Ok(self[offset..][..len].to_vec())
    }
}

fn script(head: &[u8], words: &[Vec<u8>]) {
    assert!(matches!(words.len(), 1 | 2));
    for word in words {
        assert!(!word.is_empty() && !word.contains(&0) && word.trim_ascii() == word);
    }
    // However it was typed, it means what its clean form does.
    let clean = [&b"#!"[..], &words.join(&b' ')[..], b"\n"].concat();
    assert_eq!(elf::script(&clean).unwrap().unwrap(), words, "{head:?}");
}

/// The loader maps each segment at a fixed address, which must be inside what it has reserved.
fn program(file: &[u8], layout: &Layout) {
    let Layout { span, align, .. } = layout;
    assert!(span.start % 4096 == 0 && !span.is_empty() && span.end <= LIMIT);
    assert!(align.is_power_of_two() && (4096..=1 << 30).contains(align));
    for it in layout.segments.iter().filter(|it| it.p_type == PT_LOAD) {
        assert!(it.p_vaddr >= span.start && it.p_vaddr + it.p_memsz <= span.end);
        assert!(it.p_filesz <= it.p_memsz);
        assert!(it.p_filesz == 0 || it.p_offset + it.p_filesz <= file.len());
    }

    // It wants more of the headers, and wants them aligned.
    let Ok(header) = FileHeader64::<LE>::parse(file) else {
        return;
    };
    let Ok(segments @ [_, ..]) = header.program_headers(LE, file) else {
        return;
    };
    assert_eq!(header.e_entry(LE), layout.header.e_entry as u64);
    assert_eq!(segments.len(), layout.segments.len());
    for (theirs, ours) in segments.iter().zip(&layout.segments) {
        assert_eq!(theirs.p_vaddr(LE), ours.p_vaddr as u64);
        assert_eq!(
            theirs.file_range(LE),
            (ours.p_offset as u64, ours.p_filesz as u64)
        );
    }
    let mut names = segments.iter().map(|it| it.interpreter(LE, file).unwrap());
    assert_eq!(names.find_map(|name| name), layout.interpreter.as_deref());
}

pub fn run(file: &[u8]) -> bool {
    let head = &file[..file.len().min(256)];
    let checked = match elf::script(head) {
        Some(words) => words.map(|words| script(head, &words)),
        None => Layout::of(&file, head, LIMIT).map(|layout| program(file, &layout)),
    };
    checked
        .inspect_err(|why| assert!(!why.0.is_empty()))
        .is_ok()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let pair = |low: u64, high: u64| low | (high << 32);
    let elf = |kind: u64, base: u64| {
        let words = [
            &[
                0x0001_0102_464c_457f,
                0,
                pair(kind | (62 << 16), 1),
                base + 240,
            ][..],
            &[64, 0, pair(0, 64 | (56 << 16)), 3],
            // The interpreter's name, the code, and data with zeros behind it.
            &[pair(3, 4), 232, base + 232, 0, 8, 8, 1],
            &[pair(1, 5), 0, base, 0, 248, 248, 4096],
            &[pair(1, 6), 248, base + 4096 + 248, 0, 8, 9000, 1 << 21],
            &[u64::from_le_bytes(*b"/lib/ld\0"), 0x050f, 1],
        ];
        words
            .concat()
            .into_iter()
            .flat_map(u64::to_le_bytes)
            .collect()
    };
    vec![
        elf(elf::ET_EXEC.into(), 0x40_0000),
        elf(3, 0),
        b"#!/bin/sh\n".into(),
        b"\xef\xbb\xbf#! /usr/bin/env  python3 -u \r\n".into(),
    ]
}
