//! A round of work for each part. An error is a refusal, and a panic a wrong result.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{mem, thread};

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use limen_anycall::{Batch, Engine, Event, Step, Target, Walker};
use limen_sbpf::{Code, Insn, Layout, Predictor, Program, Slots, Vm};

type Round = fn(&mut Rng) -> Result<()>;

pub const PARTS: [(&str, Round); 5] = [
    ("anycall", anycall),
    ("verifence", verifence),
    ("sbpf", sbpf),
    ("safefetch", safefetch),
    ("libos", libos),
];

/// Does rounds until it is killed, and writes a byte for each.
pub fn work(part: &str, seed: u64, has_failures: bool) -> Result<()> {
    let Some((_, round)) = PARTS.iter().find(|(name, _)| *name == part) else {
        bail!("there is no part {part}");
    };
    if has_failures {
        crate::kernel::inject_failures()?;
    }
    let mut random = Rng::with_seed(seed);
    loop {
        round(&mut random)?;
        io::stdout().write_all(b"\n")?;
    }
}

fn random_bytes(random: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    random.fill(&mut bytes);
    bytes
}

const FILES: usize = 100;

fn file(index: usize) -> (String, Vec<u8>) {
    let contents = random_bytes(&mut Rng::with_seed(index as u64), index * 7);
    (format!("tree/{}/{index}", index % 5), contents)
}

pub fn create_tree() -> io::Result<()> {
    (0..5).try_for_each(|folder| fs::create_dir_all(format!("tree/{folder}")))?;
    (0..FILES)
        .map(file)
        .try_for_each(|(path, contents)| fs::write(path, contents))
}

/// Reads files by a vector call, and adds up their sizes by a walk, both in the kernel.
fn anycall(random: &mut Rng) -> Result<()> {
    let files: Vec<_> = (0..70).map(|_| file(random.usize(..FILES))).collect();
    let paths = files.iter().map(|(path, _)| CString::new(&path[..]));
    let paths = paths.collect::<Result<Vec<_>, _>>()?;
    let targets: Vec<_> = paths.iter().map(|path| Target::new(path)).collect();
    let mut buffers = vec![[0; 1024]; files.len()];
    let results =
        Batch::new(Engine::Kernel)?.read(&targets, 0, 0, buffers.iter_mut().map(|it| &mut it[..]));
    for ((result, buffer), (path, contents)) in results.into_iter().zip(buffers).zip(files) {
        assert!(buffer[..result?] == contents, "{path} reads wrongly");
    }

    let (mut bytes, mut failed) = (0, false);
    let walker = Walker::new().engine(Engine::Kernel).stat(true);
    walker.walk("tree", |event| {
        match event {
            Event::Other(entry) => bytes += entry.stat.map_or(0, |stat| stat.st_size),
            Event::Failed(..) => failed = true,
            _ => {}
        }
        Step::Continue
    })?;
    ensure!(!failed, "the walk missed a file");
    assert_eq!(
        usize::try_from(bytes)?,
        (0..FILES).map(|index| index * 7).sum::<usize>()
    );
    Ok(())
}

/// Loads a new program that indexes its stack with its input, which 7.3's own defences refuse.
fn verifence(random: &mut Rng) -> Result<()> {
    const STORE: u8 = 0x7a;
    const LOAD: u8 = 0x79;
    let table = [(); 8].map(|()| random.i32(0..));
    let limit = random.i32(1..8);
    let fill = (0..)
        .zip(table)
        .map(|(at, value)| Insn::new(STORE, 10, 0, 8 * at - 64, value));
    let look_up = [
        Insn::new(0xb7, 0, 0, 0, 0),     // r0 = 0
        Insn::new(LOAD, 3, 2, 0, 0),     // r3 = *io
        Insn::new(0x25, 3, 0, 5, limit), // if r3 > limit goto out
        Insn::new(0x67, 3, 0, 0, 3),     // r3 <<= 3
        Insn::new(0xbf, 4, 10, 0, 0),    // r4 = r10
        Insn::new(0x07, 4, 0, 0, -64),   // r4 -= 64
        Insn::new(0x0f, 4, 3, 0, 0),     // r4 += r3
        Insn::new(LOAD, 0, 4, 0, 0),     // r0 = *r4
        Insn::new(Insn::EXIT, 0, 0, 0, 0),
    ];
    let code = Code::from(fill.chain(look_up).collect::<Vec<_>>());
    let program = Program::open(Vm::BuiltIn, Layout::Bytes(8), &code, 8)?;
    for index in 0..10_i32 {
        let expected = if index > limit {
            0
        } else {
            table[usize::try_from(index)?]
        };
        let found = program.run_in_kernel(&mut i64::from(index).to_ne_bytes())?;
        assert_eq!(found, u64::try_from(expected)?);
    }
    Ok(())
}

