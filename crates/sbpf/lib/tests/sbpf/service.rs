//! Named models. `examples/sbpf/tests` shares them between processes and users.

use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Barrier;
use std::{fs, ptr, thread};

use limen_sbpf::{Access, Kind, MODEL_FOLDER, Predictor, Program, Vm};

use crate::predictor::follows_a_perceptron;
use crate::support::{case, fails, open, with_only};

/// Runs `test` in a thread that has mounts and a umask of its own, and an empty /run.
fn with_empty_run(test: impl FnOnce() + Send) {
    let isolated = || {
        let (tmpfs, private) = (c"tmpfs".as_ptr(), libc::MS_REC | libc::MS_PRIVATE);
        // SAFETY: the pointers are null or to C strings, and only this thread sees the mounts.
        let failed = unsafe {
            libc::unshare(libc::CLONE_NEWNS) != 0
                || libc::mount(
                    ptr::null(),
                    c"/".as_ptr(),
                    ptr::null(),
                    private,
                    ptr::null(),
                ) != 0
                || libc::mount(tmpfs, c"/run".as_ptr(), tmpfs, 0, ptr::null()) != 0
        };
        (!failed).then(test)
    };
    if thread::scope(|scope| scope.spawn(isolated).join().unwrap()).is_none() {
        limen_test::skip!("this needs CAP_SYS_ADMIN");
    }
}

fn file(name: &str) -> PathBuf {
    Path::new(MODEL_FOLDER).join(name)
}

fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn a_model_outlives_its_users_and_needs_no_capability() {
    need_cap_bpf!();
    with_empty_run(|| {
        drop(Predictor::open_or_create("jit", 0o600).unwrap());
        follows_a_perceptron(&Predictor::open("jit", Access::ReadWrite).unwrap(), 2000);
        let verified = Predictor::new(Vm::BuiltIn).unwrap();
        follows_a_perceptron(&verified, 2000);

        let model = with_only(false, || {
            Predictor::open(file("jit"), Access::ReadWrite).unwrap()
        });
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let features: Vec<_> = (0..random.u8(1..=16)).map(|_| random.u64(..8)).collect();
            let yes = random.bool();
            assert_eq!(model.predict(&features), verified.predict(&features));
            assert_eq!(
                model.update(&features, yes),
                verified.update(&features, yes)
            );
        }
        let in_kernel = model.update_in_kernel(&[1], true);
        fails(in_kernel, Kind::MissingCapability, "CAP_BPF");
        let missing = with_only(false, || Predictor::open_or_create("other", 0o600));
        fails(missing, Kind::MissingCapability, "no model \"other\" yet");
    });
}

#[test]
fn a_reader_sees_updates_and_cannot_make_any() {
    need_cap_bpf!();
    with_empty_run(|| {
        let writer = Predictor::open_or_create("jit", 0o400).unwrap();
        let denied = with_only(true, || Predictor::open("jit", Access::ReadWrite));
        fails(denied, Kind::Os(libc::EACCES), "/run/limen/models/jit");

        for cap_bpf in [false, true] {
            let reader = with_only(cap_bpf, || Predictor::open("jit", Access::Read)).unwrap();
            writer.reset_all().unwrap();
            writer.update(&[1, 2], false).unwrap();
            reader.save("/run/saved").unwrap();
            for attempt in [
                reader.update(&[1, 2], true).map(drop),
                reader.update_in_kernel(&[1, 2], true).map(drop),
                reader.reset(&[1]),
                reader.reset_all(),
                reader.load("/run/saved"),
                reader.publish("mine", 0o600),
                Program::load(reader.region(), &case("learn_no"), 16).map(drop),
            ] {
                fails(attempt, Kind::ReadOnly, "only for reading");
            }
            assert_eq!(reader.predict(&[1, 2]), Ok(-2));
        }
    });
}

#[test]
fn those_who_race_to_create_get_one_model() {
    const RACERS: u8 = 4;
    need_cap_bpf!();
    with_empty_run(|| {
        let start = Barrier::new(RACERS.into());
        thread::scope(|scope| {
            for _ in 0..RACERS {
                scope.spawn(|| {
                    start.wait();
                    let model = Predictor::open_or_create("jit", 0o600).unwrap();
                    model.update(&[1], true).unwrap();
                });
            }
        });
        let model = Predictor::open("jit", Access::Read).unwrap();
        assert_eq!(model.predict(&[1]), Ok(RACERS.into()));
        let mounts = fs::read_to_string("/proc/thread-self/mounts").unwrap();
        let ours = mounts.rsplit(" /run tmpfs").next().unwrap();
        assert_eq!(ours.matches(MODEL_FOLDER).count(), 1, "{mounts}");
        let names = fs::read_dir(MODEL_FOLDER).unwrap();
        let mut names = names.map(|entry| entry.unwrap().file_name());
        assert!(!names.any(|name| name.as_encoded_bytes().starts_with(b"new-")));
    });
}

