//! `limen sign`, and what a signed manifest holds the host to.

use std::fs;

use limen_test::compile::GLIBC;
use limen_test::place::Place;
use limen_test::running::{Running, run};
use rustix::process::Signal;

use super::app::{App, KEY, make_key};

#[test]
fn the_same_inputs_give_the_same_measurement() {
    let app = App::new("/usr/bin/true", "");
    let first = app.sign_with(&KEY).exits(0).text();
    assert_eq!(
        App::new("/usr/bin/true", "")
            .sign_with(&KEY)
            .exits(0)
            .text(),
        first
    );
    let other = App::new("/usr/bin/false", "")
        .sign_with(&KEY)
        .exits(0)
        .text();
    let [first, other] = [&first, &other].map(|text| text.split_whitespace().collect::<Vec<_>>());
    assert_eq!([first[0], first[2]], ["MRENCLAVE", "MRSIGNER"]);
    assert!(first[1] != other[1] && first[3] == other[3]);

    // The offsets are those of Intel's manual.
    let signature = fs::read(app.path("app.toml.sig")).unwrap();
    assert_eq!(signature.len(), 1808);
    assert_eq!(limen_sgx::hex(&signature[960..992]), first[1]);
    app.write("modulus", &signature[128..512]);
    let hash = run(&mut Place::Linux.command(app.0.path(), "sha256sum", &["modulus"]));
    assert!(hash.text().starts_with(first[3]), "{hash}");

    let outcome = app.run(&["true"]).exits(0);
    assert!(outcome.weaknesses.iter().all(|it| it.contains("emulator")));
}

#[test]
fn whatever_has_changed_is_refused_by_name() {
    let app = App::new(
        "cat",
        "pin = ['data', 'lib']\ninsecure = 'arguments'\n[environment]\n",
    );
    let library = app.path("lib").display().to_string();
    fs::create_dir(&library).unwrap();
    app.run(&["./cat"])
        .exits(125)
        .complains(&["app.toml.sig", "limen sign"]);
    let text = fs::read_to_string(app.path("app.toml")).unwrap();
    app.write(
        "app.toml",
        text + &format!("set.LD_LIBRARY_PATH = '{library}'\n"),
    );
    fs::copy("/usr/bin/cat", app.path("cat")).unwrap();
    fs::copy("/lib/x86_64-linux-gnu/libc.so.6", app.path("lib/libc.so.6")).unwrap();
    app.write("data", "signed\n");
    let app = app.signed();
    let data = app.path("lib/.././data").display().to_string();
    let cat = || app.run(&["./cat", &data]);
    assert_eq!(cat().exits(0).text(), "signed\n");

    let refused = |parts: &[&str]| assert_eq!(cat().exits(125).complains(parts).text(), "");
    for name in ["cat", "lib/libc.so.6", "data"] {
        let path = app.path(name).display().to_string();
        app.with_change(
            name,
            |bytes| bytes.push(0),
            || refused(&[&path, "has changed"]),
        );
    }
    let comment = |bytes: &mut Vec<u8>| bytes.push(b'#');
    app.with_change("app.toml", comment, || {
        refused(&["the manifest 'app.toml' has changed"])
    });
    // A digit of the hash in a line.
    let spoil = |line: usize| {
        move |bytes: &mut Vec<u8>| {
            let lines = bytes.split_inclusive(|&byte| byte == b'\n');
            let at: usize = lines.take(line).map(<[u8]>::len).sum();
            bytes[at] = if bytes[at] == b'0' { b'1' } else { b'0' };
        }
    };
    app.with_change("app.toml.pins", spoil(0), || {
        refused(&["image", "has changed"])
    });
    app.with_change("app.toml.pins", spoil(2), || refused(&["app.toml.pins"]));
    app.with_change(
        "app.toml.sig",
        |bytes| bytes[960] ^= 1,
        || refused(&["app.toml.sig"]),
    );
    app.with_change("app.toml.sig", Vec::clear, || refused(&["app.toml.sig"]));

    app.write("lib/new", "unsigned");
    let outcome = app.run(&["./cat", &format!("{library}/new")]);
    outcome.exits(1).complains(&["No such file"]);
    cat().exits(0);
    fs::remove_file(app.path("data")).unwrap();
    refused(&["cannot read the pinned file", "/data"]);
}

