//! `limen vm`, from the outside. A boot costs seconds, so each checks several things.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;
use std::{env, thread};

use limen_test::text;
use rustix::process::{Pid, Signal, geteuid, kill_process, kill_process_group};
use rustix::pty::{self, OpenptFlags};
use tempfile::TempDir;

const LIMEN: &str = env!("CARGO_BIN_EXE_limen");
const NOBODY: u32 = 65534;

/// `limen vm OPTIONS --`, with a timeout that only a hang reaches.
fn vm(options: &[&str]) -> Command {
    let mut command = Command::new(LIMEN);
    command.arg("vm").args(options);
    if !options.contains(&"--timeout") {
        command.args(["--timeout", "600"]);
    }
    command
        .arg("--")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// The same for a script. It stops at the first failure, which its trace shows.
fn sh(options: &[&str], script: &str) -> Command {
    let mut command = vm(options);
    command.args(["sh", "-euxc", script]);
    command
}

#[track_caller]
fn expect(command: &mut Command, status: i32) -> Output {
    finish(command.spawn().unwrap(), status)
}

#[track_caller]
fn finish(child: Child, status: i32) -> Output {
    let output = child.wait_with_output().unwrap();
    assert_eq!(
        output.status.code(),
        Some(status),
        "{}",
        text(&output.stderr)
    );
    output
}

#[track_caller]
fn expect_message(command: &mut Command, status: i32, parts: &[&str]) -> Output {
    let output = expect(command, status);
    let stderr = text(&output.stderr);
    for part in parts {
        assert!(stderr.contains(part), "no {part:?} in:\n{stderr}");
    }
    output
}

fn folder_in(parent: &str) -> TempDir {
    let dir = tempfile::tempdir_in(parent).unwrap();
    fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
    dir
}

fn write_program(path: &Path, source: &str) {
    fs::write(path, source).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
}

fn first_line(child: &mut Child) -> String {
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap())
        .read_line(&mut line)
        .unwrap();
    line
}

#[test]
fn the_machine_is_complete() {
    let hidden = folder_in("/tmp");
    let script = r#"
        test "$(id -u)" = 0
        test "$(nproc)" = 2
        uname -r | grep -q limen
        test "$LIMEN_VM" = tcg -o "$LIMEN_VM" = kvm
        test "$TMPDIR" = /tmp
        test ! -e "$HIDDEN"
        touch /etc/limen-test 2>&1 | grep -q 'Read-only'
        touch /tmp/a /run/a /dev/shm/a
        test "$(df --output=size -m /tmp | tail -1)" -gt 1700
        for mount in '/proc proc' '/sys sysfs' '/dev devtmpfs' '/dev/pts devpts' '/tmp tmpfs' \
            '/sys/fs/bpf bpf' '/sys/fs/cgroup cgroup2' '/sys/kernel/tracing tracefs'
        do
            grep -q " $mount " /proc/mounts
        done
        test "$(echo fd | cat /dev/fd/0)" = fd
        test "$(echo in | cat /dev/stdin)" = in
        : </dev/ptmx
        test "$(ls /sys/class/net)" = lo
        bash -c ': </dev/tcp/127.0.0.1/1' 2>&1 | grep -q refused
        unshare --user true
        printf '%s|' "$ODD" "$0" "$@" >/dev/stdout
    "#;
    let odd = OsStr::from_bytes(b"a=b, \"c\"\n\xff");
    let mut command = sh(&[], script);
    command
        .args([odd, "".as_ref(), "--debug".as_ref()])
        .env("ODD", odd);
    command
        .env("HIDDEN", hidden.path())
        .env("TMPDIR", hidden.path());
    let stdout = expect(&mut command, 0).stdout;
    assert_eq!(
        stdout,
        [odd.as_bytes(), b"|", odd.as_bytes(), b"||--debug|"].concat()
    );
}

#[test]
fn options_shape_the_machine() {
    let script = r#"
        test "$(nproc)" = 3
        kib=$(awk '/MemTotal/ { print $2 }' /proc/meminfo)
        test "$kib" -gt 200000 -a "$kib" -lt 262144
        grep -q 'one=1 two=2 three=3$' /proc/cmdline
    "#;
    let options = [
        "--cpus",
        "3",
        "--memory",
        "256M",
        "--append",
        "one=1 two=2",
        "--append",
        "three=3",
    ];
    expect(&mut sh(&options, script), 0);
}

