//! What the host of a run can see without looking into the enclave.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use limen_bench::libos::family;
use limen_protocol::enclave::MAX_SIZE;

const PAGE: usize = 4096;
/// In an entry of /proc/PID/pagemap.
const PRESENT: u64 = 1 << 63;
const PAUSE: Duration = Duration::from_millis(10);

/// Runs a command and logs its processes' system calls to `$TRACE`, with all bytes in hexadecimal.
/// Left out are the calls that carry no data, and those that read what the host has in its files.
pub const STRACE: &str = "strace -f -qq -xx -s 1048576 --seccomp-bpf -e signal=none -A -o \"$TRACE\" \
    -e 'trace=!read,readv,pread64,preadv,preadv2,futex,sched_yield,mprotect,rt_sigreturn,timer_settime,clock_gettime'";

/// Texts to look for, each with its name.
#[derive(Clone)]
pub struct Wanted(pub Vec<(&'static str, Vec<u8>)>);

/// The names of those that were found.
pub type Found = BTreeSet<&'static str>;

fn holds(bytes: &[u8], text: &[u8]) -> bool {
    let (start, wanted) = (bytes.as_ptr().cast(), text.as_ptr().cast());
    // SAFETY: it only reads the two slices.
    !unsafe { libc::memmem(start, bytes.len(), wanted, text.len()) }.is_null()
}

/// Whether a line of /proc/PID/maps is the enclave's, which starts at address 0.
fn is_enclave(line: &str) -> bool {
    let start = line.split('-').next().unwrap();
    u64::from_str_radix(start, 16).unwrap() < MAX_SIZE
}

/// The resident parts of those mappings of a process that `choose` takes, by their lines in `maps`.
fn resident(pid: i32, choose: impl Fn(&str) -> bool) -> Option<Vec<Vec<u8>>> {
    let open = |name| File::open(format!("/proc/{pid}/{name}")).ok();
    let (memory, table, mut parts) = (open("mem")?, open("pagemap")?, Vec::new());
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).ok()?;
    for line in maps.lines().filter(|line| choose(line)) {
        let mut ends = line.split(['-', ' ']);
        let mut next = || Some(usize::from_str_radix(ends.next()?, 16).ok()? / PAGE);
        let (mut page, end) = (next()?, next()?);
        let mut entries = vec![0; (end - page) * 8];
        table.read_exact_at(&mut entries, page as u64 * 8).ok()?;
        let top = PRESENT.to_le_bytes()[7];
        let is_present: Vec<_> = (entries[7..].iter().step_by(8))
            .map(|byte| byte & top != 0)
            .collect();
        for run in is_present.chunk_by(|one, next| one == next) {
            if run[0] {
                let mut bytes = vec![0; run.len() * PAGE];
                let read = memory.read_exact_at(&mut bytes, (page * PAGE) as u64);
                parts.extend(read.map(|()| bytes));
            }
            page += run.len();
        }
    }
    Some(parts)
}

impl Wanted {
    fn within(&self, bytes: &[u8]) -> Found {
        let found = self.0.iter().filter(|it| holds(bytes, &it.1));
        found.map(|it| it.0).collect()
    }

    /// In the names and contents of all files below a folder.
    pub fn in_files(&self, folder: &Path) -> Found {
        let each = fs::read_dir(folder).unwrap().flat_map(|entry| {
            let path = entry.unwrap().path();
            let inner = match path.is_dir() {
                true => self.in_files(&path),
                false => self.within(&fs::read(&path).unwrap()),
            };
            &inner | &self.within(path.as_os_str().as_encoded_bytes())
        });
        each.collect()
    }

    /// In what [`STRACE`] has logged.
    pub fn in_trace(&self, file: &Path) -> Found {
        let spell = |byte: &u8| format!("\\x{byte:02x}").into_bytes();
        let spelt = (self.0.iter()).map(|it| (it.0, it.1.iter().flat_map(spell).collect()));
        Self(spelt.collect()).within(&fs::read(file).unwrap())
    }

    fn in_memory(&self, leader: i32, choose: fn(&str) -> bool) -> Found {
        let parts = family(leader)
            .into_iter()
            .filter_map(|pid| resident(pid, choose));
        parts.flatten().flat_map(|it| self.within(&it)).collect()
    }

    /// In the emulated enclave of a process's descendants.
    pub fn in_enclave(&self, leader: i32) -> Found {
        self.in_memory(leader, is_enclave)
    }

    /// In all other memory that they share.
    pub fn in_shared_pages(&self, leader: i32) -> Found {
        self.in_memory(leader, |line| line.contains(" rw-s ") && !is_enclave(line))
    }
}

/// A thread that searches the shared pages over and over.
pub struct Watch(Arc<AtomicBool>, Option<JoinHandle<Found>>);

impl Watch {
    pub fn start(wanted: Wanted, leader: i32) -> Self {
        let is_over = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&is_over);
        let search = move || {
            let mut found = Found::new();
            loop {
                let is_last = flag.load(Relaxed);
                found.extend(wanted.in_shared_pages(leader));
                if is_last {
                    return found;
                }
                thread::sleep(PAUSE);
            }
        };
        Self(is_over, Some(thread::spawn(search)))
    }

    pub fn finish(mut self) -> Found {
        self.0.store(true, Relaxed);
        self.1.take().unwrap().join().unwrap()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
