//! How much memory a run uses, where no cgroup counts it.
//!
//! That is what the kernel cannot get back without swap: anonymous pages, shared memory, memory
//! files, and private folders on a tmpfs. A page that several processes share counts once.
//! Address space that is only reserved does not count, and nor do pages of files on a disk.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};
use std::{fs, io};

use limen_policy::budget::kilobytes;
use limen_policy::fs::usage::Usage;
use rustix::fs::{MemfdFlags, fstat, makedev, memfd_create};

use super::descendants::{Descendants, Stat};

/// How often to count in full even if the estimate is within the limit.
const RECOUNT: Duration = Duration::from_secs(1);
/// The unit of `st_blocks`.
const BLOCK: u64 = 512;

/// A device and an inode.
type FileId = (u64, u64);

pub struct Gauge {
    /// It holds the segments of System V shared memory.
    keeper: i32,
    /// The private folders.
    folders: Usage,
    /// The devices whose files are in memory: each tmpfs, and the kernel's own for memory files.
    devices: HashSet<u64>,
    /// The least shared memory that the machine has had since the start.
    least_shared: u64,
    counted_at: Instant,
    /// What the last full count found in files and shared memory.
    shared: u64,
    /// The machine's shared memory at that time.
    machines_then: u64,
}

fn read(path: String) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into())
}

/// The sum of these fields of a file such as /proc/meminfo, in bytes.
fn total(text: &str, names: &[&str]) -> u64 {
    let fields = text.lines().filter_map(kilobytes);
    fields
        .filter(|it| names.contains(&it.0))
        .map(|it| it.1)
        .sum()
}

fn machines_shared() -> u64 {
    total(
        &read("/proc/meminfo".into()).unwrap_or_default(),
        &["Shmem"],
    )
}

/// `major:minor`, in that radix.
fn device(text: &str, radix: u32) -> Option<u64> {
    let (major, minor) = text.split_once(':')?;
    let number = |text| u32::from_str_radix(text, radix).ok();
    Some(makedev(number(major)?, number(minor)?))
}

/// Whether a child of `vfork` still runs in its parent's memory.
fn borrows_memory(process: &Stat) -> bool {
    const KCMP_VM: i32 = 1;
    // SAFETY: it compares two processes, and takes no pointer.
    unsafe { libc::syscall(libc::SYS_kcmp, process.pid, process.parent, KCMP_VM, 0, 0) == 0 }
}

/// The line that starts an entry of /proc/PID/smaps.
struct Mapping<'a> {
    start: u64,
    end: u64,
    is_shared: bool,
    file: FileId,
    name: &'a str,
}

impl<'a> Mapping<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        Some(Self {
            start: u64::from_str_radix(start, 16).ok()?,
            end: u64::from_str_radix(end, 16).ok()?,
            is_shared: fields.next()?.ends_with('s'),
            file: (device(fields.nth(1)?, 16)?, fields.next()?.parse().ok()?),
            name: fields.next()?.trim_start(),
        })
    }

    /// Whether it is what a sandbox shares with its delegate, which is large and nearly empty.
    fn is_region(&self) -> bool {
        let name = self.name.strip_prefix("/memfd:");
        name.is_some_and(|name| name.starts_with(crate::spawn::REGION_NAME))
    }

    fn is_nameless(&self) -> bool {
        self.name.ends_with(" (deleted)") || self.name.starts_with("[anon_shmem")
    }
}

/// Shared memory that we can see only through its mappings.
#[derive(Default)]
struct Mapped {
    /// The bytes that are in page tables now. It may hold more, which other processes touched.
    resident: u64,
    /// The size of its largest mapping.
    size: u64,
}

/// One full count.
#[derive(Default)]
struct Count {
    anonymous: u64,
    /// The most that one process has of that, with what it shares.
    largest: u64,
    /// The bytes of each file in memory that has no name.
    files: HashMap<FileId, u64>,
    mapped: HashMap<FileId, Mapped>,
}

impl Count {
    fn add_open_files(&mut self, pid: i32, devices: &HashSet<u64>) {
        let entries = fs::read_dir(format!("/proc/{pid}/fd"))
            .into_iter()
            .flatten();
        // The link's text comes first, because a file's status could wait for a server.
        let is_nameless = |path: &std::path::PathBuf| {
            fs::read_link(path)
                .is_ok_and(|it| it.as_os_str().as_encoded_bytes().ends_with(b" (deleted)"))
        };
        let paths = entries
            .flatten()
            .map(|entry| entry.path())
            .filter(is_nameless);
        for file in paths.flat_map(fs::metadata) {
            if file.nlink() == 0 && devices.contains(&file.dev()) {
                self.files
                    .insert((file.dev(), file.ino()), file.blocks() * BLOCK);
            }
        }
    }

