//! The paper's Table 2: the operations of LMbench's bandwidth tests, each on one MiB.

use std::fs::{self, File};
use std::hint::black_box;
use std::io::{IoSlice, Seek, Write};
use std::os::unix::fs::FileExt;
use std::{ptr, slice};

use anyhow::{Result, ensure};
use rustix::mm::{MapFlags, ProtFlags};

use super::meter::Meter;
use super::streams::{self, Connect};

const TOTAL: usize = 1 << 20;
const BLOCK: usize = 64 << 10;
/// What LMbench's lmdd writes at a time.
const FILE_BLOCK: usize = 8 << 10;

fn read_all(file: &File, block: &mut [u8]) -> Result<()> {
    let mut offsets = (0..TOTAL as u64).step_by(BLOCK);
    Ok(offsets.try_for_each(|offset| file.read_exact_at(block, offset))?)
}

fn with_mapping(file: &File, work: impl FnOnce(&[u64]) -> Result<()>) -> Result<()> {
    let (read, shared) = (ProtFlags::READ, MapFlags::SHARED);
    // SAFETY: the file has TOTAL bytes and nobody writes it, and the slice ends before the
    // mapping does.
    unsafe {
        let address = rustix::mm::mmap(ptr::null_mut(), TOTAL, read, shared, file, 0)?;
        let result = work(slice::from_raw_parts(address.cast(), TOTAL / 8));
        rustix::mm::munmap(address, TOTAL)?;
        result
    }
}

fn sum(words: &[u64]) -> Result<()> {
    black_box(words.iter().fold(0, |sum, word| word.wrapping_add(sum)));
    Ok(())
}

pub fn run(meter: &mut Meter) -> Result<()> {
    let (data, mut other) = (vec![1; TOTAL], vec![1; TOTAL]);
    fs::write("source", &data)?;
    let file = File::open("source")?;
    meter.measure("read", 4, &mut || read_all(&file, &mut other[..BLOCK]))?;
    meter.measure("read-open-close", 4, &mut || {
        read_all(&File::open("source")?, &mut other[..BLOCK])
    })?;
    with_mapping(&file, |words| meter.measure("mmap", 4, &mut || sum(words)))?;
    meter.measure("mmap-open-close", 4, &mut || {
        with_mapping(&File::open("source")?, sum)
    })?;
    // These two stand for the table's ten rows that never enter the kernel.
    meter.measure("memory-copy", 4, &mut || {
        black_box(&mut other).copy_from_slice(&data);
        Ok(())
    })?;
    meter.measure("memory-zero", 4, &mut || {
        black_box(&mut other).fill(0);
        Ok(())
    })?;

    let kinds: [(_, Connect); 3] = [
        ("tcp", streams::tcp),
        ("unix", streams::unix),
        ("pipe", streams::pipes),
    ];
    for (case, connect) in kinds {
        streams::with_peer(connect()?, BLOCK, false, |end| {
            meter.measure_payload(case, 16, &mut || {
                let mut blocks = data.chunks(BLOCK);
                Ok(blocks.try_for_each(|block| end.output.write_all(block))?)
            })
        })?;
    }

    let mut file = File::create("written")?;
    meter.measure_payload("file-write", 4, &mut || {
        file.set_len(0)?;
        file.rewind()?;
        let mut blocks = data.chunks(FILE_BLOCK);
        Ok(blocks.try_for_each(|block| file.write_all(block))?)
    })?;
    // Not in the paper.
    meter.measure("file-writev", 4, &mut || {
        file.set_len(0)?;
        file.rewind()?;
        data.chunks(FILE_BLOCK).try_for_each(|block| {
            let (a, b) = block.split_at(FILE_BLOCK / 2);
            let written = file.write_vectored(&[IoSlice::new(a), IoSlice::new(b)])?;
            ensure!(written == FILE_BLOCK, "a short write");
            Ok(())
        })
    })
}
