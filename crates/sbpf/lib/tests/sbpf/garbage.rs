//! A process that writes what it likes into its regions. The guest fails on any kernel report.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::{ptr, slice, thread};

use limen_sbpf::{Kind, Predictor, Program, Region, Ring, Vm};

use crate::support::{case, signed};

/// Maps the region again, without its key, and calls `step` while a thread scribbles on it.
/// `step` returns whether it has seen enough.
fn under_fire(region: &Region, mut step: impl FnMut(&[AtomicU32]) -> bool) {
    let (fd, len) = (region.map().unwrap().as_raw_fd(), region.size());
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the mapping is new, has that length, and stays.
    let words: &[AtomicU32] = unsafe {
        let start = libc::mmap(ptr::null_mut(), len, protection, libc::MAP_SHARED, fd, 0);
        assert_ne!(start, libc::MAP_FAILED);
        slice::from_raw_parts(start.cast(), len / 4)
    };
    static STOP: AtomicBool = AtomicBool::new(false);
    STOP.store(false, Ordering::Relaxed);
    let scribbler = thread::spawn(move || {
        let mut random = fastrand::Rng::with_seed(1);
        while !STOP.load(Ordering::Relaxed) {
            let value = random.u32(..) >> random.u32(..32);
            words[random.usize(..words.len())].store(value, Ordering::Relaxed);
        }
    });
    let enough = (0..1_000_000).any(|steps| step(words) && steps >= 2000);
    STOP.store(true, Ordering::Relaxed);
    scribbler.join().unwrap();
    assert!(enough, "some outcomes never came up");
}

#[test]
#[ignore = "needs the Limen kernel"]
fn guest_garbage_upsets_neither_side() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut ring = Ring::new(Vm::BuiltIn, 1024).unwrap();
    let region = ring.region().clone();
    let take = Program::load(&region, &case("take_one"), 1032).unwrap();
    let (mut taken, mut damaged) = (0, 0);
    under_fire(&region, |words| {
        // Garbage alone would seldom get past the first checks, so often make the head, the
        // tail and the lock look right.
        if random.bool() {
            let tail = random.u32(..1 << 20);
            let head = tail + random.u32(..1100);
            for (word, value) in [(0, head), (1, 0), (16, tail), (17, 0), (18, 0), (19, 0)] {
                words[word].store(value, Ordering::Relaxed);
            }
        }
        if let Err(error) = ring.push(&[0xff; 300][..random.usize(..300)]) {
            assert!(
                matches!(error.kind(), Kind::Full | Kind::Damaged),
                "{error}"
            );
        }
        match i32::try_from(-signed(take.run_in_kernel(&mut [0; 1032]).unwrap())).unwrap() {
            -1 => taken += 1,
            libc::EBADMSG => damaged += 1,
            other => assert!(matches!(other, 0 | libc::EBUSY), "{other}"),
        }
        taken > 50 && damaged > 50
    });

    let model = Predictor::new(Vm::BuiltIn).unwrap();
    let mut wild = 0;
    under_fire(model.region(), |_| {
        let features = [(); 16].map(|()| random.u64(..));
        model.update_in_kernel(&features, random.bool()).unwrap();
        wild += u32::from(model.predict(&features).unwrap().abs() > 16 * 127);
        wild > 50
    });
    model.reset_all().unwrap();
    crate::predictor::follows_a_perceptron(&model, 100);
}
