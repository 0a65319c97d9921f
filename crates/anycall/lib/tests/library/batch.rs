//! Vector calls give each item what the plain call would.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, IntoRawFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use limen_anycall::{Batch, Engine, Target};
use rustix::fs::{Advice, AtFlags, FileType, Mode, OFlags, fadvise, mknodat, openat, statat};
use rustix::process::{Pid, WaitOptions, waitpid};
use tempfile::TempDir;

use crate::support::{files, under_signals};

on_every_engine!(
    every_length,
    cold_files,
    creating,
    bad_arguments,
    fifo_keeps_its_data,
    other_threads_and_processes,
    signals,
    costs,
);

fn errno<T>(result: Result<T, impl Into<io::Error>>) -> Result<T, i32> {
    result.map_err(|error| error.into().raw_os_error().unwrap())
}

fn read(
    batch: &mut Batch,
    targets: &[Target],
    offset: u64,
    size: usize,
) -> Vec<Result<Vec<u8>, i32>> {
    let mut buffers = vec![vec![0; size]; targets.len()];
    let counts = batch.read(
        targets,
        0,
        offset,
        buffers.iter_mut().map(Vec::as_mut_slice),
    );
    let results = counts.into_iter().zip(buffers);
    results
        .map(|(count, buffer)| Ok(buffer[..errno(count)?].to_vec()))
        .collect()
}

/// Good and bad paths in a random order.
struct Mix {
    _dir: TempDir,
    folder: File,
    paths: Vec<CString>,
}

impl Mix {
    fn new(count: usize) -> Self {
        let dir = files(["a", "longer than the buffer", "sub/file"]);
        let folder = File::open(dir.path()).unwrap();
        symlink("sub/file", dir.path().join("link")).unwrap();
        symlink("loop", dir.path().join("loop")).unwrap();
        mknodat(&folder, "fifo", FileType::Fifo, Mode::RWXU, 0).unwrap();
        let (long_name, long_path) = ("x".repeat(256), "./".repeat(2048));
        let names = [
            "a",
            "longer than the buffer",
            "sub/file",
            "link",
            "sub",
            "fifo",
            "/dev/null",
            "loop",
            "missing",
            "a/b",
            "",
            &long_name,
            &long_path,
        ];
        let mut rng = fastrand::Rng::with_seed(count as u64);
        let paths = (0..count).map(|_| CString::new(rng.choice(names).unwrap()).unwrap());
        Self {
            _dir: dir,
            folder,
            paths: paths.collect(),
        }
    }

    fn check(&self, batch: &mut Batch) {
        let (folder, paths) = (self.folder.as_fd(), &self.paths);
        let targets: Vec<_> = paths.iter().map(|path| Target::at(folder, path)).collect();
        let open = |path| openat(folder, path, OFlags::NONBLOCK, Mode::empty());

        for flags in [AtFlags::empty(), AtFlags::SYMLINK_NOFOLLOW] {
            let got = batch
                .stat(&targets, flags.bits().try_into().unwrap())
                .into_iter();
            let got =
                got.map(|stat| errno(stat).map(|s| (s.st_dev, s.st_ino, s.st_mode, s.st_size)));
            let plain = paths.iter().map(|path| statat(folder, path, flags));
            let plain =
                plain.map(|stat| errno(stat).map(|s| (s.st_dev, s.st_ino, s.st_mode, s.st_size)));
            assert_eq!(got.collect::<Vec<_>>(), plain.collect::<Vec<_>>());
        }

        let plain = paths.iter().map(|path| {
            let mut buffer = [0; 12];
            let count = errno(rustix::io::pread(errno(open(path))?, &mut buffer[..], 2))?;
            Ok(buffer[..count].to_vec())
        });
        assert_eq!(read(batch, &targets, 2, 12), plain.collect::<Vec<_>>());

        let fds = batch.open(&targets, libc::O_NONBLOCK | libc::O_CLOEXEC, 0);
        assert_eq!(fds.len(), paths.len());
        let inode = |fd: &_| rustix::fs::fstat(fd).unwrap().st_ino;
        let mut opened = Vec::new();
        for (fd, path) in fds.into_iter().map(errno).zip(paths) {
            assert_eq!(
                fd.as_ref().map(inode),
                errno(open(path)).as_ref().map(inode)
            );
            opened.extend(fd);
        }
        let expected = vec![Ok(()); opened.len()];
        assert_eq!(
            batch
                .close(opened)
                .into_iter()
                .map(errno)
                .collect::<Vec<_>>(),
            expected
        );
    }
}

/// Around a page of items and a ring of them, in one batch that grows and shrinks.
fn every_length(engine: Engine) {
    let mut batch = Batch::new(engine).unwrap();
    for count in [0, 1, 63, 64, 65, 128, 129, 1300, 2] {
        Mix::new(count).check(&mut batch);
    }
}

fn cold_files(engine: Engine) {
    // /tmp may be a tmpfs, which is never cold, and a guest has nothing else to write to.
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).or_else(|_| tempfile::tempdir());
    let (dir, mut rng) = (dir.unwrap(), fastrand::Rng::with_seed(1));
    let bytes: Vec<_> = (0..1 << 20).map(|_| rng.u8(..)).collect();
    fs::write(dir.path().join("file"), &bytes).unwrap();
    let (folder, file) = (
        File::open(dir.path()).unwrap(),
        File::open(dir.path().join("file")).unwrap(),
    );
    file.sync_all().unwrap();

    let mut batch = Batch::new(engine).unwrap();
    for cold_from in [1 << 19, 0] {
        fadvise(&file, cold_from, None, Advice::DontNeed).unwrap();
        let got = read(
            &mut batch,
            &[Target::at(folder.as_fd(), c"file")],
            1,
            bytes.len(),
        );
        assert!(got == [Ok(bytes[1..].to_vec())]);
    }
}

