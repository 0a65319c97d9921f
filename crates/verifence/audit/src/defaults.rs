//! Chooses what an object's maps leave to its own loader.

use anyhow::Result;
use libbpf_rs::{MapType, OpenMapMut};

use crate::bpf::{self, Object};

const PAGE: u32 = 4096;
/// The kernel's `PERF_MAX_STACK_DEPTH` addresses.
const STACK_BYTES: u32 = 127 * 8;

/// As [`apply`] does, but keeps the sizes that the object chose, and leaves room for real stacks.
pub fn fit_for_running(mut map: OpenMapMut) -> Result<()> {
    bpf::unpin(&mut map);
    if map.map_type() == MapType::StackTrace && map.value_size() == 0 {
        map.set_value_size(STACK_BYTES)?;
        map.set_max_entries(1024)?;
    }
    Ok(())
}

/// The size that is enough for a map whose size the verifier does not look at. Large ones are
/// slow to make, and a CPU map may not have more entries than the kernel has room for CPUs.
fn least_entries(kind: MapType) -> Option<u32> {
    match kind {
        MapType::RingBuf | MapType::UserRingBuf => Some(PAGE),
        MapType::Hash
        | MapType::PercpuHash
        | MapType::LruHash
        | MapType::LruPercpuHash
        | MapType::HashOfMaps
        | MapType::Sockhash
        | MapType::Cpumap
        | MapType::Queue
        | MapType::Stack
        | MapType::StackTrace => Some(1),
        _ => None,
    }
}

/// Whether maps of this type have no size, or get one from libbpf.
fn needs_no_size(kind: MapType) -> bool {
    matches!(
        kind,
        MapType::PerfEventArray
            | MapType::SkStorage
            | MapType::InodeStorage
            | MapType::TaskStorage
            | MapType::CGrpStorage
            | MapType::CgroupStorage
            | MapType::PercpuCgroupStorage
    )
}

/// The only sizes of key and value that the kernel takes. cilium/ebpf fills them in, and lets the
/// `value` of a buffer name the type of its records.
fn fixed_sizes(map: &OpenMapMut) -> (u32, u32) {
    let (key, value) = (map.key_size(), map.value_size());
    match map.map_type() {
        MapType::RingBuf | MapType::UserRingBuf => (0, 0),
        MapType::PerfEventArray => (4, 4),
        MapType::ProgArray | MapType::ArrayOfMaps | MapType::HashOfMaps if value == 0 => (key, 4),
        MapType::StackTrace if value == 0 => (key, STACK_BYTES),
        _ => (key, value),
    }
}

/// Makes the maps possible without the object's loader, and says what that took.
///
/// The model in a map of maps stays as it is: libbpf 1.7 crashes when that is resized.
pub fn apply(object: &mut Object) -> Result<Vec<String>> {
    let (mut assumed, mut smaller, mut unpinned) = (Vec::new(), Vec::new(), Vec::new());
    for mut map in object.maps_mut() {
        let (name, kind) = (map.name().to_string_lossy(), map.map_type());
        if bpf::unpin(&mut map) {
            unpinned.push(name.clone());
        }
        match (map.max_entries(), least_entries(kind)) {
            (0, least) if !needs_no_size(kind) => {
                let entries = least.unwrap_or(1);
                map.set_max_entries(entries)?;
                assumed.push(format!(
                    "map {name} has no size, and gets max_entries {entries}"
                ));
            }
            (entries, Some(least)) if entries > least => {
                map.set_max_entries(least)?;
                smaller.push(name.clone());
            }
            _ => {}
        }
        let (key, value) = fixed_sizes(&map);
        if (key, value) != (map.key_size(), map.value_size()) {
            map.set_key_size(key)?;
            map.set_value_size(value)?;
            assumed.push(format!(
                "map {name} has keys of {key} bytes and values of {value} bytes"
            ));
        }
    }
    let lists = [
        (smaller, "are made small, which the verifier does not see"),
        (unpinned, "are not pinned"),
    ];
    for (names, what) in lists.iter().filter(|(names, _)| !names.is_empty()) {
        assumed.push(format!("these maps {what}: {}", names.join(", ")));
    }
    Ok(assumed)
}