#[test]
fn an_odd_working_directory_under_tmp_is_kept_and_rw_folders_reach_the_host() {
    let (top, shm) = (folder_in("/tmp"), folder_in("/dev/shm"));
    let cwd = top.path().join(OsStr::from_bytes(b"a,b c=\"\n\xff"));
    fs::create_dir_all(cwd.join("out,put/inner")).unwrap();
    fs::write(cwd.join("input"), "from the host").unwrap();
    fs::write(shm.path().join("doomed"), "").unwrap();
    fs::write(top.path().join("neighbour"), "").unwrap();
    let script = r#"
        test ! -e ../neighbour
        touch new 2>&1 | grep -q 'Read-only'
        cp input out,put/inner/copy
        ln -s target out,put/link
        rm "$0/doomed"
        head -c 3000000 /dev/zero >"$0/large"
        pwd -P
    "#;
    let options = [
        "--rw",
        "out,put/inner",
        "--rw",
        "out,put",
        "--rw",
        shm.path().to_str().unwrap(),
    ];
    let output = expect(sh(&options, script).arg(shm.path()).current_dir(&cwd), 0);
    assert_eq!(output.stdout, [cwd.as_os_str().as_bytes(), b"\n"].concat());
    assert_eq!(
        fs::read(cwd.join("out,put/inner/copy")).unwrap(),
        b"from the host"
    );
    assert_eq!(
        fs::read_link(cwd.join("out,put/link")).unwrap(),
        Path::new("target")
    );
    assert_eq!(
        fs::metadata(shm.path().join("large")).unwrap().len(),
        3_000_000
    );
    assert!(!shm.path().join("doomed").exists());
}

#[test]
fn tmp_as_the_working_directory_shows_the_host_and_drops_changes() {
    let dir = folder_in("/tmp");
    let file = dir.path().join("file");
    fs::write(&file, "host\n").unwrap();
    let mut command = sh(&[], r#"pwd; stat -c %a .; echo guest >>"$0"; cat "$0""#);
    let output = expect(
        command
            .arg(file.strip_prefix("/tmp").unwrap())
            .current_dir("/tmp"),
        0,
    );
    assert_eq!(text(&output.stdout), "/tmp\n1777\nhost\nguest\n");
    assert_eq!(fs::read(file).unwrap(), b"host\n");
}

#[test]
fn files_on_different_host_mounts_have_different_inodes() {
    // The roots of procfs, sysfs and each tmpfs all have inode 1 on the host.
    let script = r#"
        mkdir /tmp/host
        mount --bind / /tmp/host
        stat -c %d:%i /tmp/host/proc /tmp/host/sys /tmp/host/dev /tmp/host/dev/shm | sort -u | wc -l
        cat file
    "#;
    let dir = folder_in("/dev/shm");
    fs::write(dir.path().join("file"), "on another mount").unwrap();
    let output = expect(sh(&[], script).current_dir(&dir), 0);
    assert_eq!(text(&output.stdout), "4\non another mount");
}

#[test]
fn an_ordinary_user_runs_programs_that_lie_under_tmp() {
    let dir = folder_in("/tmp");
    let at = |name| dir.path().join(name);
    for name in ["bin", "real", "out", "kernel/fast"] {
        fs::create_dir_all(at(name)).unwrap();
    }
    fs::set_permissions(at("out"), Permissions::from_mode(0o777)).unwrap();
    // A copy by another process: no child of this one can hold it open for writing.
    expect(Command::new("cp").arg(LIMEN).arg(at("bin/limen")), 0);
    fs::copy(kernel(), at("kernel/fast/bzImage")).unwrap();
    write_program(
        &at("real/program"),
        "#!/bin/sh\nid -u; \"$1\" --version >\"$2\"\n",
    );
    symlink("../real/program", at("bin/link")).unwrap();

    let mut command = Command::new(at("bin/limen"));
    command
        .args(["vm", "--timeout", "600", "--rw"])
        .arg(at("out"))
        .arg("--");
    command.args([at("bin/link"), at("bin/limen"), at("out/version")]);
    command.current_dir("/").env("XDG_CACHE_HOME", at("none"));
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    assert_eq!(text(&expect(&mut command, 0).stdout), "0\n");
    assert!(
        fs::read_to_string(at("out/version"))
            .unwrap()
            .starts_with("limen ")
    );

    fs::remove_file(at("kernel/fast/bzImage")).unwrap();
    let parts = [
        "kernel/fast/bzImage or ",
        "none/limen/kernels/fast/bzImage",
        "run `make kernel`",
    ];
    expect_message(command.stderr(Stdio::piped()), 125, &parts);
}

/// The image that `LIMEN` boots.
fn kernel() -> PathBuf {
    let beside = Path::new(LIMEN).with_file_name("../kernel/fast/bzImage");
    if beside.exists() {
        beside
    } else {
        limen_vm::find_kernel(false).unwrap()
    }
}

#[test]
fn streams_are_apart_and_exact() {
    let input: Vec<u8> = (0..8_000_003_u32)
        .map(|i| i.wrapping_mul(2_654_435_761).to_be_bytes()[0])
        .collect();
    let mut command = vm(&[]);
    command.args([
        "sh",
        "-c",
        "tee /dev/stderr; printf out; printf 'err\\r\\n' >&2; exit 42",
    ]);
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    let (mut stdin, bytes) = (child.stdin.take().unwrap(), input.clone());
    thread::spawn(move || stdin.write_all(&bytes).unwrap());
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(42));
    assert!(
        output.stdout.strip_suffix(b"out") == Some(&input),
        "stdout differs"
    );
    assert!(
        output.stderr.strip_suffix(b"err\r\n") == Some(&input),
        "stderr differs"
    );
}

