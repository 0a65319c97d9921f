//! VeriFence on seeded random programs.

use std::ops::Range;
use std::process::Command;

use fastrand::Rng;
use limen_checker::insn::{Insn, listing};
use limen_checker::{Bounds, Error, check};

use crate::generate::generate;
use crate::kernel::Loader;
use crate::subject::{Subject, must};

const INPUTS: usize = 12;

/// `LIMEN_CHECKER_SEED` is the first seed, `_SCALE` multiplies their number, and `_DEPTH` is
/// `Bounds::depth`.
fn setting(name: &str, default: u32) -> u32 {
    std::env::var(format!("LIMEN_CHECKER_{name}")).map_or(default, |text| text.parse().expect(name))
}

fn seeds(count: u32) -> Range<u64> {
    let first = setting("SEED", 0).into();
    first..first + u64::from(count * setting("SCALE", 1))
}

/// A seed's program, and the loaders that must get it defended.
fn subject(seed: u64) -> (Subject, &'static [Loader]) {
    let program = generate(seed);
    let mut subject = Subject::new(program.kind, &program.text);
    subject.bounds.depth = setting("DEPTH", 2);
    let loaders = &[Loader::Flag, Loader::Network, Loader::NobodyAllowed];
    (subject, &loaders[..2 + usize::from(program.unprivileged)])
}

/// Tries every seed, and then gives the complaints, shortest first.
fn for_each(
    seeds: Range<u64>,
    mut test: impl FnMut(u64, &mut Subject, &[Loader]) -> Result<(), String>,
) -> Result<(), String> {
    let (mut failed, mut complaints) = (Vec::new(), Vec::new());
    for seed in seeds {
        let (mut subject, loaders) = subject(seed);
        if let Err(complaint) = test(seed, &mut subject, loaders) {
            failed.push(format!(
                "seed {seed}: {}",
                complaint.lines().next().unwrap()
            ));
            complaints.push(format!(
                "seed {seed}: {complaint}\nsource:\n{}",
                subject.text
            ));
        }
    }
    complaints.sort_by_key(String::len);
    if failed.is_empty() {
        return Ok(());
    }
    Err(format!(
        "{}\n\n{}",
        failed.join("\n"),
        complaints.join("\n")
    ))
}

#[derive(Default)]
struct Share {
    hits: usize,
    all: usize,
}

impl Share {
    fn count(&mut self, hit: bool) {
        self.hits += usize::from(hit);
        self.all += 1;
    }

