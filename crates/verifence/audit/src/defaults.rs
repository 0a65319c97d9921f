//! Chooses what an object leaves to its own loader.

use libbpf_sys as sys;

use crate::bpf::{Map, Object, Program};

const PAGE: u32 = 4096;
/// The kernel's `PERF_MAX_STACK_DEPTH` addresses.
const STACK_BYTES: u32 = 127 * 8;

/// As [`apply`] does, but keeps the sizes that the object chose, and leaves room for real stacks.
pub fn fit_for_running(map: Map) {
    map.keep_private();
    if map.kind() == sys::BPF_MAP_TYPE_STACK_TRACE && map.value_size() == 0 {
        map.set_value_size(STACK_BYTES);
        map.set_entries(1024);
    }
}

/// The template in a map of maps stays as it is: libbpf 1.7 crashes when that is resized.
fn fit_map(map: Map, assumed: &mut Vec<String>) {
    map.keep_private();
    match map.kind() {
        // The verifier does not look at the size of these, and large ones are slow to make.
        sys::BPF_MAP_TYPE_RINGBUF | sys::BPF_MAP_TYPE_USER_RINGBUF => map.set_entries(PAGE),
        sys::BPF_MAP_TYPE_HASH
        | sys::BPF_MAP_TYPE_PERCPU_HASH
        | sys::BPF_MAP_TYPE_LRU_HASH
        | sys::BPF_MAP_TYPE_LRU_PERCPU_HASH
        | sys::BPF_MAP_TYPE_HASH_OF_MAPS
        | sys::BPF_MAP_TYPE_SOCKHASH
        | sys::BPF_MAP_TYPE_QUEUE
        | sys::BPF_MAP_TYPE_STACK
        | sys::BPF_MAP_TYPE_STACK_TRACE => map.set_entries(1),
        // These have no size, or get one from libbpf.
        sys::BPF_MAP_TYPE_PERF_EVENT_ARRAY
        | sys::BPF_MAP_TYPE_SK_STORAGE
        | sys::BPF_MAP_TYPE_INODE_STORAGE
        | sys::BPF_MAP_TYPE_TASK_STORAGE
        | sys::BPF_MAP_TYPE_CGRP_STORAGE
        | sys::BPF_MAP_TYPE_CGROUP_STORAGE
        | sys::BPF_MAP_TYPE_PERCPU_CGROUP_STORAGE => {}
        _ if map.entries() == 0 => {
            map.set_entries(1);
            assumed.push(format!("map {} has 1 entry", map.name()));
        }
        _ => {}
    }
    if map.kind() == sys::BPF_MAP_TYPE_STACK_TRACE && map.value_size() == 0 {
        map.set_value_size(STACK_BYTES);
        assumed.push(format!(
            "map {} has values of {STACK_BYTES} bytes",
            map.name()
        ));
    }
}

/// The type that a program's context calls for, where its section names none.
fn guess_kind(object: &Object, program: Program) -> Option<(sys::bpf_prog_type, &'static str)> {
    let btf = object.btf()?;
    let prototype = btf.find(sys::BTF_KIND_FUNC, &program.name())?.target()?;
    let context = btf.resolve(*prototype.rest.get(1)?)?;
    if context.kind != sys::BTF_KIND_PTR {
        return None;
    }
    Some(match context.target()?.name() {
        b"xdp_md" => (sys::BPF_PROG_TYPE_XDP, "xdp"),
        b"__sk_buff" if program.section().starts_with("socket") => {
            (sys::BPF_PROG_TYPE_SOCKET_FILTER, "socket")
        }
        b"__sk_buff" => (sys::BPF_PROG_TYPE_SCHED_CLS, "tc"),
        b"pt_regs" => (sys::BPF_PROG_TYPE_KPROBE, "kprobe"),
        b"bpf_perf_event_data" => (sys::BPF_PROG_TYPE_PERF_EVENT, "perf_event"),
        b"bpf_sock_ops" => (sys::BPF_PROG_TYPE_SOCK_OPS, "sockops"),
        _ => return None,
    })
}

/// Makes the object loadable without its loader, and says what that took.
pub fn apply(object: &Object) -> Vec<String> {
    let mut assumed = Vec::new();
    for map in object.maps() {
        fit_map(map, &mut assumed);
    }
    let untyped = |program: &Program| program.kind() == sys::BPF_PROG_TYPE_UNSPEC;
    for program in object.programs().filter(untyped) {
        if let Some((kind, name)) = guess_kind(object, program) {
            program.set_kind(kind);
            assumed.push(format!("program {} is of type {name}", program.name()));
        }
    }
    assumed
}
