//! `--timeout`, `--max-cpu` and `--max-memory` hold for the whole run, and say so.

use limen_test::shell::{bash, stdout};

use crate::site::Site;

/// It ends by itself, long after any limit here.
const SPIN: &str = "python3 -Ic 'import time\nwhile time.process_time() < 30: pass'";

#[track_caller]
fn ends(flag: &str, value: &str, command: &str, status: i32) -> String {
    let outcome = Site::new().run(&format!("limen run {flag} {value} -- {command}"));
    let outcome = outcome.exits(status);
    let lines: Vec<_> = outcome
        .stderr
        .lines()
        .filter(|it| it.contains("was ended"))
        .collect();
    assert!(
        matches!(lines[..], [line] if line.contains(flag)),
        "{outcome}"
    );
    assert!(!outcome.stderr.contains("supervisor"), "{outcome}");
    outcome.text()
}

#[test]
fn a_run_within_its_limits_keeps_its_status() {
    let script = "limen run --timeout 1h --max-cpu 1h --max-memory 1G -- sh -c 'exit 3'";
    assert_eq!(Site::new().run(script).exits(3).stderr, "");
}

#[test]
fn the_timeout_ends_whatever_the_program_does() {
    for script in [
        "sleep 100",
        "trap \"\" TERM; sleep 100",
        "setsid sleep 100 & exit 0",
        "sleep 100 & kill -STOP $$",
    ] {
        ends("--timeout", "0.3", &format!("sh -c '{script}'"), 124);
    }
}

#[test]
fn cpu_time_adds_up_over_all_processes() {
    ends("--max-cpu", "0.3", SPIN, 152);
    let short = "sh -c 'for i in $(seq 20000); do /bin/true; done'";
    ends("--max-cpu", "0.3", short, 152);
    let unreaped = "python3 -Ic 'import os, signal, time
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for _ in range(100):
    if not os.fork():
        while time.process_time() < 0.1: pass
        os._exit(0)
    time.sleep(0.15)'";
    ends("--max-cpu", "0.5", unreaped, 152);
}

/// A program that can `fill` a buffer, in chunks of 20 MiB.
fn python(body: &str) -> String {
    format!(
        "python3 -Ic 'import mmap, os, time
CHUNK = 20 << 20
def fill(buffer, start=0):
    for at in range(start, start + CHUNK, 4096): buffer[at] = 1
{body}'"
    )
}

#[test]
fn memory_counts_in_whatever_form() {
    for body in [
        "held = [b\"x\" * CHUNK for _ in range(8)]",
        "m = mmap.mmap(-1, 8 * CHUNK)\nfor i in range(8): fill(m, i * CHUNK)",
        "for _ in range(3): os.fork()\nheld = b\"x\" * CHUNK",
        "f = os.memfd_create(\"a\")\nfor _ in range(160): os.write(f, bytes(1 << 20))",
        // No process that is left has these pages in its tables.
        "m = mmap.mmap(-1, 8 * CHUNK)
for i in range(8):
    if not os.fork(): fill(m, i * CHUNK); os._exit(0)
    os.wait()",
    ] {
        let command = python(&format!("{body}\ntime.sleep(30)"));
        ends("--max-memory", "80M", &command, 137);
    }
}

#[test]
fn private_folders_count_if_they_are_in_memory() {
    let command = "sh -c 'head -c 120M /dev/zero >/tmp/a; sleep 30'";
    let script = format!("TMPDIR=/dev/shm limen run --max-memory 80M -- {command}");
    Site::new()
        .run(&script)
        .exits(137)
        .complains(&["--max-memory"]);
}

#[test]
fn what_is_shared_counts_once_and_what_is_reserved_does_not() {
    let command = python(
        "reserved = mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE)
shared, copied = mmap.mmap(-1, CHUNK), b\"x\" * CHUNK
for _ in range(3): os.fork()
fill(shared)
time.sleep(0.5)",
    );
    Site::new()
        .run(&format!("limen run --max-memory 150M -- {command}"))
        .exits(0);
}

#[test]
fn runtimes_see_the_limit_as_the_machines_memory() {
    let script = "limen run --max-memory 100M -- sh -c '
        getconf _PHYS_PAGES; grep -e MemTotal -e SwapTotal /proc/meminfo'";
    let expected = "25600\nMemTotal:         102400 kB\nSwapTotal:             0 kB\n";
    assert_eq!(Site::new().run(script).exits(0).text(), expected);
}

/// A user's run in a cgroup that is delegated to it alone, and then root's in the root cgroup.
const IN_CGROUPS: &str = r#"
    cp "$(command -v limen)" /tmp/limen; cd /sys/fs/cgroup
    echo +memory >cgroup.subtree_control; mkdir unit; chown -R nobody unit
    as_user() {
        sh -c 'echo 0 >unit/cgroup.procs; cd /; exec setpriv --reuid nobody /tmp/limen run "$@"' sh "$@"
    }
    as_user --max-memory 64M -- sed 's/[0-9]*$//' /proc/self/cgroup
    as_user --max-memory 64M -- dd if=/dev/zero of=/dev/null bs=200M count=1 || echo $?
    as_user --max-cpu 1 -- dd if=/dev/zero of=/dev/null bs=1M count=1M || echo $?
    /tmp/limen run --max-memory 64M -- sed 's/[0-9]*$//' /proc/self/cgroup
    find . -name 'limen-*'; cat unit/cgroup.subtree_control"#;

#[test]
#[ignore = "it boots a guest, whose cgroups it may change"]
fn full_a_delegated_cgroup_enforces_the_limits_and_is_removed() {
    let site = Site::new();
    site.write("script", IN_CGROUPS);
    let mut guest = bash(
        site.path(""),
        "limen vm --append clearcpuid=smap --timeout 900 -- bash -eu script",
    );
    let expected = "0::/unit/limen-\n137\n152\n0::/limen-\n";
    assert_eq!(stdout(&mut guest), expected);
}
