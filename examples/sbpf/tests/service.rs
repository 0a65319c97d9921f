//! Named models between processes, users and languages.

use std::process::Command;

use limen_sbpf::Protections;
use limen_test::shell::{bash, stdout};
use limen_test::{built, skip};

/// In an empty /run, this puts the programs where every user can run them. `as USER GROUP COMMAND`
/// runs one with no capability.
const PRELUDE: &str = r#"
    mount -t tmpfs -o mode=755 tmpfs /run
    umask 022
    install -D -t /run/bin "$BUILT"/{limen,sbpf-service,sbpf-predictor} "$LIBS/liblimen.so"
    for source in c/service.c tests/named.c; do
        cc -Wall -Wextra -Werror -I../../include $source /run/bin/liblimen.so \
            -o "/run/bin/$(basename $source .c)"
    done
    gzip -d <tests/version-1.model.gz >/run/released
    cd /run
    PATH=/run/bin:$PATH
    as() { setpriv --reuid "$1" --regid "$2" --clear-groups "${@:3}"; }
    exec 2>&1
"#;

/// Runs a script with mounts of its own, and compares its lines.
#[track_caller]
fn prints(script: &str, expected: &[&str]) {
    let can_mount = Command::new("unshare").args(["-m", "true"]).output();
    if Protections::here().is_err() || !can_mount.unwrap().status.success() {
        skip!("this needs CAP_BPF and CAP_SYS_ADMIN");
    }
    let outer = r#"unshare -m bash -euo pipefail -c "$SCRIPT""#;
    let mut bash = bash(env!("CARGO_MANIFEST_DIR"), outer);
    bash.env("SCRIPT", format!("{PRELUDE}{script}"))
        .env("LIBS", built("deps"))
        .env_remove("RUST_BACKTRACE");
    assert_eq!(stdout(&mut bash).lines().collect::<Vec<_>>(), expected);
}

#[test]
fn permissions_decide_who_teaches_and_who_asks() {
    let script = r#"
        limen sbpf model list
        limen sbpf model create bits --mode 664
        chgrp 500 /run/limen/models/bits
        as 1001 1001 service bits
        as 1002 1002 sbpf-service bits
        as 1003 500 service bits >/dev/null
        as 1001 1001 sbpf-service bits
        as 1003 500 limen sbpf model list
        as 1001 1001 limen sbpf model list
        chmod o-r /run/limen/models/bits
        as 1001 1001 limen sbpf model list
        as 1001 1001 service bits || true
        as 1003 500 limen sbpf model remove bits 2>&1 | grep -o 'Permission denied' || true
        limen sbpf model remove bits
        limen sbpf model list
    "#;
    // A model that knows nothing says yes, and 571 of the bits are 0.
    let expected = [
        "571 wrong of 1000",
        "571 wrong of 1000",
        "0 wrong of 1000",
        "664     0   500 update  bits",
        "664     0   500 predict bits",
        "660     0   500 nothing bits",
        r#"service: cannot read the model "/run/limen/models/bits": Permission denied (os error 13)"#,
        "Permission denied",
    ];
    prints(script, &expected);
}

#[test]
fn a_model_that_the_first_release_saved_still_opens() {
    let script = r#"
        cp released copy
        sbpf-predictor copy
        limen sbpf model create old --from released
        limen sbpf model save old again
        cmp released again
        service old
        limen sbpf model create new
        limen sbpf model load new released
        sbpf-service new
    "#;
    prints(script, &["0 wrong of 1000"; 3]);
}

#[test]
fn each_c_function_has_its_results_and_errors() {
    prints("named", &["done"]);
}
