//! The prediction service, with a plain perceptron as its oracle.

use std::collections::HashMap;
use std::{fs, thread};

use limen_sbpf::{Kind, Predictor, Program, Vm};

use crate::support::{case, fails, signed, with_only};

fn new() -> Predictor {
    Predictor::new(Vm::BuiltIn).unwrap()
}

fn cells(features: &[u64]) -> impl Iterator<Item = (usize, u64)> {
    let hash = |feature: &u64| feature.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54;
    features.iter().map(hash).enumerate()
}

pub fn follows_a_perceptron(model: &Predictor, steps: u32) {
    let (mut weights, mut random) = (HashMap::new(), fastrand::Rng::with_seed(6));
    for _ in 0..steps {
        let count = random.i64(1..=16);
        let features: Vec<_> = (0..count)
            .map(|_| random.u64(..4) << random.u8(..3))
            .collect();
        let score: i64 = cells(&features).filter_map(|cell| weights.get(&cell)).sum();
        assert_eq!(model.predict(&features), Ok(score));

        if random.u16(..2000) == 0 {
            model.reset(&features).unwrap();
            weights.extend(cells(&features).map(|cell| (cell, 0)));
            continue;
        }
        let yes = features[0] % 3 == 0 || random.u8(..8) == 0;
        let step = if yes { 1 } else { -1 };
        let learns = score * step <= 2 * count + 14;
        let update = [Predictor::update, Predictor::update_in_kernel][random.usize(..2)];
        assert_eq!(update(model, &features, yes), Ok(learns));
        for cell in cells(&features).filter(|_| learns) {
            let weight = weights.entry(cell).or_insert(0);
            *weight = i64::clamp(*weight + step, -127, 127);
        }
    }
}

#[test]
fn it_learns_as_a_perceptron_does_with_only_cap_bpf() {
    need_cap_bpf!();
    with_only(true, || follows_a_perceptron(&new(), 30_000));
}

#[test]
fn weights_saturate() {
    need_cap_bpf!();
    let model = new();
    // A second weight this far down keeps the model wrong, so the first goes on rising.
    let mut weights = model.region().snapshot().unwrap();
    weights[4096..][..4].copy_from_slice(&(-1000_i32).to_ne_bytes());
    model.region().restore(&weights).unwrap();
    for _ in 0..200 {
        assert_eq!(model.update(&[1, 0], true), Ok(true));
    }
    assert_eq!(model.predict(&[1]), Ok(127));
}

#[test]
fn a_kernel_program_shares_the_model() {
    need_cap_bpf!();
    let model = new();
    let learner = Program::load(model.region(), &case("learn_no"), 16).unwrap();
    let mut io = [5_u64, 6].map(u64::to_ne_bytes).concat();
    assert_eq!(signed(learner.run_in_kernel(&mut io).unwrap()), -2);
    assert_eq!(model.predict(&[5, 6]), Ok(-2));
    model.update(&[5, 6], false).unwrap();
    assert_eq!(signed(learner.run_in_kernel(&mut io).unwrap()), -6);
    model.reset_all().unwrap();
    assert_eq!(model.predict(&[5, 6]), Ok(0));
}

#[test]
fn concurrent_updates_lose_no_step() {
    need_cap_bpf!();
    let (model, features) = (new(), [1, 2, 3, 4]);
    let steps = |thread: u64| {
        let mut random = fastrand::Rng::with_seed(thread);
        let update = [Predictor::update, Predictor::update_in_kernel][usize::from(thread == 0)];
        let step = |_| {
            let yes = random.bool();
            i64::from(update(&model, &features, yes).unwrap()) * if yes { 1 } else { -1 }
        };
        (0..if thread == 0 { 100_000 } else { 1_000_000 })
            .map(step)
            .sum::<i64>()
    };
    let total: i64 = thread::scope(|scope| {
        let threads = [0, 1, 2].map(|thread| scope.spawn(move || steps(thread)));
        threads.map(|thread| thread.join().unwrap()).iter().sum()
    });
    for count in 1..=4 {
        assert_eq!(
            model.predict(&features[..count]),
            Ok(total * i64::try_from(count).unwrap())
        );
    }
}

#[test]
fn a_model_is_saved_and_a_bad_file_changes_nothing() {
    need_cap_bpf!();
    let (dir, model, other) = (tempfile::tempdir().unwrap(), new(), new());
    let file = dir.path().join("model");
    follows_a_perceptron(&model, 500);
    model.save(&file).unwrap();
    other.load(&file).unwrap();
    let weights = model.region().snapshot().unwrap();
    assert!(other.region().snapshot().unwrap() == weights);

    let good = fs::read(&file).unwrap();
    let flipped = |at: usize| {
        let mut bytes = good.clone();
        bytes[at] ^= 3;
        bytes
    };
    for (bytes, words) in [
        (vec![], "not a saved model"),
        (flipped(0), "not a saved model"),
        (flipped(8), "has version 2"),
        (flipped(5000), "checksum"),
        (good[..100].to_vec(), "length"),
        ([&good[..], b"\n"].concat(), "length"),
    ] {
        fs::write(&file, bytes).unwrap();
        fails(other.load(&file), Kind::Damaged, words);
    }
    fails(
        other.load(dir.path().join("none")),
        Kind::Os(libc::ENOENT),
        "none",
    );
    fails(
        other.save(dir.path().join("none/model")),
        Kind::Os(libc::ENOENT),
        "none",
    );
    fails(
        other.save(dir.path()),
        Kind::Os(libc::EIO),
        "not a regular file",
    );
    fails(other.predict(&[]), Kind::Invalid, "not 0");
    fails(other.update(&[0; 17], true), Kind::Invalid, "not 17");
    assert!(other.region().snapshot().unwrap() == weights);
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}
