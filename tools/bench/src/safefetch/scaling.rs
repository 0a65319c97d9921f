//! The paper's Figures 10 to 14, through the test driver: threads, sizes and the threshold.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::thread;

use anyhow::{Result, anyhow, ensure};

use super::checked;
use super::meter::Meter;

const DEVICE: &str = "/dev/test_safefetch";
const PAGE: usize = 4096;

/// `struct sf_step`, `SF_COPY` and `SF_RUN` of `security/safefetch/tests/test_safefetch.h`.
#[repr(C)]
struct Step {
    op: u32,
    size: u32,
    addr: u64,
    out: u64,
    result: i64,
}
const COPY: u32 = 3;
const RUN: libc::Ioctl = 0x5f00_0000;

fn script<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<Step>> {
    let step = |piece: &[u8]| {
        Ok(Step {
            op: COPY,
            size: piece.len().try_into()?,
            addr: piece.as_ptr() as u64,
            out: 0,
            result: -1,
        })
    };
    pieces.into_iter().map(step).collect()
}

/// Makes all the fetches in one system call.
fn fetch(driver: &File, steps: &mut [Step]) -> Result<()> {
    let request = RUN | libc::Ioctl::try_from(steps.len())?;
    // SAFETY: with no `out`, the driver writes only the results of these steps.
    checked(unsafe { libc::ioctl(driver.as_raw_fd(), request, steps.as_mut_ptr()) })?;
    ensure!(steps.iter().all(|step| step.result == 0), "a fetch failed");
    Ok(())
}

/// 8,000 calls that fetch the same 32 bytes, shared among a thread for each driver.
fn in_threads(drivers: &[File], data: &[u8]) -> Result<()> {
    thread::scope(|scope| {
        let start = |driver| {
            scope.spawn(move || {
                let mut steps = script([&data[..32]])?;
                (0..8000 / drivers.len()).try_for_each(|_| fetch(driver, &mut steps))
            })
        };
        let threads: Vec<_> = drivers.iter().map(start).collect();
        let mut results = threads.into_iter().map(|thread| thread.join());
        results.try_for_each(|result| result.map_err(|_| anyhow!("a thread panicked"))?)
    })
}

pub fn run(meter: &mut Meter) -> Result<()> {
    let Ok(drivers) = (0..8)
        .map(|_| File::open(DEVICE))
        .collect::<Result<Vec<_>, _>>()
    else {
        meter.skip("*", "boot with test_safefetch.enable=1");
        return Ok(());
    };
    let (driver, data) = (&drivers[0], vec![1; 512 * PAGE]);

    for threads in [1, 2, 4, 8] {
        meter.measure_cost(&format!("threads-{threads}"), 1, &mut || {
            in_threads(&drivers[..threads], &data)
        })?;
    }
    for pages in [1, 8, 64, 512] {
        let data = &data[..pages * PAGE];
        for (kind, mut steps) in [
            ("whole", script([data])?),
            ("by-page", script(data.chunks(PAGE))?),
        ] {
            meter.measure(&format!("{kind}-{pages}"), 4, &mut || {
                fetch(driver, &mut steps)
            })?;
        }
    }
    // Single bytes at distinct, random addresses, in eight orders.
    for count in [16, 32, 64, 100, 256, 1024] {
        let mut scripts = Vec::new();
        for seed in 0..8 {
            let mut bytes: Vec<_> = data.chunks(64).take(count).map(|line| &line[..1]).collect();
            fastrand::Rng::with_seed(seed).shuffle(&mut bytes);
            scripts.push(script(bytes)?);
        }
        let mut turn = 0;
        meter.measure_search(&format!("random-{count}"), 8, &mut || {
            turn += 1;
            fetch(driver, &mut scripts[turn % 8])
        })?;
    }
    Ok(())
}
