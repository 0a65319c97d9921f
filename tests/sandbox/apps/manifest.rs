//! `limen run --manifest`. The format itself is tested in its own crate.

use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::process::Stdio;

use limen_test::running::{Running, run};

use crate::site::Site;

fn site(manifest: &str) -> Site {
    let site = Site::new();
    site.write("app/limen.toml", format!("version = 1\n{manifest}"));
    for name in ["app/in/a", "app/out/b", "in/a", "other"] {
        site.write(name, format!("{name}\n"));
    }
    site
}

#[test]
fn paths_start_from_the_manifest_and_flags_add_to_them() {
    let site = site("[paths]\nro = ['in']\nrw = ['out']");
    symlink("app/limen.toml", site.path("link.toml")).unwrap();
    let script = "cat app/in/a in/a other; echo new >app/out/new; echo new >app/in/new";
    for options in ["--manifest app/limen.toml", "--manifest link.toml"] {
        let outcome = site.run(options, script).complains(&["denied reading"]);
        assert_eq!(outcome.text(), "app/in/a\n");
        assert_eq!(site.read("app/out/new") + &site.read("app/in/new"), "new\n");
    }
    let outcome = site.run("--ro other --manifest app/limen.toml", script);
    assert_eq!(outcome.text(), "app/in/a\nother\n");
}

#[test]
fn paths_in_a_pipe_start_from_the_working_directory_and_a_tilde_from_home() {
    let site = site("");
    let mut command = site.limen("--manifest /dev/stdin", "cat in/a app/in/a app/out/b");
    let mut running = Running::start(command.stdin(Stdio::piped()).env("HOME", site.path("app")));
    running.tell("version = 1\npaths.ro = ['in', '~/out']");
    assert_eq!(running.finish().text(), "in/a\napp/out/b\n");
}

#[test]
fn variables_are_passed_or_set_and_flags_win() {
    let site = site("[environment]\npass = ['A', 'UNSET']\nset = { B = 'b', C = 'c', D = 'd' }");
    let options = "--manifest app/limen.toml --env C=flag --env D";
    let mut command = site.limen(options, "echo $A $B $C $D ${UNSET-no} ${SECRET-no}");
    command.envs(["A", "B", "D", "SECRET"].map(|name| (name, "outer")));
    assert_eq!(
        run(&mut command).exits(0).text(),
        "outer b flag outer no no\n"
    );
}

#[test]
fn only_the_named_address_is_reached() {
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [granted, other] = listeners
        .each_ref()
        .map(|one| one.local_addr().unwrap().port());
    let site = site(&format!("network.connect = ['localhost:{granted}']"));
    let connect = |port| format!("exec bash -c ': </dev/tcp/127.0.0.1/{port}'");
    site.run("--manifest app/limen.toml", &connect(granted))
        .exits(0);
    site.run("--manifest app/limen.toml", &connect(other))
        .exits(1)
        .complains(&["--connect"]);
}

#[test]
fn limits_hold_and_flags_replace_them() {
    let site = site("[limits]\nmemory = '64M'\nprocesses = 2\ndescriptors = 20");
    for (script, flag) in [
        (
            "exec dd if=/dev/zero of=/dev/null bs=100M count=50",
            "--max-memory 200M",
        ),
        ("sh -c '/bin/true && :' && :", "--max-processes 3"),
        ("exec bash -c 'exec 25</dev/null'", "--max-descriptors 30"),
    ] {
        let outcome = site.run("--manifest app/limen.toml", script);
        assert!(matches!(outcome.status, Some(1..125 | 137)), "{outcome}");
        site.run(&format!("--manifest app/limen.toml {flag}"), script)
            .exits(0);
    }
}

#[test]
fn nothing_runs_under_a_wrong_manifest() {
    let site = site("\n[network]\nlisen = []");
    let complaint = "'app/limen.toml', line 4: unknown key 'lisen'; did you mean 'listen'?";
    for (file, complaint) in [
        ("app/limen.toml", complaint),
        (
            "missing",
            "cannot read the manifest 'missing': No such file",
        ),
        ("app", "Is a directory"),
    ] {
        let outcome = site.run(&format!("--manifest {file}"), "echo ran");
        assert_eq!(outcome.exits(2).complains(&[complaint]).text(), "");
    }
}
