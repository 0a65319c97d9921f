//! The kernel's functions that have a model, by their symbols.

use crate::program::MapKind;

/// How a function is modelled.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Helper {
    /// A lookup in any map, or the function that serves one type only.
    Lookup(Option<MapKind>),
    /// The lookup in a hash map that returns the element and not its value.
    LookupElement,
    /// An update of any map, or the function that serves one type only.
    Update(Option<MapKind>),
    /// `bpf_tail_call`. Where it succeeds, the program calls itself.
    TailCall,
    /// `bpf_ringbuf_reserve`.
    Reserve,
    /// `bpf_anycall_map` or its read-only form.
    MapUser,
    /// The end of what either of those gave.
    Release,
    /// `bpf_ringbuf_output`.
    Output,
    /// `bpf_skb_load_bytes`, which clears its buffer when it fails.
    LoadSkbBytes,
    /// `bpf_xdp_load_bytes`, which does not.
    LoadXdpBytes,
    /// `bpf_get_prandom_u32`.
    Random,
    /// `bpf_loop`, where it is not inlined.
    Loop,
    /// `bpf_for_each_map_elem`.
    ForEach,
    /// The start of an iterator over numbers, whose state has so many words.
    IteratorNew(usize),
    /// Its next number.
    IteratorNext(usize),
    /// Its end.
    IteratorDestroy(usize),
    /// `bpf_dynptr_from_mem`.
    DynptrFromMemory,
    /// `bpf_dynptr_from_skb` or `bpf_dynptr_from_xdp`.
    DynptrFromPacket,
    /// `bpf_dynptr_read`.
    DynptrRead,
    /// `bpf_dynptr_write`.
    DynptrWrite,
    /// `bpf_dynptr_data`.
    DynptrData,
    /// `bpf_dynptr_slice` or its writable form.
    DynptrSlice,
    /// A function of which only the arguments and the kind of result matter.
    ///
    /// The arguments are `n` a number, `c` the context, `m` a map, `k` a key of that map, `l` a lock or another 4 bytes,
    /// `i` memory that is read and `o` memory that is written, each with its size in
    /// the next argument. After `>`, the result is `n` any number,
    /// `s` 0 or an error, `l` a length within the last size, `p` a pointer into the kernel,
    /// `q` that or NULL, or `c` the context.
    Plain(&'static str),
}

/// Signatures, each with the symbols that have it. `bpf_` is left out.
const PLAIN: [(&str, &str); 33] = [
    (
        ">n",
        "get_current_pid_tgid get_current_uid_gid get_current_cgroup_id get_smp_processor_id \
        get_raw_cpu_id get_numa_node_id ktime_get_ns ktime_get_boot_ns ktime_get_coarse_ns \
        ktime_get_tai_ns jiffies64",
    ),
    (">p", "get_current_task get_current_task_btf"),
    (">c", "anycall_context"),
    ("n>n", "get_socket_ptr_cookie"),
    ("n>s", "send_signal send_signal_thread sk_release"),
    ("n>p", "task_pt_regs this_cpu_ptr"),
    ("nn>p", "per_cpu_ptr"),
    ("nn>n", "redirect xdp_redirect"),
    ("nnnnn>n", "anycall_syscall"),
    (
        "c>n",
        "get_attach_cookie_trace get_attach_cookie_pe get_attach_cookie_tracing \
        get_func_ip_kprobe get_func_ip_tracing get_socket_cookie xdp_get_buff_len get_hash_recalc",
    ),
    (
        "cn>s",
        "xdp_adjust_head xdp_adjust_tail xdp_adjust_meta skb_pull_data csum_level",
    ),
    ("cnnn>s", "skb_adjust_room"),
    ("cnnnn>s", "l3_csum_replace"),
    ("cnl>s", "skb_check_mtu"),
    ("cinnn>q", "tc_sk_lookup_udp tc_skc_lookup_tcp"),
    ("ninin>s", "tcp_check_syncookie"),
    ("cnin>s", "xdp_store_bytes skb_store_bytes"),
    ("cinn>n", "xdp_fib_lookup skb_fib_lookup"),
    ("on>s", "get_current_comm"),
    (
        "onn>s",
        "probe_read_kernel probe_read_user probe_read_compat copy_from_user \
        anycall_copy_from_user",
    ),
    (
        "onn>l",
        "probe_read_kernel_str probe_read_user_str probe_read_compat_str",
    ),
    (
        "conn>l",
        "get_stack get_stack_tp get_stack_pe get_stack_raw_tp",
    ),
    ("nin>s", "anycall_copy_to_user probe_write_user"),
    ("nnon>s", "get_ns_current_pid_tgid"),
    ("in>s", "trace_printk"),
    ("inin>s", "trace_vprintk"),
    ("ininn>n", "csum_diff"),
    ("l>n", "spin_lock spin_unlock"),
    (
        "cmn>n",
        "get_stackid get_stackid_tp get_stackid_pe get_stackid_raw_tp",
    ),
    (
        "cmnin>s",
        "perf_event_output perf_event_output_tp perf_event_output_raw_tp \
        event_output_data xdp_event_output skb_event_output",
    ),
    ("mn>s", "current_task_under_cgroup perf_event_read"),
    (
        "mnn>n",
        "xdp_redirect_map dev_map_redirect dev_hash_map_redirect cpu_map_redirect \
        xsk_map_redirect",
    ),
    (
        "mk>s",
        "map_delete_elem htab_map_delete_elem htab_lru_map_delete_elem \
        array_map_delete_elem trie_delete_elem stack_map_delete_elem",
    ),
];

