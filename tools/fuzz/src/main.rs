//! libFuzzer, for the target that `$LIMEN_FUZZ` names. It writes that target's seeds to `$LIMEN_SEEDS`.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

use limen_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("LIMEN_FUZZ").unwrap_or_default();
    let target = TARGETS.iter().find(|target| target.name == name);
    target.expect("LIMEN_FUZZ names no target")
});

fn write_seeds() {
    let Some(dir) = env::var_os("LIMEN_SEEDS") else {
        return;
    };
    for (index, seed) in (TARGET.seeds)().iter().enumerate() {
        let file = Path::new(&dir).join(format!("seed-{index}"));
        fs::write(file, seed).expect("cannot write a seed");
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |bytes: &[u8]| {
    (TARGET.run)(bytes);
});
