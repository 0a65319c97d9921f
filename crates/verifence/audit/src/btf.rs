//! Questions about types that libbpf-rs does not answer, or not safely for a damaged object.

use std::ffi::CStr;

use libbpf_rs::btf::types::{Enum, Enum64};
use libbpf_rs::btf::{BtfType, TypeId};
use libbpf_rs::{AsRawLibbpf, Btf, libbpf_sys as sys};

/// The string at this offset, which is empty for a bad one.
pub fn string(btf: &Btf, offset: u32) -> String {
    // SAFETY: `btf` is borrowed, and libbpf checks the offset.
    let text = unsafe { sys::btf__name_by_offset(btf.as_libbpf_object().as_ptr(), offset) };
    if text.is_null() {
        return String::new();
    }
    // SAFETY: what is not NULL is a C string in `btf`.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}

/// The type behind typedefs, qualifiers and a variable. Unlike libbpf-rs, it survives a cycle.
pub fn resolve<'a>(btf: &'a Btf, id: TypeId) -> Option<BtfType<'a>> {
    // SAFETY: `btf` is borrowed, and libbpf checks the ID and bounds the chain.
    let id = unsafe { sys::btf__resolve_type(btf.as_libbpf_object().as_ptr(), id.into()) };
    btf.type_by_id(u32::try_from(id).ok()?.into())
}

pub fn size(btf: &Btf, id: TypeId) -> Option<u64> {
    // SAFETY: `btf` is borrowed, and libbpf checks the ID and bounds the chain.
    let size = unsafe { sys::btf__resolve_size(btf.as_libbpf_object().as_ptr(), id.into()) };
    size.try_into().ok()
}

pub fn is_named(of: &BtfType, name: &str) -> bool {
    of.name().is_some_and(|found| found == name)
}

/// The value of this name, if `of` is an enum that has it.
pub fn enumerator(of: BtfType, name: &str) -> Option<i128> {
    let name = Some(name.as_ref());
    if let Ok(narrow) = Enum::try_from(of) {
        let found = narrow.iter().find(|entry| entry.name == name)?;
        return Some(found.value.into());
    }
    let wide = Enum64::try_from(of).ok()?;
    let found = wide.iter().find(|entry| entry.name == name)?;
    Some(found.value)
}
