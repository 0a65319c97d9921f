//! What the CPU and its driver do to an enclave, and the emulator likewise.

use limen_test::compile::{GLIBC, scratch};
use limen_test::running::run;

use super::app::App;
use super::enclave::count;
use crate::{inside, play};

#[test]
fn the_first_touch_of_each_page_is_an_exit() {
    let traps = |role| count(&play(&inside(&["--stats"]), role).exits(0), "traps");
    let (few, many) = (traps("time_goes_forward"), traps("touches_pages"));
    assert!(many > 2048 && many > few + 1024, "{few} {many}");
}

#[test]
fn mappings_that_do_not_merge_are_not_used_up() {
    let place = inside(&["--enclave-size", "512M"]);
    assert_eq!(play(&place, "moves_a_boundary").exits(0).stderr, "");
}

#[test]
fn the_limit_on_memory_holds() {
    let outcome = play(&inside(&["--max-memory", "40M"]), "greedy").exits(0);
    let mebibytes: u32 = outcome.text().trim().parse().unwrap();
    assert!((20..40).contains(&mebibytes), "{outcome}");
    assert!(!outcome.stderr.contains("--enclave-size"), "{outcome}");
    outcome.complains(&["raise --max-memory"]);
}

#[test]
fn only_a_refusal_that_matters_is_reported() {
    let place = inside(&["--enclave-size", "64M"]);
    assert_eq!(play(&place, "reserves_little").exits(0).stderr, "");
    assert_eq!(play(&place, "makes_do").exits(0).stderr, "");
    let outcome = play(&place, "makes_do_in_vain").exits(128 + 6);
    outcome.complains(&["could not reserve 4096 MiB", "killed by signal 6"]);
    let parts = ["reserve 10240 MiB", "enclave's 64 MiB", "--enclave-size"];
    play(&place, "reserves_much").exits(0).complains(&parts);
    // glibc tries a shared mapping of its table of character sets.
    let (dir, args) = (scratch(), ["-f", "UTF-8", "-t", "UTF-16", "/dev/null"]);
    let outcome = run(&mut place.command(dir.path(), "iconv", &args));
    assert_eq!(outcome.exits(0).stderr, "");
}

#[test]
fn a_sealing_key_is_for_its_product_and_for_later_versions() {
    const INVALID_ISVSVN: &str = "40";
    let lines = |rest: &str| -> Vec<String> {
        let rest = format!("arguments = 'derives_keys'\n{rest}");
        let app = App::new(GLIBC.of("enclave"), &rest).signed();
        let text = app.run(&["enclave"]).exits(0).text();
        text.lines().map(Into::into).collect()
    };
    let old = lines("product = 7\nsecurity_version = 1");
    let new = lines("product = 7\nsecurity_version = 2");
    assert_eq!(old, ["7 1", &new[1], INVALID_ISVSVN, INVALID_ISVSVN]);
    assert_eq!([&new[0], &new[3]], ["7 2", INVALID_ISVSVN]);
    assert!(new[2] != new[1] && new[2] != INVALID_ISVSVN);
    assert_ne!(lines("product = 8\nsecurity_version = 1")[1], old[1]);
    let debug = lines("product = 7\nsecurity_version = 1\ninsecure = 'debug'");
    assert_ne!(debug[1], old[1]);
}
