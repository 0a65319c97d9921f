//! Writes an [`Image`] as the C that `runtime/routine.c` describes.

use std::fmt::Write;

use anyhow::Result;

use crate::link::Image;
use crate::signature::Signature;
use crate::stored::{SECTION, Stored};

/// A C string literal that holds exactly `text`, whatever is in it.
fn literal(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b' ' | b'.' | b'/' | b'_' | b'-' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{}\"", text.bytes().map(escape).collect::<String>())
}

fn array(declaration: &str, items: impl Iterator<Item = String>) -> String {
    let body = items.fold(String::new(), |mut body, item| {
        let _ = writeln!(body, "\t{item},");
        body
    });
    format!("static const {declaration}[] = {{\n{body}}};\n")
}

pub fn header(signature: &Signature, image: &Image) -> Result<String> {
    let name = &signature.name;
    let stored = Stored::of(name, image)?;
    let lines = image.lines.iter().map(|line| {
        format!(
            "{{ {}, {}, {} }}",
            line.insn,
            line.number,
            literal(&line.file)
        )
    });
    let fields = [
        ("name", "IMAGE_NAME".into()),
        ("tag", literal(&stored.tag())),
        ("license", literal(&image.license)),
        // Pointing into the record also keeps a linker from dropping it.
        ("insns", format!("image_record + {}", stored.insns.start)),
        ("insn_count", image.insns.len().to_string()),
        ("kfuncs", "image_kfuncs".into()),
        ("kfunc_count", image.kfuncs.len().to_string()),
        (
            "constants",
            format!("image_record + {}", stored.constants.start),
        ),
        ("constants_size", image.constants.len().to_string()),
        ("lines", "image_lines".into()),
        ("line_count", image.lines.len().to_string()),
    ]
    .map(|(field, value)| format!("\t.{field} = {value},\n"));

    Ok([
        "#pragma once\n#include \"image.h\"\n".into(),
        format!("#define IMAGE_NAME {}\n", literal(name)),
        format!("#define IMAGE_FILE {}\n", literal(&stored.file_name())),
        format!("#define IMAGE_FAILURE ({})\n", signature.failure),
        format!("#define IMAGE_USES_SLOTS {}\n", u8::from(image.uses_slots)),
        format!("#define IMAGE_SCRATCH_SIZE {}\n", image.scratch_size),
        array(
            &format!("uint8_t __attribute__((section(\"{SECTION}\"), aligned(8))) image_record"),
            stored.record.iter().map(u8::to_string),
        ),
        array(
            "char *const image_kfuncs",
            image.kfuncs.iter().map(|kfunc| literal(kfunc)),
        ),
        array("struct image_line image_lines", lines),
        format!(
            "static const struct image image = {{\n{}}};\n",
            fields.concat()
        ),
    ]
    .concat())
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
