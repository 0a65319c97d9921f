//! The policy on files.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Instant;

use libc::{
    O_APPEND, O_CREAT, O_DIRECTORY, O_PATH, O_RDONLY, O_RDWR, O_TMPFILE, O_TRUNC, O_WRONLY,
};
use limen_protocol::call::CWD;
use limen_protocol::request::Op;
use limen_test::running::timeout;
use rustix::fs::{RenameFlags, renameat_with};
use rustix::io::Errno;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::guest::{each_guest, each_guest_with, word};
use crate::site::Site;

const GRANTS: &[&str] = &["--ro", "ro", "--rw", "rw"];
const DENIED: Option<Errno> = Some(Errno::ACCESS);

#[test]
fn grants_can_be_used() {
    each_guest(|site, start| {
        let mut guest = start(GRANTS);
        assert_eq!(guest.read("ro/file").unwrap(), "ro");
        assert_eq!(
            guest
                .read(&site.absolute("rw/sub/../../ro//./file"))
                .unwrap(),
            "ro"
        );
        guest.write("rw/new", "text").unwrap();
        guest.at(Op::Mkdir, CWD, "rw/folder/", &[0o755]).unwrap();
        guest
            .two(Op::Rename, CWD, "rw/new", "rw/folder/moved", 0)
            .unwrap();
        guest
            .two(Op::Link, CWD, "rw/folder/moved", "rw/linked", 0)
            .unwrap();
        guest
            .two(Op::Symlink, CWD, "rw/link", "../ro/file", 0)
            .unwrap();
        guest.at(Op::Chmod, CWD, "rw/linked", &[0, 0o600]).unwrap();
        guest.at(Op::Truncate, CWD, "rw/linked", &[2]).unwrap();
        guest.at(Op::Unlink, CWD, "rw/file", &[0]).unwrap();
        assert_eq!(guest.read("rw/link").unwrap(), "ro");
        assert_eq!(guest.finish(), [""; 0]);
        assert_eq!(fs::read(site.path("rw/folder/moved")).unwrap(), b"te");
        assert!(!site.path("rw/file").exists());
    });
}

#[test]
fn no_path_leads_out() {
    each_guest(|site, start| {
        symlink("../secret/file", site.path("rw/relative")).unwrap();
        symlink(site.path("secret"), site.path("ro/absolute")).unwrap();
        symlink("../secret/new", site.path("rw/dangling")).unwrap();
        let before = site.fingerprint();
        let mut guest = start(GRANTS);
        guest.two(Op::Symlink, CWD, "rw/own", "..", 0).unwrap();
        let sub = guest.open("rw/sub", O_PATH).unwrap();
        let top = guest.open(".", O_PATH).unwrap();
        for (folder, path) in [
            (CWD, "secret/file"),
            (CWD, &site.absolute("secret/file")),
            (CWD, "rw/../secret/file"),
            (CWD, "rw/sub/./../../secret/sub/../file"),
            (CWD, "rw/relative"),
            (CWD, "ro/absolute/file"),
            (CWD, "rw/own/secret/file"),
            (sub, "../../secret/file"),
            (top, "secret/file"),
        ] {
            for flags in [O_RDONLY, libc::O_NONBLOCK, O_WRONLY | O_CREAT, O_PATH] {
                assert_eq!(guest.open_at(folder, path, flags).err(), DENIED, "{path}");
            }
            assert_eq!(
                guest.at(Op::Stat, folder, path, &[0]).err(),
                DENIED,
                "{path}"
            );
            assert_eq!(
                guest.at(Op::Chmod, folder, path, &[0, 0o777]).err(),
                DENIED,
                "{path}"
            );
        }
        assert_eq!(guest.write("rw/dangling", "").err(), DENIED);
        assert_eq!(
            guest
                .two(Op::Link, CWD, "secret/file", "rw/stolen", 0)
                .err(),
            DENIED
        );
        let follow = word(libc::AT_SYMLINK_FOLLOW);
        assert_eq!(
            guest
                .two(Op::Link, CWD, "rw/relative", "rw/stolen", follow)
                .err(),
            DENIED
        );
        assert_eq!(guest.at(Op::Chdir, CWD, "secret", &[]).err(), DENIED);
        guest.finish();
        assert_eq!(site.fingerprint(), before);
    });
}