#[test]
fn output_waits_for_a_late_reader() {
    let mut child = vm(&[])
        .args(["sh", "-c", "head -c 1000000 /dev/zero; echo done >&2"])
        .spawn()
        .unwrap();
    child
        .stderr
        .as_mut()
        .unwrap()
        .read_exact(&mut [0; 5])
        .unwrap();
    // Time for a launcher that does not wait to power the guest off.
    thread::sleep(Duration::from_secs(3));
    assert_eq!(finish(child, 0).stdout.len(), 1_000_000);
}

#[test]
fn a_closed_stdin_is_empty_and_background_children_do_not_hold_the_guest() {
    let mut command = Command::new("sh");
    command.args(["-c", r#""$0" vm --timeout 600 -- sh -c "$1" <&-"#, LIMEN]);
    command
        .arg("setsid sleep 9999 & sleep 9999 & wc -c")
        .stdout(Stdio::piped());
    assert_eq!(text(&expect(&mut command, 0).stdout), "0\n");
}

#[test]
fn stdin_may_be_a_terminal() {
    let master =
        pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&master).unwrap();
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let terminal = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
    let mut master = File::from(master);
    master.write_all(b"typed\n\x04").unwrap();
    let output = expect(vm(&[]).arg("cat").stdin(terminal), 0);
    assert_eq!(text(&output.stdout), "typed\n");
}

#[test]
fn a_reader_that_leaves_gives_sigpipe_while_stdin_is_endless() {
    let mut child = vm(&[])
        .arg("yes")
        .stdin(File::open("/dev/zero").unwrap())
        .spawn()
        .unwrap();
    assert_eq!(first_line(&mut child), "y\n");
    drop(child.stdout.take());
    assert_eq!(text(&finish(child, 128 + Signal::PIPE.as_raw()).stderr), "");
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    expect_message(
        vm(&[]).arg("pwd").stdout(full),
        125,
        &["cannot write to stdout: No space left"],
    );
}

#[test]
fn commands_that_cannot_run_give_the_statuses_of_a_shell() {
    expect_message(
        vm(&[]).arg("no-such-command"),
        127,
        &["no-such-command: No such file"],
    );
    expect_message(
        vm(&[]).arg("/etc/passwd"),
        126,
        &["/etc/passwd: Permission denied"],
    );
}

#[test]
fn bad_options_are_refused_with_their_cause() {
    let cases: &[(&[&str], i32, &str)] = &[
        (&["--cpus", "0"], 2, "1..=16"),
        (&["--icount", "--cpus", "2"], 2, "one CPU"),
        (&["--memory", "lots"], 2, "such as 512M"),
        (&["--memory", "1M"], 2, "at least 128M"),
        (&["--timeout", "0"], 2, "positive"),
        (&["--timeout", "nan"], 2, "positive"),
        (&["--bogus"], 2, "--bogus"),
        (&["--rw", "/no/such"], 125, "/no/such: No such file"),
        (&["--rw", "/etc/passwd"], 125, "not a folder"),
        (&["--rw", "/"], 125, "root stays read-only"),
        (&["--rw", "/proc/sys"], 125, "its own /dev, /proc and /sys"),
        (&["--kernel", "/no/such"], 125, "/no/such: No such file"),
        (&["--kernel", "/etc/passwd"], 125, "not a bzImage"),
        (&["--append", &"x".repeat(2048)], 125, "too long"),
        (&["--memory", "99999999G"], 125, "QEMU failed"),
    ];
    for &(options, status, message) in cases {
        expect_message(vm(options).arg("true"), status, &[message]);
    }
    expect_message(&mut vm(&[]), 2, &["<CMD>"]);
    expect_message(
        vm(&[]).arg("true").env("PATH", "/no/such"),
        125,
        &["qemu-system-x86"],
    );
}

#[test]
fn a_kernel_warning_fails_a_command_that_succeeds() {
    let script =
        "echo '<4>WARNING: made up' >/dev/kmsg; echo '<4>its trace' >/dev/kmsg; echo finished";
    let parts = ["the kernel reported: WARNING: made up", "its trace"];
    assert_eq!(
        expect_message(&mut sh(&[], script), 125, &parts).stdout,
        b"finished\n"
    );
}

#[test]
fn a_warning_that_the_console_missed_is_found_by_its_taint() {
    expect_message(
        &mut sh(&[], "echo 512 >/proc/sys/kernel/tainted"),
        125,
        &["taint is 0x200"],
    );
}

#[test]
fn a_panic_fails_and_shows_the_log() {
    let script = "cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; mkdir small
        echo 8M >small/memory.max; tail /dev/null; echo 2 >/proc/sys/vm/panic_on_oom
        echo $$ >small/cgroup.procs; tail /dev/zero";
    let parts = ["Kernel panic - not syncing: Out of memory", "Call Trace"];
    expect_message(&mut sh(&["--memory", "128M"], script), 125, &parts);
}

fn expect_no_memory(script: &str) {
    let message = "the guest ran out of memory; give it more with --memory";
    expect_message(&mut sh(&["--memory", "128M"], script), 125, &[message]);
}

#[test]
fn a_guest_that_runs_out_of_memory_says_so() {
    expect_no_memory("tail /dev/zero || sleep 600");
}

#[test]
#[ignore = "rereads tens of MiB from the host"]
fn full_too_little_memory_for_the_programs_is_named() {
    // This leaves too little for Python, and yet enough to keep the OOM killer away.
    expect_no_memory(
        r#"head -c $(awk '/MemAvailable/ { print $2 - 5000 }' /proc/meminfo)k /dev/zero >/tmp/full
        while :; do /usr/bin/python3 -c 'import json, ssl'; done"#,
    );
}

#[test]
fn powering_off_early_is_a_failure() {
    // reboot(MAGIC1, MAGIC2, POWER_OFF), made by the guest's Perl.
    let script =
        r#"test -n "$LIMEN_VM"; perl -e 'syscall 169, 0xfee1dead, 0x28121969, 0x4321fedc'"#;
    expect_message(
        &mut sh(&[], script),
        125,
        &["stopped before the command ended"],
    );
}

/// Kernel arguments with which the boot waits for a disk for ever.
const HANG: &str = "rdinit=/none root=/dev/none rootwait";

#[test]
fn a_timeout_ends_a_command_or_a_boot() {
    let message = ["timed out after 6.5 s"];
    expect_message(&mut sh(&["--timeout", "6.5"], "sleep 9999"), 125, &message);
    expect_message(
        &mut sh(&["--timeout", "6.5", "--append", HANG], "true"),
        125,
        &message,
    );
}

/// The processes, zombies aside, whose command line holds `mark`.
fn processes_marked(mark: &str) -> usize {
    let cmdlines = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| fs::read(entry.ok()?.path().join("cmdline")).ok());
    cmdlines
        .filter(|cmdline| text(cmdline).contains(mark))
        .count()
}

