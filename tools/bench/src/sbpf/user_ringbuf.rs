//! The kernel's `BPF_MAP_TYPE_USER_RINGBUF`, with a producer that follows libbpf's protocol and
//! a consumer that adds up ints.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::{io, ptr};

use anyhow::{Context, Result, ensure};
use limen_bpf::{Insn, address, bpf, command};

const PAGE: usize = 4096;
const HEADER: usize = 8;
const BUSY: u32 = 1 << 31;

/// Whether each drain wakes those who wait for space.
#[derive(Clone, Copy)]
pub enum Wakeups {
    Default = 0,
    None = 1,
}

/// A shared mapping.
pub struct Mapped(*mut u8, usize);

/// An atomic integer, for which any bytes are a value.
pub trait Word {}
impl Word for AtomicU32 {}
impl Word for AtomicU64 {}

impl Mapped {
    pub fn new(fd: RawFd, offset: i64, len: usize, writable: bool) -> Result<Self> {
        let protection = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        // SAFETY: the kernel picks a free address.
        let start = unsafe {
            libc::mmap(
                ptr::null_mut(),
                len,
                protection,
                libc::MAP_SHARED,
                fd,
                offset,
            )
        };
        ensure!(
            start != libc::MAP_FAILED,
            "mmap: {}",
            io::Error::last_os_error()
        );
        Ok(Self(start.cast(), len))
    }

    #[inline]
    pub fn at<T: Word>(&self, offset: usize) -> &T {
        assert!(offset % size_of::<T>() == 0 && offset <= self.1 - size_of::<T>());
        // SAFETY: it is aligned and inside, as just checked.
        unsafe { &*self.0.add(offset).cast() }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: `new` mapped exactly this range, and each reference into it borrows `self`.
        unsafe { libc::munmap(self.0.cast(), self.1) };
    }
}

