//! `limen find` and `limen du` on trees of every shape.

use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::process::Resource;

use crate::command::{CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, Run, in_guest, limen, sorted, text};
use crate::gnu::Gnu;
use crate::tree::{MAGIC, Tree};

on_every_engine!(
    random_trees,
    odd_names,
    deep_trees,
    special_files,
    symlinks,
    several_roots,
    huge_folder,
    forbidden_entries,
    vanishing_tree,
);

fn random_trees(engines: &[&str]) {
    for seed in 0..if in_guest() { 2 } else { 12 } {
        println!("seed {seed}");
        let tree = Tree::random(seed, 600);
        let (status, hits) = Gnu::new(&tree, engines).both(&["."]);
        assert!(status == 0 && hits > 100);
    }
}

fn odd_names(engines: &[&str]) {
    let tree = Tree::new(&[".../..a/.hit", "-/--x.hit", " / .hit", &"n".repeat(255)]);
    tree.file("l".repeat(251) + ".hit");
    for byte in (1..=u8::MAX).filter(|&byte| byte != b'/') {
        tree.file(OsStr::from_bytes(
            &[&[byte, b'\n', b'/', byte], &b".hit"[..]].concat(),
        ));
    }
    assert_eq!(Gnu::new(&tree, engines).both(&["."]), (0, 258));
}

fn deep_trees(engines: &[&str]) {
    for (name, levels) in [("d".into(), 2200), ("d".repeat(255), 70)] {
        let tree = Tree::new(&[]);
        tree.chain(&name, levels);
        assert_eq!(Gnu::new(&tree, engines).both(&["."]), (0, 2 * levels));
    }
}

fn special_files(engines: &[&str]) {
    let tree = Tree::new(&["a/sparse.hit", "a/linked.hit", "b/"]);
    tree.hard_link("b/linked.hit", "a/linked.hit");
    let sparse = File::options().write(true).open(tree.join("a/sparse.hit"));
    sparse.unwrap().set_len(1 << 36).unwrap();
    tree.fifo("idle.hit");
    tree.fifo("busy.hit");
    let mut busy = File::options()
        .read(true)
        .write(true)
        .open(tree.join("busy.hit"))
        .unwrap();
    busy.write_all(MAGIC.as_bytes()).unwrap();
    let _socket = UnixListener::bind(tree.join("socket.hit")).unwrap();
    // No driver has this number, so opening one would show as a complaint.
    for (name, kind) in [
        ("c.hit", FileType::CharacterDevice),
        ("b.hit", FileType::BlockDevice),
    ] {
        if let Err(why) = mknodat(CWD, tree.join(name), kind, Mode::RWXU, makedev(60, 0)) {
            limen_test::skip::part(format_args!("the device {name}"), why);
        }
    }

    let gnu = Gnu::new(&tree, engines);
    assert_eq!(gnu.both(&["."]), (0, 3));
    assert_eq!(
        gnu.both(&["idle.hit", "busy.hit", "socket.hit", "/dev/null"]),
        (0, 0)
    );
    for engine in engines {
        let list = b"idle.hit\nbusy.hit\nsocket.hit\n/dev/zero\na\n";
        let output = limen(&tree, engine, &["find", "--magic", MAGIC]).fed(list);
        assert_eq!(
            (output.status.code(), text(&output.stdout)),
            (Some(0), String::new())
        );
    }

    busy.write_all(b"!").unwrap();
    let mut left = [0; 64];
    assert_eq!(
        busy.read(&mut left).unwrap(),
        MAGIC.len() + 1,
        "the FIFO was read"
    );
}

fn symlinks(engines: &[&str]) {
    let tree = Tree::new(&["real/a.hit"]);
    for (path, target) in [
        ("real/up", ".."),
        ("real/self", "self"),
        ("real/b.hit", "a.hit"),
        ("dangling", "nowhere"),
        ("link", "real"),
    ] {
        tree.link(path, target);
    }
    let gnu = Gnu::new(&tree, engines);
    assert_eq!(gnu.both(&["."]), (0, 1));
    assert_eq!(
        gnu.both(&["link", "dangling", "real/self", "real/b.hit"]),
        (0, 0)
    );
    assert_eq!(gnu.both(&["link/", "link/.", "link//"]), (0, 3));
    assert_eq!(
        gnu.both(&["dangling/", "real/self/", "real/b.hit/"]),
        (1, 0)
    );
}

fn several_roots(engines: &[&str]) {
    let tree = Tree::new(&["a/b/c/1.hit", "a/2.hit", "a/miss", "d/3.hit"]);
    tree.hard_link("d/4.hit", "a/2.hit");
    let gnu = Gnu::new(&tree, engines);
    assert_eq!(gnu.both(&["a", "a/b/c", "d", "./a", "a/miss"]), (0, 7));
    assert_eq!(
        gnu.both(&["a/b/c/1.hit", "a/miss", "a/b", "d///", "."]),
        (0, 8)
    );
    assert_eq!(
        gnu.both(&["missing", "d", "", "a/miss/x", tree.to_str().unwrap()]),
        (1, 6)
    );
}

