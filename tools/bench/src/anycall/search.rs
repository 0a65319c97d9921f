//! The paper's section 5.3: test the files of a list for a magic value.
//!
//! Each variant reads the list from a file and writes each match with one call. Listing
//! the tree is not measured here; [`walks`] has that.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;

use anyhow::{Result, ensure};
use limen_anycall::{Engine, Routine, Stats, Step, Walker, routine};
use rustix::fs::{CWD, Mode, OFlags, SeekFrom};

use super::linked::{self, Linked};
use super::{MAGIC, add_barriers, add_load, call, tree};
use crate::Report;
use crate::clock::{Clock, time};
use crate::report::{interleave, paired};

const MAX_CHUNK: usize = 4096;
/// The paper's best for its AnyCall variant, and the most that it could verify.
const PAPERS_CHUNK: usize = 512;
const CHUNKS: [usize; 7] = [1, 4, 16, 64, 256, 1024, MAX_CHUNK];
/// The sweep over chunk sizes takes every so many files.
const SWEEP_STRIDE: usize = 8;
/// open, lseek, read, close
const CALLS_A_FILE: f64 = 4.0;

/// `struct chunk` of `routines/search.c`.
#[repr(C, align(4096))]
struct Chunk {
    magic: [u8; 16],
    probe: [u8; 16],
    magic_size: usize,
    offset: i64,
    starts: [u32; MAX_CHUNK + 1],
}

#[derive(Clone, Copy)]
enum Variant {
    Libc,
    Sys,
    /// The routine, with this many paths at a time. Its twin is the paper's sys-burst.
    Routine(Engine, usize),
    Linked,
}

pub fn search_routine() -> &'static Routine {
    routine!(bench_search)
}

fn has_magic_by_libc(path: &CStr) -> Result<bool> {
    let mut probe = [0_u8; MAGIC.len()];
    // SAFETY: the stream is checked before use and closed once; `probe` has the room.
    let got = unsafe {
        let file = libc::fopen(path.as_ptr(), c"r".as_ptr());
        ensure!(!file.is_null(), "cannot open {path:?}");
        libc::fseek(file, 0, libc::SEEK_SET);
        let got = libc::fread(probe.as_mut_ptr().cast(), 1, probe.len(), file);
        libc::fclose(file);
        got
    };
    Ok(probe[..got] == *MAGIC.as_bytes())
}

fn has_magic_by_calls(path: &CStr) -> Result<bool> {
    let mut probe = [0_u8; MAGIC.len()];
    let file = rustix::fs::openat(CWD, path, OFlags::RDONLY, Mode::empty())?;
    rustix::fs::seek(&file, SeekFrom::Start(0))?;
    let got = rustix::io::read(&file, &mut probe)?;
    Ok(probe[..got] == *MAGIC.as_bytes())
}

struct Search {
    chunk: Box<Chunk>,
    /// The chunk's paths, each with its NUL.
    text: Vec<u8>,
    linked: Linked,
    files: f64,
    /// What the first variant found in this list, in order.
    expected: Option<Vec<Vec<u8>>>,
}

impl Search {
    /// Writes the list that the variants read.
    fn new<'a>(paths: impl Iterator<Item = &'a CString>) -> Result<Self> {
        let paths: Vec<_> = paths.map(CString::as_bytes_with_nul).collect();
        fs::write("list", paths.concat())?;
        let mut chunk = Box::new(Chunk {
            magic: [0; 16],
            probe: [0; 16],
            magic_size: MAGIC.len(),
            offset: 0,
            starts: [0; MAX_CHUNK + 1],
        });
        chunk.magic[..MAGIC.len()].copy_from_slice(MAGIC.as_bytes());
        Ok(Self {
            chunk,
            text: Vec::new(),
            linked: Linked::new()?,
            files: paths.len() as f64,
            expected: None,
        })
    }

    /// Reads up to `size` paths into the chunk, and returns how many there are.
    fn read_chunk(&mut self, list: &mut impl BufRead, size: usize) -> Result<usize> {
        self.text.clear();
        let mut count = 0;
        while count < size && list.read_until(0, &mut self.text)? > 0 {
            count += 1;
            self.chunk.starts[count] = self.text.len().try_into()?;
        }
        Ok(count)
    }

    fn search(&mut self, variant: Variant, mut list: impl BufRead, mut out: &File) -> Result<()> {
        let size = match variant {
            Variant::Libc | Variant::Sys => 1,
            Variant::Routine(_, size) => size,
            Variant::Linked => linked::CHUNK as usize,
        };
        while let count @ 1.. = self.read_chunk(&mut list, size)? {
            let (text, starts) = (&self.text, &self.chunk.starts);
            let path = |index: usize| {
                // SAFETY: `read_chunk` ends each path at its first NUL, and the list ends in one.
                unsafe {
                    CStr::from_bytes_with_nul_unchecked(
                        &text[starts[index] as usize..starts[index + 1] as usize],
                    )
                }
            };
            let mut found = |index| Ok(out.write_all(path(index).to_bytes_with_nul())?);
            match variant {
                Variant::Libc if has_magic_by_libc(path(0))? => found(0)?,
                Variant::Sys if has_magic_by_calls(path(0))? => found(0)?,
                Variant::Libc | Variant::Sys => {}
                Variant::Linked => self.linked.search((0..count).map(path), found)?,
                Variant::Routine(engine, _) => {
                    let args = [
                        &raw mut *self.chunk as i64,
                        text.as_ptr() as i64,
                        count.try_into()?,
                        out.as_raw_fd().into(),
                    ];
                    // SAFETY: the chunk describes the text, and the routine writes only its probe.
                    let result = unsafe { call(search_routine(), engine, args) }?;
                    ensure!(result == 0, "the routine could not read a file");
                }
            }
        }
        Ok(())
    }

    /// The variant's cost for one file. It must find what the others did.
    fn measure(&mut self, variant: Variant) -> Result<f64> {
        let (list, out) = (BufReader::new(File::open("list")?), File::create("found")?);
        let cost = time(|| self.search(variant, list, &out))?;
        let mut found: Vec<_> = fs::read("found")?
            .split(|&byte| byte == 0)
            .map(<[u8]>::to_vec)
            .collect();
        found.sort();
        ensure!(
            *self.expected.get_or_insert_with(|| found.clone()) == found,
            "the variants disagree"
        );
        Ok(cost / self.files)
    }
}