impl Helper {
    /// The immediate of a tail call, which is an instruction and has no address.
    pub const TAIL_CALL: i32 = 12;

    /// The helper that a kernel symbol stands for.
    pub fn named(symbol: &str) -> Option<Self> {
        let name = symbol.strip_prefix("bpf_").unwrap_or(symbol);
        Some(match name {
            "map_lookup_elem" => Self::Lookup(None),
            "array_map_lookup_elem" => Self::Lookup(Some(MapKind::Array)),
            "percpu_array_map_lookup_elem" => Self::Lookup(Some(MapKind::PerCpuArray)),
            "htab_map_lookup_elem" => Self::Lookup(Some(MapKind::Hash)),
            "htab_lru_map_lookup_elem"
            | "htab_percpu_map_lookup_elem"
            | "htab_lru_percpu_map_lookup_elem"
            | "trie_lookup_elem"
            | "dev_map_lookup_elem"
            | "dev_map_hash_lookup_elem"
            | "cpu_map_lookup_elem" => Self::Lookup(None),
            "__htab_map_lookup_elem" => Self::LookupElement,
            "array_map_update_elem" => Self::Update(Some(MapKind::Array)),
            "htab_map_update_elem" => Self::Update(Some(MapKind::Hash)),
            "map_update_elem"
            | "htab_lru_map_update_elem"
            | "htab_percpu_map_update_elem"
            | "htab_lru_percpu_map_update_elem"
            | "trie_update_elem" => Self::Update(None),
            "tail_call" => Self::TailCall,
            "ringbuf_reserve" => Self::Reserve,
            "anycall_map" | "anycall_map_rdonly" => Self::MapUser,
            "ringbuf_submit" | "ringbuf_discard" | "anycall_unmap" => Self::Release,
            "ringbuf_output" => Self::Output,
            "skb_load_bytes" => Self::LoadSkbBytes,
            "xdp_load_bytes" => Self::LoadXdpBytes,
            "user_rnd_u32" => Self::Random,
            "loop" => Self::Loop,
            "for_each_map_elem" | "for_each_array_elem" => Self::ForEach,
            "iter_num_new" => Self::IteratorNew(1),
            "iter_num_next" => Self::IteratorNext(1),
            "iter_num_destroy" => Self::IteratorDestroy(1),
            "iter_anycall_new" => Self::IteratorNew(2),
            "iter_anycall_next" => Self::IteratorNext(2),
            "iter_anycall_destroy" => Self::IteratorDestroy(2),
            "dynptr_from_mem" => Self::DynptrFromMemory,
            "dynptr_from_skb" | "dynptr_from_skb_rdonly" | "dynptr_from_xdp" => {
                Self::DynptrFromPacket
            }
            "dynptr_read" => Self::DynptrRead,
            "dynptr_write" => Self::DynptrWrite,
            "dynptr_data" => Self::DynptrData,
            "dynptr_slice" | "dynptr_slice_rdwr" => Self::DynptrSlice,
            // The kernel has bound a call with a constant number.
            _ if name.starts_with("anycall_bound_") => return Self::named("anycall_syscall"),
            _ => {
                let has_it = |row: &&(&str, &str)| row.1.split_whitespace().any(|it| it == name);
                Self::Plain(PLAIN.iter().find(has_it)?.0)
            }
        })
    }
}
