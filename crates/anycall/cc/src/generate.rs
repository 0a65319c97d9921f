//! Writes an [`Image`] as the C that `runtime/image.h` describes.

use std::fmt::Write;

use crate::link::Image;

/// A C string literal that holds exactly `text`, whatever is in it.
fn literal(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b' ' | b'.' | b'/' | b'_' | b'-' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{}\"", text.bytes().map(escape).collect::<String>())
}

/// The program's name in the kernel, which has room for 15 characters: the start of the
/// routine's, then a checksum (FNV-1a) that tells builds apart. It is no defence.
fn tag(name: &str, image: &Image) -> String {
    let code = image
        .insns
        .iter()
        .flat_map(|insn| insn.to_bits().to_le_bytes());
    let names = image
        .kfuncs
        .iter()
        .flat_map(|kfunc| kfunc.bytes())
        .chain(name.bytes());
    let bytes = code.chain(names).chain(image.constants.iter().copied());
    let sum = bytes.fold(0x811c_9dc5_u32, |sum, byte| {
        (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    });
    format!("{name:.6}_{sum:08x}")
}

fn array(declaration: &str, items: impl Iterator<Item = String>) -> String {
    let body = items.fold(String::new(), |mut body, item| {
        let _ = writeln!(body, "\t{item},");
        body
    });
    format!("static const {declaration}[] = {{\n{body}}};\n")
}

pub fn header(name: &str, image: &Image) -> String {
    let insns = image
        .insns
        .iter()
        .map(|insn| format!("{:#x}", insn.to_bits()));
    // One more byte, as C has no empty arrays.
    let constants = image.constants.iter().chain(&[0]).map(u8::to_string);
    let lines = image.lines.iter().map(|line| {
        format!(
            "{{ {}, {}, {} }}",
            line.insn,
            line.number,
            literal(&line.file)
        )
    });
    [
        format!("#define IMAGE_NAME {}\n", literal(name)),
        format!("#define IMAGE_LICENSE {}\n", literal(&image.license)),
        format!("#define IMAGE_TAG {}\n", literal(&tag(name, image))),
        format!(
            "#define IMAGE_USES_SCRATCH {}\n",
            u8::from(image.uses_scratch)
        ),
        format!("#define IMAGE_CONSTANTS_SIZE {}\n", image.constants.len()),
        array("uint64_t image_insns", insns),
        array(
            "char *const image_kfuncs",
            image.kfuncs.iter().map(|kfunc| literal(kfunc)),
        ),
        array("uint8_t image_constants", constants),
        array("struct image_line image_lines", lines),
    ]
    .concat()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_name_stays_text() {
        assert_eq!(
            super::literal("a\"b\\\n??/é.c"),
            r#""a\042b\134\012\077\077/\303\251.c""#
        );
    }
}