pub fn run(report: &mut Report, clock: Clock, paths: &[CString]) -> Result<()> {
    search_routine().load(None)?;
    let unit = format!("{} a file", clock.unit());

    let mut search = Search::new(paths.iter())?;
    let names = ["libc", "sys", "sys-burst", "anycall", "io_uring"];
    let burst = |engine| Variant::Routine(engine, PAPERS_CHUNK);
    let variants = [
        Variant::Libc,
        Variant::Sys,
        burst(Engine::Native),
        burst(Engine::Kernel),
        Variant::Linked,
    ];
    // The first read of a file also sets its access time.
    search.measure(Variant::Sys)?;
    let samples = interleave(clock.rounds(), &variants, |&variant| {
        search.measure(variant)
    })?;
    names
        .iter()
        .zip(&samples)
        .for_each(|(name, samples)| report.add("search", name, &unit, samples));
    let [_, _, twin, anycall, linked] = &samples;
    report.add_ratio(
        "search",
        ("anycall", anycall),
        ("sys-burst", twin),
        clock.unit(),
    );
    report.add_ratio(
        "search",
        ("anycall", anycall),
        ("io_uring", linked),
        clock.unit(),
    );
    add_load(
        report,
        clock,
        "search",
        &[search_routine()],
        &paired(twin, anycall, |twin, anycall| {
            (twin - anycall) / CALLS_A_FILE
        }),
    )?;

    let mut search = Search::new(paths.iter().step_by(SWEEP_STRIDE))?;
    for size in CHUNKS {
        let engines = [Engine::Native, Engine::Kernel];
        let [twin, anycall] = interleave(clock.rounds(), &engines, |&engine| {
            search.measure(Variant::Routine(engine, size))
        })?;
        report.add(&format!("search-chunk-{size}"), "sys-burst", &unit, &twin);
        report.add(&format!("search-chunk-{size}"), "anycall", &unit, &anycall);
    }
    add_barriers(report, clock, "search", &[search_routine()], || {
        search.measure(burst(Engine::Kernel))?;
        Ok(search.files * CALLS_A_FILE)
    })
}

/// Adds the routine against its twin, on the files that the sweep over chunk sizes takes.
pub fn compare_on_sample(
    report: &mut Report,
    clock: Clock,
    name: &str,
    paths: &[CString],
) -> Result<()> {
    let mut search = Search::new(paths.iter().step_by(SWEEP_STRIDE))?;
    let engines = [Engine::Native, Engine::Kernel];
    let [twin, anycall] = interleave(clock.rounds(), &engines, |&engine| {
        search.measure(Variant::Routine(engine, PAPERS_CHUNK))
    })?;
    let unit = format!("{} a file", clock.unit());
    report.add(name, "sys-burst", &unit, &twin);
    report.add(name, "anycall", &unit, &anycall);
    let (anycall, twin) = (("anycall", &*anycall), ("sys-burst", &*twin));
    report.add_ratio(name, anycall, twin, clock.unit());
    Ok(())
}

/// The walks behind `limen find` and `limen du`, which list the tree as well.
pub fn walks(report: &mut Report, clock: Clock, files: usize) -> Result<()> {
    let [_, walk_routine] = limen_anycall::built_in_routines();
    walk_routine.load(None)?;
    for (name, walker) in [
        ("find", Walker::new().magic(MAGIC, 0)),
        ("du", Walker::new().stat(true)),
    ] {
        let mut stats = Stats::default();
        let [twin, anycall, uring] = interleave(
            clock.rounds(),
            &[Engine::Native, Engine::Kernel, Engine::Uring],
            |&engine| {
                let cost = time(|| {
                    let cost = walker
                        .clone()
                        .engine(engine)
                        .walk(tree::ROOT, |_| Step::Continue)?;
                    if engine == Engine::Kernel {
                        stats = cost;
                    }
                    Ok(())
                });
                Ok(cost? / files as f64)
            },
        )?;
        for (variant, samples) in [("twin", &twin), ("anycall", &anycall), ("io_uring", &uring)] {
            report.add(name, variant, &format!("{} a file", clock.unit()), samples);
        }
        report.add_ratio(name, ("anycall", &anycall), ("twin", &twin), clock.unit());
        report.add(
            &format!("{name}-crossings"),
            "anycall",
            "system calls a crossing",
            &[stats.syscalls as f64 / stats.crossings as f64],
        );
        let saving = paired(&twin, &anycall, |twin, anycall| {
            (twin - anycall) * files as f64 / stats.syscalls as f64
        });
        add_load(report, clock, name, &[walk_routine], &saving)?;
        add_barriers(report, clock, name, &[walk_routine], || {
            // The root's own event comes before the routine has run, and the next after one run.
            let mut steps = [Step::Continue].into_iter();
            let walker = walker.clone().engine(Engine::Kernel);
            Ok(walker
                .walk(tree::ROOT, |_| steps.next().unwrap_or(Step::Stop))?
                .in_kernel as f64)
        })?;
    }
    Ok(())
}
