//! Encrypted folders: against a plain folder on Linux, under kills, and under a host that alters
//! what it stores. The format's own tests are in `crates/sandbox/volume`.

use std::fs;
use std::path::Path;

use fastrand::Rng;
use limen_test::compile::scratch;
use limen_test::place::Place;
use limen_test::running::{Outcome, Running, run};
use rustix::process::Signal;

use super::app::{App, KEY, make_key};
use crate::LIMEN;

const SCRIPT: &str = include_str!("folder.py");
const PYTHON: &str = "/usr/bin/python3";
const VOLUME: &str = "data/limen.volume";
const BLOCK: usize = 4096;
const OWNER: &str = "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff\r\n";

fn python_app() -> App {
    let real = Path::new(PYTHON).canonicalize().unwrap();
    let library = Path::new("/usr/lib").join(real.file_name().unwrap());
    let rest = format!(
        "pin = ['folder.py', '{}']\nencrypted = 'data'\ninsecure = 'arguments'\n",
        library.display()
    );
    let app = App::new(PYTHON, &rest);
    let text = fs::read_to_string(app.path("app.toml")).unwrap();
    app.write("app.toml", text.replace("'64M'", "'256M'"));
    app.write("folder.py", SCRIPT);
    app.signed()
}

fn script<'a>(args: &[&'a str]) -> Vec<&'a str> {
    [&["python3", "-I", "folder.py"], args].concat()
}

fn natively(folder: &Path, args: &[&str]) -> Outcome {
    fs::write(folder.join("folder.py"), SCRIPT).unwrap();
    fs::create_dir_all(folder.join("data")).unwrap();
    run(&mut Place::Linux.command(folder, PYTHON, &script(args)[1..])).exits(0)
}

/// The host has the volume and nothing else, and no name or text can be read in it.
#[track_caller]
fn shows_nothing(app: &App) {
    assert_eq!(fs::read_dir(app.path("data")).unwrap().count(), 1);
    let bytes = fs::read(app.path(VOLUME)).unwrap();
    assert!(!bytes.windows(6).any(|it| it == b"secret"));
}

#[test]
fn it_behaves_as_a_folder_of_linux_does() {
    let (app, plain) = (python_app(), scratch());
    // Each run goes on from what the last has left.
    for args in [
        &["calls", "1", "3000"][..],
        &["calls", "2", "6000"],
        &["mappings", "3", "400"],
        &["tree"],
    ] {
        let native = natively(plain.path(), args);
        assert_eq!(app.run(&script(args)).differs_from(&native), None);
        shows_nothing(&app);
    }
}

#[test]
fn a_kill_loses_no_row_that_sqlite_has_committed() {
    let (app, rng, mut promised) = (python_app(), &mut Rng::with_seed(1), 0);
    for mode in ["delete", "wal", "wal", "truncate", "delete"] {
        let mut running = Running::start(&mut app.command(&script(&["rows", mode, "2000"])));
        let found: usize = running.line().parse().unwrap();
        assert!(
            (promised..=promised + 1).contains(&found),
            "{found} of {promised}"
        );
        promised = found;
        for _ in 0..rng.usize(1..40) {
            promised = running.line().parse().unwrap();
        }
        running.signal(Signal::KILL);
        let rest = running.finish().text();
        promised = rest
            .lines()
            .last()
            .map_or(promised, |it| it.parse().unwrap());
        shows_nothing(&app);
    }
}

/// sqlite3, with the database `data/secret.db` and any statement.
fn sqlite_app(rest: &str) -> App {
    let rest = format!("encrypted = ['data']\ninsecure = 'arguments'\n{rest}");
    App::new("/usr/bin/sqlite3", &rest).signed()
}

fn query(app: &App, statement: &str) -> Outcome {
    app.run(&["sqlite3", "data/secret.db", statement])
}

const FILL: &str = "create table t as select 'secret ' || value as v from generate_series(1, 5000)";
const COUNT: &str = "select count(*), sum(length(v)) from t";
const COUNTED: &str = "5000|53893\n";

#[test]
fn what_the_host_has_altered_never_reaches_the_program() {
    let (app, rng, mut refusals) = (sqlite_app(""), &mut Rng::with_seed(2), 0);
    query(&app, FILL).exits(0).complains(&["new and empty"]);
    let good = fs::read(app.path(VOLUME)).unwrap();
    for trial in 0..12 {
        let mut bytes = good.clone();
        let [a, b] = [(); 2].map(|()| BLOCK * rng.usize(..good.len() / BLOCK));
        match trial % 3 {
            0 => bytes[a + rng.usize(..BLOCK)] ^= 1,
            1 => bytes.copy_within(b..b + BLOCK, a),
            _ => bytes.truncate(a),
        }
        app.write(VOLUME, bytes);
        // A block may have been free.
        let outcome = query(&app, COUNT);
        if outcome.text() != COUNTED {
            assert_eq!(
                outcome.exits(125).complains(&["/data", "tampered"]).text(),
                ""
            );
            refusals += 1;
        }
    }
    assert!(refusals >= 8, "{refusals}");
}

#[test]
fn two_folders_cannot_be_swapped_or_used_by_two_runs() {
    let rest = "encrypted = ['data', 'other']\narguments = ['data/a']";
    let app = App::new("/usr/bin/tee", rest).signed();
    app.run(&["tee"]).exits(0);
    let swap = || {
        for (from, to) in [("data", "was"), ("other", "data"), ("was", "other")] {
            fs::rename(app.path(from), app.path(to)).unwrap();
        }
    };
    swap();
    app.run(&["tee"])
        .exits(125)
        .complains(&["under another name"]);
    swap();
    let mut running = Running::start(app.command(&["tee"]).stdin(std::process::Stdio::piped()));
    running.tell("line\n");
    running.says("line");
    app.write("owner.key", OWNER);
    let refused = tool(app.0.path(), "decrypt", "data", "plain");
    refused.exits(1).complains(&["a run is using it"]);
}