fn creating(engine: Engine) {
    let dir = files(["old"]);
    let folder = File::open(dir.path()).unwrap();
    let targets = [c"old", c"new"].map(|path| Target::at(folder.as_fd(), path));
    let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL;
    let mut fds = Batch::new(engine).unwrap().open(&targets, flags, 0o500);
    let new = File::from(fds.pop().unwrap().unwrap());
    assert_eq!(new.metadata().unwrap().mode(), libc::S_IFREG | 0o500);
    assert!(rustix::io::fcntl_getfd(&new).unwrap().is_empty());
    assert_eq!(errno(fds.remove(0)).err(), Some(libc::EEXIST));
}

fn bad_arguments(engine: Engine) {
    let mut batch = Batch::new(engine).unwrap();
    let nowhere = [Target::at_raw(-1, c"a")];
    assert_eq!(read(&mut batch, &nowhere, 0, 1), [Err(libc::EBADF)]);
    let dir = files(["a"]);
    let folder = File::open(dir.path()).unwrap();
    let file = [Target::at(folder.as_fd(), c"a")];
    assert_eq!(
        errno(batch.stat(&file, 1).remove(0)).err(),
        Some(libc::EINVAL)
    );
    assert_eq!(read(&mut batch, &file, 0, 0), [Ok(vec![])]);
    for offset in [u64::MAX, i64::MAX.unsigned_abs()] {
        assert_eq!(read(&mut batch, &file, offset, 1), [Err(libc::EINVAL)]);
    }

    let fd = folder.into_raw_fd();
    // SAFETY: the descriptor is ours, and no other test runs that could open it anew.
    let results = unsafe { batch.close_raw(&[-1, fd, fd]) };
    let results: Vec<_> = results.into_iter().map(errno).collect();
    assert_eq!(results, [Err(libc::EBADF), Ok(()), Err(libc::EBADF)]);
}

fn fifo_keeps_its_data(engine: Engine) {
    let dir = files([""; 0]);
    let folder = File::open(dir.path()).unwrap();
    mknodat(&folder, "fifo", FileType::Fifo, Mode::RWXU, 0).unwrap();
    let flags = OFlags::RDWR | OFlags::NONBLOCK;
    let mut fifo = File::from(openat(&folder, "fifo", flags, Mode::empty()).unwrap());
    fifo.write_all(b"data").unwrap();

    let targets = [Target::at_raw(folder.as_raw_fd(), c"fifo")];
    assert_eq!(
        read(&mut Batch::new(engine).unwrap(), &targets, 0, 4),
        [Err(libc::ESPIPE)]
    );
    assert_eq!(fifo.read(&mut [0; 8]).unwrap(), 4);
}

fn other_threads_and_processes(engine: Engine) {
    let (mix, mut batch) = (Mix::new(200), Batch::new(engine).unwrap());
    mix.check(&mut batch);
    thread::scope(|scope| scope.spawn(|| mix.check(&mut batch)).join().unwrap());
    mix.check(&mut batch);

    // SAFETY: the child takes no lock but malloc's, which libc hands over at a fork.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        let failed = catch_unwind(AssertUnwindSafe(|| mix.check(&mut batch))).is_err();
        // SAFETY: this ends the child without running its parent's destructors.
        unsafe { libc::_exit(failed.into()) }
    };
    mix.check(&mut batch);
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    mix.check(&mut batch);
}

fn signals(engine: Engine) {
    let (mix, mut batch) = (Mix::new(700), Batch::new(engine).unwrap());
    under_signals(|| (0..3).for_each(|_| mix.check(&mut batch)));
}

fn costs(engine: Engine) {
    let mut batch = Batch::new(engine).unwrap();
    let results = read(&mut batch, &[Target::new(c"/dev/zero"); 1000], 0, 1);
    assert!(results.iter().all(|result| *result == Ok(vec![0])));
    let stats = batch.stats();
    assert_eq!(stats.syscalls, 3000);
    assert!(engine == Engine::Auto || stats.engine() == engine);
    match engine {
        Engine::Native => assert_eq!(stats.crossings, 3000),
        Engine::Kernel => assert_eq!(stats.crossings, 1),
        Engine::Uring => assert!(stats.crossings < 100, "{stats:?}"),
        Engine::Auto => {}
    }
}

#[test]
fn io_uring_ends_with_a_later_seccomp_filter() {
    let engines = || Vec::from_iter(limen_test::has_uring().then_some(Engine::Uring));
    crate::support::run_alone(engines, under_a_later_filter);
}

fn under_a_later_filter(engine: Engine) {
    let check = move || {
        let mut batch = Batch::new(engine).unwrap();
        limen_test::seccomp::Filter::killing(&[]).install().unwrap();
        Mix::new(50).check(&mut batch);
        assert_eq!(batch.stats().engine(), Engine::Native);
    };
    thread::spawn(check).join().unwrap();
}
