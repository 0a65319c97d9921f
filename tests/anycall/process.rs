//! `limen find` and `limen du` under limits, filters and signals, and with broken output.

use std::fs::File;
use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Resource, Signal, kill_process};

use crate::command::{
    CAP_BPF, CAP_IPC_LOCK, CAP_SYS_ADMIN, Run, command, in_guest, limen, stats, text,
};
use crate::gnu::Gnu;
use crate::tree::{MAGIC, Tree};

const FIND: &[&str] = &["find", ".", "--stats", "--magic", MAGIC];
const DU: &[&str] = &["du", ".", "-a", "--stats"];

on_every_engine!(
    few_descriptors,
    counts,
    broken_output,
    seccomp_filter,
    stops
);

fn few_descriptors(engines: &[&str]) {
    let tree = Tree::random(7, 300);
    tree.chain("d", 40);
    let manages = |limit: &u64| {
        let output = command("find", &tree, &[])
            .limit(Resource::Nofile, *limit)
            .output();
        output.unwrap().status.success()
    };
    assert!((4..16).any(|limit| manages(&limit)));
    // Besides the standard three, a walk needs two, and one for its routine or its ring.
    let lowest = 6;
    assert!(!manages(&(lowest - 1)), "GNU find manages with fewer");

    let expected = [FIND, DU].map(|args| limen(&tree, "native", args).exits(0).stdout);
    for engine in engines {
        for limit in [lowest, lowest + 1, 12, 36] {
            for (args, expected) in [FIND, DU].iter().zip(&expected) {
                let output = limen(&tree, engine, args)
                    .limit(Resource::Nofile, limit)
                    .exits(0);
                assert!(
                    output.stdout == *expected,
                    "{engine} with {limit} descriptors"
                );
            }
        }
    }
    assert_eq!(Gnu::new(&tree, &["native"]).both(&["."]).0, 0);
}

fn counts(engines: &[&str]) {
    let tree = Tree::new(&[]);
    (0..1000).for_each(|index| tree.file(format!("{}/{index}", index % 4)));
    for &engine in engines {
        for (args, calls_per_file) in [(FIND, 3), (DU, 1)] {
            let output = limen(&tree, engine, args).arg("missing").exits(1);
            assert_eq!(text(&output.stderr).lines().count(), 2);
            let stats = stats(&output);
            let [syscalls, crossings] =
                ["syscalls", "crossings"].map(|key| stats[key].as_u64().unwrap());
            assert_eq!(syscalls / 1000, calls_per_file, "{stats}");
            assert!(engine == "auto" || stats["engine"] == engine, "{stats}");
            match engine {
                "native" => assert_eq!(crossings, syscalls),
                "kernel" => assert!(crossings < 10, "{stats}"),
                "uring" => assert!(crossings < 100, "{stats}"),
                _ => assert!(crossings > 0),
            }
        }
    }
}

fn broken_output(engines: &[&str]) {
    let tree = Tree::new(&[]);
    (0..1000).for_each(|index| tree.file(format!("{index:0>250}.hit")));
    let full = || File::create("/dev/full").unwrap();
    for engine in engines {
        for args in [FIND, DU] {
            let output = limen(&tree, engine, args).stdout(full()).exits(1);
            assert!(text(&output.stderr).contains("cannot write the results: No space left"));
            assert!(stats(&output)["syscalls"].is_u64());

            let mut child = limen(&tree, engine, args).spawn().unwrap();
            drop(child.stdout.take());
            let output = child.wait_with_output().unwrap();
            assert_eq!(output.status.signal(), Some(libc::SIGPIPE));
            assert_eq!(text(&output.stderr), "");
        }
        limen(&tree, engine, &["du"])
            .stdout(full())
            .complains(1, &["No space left"]);
        let output = limen(&tree, engine, DU).stderr(full()).exits(1);
        assert_eq!(text(&output.stdout).lines().count(), 1001);
    }
}

/// The engine is `auto` on both kernels.
fn seccomp_filter(_: &[&str]) {
    let tree = Tree::random(3, 300);
    let filter = |command: &mut Command| {
        command.killed_for(&[libc::SYS_bpf, libc::SYS_io_uring_setup, libc::SYS_prctl]);
    };
    assert_eq!(
        Gnu::new(&tree, &["auto"])
            .restricted(&filter)
            .both(&["."])
            .0,
        0
    );

    let mut find = limen(&tree, "auto", FIND);
    filter(&mut find);
    assert_eq!(stats(&find.exits(0))["engine"], "native");
    let mut find = limen(&tree, "uring", FIND);
    filter(&mut find);
    find.complains(1, &["--engine uring", "seccomp filter"]);
}

