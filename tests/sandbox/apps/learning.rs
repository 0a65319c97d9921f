//! `limen run --learn`: the same run passes under what it writes, and little else does.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;

use limen_bench::libos::server_program;
use limen_test::place::Place;
use limen_test::running::{Running, run};
use rustix::process::{Signal, kill_process_group};

use crate::LIMEN;
use crate::redis::Redis;
use crate::site::{Site, free_address, start_server};

/// Runs the script to learn and then under the manifest, and gives that without its header.
#[track_caller]
fn learn(site: &Site, options: &str, script: &str) -> String {
    let first = site
        .run(&format!("--learn m.toml {options}"), script)
        .exits(0);
    let text = site.read("m.toml");
    eprintln!("{text}");
    let second = site.run("--manifest m.toml", script).exits(0);
    assert_eq!(second.text(), first.text());
    assert!(!second.stderr.contains("denied"), "{second}");
    text.split_once("version = 1\n\n").unwrap().1.into()
}

#[test]
fn it_grants_what_was_used_and_no_more() {
    let site = Site::new();
    for name in ["in/a", "in/secret", "listed/b", "log", "out/old", "given"] {
        site.write(name, name);
    }
    let script = "set -e; cat in/a; ls listed; cat listed/b; test -d in; echo more >>log
        mkdir out/work; cp in/a out/work/a; mv out/work/a out/a; rmdir out/work; echo $A";
    let text = learn(&site, "--ro given --env A=b --max-processes 9", script);
    let expected = r#"[paths]
ro = [
    "given",
    "in/a",
    "listed", # the run listed it, and this grants all that is below it
]
rw = [
    "log",
    "out",
]

[environment]
set.A = "b"

[limits]
processes = 9
"#;
    assert_eq!(text, expected);
    site.run("--manifest m.toml", "cat in/secret").exits(1);
}

#[test]
fn many_files_become_their_folder() {
    let site = Site::new();
    (0..100).for_each(|n| site.write(&format!("lib/{}/{n}", n % 10), "x"));
    let text = learn(
        &site,
        "",
        "for n in $(seq 0 99); do read x <lib/$((n % 10))/$n; echo $x; done",
    );
    assert!(
        text.contains("\"lib\", # all of it, for the 10 entries"),
        "{text}"
    );
    assert_eq!(text.lines().count(), 4);
}

#[test]
fn links_odd_names_and_folders_that_were_only_examined() {
    let site = Site::new();
    for name in [
        "real/a",
        "real/secret",
        "listed/b",
        "far/c",
        "bare/d",
        "~",
        "@ \"x\n",
    ] {
        site.write(name, name);
    }
    site.mkdir("odd");
    fs::write(site.path("odd").join(OsStr::from_bytes(b"\xff")), "odd").unwrap();
    symlink("real", site.path("link")).unwrap();
    symlink("../far/c", site.path("listed/out")).unwrap();
    let script = r#"set -e; cat link/a listed/* ./~ '@ "x
' odd/$(printf '\377') | cksum; test -d bare; test -d real; cd far; cat c"#;
    learn(&site, "", &format!("{script}; cat ../link/a ../listed/out"));
    site.run("--manifest m.toml", "cat real/secret").exits(1);
}

#[test]
fn sockets_and_ports_that_the_kernel_chose() {
    let site = Site::new();
    let _listener = UnixListener::bind(site.path("host.sock")).unwrap();
    let script = "exec python3 -Ic \"from socket import *
server = create_server(('127.0.0.1', 0))
socket().connect(server.getsockname())
socket(AF_UNIX).connect('host.sock')\"";
    let expected = r#"[network]
listen = ["127.0.0.1:0"]
connect = ["127.0.0.1:0"]
unix = ["host.sock"]
"#;
    let text = learn(&site, "", script);
    assert!(text.ends_with(expected));
}

#[test]
fn a_server_is_learnt_until_it_is_interrupted() {
    let (site, address) = (Site::new(), free_address());
    site.mkdir("data");
    let server = server_program(site.dir()).unwrap();
    for (option, count) in [("--learn", ":1"), ("--manifest", ":2")] {
        let mut command = Place::Linux.command(site.dir(), LIMEN, &["run", option, "m.toml"]);
        command
            .arg(&server)
            .args(["--dir", "data", "--bind", "127.0.0.1"]);
        command.args(["--port", &address.port().to_string()]);
        let mut redis = Redis::connect(start_server(&mut command, address), address);
        assert_eq!(redis.wire.ask("INCR runs"), count);
        redis.in_background("BGSAVE");
        kill_process_group(redis.server.pid(), Signal::INT).unwrap();
        assert!(!redis.server.finish().exits(0).stderr.contains("denied"));
    }
    let text = site.read("m.toml");
    assert!(
        text.ends_with(&format!("]\n\n[network]\nlisten = [\"{address}\"]\n"))
            && text.contains("[paths]\nrw = [\n    \"data\", # the run listed it"),
        "{text}"
    );
}

#[test]
fn a_program_that_dies_of_the_interrupt_is_learnt_too() {
    let site = Site::new();
    site.write("a", "read\n");
    let mut running = Running::start(&mut site.limen("--learn m.toml", "cat a; exec sleep 100"));
    running.says("read");
    kill_process_group(running.pid(), Signal::INT).unwrap();
    running.finish().exits(130);
    assert!(site.read("m.toml").ends_with("ro = [\"a\"]\n"));
}

#[test]
fn it_adds_to_a_manifest_in_another_file() {
    let site = Site::new();
    site.write(
        "old/m.toml",
        "version = 1\npaths.ro = 'a'\nlimits.memory = '1 GB'",
    );
    site.write("old/a", "a");
    site.write("b", "b");
    let text = learn(&site, "--manifest old/m.toml", "cat b");
    assert_eq!(
        text,
        "[paths]\nro = [\n    \"b\",\n    \"old/a\",\n]\n\n[limits]\nmemory = \"1G\"\n"
    );
}

#[test]
fn no_file_is_ever_replaced() {
    let site = Site::new();
    site.write("m.toml", "mine");
    symlink("nowhere", site.path("link")).unwrap();
    for (file, complaint) in [
        ("m.toml", "'m.toml' exists"),
        ("link", "'link' exists"),
        ("missing/m.toml", "cannot write 'missing/m.toml'"),
    ] {
        let outcome = site.run(&format!("--learn {file}"), "echo ran");
        assert_eq!(outcome.exits(2).complains(&[complaint]).text(), "");
    }
    assert_eq!(site.read("m.toml"), "mine");

    let outcome = site
        .run("--learn new.toml", "echo theirs >new.toml")
        .exits(125);
    assert_eq!(site.read("new.toml"), "theirs\n");
    let (_, kept) = outcome.stderr.split_once("the manifest is in '").unwrap();
    assert!(
        site.read(kept.trim_end().trim_end_matches('\''))
            .ends_with("rw = [\".\"]\n")
    );

    let args = ["run", "--learn", "none.toml", "./missing"];
    run(&mut Place::Linux.command(site.dir(), LIMEN, &args)).exits(127);
    assert!(!site.path("none.toml").exists());
}
