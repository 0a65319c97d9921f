//! What the tests share.

use std::os::fd::RawFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{fs, ptr, thread};

use limen_anycall::{Engine, built_in_routines};
use tempfile::TempDir;

pub fn host_engines() -> Vec<Engine> {
    let mut engines = vec![Engine::Native, Engine::Auto];
    if limen_test::has_uring() {
        engines.push(Engine::Uring);
    }
    engines
}

/// The process's descriptors, apart from io_uring's rings unless `rings` is set.
pub fn descriptors(rings: bool) -> Vec<RawFd> {
    let is_open = |fd: &RawFd| {
        let target = fs::read_link(format!("/proc/self/fd/{fd}"));
        target.is_ok_and(|target| rings || target != Path::new("anon_inode:[io_uring]"))
    };
    (0..64).filter(is_open).collect()
}

/// Runs a check with no other beside it, and fails if it leaks a descriptor.
/// Finding the engines opens files, so that waits for its turn too.
pub fn run_alone(engines: fn() -> Vec<Engine>, check: fn(Engine)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    // A routine keeps its descriptor for good.
    for routine in built_in_routines() {
        routine.engine();
    }

    for engine in engines() {
        println!("engine {engine}");
        let before = descriptors(true);
        check(engine);
        assert_eq!(descriptors(true), before);
    }
}

/// A temporary folder with these files, each of which holds its own path.
pub fn files<S: AsRef<str>>(paths: impl IntoIterator<Item = S>) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    for name in paths {
        let path = dir.path().join(name.as_ref());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, name.as_ref()).unwrap();
    }
    dir
}

/// Does the work while another thread keeps sending this one a signal with a handler.
pub fn under_signals<T>(work: impl FnOnce() -> T) -> T {
    struct SetOnDrop<'a>(&'a AtomicBool);
    impl Drop for SetOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    extern "C" fn handler(_: i32) {}

    // SAFETY: all zeros are a valid sigaction, one without SA_RESTART; the handler is empty.
    let target = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handler as extern "C" fn(i32) as usize;
        assert_eq!(
            libc::sigaction(libc::SIGUSR1, &raw const action, ptr::null_mut()),
            0
        );
        libc::pthread_self()
    };
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            // A slow kernel may get nothing done between two signals, so they have to end.
            for _ in (0..1000).take_while(|_| !done.load(Ordering::Relaxed)) {
                // SAFETY: the target thread outlives the scope.
                unsafe { libc::pthread_kill(target, libc::SIGUSR1) };
                thread::sleep(Duration::from_micros(100));
            }
        });
        let _stop = SetOnDrop(&done);
        work()
    })
}