fn huge_folder(engines: &[&str]) {
    // The names alone take more than the memory allowed.
    const MEMORY: u64 = 4 << 20;
    let count = if in_guest() { 20_000 } else { 100_000 };
    let tree = Tree::new(&[]);
    let name = |index: usize| format!("./{index:0>250}");
    for index in 0..count {
        let contents = if index % 100 == 0 { MAGIC } else { "" };
        fs::write(tree.join(name(index)), contents).unwrap();
    }

    let hits: Vec<_> = (0..count).step_by(100).map(name).collect();
    for engine in engines {
        let run = |args| {
            limen(&tree, engine, args)
                .limit(Resource::Data, MEMORY)
                .exits(0)
                .stdout
        };
        assert!(sorted(&run(&["find", ".", "-0", "--magic", MAGIC])) == hits);
        let mut lines = sorted(&run(&["du", "-0a"]));
        lines.dedup();
        assert_eq!(lines.len(), count + 1);
    }
    Gnu::new(&tree, engines).du(&["-B1"]);
}

fn forbidden_entries(engines: &[&str]) {
    let tree = Tree::new(&[
        "t/a.hit",
        "t/closed/x.hit",
        "t/unlisted/x.hit",
        "t/unsearchable/sub/x.hit",
        "t/unsearchable/x.hit",
        "t/secret.hit",
        "t/z/z.hit",
    ]);
    tree.chmod("t/closed", 0);
    tree.chmod("t/unlisted", 0o100);
    tree.chmod("t/unsearchable", 0o400);
    tree.chmod("t/secret.hit", 0);
    let as_user = |command: &mut std::process::Command| {
        command.without(&[CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH]);
    };

    let gnu = Gnu::new(&tree, engines).restricted(&as_user);
    assert_eq!(gnu.du(&["-aB1", "t"]).0, 1);
    assert_eq!(gnu.du(&["t/closed", "t/unsearchable", "t/z"]), (1, 3));
    for engine in engines {
        let mut find = limen(&tree, engine, &["find", "t", "-0", "--magic", MAGIC]);
        as_user(&mut find);
        let output = find.exits(1);
        assert_eq!(sorted(&output.stdout), ["t/a.hit", "t/z/z.hit"]);
        let complaints = [
            "access 't/unsearchable/sub'",
            "read 't/secret.hit'",
            "read 't/unsearchable/x.hit'",
            "read directory 't/closed'",
            "read directory 't/unlisted'",
        ];
        let mut lines: Vec<_> = text(&output.stderr).lines().map(String::from).collect();
        lines.sort();
        assert_eq!(
            lines,
            complaints.map(|c| format!("limen find: cannot {c}: Permission denied"))
        );
    }
}

/// The results fill the pipe, so the walk is in the middle of `gone` when that goes.
fn vanishing_tree(engines: &[&str]) {
    const FILES: usize = 1200;
    let long = "x".repeat(240);
    for engine in engines {
        for args in [&["du", "-a"][..], &["find", "--magic", MAGIC]] {
            let tree = Tree::new(&["stays/last.hit"]);
            for index in 0..FILES {
                tree.file(format!("gone/{long}/{}/{long}{index}.hit", index % 3));
            }
            let mut command = limen(&tree, engine, args);
            let mut child = command.args(["gone", "stays"]).spawn().unwrap();
            child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            fs::rename(tree.join("gone"), tree.join("moved")).unwrap();
            fs::remove_dir_all(tree.join("moved")).unwrap();

            let output = child.wait_with_output().unwrap();
            let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
            assert!(stdout.contains("stays/last.hit\n") && stdout.lines().count() < FILES);
            assert_eq!(output.status.code(), Some(i32::from(!stderr.is_empty())));
            for line in stderr.lines() {
                assert!(
                    line.contains(" 'gone/") && line.ends_with("No such file or directory"),
                    "{line}"
                );
            }
        }
    }
}

fn mount(source: &Path, target: &Path, flags: u64) {
    let [source, target] =
        [source, target].map(|path| CString::new(path.as_os_str().as_bytes()).unwrap());
    let (kind, data) = (c"tmpfs".as_ptr(), std::ptr::null());
    // SAFETY: the strings are terminated and outlive the call.
    let result = unsafe { libc::mount(source.as_ptr(), target.as_ptr(), kind, flags, data) };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_mounts() {
    assert!(
        in_guest(),
        "this test mounts, so it runs only in `limen vm`"
    );
    let tree = Tree::new(&[
        "t/a.hit",
        "t/other/",
        "t/file.hit",
        "ring/a.hit",
        "ring/b/loop/",
    ]);
    mount(Path::new("none"), &tree.join("t/other"), 0);
    tree.file("t/other/sub/b.hit");
    mount(
        &tree.join("t/other/sub/b.hit"),
        &tree.join("t/file.hit"),
        libc::MS_BIND,
    );
    mount(&tree.join("ring"), &tree.join("ring/b/loop"), libc::MS_BIND);

    let gnu = Gnu::new(&tree, &["kernel", "uring", "native"]);
    assert_eq!(gnu.both(&["t"]), (0, 3));
    assert_eq!(gnu.find_with(&["t"], &["-x"], &["-xdev"]), (0, 2));
    assert_eq!(gnu.du(&["-ax", "t", "t/other"]), (0, 5));
    assert_eq!(gnu.both(&["ring"]), (1, 1));

    tree.file("one/shown/c.hit");
    tree.file("two/again/covered");
    mount(
        &tree.join("one/shown"),
        &tree.join("two/again"),
        libc::MS_BIND,
    );
    assert_eq!(gnu.du(&["-ac", "one", "two"]), (0, 5));
}
