//! `limen load`, and a routine of the first release.

use std::fs;

use super::{Workshop, fixture};
use crate::command::{LIMEN, Run, text};

/// What `limen cc emit.c` of release 0.1.0 wrote.
const RELEASED: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../tests/anycall/cc/released/emit.o"
);

const SCRIPT: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../tests/anycall/cc/load.sh"
);

#[test]
fn an_administrator_loads_for_everyone() {
    let (shop, main) = (Workshop::new(), fixture("emit_main.c"));
    let source = fs::read_to_string(fixture("emit.c")).unwrap();
    let other = source.replace("O_RDWR", "O_RDONLY");
    fs::write(shop.path().join("other.c"), other).unwrap();
    shop.routine(&[&fixture("emit.c"), "-o", "emit.o"]);
    shop.routine(&["other.c", "-o", "other.o"]);
    let refused = ["-DCASE_unchecked", "-DROUTINE=bad", "-o", "refused.o"];
    shop.cc(&[&fixture("refused.c")]).args(refused).exits(0);
    shop.gcc(&[&main, "emit.o", "-Wl,--gc-sections", "-s", "-o", "new"]);
    shop.gcc(&[&main, "other.o", "-o", "other"]);
    shop.gcc(&[&main, RELEASED, "-o", "old"]);
    let output = shop.command("./old", &[]).exits(0);
    assert!(text(&output.stdout).ends_with(", done\n"));
    // QEMU's emulation of SMAP crashes on `limen run`.
    shop.in_guest_with(
        &["--append", "clearcpuid=smap"],
        &format!("bash '{SCRIPT}' '{LIMEN}'"),
    );
}

#[test]
fn wrong_objects_are_named() {
    let shop = Workshop::new();
    for (object, part) in [
        ("missing.o", "No such file"),
        (".", "not a regular file"),
        (&fixture("emit.c"), "not an object file"),
        (RELEASED, "this release's `limen cc`"),
    ] {
        shop.command(LIMEN, &["load", object])
            .complains(1, &[object, part]);
    }
    shop.command(LIMEN, &["load", "--all"])
        .complains(2, &["--unload"]);
}