#[test]
fn the_way_to_a_grant_is_walked_but_not_listed() {
    each_guest(|_, start| {
        let mut guest = start(&["--ro", "ro/sub"]);
        for folder in [".", "..", "ro"] {
            guest.at(Op::Stat, CWD, folder, &[0]).unwrap();
            assert_eq!(guest.open(folder, O_RDONLY | O_DIRECTORY).err(), DENIED);
        }
        let handle = guest.open("ro", O_PATH).unwrap();
        assert_eq!(guest.open_at(handle, "", O_RDONLY).err(), DENIED);
        assert_eq!(guest.at(Op::Mkdir, CWD, "ro", &[0o755]), Err(Errno::EXIST));
        guest.at(Op::Chdir, CWD, "ro", &[]).unwrap();
        guest.open("sub", O_RDONLY).unwrap();
        assert_eq!(guest.read("file").err(), DENIED);
        for missing in ["dump.rdb", "../secret/missing", "missing/file"] {
            assert_eq!(guest.read(missing), Err(Errno::NOENT));
        }
        guest.finish();
    });
}

#[test]
fn a_folder_that_moves_takes_no_access_along() {
    each_guest(|site, start| {
        fs::create_dir_all(site.path("rw/sub/a/b")).unwrap();
        let mut guest = start(GRANTS);
        let deep = guest.open("rw/sub/a/b", O_RDONLY).unwrap();
        guest.two(Op::Rename, CWD, "rw/sub/a/b", "rw/b", 0).unwrap();
        assert_eq!(guest.read_at(deep, "../file").unwrap(), "rw");
        assert_eq!(guest.read_at(deep, "../../secret/file").err(), DENIED);
        // Landlock knows nothing of chmod, so this is the delegate's own check.
        fs::rename(site.path("rw/b"), site.path("secret/sub/b")).unwrap();
        assert_eq!(
            guest.at(Op::Chmod, deep, "../../file", &[0, 0o777]).err(),
            DENIED
        );
        guest.finish();
    });
}

#[test]
fn read_only_means_no_change_at_all() {
    each_guest(|site, start| {
        let before = site.fingerprint();
        let mut guest = start(GRANTS);
        let file = guest.open("ro/file", O_RDONLY).unwrap();
        let folder = guest.open("ro", O_RDONLY).unwrap();
        let changes: [(Op, &[u64]); 3] = [
            (Op::Chmod, &[0, 0o777]),
            (Op::Chown, &[0, 1, 1]),
            (Op::Utimens, &[0]),
        ];
        for (handle, path) in [
            (CWD, "ro/file"),
            (CWD, "ro"),
            (folder, "sub"),
            (file, ""),
            (folder, ""),
        ] {
            for (op, args) in changes {
                assert_eq!(
                    guest.at(op, handle, path, args).err(),
                    DENIED,
                    "{op:?} {path}"
                );
            }
        }
        for flags in [
            O_WRONLY,
            O_RDWR,
            O_RDONLY | O_TRUNC,
            O_WRONLY | O_APPEND,
            O_WRONLY | O_RDWR,
        ] {
            assert_eq!(guest.open("ro/file", flags).err(), DENIED);
            assert_eq!(guest.open_at(file, "", flags).err(), DENIED);
        }
        assert_eq!(guest.open("ro/new", O_RDONLY | O_CREAT).err(), DENIED);
        assert_eq!(guest.open("ro", O_RDWR | O_TMPFILE).err(), DENIED);
        assert_eq!(guest.at(Op::Truncate, CWD, "ro/file", &[0]).err(), DENIED);
        assert_eq!(guest.at(Op::Truncate, file, "", &[0]), Err(Errno::INVAL));
        assert_eq!(guest.at(Op::Mkdir, folder, "new", &[0o755]).err(), DENIED);
        assert_eq!(
            guest.at(Op::Mknod, folder, "new", &[0o010_644]).err(),
            DENIED
        );
        assert_eq!(guest.at(Op::Unlink, folder, "file", &[0]).err(), DENIED);
        for (op, handle, first, second, flags) in [
            (Op::Link, CWD, "ro/file", "rw/link", 0),
            (Op::Link, file, "", "rw/link", 0),
            (Op::Link, CWD, "rw/file", "ro/link", 0),
            (Op::Rename, CWD, "ro/file", "rw/moved", 0),
            (Op::Rename, CWD, "ro", "rw/moved", 0),
            (
                Op::Rename,
                CWD,
                "rw/file",
                "ro/file",
                libc::RENAME_EXCHANGE.into(),
            ),
            (Op::Symlink, CWD, "ro/link", "file", 0),
        ] {
            assert_eq!(
                guest.two(op, handle, first, second, flags).err(),
                DENIED,
                "{op:?} {first}"
            );
        }
        assert_eq!(
            guest.at(Op::Mknod, CWD, "rw/device", &[0o020_666]),
            Err(Errno::PERM)
        );
        guest.finish();
        assert_eq!(site.fingerprint(), before);
    });
}