/// # Safety
///
/// As for [`bpf`], and the command must return a descriptor.
unsafe fn create<T>(command: u32, attr: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: our contract includes `bpf`'s, and makes its result a new descriptor.
    unsafe { bpf(command, attr).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

fn number(fd: &OwnedFd) -> u64 {
    fd.as_raw_fd().unsigned_abs().into()
}

/// A callback needs types: `static int f(void)`, as type 3, will do for both functions.
fn load_types() -> io::Result<OwnedFd> {
    let header = [0x0001_eb9f, 24, 0, 40, 40, 4];
    let types = [1, 1 << 24, 4, 32, 0, 13 << 24, 1, 1, 12 << 24, 2];
    let btf = [&header[..], &types, &[u32::from_le_bytes(*b"\0f\0\0")]].concat();
    // SAFETY: BPF_BTF_LOAD gets the data with its size.
    unsafe {
        create(
            command::BTF_LOAD,
            &mut [address(btf.as_ptr()), 0, size_of_val(&btf[..]) as u64],
        )
    }
}

/// The consumer, and where its callback starts. Each record has `ints` ints.
fn consumer(map: RawFd, ints: i16, wakeups: Wakeups) -> (Vec<Insn>, u32) {
    let i = Insn::new;
    let exit = i(Insn::EXIT, 0, 0, 0, 0);
    let mut insns = vec![
        // sum = 0; bpf_user_ringbuf_drain(map, callback, &sum, wakeups); return sum;
        i(0x7a, 10, 0, -8, 0),
        i(Insn::LOAD_WIDE, 1, 1, 0, map),
        Insn::default(),
        i(Insn::LOAD_WIDE, 2, 4, 0, 7),
        Insn::default(),
        i(0xbf, 3, 10, 0, 0),
        i(0x07, 3, 0, 0, -8),
        i(0xb7, 4, 0, 0, wakeups as i32),
        i(Insn::CALL, 0, 0, 0, 209),
        i(0x79, 0, 10, -8, 0),
        exit,
        // data = bpf_dynptr_data(record, 0, 4 * ints); if (!data) return 0;
        i(0xbf, 6, 2, 0, 0),
        i(0xb7, 2, 0, 0, 0),
        i(0xb7, 3, 0, 0, 4 * i32::from(ints)),
        i(Insn::CALL, 0, 0, 0, 203),
        i(0x15, 0, 0, 2 * ints + 2, 0),
        i(0x79, 1, 6, 0, 0),
    ];
    // *sum += data[0] + data[1] + ...; return 0;
    insns.extend((0..ints).flat_map(|int| [i(0x61, 2, 0, 4 * int, 0), i(0x0f, 1, 2, 0, 0)]));
    insns.extend([i(0x7b, 6, 1, 0, 0), i(0xb7, 0, 0, 0, 0), exit]);
    (insns, 11)
}

pub struct UserRingbuf {
    /// The consumer's position.
    consumer: Mapped,
    /// The producer's position, and after that page the data, twice over.
    producer: Mapped,
    capacity: usize,
    program: OwnedFd,
}

impl UserRingbuf {
    pub fn new(capacity: usize, ints: u16, wakeups: Wakeups) -> Result<Self> {
        // SAFETY: BPF_MAP_CREATE gets a type and a size, and no pointers.
        let map = unsafe { create(command::MAP_CREATE, &mut [31, (capacity as u64) << 32]) }
            .context("cannot make a user ring buffer, which takes Linux 6.1")?;
        let types = load_types().context("cannot load the baseline's types")?;
        let (insns, callback) = consumer(map.as_raw_fd(), ints.try_into()?, wakeups);
        let functions = [0, 3, callback, 3];

        // A sleepable program of type syscall, as SBPF's are.
        let mut attr = [0; 12];
        attr[0] = 31 | ((insns.len() as u64) << 32);
        attr[1] = address(insns.as_ptr());
        attr[2] = address(b"Dual MIT/GPL\0");
        attr[5] = 1 << 4 << 32;
        attr[9] = number(&types) | (8 << 32);
        attr[10] = address(functions.as_ptr());
        attr[11] = 2;
        // SAFETY: BPF_PROG_LOAD gets a C string, and two arrays with their counts.
        let program = unsafe { create(command::PROG_LOAD, &mut attr) };
        let program = program.context("cannot load the baseline")?;
        Ok(Self {
            consumer: Mapped::new(map.as_raw_fd(), 0, PAGE, false)?,
            producer: Mapped::new(map.as_raw_fd(), PAGE.try_into()?, PAGE + 2 * capacity, true)?,
            capacity,
            program,
        })
    }

    /// Reserves, fills and submits one record.
    #[inline]
    pub fn push(&self, ints: &[u32]) -> Result<()> {
        let position: &AtomicU64 = self.producer.at(0);
        let len = size_of_val(ints);
        let size = (HEADER + len).next_multiple_of(8) as u64;
        // The kernel has read whatever is before its position.
        let consumed = self.consumer.at::<AtomicU64>(0).load(Ordering::Acquire);
        let produced = position.load(Ordering::Relaxed);
        ensure!(
            produced - consumed + size <= self.capacity as u64,
            "the ring buffer is full"
        );

        let at = PAGE + (usize::try_from(produced)? & (self.capacity - 1));
        let header: &AtomicU32 = self.producer.at(at);
        header.store(u32::try_from(len)? | BUSY, Ordering::Relaxed);
        // The kernel sees a busy header before the position that covers it.
        position.store(produced + size, Ordering::Release);
        // SAFETY: the record is no larger than the data, which is mapped twice, and the kernel
        // leaves it alone while it is busy.
        unsafe {
            self.producer
                .0
                .add(at + HEADER)
                .copy_from_nonoverlapping(ints.as_ptr().cast(), len)
        };
        // The kernel sees the ints before a header that is not busy.
        header.swap(u32::try_from(len)?, Ordering::AcqRel);
        Ok(())
    }

    /// Returns the sum of all that was pushed.
    pub fn drain(&self) -> Result<u64> {
        let mut attr = [number(&self.program)];
        // SAFETY: BPF_PROG_RUN gets no pointers, and puts the result in the word's upper half.
        unsafe { bpf(command::PROG_RUN, &mut attr) }.context("cannot run the baseline")?;
        Ok(attr[0] >> 32)
    }
}
