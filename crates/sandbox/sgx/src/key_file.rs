//! The file that holds an owner's key.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use limen_policy::quoted;

/// Reads a key: 64 hexadecimal digits, or 32 bytes.
pub fn read_key(file: &Path) -> Result<[u8; 32]> {
    let mut bytes = Vec::new();
    File::open(file)
        .and_then(|it| it.take(1024).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the key {}", quoted(file)))?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let key = hex::FromHex::from_hex(text.trim_ascii()).ok();
    key.or(bytes.try_into().ok()).with_context(|| {
        let name = quoted(file);
        format!("{name} is not a key of 64 hexadecimal digits; to make one: openssl rand -hex 32")
    })
}