#[test]
fn what_the_program_has_told_of_survives_a_kill_without_a_sync() {
    let app = App::new(
        "/usr/bin/dash",
        "encrypted = 'data'\ninsecure = 'arguments'",
    )
    .signed();
    let writes = "exec 3>data/log; echo kept >&3; echo written; read never";
    let mut command = app.command(&["dash", "-c", writes]);
    let mut running = Running::start(command.stdin(std::process::Stdio::piped()));
    running.says("written");
    running.signal(Signal::KILL);
    running.finish();
    let outcome = app.run(&["dash", "-c", "read line <data/log; echo $line"]);
    assert_eq!(outcome.exits(0).text(), "kept\n");
}

#[test]
fn sealed_data_opens_after_an_upgrade_and_for_nobody_else() {
    let app = sqlite_app("product = 7\nsecurity_version = 1\n");
    query(&app, FILL).exits(0);
    let first = fs::read_to_string(app.path("app.toml")).unwrap();
    let other = app.path("other.pem");
    make_key(&other, &["-3", "3072"]);
    let with = |from: &str, to: &str, key: &Path| {
        app.write("app.toml", first.replace(from, to));
        app.sign_with(key).exits(0);
        query(&app, COUNT)
    };
    for (from, to, key) in [
        ("product = 7", "product = 8", &*KEY),
        ("'arguments'", "['arguments', 'debug']", &KEY),
        ("64M", "64M", &other),
    ] {
        with(from, to, key)
            .exits(125)
            .complains(&["another signer"]);
    }
    assert_eq!(with("64M", "128M", &KEY).exits(0).text(), COUNTED);
    assert_eq!(
        with("security_version = 1", "security_version = 2", &KEY)
            .exits(0)
            .text(),
        COUNTED
    );
    with("64M", "64M", &KEY)
        .exits(125)
        .complains(&["higher enclave.security_version"]);
    app.write("owner.key", OWNER);
    tool(app.0.path(), "decrypt", "data", "plain")
        .exits(1)
        .complains(&["sealed"]);
}

#[test]
fn nothing_stores_its_files_in_the_clear() {
    let app = sqlite_app("");
    let command = ["--manifest", "app.toml", "sqlite3", "data/secret.db", FILL];
    for (flags, why) in [
        (&["run"][..], "--backend sgx"),
        (
            &["run", "--backend", "sgx-emu", "--learn", "new.toml"],
            "--learn",
        ),
    ] {
        let outcome =
            run(&mut Place::Linux.command(app.0.path(), LIMEN, &[flags, &command].concat()));
        outcome.exits(2).complains(&["enclave.encrypted", why]);
    }
    assert!(!app.path("data").exists());
    fs::create_dir(app.path("data")).unwrap();
    app.write("data/plain", "");
    query(&app, FILL)
        .exits(125)
        .complains(&["'plain'", "not encrypted"]);
    for (rest, why) in [
        ("encrypted = ['a/data', 'b/data']", "the same name"),
        ("encrypted = 'app.toml'", "not a folder"),
        (
            "encrypted = ['data', 'data/inner']",
            "lies in the encrypted folder",
        ),
        ("encrypted = ['data/inner', 'data']", "lies in it"),
        (
            "encrypted = '.'\npin = 'app.toml'",
            "lies in the encrypted folder",
        ),
    ] {
        App::new("/usr/bin/true", rest)
            .sign_with(&KEY)
            .exits(1)
            .complains(&[why]);
    }
}

fn tool(folder: &Path, verb: &str, from: &str, to: &str) -> Outcome {
    run(&mut Place::Linux.command(folder, LIMEN, &[verb, "--key", "owner.key", from, to]))
}

#[test]
fn the_owner_gets_back_what_was_encrypted() {
    let app = sqlite_app("");
    let here = app.0.path();
    app.write("owner.key", OWNER);
    fs::create_dir_all(app.path("in")).unwrap();
    natively(&app.path("in"), &["calls", "4", "2000"]);
    let expected = natively(&app.path("in"), &["tree"]).text();
    assert!(expected.lines().count() > 4, "{expected}");
    tool(here, "encrypt", "in/data", "data").exits(0);
    shows_nothing(&app);
    // Into a folder that is missing, and into one that is empty.
    fs::create_dir_all(app.path("empty/data")).unwrap();
    for out in ["missing", "empty"] {
        tool(here, "decrypt", "data", &format!("{out}/data")).exits(0);
        assert_eq!(natively(&app.path(out), &["tree"]).text(), expected);
    }
    query(&app, COUNT)
        .exits(125)
        .complains(&["its owner's key"]);

    for (verb, from, to, why) in [
        ("encrypt", "in", "data", "not empty"),
        ("encrypt", "in", "in/new", "lies in"),
        ("encrypt", "gone", "new", "No such file"),
        ("encrypt", "/dev/null", "new", "not a regular file"),
        ("decrypt", "data", "in", "not empty"),
        ("decrypt", "data", "data/new", "lies in"),
        ("decrypt", "in", "new", "no limen.volume"),
    ] {
        tool(here, verb, from, to).exits(1).complains(&[why]);
    }
    let refused = |why| {
        tool(here, "decrypt", "data", "new")
            .exits(1)
            .complains(&[why]);
    };
    app.with_change("owner.key", |key| key[0] = b'1', || refused("not the one"));
    app.with_change(
        VOLUME,
        |bytes| bytes[2 * BLOCK..].reverse(),
        || refused("tampered"),
    );
    assert!(!app.path("new").exists() && !app.path("in/new").exists());
}
