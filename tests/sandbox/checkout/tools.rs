//! Developers' tools work in an overlay, and their results work once applied.

use std::path::Path;
use std::process::Command;

use limen_test::shell::{bash, stdout};
use limen_test::{scratch, skip};

use crate::script;

#[test]
fn git_commits_branches_and_packs() {
    script(
        r#"git init -q -b main . && git config user.name a && git config user.email a@b
        mkdir src && seq 100 | split -l 10 - src/ && git add . && git commit -qm one
        before=$(tree .)
        overlaid 'git checkout -qb topic; git mv src lib; echo >>lib/aa; git commit -qam two
            git checkout -q main; git merge -q topic; git gc -q; git fsck --strict' --ro .git/hooks
        same "$before" "$(tree .)"
        changes apply
        git fsck --strict
        same $'two\none' "$(git status --short; git log --format=%s)""#,
    );
}

#[test]
fn sqlite_writers_share_a_database() {
    script(
        r#"for mode in wal delete; do
            sqlite3 $mode.db "pragma journal_mode = $mode; create table t(a)" >/dev/null
            overlaid "for writer in 1 2; do
                seq -f 'insert into t values (%g);' 20 | sqlite3 -cmd '.timeout 60000' $mode.db &
            done; wait"
            same 0 "$(sqlite3 "file:$mode.db?immutable=1" 'select count(*) from t')"
            changes apply
            same $'ok\n40' "$(sqlite3 $mode.db 'pragma integrity_check; select count(*) from t')"
        done"#,
    );
}

#[test]
fn pip_installs_and_upgrades() {
    script(
        r#"for version in 1 2; do
            info=greet-$version.dist-info && mkdir -p $info greet
            echo "print($version)" >greet/__init__.py
            printf 'Metadata-Version: 2.1\nName: greet\nVersion: %s\n' $version >$info/METADATA
            printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >$info/WHEEL
            touch $info/RECORD
            python3 -m zipfile -c greet-$version-py3-none-any.whl $info greet && rm -r $info greet
            overlaid "python3 -m pip install -q --no-index --upgrade --target lib greet-$version*.whl"
            changes apply
            same $version "$(PYTHONPATH=lib python3 -Bc 'import greet')"
        done
        same '' "$(ls -A ~)""#,
    );
}

#[test]
fn npm_installs_and_runs_a_script() {
    if !Path::new("/usr/bin/npm").exists() {
        skip!("npm is not installed");
    }
    script(
        r#"mkdir package && echo 'console.log("hi")' >package/index.js
        echo '{"name": "greet", "version": "1.0.0", "scripts": {"install": "touch built"}}' \
            >package/package.json
        tar -czf greet.tgz package && rm -r package && echo '{}' >package.json
        before=$(tree .)
        overlaid 'npm install --offline --no-audit --no-fund ./greet.tgz' >/dev/null
        same "$before" "$(tree .; ls -A ~)"
        changes apply
        same hi "$(node -r greet -e '')"
        grep -q greet package.json && [ -f node_modules/greet/built ]"#,
    );
}

/// It runs as the caller, whose home may hold the toolchain.
#[test]
fn cargo_builds_and_finds_the_result_fresh() {
    let (folder, mut rustc) = (scratch(), Command::new("rustc"));
    let toolchain = stdout(rustc.args(["--print", "sysroot"]));
    let text = r#"mkdir -p home work/src && cd work && HOME=$PWD/../home PATH=$TOOLCHAIN/bin:$PATH
        printf '[package]\nname = "hi"\nedition = "2021"\n[workspace]\n' >Cargo.toml
        echo 'fn main() { println!("one") }' >src/main.rs
        run() { limen run --overlay . --changes ../store --ro "$TOOLCHAIN" -- sh -ec "$1"; }
        run 'cargo run -q; sed -i s/one/two/ src/main.rs; cargo run -q'
        [ ! -e target ]
        limen changes apply ../store
        target/debug/hi
        run 'cargo build -v 2>&1 | grep -o Fresh'"#;
    let mut command = bash(&folder, text);
    command.env("TOOLCHAIN", toolchain.trim());
    assert_eq!(stdout(&mut command), "one\ntwo\ntwo\nFresh\n");
}

#[test]
fn a_run_says_which_background_process_it_waits_for() {
    script(
        r#"exec {said}< <(exec limen run --rw . -- sh -c 'sleep 600 & echo $! >pid; exit 3' 2>&1)
        run=$!
        read -r -u $said line
        same "limen run: the first process has ended; waiting for process $(cat pid) (sleep)." "${line% ?kill*}"
        [[ $line == *"kill $run"* ]]
        kill $run
        wait $run || status=$?
        same 3 $status"#,
    );
}
