//! What the tests share.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs, thread};

use limen_sbpf::{Code, Error, Kind, LIBRARY_NAME, Layout, Program, Result, Vm, signing};

pub const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/cases.bpf.o"));

const CAP_BPF: u32 = 39;

macro_rules! need_cap_bpf {
    () => {
        match limen_sbpf::Protections::here() {
            Err(why) if why.kind() == limen_sbpf::Kind::MissingCapability => {
                limen_test::skip!("{why}");
            }
            other => drop(other.unwrap()),
        }
    };
}

/// A function of `cases.bpf.c`.
pub fn case(name: &str) -> Code {
    Code::from_elf(OBJECT, name).unwrap()
}

pub fn open(name: &str, size: usize, io_size: usize) -> Result<Program> {
    Program::open(Vm::BuiltIn, Layout::Bytes(size), &case(name), io_size)
}

/// Checks the kind of an error, and that its message has `words`.
#[track_caller]
pub fn fails<T>(result: Result<T>, kind: Kind, words: &str) -> Error {
    let error = result.err().expect("it succeeded");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
    error
}

pub fn signed(result: u64) -> i64 {
    i64::from_ne_bytes(result.to_ne_bytes())
}

/// Runs `work` in a thread that has `CAP_BPF` or not, and no other capability.
pub fn with_only<T: Send>(cap_bpf: bool, work: impl FnOnce() -> T + Send) -> T {
    let limited = || {
        let high = u32::from(cap_bpf) << (CAP_BPF - 32);
        let (header, sets) = ([0x2008_0522_u32, 0], [0, 0, 0, high, high, 0]);
        // SAFETY: these are version 3's header and its two sets.
        let status = unsafe { libc::syscall(libc::SYS_capset, &header, &sets) };
        assert_eq!(status, 0);
        work()
    };
    thread::scope(|scope| scope.spawn(limited).join().unwrap())
}

/// In a guest: a folder with `key.pem`, which the kernel trusts, and the library that it signed.
static SIGNED: LazyLock<PathBuf> = LazyLock::new(|| {
    assert!(
        env::var_os("LIMEN_VM").is_some(),
        "this adds a key to the kernel"
    );
    let dir = tempfile::tempdir().unwrap().keep();
    let built = env::current_exe().unwrap().with_file_name(LIBRARY_NAME);
    fs::copy(built, dir.join(LIBRARY_NAME)).unwrap();
    signing::generate_key(&dir.join("key.pem")).unwrap();

    // As a careless editor would leave it.
    let pem = fs::read_to_string(dir.join("key.pem")).unwrap();
    fs::write(
        dir.join("key.pem"),
        format!("\u{feff}{}", pem.replace('\n', " \r\n ")),
    )
    .unwrap();
    signing::sign(&dir.join(LIBRARY_NAME), &dir.join("key.pem")).unwrap();
    signing::trust(&dir.join("key.pem")).unwrap();
    dir
});

pub fn library() -> PathBuf {
    SIGNED.join(LIBRARY_NAME)
}

pub fn key() -> PathBuf {
    SIGNED.join("key.pem")
}
