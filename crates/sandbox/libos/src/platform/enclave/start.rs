//! A thread's first entry. The first thread boots, and the others wait to be wanted.

use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use limen_protocol::bytes::Bytes;
use limen_protocol::enclave::{Config, Host, PAGE, Term, area};
use limen_protocol::layout::{self, MAX_VPROCS};
use limen_protocol::wakeup::ASLEEP;
use linux_raw_sys::auxvec::{AT_EGID, AT_EUID, AT_GID, AT_UID};
use linux_raw_sys::general::RLIMIT_STACK;

use super::entry::refuse;
use super::terms::{self, config};
use super::{HOST, host, memory, sleep, view, wake};
use crate::platform::local::{Local, REGION};
use crate::platform::{Boot, Futex};
use crate::runtime::{OWN_FAILURE, fatal};
use crate::task::handler::USER_END;
use crate::{Result, cpu, kernel, task};

/// The most bytes in any list of the host's. Linux allows no more arguments than that.
const MAX_LIST: usize = 8 << 20;
/// The least and the most for a thread's stack, which here takes its whole size at once.
const STACK: [u64; 2] = [256 << 10, 8 << 20];
/// Between those, it gets this share of the enclave.
const STACKS: u64 = 2048;

/// [`ASLEEP`] until a processor is wanted.
static UNSTARTED: [AtomicU64; MAX_VPROCS] = [const { AtomicU64::new(ASLEEP as u64) }; MAX_VPROCS];

/// Refuses to go on unless a range is aligned, and lies wholly outside the enclave.
fn outside<T>(start: usize, len: usize, align: usize) -> *mut T {
    let ends = start.checked_add(len).is_some_and(|end| end <= USER_END);
    if !ends || (start as u64) < config().size || start % align != 0 {
        refuse();
    }
    start as *mut T
}

/// A private copy of the host's bytes at an address, with a size.
fn fetch(place: &[AtomicU64; 2]) -> Vec<u8> {
    let [start, len] = place.each_ref().map(|it| it.load(Relaxed) as usize);
    let mut bytes = alloc::vec![0; len.min(MAX_LIST)];
    let count = (start % 8 + bytes.len()).div_ceil(8);
    // SAFETY: the words are the host's, and any bits are valid atomics.
    let words = unsafe { core::slice::from_raw_parts(outside(start & !7, 8 * count, 8), count) };
    Bytes::new(words).read(start % 8, &mut bytes);
    bytes
}

/// The arguments and the environment: the signer's, and the host's where the signer allows that.
fn strings() -> [Vec<&'static [u8]>; 2] {
    let text: &'static [u8] = fetch(&host().strings).leak();
    let mut all = text.strip_suffix(&[0]).unwrap_or(text).split(|&it| it == 0);
    let count = host().arguments.load(Relaxed) as usize;
    let offered: Vec<_> = all.by_ref().take(count).collect();
    if terms::allow(Config::UNPINNED) {
        return [offered, all.collect()];
    }
    let mut arguments: Vec<_> = terms::find(Term::Argument).collect();
    if terms::allow(Config::ARGUMENTS) && offered.len() > 1 {
        arguments.splice(1.., offered[1..].iter().copied());
    }
    let passed = terms::find(Term::Passed).filter_map(|name| {
        let sets = |it: &&[u8]| it.strip_prefix(name).is_some_and(|it| it.starts_with(b"="));
        all.clone().find(sets)
    });
    let environment = terms::find(Term::Variable).chain(passed).collect();
    [arguments, environment]
}

/// Numbers of `N` bytes each.
fn numbers<const N: usize>(place: &[AtomicU64; 2]) -> Vec<[u8; N]> {
    let number = |bytes: &[u8]| core::array::from_fn(|at| bytes[at]);
    fetch(place).chunks_exact(N).map(number).collect()
}

fn gather() -> Boot {
    let (host, [arguments, environment]) = (host(), strings());
    let words = numbers(&host.auxiliary);
    let entry = |pair: &[[u8; 8]]| [pair[0], pair[1]].map(usize::from_ne_bytes);
    let limit = |pair: &[AtomicU64; 2]| pair.each_ref().map(|it| it.load(Relaxed));
    let groups = numbers(&host.groups).into_iter();
    let mut boot = Boot {
        arguments,
        environment,
        auxiliary: words.chunks_exact(2).map(entry).collect::<Vec<_>>().leak(),
        real_pid: None,
        uname: [0; 390],
        limits: host.limits.each_ref().map(limit),
        groups: groups.map(u32::from_ne_bytes).collect(),
        affinity: fetch(&host.affinity),
    };
    // With two users the program would seem set-user-ID, and the C library would then ignore
    // signed variables. The first entry for a key is the one that counts.
    let same = [(AT_EUID, AT_UID), (AT_EGID, AT_GID)];
    let same = same.map(|(effective, real)| [effective as usize, boot.auxiliary(real)]);
    if !terms::allow(Config::UNPINNED) {
        boot.auxiliary = [&same, boot.auxiliary].concat().leak();
    }
    Bytes::new(&host.uname).read(0, &mut boot.uname);
    boot.uname.chunks_mut(65).for_each(|field| field[64] = 0);
    // C libraries size their threads' stacks by this.
    let [soft, hard] = &mut boot.limits[RLIMIT_STACK as usize];
    *soft = (config().size / STACKS).clamp(STACK[0], STACK[1]);
    *hard = (*hard).max(*soft);
    boot
}

pub fn start(host_address: usize, own_area: usize) -> ! {
    let index = (own_area - config().areas as usize) / area::SIZE;
    // SAFETY: it is this thread's page, and nothing else uses the field yet.
    unsafe { (*((own_area + area::LOCAL) as *mut Local)).index = index };
    let address = outside(host_address, size_of::<Host>(), align_of::<Host>());
    let _ = HOST.compare_exchange(core::ptr::null_mut(), address, Relaxed, Relaxed);
    if index == 0 {
        let region = host().region.load(Relaxed) as usize;
        REGION.store(outside(region, layout::SIZE, PAGE), Relaxed);
        memory::init();
        if let Err(feature) = cpu::init() {
            fatal(OWN_FAILURE, format_args!("an enclave needs {feature}"));
        }
        view::init();
        kernel::boot(gather());
    }
    // The lock, which it takes next, orders all else.
    while index != 0 && UNSTARTED[index].load(Relaxed) != 0 {
        sleep(Futex::Private(&UNSTARTED[index]), None);
    }
    task::sched::run_vproc()
}

/// Starts a virtual processor that does not run yet.
pub fn start_vproc(index: usize) -> Result<()> {
    UNSTARTED[index].store(0, Relaxed);
    wake(Futex::Private(&UNSTARTED[index]));
    Ok(())
}
