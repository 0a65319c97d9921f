//! Reads types through libbpf, which has checked their layout.

use std::ffi::CStr;
use std::ptr::NonNull;

use anyhow::{Context, Result};
use libbpf_sys as sys;

/// A view of an object's or the kernel's types.
#[derive(Clone, Copy)]
pub struct Btf<'a>(pub &'a sys::btf);

/// The running kernel's types.
pub struct Vmlinux(NonNull<sys::btf>);

impl Vmlinux {
    pub fn load() -> Result<Self> {
        // SAFETY: it takes no arguments, and the result is checked.
        let btf = NonNull::new(unsafe { sys::btf__load_vmlinux_btf() });
        btf.map(Self).context("this kernel has no BTF")
    }

    pub fn types(&self) -> Btf<'_> {
        // SAFETY: it lives until `self` is dropped.
        Btf(unsafe { self.0.as_ref() })
    }
}

impl Drop for Vmlinux {
    fn drop(&mut self) {
        // SAFETY: we own it, and no view outlives `self`.
        unsafe { sys::btf__free(self.0.as_ptr()) }
    }
}

/// One type. See Documentation/bpf/btf.rst.
#[derive(Clone, Copy)]
pub struct Type<'a> {
    btf: Btf<'a>,
    id: u32,
    pub kind: u32,
    /// Signedness for an enum. For a struct or a union, that members give their widths.
    pub flag: bool,
    name: u32,
    size_or_type: u32,
    /// The words that follow the header.
    pub rest: &'a [u32],
}

impl<'a> Btf<'a> {
    pub fn string(self, offset: u32) -> &'a [u8] {
        // SAFETY: libbpf gives NULL for a bad offset, or else a C string that lives with the BTF.
        unsafe {
            let text = sys::btf__name_by_offset(self.0, offset);
            if text.is_null() {
                return b"";
            }
            CStr::from_ptr(text).to_bytes()
        }
    }

    pub fn get(self, id: u32) -> Option<Type<'a>> {
        // SAFETY: libbpf gives NULL for a bad ID.
        let start = unsafe { sys::btf__type_by_id(self.0, id) }.cast::<[u32; 3]>();
        // SAFETY: a type starts with three aligned words, and lives with the BTF.
        let &[name, info, size_or_type] = unsafe { start.as_ref() }?;
        let (kind, count) = ((info >> 24) & 0x1f, info as usize & 0xffff);
        let words = match kind {
            sys::BTF_KIND_INT => 1,
            sys::BTF_KIND_ARRAY => 3,
            sys::BTF_KIND_ENUM | sys::BTF_KIND_FUNC_PROTO => 2 * count,
            sys::BTF_KIND_STRUCT
            | sys::BTF_KIND_UNION
            | sys::BTF_KIND_DATASEC
            | sys::BTF_KIND_ENUM64 => 3 * count,
            _ => 0,
        };
        // SAFETY: libbpf checked that this much follows a type of this kind.
        let rest = unsafe { std::slice::from_raw_parts(start.add(1).cast(), words) };
        Some(Type {
            btf: self,
            id,
            kind,
            flag: info >> 31 != 0,
            name,
            size_or_type,
            rest,
        })
    }

    /// The type behind typedefs, qualifiers and a variable.
    pub fn resolve(self, id: u32) -> Option<Type<'a>> {
        // SAFETY: libbpf checks the ID, and bounds the chain.
        let id = unsafe { sys::btf__resolve_type(self.0, id) };
        self.get(id.try_into().ok()?)
    }

    pub fn all(self, kind: u32) -> impl Iterator<Item = Type<'a>> {
        let types = (1..).map_while(move |id| self.get(id));
        types.filter(move |found| found.kind == kind)
    }

    pub fn find(self, kind: u32, name: &str) -> Option<Type<'a>> {
        self.all(kind).find(|found| found.name() == name.as_bytes())
    }

    /// The value of this name in whichever enum has it.
    pub fn enumerator(self, name: &str) -> Option<i128> {
        let mut enums = (self.all(sys::BTF_KIND_ENUM)).chain(self.all(sys::BTF_KIND_ENUM64));
        enums.find_map(|found| found.enumerator(name))
    }
}

impl<'a> Type<'a> {
    pub fn name(self) -> &'a [u8] {
        self.btf.string(self.name)
    }

    pub fn size(self) -> Option<u64> {
        // SAFETY: the ID is this type's.
        (unsafe { sys::btf__resolve_size(self.btf.0, self.id) }.try_into()).ok()
    }

    /// What a pointer points to, or a function's prototype.
    pub fn target(self) -> Option<Self> {
        self.btf.resolve(self.size_or_type)
    }

    /// The value of this name, if this is an enum that has it.
    pub fn enumerator(self, name: &str) -> Option<i128> {
        let words = match self.kind {
            sys::BTF_KIND_ENUM => 2,
            sys::BTF_KIND_ENUM64 => 3,
            _ => return None,
        };
        let mut entries = self.rest.chunks(words);
        let entry = entries.find(|entry| self.btf.string(entry[0]) == name.as_bytes())?;
        let value = (entry[1..].iter().rev()).fold(0, |all, &word| (all << 32) | i128::from(word));
        let unused = 128 - 32 * (words - 1);
        Some(if self.flag {
            value << unused >> unused
        } else {
            value
        })
    }
}