    fn add_mappings(&mut self, pid: i32, smaps: &str, devices: &HashSet<u64>) {
        let mut current = None;
        for line in smaps.lines() {
            if let Some((name, bytes)) = kilobytes(line) {
                if let (Some(file), "Pss") = (current, name) {
                    self.mapped.entry(file).or_default().resident += bytes;
                }
                continue;
            }
            let Some(mapping) = Mapping::parse(line) else {
                continue;
            };
            let Mapping {
                start, end, file, ..
            } = mapping;
            current = None;
            if !mapping.is_nameless()
                || !devices.contains(&file.0)
                || self.files.contains_key(&file)
            {
                continue;
            }
            // Only root may follow this link.
            match fs::metadata(format!("/proc/{pid}/map_files/{start:x}-{end:x}")) {
                Ok(meta) => _ = self.files.insert(file, meta.blocks() * BLOCK),
                Err(_) => {
                    // The pages that a private mapping has copied count as anonymous.
                    current = mapping.is_shared.then_some(file);
                    let size = &mut self.mapped.entry(file).or_default().size;
                    if !mapping.is_region() {
                        *size = (*size).max(end - start);
                    }
                }
            }
        }
    }

    fn add_process(&mut self, process: &Stat, devices: &HashSet<u64>) {
        let file = |name| read(format!("/proc/{}/{name}", process.pid));
        if borrows_memory(process) {
            return;
        }
        let Some(rollup) = file("smaps_rollup") else {
            // One that cannot be traced shows only this, which counts shared pages in full.
            let status = file("status").unwrap_or_default();
            self.anonymous += total(&status, &["RssAnon", "RssShmem", "VmSwap", "VmPTE"]);
            return;
        };
        self.largest = self.largest.max(total(&rollup, &["Anonymous"]));
        self.anonymous += total(&rollup, &["Pss_Anon", "SwapPss"]);
        self.anonymous += total(&file("status").unwrap_or_default(), &["VmPTE"]);
        self.add_mappings(process.pid, &file("smaps").unwrap_or_default(), devices);
    }
}

impl Gauge {
    pub fn new(keeper: i32, folders: Usage) -> io::Result<Self> {
        let mounts = read("/proc/self/mountinfo".into()).unwrap_or_default();
        let in_memory = mounts.lines().filter(|line| line.contains(" - tmpfs "));
        let devices = in_memory.filter_map(|line| device(line.split(' ').nth(2)?, 10));
        let internal = fstat(memfd_create("limen-probe", MemfdFlags::CLOEXEC)?)?.st_dev;
        let machines = machines_shared();
        Ok(Self {
            keeper,
            folders,
            devices: devices.chain([internal]).collect(),
            least_shared: machines,
            counted_at: Instant::now(),
            shared: 0,
            machines_then: machines,
        })
    }

    /// The bytes in use, and how many of those are beyond doubt.
    fn count(&mut self, processes: &[Stat]) -> (u64, u64) {
        (self.counted_at, self.machines_then) = (Instant::now(), machines_shared());
        let mut count = Count::default();
        count.add_open_files(self.keeper, &self.devices);
        (processes.iter()).for_each(|it| count.add_open_files(it.pid, &self.devices));
        (processes.iter()).for_each(|it| count.add_process(it, &self.devices));

        let all_growth = self.machines_then.saturating_sub(self.least_shared);
        let folders = self.folders.bytes_in_memory().unwrap_or(all_growth);
        let files = folders + count.files.values().sum::<u64>();
        let resident = count.mapped.values().map(|it| it.resident).sum::<u64>();
        // What a mapping holds beyond its resident pages is hidden from us. But it is no more
        // than its size, and no more than the machine's shared memory has grown by.
        let size = count.mapped.values().map(|it| it.size).sum::<u64>();
        let growth = all_growth.saturating_sub(files);
        self.shared = files + resident.max(size.min(growth));
        (count.anonymous + self.shared, count.largest + files)
    }

    /// The bytes in use. Below the limit it may be an estimate that errs on the high side,
    /// because a full count walks all page tables.
    pub fn read(&mut self, descendants: &Descendants, limit: u64) -> u64 {
        let (processes, machines) = (descendants.members(), machines_shared());
        self.least_shared = self.least_shared.min(machines);
        let resident = processes.iter().map(|it| it.resident).sum::<u64>();
        let estimate = resident + self.shared + machines.saturating_sub(self.machines_then);
        if estimate <= limit && self.counted_at.elapsed() < RECOUNT {
            return estimate;
        }
        match self.count(processes) {
            // A count is no snapshot: when a process ends meanwhile, its share is counted twice.
            (bytes, certain) if (certain..bytes).contains(&limit) => {
                bytes.min(self.count(processes).0)
            }
            (bytes, _) => bytes,
        }
    }
}