fn stops(engines: &[&str]) {
    let tree = Tree::random(5, 1500);
    tree.chain("d", 300);
    for args in [FIND, DU] {
        let expected = limen(&tree, "native", args).exits(0).stdout;
        for engine in engines {
            let mut child = limen(&tree, engine, args).spawn().unwrap();
            let (pid, mut stdout) = (Pid::from_child(&child), child.stdout.take().unwrap());
            // With the first result, the routine has been loaded.
            let mut got = vec![0];
            stdout.read_exact(&mut got).unwrap();
            thread::scope(|scope| {
                let reader = scope.spawn(|| stdout.read_to_end(&mut got).unwrap());
                // The storm ends, as on the debug kernel it is faster than a run can start.
                for _ in (0..300).take_while(|_| !reader.is_finished()) {
                    for signal in [Signal::STOP, Signal::WINCH, Signal::CONT] {
                        kill_process(pid, signal).unwrap();
                        thread::sleep(Duration::from_micros(200));
                    }
                }
            });
            let output = child.wait_with_output().unwrap();
            assert!(output.status.success(), "{}", text(&output.stderr));
            assert!(got == expected, "{engine}");
        }
    }
}

/// The walk changes to batches for the race, and perhaps back, in the middle of a deep tree.
#[test]
fn auto_tries_io_uring_in_a_long_search() {
    if !limen_test::has_uring() {
        return;
    }
    let tree = Tree::new(&["a.hit", "miss"]);
    let mut folder = String::from("d");
    for _ in 0..40 {
        std::fs::create_dir(tree.join(&folder)).unwrap();
        for index in 0..500 {
            let target = if index % 50 == 0 { "a.hit" } else { "miss" };
            tree.hard_link(&format!("{folder}/{index}"), target);
        }
        folder += "/d";
    }
    let (auto, native) = (
        limen(&tree, "auto", FIND).exits(0),
        limen(&tree, "native", FIND).exits(0),
    );
    assert!(auto.stdout == native.stdout);
    assert_ne!(stats(&auto)["engine"], "native");
}

fn without_the_kernel_engine(reason: &str, restrict: &dyn Fn(&mut Command)) {
    let tree = Tree::new(&["a/b.hit"]);
    for args in [FIND, DU] {
        let mut command = limen(&tree, "kernel", args);
        restrict(&mut command);
        command.complains(1, &["--engine kernel", reason]);
    }
    // Otherwise so short a job would not try the kernel.
    let eager = |command: &mut Command| {
        restrict(command.env("LIMEN_ENGINE", "kernel"));
    };
    assert_eq!(
        Gnu::new(&tree, &["auto"]).restricted(&eager).both(&["."]),
        (0, 1)
    );
}

#[test]
fn stock_kernel() {
    match limen_anycall::built_in_routines()[0].load(None) {
        Err(error) if error.errno() == libc::ENOSYS => {
            without_the_kernel_engine("AnyCall", &|_| {});
            without_the_kernel_engine("AnyCall", &|command| {
                command.env("LIMEN_ENGINE", "native");
            });
        }
        _ => limen_test::skip!("this kernel may have AnyCall"),
    }
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_auto_takes_the_kernel_where_it_pays() {
    assert!(in_guest());
    let tree = Tree::new(&["a.hit"]);
    assert_eq!(
        stats(&limen(&tree, "auto", FIND).exits(0))["engine"],
        "native"
    );
    // The routine counts its calls across walks.
    let many = Tree::new(&[]);
    (0..1000).for_each(|index| many.file(index.to_string()));
    let mut find = limen(&many, "auto", &["find", "--stats", "--magic", MAGIC]);
    assert_eq!(stats(&find.args(["."; 60]).exits(0))["engine"], "kernel");

    without_the_kernel_engine("CAP_BPF", &|command| {
        command.without(&[CAP_BPF, CAP_SYS_ADMIN]);
    });
    without_the_kernel_engine("RLIMIT_MEMLOCK", &|command| {
        command
            .without(&[CAP_IPC_LOCK])
            .limit(Resource::Memlock, 64 << 10);
    });
    let mut list = limen(&tree, "auto", &["find", "--magic", MAGIC]);
    list.env("LIMEN_ENGINE", "kernel");
    list.without(&[CAP_IPC_LOCK]).limit(Resource::Memlock, 0);
    assert_eq!(text(&list.fed(b"a.hit").stdout), "a.hit\n");
}
