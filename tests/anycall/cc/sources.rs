//! The files that `limen cc` reads and writes.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use super::{Workshop, fixture};
use crate::command::{LIMEN, Run};

/// Line 3 is wrong with `-DWRONG=1`.
const SOURCE: &str = "#include <limen/routine.h>
LIMEN_LICENSE(\"GPL\"); long outside(void);
long f(void) { return WRONG ? outside() : getpid(); }
";

#[test]
fn any_name_and_any_editor_will_do() {
    let shop = Workshop::new();
    fs::create_dir(shop.path().join("limen")).unwrap();
    let windows = format!("\u{feff}{}", SOURCE.trim_end().replace('\n', "\r\n"));
    for name in [&b"-dash.c"[..], b"limen/a.c", b"a b'$#\\?\xff\xc3\xa9"] {
        let name = OsStr::from_bytes(name);
        fs::write(shop.path().join(name), &windows).unwrap();
        let cc = |wrong| shop.cc(&[wrong, "-o", "f.o", "--"]);
        cc("-DWRONG=0").arg(name).exits(0);
        cc("-DWRONG=1")
            .arg(name)
            .complains(1, &[&format!("{}:3: ", name.to_string_lossy())]);
    }
}

#[test]
fn the_same_input_gives_the_same_object() {
    let objects = [Workshop::new(), Workshop::new()].map(|shop| {
        fs::copy(fixture("emit.c"), shop.path().join("emit.c")).unwrap();
        shop.cc(&["emit.c", "-o", "emit.o"])
            .env("TMPDIR", shop.path())
            .exits(0);
        assert_eq!(
            shop.path().read_dir().unwrap().count(),
            2,
            "temporary files are left"
        );
        fs::read(shop.path().join("emit.o")).unwrap()
    });
    assert!(objects[0] == objects[1]);
}

#[test]
fn wrong_files_are_named() {
    let shop = Workshop::new();
    for name in ["f.c", "@f.c", "quo\"te.c"] {
        fs::write(shop.path().join(name), SOURCE).unwrap();
    }
    for (source, output, part) in [
        ("missing.c", "f.o", "cannot read missing.c: No such file"),
        ("@f.c", "f.o", "starts with @"),
        (".", "f.o", "not a regular file"),
        ("quo\"te.c", "f.o", "double quote"),
        ("f.c", "./f.c", "would overwrite the source"),
        ("f.c", "missing/f.o", "cannot write missing/f.o"),
    ] {
        shop.cc(&[source, "-DWRONG=0", "-o", output])
            .complains(1, &[part]);
    }
    assert_eq!(fs::read_to_string(shop.path().join("f.c")).unwrap(), SOURCE);
    shop.cc(&["f.c", "-o", "f.o"])
        .env("LIMEN_CLANG", "false")
        .complains(1, &["is not clang 18"]);
    shop.command(LIMEN, &["cc", "f.c"])
        .complains(2, &["-o <OUT.o>"]);
}