#[test]
fn a_link_swapped_in_mid_call_leads_nowhere() {
    each_guest(|site, start| {
        symlink("../secret", site.path("rw/other")).unwrap();
        symlink("../secret/file", site.path("rw/other-file")).unwrap();
        fs::write(site.path("rw/sub/file"), "rw").unwrap();
        let (before, folder) = (site.fingerprint(), fs::File::open(site.path("rw")).unwrap());
        let (mut guest, done, began) = (start(GRANTS), AtomicBool::new(false), Instant::now());
        let (mut allowed, mut denied, mut leaks) = (0, 0, Vec::new());
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) && began.elapsed() < timeout() {
                    for (one, other) in [("sub", "other"), ("file", "other-file")] {
                        renameat_with(&folder, one, &folder, other, RenameFlags::EXCHANGE).unwrap();
                    }
                }
            });
            while allowed.min(denied) < 100 && began.elapsed() < timeout() {
                for path in ["rw/sub/file", "rw/file"] {
                    _ = guest.at(Op::Chmod, CWD, path, &[0, 0o666]);
                    match guest.read(path) {
                        Ok(text) if text == "rw" => allowed += 1,
                        Err(Errno::ACCESS) => denied += 1,
                        other => leaks.push(other),
                    }
                }
            }
            done.store(true, Relaxed);
        });
        guest.finish();
        assert_eq!(leaks, []);
        assert!(allowed.min(denied) >= 100, "timed out");
        assert_eq!(site.fingerprint(), before);
    });
}

#[test]
fn proc_shows_its_list_and_no_more() {
    each_guest(|site, start| {
        symlink("/proc/self/mem", site.path("rw/memory")).unwrap();
        for flags in [GRANTS, &["--ro", "/"], &["--rw", "/"]] {
            let mut guest = start(flags);
            let (own, tester) = (guest.pid(), std::process::id());
            assert!(
                guest
                    .read("/proc/meminfo")
                    .unwrap()
                    .starts_with("MemTotal:")
            );
            // The library OS keeps the second to itself.
            let tops = &["/proc", "/proc/.host"][..1 + usize::from(guest.is_forged())];
            let direct = tops[tops.len() - 1];
            let stat = guest.read(&format!("{direct}/{own}/stat")).unwrap();
            assert!(stat.starts_with(&format!("{own} (")), "{stat}");
            let status = guest.read(&format!("{direct}/self/status")).unwrap();
            assert!(
                status.contains(&format!("\nPid:\t{own}\nPPid:\t{tester}\n")),
                "{status}"
            );
            let proc = guest.open("/proc", O_PATH).unwrap();
            let secret = site.absolute("secret/file");
            for top in tops {
                for path in [
                    "self/mem",
                    "thread-self/mem",
                    "sys/../self/./mem",
                    &format!("{own}/mem"),
                    "self/net/tcp",
                ] {
                    let path = format!("{top}/{path}");
                    assert_eq!(
                        guest.open(&path, O_RDONLY).err(),
                        DENIED,
                        "{path} {flags:?}"
                    );
                }
                for path in [
                    format!("{top}/{tester}"),
                    format!("{top}/{tester}/cmdline"),
                    format!("{top}/{tester}/cwd/Cargo.toml"),
                    format!("{top}/self/../{tester}/mem"),
                ] {
                    let error = guest.open(&path, O_RDONLY).err();
                    assert_eq!(error, Some(Errno::NOENT), "{path} {flags:?}");
                }
            }
            assert_eq!(guest.open("rw/memory", O_RDONLY).err(), DENIED);
            assert_eq!(guest.open_at(proc, "self/mem", O_RDWR).err(), DENIED);
            if guest.is_forged() {
                let mut open = |path: &str, flags| guest.open(path, flags).err();
                let redirected = open(&format!("/proc/self/root{secret}"), O_RDONLY);
                assert_eq!(redirected, Some(Errno::REMOTE));
                assert_eq!(
                    open(&format!("{direct}/self/root{secret}"), O_RDONLY),
                    DENIED
                );
                assert_eq!(open(&format!("{direct}/self/comm"), O_WRONLY), DENIED);
            }
            assert_eq!(guest.finish(), [""; 0]);
        }
    });
}

