//! Rules inside a wider grant, against raw calls and forged requests.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use libc::{O_CREAT, O_NONBLOCK, O_PATH, O_RDONLY, O_RDWR, O_TMPFILE, O_TRUNC, O_WRONLY};
use limen_protocol::call::CWD;
use limen_protocol::request::Op;
use rustix::io::Errno;

use crate::guest::{each_guest, word};

const DENIED: Option<Errno> = Some(Errno::ACCESS);
const BUSY: Option<Errno> = Some(Errno::BUSY);
const MISSING: Option<Errno> = Some(Errno::NOENT);

/// The rules on top of a writable site, and on top of an overlay of it.
fn within<'a>(rules: &[&'a str]) -> [Vec<&'a str>; 2] {
    [
        &["--rw", "."][..],
        &["--overlay", ".", "--changes", "store"],
    ]
    .map(|it| [it, rules].concat())
}

#[test]
fn a_read_only_folder_yields_to_no_link_and_no_rename() {
    for flags in within(&["--ro", "ro", "--ro", "secret/sub"]) {
        each_guest(|site, start| {
            let before = site.fingerprint();
            let mut guest = start(&flags);
            guest.two(Op::Symlink, CWD, "rw/link", "../ro", 0).unwrap();
            let below = guest.open("rw/sub", O_PATH).unwrap();
            for (folder, path) in [
                (CWD, "ro/file"),
                (CWD, "rw/link/file"),
                (below, "../../ro/file"),
            ] {
                assert_eq!(guest.read_at(folder, path).unwrap(), "ro");
                for flags in [O_WRONLY, O_RDWR | O_CREAT, O_RDONLY | O_TRUNC] {
                    assert_eq!(guest.open_at(folder, path, flags).err(), DENIED, "{path}");
                }
                assert_eq!(guest.at(Op::Chmod, folder, path, &[0, 0]).err(), DENIED);
                assert_eq!(guest.at(Op::Unlink, folder, path, &[0]).err(), DENIED);
                assert!(guest.two(Op::Link, folder, path, "rw/twin", 0).is_err());
            }
            assert_eq!(guest.write("rw/link/new", "").err(), DENIED);
            let exchange = libc::RENAME_EXCHANGE.into();
            for (from, to, how, error) in [
                ("ro", "moved", 0, DENIED),
                ("rw/sub", "secret/sub", 0, DENIED),
                ("rw/sub", "ro", exchange, DENIED),
                ("secret", "moved", 0, BUSY),
                ("rw/sub", "secret", exchange, BUSY),
            ] {
                assert_eq!(guest.two(Op::Rename, CWD, from, to, how).err(), error);
            }
            let folder = [word(libc::AT_REMOVEDIR)];
            assert_eq!(
                guest.at(Op::Unlink, CWD, "secret/sub", &folder).err(),
                DENIED
            );
            guest.write("new", "text").unwrap();
            guest.finish();
            assert_eq!(site.fingerprint(), before);
        });
    }
}

#[test]
fn a_hidden_path_seems_missing_and_stays_as_it_is() {
    for flags in within(&["--hide", "secret", "--hide", "ro/file"]) {
        each_guest(|site, start| {
            symlink("../secret/file", site.path("rw/link")).unwrap();
            let before = site.fingerprint();
            let mut guest = start(&flags);
            let below = guest.open("rw/sub", O_PATH).unwrap();
            for (folder, path) in [
                (CWD, "secret"),
                (CWD, "secret/file"),
                (CWD, "ro/sub/../file"),
                (CWD, "rw/link"),
                (below, "../../ro/file"),
            ] {
                for flags in [O_RDONLY, O_NONBLOCK, O_PATH, O_WRONLY] {
                    assert_eq!(guest.open_at(folder, path, flags).err(), MISSING, "{path}");
                }
                assert_eq!(guest.at(Op::Stat, folder, path, &[0]).err(), MISSING);
            }
            assert_eq!(guest.write("ro/file", "").err(), DENIED);
            assert_eq!(guest.at(Op::Unlink, CWD, "ro/file", &[0]).err(), MISSING);
            for (op, from, to, error) in [
                (Op::Link, "ro/file", "seen", MISSING),
                (Op::Rename, "secret", "seen", MISSING),
                (Op::Rename, "ro", "seen", BUSY),
                (Op::Rename, "rw/file", "ro/file", DENIED),
            ] {
                assert_eq!(guest.two(op, CWD, from, to, 0).err(), error, "{from}");
            }
            guest.finish();
            assert_eq!(site.fingerprint(), before);
        });
    }
}

#[test]
fn a_rule_holds_for_a_path_that_does_not_exist_yet() {
    for flags in within(&["--ro", "new/hooks", "--hide", "rw/key"]) {
        each_guest(|site, start| {
            let mut guest = start(&flags);
            guest.at(Op::Mkdir, CWD, "rw/sub/hooks", &[0o755]).unwrap();
            assert_eq!(guest.two(Op::Rename, CWD, "rw/sub", "new", 0).err(), BUSY);
            assert_eq!(guest.two(Op::Symlink, CWD, "new", "rw/sub", 0).err(), BUSY);
            guest.at(Op::Mkdir, CWD, "new", &[0o755]).unwrap();
            guest.at(Op::Mkdir, CWD, "new/other", &[0o755]).unwrap();
            let other = guest.open("new/other", O_PATH).unwrap();
            for (folder, path) in [(CWD, "new/hooks"), (other, "../hooks"), (CWD, "rw/key")] {
                assert_eq!(guest.at(Op::Mkdir, folder, path, &[0o755]).err(), DENIED);
            }
            fs::write(site.path("rw/key"), "key").unwrap();
            assert_eq!(guest.read("rw/key").err(), MISSING);
            guest.finish();
            assert!(!site.path("new/hooks").exists());
        });
    }
}

#[test]
fn no_file_gets_a_set_id_bit() {
    each_guest(|site, start| {
        let mode = |name| site.path(name).metadata().unwrap().permissions().mode() & 0o7777;
        fs::set_permissions(site.path("rw/file"), PermissionsExt::from_mode(0o4755)).unwrap();
        let mut guest = start(&["--rw", "rw"]);
        guest.write("rw/new", "").unwrap();
        let refused = Some(Errno::PERM);
        for bits in [0o4755, 0o2755] {
            assert_eq!(
                guest.at(Op::Chmod, CWD, "rw/new", &[0, bits]).err(),
                refused
            );
            assert_eq!(guest.at(Op::Mknod, CWD, "rw/node", &[bits]).err(), refused);
            for (path, flags) in [("rw/made", O_WRONLY | O_CREAT), ("rw", O_RDWR | O_TMPFILE)] {
                let args = [99, word(flags), bits];
                assert_eq!(guest.at(Op::Open, CWD, path, &args).err(), refused);
            }
        }
        assert_eq!(
            guest.two(Op::Link, CWD, "rw/file", "rw/twin", 0).err(),
            refused
        );
        guest.write("rw/file", "other code").unwrap();
        // On a folder the bit only hands the group down, which shared repositories need.
        guest.at(Op::Chmod, CWD, "rw/sub", &[0, 0o2775]).unwrap();
        guest.finish();
        assert_eq!((mode("rw/file"), mode("rw/sub")), (0o755, 0o2775));
    });
}