#[test]
fn the_modes_are_exact_whatever_the_umask() {
    need_cap_bpf!();
    with_empty_run(|| {
        // SAFETY: umask() takes an integer.
        unsafe { libc::umask(0o077) };
        Predictor::open_or_create("jit", 0o664).unwrap();
        Predictor::open_or_create("jit", 0o600).unwrap();
        let modes = [mode("/run/limen"), mode(MODEL_FOLDER), mode(file("jit"))];
        assert_eq!(modes, [0o755, 0o755, 0o664]);
    });
}

#[test]
fn a_folder_that_others_can_write_is_not_trusted() {
    need_cap_bpf!();
    with_empty_run(|| {
        Predictor::open_or_create("jit", 0o600).unwrap();
        assert_eq!(mode("/run/limen/models.lock"), 0o600);
        fs::set_permissions(MODEL_FOLDER, fs::Permissions::from_mode(0o1777)).unwrap();
        fails(
            Predictor::open_or_create("jit", 0o600),
            Kind::Invalid,
            "only root",
        );
    });
}

#[test]
fn a_frozen_model_says_so_and_can_be_saved() {
    const MAP_FREEZE: u32 = 22;
    need_cap_bpf!();
    with_empty_run(|| {
        let model = Predictor::open_or_create("jit", 0o600).unwrap();
        model.update(&[1], false).unwrap();
        let map = model.region().map().unwrap().try_clone_to_owned().unwrap();
        drop(model);
        // SAFETY: the command takes only a descriptor.
        unsafe { limen_bpf::bpf(MAP_FREEZE, &mut map.as_raw_fd()) }.unwrap();
        fails(
            Predictor::open("jit", Access::ReadWrite),
            Kind::Os(libc::EPERM),
            "frozen",
        );
        let reader = Predictor::open("jit", Access::Read).unwrap();
        assert_eq!(reader.predict(&[1]), Ok(-1));
        reader.save("/run/saved").unwrap();
    });
}

#[test]
fn an_unlinked_model_stays_with_those_who_have_it() {
    need_cap_bpf!();
    with_empty_run(|| {
        let old = Predictor::open_or_create("jit", 0o600).unwrap();
        old.update(&[1], false).unwrap();
        Predictor::unlink("jit").unwrap();
        let gone = Kind::Os(libc::ENOENT);
        fails(Predictor::open("jit", Access::Read), gone, "jit");
        fails(Predictor::unlink("jit"), gone, "jit");

        let new = Predictor::open_or_create("jit", 0o600).unwrap();
        fails(old.publish("jit", 0o600), Kind::Os(libc::EEXIST), "jit");
        assert_eq!([old.predict(&[1]), new.predict(&[1])], [Ok(-1), Ok(0)]);
    });
}

#[test]
fn what_is_no_model_is_refused_and_left_alone() {
    need_cap_bpf!();
    with_empty_run(|| {
        let model = Predictor::open_or_create("jit", 0o600).unwrap();
        for (name, words) in [
            ("", "lacks a file's name"),
            ("/run/", "lacks a file's name"),
            ("a.b", "no dot"),
            ("..", "no dot"),
            ("a\0b", "NUL"),
        ] {
            fails(Predictor::open(name, Access::Read), Kind::Invalid, words);
            fails(model.publish(name, 0o600), Kind::Invalid, words);
            fails(Predictor::unlink(name), Kind::Invalid, words);
        }
        fails(model.publish("x", 0o4600), Kind::Invalid, "not 4600");

        let elsewhere = "not on a BPF file system";
        model.save("/run/saved").unwrap();
        fails(
            Predictor::open("/run/saved", Access::Read),
            Kind::Invalid,
            elsewhere,
        );
        fails(Predictor::unlink("/run/saved"), Kind::Invalid, elsewhere);
        fails(model.publish("/run/new", 0o600), Kind::Invalid, elsewhere);
        symlink("nowhere", file("link")).unwrap();
        fails(
            Predictor::open_or_create("link", 0o600),
            Kind::Os(libc::ENOENT),
            "link",
        );

        // A region of a model's size, which is not one.
        let other = open("learn_no", model.region().size(), 16).unwrap();
        let fd = other.region().map().unwrap().as_raw_fd().unsigned_abs();
        let mut attr = [limen_bpf::address(c"/run/limen/models/other"), fd.into()];
        // SAFETY: the one pointer is to a C string.
        unsafe { limen_bpf::bpf(limen_bpf::command::OBJ_PIN, &mut attr) }.unwrap();
        fails(
            Predictor::open("other", Access::Read),
            Kind::Damaged,
            "not a model",
        );
        fails(Predictor::unlink("other"), Kind::Damaged, "not a model");
        assert!(file("other").exists() && Path::new("/run/saved").exists());
    });
}
