//! A hostile sandbox skips the library OS, and makes the calls on paths that its filter allows.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};

use libc::*;
use limen_test::running::{Running, eventually, run};
use rustix::process::{Pid, getsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::tcgetpgrp;

use crate::gate::gate;
use crate::guest::Arg::{self, At, Value};
use crate::guest::{Remote, word};
use crate::site::{LIMEN, Site, first_sandbox};

/// Where the library OS has its table of `struct open_how`, and the size of an entry.
const TABLE: u64 = 64 << 10;
const STRIDE: usize = 32;
const HOW_SIZE: Arg = Value(24);
const EMPTY_PATH: Arg = Value(TABLE + 24);
const PAGE: Arg = Value(4096);

#[derive(Clone, Copy, Debug)]
struct How {
    address: u64,
    flags: u64,
    mode: u64,
}

struct Hostile {
    running: Running,
    remote: Remote,
    /// Every `open_how` that the filter takes.
    table: Vec<How>,
    /// The folders that the sandbox holds.
    folders: Vec<u64>,
}

impl Hostile {
    fn start(site: &Site, more: &[&str]) -> Self {
        let flags = [&["--ro", "ro", "--rw", "rw"], more, &["--"]].concat();
        let (running, mut remote) = Remote::start(site.run(&flags));
        remote.syscall(SYS_getpid, &[]).unwrap();
        let sandbox = first_sandbox(running.pid());
        remote.site = gate(sandbox);
        let proc = format!("/proc/{}", sandbox.as_raw_nonzero());
        let memory = File::open(format!("{proc}/mem")).unwrap();
        let entry = |address| {
            let mut words = [[0; 8]; 3];
            memory
                .read_exact_at(words.as_flattened_mut(), address)
                .ok()?;
            let [flags, mode, _] = words.map(u64::from_ne_bytes);
            Some(How {
                address,
                flags,
                mode,
            })
        };
        let folder = |entry: fs::DirEntry| {
            entry
                .path()
                .is_dir()
                .then(|| entry.file_name().to_str()?.parse().ok())?
        };
        Self {
            running,
            remote,
            table: (TABLE..)
                .step_by(STRIDE)
                .map_while(entry)
                .filter(|it| it.flags != u64::MAX)
                .collect(),
            folders: fs::read_dir(format!("{proc}/fd"))
                .unwrap()
                .flatten()
                .filter_map(folder)
                .collect(),
        }
    }

    fn call(&mut self, number: c_long, folder: u64, path: &str, rest: &[Arg]) -> i64 {
        self.remote.put([path.as_bytes(), b""]);
        let args = [&[Value(folder), At(0)], rest].concat();
        self.remote
            .syscall(number, &args)
            .expect("the filter refused it")
    }

    fn opens(&mut self, folder: u64, path: &str, how: How) -> bool {
        let fd = self.call(SYS_openat2, folder, path, &[Value(how.address), HOW_SIZE]);
        u64::try_from(fd)
            .map(|fd| self.remote.syscall(SYS_close, &[Value(fd)]))
            .is_ok()
    }

    /// The entries that have none of the flags that cannot widen a lookup.
    fn plain_entries(&self) -> Vec<How> {
        let idle = word(O_APPEND | O_NOFOLLOW | O_NONBLOCK | O_EXCL);
        let is_plain = |it: &How| it.flags & idle == 0 && matches!(it.mode, 0 | 0o666);
        self.table.iter().copied().filter(is_plain).collect()
    }

    /// The ways to a path of the site: absolute, and from each folder up to the root and down.
    fn ways(&self, site: &Site, name: &str) -> Vec<(u64, String)> {
        let path = site.absolute(name);
        let around = format!("{}{path}", "../".repeat(16));
        let from = |&folder: &u64| [(folder, path.clone()), (folder, around.clone())];
        self.folders.iter().flat_map(from).collect()
    }
}

#[test]
fn no_open_reaches_what_the_policy_denies() {
    let site = Site::new();
    symlink("../secret", site.path("rw/out")).unwrap();
    fs::write(site.path("rw/.env"), "hidden").unwrap();
    let before = site.fingerprint();
    let mut hostile = Hostile::start(&site, &["--hide", "rw/.env"]);
    let (entries, set_id) = (hostile.plain_entries(), u64::from(S_ISUID | S_ISGID));
    assert!(hostile.table.iter().all(|it| it.mode & set_id == 0));
    let mut succeeds = |name, wanted: &dyn Fn(&How) -> bool| {
        let ways = hostile.ways(&site, name);
        let mut tries = ways
            .iter()
            .flat_map(|way| entries.iter().map(move |&how| (way, how)));
        tries
            .find(|((folder, path), how)| wanted(how) && hostile.opens(*folder, path, *how))
            .map(|it| format!("{it:?}"))
    };
    assert!(succeeds("ro/file", &|_| true).is_some());
    for name in [
        "",
        "secret",
        "secret/file",
        "secret/new",
        "rw/out/file",
        "rw/.env",
    ] {
        assert_eq!(succeeds(name, &|_| true), None);
    }
    let changes = |how: &How| how.flags & word(O_ACCMODE | O_TRUNC) != 0;
    assert_eq!(succeeds("ro/file", &changes), None);
    assert_eq!(succeeds("ro/new", &|_| true), None);
    for (folder, how) in hostile
        .folders
        .clone()
        .into_iter()
        .flat_map(|it| entries.iter().map(move |&how| (it, how)))
    {
        for path in [
            "out/file",
            "../secret/file",
            "/proc/self/status",
            "/proc/1/cmdline",
        ] {
            assert!(!hostile.opens(folder, path, how), "{path} {how:?}");
        }
    }
    assert_eq!(site.fingerprint(), before);
}

#[test]
fn no_name_comes_or_goes_outside_the_writable_folders() {
    let site = Site::new();
    fs::write(site.path("rw/sub/hook"), "kept").unwrap();
    let before = site.fingerprint();
    let mut hostile = Hostile::start(&site, &["--ro", "rw/sub"]);
    for name in ["ro", "secret", "rw/sub"] {
        for (folder, path) in hostile.ways(&site, name) {
            for (call, last, flags) in [
                (SYS_mkdirat, "/new", 0o777),
                (SYS_unlinkat, "/file", 0),
                (SYS_unlinkat, "/hook", 0),
                (SYS_unlinkat, "/sub", word(AT_REMOVEDIR)),
                (SYS_unlinkat, "", word(AT_REMOVEDIR)),
            ] {
                assert!(hostile.call(call, folder, &format!("{path}{last}"), &[Value(flags)]) < 0);
            }
        }
    }
    assert_eq!(site.fingerprint(), before);
    assert_eq!(fs::read(site.path("rw/sub/hook")).unwrap(), b"kept");
}

#[test]
fn the_filter_refuses_what_landlock_would_not_check() {
    let site = Site::new();
    let [zero, table, cwd, path, out] = [
        Value(0),
        Value(TABLE),
        Value(word(AT_FDCWD)),
        At(0),
        At(1024),
    ];
    let [anonymous, fixed] = [0, MAP_FIXED].map(|it| Value(word(MAP_PRIVATE | MAP_ANONYMOUS | it)));
    let (empty, elsewhere) = (Value(word(AT_EMPTY_PATH)), Value(1 << 30));
    let calls: &[(c_long, &[Arg])] = &[
        (SYS_openat2, &[zero, path, out, HOW_SIZE]),
        (SYS_openat2, &[zero, path, Value(TABLE + 8), HOW_SIZE]),
        (SYS_openat2, &[cwd, path, table, HOW_SIZE]),
        (SYS_statx, &[zero, path, zero, zero, out]),
        (SYS_statx, &[cwd, EMPTY_PATH, empty, zero, out]),
        (SYS_readlinkat, &[zero, path, out, HOW_SIZE]),
        (SYS_faccessat2, &[zero, path, zero, zero]),
        (SYS_mprotect, &[table, PAGE, Value(word(PROT_WRITE))]),
        (SYS_munmap, &[zero, elsewhere]),
        (SYS_mmap, &[table, PAGE, zero, fixed]),
        (SYS_madvise, &[table, PAGE, Value(word(MADV_DONTNEED))]),
        (SYS_mremap, &[table, PAGE, PAGE, Value(3), elsewhere]),
        (SYS_mremap, &[elsewhere, PAGE, PAGE, Value(3), table]),
        (SYS_ioctl, &[zero, Value(TIOCSTI), out]),
        (SYS_fcntl, &[zero, Value(word(F_SETOWN)), zero]),
        (SYS_sendmsg, &[zero, out, Value(word(MSG_FASTOPEN))]),
        (SYS_clone, &[Value(word(CLONE_NEWUSER | SIGCHLD))]),
    ];
    for (number, args) in calls {
        let Hostile {
            mut running,
            mut remote,
            ..
        } = Hostile::start(&site, &[]);
        assert!(
            remote
                .syscall(SYS_mmap, &[elsewhere, PAGE, zero, anonymous])
                .unwrap()
                > 0
        );
        remote.put([site.absolute("secret/file").as_bytes(), b""]);
        assert_eq!(remote.syscall(*number, args), None, "call {number}");
        let message = format!("the filter refused system call {number}");
        running.finish().exits(125).complains(&[&message]);
    }
}

#[test]
fn a_run_that_delegates_all_has_no_call_on_a_path() {
    let site = Site::new();
    for number in [SYS_openat2, SYS_unlinkat, SYS_mkdirat, SYS_getdents64] {
        let mut hostile = Hostile::start(&site, &["--delegate-all"]);
        assert!(hostile.folders.is_empty());
        assert_eq!(
            hostile
                .remote
                .syscall(number, &[Value(0), At(0), Value(TABLE), HOW_SIZE]),
            None
        );
        hostile.running.finish().exits(125);
    }
}

#[test]
fn no_write_leaves_a_file_its_set_id_bit() {
    let site = Site::new();
    let tool = site.path("rw/file");
    let mut hostile = Hostile::start(&site, &[]);
    let [access, shared] = [PROT_WRITE, MAP_SHARED].map(|it| Value(word(it)));
    let writing = *hostile
        .table
        .iter()
        .find(|it| it.flags == word(O_WRONLY | O_NOCTTY))
        .unwrap();
    let (mut ways, mut mapped) = (hostile.folders.clone(), 0);
    ways.retain(|&folder| hostile.opens(folder, "file", writing));
    for how in hostile
        .plain_entries()
        .into_iter()
        .filter(|it| it.flags & word(O_ACCMODE) != 0)
    {
        for &folder in &ways {
            fs::set_permissions(&tool, Permissions::from_mode(0o4755)).unwrap();
            let Ok(fd) = u64::try_from(hostile.call(
                SYS_openat2,
                folder,
                "file",
                &[Value(how.address), HOW_SIZE],
            )) else {
                continue;
            };
            if hostile
                .remote
                .syscall(SYS_mmap, &[Value(0), PAGE, access, shared, Value(fd)])
                .unwrap()
                > 0
            {
                assert_eq!(
                    fs::metadata(&tool).unwrap().permissions().mode() & S_ISUID,
                    0,
                    "{how:?}"
                );
                mapped += 1;
            }
            hostile.remote.syscall(SYS_close, &[Value(fd)]);
        }
    }
    assert!(mapped > 0);
}

#[test]
fn going_up_from_a_private_folder_leads_where_the_program_expects() {
    let site = Site::new();
    let script = "mkdir ~/.cache /tmp/a && cd ~/.cache && echo kept >../rw/new && ! echo >../other \
                  && cd /tmp/a && test -d ../../usr";
    run(site
        .run(&["--rw", "rw", "--ro", "temp", "--", "sh", "-c", script])
        .env("HOME", site.root()))
    .exits(0);
    assert_eq!(fs::read(site.path("rw/new")).unwrap(), b"kept\n");
}

#[test]
fn job_control_reaches_no_group_outside_the_run() {
    let site = Site::new();
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags).unwrap();
    unlockpt(&master).unwrap();
    // A shell with job control leads the session, and has the run in the background.
    let script = "set -m; \"$@\" <&0 & echo $! >pid; wait";
    let mut shell = site.command("setsid");
    shell.args([
        "-w",
        "sh",
        "-c",
        &format!("exec <&0 3<>$(readlink /proc/self/fd/2); {script}"),
    ]);
    shell
        .args(["sh", LIMEN, "run", "--"])
        .stderr(ioctl_tiocgptpeer(&master, flags).unwrap());
    let (_running, mut remote) = Remote::start(shell);
    remote.syscall(SYS_getpid, &[]).unwrap();
    let pid = eventually(|| {
        fs::read_to_string(site.path("pid"))
            .ok()?
            .trim()
            .parse()
            .ok()
    });
    let supervisor = Pid::from_raw(pid.unwrap()).unwrap();
    let (sandbox, outsider) = (first_sandbox(supervisor), getsid(Some(supervisor)).unwrap());
    let foreground = tcgetpgrp(&master).unwrap();
    assert_eq!(foreground, outsider);
    let terminal = fs::read_dir(format!("/proc/{}/fd", sandbox.as_raw_nonzero()))
        .unwrap()
        .flatten()
        .find(|it| fs::read_link(it.path()).is_ok_and(|it| it.starts_with("/dev/pts")));
    let terminal = terminal
        .unwrap()
        .file_name()
        .to_str()
        .unwrap()
        .parse()
        .unwrap();

    remote.site = gate(sandbox);
    let refused = Some(-i64::from(EPERM));
    let [own, other] = [supervisor, outsider].map(|it| it.as_raw_nonzero().get());
    assert_eq!(
        remote.syscall(SYS_setpgid, &[Value(0), Value(word(other))]),
        refused
    );
    assert_eq!(
        remote.syscall(SYS_setpgid, &[Value(0), Value(word(own))]),
        Some(0)
    );
    remote.put([&own.to_ne_bytes(), b""]);
    assert_eq!(
        remote.syscall(SYS_ioctl, &[Value(terminal), Value(TIOCSPGRP), At(0)]),
        refused
    );
    assert_eq!(tcgetpgrp(&master), Ok(foreground));
}
