//! The default policy's lists.

/// What any program may read.
pub const READ: &[&str] = &[
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc/alternatives",
    "/etc/debian_version",
    "/etc/gai.conf",
    "/etc/group",
    "/etc/host.conf",
    "/etc/hosts",
    "/etc/inputrc",
    "/etc/ld-musl-x86_64.path",
    "/etc/ld.so.cache",
    "/etc/locale.alias",
    "/etc/localtime",
    "/etc/mime.types",
    "/etc/mtab",
    "/etc/nsswitch.conf",
    "/etc/os-release",
    "/etc/passwd",
    "/etc/protocols",
    "/etc/python3",
    "/etc/python3.9",
    "/etc/python3.10",
    "/etc/python3.11",
    "/etc/python3.12",
    "/etc/python3.13",
    "/etc/python3.14",
    "/etc/python3.15",
    "/etc/resolv.conf",
    "/etc/services",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    "/etc/terminfo",
    "/etc/timezone",
    "/sys/devices/system/cpu/online",
    "/sys/devices/system/cpu/possible",
    "/sys/devices/system/cpu/present",
    "/sys/kernel/mm/transparent_hugepage/enabled",
    "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size",
];

/// What it may read and write, but not change.
pub const DEVICES: &[&str] = &[
    "/dev/full",
    "/dev/null",
    "/dev/ptmx",
    "/dev/random",
    "/dev/urandom",
    "/dev/zero",
];

/// What it may read of /proc.
pub const PROC: &[&str] = &[
    "cpuinfo",
    "filesystems",
    "loadavg",
    "meminfo",
    "stat",
    "sys/fs/file-max",
    "sys/fs/inotify/max_user_watches",
    "sys/fs/nr_open",
    "sys/fs/pipe-max-size",
    "sys/kernel/cap_last_cap",
    "sys/kernel/hostname",
    "sys/kernel/ngroups_max",
    "sys/kernel/osrelease",
    "sys/kernel/ostype",
    "sys/kernel/pid_max",
    "sys/kernel/random/uuid",
    "sys/net/core/somaxconn",
    "sys/vm/max_map_count",
    "sys/vm/overcommit_memory",
    "uptime",
    "version",
];

/// What it may read of /proc/self.
pub const PROC_SELF: &[&str] = &[
    "cgroup",
    "cmdline",
    "comm",
    "maps",
    "mountinfo",
    "mounts",
    "oom_score_adj",
    "smaps",
    "smaps_rollup",
    "stat",
    "statm",
    "status",
];

/// Folders that it may only examine and enter: systemd's NSS module goes through them one by one.
pub const TRAVERSABLE: &[&str] = &["/run/systemd"];

/// Programs do without these if they are missing, but give up if they are denied. They may
/// hold secrets, so without a grant they seem missing.
pub const OPTIONAL: &[&str] = &["/etc/gitconfig"];

/// Libraries try these as a matter of routine and do without, so a denial earns no hint.
pub const PROBES: &[&str] = &[
    "/dev/tty",
    "/etc/ld.so.preload",
    "/etc/selinux",
    "/etc/userdb",
    "/proc",
    "/run/host",
    "/run/nscd",
    "/run/systemd/userdb",
    "/run/userdb",
    "/sys",
    "/var/lib/sss",
    "/var/run/nscd",
];
