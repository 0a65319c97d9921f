//! The files of a signed enclave: what is signed is what runs, under whatever name.

use std::fs;
use std::os::unix::fs::symlink;

use limen_test::place::Place;
use limen_test::running::{Outcome, run};

use super::app::{App, KEY};
use crate::LIMEN;

/// A program that takes any arguments, with `app/file`, and links to it inside and outside `app`.
fn app_of(program: &str, rest: &str) -> App {
    let app = App::new(program, &format!("insecure = 'arguments'\n{rest}"));
    fs::create_dir_all(app.path("app/sub")).unwrap();
    fs::create_dir(app.path("open")).unwrap();
    app.write("app/file", "signed\n");
    app.write("outside", "outside\n");
    symlink("../file", app.path("app/sub/link")).unwrap();
    symlink("../app", app.path("open/link")).unwrap();
    app.signed()
}

#[test]
fn a_changed_file_is_refused_under_every_name() {
    let app = app_of("/usr/bin/cat", "pin = 'app'\n[paths]\nro = ['app', 'open']");
    let absolute = app.path("app/file").display().to_string();
    let names = [
        &absolute,
        "app/file",
        "./app//sub/../file",
        "app/sub/link",
        "open/link/file",
    ];
    let all = app.run(&[&["cat"][..], &names].concat());
    assert_eq!(all.exits(0).text(), "signed\n".repeat(names.len()));
    app.write("app/file", "forged\n");
    for name in names {
        let outcome = app.run(&["cat", name]).exits(125);
        assert_eq!(outcome.complains(&["app/file has changed"]).text(), "");
    }
}

#[test]
fn links_and_the_working_directory_are_the_signed_ones() {
    let app = app_of("/usr/bin/cat", "pin = ['app', 'outside']");
    fs::remove_file(app.path("app/sub/link")).unwrap();
    symlink("../../outside", app.path("app/sub/link")).unwrap();
    fs::create_dir(app.path("open/app")).unwrap();
    app.write("open/app/file", "forged\n");
    let mut command = app.command_in("open", &["cat", "app/file", "app/sub/link"]);
    assert_eq!(run(&mut command).exits(0).text(), "signed\nsigned\n");

    let app = app_of("/usr/bin/pwd", "directory = 'open/link/sub'");
    let real = format!("{}\n", app.path("app/sub").display());
    assert_eq!(app.run(&["pwd"]).exits(0).text(), real);
}

#[test]
fn a_manifest_that_has_moved_is_refused() {
    let app = app_of("/usr/bin/cat", "pin = 'app'");
    for name in ["app.toml", "app.toml.sig", "app.toml.pins"] {
        fs::rename(app.path(name), app.path("open").join(name)).unwrap();
    }
    let args = [
        "run",
        "--backend=sgx-emu",
        "--manifest=open/app.toml",
        "cat",
    ];
    let outcome = run(&mut Place::Linux.command(app.0.path(), LIMEN, &args));
    outcome.exits(125).complains(&["has moved"]);
}

#[test]
fn only_the_manifest_adds_to_the_view_and_its_grants_are_listed() {
    let app = app_of("/usr/bin/cat", "[paths]\nro = 'open'\nrw = 'app/sub'");
    app.write("open/new", "the host's\n");
    let outcome = app.run(&["--ro", "open/new", "cat", "open/new"]).exits(0);
    assert_eq!(outcome.text(), "the host's\n");
    for name in ["open' is untrusted", "sub' is untrusted"] {
        assert!(outcome.weaknesses.iter().any(|it| it.contains(name)));
    }
    for name in [
        "outside",
        "/etc/passwd",
        "open/link/file",
        "open/../outside",
        "app/sub/link",
    ] {
        app.run(&["cat", name])
            .exits(1)
            .complains(&["No such file"]);
    }
    for (flag, name) in [("--ro", "outside"), ("--rw", "open")] {
        let outcome = app.run(&[flag, name, "cat", name]).exits(125);
        outcome.complains(&[flag, name, "sign again"]);
    }
}

