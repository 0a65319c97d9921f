//! SBPF's saved models, and the object files that its programs come from.

use std::sync::LazyLock;

use limen_sbpf::model_file::{MODEL_SIZE, decode, encode};
use limen_sbpf::{Code, Kind};

use crate::input::Input;

static SAVED: LazyLock<Vec<u8>> = LazyLock::new(|| encode(&[1; MODEL_SIZE]));

/// A model is too large to mutate well, so the input lists edits to one. Its first byte says
/// whether they come before saving or after; only the former may leave a file that loads.
pub fn model(bytes: &[u8]) -> bool {
    assert!(decode(bytes).is_err() || bytes.len() == SAVED.len());
    let (mut input, mut file) = (Input(bytes), SAVED.clone());
    let is_saved_again = input.byte() & 1 == 1;
    while !input.is_empty() {
        let [edit, low, high, value] = input.take();
        let offset = usize::from(u16::from_le_bytes([low, high])).min(file.len());
        let at = if edit & 4 == 0 {
            offset
        } else {
            file.len() - offset
        };
        match edit % 4 {
            0 => file.truncate(at),
            1 => file.insert(at, value),
            _ => file
                .iter_mut()
                .skip(at)
                .take(1)
                .for_each(|byte| *byte ^= value),
        }
    }
    if is_saved_again {
        file.resize(MODEL_SIZE, 0);
        assert!(decode(&encode(&file)) == Ok(&file[..]));
        return true;
    }
    let is_accepted = decode(&file).is_ok();
    assert_eq!(is_accepted, file == *SAVED);
    is_accepted
}

pub fn model_seeds() -> Vec<Vec<u8>> {
    vec![
        vec![0, 2, 8, 0, 0],
        vec![0, 6, 1, 0, 0],
        vec![1, 2, 40, 1, 7],
    ]
}

pub fn object(bytes: &[u8]) -> bool {
    let code = Code::from_elf(bytes, "push").inspect_err(|error| {
        assert!(matches!(error.kind(), Kind::BadProgram | Kind::Unsupported));
        assert!(!error.to_string().contains(char::is_control), "{error:?}");
    });
    code.is_ok()
}

pub fn object_seeds() -> Vec<Vec<u8>> {
    vec![include_bytes!(concat!(env!("OUT_DIR"), "/ring.bpf.o")).into()]
}