#[test]
fn tmp_is_private_but_for_what_is_granted() {
    let under_tmp = || Site::under("/tmp".as_ref());
    each_guest_with(
        under_tmp,
        |_| (),
        |site, start| {
            let outside = tempfile::NamedTempFile::new_in("/tmp").unwrap();
            let outside = outside.path().to_str().unwrap();
            let mut guest = start(GRANTS);
            assert_eq!(guest.read(outside), Err(Errno::NOENT));
            guest.write(outside, "private").unwrap();
            assert_eq!(guest.read(&format!("../..{outside}")).unwrap(), "private");
            assert_eq!(fs::read(outside).unwrap(), b"");
            for path in ["ro/file", &site.absolute("ro/file")] {
                assert_eq!(guest.read(path).unwrap(), "ro");
                assert_eq!(guest.write(path, "").err(), DENIED);
            }
            assert_eq!(guest.read(&site.absolute("secret/file")).err(), DENIED);
            assert_eq!(guest.write("new", "").err(), DENIED);
            let root = site.root().to_str().unwrap();
            assert_eq!(
                guest.two(Op::Rename, CWD, root, "/tmp/moved", 0),
                Err(Errno::BUSY)
            );

            guest.at(Op::Mkdir, CWD, "/tmp/folder", &[0o700]).unwrap();
            guest.at(Op::Chdir, CWD, "/tmp/folder", &[]).unwrap();
            let len = guest.call(Op::Getcwd, CWD, &[], [b"", b""]).unwrap();
            assert_eq!(guest.text(len), "/tmp/folder");
            assert_eq!(guest.read(&format!("../..{outside}")).unwrap(), "private");
            let hint = format!(
                "limen run: denied seeing the host's '{outside}'; allow it with --ro {outside}"
            );
            assert_eq!(guest.finish()[0], hint);
            assert!(site.is_cleaned_up());

            let mut guest = start(&["--rw", outside]);
            assert_eq!(guest.write(&format!("{outside}-journal"), "").err(), DENIED);
            guest.finish();

            let mut guest = start(&["--rw", "/tmp"]);
            guest.write(outside, "shared").unwrap();
            guest.finish();
            assert_eq!(fs::read(outside).unwrap(), b"shared");
        },
    );
}

#[test]
fn an_inherited_file_gives_no_more_than_it_was_opened_for() {
    let input = |command: &mut std::process::Command| {
        let file = command.get_current_dir().unwrap().join("secret/file");
        command.stdout(fs::File::open(file).unwrap());
    };
    each_guest_with(Site::new, input, |site, start| {
        let before = site.fingerprint();
        let mut guest = start(GRANTS);
        assert_eq!(guest.read_at(1, "").unwrap(), "secret");
        assert_eq!(guest.open_at(1, "", O_WRONLY).err(), DENIED);
        let place = guest.open_at(1, "", O_PATH).unwrap();
        assert_eq!(guest.open_at(place, "", O_WRONLY).err(), DENIED);
        assert_eq!(guest.at(Op::Chmod, 1, "", &[0, 0o777]).err(), DENIED);
        assert_eq!(guest.two(Op::Link, 1, "", "rw/link", 0).err(), DENIED);
        guest.finish();
        assert_eq!(site.fingerprint(), before);
    });
}

#[test]
fn a_terminal_takes_no_typing_from_the_program() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags).unwrap();
    unlockpt(&master).unwrap();
    let terminal = ioctl_tiocgptpeer(&master, flags).unwrap();
    let output =
        |command: &mut std::process::Command| _ = command.stdout(terminal.try_clone().unwrap());
    each_guest_with(Site::new, output, |_, start| {
        let mut guest = start(&[]);
        guest
            .call(Op::Ioctl, 1, &[libc::TCGETS], [b"", b""])
            .unwrap();
        for request in [
            libc::TIOCSTI,
            libc::TIOCSTI | (1 << 32),
            libc::TIOCSETD,
            libc::TIOCLINUX,
        ] {
            assert_eq!(
                guest.call(Op::Ioctl, 1, &[request], [b"\n", b""]),
                Err(Errno::NOTTY)
            );
        }
        guest.finish();
        assert_eq!(rustix::io::ioctl_fionread(&terminal), Ok(0));
    });
}

#[test]
fn hints_name_the_flag_once_and_stay_text() {
    each_guest(|site, start| {
        fs::write(site.path("secret/\x1b[2J"), "").unwrap();
        let mut guest = start(GRANTS);
        for _ in 0..2 {
            assert_eq!(guest.read("rw/../secret/\x1b[2J").err(), DENIED);
            assert_eq!(guest.write("ro/file", "").err(), DENIED);
        }
        for number in 0..100 {
            assert_eq!(guest.write(&format!("ro/{number}"), "").err(), DENIED);
        }
        let (hints, root) = (guest.finish(), site.root().display());
        let name = format!("{root}/secret/\\u{{1b}}[2J");
        let expected = [
            format!("limen run: denied reading '{name}'; allow it with --ro '{name}'"),
            format!(
                "limen run: denied writing '{root}/ro/file'; allow it with --rw {root}/ro/file"
            ),
            format!("limen run: denied creating '{root}/ro/0'; allow it with --rw {root}/ro"),
        ];
        assert_eq!(hints[..3], expected);
        assert_eq!(hints.len(), 4, "{hints:?}");
        assert!(hints[3].ends_with(&format!("--rw {root}/ro/file --rw {root}/ro")));
    });
}
