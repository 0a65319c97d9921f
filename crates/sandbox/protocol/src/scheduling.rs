//! How the host schedules a process, as it lies in a slot's buffer.

/// The bytes of an affinity mask, which are those of the C library's `cpu_set_t`.
pub const MASK: usize = 128;
/// The bytes of an encoded [`Scheduling`].
pub const SIZE: usize = 16 + MASK;

const IDLE: u32 = 5;
const DEADLINE: u32 = 6;
const RESET_ON_FORK: u32 = 0x4000_0000;
const REALTIME_IO: u32 = 1;

/// A thread's priorities and CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scheduling {
    /// From -20 to 19.
    pub nice: i32,
    /// `SCHED_*`, perhaps with `SCHED_RESET_ON_FORK`.
    pub policy: u32,
    /// That of a real-time policy, or 0.
    pub priority: u32,
    /// As `ioprio_get` gives it.
    pub io_priority: u32,
    /// A bit for each CPU.
    pub affinity: [u8; MASK],
}

impl Scheduling {
    /// Whether a process without privilege, and with that `RLIMIT_NICE`, may go from `old` to this.
    pub fn may_follow(&self, old: &Self, limit: u64) -> bool {
        let is_idle = |it: &Self| it.policy & !RESET_ON_FORK == IDLE;
        let gains = self.nice < old.nice || (is_idle(old) && !is_idle(self));
        let stays_ordinary = self.priority == 0 && self.policy & !RESET_ON_FORK != DEADLINE;
        (!gains || u64::from((20 - self.nice).unsigned_abs()) <= limit)
            && (stays_ordinary || (self.policy, self.priority) == (old.policy, old.priority))
            && ((self.io_priority >> 13) & 7 != REALTIME_IO || self.io_priority == old.io_priority)
            && self.policy & RESET_ON_FORK >= old.policy & RESET_ON_FORK
    }

    /// For the buffer.
    pub fn encode(&self) -> [u8; SIZE] {
        let [policy, priority, io] = [self.policy, self.priority, self.io_priority];
        let [policy, priority, io] = [policy, priority, io].map(u32::to_ne_bytes);
        let mut bytes = [0; SIZE];
        bytes[..16].copy_from_slice([self.nice.to_ne_bytes(), policy, priority, io].as_flattened());
        bytes[16..].copy_from_slice(&self.affinity);
        bytes
    }

    /// From a private copy of the buffer. Any bytes give a value, with `nice` in its range.
    pub fn decode(bytes: &[u8; SIZE]) -> Self {
        let word = |index: usize| core::array::from_fn(|at| bytes[4 * index + at]);
        Self {
            nice: i32::from_ne_bytes(word(0)).clamp(-20, 19),
            policy: u32::from_ne_bytes(word(1)),
            priority: u32::from_ne_bytes(word(2)),
            io_priority: u32::from_ne_bytes(word(3)),
            affinity: core::array::from_fn(|at| bytes[16 + at]),
        }
    }
}

/// Whether the host's kernel enforces this `RLIMIT_*` on the sandbox. The library OS enforces
/// those on the stack, core files, descriptors, the address space and queued signals.
pub fn is_hosts_limit(resource: u32) -> bool {
    resource < 16 && !matches!(resource, 3 | 4 | 7 | 9 | 11)
}
