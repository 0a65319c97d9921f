//! statfs(2) with its path and result in slots, against the plain call.

use std::ffi::CString;
use std::hint::black_box;
use std::path::Path;
use std::{env, fs, io, mem, ptr};

use anyhow::{Context, Result, ensure};
use limen_sbpf::{Slots, reference};

use super::{compare, each};
use crate::Report;
use crate::clock::Clock;

const CALLS: u32 = 2000;

/// `limen` has both trips through the VM, to put the path in and to get the result out.
/// `limen-call` is the system call alone, as `plain` is.
const VARIANTS: [&str; 3] = ["plain", "limen", "limen-call"];

/// A relative path of `len` bytes, with a component in every nine.
fn path(len: u16) -> String {
    "abcdefgh/".repeat(usize::from(len) / 9 - 1) + "abcdefghi"
}

fn measure(report: &mut Report, clock: Clock, slots: &Slots, len: u16) -> Result<()> {
    let text = path(len);
    fs::create_dir_all(&text)?;
    let (path, c_path) = (Path::new(&text), CString::new(&*text)?);
    // SAFETY: it is all integers.
    let [mut plain, mut ours] = unsafe { mem::zeroed::<[libc::statfs; 2]>() };
    let call = |path, result| {
        // SAFETY: these are a C string and its buffer, or references to the slots.
        let status = unsafe { libc::statfs(path, result) };
        ensure!(status == 0, io::Error::last_os_error());
        Ok(())
    };
    let in_slot = ptr::without_provenance(reference(0, len));
    let to_slot = ptr::without_provenance_mut(reference(0, u16::MAX));
    slots.statfs(path, &mut ours)?;

    let (name, unit) = (format!("statfs-{len}"), format!("{} a call", clock.unit()));
    let samples = compare(
        report,
        (&name, &unit),
        clock.rounds(),
        VARIANTS,
        |variant| match variant {
            "plain" => each(CALLS, || call(black_box(c_path.as_ptr()), &mut plain)),
            "limen" => each(CALLS, || Ok(slots.statfs(black_box(path), &mut ours)?)),
            _ => each(CALLS, || call(black_box(in_slot), to_slot)),
        },
    )?;
    let facts = |result: libc::statfs| (result.f_type, result.f_blocks, result.f_namelen);
    ensure!(facts(plain) == facts(ours), "the two calls disagree");
    for index in [1, 2] {
        let ours = (VARIANTS[index], &samples[index][..]);
        report.add_ratio(&name, ours, ("plain", &samples[0]), clock.unit());
    }
    Ok(())
}

pub fn run(report: &mut Report, clock: Clock, library: &Path) -> Result<()> {
    eprintln!("bench: statfs");
    let slots = Slots::new(library, 1)?;
    let dir = tempfile::tempdir_in("/dev/shm").context("cannot make a folder in /dev/shm")?;
    let home = env::current_dir()?;
    env::set_current_dir(&dir)?;
    let mut lengths = [9].into_iter().chain((27..=243).step_by(27));
    let result = lengths.try_for_each(|len| measure(report, clock, &slots, len));
    env::set_current_dir(home)?;
    result
}
