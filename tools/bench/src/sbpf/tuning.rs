//! Fresh updates against batched ones, where the best choice shifts.
//!
//! A writer chooses for each block of a stream whether zlib is worth running. The stream turns
//! from a program's bytes to compressed data and back, and no feature tells which it is. The
//! writer learns from the blocks that it deflates, so it also tries every fourth of the others.

use std::ffi::{c_int, c_ulong};
use std::path::Path;
use std::{fs, mem};

use anyhow::{Context, Result, ensure};
use limen_sbpf::{Predictor, Vm};

use crate::Report;
use crate::clock::time;
use crate::report::interleave;

const BLOCK: usize = 4096;
const BLOCKS: u16 = 2048;
const ROUNDS: u64 = 15;
/// How many blocks a phase has.
const PHASE: std::ops::Range<usize> = 64..512;
/// Deflating is right if it saves a tenth.
const MAX_DEFLATED: usize = BLOCK * 9 / 10;
/// What the writer knows: its stream, the size of a block, and zlib's level.
const FEATURES: [u64; 3] = [1, BLOCK as u64, 1];

/// Each variant's name, and how many updates it holds back. The last has no model.
const VARIANTS: [(&str, Option<usize>); 4] = [
    ("fresh", Some(1)),
    ("batched-32", Some(32)),
    ("batched-256", Some(256)),
    ("always", None),
];

type Compress2 = unsafe extern "C" fn(*mut u8, *mut c_ulong, *const u8, c_ulong, c_int) -> c_int;

/// The system's zlib. It is loaded here so that `limen` does not need it to start.
struct Zlib(Compress2, Vec<u8>);

impl Zlib {
    fn load() -> Result<Self> {
        // SAFETY: that is the function's type in <zlib.h>, and the library is never closed.
        unsafe {
            let library = libc::dlopen(c"libz.so.1".as_ptr(), libc::RTLD_NOW);
            ensure!(!library.is_null(), "cannot load libz.so.1");
            let function = libc::dlsym(library, c"compress2".as_ptr());
            let function = mem::transmute::<*mut libc::c_void, Option<Compress2>>(function);
            Ok(Self(function.context("zlib lacks compress2")?, Vec::new()))
        }
    }

    fn deflate(&mut self, data: &[u8]) -> Result<&[u8]> {
        let Self(compress, out) = self;
        out.resize(out.len().max(2 * data.len()), 0);
        let mut len = out.len() as c_ulong;
        // SAFETY: both buffers come with their lengths.
        let status = unsafe {
            compress(
                out.as_mut_ptr(),
                &mut len,
                data.as_ptr(),
                data.len() as c_ulong,
                1,
            )
        };
        ensure!(status == 0, "zlib failed with {status}");
        Ok(&out[..usize::try_from(len)?])
    }
}

/// Blocks, each with its right answer.
fn stream<'a>(sources: &[Vec<(&'a [u8], bool)>; 2], seed: u64) -> Vec<(&'a [u8], bool)> {
    let mut random = fastrand::Rng::with_seed(seed);
    let phases = sources.iter().cycle().flat_map(|blocks| {
        let (start, len) = (random.usize(..blocks.len()), random.usize(PHASE));
        blocks.iter().copied().cycle().skip(start).take(len)
    });
    phases.take(BLOCKS.into()).collect()
}

/// Returns the bytes written, and the number of wrong choices.
fn write(
    zlib: &mut Zlib,
    model: &Predictor,
    batch: Option<usize>,
    stream: &[(&[u8], bool)],
) -> Result<(u32, u32)> {
    let (mut written, mut wrong, mut held) = (0, 0, Vec::new());
    for (index, &(block, right)) in stream.iter().enumerate() {
        let choice = batch.is_none() || model.predict(&FEATURES)? >= 0;
        wrong += u32::from(choice != right);
        let mut len = BLOCK;
        if choice || index % 4 == 0 {
            len = len.min(zlib.deflate(block)?.len());
            held.extend(batch.map(|_| len <= MAX_DEFLATED));
        }
        written += u32::try_from(len)?;
        // A batch too goes through the VM: it differs only in being late.
        if Some(held.len()) == batch {
            for yes in held.drain(..) {
                model.update(&FEATURES, yes)?;
            }
        }
    }
    Ok((written, wrong))
}

pub fn run(report: &mut Report, program: &Path) -> Result<()> {
    let (mut zlib, model) = (Zlib::load()?, Predictor::new(Vm::BuiltIn)?);
    let plain = fs::read(program).with_context(|| format!("cannot read {program:?}"))?;
    let packed = zlib.deflate(&plain)?.to_vec();
    let mut sources = [Vec::new(), Vec::new()];
    for (blocks, data) in sources.iter_mut().zip([&plain, &packed]) {
        for block in data.chunks_exact(BLOCK) {
            blocks.push((block, zlib.deflate(block)?.len() <= MAX_DEFLATED));
        }
    }

    // Each round has a stream of its own, which all variants get.
    let streams: Vec<_> = (0..ROUNDS).map(|seed| stream(&sources, seed)).collect();
    let mut outcomes = VARIANTS.map(|_| Vec::new());
    let blocks = f64::from(BLOCKS);
    let times = interleave(streams.len(), &[0, 1, 2, 3], |&variant: &usize| {
        let outcomes = &mut outcomes[variant];
        model.reset_all()?;
        let took = time(|| {
            let stream = &streams[outcomes.len()];
            outcomes.push(write(&mut zlib, &model, VARIANTS[variant].1, stream)?);
            Ok(())
        });
        Ok(took? / blocks)
    })?;

    for (index, (variant, _)) in VARIANTS.into_iter().enumerate() {
        let (written, wrong): (Vec<_>, Vec<_>) = outcomes[index]
            .iter()
            .map(|&(written, wrong)| {
                (
                    f64::from(written) / blocks,
                    100.0 * f64::from(wrong) / blocks,
                )
            })
            .unzip();
        report.add("tuning-wrong", variant, "% of choices", &wrong);
        report.add("tuning-size", variant, "bytes written a block", &written);
        report.add("tuning-time", variant, "ns a block", &times[index]);
        if index > 0 {
            report.add_ratio(
                "tuning-time",
                (variant, &times[index]),
                ("fresh", &times[0]),
                "ns",
            );
        }
    }
    Ok(())
}
