//! Chooses what an object leaves to its own loader.

use anyhow::Result;
use libbpf_rs::btf::types::{Func, FuncProto, Ptr};
use libbpf_rs::{Btf, MapType, OpenMapMut, OpenProgram, ProgramType};

use crate::bpf::{self, Object};
use crate::btf;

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

/// The template in a map of maps stays as it is: libbpf 1.7 crashes when that is resized.
fn fit_map(mut map: OpenMapMut, assumed: &mut Vec<String>) -> Result<()> {
    bpf::unpin(&mut map);
    let name = map.name().to_string_lossy();
    match map.map_type() {
        // The verifier does not look at the size of these, and large ones are slow to make.
        MapType::RingBuf | MapType::UserRingBuf => map.set_max_entries(PAGE)?,
        MapType::Hash
        | MapType::PercpuHash
        | MapType::LruHash
        | MapType::LruPercpuHash
        | MapType::HashOfMaps
        | MapType::Sockhash
        | MapType::Queue
        | MapType::Stack
        | MapType::StackTrace => map.set_max_entries(1)?,
        // These have no size, or get one from libbpf.
        MapType::PerfEventArray
        | MapType::SkStorage
        | MapType::InodeStorage
        | MapType::TaskStorage
        | MapType::CGrpStorage
        | MapType::CgroupStorage
        | MapType::PercpuCgroupStorage => {}
        _ if map.max_entries() == 0 => {
            map.set_max_entries(1)?;
            assumed.push(format!("map {name} has 1 entry"));
        }
        _ => {}
    }
    if map.map_type() == MapType::StackTrace && map.value_size() == 0 {
        map.set_value_size(STACK_BYTES)?;
        assumed.push(format!("map {name} has values of {STACK_BYTES} bytes"));
    }
    Ok(())
}

/// The type that a program's context calls for, where its section names none.
fn infer_type(btf: &Btf, program: &OpenProgram) -> Option<(ProgramType, &'static str)> {
    let function = (btf.type_by_kind::<Func>()).find(|f| f.name() == Some(program.name()))?;
    let prototype = FuncProto::try_from(function.next_type()?).ok()?;
    let context = Ptr::try_from(btf::resolve(btf, prototype.get(0)?.ty)?).ok()?;
    let context = btf::resolve(btf, context.next_type()?.type_id())?;
    Some(match context.name()?.to_str()? {
        "xdp_md" => (ProgramType::Xdp, "xdp"),
        "__sk_buff" if program.section().to_str()?.starts_with("socket") => {
            (ProgramType::SocketFilter, "socket")
        }
        "__sk_buff" => (ProgramType::SchedCls, "tc"),
        "pt_regs" => (ProgramType::Kprobe, "kprobe"),
        "bpf_perf_event_data" => (ProgramType::PerfEvent, "perf_event"),
        "bpf_sock_ops" => (ProgramType::SockOps, "sockops"),
        _ => return None,
    })
}

/// Makes the object loadable without its loader, and says what that took.
pub fn apply(object: &mut Object) -> Result<Vec<String>> {
    let mut assumed = Vec::new();
    for map in object.maps_mut() {
        fit_map(map, &mut assumed)?;
    }
    let infer = |program: OpenProgram| {
        let untyped = matches!(program.prog_type(), ProgramType::Unspec);
        infer_type(&object.btf().filter(|_| untyped)?, &program)
    };
    let inferred: Vec<_> = object.programs().map(infer).collect();
    for (mut program, inferred) in object.programs_mut().zip(inferred) {
        if let Some((kind, name)) = inferred {
            program.set_prog_type(kind);
            let program = program.name().to_string_lossy();
            assumed.push(format!("program {program} is of type {name}"));
        }
    }
    Ok(assumed)
}
