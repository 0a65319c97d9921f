//! The system calls that the tests make.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use limen_checker::insn::Insn;

/// `union bpf_attr`, or another structure that the kernel reads, filled in by offsets.
#[repr(align(8))]
struct Fields([u8; 160]);

impl Fields {
    fn new(fields: &[(usize, u64)]) -> Self {
        let mut bytes = [0; 160];
        // The fields come in rising order, so a later one overwrites an earlier one's high half.
        for &(at, value) in fields {
            bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
        }
        Self(bytes)
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_le_bytes(self.0[at..at + 4].try_into().unwrap())
    }

    /// # Safety
    ///
    /// Each address in the fields must point to as much memory as the command reads or writes there.
    unsafe fn bpf(&mut self, command: i32) -> io::Result<i32> {
        // SAFETY: the length is that of the fields, and the caller answers for what they point to.
        match unsafe { libc::syscall(libc::SYS_bpf, command, self.0.as_mut_ptr(), self.0.len()) } {
            -1 => Err(io::Error::last_os_error()),
            result => Ok(result.try_into().unwrap()),
        }
    }

    /// # Safety
    ///
    /// As for `bpf`, and the command must return a new descriptor.
    unsafe fn open(mut self, command: i32) -> io::Result<OwnedFd> {
        // SAFETY: the caller's promises.
        unsafe { self.bpf(command).map(|fd| OwnedFd::from_raw_fd(fd)) }
    }
}

pub fn number(fd: &OwnedFd) -> u64 {
    fd.as_raw_fd().try_into().unwrap()
}

fn input<T>(slice: &[T]) -> u64 {
    slice.as_ptr() as u64
}

fn output<T>(slice: &mut [T]) -> u64 {
    slice.as_mut_ptr() as u64
}

/// A map whose keys have 4 bytes, or none.
pub struct Map {
    pub fd: OwnedFd,
    /// What a lookup writes and an update reads: for a per-CPU map, every CPU's value.
    pub bytes: usize,
}

impl Map {
    pub fn create(kind: u32, value_size: u32, entries: u32, flags: u32) -> Self {
        let key_size = if value_size == 0 { 0 } else { 4 };
        let fields = [
            (0, kind),
            (4, key_size),
            (8, value_size),
            (12, entries),
            (16, flags),
        ];
        // SAFETY: BPF_MAP_CREATE takes no address.
        let fd = unsafe { Fields::new(&fields.map(|(at, value)| (at, value.into()))).open(0) };
        let bytes = match kind {
            6 => value_size.next_multiple_of(8) as usize * possible_cpus(),
            _ => value_size as usize,
        };
        Self {
            fd: fd.unwrap(),
            bytes,
        }
    }

    pub fn id(&self) -> u32 {
        let mut info = Fields::new(&[]);
        // SAFETY: bpf_map_info holds no address.
        unsafe { describe(&self.fd, &mut info, 8) };
        info.word(4)
    }

    fn element(&self, command: i32, key: u32, value: &mut [u8]) -> io::Result<i32> {
        assert_eq!(value.len(), if command == 3 { 0 } else { self.bytes });
        let (key, value) = ([key], if value.is_empty() { 0 } else { output(value) });
        // SAFETY: the key has 4 bytes, and the value's length was just checked.
        unsafe { Fields::new(&[(0, number(&self.fd)), (8, input(&key)), (16, value)]).bpf(command) }
    }

    pub fn get(&self, key: u32) -> Option<Vec<u8>> {
        let mut value = vec![0; self.bytes];
        self.element(1, key, &mut value).ok().map(|_| value)
    }

    pub fn set(&self, key: u32, value: &[u8]) {
        self.element(2, key, &mut value.repeat(self.bytes / value.len()))
            .unwrap();
    }

    pub fn remove(&self, key: u32) {
        self.element(3, key, &mut []).unwrap();
    }

    pub fn keys(&self) -> Vec<u32> {
        let next = |last: u64| {
            let mut key = [0u32];
            let mut fields =
                Fields::new(&[(0, number(&self.fd)), (8, last), (16, output(&mut key))]);
            // SAFETY: BPF_MAP_GET_NEXT_KEY reads a key unless that is NULL, and writes one.
            unsafe { fields.bpf(4) }.ok().map(|_| key)
        };
        std::iter::successors(next(0), |key| next(input(key)))
            .flatten()
            .collect()
    }
}

fn possible_cpus() -> usize {
    let range = std::fs::read_to_string("/sys/devices/system/cpu/possible").unwrap();
    range
        .trim()
        .rsplit('-')
        .next()
        .unwrap()
        .parse::<usize>()
        .unwrap()
        + 1
}

/// # Safety
///
/// Each address in `info` must point to as much memory as `info` says.
unsafe fn describe(fd: &OwnedFd, info: &mut Fields, length: u64) {
    // SAFETY: BPF_OBJ_GET_INFO_BY_FD writes `length` bytes of `info`, and where the caller allows.
    unsafe {
        Fields::new(&[
            (0, number(fd)),
            (4, length),
            (8, output(&mut info.0[..usize::try_from(length).unwrap()])),
        ])
        .bpf(15)
    }
    .unwrap();
}

