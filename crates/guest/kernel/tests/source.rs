//! Getting the pinned Linux source. Each test has a copy of the scripts with a pin of its own,
//! a Linux of a few lines, a folder in place of Debian's suite, and an archive on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use tempfile::TempDir;

const SET_UP: &str = r#"
mkdir -p kernel/patches kernel/overlay suite archive
cp "$KERNEL"/{kernel,pinned,source}.sh kernel
cat >kernel/debian.sh <<'END'
version=${3#linux-source-7.3}
mkdir -p "$2" && cp suite/${version#=}*.deb "$2"
END
cat >kernel/patches/0001-Greet.patch <<'END'
From: A <a@localhost>
Subject: [PATCH] Greet

---
diff --git a/main.c b/main.c
--- a/main.c
+++ b/main.c
@@ -1 +1,2 @@
 old
+hello
END
"#;

/// `package SUBLEVEL TEXT` makes `7.3.SUBLEVEL-1.deb`, with `TEXT` in its main.c or no such file.
/// `pin SUBLEVEL` pins that package, and `archive SUBLEVEL` files it under the pinned name.
const FUNCTIONS: &str = r#"
package() {
    rm -rf linux root && mkdir -p linux root/DEBIAN root/usr/src && chmod 755 root/DEBIAN
    printf 'VERSION = 7\nPATCHLEVEL = 3\nSUBLEVEL = %s\n' $1 >linux/Makefile
    touch linux/Kbuild
    [ -z "$2" ] || echo "$2" >linux/main.c
    tar -cJf root/usr/src/linux-source-7.3.tar.xz linux
    printf '%s\n' 'Package: linux-source-7.3' "Version: 7.3.$1-1" 'Architecture: all' \
        'Maintainer: A <a@localhost>' 'Description: Linux' >root/DEBIAN/control
    dpkg-deb --root-owner-group -Znone --build root 7.3.$1-1.deb >/dev/null
}
pin() {
    printf '%s\n' version=7.3.$1-1 suite=the-suite "archive=$ARCHIVE" \
        "source_sha1=$(sha1sum <7.3.$1-1.deb | cut -c1-40)" \
        "source_sha256=$(sha256sum <7.3.$1-1.deb | cut -c1-64)" >kernel/source.pin
}
archive() { cp 7.3.$1-1.deb "archive/$(sed -n 's/^source_sha1=//p' kernel/source.pin)"; }
"#;

struct Site {
    dir: TempDir,
    archive: String,
}

/// Answers each request with the file of that name, until the test's process ends.
fn serve(folder: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/file", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = request[0].split(' ').nth(1).unwrap();
            let (status, body) = match fs::read(folder.join(path.trim_start_matches("/file/"))) {
                Ok(body) => ("200 OK", body),
                Err(_) => ("404 Not Found", b"no such file".to_vec()),
            };
            let length = body.len();
            let head = format!("HTTP/1.0 {status}\r\nContent-Length: {length}\r\n\r\n");
            _ = stream.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    url
}

impl Site {
    /// Linux 7.3.8 is pinned, and `script` says where it and other releases can be had.
    fn new(script: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let archive = serve(dir.path().join("archive"));
        let site = Self { dir, archive };
        site.run(&format!("{SET_UP}\npackage 8 old; pin 8\n{script}"))
            .unwrap();
        site
    }

    /// Gives all that the script printed, as an error if it failed.
    fn run(&self, script: &str) -> Result<String, String> {
        let kernel = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../kernel");
        let output = Command::new("bash")
            .args(["-euc", &format!("exec 2>&1\n{FUNCTIONS}\n{script}")])
            .current_dir(&self.dir)
            .env("KERNEL", kernel)
            .env("ARCHIVE", &self.archive)
            .env("XDG_CACHE_HOME", self.dir.path().join("cache"))
            .env("no_proxy", "127.0.0.1")
            .env_remove("LINUX")
            .output()
            .unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        if output.status.success() {
            Ok(text)
        } else {
            Err(text)
        }
    }

    /// Fetches and patches the source, and shows its release and the patched file.
    fn patch(&self) -> Result<String, String> {
        self.run(r#"tree=$(bash kernel/kernel.sh sync); cat "$tree"/{Makefile,main.c}"#)
    }
}

#[track_caller]
fn has(output: &str, parts: &[&str]) {
    for part in parts {
        assert!(output.contains(part), "no {part:?} in:\n{output}");
    }
}

#[test]
fn the_suite_comes_first() {
    let output = Site::new("cp *.deb suite").patch().unwrap();
    has(&output, &["SUBLEVEL = 8\nold\nhello\n"]);
    assert!(!output.contains("http:"), "{output}");
}

#[test]
fn the_archive_gives_what_the_suite_has_dropped() {
    for suite in ["", "package 9 old; cp 7.3.9-1.deb suite"] {
        let site = Site::new(&format!("archive 8; {suite}"));
        let output = site.patch().unwrap();
        has(&output, &[&site.archive, "SUBLEVEL = 8\nold\nhello\n"]);
    }
}

#[test]
fn the_archive_serves_a_machine_without_a_mirror() {
    let site = Site::new(
        r#"archive 8; cp "$KERNEL/debian.sh" kernel
        mkdir -p bin; echo '#!/bin/sh' >bin/apt-get; chmod +x bin/apt-get"#,
    );
    let output = site.run("PATH=$PWD/bin:$PATH bash kernel/kernel.sh sync");
    has(&output.unwrap(), &["knows no Debian mirror", &site.archive]);
}

#[test]
fn another_file_under_the_pinned_name_is_refused_and_not_cached() {
    for place in ["archive 8", "cp *.deb suite"] {
        let site = Site::new(&format!("cp *.deb good; package 8 evil; {place}"));
        has(&site.patch().unwrap_err(), &["refusing", "SHA-256"]);
        site.run(&format!("cp good 7.3.8-1.deb; {place}")).unwrap();
        has(&site.patch().unwrap(), &["old\nhello\n"]);
    }
}

#[test]
fn a_later_release_is_the_last_resort_and_an_earlier_one_is_none() {
    let later = Site::new("package 10 old; cp 7.3.10-1.deb suite").patch();
    has(&later.unwrap(), &["taking 7.3.10-1", "= 10\nold\nhello\n"]);
    let earlier = Site::new("package 7 old; cp 7.3.7-1.deb suite").patch();
    has(&earlier.unwrap_err(), &["only linux-source-7.3 7.3.7-1"]);
    let none = Site::new("").patch().unwrap_err();
    has(&none, &["404", "neither the-suite nor", "set LINUX"]);
}

#[test]
fn a_release_that_the_patches_do_not_fit_is_named() {
    const MISFIT: &str = "made for Debian's Linux 7.3.8, and do not fit this Linux 7.3.9";
    for (text, cause) in [("new", "Patch failed at 0001 Greet"), ("", "has no main.c")] {
        let site = Site::new(&format!("package 9 '{text}'; cp 7.3.9-1.deb suite"));
        has(&site.patch().unwrap_err(), &[MISFIT, cause, "main.c"]);
        let named = site.run("LINUX=linux bash kernel/kernel.sh sync");
        has(&named.unwrap_err(), &[MISFIT, cause, "unset LINUX"]);
    }
}

#[test]
fn the_cache_lasts_until_the_pin_moves() {
    let site = Site::new("archive 8");
    site.patch().unwrap();
    site.run("rm archive/*; touch cache/limen/work/debian/stale.o")
        .unwrap();
    has(&site.patch().unwrap(), &["SUBLEVEL = 8"]);
    site.run("package 10 old; pin 10; archive 10").unwrap();
    has(&site.patch().unwrap(), &["SUBLEVEL = 10\nold\nhello\n"]);
    site.run("test ! -e cache/limen/work/debian/stale.o")
        .unwrap();
}
