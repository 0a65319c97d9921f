//! What the report plots, with each paper's figures.

/// Figures of one measure, side by side.
pub struct Chart {
    pub title: &'static str,
    /// The part of `limen bench` that measures it.
    pub part: &'static str,
    pub measure: &'static str,
    pub method: &'static str,
    /// The paper, and the kind of its figures.
    pub paper: &'static str,
    pub peer: &'static str,
    pub rows: &'static [Row],
}

pub struct Row {
    pub label: &'static str,
    /// The figures' name in `--json`.
    pub name: &'static str,
    pub paper: Option<f64>,
    /// A variant, or `A over B` for the quotient of two.
    pub ours: &'static str,
    /// Likewise, or empty.
    pub peer: &'static str,
}

const fn row(
    label: &'static str,
    name: &'static str,
    paper: Option<f64>,
    [ours, peer]: [&'static str; 2],
) -> Row {
    Row {
        label,
        name,
        paper,
        ours,
        peer,
    }
}

const SGXKERNEL: &str = "SGXKernel, by Tian et al.: time on hardware, in an enclave";
const SBPF: &str = "SBPF, by Kong et al.: time on hardware";
const RATES: [&str; 2] = ["limen/native", "gvisor/native"];
const COSTS: [&str; 2] = ["native/limen", "native/gvisor"];
const RING: [&str; 2] = [
    "user-ringbuf/limen",
    "user-ringbuf over user-ringbuf-one-record",
];
const TUNED: [&str; 2] = ["fresh/batched", "untuned over batched"];
const USES: [&str; 2] = ["anycall/plain", "io_uring/plain"];
const MODELLED: [&str; 2] = ["anycall-model/plain", "io_uring/plain"];
const REFUSED: [&str; 2] = ["verifence-refuses over files", "7.3-refuses over files"];
const MEAN: [&str; 2] = ["geometric-mean", ""];
const OVERHEAD: [&str; 2] = ["on-overhead", ""];
const DELEGATES: [&str; 2] = ["anycall/epoll", "uring over epoll"];

pub const CHARTS: &[Chart] = &[
    Chart {
        title: "AnyCall",
        part: "anycall",
        measure: "Cost against plain calls; less is better",
        method: "Medians of interleaved rounds on tmpfs, with SafeFetch on and without the routine's load.",
        paper: "AnyCall, by Gerhorst et al.: time on an i5-6260U with page-table isolation",
        peer: "io_uring",
        rows: &[
            row(
                "getpid, 300 in a run",
                "getpid-300",
                Some(1.0 / 55.0),
                ["anycall/plain", ""],
            ),
            row(
                "Open and close, 300 files",
                "open-close-300",
                Some(0.64),
                ["anycall/plain", "io_uring over plain"],
            ),
            row(
                "File search",
                "search",
                Some(0.76),
                ["anycall/sys-burst", "io_uring over sys-burst"],
            ),
        ],
    },
    Chart {
        title: "AnyCall: a backup and an event loop",
        part: "uses",
        measure: "Cost against plain calls; less is better",
        method: "The examples of the manual, once they are loaded, with SafeFetch on.",
        paper: "",
        peer: "io_uring",
        rows: &[
            row("Copying small files", "backup", None, ["anycall/plain", ""]),
            row("Echo, 1 connection", "echo-1", None, USES),
            row("Echo, 32 connections", "echo-32", None, USES),
        ],
    },
    Chart {
        title: "AnyCall: projected time",
        part: "projection",
        measure: "Time against plain calls; less is better",
        method: "A guest's counts, at the prices that this machine has for an instruction, a crossing and a barrier.",
        paper: "",
        peer: "io_uring, as measured on hardware",
        rows: &[
            row("getpid", "time-getpid", None, MODELLED),
            row("find", "time-find", None, MODELLED),
            row(
                "Copying small files",
                "time-backup",
                None,
                ["anycall-model/plain", ""],
            ),
            row("Echo, 32 connections", "time-echo-32", None, MODELLED),
        ],
    },
    Chart {
        title: "limen find on a stock kernel",
        part: "anycall",
        measure: "Milliseconds for the whole command; less is better",
        method: "Medians of interleaved rounds on a warm tree, with io_uring.",
        paper: "",
        peer: "ripgrep",
        rows: &[
            row("Wall time", "native-search", None, ["io_uring", "ripgrep"]),
            row(
                "CPU time",
                "native-search-cpu",
                None,
                ["io_uring", "ripgrep"],
            ),
        ],
    },
    Chart {
        title: "Library OS: Redis and large transfers",
        part: "libos",
        measure: "Throughput against native Linux; more is better",
        method: "Medians of the rounds' own ratios. Ours is the process back end, with no enclave. \
                 Redis and its whole sandbox share one CPU.",
        paper: SGXKERNEL,
        peer: "gVisor",
        rows: &[
            row(
                "Redis, mean of eight tests",
                "redis-geomean",
                Some(0.77),
                RATES,
            ),
            row("Writes of 64 KiB", "write-65536", Some(0.7), RATES),
            row("Reads of 64 KiB", "read-65536", Some(0.7), RATES),
        ],
    },
    Chart {
        title: "Library OS: calls and threads",
        part: "libos",
        measure: "Speed against native Linux; more is better",
        method: "Medians of the rounds' own ratios, with a spare core for the delegate.",
        paper: SGXKERNEL,
        peer: "gVisor",
        rows: &[
            row("Thread switch", "switch", Some(4.3), COSTS),
            row("getppid", "getppid-1t", None, COSTS),
            row("fstat", "fstat-1t", None, COSTS),
            row("Open and close", "open-close-1t", None, COSTS),
        ],
    },
    Chart {
        title: "SBPF: the ring",
        part: "sbpf",
        measure: "Speed against the BPF user ring buffer with a record for each int; more is better",
        method: "One thread pushes the ints, and one system call adds them up. The paper's figures are the ends of its range.",
        paper: SBPF,
        peer: "The user ring buffer, with all ints in one record",
        rows: &[
            row("32 ints", "ring-32", Some(1.26), RING),
            row("256 ints", "ring-256", Some(5.23), RING),
        ],
    },
    Chart {
        title: "SBPF: tuning PyPy's JIT",
        part: "sbpf",
        measure: "Time with fresh updates against batched ones; less is better",
        method: "Each run is a new process. The workloads are our own, of the paper's kinds.",
        paper: SBPF,
        peer: "No tuning",
        rows: &[
            row("An asynchronous API", "pypy-api", Some(0.97), TUNED),
            row("A blog", "pypy-blog", Some(0.96), TUNED),
            row("A WSGI gateway", "pypy-gateway", Some(0.93), TUNED),
            row("A content manager", "pypy-cms", Some(0.89), TUNED),
        ],
    },
    Chart {
        title: "SBPF: statfs through slots",
        part: "sbpf",
        measure: "Cost against the plain call; less is better",
        method: "Paths on tmpfs, with both trips through the VM and SafeFetch off.",
        paper: SBPF,
        peer: "",
        rows: &[
            row(
                "A path of 9 bytes",
                "statfs-9",
                Some(0.92),
                ["limen/plain", ""],
            ),
            row(
                "A path of 243 bytes",
                "statfs-243",
                Some(0.96),
                ["limen/plain", ""],
            ),
        ],
    },
    Chart {
        title: "VeriFence: refusals",
        part: "verifence",
        measure: "Share of the objects that load undefended and are refused with the defences; less is better",
        method: "Each object is loaded in a guest, with each kind of defence. The corpus is not the paper's.",
        paper: "VeriFence, by Gerhorst et al.: a count over 364 objects",
        peer: "Linux 7.3's own defences",
        rows: &[
            row("All objects", "corpus/all", Some(0.04), REFUSED),
            row("Applications", "corpus/applications", Some(0.0), REFUSED),
        ],
    },
    Chart {
        title: "VeriFence: barriers",
        part: "verifence",
        measure: "Barriers in the translated code; less is better",
        method: "Over the objects that both kinds of defence accept.",
        paper: "",
        peer: "Linux 7.3's own defences",
        rows: &[row(
            "All objects",
            "barriers/all",
            None,
            ["verifence", "7.3"],
        )],
    },
    Chart {
        title: "SafeFetch",
        part: "safefetch",
        measure: "Overhead in percent; less is better",
        method: "One kernel, booted with SafeFetch off and on. The operations follow LMbench's and OSBench's.",
        paper: "SafeFetch, by Duta et al.: time on an i7-6700",
        peer: "",
        rows: &[
            row("Latency, geometric mean", "latency", Some(4.4), MEAN),
            row("OSBench, geometric mean", "osbench", Some(1.3), MEAN),
            row("Pipe", "bandwidth/pipe", Some(5.1), OVERHEAD),
            row("Unix stream", "bandwidth/unix", Some(8.4), OVERHEAD),
            row("Redis SET", "application/redis-set", Some(2.4), OVERHEAD),
            row(
                "nginx, 1 KiB page",
                "application/nginx-1k",
                Some(1.3),
                OVERHEAD,
            ),
        ],
    },
    Chart {
        title: "Together: the delegate as one AnyCall",
        part: "delegates",
        measure: "Cost of a Redis request against --io epoll; less is better",
        method: "A client sends PING on every connection and then reads every reply. It counts too. SafeFetch is on.",
        paper: "",
        peer: "--io uring",
        rows: &[
            row("16 connections", "delegate-16", None, DELEGATES),
            row("128 connections", "delegate-128", None, DELEGATES),
        ],
    },
];