/// BTF whose type 3 is `static int fn(void)`, which callbacks need, and type 7 `int fn(long *fn)`.
pub fn function_type() -> OwnedFd {
    let types = [
        &[1, 1 << 24, 4, 32][..],
        &[0, 13 << 24, 1],
        &[5, 12 << 24, 2],
        &[1, 1 << 24, 8, 64],
        &[0, 2 << 24, 4],
        &[0, (13 << 24) | 1, 1, 5, 5],
        &[5, (12 << 24) | 1, 6],
    ]
    .concat();
    let size = u32::try_from(4 * types.len()).unwrap();
    let header = [0x0001_eb9f, 24, 0, size, size, 8];
    let mut btf: Vec<u8> = header
        .into_iter()
        .chain(types)
        .flat_map(u32::to_le_bytes)
        .collect();
    btf.extend(b"\0int\0fn\0");
    // SAFETY: BPF_BTF_LOAD reads as many bytes as it is told.
    unsafe { Fields::new(&[(0, input(&btf)), (16, btf.len() as u64)]).open(18) }.unwrap()
}

/// Gives the verifier's errors and statistics too.
pub fn load(kind: u32, code: &[Insn], flags: u32, btf: &OwnedFd) -> (io::Result<OwnedFd>, String) {
    let starts = crate::asm::functions(code);
    let type_of = |at: usize| if code[at] == crate::asm::GLOBAL { 7 } else { 3 };
    let functions: Vec<[u32; 2]> = starts
        .iter()
        .map(|&at| [at.try_into().unwrap(), type_of(at)])
        .collect();
    let mut log = vec![0u8; 1 << 16];
    let mut fields = vec![
        (0, kind.into()),
        (4, code.len() as u64),
        (8, input(code)),
        (16, input(b"GPL\0")),
        (24, 4),
        (28, log.len() as u64),
        (32, output(&mut log)),
        (44, flags.into()),
    ];
    if functions.len() > 1 {
        fields.extend([
            (72, number(btf)),
            (76, 8),
            (80, input(&functions)),
            (88, functions.len() as u64),
        ]);
    }
    // SAFETY: BPF_PROG_LOAD is given each buffer with its length, and the licence ends with a NUL.
    let result = unsafe { Fields::new(&fields).open(5) };
    let log = std::ffi::CStr::from_bytes_until_nul(&log).unwrap();
    (result, log.to_string_lossy().into())
}

/// Each function's address and machine code.
pub type MachineCode = Vec<(u64, Vec<u8>)>;

/// A program's translated code, and what the JIT made of that.
pub fn translated(program: &OwnedFd) -> (Vec<Insn>, MachineCode) {
    let mut info = Fields::new(&[]);
    // SAFETY: `info` holds no address, and neither does BPF_PROG_GET_FD_BY_ID take one. The kernel
    // shows code by the rights of whoever opened the descriptor, hence the new one.
    let program = unsafe {
        describe(program, &mut info, 8);
        let program = Fields::new(&[(0, info.word(4).into())]).open(13).unwrap();
        info = Fields::new(&[]);
        describe(&program, &mut info, 128);
        program
    };
    let mut code = vec![Insn::default(); info.word(20) as usize / 8];
    let mut bytes = vec![0_u8; info.word(16) as usize];
    let functions = info.word(104) as usize;
    let (mut starts, mut sizes) = (vec![0_u64; functions], vec![0_u32; functions]);
    let mut info = Fields::new(&[
        (16, info.word(16).into()),
        (20, info.word(20).into()),
        (24, output(&mut bytes)),
        (32, output(&mut code)),
        (104, functions as u64),
        (108, functions as u64),
        (112, output(&mut starts)),
        (120, output(&mut sizes)),
    ]);
    // SAFETY: each buffer has the length that is given for it, and any bytes make an `Insn`.
    unsafe { describe(&program, &mut info, 128) };
    let next = |size: u32| bytes.drain(..size as usize).collect();
    (
        code,
        starts
            .into_iter()
            .zip(sizes.into_iter().map(next))
            .collect(),
    )
}

/// Runs a program on CPU 0, and gives what it returned and the frame afterwards.
pub fn test_run(program: &OwnedFd, frame: &[u8]) -> (u32, Vec<u8>) {
    let mut after = vec![0; frame.len()];
    let length = frame.len() as u64;
    let mut fields = Fields::new(&[
        (0, number(program)),
        (8, length),
        (12, length),
        (16, input(frame)),
        (24, output(&mut after)),
    ]);
    set_affinity(1);
    // SAFETY: BPF_PROG_TEST_RUN is given both buffers with their lengths.
    unsafe { fields.bpf(10) }.unwrap();
    set_affinity(u64::MAX);
    (fields.word(4), after)
}

fn set_affinity(cpus: u64) {
    // SAFETY: the mask has 8 bytes.
    let result = unsafe { libc::syscall(libc::SYS_sched_setaffinity, 0, 8, &raw const cpus) };
    assert_eq!(result, 0);
}

/// Runs `job` with only these capabilities in effect on this thread.
pub fn with_capabilities<T>(mask: u64, job: impl FnOnce() -> T) -> T {
    let call = |call, sets: &mut [[u32; 3]; 2]| {
        let mut header = [0x2008_0522_u32, 0];
        // SAFETY: version 3 of capget and capset takes a header and two triples.
        let result = unsafe { libc::syscall(call, header.as_mut_ptr(), sets.as_mut_ptr()) };
        assert_eq!(result, 0);
    };
    let mut all = [[0; 3]; 2];
    call(libc::SYS_capget, &mut all);
    let mut few = all;
    few[0][0] &= u32::try_from(mask & 0xffff_ffff).unwrap();
    few[1][0] &= u32::try_from(mask >> 32).unwrap();
    call(libc::SYS_capset, &mut few);
    let result = job();
    call(libc::SYS_capset, &mut all);
    result
}