/// Trains one blessed model in the kernel and another in the VM, and calls statfs through slots.
fn sbpf(random: &mut Rng) -> Result<()> {
    let library = Path::new("/liblimen_sbpf_vm.so");
    let (kernels, own) = (
        Predictor::new(Vm::Blessed(library))?,
        Predictor::new(Vm::BuiltIn)?,
    );
    for _ in 0..50 {
        let (features, answer) = ([(); 4].map(|()| random.u64(..4)), random.bool());
        kernels.update_in_kernel(&features, answer)?;
        own.update(&features, answer)?;
        assert_eq!(kernels.predict(&features)?, own.predict(&features)?);
    }
    let slots = Slots::new(library, 1)?;
    for (path, magic) in [
        ("/proc", libc::PROC_SUPER_MAGIC),
        ("tree/3", libc::TMPFS_MAGIC),
    ] {
        // SAFETY: it is all integers.
        let mut result = unsafe { mem::zeroed() };
        slots.statfs(path.as_ref(), &mut result)?;
        assert_eq!(result.f_type, magic);
    }
    Ok(())
}

/// Has the test driver fetch a buffer twice in one call, while a thread changes it in between.
fn safefetch(random: &mut Rng) -> Result<()> {
    // From security/safefetch/tests/test_safefetch.h.
    const COPY: u64 = 3;
    const SLEEP: u64 = 21;
    const RUN_THREE: libc::c_ulong = 0x5f00_0003;
    static BUFFER: [AtomicU32; 4096] = [const { AtomicU32::new(0) }; 4096];
    static CHANGES: AtomicU32 = AtomicU32::new(0);
    static RACER: std::sync::OnceLock<io::Result<()>> = std::sync::OnceLock::new();

    let race = || loop {
        let next = CHANGES.load(Relaxed).wrapping_add(1);
        BUFFER.iter().for_each(|word| word.store(next, Relaxed));
        CHANGES.store(next, Relaxed);
        thread::sleep(Duration::from_millis(5));
    };
    let racer = RACER.get_or_init(|| thread::Builder::new().spawn(race).map(drop));
    ensure!(racer.is_ok(), "cannot start a thread");
    let driver = File::open("/dev/test_safefetch")?;
    for _ in 0..10 {
        let len = random.usize(4..=size_of_val(&BUFFER));
        let (mut first, mut second) = (vec![0_u8; len], vec![1_u8; len]);
        let copy = |to: &mut [u8]| {
            let (from, to) = (BUFFER.as_ptr() as u64, to.as_mut_ptr() as u64);
            [COPY | ((len as u64) << 32), from, to, 0]
        };
        let wait = [SLEEP, CHANGES.as_ptr() as u64, 0, 0];
        let mut steps = [copy(&mut first), wait, copy(&mut second)];
        // SAFETY: these are three `struct sf_step`, whose buffers have the sizes that they state.
        let status = unsafe { libc::ioctl(driver.as_raw_fd(), RUN_THREE, &raw mut steps) };
        ensure!(status == 0, io::Error::last_os_error());
        ensure!(
            steps.iter().all(|step| step[3] == 0),
            "a step failed: {steps:x?}"
        );
        assert!(first == second, "two fetches of {len} bytes differ");
    }
    Ok(())
}

/// Sends random bytes over several connections at once, so that the delegate has batches.
fn libos(random: &mut Rng) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let connect = |_| {
        Ok((
            TcpStream::connect(listener.local_addr()?)?,
            listener.accept()?.0,
        ))
    };
    let mut pairs = (0..16).map(connect).collect::<io::Result<Vec<_>>>()?;
    for _ in 0..4 {
        let mut sent = Vec::new();
        for (from, _) in &mut pairs {
            let len = random.usize(1..2048);
            sent.push(random_bytes(random, len));
            from.write_all(&sent[sent.len() - 1])?;
        }
        for ((_, to), sent) in pairs.iter_mut().zip(sent) {
            let mut received = vec![0; sent.len()];
            to.read_exact(&mut received)?;
            assert!(received == sent, "a connection changed its bytes");
        }
    }
    Ok(())
}
