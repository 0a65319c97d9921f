//! The help, the manual, what earlier releases stored, and `limen` away from its checkout.

mod pages;
mod released;

use std::fs;
use std::path::Path;

use limen_test::shell::{bash, stdout};
use limen_test::{root, scratch};

/// Runs a script that must succeed, with `limen` on its path. Gives stdout and stderr together.
fn sh(dir: &Path, script: &str) -> String {
    stdout(&mut bash(dir, &format!("exec 2>&1\n{script}")))
}

/// The help of `command` and of all that are below it.
fn helps(command: &str) -> Vec<(String, String)> {
    let help = sh(root(), &format!("{command} --help"));
    let is_list = |part: &&str| part.starts_with("Commands:") || part.starts_with("Parts:");
    let list = help.split("\n\n").find(is_list).unwrap_or_default();
    let names = list.lines().filter_map(|line| {
        let name = line.strip_prefix("  ")?.split(' ').next()?;
        (!["", "help"].contains(&name)).then_some(name)
    });
    let mut all: Vec<_> = names
        .flat_map(|name| helps(&format!("{command} {name}")))
        .collect();
    all.push((command.into(), help));
    all
}

#[test]
fn every_command_has_an_example_whose_options_exist() {
    let (helps, dir) = (helps("limen"), scratch());
    assert!(helps.iter().any(|it| it.0 == "limen kernel export"));
    sh(dir.path(), "limen man .");
    for (command, help) in &helps {
        let (_, examples) = help.split_once("\nExample").unwrap_or_default();
        assert!(examples.contains(command), "{command} has no example");
        for (at, _) in examples.match_indices(&format!("{command} ")) {
            let ends = ["\n", " -- ", " &&", " |", " >", " <"];
            let rest = &examples[at..];
            let end = ends.iter().filter_map(|end| rest.find(end)).min();
            let words = &rest[..end.unwrap_or(rest.len())];
            // The parser refuses what it does not know before it reaches `--help`.
            let help = sh(dir.path(), &format!("{words} --help"));
            assert!(help.contains("Usage: limen"), "{words}\n{help}");
        }
        let page = dir.path().join(command.replace(' ', "-") + ".1");
        let page = fs::read_to_string(page).unwrap();
        assert!(page.contains("Example"), "{page}");
    }
}

#[test]
fn the_map_has_every_crate() {
    let page = fs::read_to_string(root().join("CONTRIBUTING.md")).unwrap();
    let crates = sh(
        root(),
        "find crates tests tools -name Cargo.toml -printf '%h\\n'",
    );
    assert!(crates.contains("crates/cli\n"), "{crates}");
    for name in crates.lines() {
        assert!(page.contains(name), "the map lacks {name}");
    }
}

/// Writes each C block to the file that its first line names, and runs each console block.
#[test]
fn the_tutorial_does_what_it_says() {
    let tutorial = fs::read_to_string(root().join("docs/manual/tutorial.md")).unwrap();
    let (dir, mut commands) = (scratch(), 0);
    for block in tutorial.split("```").skip(1).step_by(2) {
        if let Some(source) = block.strip_prefix("c\n") {
            let name = source.split(' ').nth(1).unwrap();
            fs::write(dir.path().join(name), source).unwrap();
            continue;
        }
        for step in block.strip_prefix("console").unwrap().split("\n$ ").skip(1) {
            let (command, expected) = step.split_once('\n').unwrap_or((step, ""));
            let output = sh(
                dir.path(),
                &format!("export CPATH=$ROOT/include; {command}"),
            );
            let agrees = |(line, expected): (&str, &str)| match expected.strip_suffix("...") {
                Some(start) => line.starts_with(start),
                None => line == expected,
            };
            let is_as_shown = output.lines().count() == expected.lines().count()
                && output.lines().zip(expected.lines()).all(agrees);
            assert!(is_as_shown, "$ {command}\n{output}\nis not\n{expected}");
            commands += 1;
        }
    }
    assert_eq!(commands, tutorial.matches("\n$ ").count());
}

