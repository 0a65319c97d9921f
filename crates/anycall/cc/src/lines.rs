//! Source lines of BPF instructions, from an object's `.BTF.ext` section.

use std::collections::HashMap;
use std::ffi::CStr;

use crate::clang::OWN_FILES;

/// The source line of the instructions from `insn` on.
#[derive(Debug, Clone)]
pub struct Line {
    pub insn: usize,
    pub file: String,
    pub number: usize,
}

fn word(data: &[u8], offset: usize) -> Option<usize> {
    let bytes = data.get(offset..)?.first_chunk()?;
    u32::from_le_bytes(*bytes).try_into().ok()
}

/// Both sections start with a magic number, their header's length, and two
/// pairs of offset and length. Returns the part that the second pair describes.
fn second_part(section: &[u8]) -> Option<&[u8]> {
    section
        .get(word(section, 4)? + word(section, 16)?..)?
        .get(..word(section, 20)?)
}

/// The lines of each code section, by the section's name.
pub fn read(btf: &[u8], ext: &[u8]) -> Option<HashMap<String, Vec<Line>>> {
    let strings = second_part(btf)?;
    let string = |offset| {
        let text = CStr::from_bytes_until_nul(strings.get(offset..)?).ok()?;
        Some(text.to_string_lossy().into_owned())
    };
    let table = second_part(ext)?;
    let record_size = word(table, 0)?;

    let mut sections = HashMap::new();
    let mut at = 4;
    while at < table.len() {
        let (name, count) = (string(word(table, at)?)?, word(table, at + 4)?);
        at += 8;
        let mut lines = Vec::new();
        for _ in 0..count {
            let file = string(word(table, at + 4)?)?;
            let number = word(table, at + 12)? >> 10;
            // Line 0 is code that the compiler made up.
            if number != 0 && !file.trim_start_matches("./").starts_with(OWN_FILES) {
                let file = file.trim_start_matches("./").into();
                lines.push(Line {
                    insn: word(table, at)? / 8,
                    file,
                    number,
                });
            }
            at += record_size;
        }
        sections.insert(name, lines);
    }
    Some(sections)
}