#[test]
fn status_and_listings_are_the_signed_ones() {
    let app = app_of("/usr/bin/find", "pin = 'app'\n[paths]\nro = '.'");
    let find = || {
        app.run(&["find", "app", "-printf", "%p %y %s %m %T@ %l\n"])
            .exits(0)
            .text()
    };
    let before = find();
    let starts = ["app d", "app/file f 7 444", "app/sub d", "app/sub/link l 7"];
    assert_eq!(before.lines().count(), starts.len(), "{before}");
    assert!(
        before
            .lines()
            .zip(starts)
            .all(|(line, start)| line.starts_with(start)),
        "{before}"
    );
    app.write("app/file", "longer than it was");
    app.write("app/new", "");
    fs::remove_dir_all(app.path("app/sub")).unwrap();
    assert_eq!(find(), before);
}

#[test]
fn a_link_of_the_hosts_leads_into_no_encrypted_folder() {
    let app = app_of("/usr/bin/dash", "encrypted = 'data'\n[paths]\nrw = 'open'");
    symlink("../data", app.path("open/folder")).unwrap();
    symlink("../data/key", app.path("open/file")).unwrap();
    let shell = |script: &str| app.run(&["dash", "-c", script]);
    shell("echo secret >data/key; echo public >open/out").exits(0);
    assert_eq!(fs::read(app.path("open/out")).unwrap(), b"public\n");
    for name in ["open/file", "open/folder/key"] {
        let outcome = shell(&format!("read line <{name}; echo $line"));
        assert_eq!(outcome.complains(&["Permission denied"]).text(), "\n");
    }
    let outcome = shell("echo temporary >/tmp/a; read line </tmp/a; echo $line");
    assert_eq!(outcome.exits(0).text(), "temporary\n");
}

fn sign(program: &str, arguments: &str, rest: &str) -> Outcome {
    let app = App::new(program, &format!("arguments = [{arguments}]\n{rest}"));
    for name in ["r.py", "plain", "q.sql", "data.txt"] {
        app.write(name, "");
    }
    app.write("tool", "#!/bin/sh\n");
    app.sign_with(&KEY)
}

#[test]
fn a_script_in_the_arguments_must_be_pinned() {
    let granted = "[paths]\nro = '.'";
    for (program, arguments, rest, name) in [
        ("python3", "'r.py'", "", "r.py"),
        ("python3", "'-u', 'plain', 'data.txt'", granted, "plain"),
        ("python3", "'later.py'", granted, "later.py"),
        ("dash", "'-e', 'plain'", granted, "plain"),
        ("dash", "'-c', 'exec ./tool'", granted, "tool"),
        ("env", "'A=b', 'python3', 'plain'", granted, "plain"),
        ("sqlite3", "':memory:', '.read plain'", granted, "plain"),
        ("sqlite3", "'--init=q.sql'", granted, "q.sql"),
    ] {
        let outcome = sign(&format!("/usr/bin/{program}"), arguments, rest).exits(1);
        outcome.complains(&[&format!("/{name}', which is not pinned")]);
    }
    sign("/usr/bin/cat", "'data.txt'", granted).exits(0);
    let rest = format!("pin = 'r.py'\n{granted}");
    let outcome = sign("/usr/bin/python3", "'r.py', 'data.txt'", &rest).exits(0);
    outcome.complains(&["modules beside a pinned script"]);
}

#[test]
fn what_learn_writes_can_be_signed_and_run() {
    let app = App::new("/usr/bin/true", "");
    fs::create_dir(app.path("out")).unwrap();
    app.write("helper.py", "import json\nTEXT = json.dumps([42])\n");
    app.write(
        "r.py",
        "import helper\nprint(helper.TEXT)\nopen('out/new', 'w').close()\n",
    );
    let command = ["python3", "-B", "r.py"];
    let learn = [
        &[
            "run",
            "--backend=sgx-emu",
            "--enclave-size=256M",
            "--learn=app.toml",
        ][..],
        &command,
    ]
    .concat();
    fs::remove_file(app.path("app.toml")).unwrap();
    run(&mut Place::Linux.command(app.0.path(), LIMEN, &learn)).exits(0);
    fs::remove_file(app.path("out/new")).unwrap();
    let app = app.signed();
    let outcome = app.run(&["python3"]).exits(0);
    assert_eq!((&*outcome.text(), &*outcome.stderr), ("[42]\n", ""));
    assert!(app.path("out/new").exists());
    app.write("helper.py", "TEXT = 'forged'\n");
    app.run(&["python3"])
        .exits(125)
        .complains(&["helper.py has changed"]);
}
