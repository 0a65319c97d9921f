//! The flags of `limen du`.

use crate::command::{LIMEN, Run, command};
use crate::gnu::Gnu;
use crate::tree::Tree;

on_every_engine!(flags);

fn flags(engines: &[&str]) {
    let tree = Tree::random(99, 100);
    tree.write("a/b/c/large", vec![1; 3_333_333]);
    let gnu = Gnu::new(&tree, engines);
    for flags in [
        &[][..],
        &["-sh", "a", "."],
        &["-ah"],
        &["-d0"],
        &["-a", "--max-depth=2", "-B", "1000"],
        &["-x", "--block-size=1M"],
        &["-s", "-d0"],
        &["-scc", "a/b", "a", "."],
        &["-h", "-BM"],
        &["-BM", "-h"],
        &["-BM", "-k"],
        &["-hm"],
        &["-m", "-B1", "-BG"],
    ] {
        assert_eq!(gnu.du(flags).0, 0);
    }
    for unit in ["k", "KB", "KiB", "mB", "E", "2kB", "3MiB", "010"] {
        assert_eq!(gnu.du(&["-sB", unit, "a"]).0, 0);
    }
    assert_eq!(gnu.compare(&["du", "a"], &["a"]).0, 0);
}

#[test]
fn wrong_usage() {
    let tree = Tree::new(&[]);
    for (args, part) in [
        (&["-B0"][..], "positive number"),
        (&["-B", "1X"], "positive number"),
        (&["-B", "99999999999T"], "positive number"),
        (&["-sa"], "cannot be used with"),
        (&["-s", "-d1"], "cannot be used with"),
        (&["-d", "x"], "invalid"),
        (&["--engine", "fast"], "auto, kernel, uring, native"),
    ] {
        command(LIMEN, &tree, &["du"])
            .args(args)
            .complains(2, &[part]);
    }
}
