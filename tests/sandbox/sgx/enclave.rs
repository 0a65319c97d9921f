//! How an enclave differs from a process, and what it says about that.

use std::fs;
use std::process::Command;

use limen_test::compile::scratch;
use limen_test::place::{Place, enclave};
use limen_test::running::{Outcome, run};
use limen_test::shell::{bash, stdout};
use serde_json::Value;

use super::onlooker::{STRACE, Wanted};
use crate::LIMEN;
use crate::{inside, play};

pub fn count(outcome: &Outcome, name: &str) -> u64 {
    let stats: Value = serde_json::from_str(outcome.stderr.lines().last().unwrap()).unwrap();
    stats[name].as_u64().unwrap()
}

fn limen(args: &[&str]) -> Outcome {
    run(&mut Place::Linux.command(scratch().path(), LIMEN, args))
}

#[test]
fn a_run_without_a_manifest_says_what_is_insecure() {
    let outcome = run(&mut inside(&[]).command(scratch().path(), "true", &[])).exits(0);
    let said = |words| outcome.weaknesses.iter().any(|line| line.contains(words));
    assert!(
        said("throwaway debug signature"),
        "{:?}",
        outcome.weaknesses
    );
    assert_eq!(said("keeps no secret"), enclave().unwrap() == "sgx-emu");
    assert_eq!(outcome.stderr, "");
}

#[test]
fn without_the_device_the_alternatives_are_named() {
    let doctor = limen(&["doctor"]).exits(0).text();
    assert!(doctor.contains("never run on hardware") && doctor.contains("keeps no secret"));
    let outcome = limen(&["run", "--backend", "sgx", "true"]);
    if limen_sgx::open_device().is_ok() {
        outcome.exits(0);
    } else {
        let parts = ["/dev/sgx_enclave", "--backend sgx-emu", "--backend process"];
        outcome.exits(125).complains(&parts);
    }
}

#[test]
fn running_out_names_the_setting() {
    let outcome = play(&inside(&["--enclave-size", "64M"]), "greedy").exits(0);
    let mebibytes: u32 = outcome.text().trim().parse().unwrap();
    assert!((32..64).contains(&mebibytes), "{outcome}");
    outcome.complains(&["the enclave is full", "--enclave-size", "enclave.size"]);
    for size in ["100M", "1M", "128G"] {
        let outcome = play(&inside(&["--enclave-size", size]), "greedy");
        outcome
            .exits(125)
            .complains(&["a power of two from 32M to 64G", size]);
    }
    limen(&["run", "--exit-per-call", "true"])
        .exits(2)
        .complains(&["--backend sgx"]);
}

#[test]
fn what_sgx_cannot_do_is_named() {
    let parts = [
        "an enclave cannot fork",
        "an enclave cannot share a mapping of",
        "mapped",
    ];
    play(&inside(&[]), "impossible").exits(0).complains(&parts);
}

#[test]
fn the_page_map_agrees_with_linux() {
    let native = play(&Place::Linux, "reshapes_memory").exits(0);
    assert!(['0', '1', '2'].iter().all(|&it| native.text().contains(it)));
    assert_eq!(
        play(&inside(&[]), "reshapes_memory").differs_from(&native),
        None
    );
}

#[test]
fn pipes_eventfds_and_random_bytes_never_reach_the_host() {
    let outcome = play(&inside(&["--stats"]), "talks_to_itself").exits(0);
    assert!(count(&outcome, "syscalls") > 5000, "{outcome}");
    assert!(count(&outcome, "delegated") < 500, "{outcome}");
}

#[test]
fn forbidden_instructions_fault_and_are_emulated() {
    let outcome = play(&inside(&["--stats"]), "forbidden_instructions");
    assert_eq!(
        outcome.differs_from(&play(&Place::Linux, "forbidden_instructions").exits(0)),
        None
    );
    // Later CPUs let an enclave read the time stamp counter.
    assert!(
        count(&outcome, "traps") > 500 || enclave().unwrap() == "sgx",
        "{outcome}"
    );
}

#[test]
fn the_slow_mode_exits_for_each_call() {
    let (dir, place) = (scratch(), inside(&["--exit-per-call", "--stats"]));
    let args = ["if=/dev/zero", "of=out", "bs=1", "count=500", "status=none"];
    let outcome = run(&mut place.command(dir.path(), "dd", &args)).exits(0);
    assert_eq!(fs::read(dir.path().join("out")).unwrap(), [0; 500]);
    assert!(count(&outcome, "delegated") > 1000, "{outcome}");
    assert!(
        count(&outcome, "exits") > count(&outcome, "delegated"),
        "{outcome}"
    );
}

/// The emulator cannot make all of these fault, so they must not be there.
#[test]
fn the_image_has_no_instruction_that_an_enclave_may_not_run() {
    let forbidden = "cpuid getsec rdpmc rdtsc rdtscp sgdt sidt sldt str vmcall vmfunc in ins out outs \
                     int into iret iretd iretq retf retfq lds les lfs lgs lss syscall sysenter smsw";
    let file = scratch();
    let image = file.path().join("image");
    fs::write(&image, limen_sgx::IMAGE).unwrap();
    let mut objdump = Command::new("objdump");
    let listing = objdump
        .args(["-d", "-Mintel", "--no-show-raw-insn"])
        .arg(image)
        .output();
    let listing = String::from_utf8(listing.unwrap().stdout).unwrap();
    let names = listing
        .lines()
        .filter_map(|line| line.split_once(":\t")?.1.split(' ').next());
    let names: Vec<_> = names.collect();
    // One is EEXIT, and the other makes reports and keys.
    assert_eq!(names.iter().filter(|&&name| name == "enclu").count(), 2);
    for name in forbidden.split_whitespace() {
        assert!(!names.contains(&name), "{name}");
    }
}

#[test]
fn the_host_does_not_see_what_a_socket_pair_carries() {
    const PROGRAM: &str = r#"
import socket, threading
def carry(kind, secret):
    near, far = socket.socketpair(type=kind)
    sender = threading.Thread(target=lambda: [near.sendall(secret * 9) for _ in range(100)])
    sender.start()
    for _ in range(100):
        assert far.recv(len(secret) * 9, socket.MSG_WAITALL) == secret * 9
    far.send(secret)
    assert near.recv(3, socket.MSG_PEEK) == secret[:3] and near.recv(99) == secret
for kind in socket.SOCK_STREAM, socket.SOCK_DGRAM, socket.SOCK_SEQPACKET:
    carry(kind, b"terces a"[::-1])
print(b"nepo eht ni"[::-1].decode())
"#;
    let (folder, backend) = (scratch(), enclave().unwrap());
    fs::write(folder.path().join("carry.py"), PROGRAM).unwrap();
    let script = format!(
        "TRACE=trace; {STRACE} limen run --backend {backend} /usr/bin/python3 -I <carry.py"
    );
    assert_eq!(stdout(&mut bash(folder.path(), &script)), "in the open\n");
    let texts = ["a secret", "in the open"].map(|text| (text, text.into()));
    let found = Wanted(texts.into()).in_trace(&folder.path().join("trace"));
    assert_eq!(found, ["in the open"].into());
}