/// What must work at once with the `limen` in `$bin`, and then with a kernel.
const FIRST_STEPS: &str = r#"
    PATH=$PWD/$bin:$PATH
    [ "$(command -v limen)" = "$PWD/$bin/limen" ]
    mkdir away && cd away
    cp "$ROOT"/examples/total_size/* .
    [ "$(limen run --ro main.c -- wc -c main.c)" = "$(wc -c main.c)" ]
    [ "$(limen find . --magic '/* SPDX')" = ./total_size.h ]
    limen cc total_size.c -o total_size.o --verify never
    cc -I"$include" main.c total_size.o -o total_size
    limen kernel build
    limen vm --timeout 300 -- sh -c 'limen load total_size.o && ./total_size main.c'
"#;

fn take_first_steps(install: &str) {
    let output = sh(scratch().path(), &format!("{install}\n{FIRST_STEPS}"));
    assert!(output.contains("system calls: 1, crossings: 1"), "{output}");
}

#[test]
fn the_debian_package_works_away_from_the_checkout() {
    take_first_steps(
        r#"
        dpkg-deb --extract "$("$ROOT/tools/packaging/deb.sh" "$BUILT" .)" root
        bin=root/usr/bin include=$PWD/root/usr/include lib=$PWD/root/usr/lib/x86_64-linux-gnu
        export PKG_CONFIG_PATH=$lib/pkgconfig PKG_CONFIG_SYSROOT_DIR=$PWD/root
        example=root/usr/share/doc/limen/examples/batch/line_count.c
        cc $example $(pkg-config --cflags --libs limen) -o shared
        cc $example -I"$include" "$lib/liblimen.a" -o static
        for program in shared static; do
            [ "$(LD_LIBRARY_PATH=$lib ./$program root)" = "$(find root -type f | wc -l) files" ]
        done
        test -f "$lib/limen/liblimen_sbpf_vm.so"
        grep -q '^ExecStart=limen load$' root/usr/lib/systemd/system/limen-load.service
        zgrep -q -e listen root/usr/share/man/man1/limen-run.1.gz
        (
            set +eu
            . root/usr/share/bash-completion/completions/limen
            COMP_WORDS=(limen ker) COMP_CWORD=1
            _limen limen ker limen
            [ "${COMPREPLY[*]}" = kernel ]
        )"#,
    );
}

#[test]
#[ignore = "builds the last commit afresh"]
fn full_cargo_install_works_away_from_the_checkout() {
    take_first_steps(
        r#"
        cargo install --locked --git "file://$ROOT" --rev "$(git -C "$ROOT" rev-parse HEAD)" \
            --root root --target-dir "$ROOT/target/install" limen
        bin=root/bin include=$ROOT/include"#,
    );
}

#[test]
fn each_exported_series_applies_and_none_is_overwritten() {
    let output = sh(
        scratch().path(),
        r#"
        limen kernel export out
        "$ROOT/kernel/check-export.sh" --apply-only out
        limen kernel export out --series sbpf && exit 1
        limen kernel export again --series sbpf
        diff -r out/sbpf again/sbpf
        grep -rilE 'anycall|verifence' out/sbpf && exit 1
        grep -rilE '^[ +].*(CONFIG_SBPF|CONFIG_BPF_ANYCALL)' out/safefetch out/verifence && exit 1
        ls again"#,
    );
    assert_eq!(output.matches(" patches apply\n").count(), 5, "{output}");
    assert!(output.contains("\"out/sbpf\" exists"), "{output}");
    assert!(output.ends_with("\nsbpf\n"), "{output}");
}

#[test]
fn the_filter_is_short_and_the_manual_has_each_of_its_calls() {
    let read = |path| fs::read_to_string(root().join(path)).unwrap();
    let (source, manual) = (
        read("crates/sandbox/libos/src/platform/process/filter.rs"),
        read("docs/design/sandbox.md"),
    );
    let rules = source.split("pub fn install").next().unwrap();
    let name = |rest: &str| rest.split(',').next().unwrap().to_owned();
    let calls: std::collections::BTreeSet<_> = rules.split("Sysno::").skip(1).map(name).collect();
    assert!((30..=50).contains(&calls.len()), "{calls:?}");
    let table = manual.split("## The filter").nth(1).unwrap();
    for call in calls {
        assert!(table.contains(&format!("`{call}`")), "{call} has no reason");
    }
}