#[test]
fn signals_leave_nothing_behind() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let tmp = folder_in("/tmp");
        let mark = format!("mark={}", tmp.path().display());
        let mut command = sh(&["--append", &mark], "echo up; sleep 9999");
        let restore = || {
            // SAFETY: this installs no handler. A shell ignores SIGINT for its background jobs.
            unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
            Ok(())
        };
        // SAFETY: `restore` makes one call, which is async-signal-safe.
        unsafe { command.pre_exec(restore) };
        let mut child = command
            .env("TMPDIR", tmp.path())
            .process_group(0)
            .spawn()
            .unwrap();
        assert_eq!(first_line(&mut child), "up\n");
        assert!(
            processes_marked(&mark) >= 2,
            "the launcher and QEMU carry the mark"
        );

        // Ctrl-C goes to the whole group.
        let send = if signal == Signal::INT {
            kill_process_group
        } else {
            kill_process
        };
        send(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(signal.as_raw()));
        let gone = (0..600).any(|_| {
            thread::sleep(Duration::from_millis(100));
            processes_marked(&mark) == 0
        });
        assert!(gone, "QEMU outlived {signal:?}");
        assert_eq!(fs::read_dir(&tmp).unwrap().count(), 0);
    }
}

#[test]
fn icount_makes_a_nanosecond_one_instruction() {
    // The least of many tries is one without a timer tick.
    let source = r#"
        #include <stdio.h>
        #include <time.h>

        static __attribute__((noipa)) long measure(long turns)
        {
            long best = 1L << 60;

            for (int i = 0; i < 20; i++) {
                struct timespec a, b;
                long left = turns, ns;

                clock_gettime(CLOCK_MONOTONIC, &a);
                asm volatile("1: dec %0; jnz 1b" : "+r"(left));
                clock_gettime(CLOCK_MONOTONIC, &b);
                ns = (b.tv_sec - a.tv_sec) * 1000000000 + b.tv_nsec - a.tv_nsec;
                best = ns < best ? ns : best;
            }
            return best;
        }

        int main(void)
        {
            /* Reading the clock takes longer from a new second until the next tick. */
            long before = measure(1), loop = measure(1000001), after = measure(1);

            printf("%ld\n", loop - (before < after ? before : after));
        }
    "#;
    let dir = folder_in("/tmp");
    fs::write(dir.path().join("count.c"), source).unwrap();
    expect(
        Command::new("cc")
            .args(["-O2", "count.c", "-o", "count"])
            .current_dir(&dir),
        0,
    );
    // The sleep is longer than the timeout, and outlasts the kernel's work on its clocks.
    let script = r#"
        echo "$LIMEN_VM" "$(nproc)" "$(grep -cwE 'erms|fsrm' /proc/cpuinfo)"
        ./count
        sleep 700
        ./count
        cat /sys/devices/system/clocksource/clocksource0/current_clocksource
    "#;
    let output = expect(sh(&["--icount"], script).current_dir(&dir), 0);
    assert_eq!(text(&output.stdout), "icount 1 0\n2000000\n2000000\ntsc\n");
}

#[test]
fn debug_needs_a_kernel_that_can_scan_for_leaks() {
    let kernel = kernel();
    let mut command = vm(&["--debug", "--kernel", kernel.to_str().unwrap()]);
    expect_message(command.arg("true"), 125, &["no debug kernel"]);
}

#[test]
#[ignore = "long"]
fn full_the_debug_kernel_boots_and_scans_clean() {
    let script =
        "uname -r | grep -q limen-debug; grep -q ' /sys/kernel/debug debugfs ' /proc/mounts";
    expect(&mut sh(&["--debug"], script), 0);
}

#[test]
#[ignore = "long"]
fn full_a_boot_that_hangs_ends_by_itself() {
    expect_message(
        &mut sh(&["--append", HANG], "true"),
        125,
        &["had not booted"],
    );
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_tests_run_as_root_under_the_limen_kernel() {
    assert!(env::var_os("LIMEN_VM").is_some());
    assert!(geteuid().is_root());
    assert!(
        fs::read_to_string("/proc/sys/kernel/osrelease")
            .unwrap()
            .contains("-limen")
    );
    expect(
        Command::new(LIMEN).arg("--version").stdout(Stdio::null()),
        0,
    );
}
