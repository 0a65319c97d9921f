//! A shell, git and a compiler, which are mostly other processes.

use limen_test::place::Place;
use limen_test::running::run;

use crate::site::{Site, same_everywhere};
use crate::wire::pattern;

/// The output of a script that must succeed, stderr included.
fn bash(place: &Place, site: &Site, script: &str) -> String {
    let mut command = place.command(site.dir(), "bash", &["-c", script]);
    let outcome = run(command.env("HOME", site.dir())).exits(0);
    outcome.text() + &outcome.stderr
}

#[test]
fn a_bash_script_with_pipelines() {
    let script = include_str!("programs/pipelines.sh");
    let output = same_everywhere(|place| bash(place, &Site::new(), script));
    assert!(output.starts_with("200010000\nround trip\ny\ny\nstatuses 141 0\n"));
    assert!(output.ends_with("locked 1\nline\n"), "{output}");
}

#[test]
fn git_clones_a_local_repository() {
    let origin = Site::new();
    for n in 0..150 {
        origin.write(&format!("{}/{n}", n % 7), pattern(n % 20, n * 200));
    }
    let history = "set -e; git init -q -b main; ln -s 0/0 link; chmod +x 1/1
        for folder in 0 1 2 3 4 5 6 link; do
            git add $folder; git -c user.name=A -c user.email=a@example.org commit -qm $folder
        done";
    bash(&Place::Linux, &origin, history);
    let origin = origin.dir().to_str().unwrap();
    // The first copies the objects. The second packs them, and sends them through pipes.
    // Without an address for the reflog, git would ask the network for this machine's name.
    let clone = format!(
        "export EMAIL=a@example.org
        git clone -q '{origin}' copied && git clone -q 'file://{origin}' sent"
    );
    let examine = "set -e; for clone in copied sent; do (
            cd $clone; git fsck --strict; git status --short; git log --format='%H %s'
            git ls-files | xargs cksum; git ls-files | xargs stat -c %A
        ) done";
    let output = same_everywhere(|place| {
        let (site, place) = (Site::new(), place.with(&["--ro", origin]));
        let said = bash(&place, &site, &clone);
        let found = bash(&Place::Linux, &site, examine);
        assert_eq!(bash(&place, &site, examine), found);
        said + &found
    });
    assert_eq!(output.lines().count(), 2 * (8 + 2 * 151), "{output}");
}

#[test]
fn gcc_builds_a_program() {
    let script = "set -e; gcc -O2 -c root.c; ar rcsD libroot.a root.o
        gcc -O2 -pipe main.c -L. -lroot -lm -o program; ./program; sha256sum program
        gcc -c wrong.c || echo refused $?";
    let output = same_everywhere(|place| {
        let site = Site::new();
        site.write(
            "root.c",
            "#include <math.h>\ndouble root(double x) { return cbrt(x); }",
        );
        site.write(
            "main.c",
            "#include <stdio.h>\ndouble root(double);\nint main() { printf(\"%g\\n\", root(343)); }",
        );
        site.write("wrong.c", "int x = y;");
        bash(place, &site, script)
    });
    assert!(
        output.starts_with("7\n") && output.contains("refused 1\n"),
        "{output}"
    );
}
