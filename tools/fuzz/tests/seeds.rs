//! The targets without a fuzzer: their seeds, some mutants, and past faults.

use limen_fuzz::{TARGETS, Target};

#[test]
fn seeds_are_accepted_and_some_of_their_mutants_refused() {
    let mut random = fastrand::Rng::with_seed(9);
    let script = include_str!("../../../tools/scripts/fuzz.sh");
    for Target { name, run, seeds } in TARGETS {
        assert!(script.contains(name), "tools/scripts/fuzz.sh lacks {name}");
        let (seeds, mut refused) = (seeds(), 0);
        assert!(seeds.iter().all(|seed| run(seed)), "{name} refuses a seed");
        for _ in 0..1000 {
            let mut mutant = random.choice(&seeds).unwrap().clone();
            for _ in 0..random.u8(1..4) {
                let at = random.usize(..mutant.len());
                mutant[at] = random.u8(..);
            }
            refused += u32::from(!run(&mutant));
        }
        assert!(refused > 0, "{name} accepts everything");
    }
}

#[test]
fn a_branch_that_the_vendors_decode_differently_is_not_moved() {
    let rewrite = TARGETS.iter().find(|it| it.name == "rewrite").unwrap();
    let place = &(rewrite.seeds)()[0][..12];
    for code in [&b"\x0f\x84\x10\0\0\0"[..], b"\xe9\x10\0\0\0", b"\xeb\x10"] {
        assert!((rewrite.run)(&[place, code].concat()));
        assert!(!(rewrite.run)(&[place, b"\x66", code].concat()));
    }
}
