//! What `limen find` looks for, and where.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use limen_anycall::MAX_MAGIC;

use crate::command::{LIMEN, Run, command, limen, sorted, text};
use crate::gnu::Gnu;
use crate::tree::{MAGIC, Tree};

on_every_engine!(magic_lengths, offsets, pruning, lists);

fn magic_lengths(engines: &[&str]) {
    let mut rng = fastrand::Rng::with_seed(1);
    for length in [1, 8, 9, MAX_MAGIC - 1, MAX_MAGIC] {
        let mut magic: Vec<_> = (0..length).map(|_| rng.u8(..)).collect();
        // A short file must not match through zeros, nor through what an earlier one left.
        magic[length - 1] = 0;
        let tree = Tree::new(&[]);
        tree.write("exact", &magic);
        tree.write("short", &magic[..length - 1]);
        tree.write("longer", [&magic[..], b"more"].concat());
        for at in [0, length / 2, length - 1] {
            let mut other = magic.clone();
            other[at] ^= 0x80;
            tree.write(format!("differs-at-{at}"), other);
        }
        let hex = magic
            .iter()
            .fold(String::new(), |hex, byte| hex + &format!("{byte:02x}"));
        for engine in engines {
            let output = limen(&tree, engine, &["find", ".", "-0", "--magic-hex", &hex]).exits(0);
            assert_eq!(
                sorted(&output.stdout),
                ["./exact", "./longer"],
                "{length} bytes"
            );
        }
    }
}

fn offsets(engines: &[&str]) {
    let tree = Tree::new(&["start.hit"]);
    let magic = OsStr::from_bytes(b"-\xff\n");
    for offset in [4095, 1 << 32] {
        let file = File::create(tree.join(format!("at-{offset}"))).unwrap();
        file.write_all_at(magic.as_bytes(), offset).unwrap();
    }
    for engine in engines {
        for (offset, hits) in [
            ("4095", "./at-4095\n"),
            ("4096", ""),
            ("0x100000000", "./at-4294967296\n"),
            ("9223372036854771711", ""),
        ] {
            let mut find = limen(&tree, engine, &["find", ".", "--offset", offset]);
            assert_eq!(text(&find.arg("--magic").arg(magic).exits(0).stdout), hits);
        }
    }
}

fn pruning(engines: &[&str]) {
    let tree = Tree::new(&[
        "1.hit",
        "a/2.hit",
        "a/.git/b/3.hit",
        "a/b/4.hit",
        "c/5.hit",
        "c/d/6.hit",
    ]);
    let gnu = Gnu::new(&tree, engines);
    for (depth, hits) in [("0", 1), ("1", 2), ("2", 4)] {
        let result = gnu.find_with(
            &[".", "1.hit"],
            &["--max-depth", depth],
            &["-maxdepth", depth],
        );
        assert_eq!(result, (0, hits));
    }
    let theirs = [
        "(", "-name", ".git", "-o", "-name", "c", ")", "-prune", "-o",
    ];
    let result = gnu.find_with(&[".", "c"], &["--prune", ".git", "--prune", "c"], &theirs);
    assert_eq!(result, (0, 3));
}

fn lists(engines: &[&str]) {
    let tree = Tree::new(&["a.hit", "b c.hit", "new\nline.hit", "miss", "miss.hit"]);
    tree.link("link", "a.hit");
    tree.write("miss.hit\r", "the exact name comes first");
    let many = "a.hit\nmiss\n".repeat(2100);
    let endless = "x".repeat(100_000) + "\na.hit";
    // The flag, stdin, stdout, and the complaint.
    let cases = [
        ("-", "", "", ""),
        ("-", "link\nmiss\n\nb c.hit", "link\nb c.hit\n", ""),
        (
            "-",
            "\u{feff}a.hit\r\n\r\n b c.hit \r\nmiss.hit\r\n",
            "a.hit\nb c.hit\n",
            "",
        ),
        ("-", &many, &"a.hit\n".repeat(2100), ""),
        (
            "-0",
            "new\nline.hit\0miss\0a.hit \0",
            "new\nline.hit\0",
            "'a.hit ': No such file",
        ),
        ("-", "a.hit\0miss\0\na.hit\n", "a.hit\n", "use -0"),
        ("-", &endless, "a.hit\n", "File name too long"),
    ];
    for engine in engines {
        for (flag, input, hits, complaint) in cases {
            let output =
                limen(&tree, engine, &["find", flag, "--magic", MAGIC]).fed(input.as_bytes());
            let stderr = text(&output.stderr);
            assert!(
                text(&output.stdout) == hits,
                "{engine}, {input:.60}: {stderr}"
            );
            assert!(stderr.contains(complaint), "{stderr}");
            assert_eq!(
                output.status.code(),
                Some(i32::from(!complaint.is_empty())),
                "{stderr}"
            );
        }
    }
}

#[test]
fn wrong_usage() {
    let tree = Tree::new(&[]);
    let long = "x".repeat(MAX_MAGIC + 1);
    for (args, part) in [
        (&[][..], "--magic"),
        (&["--magic", ""], "1 to 4096 bytes, not 0"),
        (&["--magic", &long], "1 to 4096 bytes, not 4097"),
        (
            &["--magic", "a", "--magic-hex", "61"],
            "cannot be used with",
        ),
        (&["--magic-hex", "7f4"], "two digits"),
        (&["--magic", "a", "--offset=-1"], "number of bytes"),
        (
            &["--magic", "a", "--offset", "9223372036854775807"],
            "number of bytes",
        ),
    ] {
        command(LIMEN, &tree, &["find", "."])
            .args(args)
            .complains(2, &[part]);
    }
}
