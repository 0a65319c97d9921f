//! Small projects that are built and tested in the sandbox, under the default policy.

use std::process::Command;

use limen_test::place::Place;
use limen_test::running::{Outcome, run};
use limen_test::shell::stdout;
use rustix::process::Signal;

use crate::site::{Site, free_address, same_everywhere, serving, start_server};
use crate::wire::Wire;

/// Runs a script with the project as its home, and demands that Limen has nothing to say.
fn script(place: &Place, site: &Site, text: &str) -> Outcome {
    let mut command = place.command(site.dir(), "bash", &["-ec", text]);
    let outcome = run(command.env("HOME", site.dir()));
    // Whether these files are public depends on the machine.
    let is_about_secrets = |line: &str| {
        ["pip.conf", "npmrc", "/etc/profile", "gitconfig"]
            .iter()
            .any(|it| line.contains(it))
    };
    let is_message = |line: &str| line.starts_with("limen run:") && !is_about_secrets(line);
    assert!(!outcome.stderr.lines().any(is_message), "{outcome}");
    outcome
}

fn inside() -> Place {
    Place::Inside(Vec::new())
}

#[test]
fn the_sanitizers_find_a_leak_and_an_overflow() {
    let site = Site::new();
    site.write("leak.c", include_str!("programs/leak.c"));
    script(
        &Place::Linux,
        &site,
        "gcc -g -pthread -fsanitize=address leak.c -o leak",
    )
    .exits(0);
    let summaries =
        "for fault in none leak overflow; do ./leak $fault 2>&1 | grep SUMMARY || echo clean; done";
    let output = same_everywhere(|place| script(place, &site, summaries).exits(0).text());
    let lines: Vec<_> = output.lines().collect();
    assert_eq!(lines[0], "clean");
    assert!(
        lines[1].ends_with("77 byte(s) leaked in 1 allocation(s)."),
        "{output}"
    );
    assert!(
        lines[2].contains("heap-buffer-overflow") && lines[2].contains("leak.c"),
        "{output}"
    );
}

#[test]
fn copies_keep_attributes_and_acls() {
    let site = Site::new();
    let prepare = "mkdir from; echo x >from/file; setfattr -n user.colour -v blue from/file; setfacl -m u:1234:r from/file";
    if script(&Place::Linux, &site, prepare).status != Some(0) {
        limen_test::skip!("the file system has no user attributes or no ACLs");
    }
    let copy = "cp -a from by-cp; mkdir by-tar; tar --xattrs --acls -cC from . | tar --xattrs --acls -xC by-tar";
    script(&inside(), &site, copy).exits(0);
    let show = |folder| {
        let text = format!("cd {folder}; getfattr -d file; getfacl -n file");
        script(&Place::Linux, &site, &text).exits(0).text()
    };
    assert_eq!(
        [show("by-cp"), show("by-tar")],
        [show("from"), show("from")]
    );
}

#[test]
fn a_login_shell_reads_its_configuration() {
    let text = "bash -lc 'cat /etc/debian_version /etc/shells /etc/bash.bashrc 2>&1 || true'";
    same_everywhere(|place| script(place, &Site::new(), text).exits(0).text());
}

#[test]
#[ignore = "takes a while, and needs python3-venv and psutil"]
fn full_python_makes_a_venv_and_psutil_sees_its_child() {
    let site = Site::new();
    site.write("child.py", include_str!("programs/child.py"));
    // pip also tries to list /etc and to bind an IPv6 socket. It does without both, but they earn hints.
    let text = "python3 -m venv venv && venv/bin/pip list && python3 child.py";
    let output = run(&mut inside().command(site.dir(), "sh", &["-c", text])).exits(0);
    assert!(output.text().contains("\npip "), "{output}");
}

#[test]
#[ignore = "takes a while, and needs a JDK"]
fn full_java_compiles_and_serves_http() {
    let (site, address) = (Site::new(), free_address());
    site.write("Hello.java", include_str!("programs/Hello.java"));
    script(&inside(), &site, "javac Hello.java").exits(0);
    let arguments = ["Hello", &address.port().to_string()];
    let mut java = serving(&inside(), address).command(site.dir(), "java", &arguments);
    let mut server = start_server(&mut java, address);
    for n in 0..200 {
        assert_eq!(
            Wire::connect(address).get(&format!("/{n}")),
            (200, format!("lo/{n}"))
        );
    }
    server.signal(Signal::TERM);
    assert_eq!(server.finish().exits(128 + libc::SIGTERM).stderr, "");
}

#[test]
#[ignore = "takes a while"]
fn full_cargo_tests_a_crate() {
    let site = Site::new();
    site.write(
        "Cargo.toml",
        "[package]\nname = 'double'\nedition = '2021'\n[workspace]",
    );
    site.write("src/lib.rs", include_str!("programs/double.rs.txt"));
    let toolchain = stdout(Command::new("rustc").args(["--print", "sysroot"]));
    let (toolchain, tests) = (toolchain.trim_end(), "cargo test --offline");
    let place = inside().with(&["--ro", toolchain]);
    let output = script(
        &place,
        &site,
        &format!("PATH={toolchain}/bin:$PATH {tests}"),
    );
    let output = output.exits(0).text();
    assert_eq!(output.matches("ok. 1 passed").count(), 2, "{output}");
}

#[test]
#[ignore = "takes a minute, and needs Go"]
fn full_go_tests_a_package() {
    let site = Site::new();
    site.write("go.mod", "module double\n");
    site.write("double_test.go", include_str!("programs/double_test.go"));
    let root = stdout(Command::new("go").args(["env", "GOROOT"]));
    let (root, cache) = (root.trim_end(), limen_test::kept("go"));
    let cache = cache.to_str().unwrap();
    let place = inside().with(&["--ro", root, "--rw", cache]);
    let text = format!("GOCACHE={cache} GOPROXY=off {root}/bin/go test -count=1 -v");
    let output = script(&place, &site, &text).exits(0).text();
    assert!(output.contains("--- PASS: TestChild"), "{output}");
}

#[test]
#[ignore = "needs npm"]
fn full_npm_tests_a_package() {
    let site = Site::new();
    site.write("package.json", r#"{"scripts": {"test": "node --test"}}"#);
    site.write("test/host.js", include_str!("programs/host.js"));
    let text = "npm --offline --no-update-notifier test";
    let output = script(&inside(), &site, text).exits(0).text();
    assert!(
        output.contains("fail 0") && !output.contains("pass 0"),
        "{output}"
    );
}