    fn report(&self, what: &str) -> usize {
        let percent = 100 * self.hits / self.all.max(1);
        println!("{what}: {} of {} ({percent}%)", self.hits, self.all);
        percent
    }
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_defended_programs_are_safe_and_give_the_same_results() {
    let (mut hazardous, mut reached) = (Share::default(), Share::default());
    let result = for_each(seeds(40), |seed, subject, loaders| {
        let inputs = subject.inputs(seed, INPUTS);
        let defended = subject.defend(loaders, &inputs)?;
        let code = defended[0]
            .program
            .code
            .iter()
            .zip(defended[0].reached(&inputs));
        code.filter(|(insn, _)| insn.code != 0)
            .for_each(|(_, ran)| reached.count(ran));
        hazardous.count(
            subject
                .load(Loader::Undefended)?
                .fails_without(&[], &inputs),
        );
        Ok(())
    });
    let reached = reached.report("instructions that a real path reached");
    let hazardous = hazardous.report("undefended programs with a violation");
    must(result);
    assert!(reached >= 90 && hazardous >= 75);
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_removed_barriers_are_missed() {
    let mut by_reason = std::collections::BTreeMap::<i16, Share>::new();
    let (mut each, mut all) = (Share::default(), Share::default());
    let result = for_each(seeds(16), |seed, subject, _| {
        let inputs = subject.inputs(seed, 4 * INPUTS);
        let loaded = subject.load(Loader::Network)?;
        loaded.pass(&inputs)?;
        let (positions, reasons): (Vec<_>, Vec<_>) = loaded.barriers().into_iter().unzip();
        for (&at, reason) in positions.iter().zip(reasons) {
            let missed = loaded.fails_without(&[at], &inputs);
            each.count(missed);
            by_reason.entry(reason).or_default().count(missed);
        }
        if !positions.is_empty() {
            all.count(loaded.fails_without(&positions, &inputs));
        }
        Ok(())
    });
    for (reason, share) in by_reason {
        share.report(&format!("barriers of reason {reason:#x} that are missed"));
    }
    let each = each.report("barriers that are missed when removed alone");
    let all = all.report("programs that fail without their barriers");
    must(result);
    // Not all are needed: the verifier trusts no number, even where none can be wrong.
    assert!(each >= 90 && all >= 90);
}

/// Damages one instruction, and keeps the program well formed.
fn mutate(code: &mut [Insn], rng: &mut Rng) {
    // A loop with a damaged count takes a million instructions to refuse, so only offsets change.
    let loops = code
        .iter()
        .any(|insn| matches!(insn.code & 7, 5 | 6) && insn.off < 0);
    loop {
        let insn = &mut code[rng.usize(..code.len())];
        let (class, by_register) = (insn.code & 7, insn.code & 8 != 0);
        let is_branch = matches!(class, 5 | 6) && !matches!(insn.code, 0x05 | 0x85 | 0x95);
        let step = rng.choice([-64, -8, -1, 1, 8, 64]).unwrap();
        match if loops { 2 } else { rng.u8(..5) } {
            0 if is_branch => {
                insn.code = insn.code & 15 | rng.choice([0x10, 0x20, 0x50, 0x60, 0xa0]).unwrap()
            }
            1 if (is_branch || class == 7) && !by_register => insn.imm += i32::from(step),
            2 if matches!(class, 1..=3) => insn.off += step,
            3 if is_branch || matches!(class, 2 | 3) => *insn = Insn::NOTHING,
            4 if class == 1 || class == 7 && by_register => {
                insn.registers = insn.registers & 15 | (rng.u8(..=10) << 4)
            }
            _ => continue,
        }
        return;
    }
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_defences_do_not_change_which_programs_are_valid() {
    let (mut refused, mut modelled) = (Share::default(), Share::default());
    let result = for_each(seeds(16), |seed, subject, loaders| {
        let (valid, mut rng) = (subject.code.clone(), Rng::with_seed(seed));
        for _ in 0..8 {
            subject.code.clone_from(&valid);
            mutate(&mut subject.code, &mut rng);
            let undefended = subject.load(Loader::Undefended);
            refused.count(undefended.is_err());
            // Loaders without CAP_PERFMON have more rules, so they may refuse more.
            for &loader in if undefended.is_ok() {
                &loaders[..1]
            } else {
                loaders
            } {
                match (&undefended, &subject.load(loader)) {
                    (Err(log), Ok(loaded)) => return Err(loaded.blame(format!("loads, but {log}"))),
                    (Ok(_), Err(log)) => {
                        return Err(format!("{log}\nmutant:\n{}", listing(&subject.code)));
                    }
                    (Err(_), Err(_)) => {}
                    (Ok(_), Ok(loaded)) => {
                        // A mutant may read another field of the context.
                        let inputs = subject.inputs(seed, 6);
                        let real = check(
                            &loaded.program,
                            &inputs,
                            Bounds {
                                depth: 0,
                                ..subject.bounds
                            },
                        );
                        let has_model = !matches!(real, Err(Error::Unmodelled { .. }));
                        modelled.count(has_model);
                        if has_model {
                            loaded.pass(&inputs)?;
                        }
                    }
                }
            }
        }
        Ok(())
    });
    let refused = refused.report("mutants that are refused");
    let modelled = modelled.report("mutants that load and have a model");
    must(result);
    assert!(refused >= 25 && modelled >= 90);
}

#[test]
fn the_generator_follows_its_seed() {
    assert_eq!(generate(7).text, generate(7).text);
    assert_ne!(generate(7).text, generate(11).text);
}

/// Runs this binary's matching tests in a guest, with these `NAME=value` settings.
pub fn in_guest(settings: &[&str], filter: &str) {
    let tests = std::env::current_exe().unwrap();
    let limen = tests.ancestors().nth(2).unwrap().join("limen");
    let status = Command::new(&limen)
        .args(["vm", "--timeout", "3600", "--", "env"])
        .args(
            settings
                .iter()
                .map(|setting| format!("LIMEN_CHECKER_{setting}")),
        )
        .arg(&tests)
        .args(["--ignored", "--nocapture", filter])
        .status();
    assert!(must(status.map_err(|error| format!("{}: {error}", limen.display()))).success());
}

#[test]
#[ignore = "takes minutes"]
fn full_many_seeds() {
    in_guest(&["SCALE=20"], "random::guest_");
}

#[test]
#[ignore = "takes minutes"]
fn full_three_guesses_deep() {
    in_guest(
        &["SEED=1000", "SCALE=2", "DEPTH=3"],
        "random::guest_defended_",
    );
}
