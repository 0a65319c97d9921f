//! Who can reach a region, and how long it lasts.

use std::collections::HashSet;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use std::{fs, thread};

use limen_sbpf::{Kind, Protections};

use crate::support::open;

/// Runs `work` in a child, and returns its wait status.
fn in_child(work: impl FnOnce() -> i32) -> i32 {
    let mut status = 0;
    // SAFETY: the child takes no lock that another thread may hold: glibc's allocator and this
    // library prepare for forks.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(work()),
            child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
        }
    }
    status
}

fn map_id(fd: i32) -> Option<u32> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).ok()?;
    let id = info.lines().find_map(|line| line.strip_prefix("map_id:"))?;
    id.trim().parse().ok()
}

#[test]
fn addresses_are_random() {
    need_cap_bpf!();
    // The kernel would hand the same place out again.
    let address = |_| open("count_up", 8, 0).unwrap().region().address().addr() >> 30;
    assert!((0..16).map(address).collect::<HashSet<_>>().len() >= 14);
}

#[test]
fn only_the_vm_can_touch_the_region_or_its_code() {
    need_cap_bpf!();
    let has_keys = fs::read_to_string("/proc/cpuinfo")
        .unwrap()
        .contains(" ospke");
    let program = open("count_up", 8, 0).unwrap();
    let check = || {
        program.run(&mut []).unwrap();
        let found = Protections::of(&program).unwrap();
        assert_eq!([found.region_keyed, found.execute_only], [has_keys; 2]);
    };
    check();
    thread::scope(|scope| scope.spawn(check).join().unwrap());
}

#[test]
fn a_child_gets_nothing_and_can_make_its_own() {
    need_cap_bpf!();
    let mut program = Some(open("count_up", 8, 0).unwrap());
    let status = in_child(|| {
        let inherited = program.take().unwrap();
        let page = inherited.region().address().cast_mut().cast();
        let links = fs::read_dir("/proc/self/fd").unwrap().flatten();
        let mut files = links.flat_map(|link| fs::read_link(link.path()));
        let checks = [
            // SAFETY: it only asks whether the page is mapped.
            unsafe { libc::msync(page, 1, libc::MS_ASYNC) } != 0,
            !files.any(|file| file.to_string_lossy().starts_with("anon_inode:bpf")),
            inherited
                .run(&mut [])
                .is_err_and(|error| error.kind() == Kind::Forked),
            inherited
                .run_in_kernel(&mut [])
                .is_err_and(|error| error.kind() == Kind::Forked),
            open("count_up", 8, 0).is_ok_and(|own| {
                // This must not close the descriptors whose numbers `own` has now.
                drop(inherited);
                own.run_in_kernel(&mut []) == Ok(1)
            }),
        ];
        (1..)
            .zip(checks)
            .find(|(_, ok)| !ok)
            .map_or(0, |(check, _)| check)
    });
    assert_eq!(status, 0, "check {} failed", status >> 8);
    assert_eq!(program.unwrap().run(&mut []), Ok(1));
}

#[test]
fn a_region_ends_when_dropped_or_killed() {
    need_cap_bpf!();
    // BPF_MAP_GET_NEXT_ID
    let exists = |id: u32| {
        let mut attr = [id - 1, 0];
        // SAFETY: it has no pointers.
        match unsafe { libc::syscall(libc::SYS_bpf, 12, &raw mut attr, 8) } {
            0 => attr[1] == id,
            _ => false,
        }
    };
    let id_of = |program: &limen_sbpf::Program| map_id(program.region().map().unwrap().as_raw_fd());
    let program = open("count_up", 8, 0).unwrap();
    let dropped = id_of(&program).unwrap();
    if !exists(dropped) {
        limen_test::skip!("listing maps takes CAP_SYS_ADMIN");
    }
    drop(program);

    let note = tempfile::NamedTempFile::new().unwrap();
    let status = in_child(|| {
        let program = open("count_up", 8, 0).unwrap();
        fs::write(&note, id_of(&program).unwrap().to_string()).unwrap();
        // SAFETY: it ends this child.
        unsafe { libc::raise(libc::SIGKILL) }
    });
    assert_eq!(status, libc::SIGKILL);
    let killed = fs::read_to_string(&note).unwrap().parse().unwrap();

    // A program lets go of its maps after a grace period.
    let deadline = Instant::now() + Duration::from_secs(120);
    while exists(dropped) || exists(killed) {
        assert!(Instant::now() < deadline, "a region is still there");
        thread::sleep(Duration::from_millis(10));
    }
}
