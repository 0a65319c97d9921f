//! A saved model: 8 bytes of magic, a 32-bit version, the weights, and a 64-bit FNV-1a of all
//! that. Numbers are little-endian. The version fixes the tables and the hash of the features.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{Error, Kind, Result, replace};

/// The size of `struct sbpf_model`.
pub const MODEL_SIZE: usize = 16 * 1024 * 4;

const MAGIC: &[u8] = b"SBPFPSS\0";
const VERSION: u32 = 1;
const FILE_SIZE: usize = MAGIC.len() + 4 + MODEL_SIZE + 8;

fn checksum(bytes: &[u8]) -> [u8; 8] {
    let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step).to_le_bytes()
}

/// A file's bytes, for weights of [`MODEL_SIZE`] bytes.
pub fn encode(weights: &[u8]) -> Vec<u8> {
    let mut bytes = [MAGIC, &VERSION.to_le_bytes(), weights].concat();
    bytes.extend(checksum(&bytes));
    bytes
}

/// The weights in a file's bytes, or what is wrong with the file.
pub fn decode(bytes: &[u8]) -> std::result::Result<&[u8], String> {
    let (version, rest) = bytes
        .strip_prefix(MAGIC)
        .and_then(<[u8]>::split_first_chunk)
        .ok_or("is not a saved model")?;
    match u32::from_le_bytes(*version) {
        VERSION if bytes.len() != FILE_SIZE => Err("has the wrong length".into()),
        VERSION if rest[MODEL_SIZE..] != checksum(&bytes[..FILE_SIZE - 8]) => {
            Err("does not match its checksum".into())
        }
        VERSION => Ok(&rest[..MODEL_SIZE]),
        other => Err(format!(
            "has version {other}, and this library reads version {VERSION}"
        )),
    }
}

pub(crate) fn write(path: &Path, weights: &[u8]) -> Result<()> {
    replace::write(path, &encode(weights))
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_SIZE as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::os(format!("cannot read {path:?}"), &error))?;
    let weights = decode(&bytes).map(<[u8]>::to_vec);
    weights.map_err(|why| Error::new(Kind::Damaged, format!("{path:?} {why}")))
}