#[test]
fn a_program_that_is_not_pinned_does_not_run() {
    let app = App::new("/usr/bin/env", "arguments = ['/usr/bin/echo', 'hello']\n").signed();
    let outcome = app
        .run(&["env"])
        .complains(&["/usr/bin/echo", "not pinned"]);
    assert!(
        outcome.status != Some(0) && outcome.stdout.is_empty(),
        "{outcome}"
    );
    let app = App::new(
        "/usr/bin/env",
        "arguments = ['/usr/bin/echo', 'hello']\npin = '/usr/bin/echo'",
    );
    assert_eq!(app.signed().run(&["env"]).exits(0).text(), "hello\n");
}

#[test]
fn the_host_chooses_only_what_the_manifest_lets_it() {
    let rest =
        "arguments = ['-u', 'NONE']\r\n[environment]\r\npass = 'OPEN'\r\nset.FIXED = 'signed'\r\n";
    let app = App::new("/usr/bin/env", rest).signed();
    let outcome = app
        .run(&["--env", "OPEN=host", "env", "-u", "NONE"])
        .exits(0);
    assert_eq!(outcome.text(), "FIXED=signed\nOPEN=host\n");
    assert!(outcome.weaknesses.last().unwrap().contains("OPEN"));
    for (args, why) in [
        (&["true"][..], "the signed program is '/usr/bin/env'"),
        (&["env", "-i"], "not the signed ones"),
        (&["--env", "FIXED=host", "env"], "'FIXED'"),
        (&["--env", "LD_PRELOAD=x", "env"], "'LD_PRELOAD'"),
        (&["--trace", "env"], "enclave.insecure"),
        (&["--enclave-size", "1G", "env"], "enclave.size"),
    ] {
        app.run(args).exits(125).complains(&[why]);
    }
}

#[test]
fn only_listed_signals_reach_a_handler() {
    let app = App::new(
        GLIBC.of("enclave"),
        "arguments = 'wary'\nsignals = [' usr1']",
    )
    .signed();
    for (signal, status, text) in [
        (Signal::USR1, 10, "handler\n"),
        (Signal::TERM, 128 + 15, ""),
        (Signal::SEGV, 128 + 11, ""),
        (Signal::FPE, 128 + 8, ""),
    ] {
        let mut running = Running::start(&mut app.command(&["enclave"]));
        running.says("ready");
        // Its handler would give another status.
        running.signal(Signal::WINCH);
        running.signal(signal);
        let outcome = running.finish().exits(status);
        assert_eq!(outcome.text(), text);
        assert!(outcome.weaknesses.last().unwrap().contains("SIGUSR1"));
    }
}

#[test]
fn bad_inputs_are_named_and_nothing_is_written() {
    let app = App::new("/usr/bin/true", "");
    make_key(&app.path("short.pem"), &["-3", "1024"]);
    for (key, why) in [
        ("short.pem", "1024 bits"),
        ("app.toml", "no private RSA key"),
        ("gone", "No such file"),
    ] {
        app.sign_with(key.as_ref())
            .exits(1)
            .complains(&[key, why, "openssl genrsa -3"]);
    }
    assert!(!app.path("app.toml.sig").exists() && !app.path("app.toml.pins").exists());
    app.write("app.toml", "version = 1");
    app.sign_with(&KEY)
        .exits(1)
        .complains(&["names no program"]);
    for (program, rest, why) in [
        ("/usr/bin/true", "pin = 'gone'", "gone"),
        ("/usr/bin/true", "pin = '/dev/null'", "not a regular file"),
        ("/usr/bin/true", "signals = 'SEGV'", "line 5"),
        ("/usr/bin/true", "vprocs = 1000", "enclave.vprocs"),
        ("app.toml", "", "no x86-64 program"),
    ] {
        App::new(program, rest)
            .sign_with(&KEY)
            .exits(1)
            .complains(&[why]);
    }
}
