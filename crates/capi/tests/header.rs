//! The committed header is what the sources generate.

use std::path::Path;
use std::{env, fs};

#[test]
fn header_is_current() {
    check("cbindgen.toml", "src/lib.rs", "batch.h");
}

#[test]
fn sbpf_header_is_current() {
    check("cbindgen-sbpf.toml", "src/sbpf/mod.rs", "sbpf.h");
}

fn check(config: &str, source: &str, name: &str) {
    let crate_dir = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(crate_dir.join(config)).unwrap();
    let builder = cbindgen::Builder::new()
        .with_config(config)
        .with_src(crate_dir.join(source));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);

    let header = crate_dir.join("../../include/limen").join(name);
    if env::var_os("LIMEN_BLESS").is_some() {
        fs::write(&header, &generated).unwrap();
    }
    assert!(
        fs::read(header).unwrap() == generated,
        "{name} is stale: run this test with LIMEN_BLESS=1"
    );
}
