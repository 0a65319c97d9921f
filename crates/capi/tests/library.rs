//! C programs against the library, with GNU tools and plain calls as the oracles.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use limen_test::root;
use limen_test::shell::stdout;

/// Cargo builds the libraries beside this test.
fn compile(source: &str, library: &str, dir: &Path) -> PathBuf {
    let (program, test) = (dir.join("program"), std::env::current_exe().unwrap());
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Wextra", "-Werror", "-I"])
        .arg(root().join("include"))
        .arg(root().join(source));
    stdout(cc.arg(test.with_file_name(library)).arg("-o").arg(&program));
    program
}

#[test]
fn the_example_counts_as_find_and_wc_do() {
    let dir = tempfile::tempdir().unwrap();
    let tree = dir.path().join("tree");
    for (path, text) in [("a", "1\n2\n"), ("sub/b", "1\n"), (".git/objects/c", "")] {
        fs::create_dir_all(tree.join(path).parent().unwrap()).unwrap();
        fs::write(tree.join(path), text).unwrap();
    }
    let oracle = r#"echo "$(find . -name .git -prune -o -type f -print | wc -l) files"
                    for f in a sub/b; do echo "$(wc -l <$f) lines in $f"; done"#;
    let expected = stdout(Command::new("sh").args(["-c", oracle]).current_dir(&tree));

    for library in ["liblimen.a", "liblimen.so"] {
        let program = compile("examples/batch/line_count.c", library, dir.path());
        assert_eq!(
            stdout(
                Command::new(program)
                    .args([".", "a", "missing", "sub/b"])
                    .current_dir(&tree)
            ),
            expected
        );
    }
}

#[test]
fn each_function_has_its_results_and_errors() {
    let dir = tempfile::tempdir().unwrap();
    let program = compile("crates/capi/tests/calls.c", "liblimen.so", dir.path());
    assert_eq!(
        stdout(Command::new(program).current_dir(dir.path())),
        "done\n"
    );
}
