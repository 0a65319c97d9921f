//! An object's types, taken apart so that more can be added. See Documentation/bpf/btf.rst.

use anyhow::Result;
use libbpf_rs::libbpf_sys as sys;

use super::{add_string, string, words};

const MAGIC_AND_VERSION: u32 = 0x0001_eb9f;
/// How many typedefs and qualifiers are followed. BTF may have cycles.
const MAX_CHAIN: usize = 32;

#[derive(Clone)]
pub struct Type {
    pub name: u32,
    pub kind: u32,
    /// The count of members, or a function's linkage, and the flag in bit 31.
    pub info: u32,
    pub size_or_type: u32,
    pub rest: Vec<u32>,
}

pub struct Types {
    /// The type with ID 1 comes first.
    list: Vec<Type>,
    strings: Vec<u8>,
    pub changed: bool,
}

impl Default for Types {
    fn default() -> Self {
        Self {
            list: Vec::new(),
            strings: vec![0],
            changed: false,
        }
    }
}

impl Types {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let header = words(bytes.get(..24)?);
        let body = bytes.get(header[1] as usize..)?;
        let part = |at: usize| (body.get(header[at] as usize..)?).get(..header[at + 1] as usize);
        let (all, mut list) = (words(part(2)?), Vec::new());
        let mut rest = &all[..];
        while let Some((&[name, info, size_or_type], after)) = rest.split_first_chunk() {
            let (kind, count) = ((info >> 24) & 0x1f, info as usize & 0xffff);
            let length = match kind {
                sys::BTF_KIND_INT | sys::BTF_KIND_VAR | sys::BTF_KIND_DECL_TAG => 1,
                sys::BTF_KIND_ARRAY => 3,
                sys::BTF_KIND_ENUM | sys::BTF_KIND_FUNC_PROTO => 2 * count,
                sys::BTF_KIND_STRUCT
                | sys::BTF_KIND_UNION
                | sys::BTF_KIND_DATASEC
                | sys::BTF_KIND_ENUM64 => 3 * count,
                _ => 0,
            };
            let own;
            (own, rest) = after.split_at_checked(length)?;
            list.push(Type {
                name,
                kind,
                info: info & !(0x1f << 24),
                size_or_type,
                rest: own.into(),
            });
        }
        (header[0] == MAGIC_AND_VERSION).then_some(Self {
            list,
            strings: part(4)?.into(),
            changed: false,
        })
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let encode = |it: &Type| {
            let head = [it.name, it.info | (it.kind << 24), it.size_or_type];
            head.into_iter().chain(it.rest.clone())
        };
        let types: Vec<_> = self.list.iter().flat_map(encode).collect();
        let size = u32::try_from(4 * types.len())?;
        let strings = self.strings.len().try_into()?;
        let header = [MAGIC_AND_VERSION, 24, 0, size, size, strings];
        let bytes = header.into_iter().chain(types).flat_map(u32::to_le_bytes);
        Ok(bytes.chain(self.strings.iter().copied()).collect())
    }

    pub fn string(&self, offset: u32) -> String {
        string(&self.strings, offset).unwrap_or_default()
    }

    pub fn add_string(&mut self, text: &str) -> u32 {
        self.changed = true;
        add_string(&mut self.strings, text)
    }

    pub fn get(&self, id: u32) -> Option<&Type> {
        self.list.get((id as usize).checked_sub(1)?)
    }

    pub fn get_mut(&mut self, id: u32) -> Option<&mut Type> {
        self.changed = true;
        self.list.get_mut((id as usize).checked_sub(1)?)
    }

    /// The types of one kind, with their IDs.
    pub fn all(&self, kind: u32) -> impl Iterator<Item = (u32, &Type)> {
        (1..).zip(&self.list).filter(move |(_, it)| it.kind == kind)
    }

    /// The ID of the type behind a variable, typedefs and qualifiers.
    pub fn resolve(&self, mut id: u32) -> Option<u32> {
        for _ in 0..MAX_CHAIN {
            let found = self.get(id)?;
            match found.kind {
                sys::BTF_KIND_TYPEDEF..=sys::BTF_KIND_RESTRICT | sys::BTF_KIND_VAR => {
                    id = found.size_or_type;
                }
                _ => return Some(id),
            }
        }
        None
    }

    /// Adds a type, and gives its ID. Members take three words each.
    #[expect(clippy::cast_possible_truncation, reason = "a file has at most 1 GiB")]
    pub fn add(&mut self, kind: u32, name: &str, size_or_type: u32, rest: &[u32]) -> u32 {
        let has_members = matches!(kind, sys::BTF_KIND_STRUCT | sys::BTF_KIND_DATASEC);
        let name = self.add_string(name);
        self.list.push(Type {
            name,
            kind,
            info: u32::from(has_members) * (rest.len() as u32 / 3),
            size_or_type,
            rest: rest.into(),
        });
        self.list.len() as u32
    }

    pub fn add_pointer(&mut self, to: u32) -> u32 {
        self.add(sys::BTF_KIND_PTR, "", to, &[])
    }

    pub fn add_array(&mut self, element: Option<u32>, count: u32) -> u32 {
        // Of bytes, so that the kernel takes any count.
        let byte = self.add(sys::BTF_KIND_INT, "unsigned char", 1, &[8]);
        let rest = [element.unwrap_or(byte), byte, count];
        self.add(sys::BTF_KIND_ARRAY, "", 0, &rest)
    }

    /// The type that `__uint(name, number)` gives a member.
    pub fn add_number(&mut self, number: u32) -> u32 {
        let array = self.add_array(None, number);
        self.add_pointer(array)
    }

    /// The inverse of [`Types::add_number`].
    pub fn number(&self, id: u32) -> Option<u32> {
        let array = self.get(self.get(self.resolve(id)?)?.size_or_type)?;
        (array.kind == sys::BTF_KIND_ARRAY).then(|| array.rest[2])
    }
}
