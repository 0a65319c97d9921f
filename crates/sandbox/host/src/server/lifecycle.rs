//! A delegate's life, and how it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use limen_protocol::backoff::Backoff;
use limen_protocol::layout::{CALL_WORDS, Counter, Region, Setting, TEXT};

use crate::delegate::Process;
use crate::delegate::reuse::Pristine;
use crate::rpc::{self, Method};
use crate::say::{escaped, say};
use crate::sys::{self, exit, int, word};

/// The whole life of a delegate that the zygote has forked, and after each fork of its copy.
pub fn live(grow: impl FnOnce() -> Arc<Process>) -> ! {
    let (mut pristine, mut process) = (Some(Pristine::now()), grow());
    // A copy need not lose time slices to learn that the machine is crowded.
    let mut backoff = Backoff::new(sys::cpus());
    if process.run.is_enclave {
        backoff = backoff.beside_enclave();
    }
    loop {
        while let Some(child) = super::serve(&process, &mut backoff) {
            std::mem::forget(std::mem::replace(&mut process, child));
            pristine = None;
        }
        report(&process);
        let Some(pristine) = &pristine else { exit(0) };
        process = pristine.reuse(process).unwrap_or_else(|| exit(0));
    }
}

/// Says why the library OS has ended, if it has left word.
pub fn say_exit_message(region: Region) {
    let mut words = [0; TEXT];
    region.exit_message().read(0, &mut words[..1]);
    if words[0] != 0 {
        region.exit_message().read(0, &mut words);
        say(escaped(
            words.split(|&byte| byte == 0).next().unwrap_or_default(),
        ));
    }
}

/// Says what went wrong, if anything did, and gives the keeper the process's counters.
fn report(process: &Process) {
    let (region, vprocs) = (process.region, process.run.vprocs);
    say_exit_message(region);
    let failures: Vec<_> = process
        .failure()
        .into_iter()
        .chain(process.losses())
        .collect();
    failures.iter().for_each(say);

    let fatal = int(region.setting(Setting::Fatal).load(Relaxed));
    let fatal = Some(fatal).filter(|&it| (1..=64).contains(&it) && !sys::is_stop_signal(it));
    let mut words = vec![word(fatal.unwrap_or(0)), (!failures.is_empty()).into()];
    use Counter::{Delegated, Exits, Rewritten, Syscalls, Ticks, Traps};
    let counters = [Syscalls, Traps, Exits, Ticks, Delegated, Rewritten];
    words.extend(counters.map(|counter| region.total(vprocs, counter)));
    let made = |index: usize| {
        (0..vprocs).fold(0, |all, vproc| {
            all | region.calls(vproc)[index].load(Relaxed)
        })
    };
    let calls: Vec<_> = (0..CALL_WORDS)
        .map(made)
        .flat_map(u64::to_le_bytes)
        .collect();
    _ = rpc::call_with(Method::Exiting, &words, &calls, &[]);
}
